import numpy as np
import torch
import torch.nn.functional as F

import zoo


def gelu(input, approximate="none"):
    return F.gelu(input, approximate=approximate)


def softmax(input, dim=None, axis=None, mask=None):
    dim = axis if dim is None else dim
    if mask is None:
        return F.softmax(input, dim)
    return F.softmax(input.masked_fill(~mask, -1e300), dim) * mask


def log_softmax(input, dim=None, axis=None):
    return F.log_softmax(input, axis if dim is None else dim)


def cross_entropy(input, target, weight=None, **options):
    if weight is not None and not target.is_floating_point():
        weight = weight.detach()  # PyTorch refuses to differentiate it
    return F.cross_entropy(input, target, weight, **options)


def dropout(input, p=0.5, training=True, key=None):
    """PyTorch's own dropout where chance plays no part, and otherwise the zoo's mask with PyTorch's scale."""
    if not training or p in (0, 1):
        return F.dropout(input, p, training)
    mask = zoo.dropout(np.ones(input.shape, np.float32), p, key=key.numpy().astype(np.uint32)) != 0
    survivor = F.dropout(torch.ones(10_000, dtype=input.dtype), p).max()
    return input * (torch.tensor(np.asarray(mask)) * survivor)


def rms_norm(input, normalized_shape, weight=None, eps=None):
    # PyTorch's default follows the type that it computes in, which here is float64.
    return F.rms_norm(input, normalized_shape, weight, torch.finfo(torch.float32).eps if eps is None else eps)


def _with_stats(norm):
    def adapter(input, running_mean=None, running_var=None, return_stats=False, layout="NCHW", **options):
        axis = -1 if layout == "NHWC" else 1
        stats = [None if x is None else x.detach().clone() for x in (running_mean, running_var)]
        y = norm(input.movedim(axis, 1).contiguous(), *stats, **options).movedim(1, axis)
        return (y, *stats) if return_stats else y

    return adapter


batch_norm = _with_stats(F.batch_norm)
instance_norm = _with_stats(F.instance_norm)


def group_norm(input, num_groups, weight=None, layout="NCHW", **options):
    axis = -1 if layout == "NHWC" else 1
    if weight is None:  # PyTorch's backward pass fails on a bias without a weight
        weight = input.new_ones(input.shape[axis])
    return F.group_norm(input.movedim(axis, 1).contiguous(), num_groups, weight, **options).movedim(1, axis)
