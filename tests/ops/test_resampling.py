"""interpolate, pixel_shuffle and the adaptive pools, beyond the registry's cases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import nan
from numpy.testing import assert_array_equal

import zoo
from zoo.core.cases import Case, normal
from zoo.core.registry import find
from zoo.core.target import current_target, emulated
from zoo.templates import resample
from zoo.tools.verify import check_case


@pytest.fixture(autouse=True)
def _one_target():
    with current_target().pinned():
        yield


@pytest.mark.parametrize(("size", "expected"), [(10, [1.5, 4.5, 7.5]), (2, [0, 0.5, 1])])
def test_adaptive_windows_when_sizes_do_not_divide(size, expected):
    x = jnp.arange(float(size)).reshape(1, 1, size)
    assert_array_equal(zoo.adaptive_avg_pool2d(x, (1, 3))[0, 0], expected)


def test_adaptive_max_passes_nan_on_and_gives_a_tie_to_the_first():
    x = jnp.array([[1, nan, nan, 2], [1, 2, 2, 2]]).reshape(2, 2, 2)
    y, pull_back = jax.vjp(lambda x: zoo.adaptive_max_pool2d(x, 1), x)
    assert_array_equal(y.ravel(), [nan, 2])
    assert_array_equal(pull_back(jnp.ones_like(y))[0].reshape(2, 4), [[0, 0, 1, 0], [0, 1, 0, 0]])


def test_a_nan_reaches_only_the_outputs_that_read_it():
    x = jnp.array([[[0, 4, nan, 4, 8]]])
    y = zoo.interpolate(x, scale_factor=2, mode="linear")
    assert_array_equal(y[0, 0], [0, 1, 3, nan, nan, nan, nan, 5, 7, 8])


def test_a_bfloat16_gradient_does_not_stall_at_256():
    y, pull_back = jax.vjp(lambda x: zoo.interpolate(x, 1024), jnp.ones((1, 1, 1), jnp.bfloat16))
    assert pull_back(y)[0] == 1024


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "size"), [((4000, 4000), (6000, 1000)), ((4000, 1), (1, 4000))])
def test_memory_is_proportional_to_input_and_output(shape, size):
    def both_ways(x, dy):
        y, pull_back = jax.vjp(lambda x: zoo.interpolate(x, size, mode="bicubic"), x)
        return y, pull_back(dy)

    x, dy = (jax.ShapeDtypeStruct((1, 1, *sizes), jnp.float32) for sizes in (shape, size))
    memory = jax.jit(both_ways).lower(x, dy).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 4 * (x.size + dy.size)


@pytest.mark.slow
def test_an_axis_split_over_several_launches(monkeypatch):
    monkeypatch.setattr(resample, "_OUTPUTS_PER_LAUNCH", 3)
    with emulated("tpu").pinned():
        assert check_case(
            find("adaptive_max_pool2d"), Case("split", normal(2, 2, 5), (1, 4), True)
        ).comparisons


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: zoo.interpolate(x), ValueError, "either size or scale_factor"),
        (lambda x: zoo.interpolate(x, 2, 2.0), ValueError, "either size or scale_factor"),
        (lambda x: zoo.interpolate(x, (2, 2, 2)), ValueError, "each of the 2 spatial axes"),
        (lambda x: zoo.interpolate(x, 2.5), TypeError, "size must be a whole number"),
        (lambda x: zoo.interpolate(x, 0), ValueError, "size must be at least 1"),
        (lambda x: zoo.interpolate(x, scale_factor=0.1), ValueError, "at least one pixel"),
        (lambda x: zoo.interpolate(x, scale_factor=nan), ValueError, "must be finite"),
        (lambda x: zoo.interpolate(x, 2, mode="cubic"), ValueError, "mode must be one of"),
        (lambda x: zoo.interpolate(x, 2, mode="linear"), ValueError, "Use mode='bilinear'"),
        (lambda x: zoo.interpolate(x, 2, mode="lanczos"), ValueError, "antialias=True"),
        (lambda x: zoo.interpolate(x, 2, align_corners=False), ValueError, "align_corners"),
        (lambda x: zoo.interpolate(x, 2, antialias=True), ValueError, "antialias is for"),
        (lambda x: zoo.interpolate(x, 2, recompute_scale_factor=True), ValueError, "recompute_scale_factor"),
        (lambda x: zoo.interpolate(x, 2, layout="CHWN"), ValueError, "layout must be one of"),
        (lambda x: zoo.interpolate(x[0, 0], 2), ValueError, "spatial axes"),
        (lambda x: zoo.interpolate(x[:, :, :0], 2), ValueError, "at least 1"),
        (lambda x: zoo.interpolate(x.astype(np.uint8), 2), TypeError, "must be float32"),
        (lambda x: zoo.pixel_shuffle(x, 2), ValueError, "multiple of upscale_factor² = 4"),
        (lambda x: zoo.pixel_shuffle(x, 0), ValueError, "at least 1"),
        (lambda x: zoo.pixel_shuffle(x[0, 0], 1), ValueError, "must have channels"),
        (lambda x: zoo.adaptive_avg_pool2d(x, (1, 2, 3)), ValueError, "one number or a pair"),
        (lambda x: zoo.adaptive_avg_pool2d(x, -1), ValueError, "at least 0"),
        (lambda x: zoo.adaptive_max_pool2d(x[0, 0], 1), ValueError, "3 axes"),
        (lambda x: zoo.adaptive_max_pool2d(x[..., :0], 1), ValueError, "at least 1"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((1, 3, 4, 5), np.float32))


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=6, database=None)
@given(
    st.tuples(st.integers(1, 3), *[st.integers(1, 12)] * 3),
    st.tuples(st.integers(1, 20), st.integers(1, 20)),
    st.sampled_from(["nearest", "area", "bilinear", "bicubic"]),
    st.sampled_from(["NCHW", "NHWC"]),
    st.integers(1, 3),
)
def test_any_shape_and_size(shape, size, mode, layout, factor):
    packed = [n * factor**2 if axis == "C" else n for axis, n in zip(layout, shape, strict=True)]
    cases = {
        "interpolate": Case("drawn", normal(*shape), size, mode=mode, layout=layout),
        "adaptive_max_pool2d": Case("drawn", normal(*shape), size, True, layout=layout),
        "pixel_shuffle": Case("drawn", normal(*packed), factor, layout=layout),
    }
    for name, case in cases.items():
        assert check_case(find(name), case).comparisons
