"""matmul, linear and embedding: values that can be worked out by hand, and bad arguments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import zoo
from zoo.core.cases import Case, normal
from zoo.core.registry import find
from zoo.tools.verify import check_case


def test_ragged_k():
    with zoo.config(max_tile=256):
        np.testing.assert_array_equal(zoo.matmul(jnp.ones((4, 128, 384)), jnp.ones((4, 384, 128))), 384)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["auto", "interpret", "tpu-interpret"])
def test_thin_operand_on_every_target(target):
    a = jnp.arange(1024.0).reshape(32, 32)
    with zoo.config(target=target):
        np.testing.assert_array_equal(zoo.matmul(a, jnp.ones((32, 1))), a.sum(1, keepdims=True))


def test_weight_gradients_are_summed_in_float32():
    x, weight, bias = jnp.full((8192, 1), 0.125, jnp.bfloat16), jnp.ones((1, 1), jnp.bfloat16), jnp.ones(1)
    with zoo.config(max_tile=8):
        d_weight, d_bias = jax.grad(lambda w, b: zoo.linear(x, w, b).astype(float).sum(), (0, 1))(
            weight, bias
        )
    assert (d_weight.item(), d_bias.item()) == (1024, 8192)


@pytest.mark.slow
@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(
    mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=9), st.integers(2, 8)
)
def test_matmul_of_random_shapes(shapes, max_tile):
    case = Case("random", *(normal(*shape) for shape in shapes.input_shapes)).using(max_tile=max_tile)
    assert check_case(find("matmul"), case).comparisons[0].got.shape == shapes.result_shape


def test_traced_ids_outside_the_table_give_nan_and_no_gradient():
    ids, table = jnp.array([1, 3, -1]), jnp.ones((3, 2))
    rows, pull_back = jax.vjp(lambda table: jax.jit(zoo.embedding)(ids, table), table)
    np.testing.assert_array_equal(rows[:, 0], [1, np.nan, np.nan])
    np.testing.assert_array_equal(pull_back(jnp.ones((3, 2)))[0][:, 0], [0, 1, 0])


def test_more_ids_than_one_launch_takes():
    ids = np.arange(70_000) % 7
    np.testing.assert_array_equal(zoo.embedding(ids, np.arange(7.0)[:, None])[:, 0], ids)


ONES = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: zoo.matmul(ONES, ONES), ValueError, r"\(2, 3\) and \(2, 3\)"),
        (lambda: zoo.matmul(np.ones((2, 1, 1)), np.ones((3, 1, 1))), ValueError, "must broadcast"),
        (lambda: zoo.matmul(np.ones(()), ONES), ValueError, "at least one axis"),
        (lambda: zoo.matmul(ONES, ONES.T.astype(np.float16)), TypeError, "same type"),
        (lambda: zoo.matmul(ONES.astype(int), ONES.T), TypeError, "astype"),
        (lambda: zoo.matmul([[1.0]], ONES), TypeError, "jnp.asarray"),
        (lambda: zoo.linear(ONES, ONES.T), ValueError, "in_features"),
        (lambda: zoo.linear(ONES, ONES, np.ones(3)), ValueError, "bias must broadcast"),
        (lambda: zoo.embedding(np.array([2]), ONES), ValueError, "from 0 to 1, but got 2"),
        (lambda: zoo.embedding(np.array([2**32]), ONES), ValueError, "but got 4294967296"),
        (lambda: zoo.embedding(np.array([0.0]), ONES), TypeError, "integers"),
        (lambda: zoo.embedding(np.array([0]), ONES, 2), ValueError, "padding_idx"),
        (lambda: zoo.embedding(np.array([0]), ONES, max_norm=1.0), NotImplementedError, "max_norm"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("rows", [1, 20])
def test_linear_promotes_a_16_bit_weight_on_request(rows, dtype):
    random = np.random.default_rng(0)
    x, weight = (
        random.standard_normal((rows, 70), np.float32),
        jnp.asarray(random.normal(size=(33, 70)), dtype),
    )
    promoted = functools.partial(zoo.linear, promote=True)
    np.testing.assert_array_equal(promoted(x, weight), zoo.linear(x, weight.astype(jnp.float32)), strict=True)
    gradient = jax.grad(lambda weight: promoted(x, weight).sum())(weight)
    assert gradient.dtype == dtype
    np.testing.assert_allclose(gradient[0].astype(jnp.float32), x.sum(axis=0), rtol=2**-8)
    for refused in (lambda: zoo.linear(x, weight), lambda: promoted(weight, x)):
        with pytest.raises(TypeError, match="same type"):
            refused()
