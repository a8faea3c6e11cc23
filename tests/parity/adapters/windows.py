import torch.nn.functional as F


def _with_layout(fn, ndim):
    """PyTorch's function, with the zoo's `layout`."""

    def call(input, *args, layout="NCHW", **kwargs):
        if not layout.endswith("C"):
            return fn(input, *args, **kwargs)
        result = fn(input.movedim(-1, -ndim - 1), *args, **kwargs)
        if isinstance(result, tuple):
            return tuple(y.movedim(-ndim - 1, -1) for y in result)
        return result.movedim(-ndim - 1, -1)

    return call


conv1d, conv2d, conv3d = (_with_layout(getattr(F, f"conv{n}d"), n) for n in (1, 2, 3))
max_pool1d, max_pool2d, max_pool3d = (_with_layout(getattr(F, f"max_pool{n}d"), n) for n in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (_with_layout(getattr(F, f"avg_pool{n}d"), n) for n in (1, 2, 3))
conv_transpose2d = _with_layout(F.conv_transpose2d, 2)
conv_transpose1d = _with_layout(F.conv_transpose1d, 1)
