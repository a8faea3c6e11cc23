"""The fused layers: known values, mixed types, the memory that the fused loss saves, and bad arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from zoo.core.cases import Case, integers, normal
from zoo.core.registry import find
from zoo.core.target import emulated
from zoo.tools.verify import check_case


def ones(*shape):
    return np.ones(shape, np.float32)


def ints(values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(("approximate", "expected"), [("none", -0.004050), ("tanh", -0.003637)])
def test_geglu_has_both_forms(approximate, expected):
    assert zoo.geglu(-3 * ones(1), ones(1), approximate)[0] == pytest.approx(expected, abs=1e-6)


def test_the_variance_of_the_sum_does_not_cancel():
    y, total = zoo.add_layer_norm(np.float32([0, 1, 2, 3]), 40000 * ones(4), (4,))
    np.testing.assert_allclose(y, [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)
    np.testing.assert_array_equal(total, [40000, 40001, 40002, 40003])


def test_a_float32_residual_keeps_what_bfloat16_would_round_away():
    x = ones(2).astype(jnp.bfloat16)
    (y, total), pull_back = jax.vjp(lambda x, r: zoo.add_rms_norm(x, r, (2,)), x, 1000 * ones(2))
    np.testing.assert_array_equal(total, [1001, 1001])
    dx, d_residual = pull_back((jnp.zeros_like(y), total))
    np.testing.assert_array_equal(d_residual, [1001, 1001])
    assert (y.dtype, dx.dtype) == (jnp.bfloat16, jnp.bfloat16)


@pytest.mark.parametrize("name", ["add_layer_norm", "add_rms_norm"])
def test_the_addition_and_the_norm_are_one_kernel(name):
    assert len(zoo.explain(lambda x: getattr(zoo, name)(x, x, (576,)), ones(64, 576)).launches) == 1


@pytest.mark.slow
def test_the_fused_loss_needs_under_a_quarter_of_the_memory():
    def plain(x, w, target):
        return -jnp.take_along_axis(jax.nn.log_softmax(x @ w.T), target[:, None], axis=1).mean()

    def temporary_bytes(loss):
        shapes = Case("SmolLM2", normal(4096, 576), normal(49152, 576), integers(4096, high=49152)).shapes()
        program = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*shapes).compile()
        return program.memory_analysis().temp_size_in_bytes

    logits = 4096 * 49152 * 4
    assert temporary_bytes(zoo.linear_cross_entropy) < min(temporary_bytes(plain), logits) / 4


@pytest.mark.slow
@pytest.mark.parametrize(("reduction", "expected"), [("mean", np.nan), ("sum", 0)])
def test_every_target_ignored(reduction, expected):
    def loss(x, w):
        return zoo.linear_cross_entropy(x, w, ints([-100, -100]), reduction=reduction)

    with emulated("cpu").pinned():
        value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(ones(2, 3), ones(5, 3))
    np.testing.assert_array_equal(value, expected)
    assert not any(gradient.any() for gradient in gradients)


def test_the_reference_of_the_fused_loss_takes_the_same_defaults():
    args = ones(2, 4), ones(3, 4), ints([1, -100])
    options = {"ignore_index": None, "label_smoothing": 0.5, "options": None}
    np.testing.assert_allclose(zoo.reference.linear_cross_entropy(*args, **options), np.log(3), rtol=1e-6)


def test_a_traced_target_that_is_no_class_gives_nan():
    losses = jax.jit(lambda t: zoo.linear_cross_entropy(ones(3, 2), ones(1, 2), t, reduction="none"))
    np.testing.assert_array_equal(losses(ints([0, 1, -1])), [0, np.nan, np.nan])


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=6)
@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 30))
def test_the_fused_loss_of_any_shape(tokens, width, classes):
    arrays = normal(tokens, width), normal(classes, width, std=0.3), integers(tokens, high=classes)
    assert check_case(find("linear_cross_entropy"), Case("drawn", *arrays, reduction="none")).comparisons


LOSS = {"input": ones(2, 3), "linear_weight": ones(5, 3), "target": ints([0, 4])}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"options": object()}, NotImplementedError, "options"),
        ({"target": ones(2, 5)}, NotImplementedError, "target of probabilities"),
        ({"linear_weight": ones(5, 2, 3)}, NotImplementedError, "linear_weight of more than two axes"),
        ({"linear_weight": ones(3, 5)}, ValueError, r"linear_weight\.T"),
        ({"linear_weight": ones(0, 3)}, ValueError, "at least one class"),
        ({"linear_weight": ones(5, 3).astype(np.float16)}, TypeError, "same type"),
        ({"target": ones(2)}, TypeError, "target must hold integers"),
        ({"target": ints([0])}, ValueError, "one class for each row"),
        ({"target": ints([0, -1])}, ValueError, "ignore_index=-1"),
        ({"linear_bias": ones(3)}, ValueError, "linear_bias must have one value a class"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
        ({"label_smoothing": 2}, ValueError, "from 0 to 1"),
    ],
)
def test_bad_arguments_of_the_loss(changes, error, message):
    with pytest.raises(error, match=message):
        zoo.linear_cross_entropy(**LOSS | changes)


@pytest.mark.parametrize(
    ("name", "args", "error", "message"),
    [
        ("swiglu", (ones(2), ones(3)), ValueError, "gate and up must broadcast"),
        ("swiglu", (ones(2), ones(2).astype(np.float16)), TypeError, "same type"),
        ("geglu", (ones(2), ones(2), True), ValueError, "approximate must be one of"),
        ("add_rms_norm", (ones(2, 3), ones(3), (3,)), ValueError, "residual must have the input's shape"),
        ("add_rms_norm", (ones(3), ones(3).astype(np.float16), (3,)), TypeError, "same type"),
        ("add_layer_norm", (ones(3), ones(3), (2,)), ValueError, "normalized_shape"),
    ],
)
def test_bad_arguments(name, args, error, message):
    with pytest.raises(error, match=message):
        getattr(zoo, name)(*args)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_fused_loss_keeps_small_gradients_where_a_gpu_multiplies_in_16_bits(dtype):
    """Only the first class is a target, so the others' gradients are sums of terms of about 4e-9."""
    x = jnp.asarray(100 + np.random.default_rng(0).standard_normal((256, 8)), dtype)
    w, target = jnp.zeros((1024, 8), dtype), jnp.zeros(256, jnp.int32)
    with emulated("gpu").pinned():
        dw = jax.grad(lambda w: zoo.linear_cross_entropy(x, w, target) / 1024)(w)
    expected = np.asarray(x, np.float64).mean(axis=0) / 1024**2
    np.testing.assert_allclose(np.asarray(dw[1:], np.float64), np.tile(expected, (1023, 1)), rtol=2**-7)
