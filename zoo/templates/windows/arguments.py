"""The arguments that convolution and pooling share: layouts, and sizes given once or for each axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from zoo.core import arguments
from zoo.templates.windows.geometry import Slide, Window

Sizes = int | Sequence[int]


def per_axis(name: str, value: Any, ndim: int, *, least: int) -> tuple[int, ...]:
    """Require one whole number, or one for each spatial axis."""
    values = list(value) if isinstance(value, tuple | list) else [value]
    if len(values) not in (1, ndim):
        raise ValueError(
            f"{name} must be one number, or one for each of the {ndim} spatial axes, but got {value}."
        )
    return tuple(arguments.whole_number(name, n, least=least) for n in values) * (ndim // len(values))


def to_batch(input: Array, ndim: int, layout: str) -> Array:
    """The input as [batch, channels, *spatial axes]."""
    last = arguments.channels_last(layout, ndim)
    if input.ndim not in (ndim + 1, ndim + 2):
        names = ("length", "height, width", "depth, height, width")[ndim - 1]
        wanted = f"{names}, channels" if last else f"channels, {names}"
        raise ValueError(f"input must be [batch, {wanted}] or [{wanted}], but has shape {input.shape}.")
    x = input if input.ndim == ndim + 2 else input[None]
    x = jnp.moveaxis(x, -1, 1) if last else x
    if 0 in x.shape[2:]:
        raise ValueError(f"No spatial axis may be empty, but input has shape {input.shape}.")
    return x


def from_batch(y: Array, input: Array, layout: str) -> Array:
    """Undo `to_batch`: a result in the input's layout, without a batch axis if the input had none."""
    y = jnp.moveaxis(y, 1, -1) if arguments.channels_last(layout, y.ndim - 2) else y
    return y if input.ndim == y.ndim else y[0]


def slide(
    inputs: int, taps: int, stride: int, dilation: int, before: int, after: int, ceil_mode: bool = False
) -> Slide:
    """Count the windows along one axis. With `ceil_mode` the last may hang over the end of the padding."""
    span, padded = (taps - 1) * dilation + 1, before + inputs + after
    outputs = (padded - span + (stride - 1 if ceil_mode else 0)) // stride + 1
    if ceil_mode and (outputs - 1) * stride >= before + inputs:  # but it may not start in the padding
        outputs -= 1
    if outputs < 1:
        raise ValueError(
            f"The window must fit in the padded input, but it spans {span} elements of an axis that has "
            f"{padded}. Use a smaller kernel or more padding, and check the layout."
        )
    return Slide(inputs, outputs, taps, stride, dilation, before)


def pooling_window(
    x: Array, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Window:
    """The path of a pooling window over the batch `x`. Without a stride, windows lie side by side."""
    n = x.ndim - 2
    taps = per_axis("kernel_size", kernel_size, n, least=1)
    is_given = stride is not None and not (isinstance(stride, tuple | list) and not stride)
    strides = per_axis("stride", stride, n, least=1) if is_given else taps
    pads = per_axis("padding", padding, n, least=0)
    if any(2 * pad > k for pad, k in zip(pads, taps, strict=True)):
        raise ValueError(
            f"padding must be at most half of kernel_size, but got {padding} and {kernel_size}. "
            "For more, pad the input with jnp.pad."
        )
    dilations = per_axis("dilation", dilation, n, least=1)
    ceil_modes = [arguments.flag("ceil_mode", ceil_mode)] * n
    return tuple(map(slide, x.shape[2:], taps, strides, dilations, pads, pads, ceil_modes))


def pooling_flops(ndim: int, reference: Callable[..., Any]) -> Callable[..., int]:
    """The `flops` of a pooling operator: one for each tap of each window."""

    def count(input: Array, kernel_size: Sizes, *args: Any, **kwargs: Any) -> int:
        y, *_ = jax.tree.leaves(jax.eval_shape(lambda x: reference(x, kernel_size, *args, **kwargs), input))
        return y.size * math.prod(per_axis("kernel_size", kernel_size, ndim, least=1))

    return count
