"""Softmax, cross entropy and dropout: known values, statistics and bad arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from zoo.core.cases import Case, integers, normal, uniform
from zoo.core.registry import find
from zoo.core.target import emulated
from zoo.tools.verify import check_case

INF, NAN = np.inf, np.nan


def floats(values):
    return np.array(values, np.float32)


def test_softmax_survives_whole_tiles_of_minus_infinity():
    with zoo.config(max_tile=128):
        y = zoo.softmax(floats([-INF] * 4096 + [0, 0]), dim=0)
    np.testing.assert_array_equal(y, [0] * 4096 + [0.5, 0.5])


def test_softmax_of_only_minus_infinity_is_nan_unless_masked():
    x = floats([[-INF, -INF], [0, 0]])
    np.testing.assert_array_equal(zoo.softmax(x, dim=1), [[NAN, NAN], [0.5, 0.5]])
    np.testing.assert_array_equal(zoo.softmax(x, dim=1, mask=x == 0), [[0, 0], [0.5, 0.5]])


def test_softmax_without_dim_follows_pytorch_and_warns():
    with pytest.warns(UserWarning, match="dim=0 is used"):
        np.testing.assert_array_equal(zoo.softmax(np.zeros((2, 1, 4), np.float32)), np.full((2, 1, 4), 0.5))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dim": 2}, ValueError, "dim must be from -2 to 1"),
        ({"dim": 1.0}, TypeError, "dim must be a whole number"),
        ({"dim": 1, "axis": 1}, TypeError, "Pass one"),
        ({"dtype": np.int32}, TypeError, "must be float32"),
        ({"mask": np.ones(3, np.float32)}, TypeError, "mask must hold booleans"),
        ({"mask": np.ones(2, bool)}, ValueError, r"mask must broadcast to \(2, 3\)"),
    ],
)
def test_softmax_refuses_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        zoo.softmax(np.ones((2, 3), np.float32), **options)


def test_log_softmax_survives_whole_tiles_of_minus_infinity():
    with zoo.config(max_tile=128):
        y = zoo.log_softmax(floats([[-INF] * 4096 + [0, 0], [-INF] * 4098]), axis=1)
    np.testing.assert_allclose(y, [[-INF] * 4096 + [-np.log(2)] * 2, [NAN] * 4098], rtol=1e-6)


def test_log_softmax_converts_to_dtype_first():
    y = zoo.log_softmax(np.zeros(3, np.float16), 0, dtype=jnp.float32)
    assert y.dtype == jnp.float32
    np.testing.assert_allclose(y, [-np.log(3)] * 3, rtol=1e-6)


def loss_and_gradient(x, target, **options):
    return jax.jit(jax.value_and_grad(lambda x, target: zoo.cross_entropy(x, target, **options)))(x, target)


@pytest.mark.parametrize(("reduction", "expected"), [("mean", NAN), ("sum", 0)])
def test_every_target_ignored(reduction, expected):
    loss, gradient = loss_and_gradient(floats([[1, 2], [NAN, 4]]), np.full(2, -100), reduction=reduction)
    np.testing.assert_array_equal(loss, expected)
    np.testing.assert_array_equal(gradient, np.zeros((2, 2)))


@pytest.mark.parametrize("target", [np.array([512]), floats([[0] * 512 + [1, 0]])], ids=["index", "soft"])
def test_classes_masked_with_minus_infinity_add_no_loss(target):
    with zoo.config(max_tile=128):
        loss, gradient = loss_and_gradient(floats([[-INF] * 512 + [0, 0]]), target)
    np.testing.assert_allclose(loss, np.log(2), rtol=1e-6)
    np.testing.assert_allclose(gradient, [[0] * 512 + [-0.5, 0.5]], rtol=1e-6)


def test_mean_divides_by_the_weights_of_the_targets_that_count():
    x = np.log(floats([[0.5, 0.5], [0.75, 0.25], [0.9, 0.1]]))
    loss = zoo.cross_entropy(x, np.array([0, 1, -100]), floats([1, 3]))
    np.testing.assert_allclose(loss, (np.log(2) + 3 * np.log(4)) / 4, rtol=1e-6)


def test_the_reference_of_cross_entropy_takes_the_same_positions():
    args = floats([[1, 2, 3], [3, 1, 0]]), jnp.array([0, 2]), None, None, 2, None, "sum", 0.1
    np.testing.assert_allclose(zoo.reference.cross_entropy(*args), zoo.cross_entropy(*args), rtol=1e-6)


def test_traced_target_that_is_no_class_gives_nan():
    losses = jax.jit(lambda t: zoo.cross_entropy(jnp.zeros((4, 2)), t, reduction="none"))(
        np.array([2, -1, 1, -100])
    )
    np.testing.assert_allclose(losses, [NAN, NAN, np.log(2), 0], rtol=1e-6)


def test_byte_targets_take_an_ignore_index_of_255():
    loss = zoo.cross_entropy(
        np.zeros((2, 2), np.float32), np.uint8([1, 255]), ignore_index=255, reduction="sum"
    )
    np.testing.assert_allclose(loss, np.log(2), rtol=1e-6)


def test_cross_entropy_writes_nothing_as_large_as_the_logits():
    launches = zoo.explain(
        zoo.cross_entropy, np.zeros((16, 5000), np.float32), np.zeros(16, np.int32)
    ).launches
    blocks = [block for launch in launches for block in launch.blocks]
    assert max(np.prod(block.array_shape) for block in blocks if block.is_output) == 16
    assert sum(block.array_shape == (16, 5000) for block in blocks) == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": np.array([0, 3])}, ValueError, "from 0 to 2, but got 3"),
        ({"target": np.array([0, -1])}, ValueError, "pass ignore_index=-1"),
        ({"target": np.array([0, 1, 2])}, ValueError, r"must have shape \(2,\)"),
        ({"target": floats([0, 1])}, ValueError, r"use target.astype\(jnp.int32\)"),
        ({"target": np.array([True, False])}, TypeError, "target must hold integers"),
        ({"target": [0, 1]}, TypeError, "target must be a JAX or NumPy array"),
        (
            {"target": np.ones((2, 3), np.float32), "ignore_index": 0},
            ValueError,
            "needs a target of class indices",
        ),
        ({"input": floats(1)}, ValueError, "at least one class"),
        ({"input": np.ones((2, 0), np.float32)}, ValueError, "at least one class"),
        ({"weight": floats([1, 2])}, ValueError, r"one value a class, shape \(3,\)"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be from 0 to 1"),
        ({"ignore_index": None}, TypeError, "ignore_index must be a whole number"),
        ({"size_average": False}, NotImplementedError, "size_average"),
        ({"reduce": False}, NotImplementedError, "reduce"),
    ],
)
def test_cross_entropy_refuses_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        zoo.cross_entropy(**{"input": np.ones((2, 3), np.float32), "target": np.array([0, 1]), **options})


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=6)
@given(st.lists(st.integers(1, 19), min_size=2, max_size=3), st.booleans(), st.sampled_from([0, 0.2]))
def test_cross_entropy_of_any_shape_matches_the_reference(shape, soft, smoothing):
    rows, classes, *more = shape
    target = uniform(*shape) if soft else integers(rows, *more, high=classes)
    case = Case("drawn", normal(*shape), target, uniform(classes, low=0.5), label_smoothing=smoothing)
    assert check_case(find("cross_entropy"), case).comparisons


ONES = np.ones((64, 4096), np.float32)


def signs(seed):
    """A mask for p = 0.5, as +1 for kept and -1 for dropped."""
    return np.asarray(zoo.dropout(ONES, key=jax.random.key(seed))) - 1


def assert_unrelated(vectors):
    """Every two rows agree half the time, to within six standard deviations."""
    products = vectors @ vectors.T / vectors.shape[1]
    assert np.abs(products - np.eye(len(vectors))).max() < 6 / np.sqrt(vectors.shape[1])


def test_dropout_does_not_repeat_across_rows_tiles_or_keys():
    with zoo.config(max_tile=32):
        masks = np.stack([signs(seed) for seed in range(8)])
    assert_unrelated(masks.reshape(8, -1))
    assert_unrelated(masks.reshape(-1, 4096))
    assert_unrelated(masks[0].reshape(2, 32, 128, 32).swapaxes(1, 2).reshape(256, -1))
    assert_unrelated(np.stack([np.roll(masks[0].ravel(), shift) for shift in range(33)]))


@pytest.mark.parametrize("p", [0.01, 0.5, 0.9])
def test_dropout_drops_the_share_p_and_scales_the_rest(p):
    y = np.asarray(zoo.dropout(ONES, p, key=jax.random.key(1)))
    np.testing.assert_allclose(np.unique(y), [0, 1 / (1 - p)], rtol=1e-6)
    assert abs((y == 0).mean() - p) < 5 * np.sqrt(p * (1 - p) / y.size)


def test_dropout_mask_depends_on_neither_tiles_nor_target():
    expected = signs(0)
    with zoo.config(max_tile=24):
        np.testing.assert_array_equal(signs(0), expected)
    for platform in ("tpu", "gpu"):
        with emulated(platform).pinned():
            np.testing.assert_array_equal(signs(0), expected)


def test_dropout_backward_uses_the_forward_mask():
    y, pull_back = jax.vjp(lambda x: zoo.dropout(x, key=jax.random.key(0)), ONES)
    np.testing.assert_array_equal(pull_back(ONES)[0], y)


def test_dropout_maps_over_keys():
    keys, x = jax.random.split(jax.random.key(0), 3), ONES[:2, :50]
    mapped = jax.vmap(lambda key: zoo.dropout(x, key=key))(keys)
    np.testing.assert_array_equal(mapped, [zoo.dropout(x, key=key) for key in keys])


def test_dropout_needs_no_key_where_nothing_is_random():
    x = floats([1, 2])
    assert zoo.dropout(x, 0).tolist() == zoo.dropout(x, training=False).tolist() == [1, 2]
    assert zoo.dropout(x, 1).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, r"needs a key, but got key=None. Pass key=jax.random.key\(0\)"),
        ({"key": 0}, ValueError, "needs a key"),
        ({"key": floats([0, 1])}, ValueError, "needs a key"),
        ({"key": np.zeros((3, 2), np.uint32)}, ValueError, "needs a key"),
        ({"p": 1.5}, ValueError, "from 0 to 1, but got 1.5"),
        ({"p": -0.1, "training": False}, ValueError, "from 0 to 1"),
        ({"p": NAN}, ValueError, "from 0 to 1"),
        ({"p": floats(0.5)}, TypeError, "p must be a number"),
    ],
)
def test_dropout_refuses_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        zoo.dropout(floats([1, 2]), **options)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_the_reference_has_the_same_default_dim(name):
    x = jnp.arange(8.0).reshape(2, 4)
    np.testing.assert_allclose(getattr(zoo.reference, name)(x), getattr(zoo, name)(x), atol=1e-6)
