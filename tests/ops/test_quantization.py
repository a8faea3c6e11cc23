"""Quantization: rounding, extreme values, memory, and bad arguments."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo

both_widths = pytest.mark.parametrize("bits", [8, 4])


def round_trip(x, bits):
    return np.asarray(zoo.dequantize(zoo.quantize(jnp.array(x), bits)))


@both_widths
def test_zero_tiny_huge_and_infinite_groups(bits):
    rows = [[0.0] * 32, [1e-30] * 32, [1e-37] * 32, [3e38, -1.5e38] * 16, [0.0, -3.3, 1.7, 0.0] * 8]
    back = round_trip([*rows, [np.nan] + [1.0] * 31, [-np.inf] + [1.0] * 31], bits)
    assert np.isfinite(back[:5]).all() and np.isnan(back[5:]).all()
    np.testing.assert_array_equal(back[:5][np.array(rows) == 0], 0)
    np.testing.assert_allclose(back[1], 1e-30, rtol=1e-6)
    np.testing.assert_allclose(back[3], rows[3], rtol=0.01)


def test_ties_go_to_the_even_code():
    codes = zoo.quantize(jnp.array([127, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 0.49999997])).values
    np.testing.assert_array_equal(codes, [127, 0, 2, 2, 0, -2, -2, 0])


@pytest.mark.parametrize(("rows", "outs"), [(1, 30), (1, 29), (8, 30)])
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_few_rows_keep_small_inputs_beside_an_outlier(rows, outs, size):
    x, weight = (np.random.default_rng(0).standard_normal((n, 200), np.float32) for n in (rows, outs))
    x[:, 0], weight[:, 0] = 2000, 0
    x[1:2] = 0
    quantized = zoo.quantize(weight)
    exact = np.float64(x * size) @ np.float64(zoo.dequantize(quantized)).T
    np.testing.assert_allclose(zoo.quantized_linear(x * size, quantized), exact, rtol=0, atol=2e-4 * size)


def test_integer_sums_are_exact_and_never_overflow():
    x = jnp.full((1, 2**18), 127.0)  # the whole sum is above 2³¹
    y = zoo.quantized_linear(x, zoo.quantize(x), quantize_input=True)
    assert y.item() == pytest.approx(127**2 * 2**18, rel=1e-6)


@pytest.mark.slow
@both_widths
def test_the_weight_is_never_dequantized_whole(bits):
    weight = jax.eval_shape(lambda: zoo.quantize(jnp.zeros((8192, 4096)), bits))
    stored = sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(weight))
    assert 8 * stored / (8192 * 4096) == pytest.approx({8: 8, 4: 5.25}[bits], abs=0.01)
    step = jax.jit(jax.value_and_grad(lambda x, weight: zoo.quantized_linear(x, weight).sum()))
    assert (
        step.lower(jnp.zeros((2, 4096)), weight).compile().memory_analysis().temp_size_in_bytes < stored / 8
    )


@pytest.mark.slow
@both_widths
def test_stacked_layers_can_be_scanned(bits):
    weights = jnp.asarray(np.random.default_rng(0).standard_normal((2, 40, 40), np.float32))
    stacked = jax.vmap(lambda w: zoo.quantize(w, bits))(weights)
    y, _ = jax.lax.scan(lambda x, w: (zoo.quantized_linear(x, w), None), jnp.ones(40), stacked)
    first, second = (round_trip(w, bits) for w in weights)
    np.testing.assert_allclose(y, second @ first @ np.ones(40), atol=1e-3)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=6)
@given(st.integers(1, 20), st.integers(1, 100), st.sampled_from([4, 8]), st.sampled_from([0.0, 3.0]))
def test_any_matrix_comes_back_within_half_a_step(rows, width, bits, mean):
    rng = np.random.default_rng(width)
    weight, x = (
        mean + rng.standard_normal((rows, width), np.float32),
        rng.standard_normal((3, width), np.float32),
    )
    with zoo.config(max_tile=8):
        quantized = zoo.quantize(weight, bits)
        back, y = np.asarray(zoo.dequantize(quantized)), zoo.quantized_linear(x, quantized)
    assert quantized.shape == weight.shape and quantized.bits == bits
    size = width if bits == 8 else 32
    for start in range(0, width, size):
        group = weight[:, start : start + size]
        step = (
            abs(group).max(1) / 127 if bits == 8 else (group.max(1, initial=0) - group.min(1, initial=0)) / 15
        )
        assert (abs(back[:, start : start + size] - group).max(1) <= 0.5001 * step).all()
    np.testing.assert_allclose(y, x @ back.T, atol=1e-4)


X = np.ones((2, 32), np.float32)


def test_gradients_of_rounding_are_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"zoo\.quantize .* no gradient"):
        jax.grad(lambda x: zoo.quantize(x).scales.sum())(X)
    weight = zoo.quantize(X)
    with pytest.raises(NotImplementedError, match=r"zoo\.dequantize .* no gradient"):
        jax.grad(lambda s: zoo.dequantize(dataclasses.replace(weight, scales=s)).sum())(weight.scales)


def damaged(bits, **parts):
    return zoo.dequantize(dataclasses.replace(zoo.quantize(X, bits), **parts))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: zoo.quantize(X, 3), ValueError, "bits must be 8 or 4, but got 3"),
        (lambda: zoo.quantize(X, 4, 48), ValueError, "group_size must be one of .* but got 48"),
        (lambda: zoo.quantize(X, 8, 32), ValueError, "a row has one scale"),
        (lambda: zoo.quantize(X[0], 4), ValueError, "a matrix"),
        (lambda: zoo.quantize(X.astype("int8")), TypeError, "must be float32"),
        (lambda: zoo.dequantize(zoo.quantize(X), "int32"), ValueError, "dtype must be one of"),
        (lambda: damaged(8, scales=X), ValueError, "The parts of input"),
        (lambda: damaged(4, width=33), ValueError, "width 33"),
        (lambda: damaged(4, zeros=None), ValueError, "The parts of input"),
        (lambda: zoo.quantized_linear(X, X), TypeError, r"Use zoo\.quantize\(weight\)"),
        (lambda: zoo.quantized_linear(X, zoo.quantize(X.T)), ValueError, r"\(2, 32\) and \(32, 2\)"),
        (lambda: zoo.quantized_linear(X, zoo.quantize(X), X[0]), ValueError, "bias must broadcast"),
        (
            lambda: zoo.quantized_linear(X, zoo.quantize(X, 4), quantize_input=True),
            ValueError,
            "8-bit weight",
        ),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
