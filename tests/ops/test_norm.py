"""Normalizations: known values, running statistics and bad arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from zoo.core.cases import Case, normal
from zoo.core.registry import find
from zoo.tools.verify import check_case

LARGE = np.array([40000, 40001, 40002, 40003], np.float32)
STANDARDIZED = [-1.3416, -0.4472, 0.4472, 1.3416]


@pytest.mark.parametrize("max_tile", [None, 3])
def test_layer_norm_variance_does_not_cancel(max_tile):
    with zoo.config(max_tile=max_tile):
        np.testing.assert_allclose(zoo.layer_norm(LARGE, (4,)), STANDARDIZED, atol=1e-4)


def test_rms_norm_squares_float16_in_float32():
    np.testing.assert_array_equal(zoo.rms_norm(np.array([40000, -40000], np.float16), (2,)), [1, -1])


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_weight_gradient_is_summed_in_float32(name):
    x = jnp.tile(jnp.array([1, -1], jnp.bfloat16), (1024, 1))
    with zoo.config(max_tile=2):
        y, pull_back = jax.vjp(lambda w: getattr(zoo, name)(x, (2,), w), jnp.ones(2, jnp.bfloat16))
        assert pull_back(jnp.ones_like(y))[0].tolist() == [1024, -1024]


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"normalized_shape": (2,)}, ValueError, r"last axes of the input, but got \(2,\)"),
        ({"normalized_shape": ()}, ValueError, "last axes of the input"),
        ({"normalized_shape": (1, 2, 3)}, ValueError, "last axes of the input"),
        ({"normalized_shape": 3.0}, TypeError, "normalized_shape must be a whole number"),
        ({"weight": np.ones(1, np.float32)}, ValueError, r"weight must have normalized_shape, \(3,\)"),
        ({"weight": np.ones(3, np.int32)}, TypeError, "weight must be float32"),
        ({"eps": "small"}, TypeError, "eps must be a number"),
    ],
)
def test_row_norms_refuse_bad_arguments(name, options, error, message):
    with pytest.raises(error, match=message):
        getattr(zoo, name)(np.ones((2, 3), np.float32), **{"normalized_shape": (3,), **options})


CHANNEL_NORMS = {
    "batch_norm": lambda x, **options: zoo.batch_norm(x, None, None, training=True, **options),
    "instance_norm": lambda x, **options: zoo.instance_norm(x, **options),
    "group_norm": lambda x, **options: zoo.group_norm(x, 2, **options),
}
FRESH_STATS = np.zeros(1, np.float32), np.ones(1, np.float32)


@pytest.mark.parametrize(("layout", "max_tile"), [("NCHW", None), ("NHWC", 3)])
@pytest.mark.parametrize("name", CHANNEL_NORMS)
def test_channel_norm_variance_does_not_cancel(name, layout, max_tile):
    axis = 2 if layout == "NHWC" else 1
    with zoo.config(max_tile=max_tile):
        y = CHANNEL_NORMS[name](np.stack([LARGE[None]] * 2, axis), layout=layout)
    np.testing.assert_allclose(np.moveaxis(y, axis, 1), [[STANDARDIZED] * 2], atol=1e-4)


def test_running_variance_is_unbiased():
    x = np.float32([[1], [3]])
    y, mean, variance = zoo.batch_norm(x, *FRESH_STATS, training=True, momentum=0.1, return_stats=True)
    np.testing.assert_allclose(y, [[-1], [1]], atol=1e-5)
    np.testing.assert_allclose([mean, variance], [[0.2], [1.1]], rtol=1e-6)


def test_instance_norm_averages_the_statistics_of_its_images():
    _, mean, variance = zoo.instance_norm(np.float32([[[1, 3]], [[10, 14]]]), *FRESH_STATS, return_stats=True)
    np.testing.assert_allclose([mean, variance], [[0.7], [1.4]], rtol=1e-6)


def test_inference_leaves_the_statistics_alone_and_gives_them_no_gradient():
    def infer(mean, variance):
        return zoo.batch_norm(np.float32([[5], [9]]), mean, variance, eps=0, return_stats=True)

    results, pull_back = jax.vjp(infer, np.float32([1]), np.float32([16]))
    assert [x.ravel().tolist() for x in results] == [[1, 2], [1], [16]]
    np.testing.assert_array_equal(pull_back(results), [[0], [0]])


def test_absent_statistics_come_back_as_none():
    assert CHANNEL_NORMS["batch_norm"](np.float32([[1], [3]]), return_stats=True)[1:] == (None, None)


@pytest.mark.parametrize("training", [True, False])
def test_float32_statistics_and_parameters_serve_a_bfloat16_input(training):
    def total(x, weight):
        results = zoo.batch_norm(x, *FRESH_STATS, weight, training=training, return_stats=True)
        return results[0].sum(), results

    x = jnp.ones((4, 1), jnp.bfloat16)
    gradients, results = jax.eval_shape(jax.grad(total, (0, 1), has_aux=True), x, FRESH_STATS[1])
    assert [x.dtype.name for x in results] == ["bfloat16", "float32", "float32"]
    assert [x.dtype.name for x in gradients] == ["bfloat16", "float32"]


@pytest.mark.parametrize("name", CHANNEL_NORMS)
@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((4,), {}, ValueError, "a batch axis and a channel axis"),
        ((2, 4, 6), {"weight": np.ones(6, np.float32)}, ValueError, r"weight must .* shape \(4,\)"),
        ((2, 4, 6), {"bias": np.ones(4, np.float32), "layout": "NHWC"}, ValueError, r"bias must .* \(6,\)"),
        ((2, 4, 6), {"weight": np.ones(4, np.int32)}, TypeError, "weight must be float32"),
        ((2, 4, 6), {"layout": "CHWN"}, ValueError, "layout must be one of"),
        ((2, 4, 6), {"eps": None}, TypeError, "eps must be a number"),
    ],
)
def test_channel_norms_refuse_bad_arguments(name, shape, options, error, message):
    with pytest.raises(error, match=message):
        CHANNEL_NORMS[name](np.ones(shape, np.float32), **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: zoo.batch_norm(x, None, None), ValueError, "With training=False, running_mean"),
        (lambda x: zoo.instance_norm(x, use_input_stats=False), ValueError, "or use_input_stats=True"),
        (lambda x: zoo.batch_norm(x, FRESH_STATS[0], None, training=True), ValueError, "both or neither"),
        (lambda x: zoo.batch_norm(x[:1, :, 0], None, None, training=True), ValueError, "more than 1 value"),
        (lambda x: zoo.instance_norm(x[:, :, :1]), ValueError, "more than 1 value"),
        (lambda x: zoo.batch_norm(x, None, None, training=True, eps=0), ValueError, "eps must be positive"),
        (lambda x: zoo.batch_norm(x, *FRESH_STATS, momentum=None), TypeError, "momentum must be a number"),
        (lambda x: zoo.group_norm(x, 2), ValueError, "got 2 groups for 1 channels"),
        (lambda x: zoo.group_norm(x, 0), ValueError, "num_groups must be at least 1"),
    ],
)
def test_impossible_statistics_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 1, 3), np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANNEL_NORMS)
@settings(derandomize=True, deadline=None, max_examples=3)
@given(
    st.integers(1, 3), st.integers(1, 6), st.lists(st.integers(4, 11), min_size=1, max_size=2), st.booleans()
)
def test_any_shape_matches_the_reference(name, batch, group, pixels, channels_last):
    channels = 2 * group
    x = normal(batch, *pixels, channels) if channels_last else normal(batch, channels, *pixels)
    args = {"batch_norm": (None, None), "instance_norm": (), "group_norm": (2,)}[name]
    options = {
        "weight": normal(channels),
        "bias": normal(channels),
        "layout": "NHWC" if channels_last else "NCHW",
    }
    if name == "batch_norm":
        options["training"] = True
    assert check_case(find(name), Case("drawn", x, *args, **options)).comparisons


@pytest.mark.parametrize("rest", [(), (False,)])
def test_the_instance_norm_reference_takes_positional_arguments(rest):
    arrays = Case("", normal(2, 3, 5), normal(3), normal(3, mean=5), normal(3), normal(3)).arrays()
    expected = zoo.instance_norm(*arrays, *rest)
    np.testing.assert_allclose(zoo.reference.instance_norm(*arrays, *rest), expected, atol=1e-5)
