import pytest
import torch.nn.functional as F


def _with_layout(fn, spatial_axes=None):
    def adapter(input, *args, layout="NCHW", **kwargs):
        if not layout.endswith("C"):
            return fn(input, *args, **kwargs)
        channels = -1 - (spatial_axes or input.ndim - 2)
        result = fn(input.movedim(-1, channels).contiguous(), *args, **kwargs)
        if isinstance(result, tuple):
            return tuple(y.movedim(channels, -1) for y in result)
        return result.movedim(channels, -1)

    return adapter


interpolate = _with_layout(F.interpolate)
pixel_shuffle = _with_layout(F.pixel_shuffle, 2)
adaptive_avg_pool2d = _with_layout(F.adaptive_avg_pool2d, 2)
adaptive_max_pool2d = _with_layout(F.adaptive_max_pool2d, 2)


def pixel_unshuffle(input, *args, **kwargs):
    if not input.numel():
        pytest.skip("PyTorch gives an empty input back in its old shape")
    return _with_layout(F.pixel_unshuffle, 2)(input, *args, **kwargs)
