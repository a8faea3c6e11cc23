import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec

import zoo
from zoo.core.cases import Case, normal
from zoo.core.registry import find
from zoo.core.target import emulated
from zoo.tools.verify import check_case


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def with_gradients(x, weight, **options):
    y, pull_back = jax.vjp(lambda x, weight: zoo.conv2d(x, weight, **options), x, weight)
    return y, pull_back(y)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [3, 7])
def test_a_2048_by_2048_map_needs_no_patch_matrix(kernel):
    x, weight = shaped(1, 16, 2048, 2048), shaped(16, 16, kernel, kernel)
    image_bytes = 4 * x.size  # a patch matrix would be 9 or 49 of these

    def temporaries(fn):
        program = jax.jit(lambda x, weight: fn(x, weight, padding="same")).lower(x, weight).compile()
        return program.memory_analysis().temp_size_in_bytes / image_bytes

    assert temporaries(zoo.conv2d) < 0.01  # the image is read where it lies
    assert temporaries(with_gradients) < 0.1  # a plane of ones, and the parts of the weight's gradient


@pytest.mark.parametrize("platform", ["cpu", "tpu", "gpu"])
def test_tiles_do_not_grow_with_the_image(platform):
    def on_chip_bytes(size):
        arrays = shaped(1, 8, size, size), shaped(8, 8, 3, 3)
        return zoo.explain(lambda x, w: zoo.conv2d(x, w, padding=1), *arrays, platform=platform).on_chip_bytes

    assert on_chip_bytes(1024) <= 1.1 * on_chip_bytes(256)


@pytest.mark.parametrize("platform", ["cpu", "tpu", "gpu"])
def test_depthwise_takes_many_channels_a_step_and_does_not_mix_them(platform):
    x, weight = shaped(1, 256, 16, 16), shaped(256, 1, 3, 3)
    explanation = zoo.explain(lambda x, w: zoo.conv2d(x, w, groups=256), x, weight, platform=platform)
    assert explanation.launches[0].grid[0] <= 256 // 8
    assert explanation.flops < 2 * (2 * 9 * x.size)


@pytest.mark.slow
def test_the_weight_gradient_is_summed_over_parts_and_devices():
    x, weight = Case("", normal(24, 8, 91, 90), normal(2, 8, 1, 1)).arrays()
    mesh, split = Mesh(np.array(jax.devices()[:2]), ("devices",)), PartitionSpec("devices")
    conv = jax.shard_map(zoo.conv2d, mesh=mesh, in_specs=(split, PartitionSpec()), out_specs=split)
    gradient = jax.jit(jax.grad(lambda weight, x: conv(x, weight).sum()))
    assert "conv2d_backward_weight_parts" in str(gradient.trace(weight, x).jaxpr)
    expected = np.asarray(x, np.float64).sum((0, 2, 3))
    np.testing.assert_allclose(gradient(weight, x)[0, :, 0, 0], expected, atol=1e-2)


@pytest.mark.slow
def test_bfloat16_sums_go_past_256():
    def ones(*shape):
        return jnp.ones(shape, jnp.bfloat16)

    with zoo.config(max_tile=1), emulated("cpu").pinned():
        assert zoo.conv1d(ones(1, 32, 32), ones(1, 32, 32)).item() == 1024
        for groups in (1, 2):
            d_weight = jax.grad(lambda w, g=groups: zoo.conv1d(ones(1, g, 1024), w, groups=g).sum())
            assert (d_weight(ones(groups, 1, 1)) == 1024).all()


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 2])
def test_a_pixel_that_no_window_holds_reaches_no_result(groups):
    x = jnp.ones((2, 2, 5, 5)).at[..., 4, :].set(jnp.nan).at[..., 4].set(jnp.nan)
    y, (dx, d_weight) = with_gradients(x, jnp.ones((groups, 2 // groups, 2, 2)), stride=2, groups=groups)
    assert all(np.isfinite(array).all() for array in (y, dx, d_weight))


X, W = np.ones((1, 4, 5, 5), np.float32), np.ones((6, 4, 3, 3), np.float32)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((X[0, 0], W), {}, ValueError, r"\[batch, channels, height, width\].*\(5, 5\)"),
        ((X, W[0]), {}, ValueError, "2 kernel axes"),
        ((X, W[:, :3]), {}, ValueError, "needs 3 input channels, but input has 4"),
        ((X, W[:, :1]), {"groups": 4}, ValueError, "groups must divide out_channels"),
        ((X, W), {"groups": 0}, ValueError, "groups must be at least 1"),
        ((X, W, np.ones(4, np.float32)), {}, ValueError, "each of the 6 output channels"),
        ((X, W), {"stride": 0}, ValueError, "stride must be at least 1"),
        ((X, W), {"stride": 1.5}, TypeError, "stride must be a whole number"),
        ((X, W), {"stride": (1, 1, 1)}, ValueError, "each of the 2 spatial axes"),
        ((X, W), {"padding": -1}, ValueError, "padding must be at least 0"),
        ((X, W), {"padding": "full"}, ValueError, "'same', 'valid'"),
        ((X, W), {"padding": "same", "stride": 2}, ValueError, "needs a stride of 1"),
        ((X, W), {"dilation": 3}, ValueError, "spans 7 elements of an axis that has 5"),
        ((X, W), {"layout": "CHWN"}, ValueError, "layout must be one of"),
        ((X[..., :0], W), {"padding": 2}, ValueError, "No spatial axis may be empty"),
        ((X, W.astype(np.float16)), {}, TypeError, "same type"),
    ],
)
def test_conv_refuses_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        zoo.conv2d(*args, **options)


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (W, {}, "needs 6 input channels, but input has 4"),
        (W[:4], {"stride": 2, "output_padding": 2}, "smaller than stride or dilation"),
        (W[:4], {"padding": 4}, "less than half of 7"),
    ],
)
def test_conv_transpose_refuses_bad_arguments(weight, options, message):
    with pytest.raises(ValueError, match=message):
        zoo.conv_transpose2d(X, weight, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ndim"), [("conv1d", 1), ("conv2d", 2), ("conv_transpose2d", 2)])
@settings(derandomize=True, deadline=None, max_examples=5)
@given(data=st.data())
def test_any_shape(name, ndim, data):
    def draw(low, high, count=ndim):
        return data.draw(st.tuples(*[st.integers(low, high)] * count))

    size, taps, stride, padding, dilation = draw(1, 12), draw(1, 3), draw(1, 3), draw(0, 2), draw(1, 2)
    batch, groups, inputs, outputs = draw(1, 3, count=4)
    size_, span = np.array(size), (np.array(taps) - 1) * dilation + 1
    if name == "conv_transpose2d":
        assume(((size_ - 1) * stride + span > 2 * np.array(padding)).all())
        weight = normal(groups * inputs, outputs, *taps)
    else:
        assume((span <= size_ + 2 * np.array(padding)).all())
        weight = normal(groups * outputs, inputs, *taps)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    assert check_case(
        find(name), Case("drawn", normal(batch, groups * inputs, *size), weight, **options)
    ).comparisons


@pytest.mark.slow
@pytest.mark.parametrize(("inputs", "outputs"), [(2, 1), (1, 2)])
def test_a_single_channel_in_the_tile_of_a_gpu(inputs, outputs):
    """That tile has 16 channels, so an array with one channel must not be taken for a broadcast one."""
    case = Case("one channel", normal(2, inputs, 5, 7), normal(outputs, inputs, 3, 3), normal(outputs))
    with emulated("gpu").pinned():
        assert check_case(find("conv2d"), case).comparisons
