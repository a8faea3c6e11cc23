"""Transposed convolution in one and two dimensions.

    y[o, p × stride + t × dilation − padding] += W[c, o, t] x[c, p]

A convolution is a linear map, and this is that map's transpose: its backward pass, used as a layer. Where a
stride shrinks an image, the transpose enlarges it. So it has no kernel of its own. It runs those of
conv_kernels.py with the two directions exchanged.

Each phase of the result visits only its own taps, so no work goes into the zeros that the textbook
picture puts between the input's pixels.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator
from zoo.ops.nn.cases import conv_transpose as cases
from zoo.ops.nn.conv import as_column, by_group, check_weights, convolution
from zoo.templates.windows.arguments import Sizes, from_batch, per_axis, to_batch
from zoo.templates.windows.geometry import Slide, Window


def _window(
    x: Array, weight: Array, stride: Sizes, padding: Sizes, output_padding: Sizes, dilation: Sizes
) -> Window:
    """The path of the convolution that is transposed. Its *outputs* are this operator's input."""

    def along(size: int, taps: int, stride: int, dilation: int, padding: int, extra: int) -> Slide:
        if extra >= max(stride, dilation):
            raise ValueError(
                f"output_padding must be smaller than stride or dilation, but got {extra} with "
                f"stride {stride} and dilation {dilation}. For more, pad the result with jnp.pad."
            )
        whole = (size - 1) * stride + (taps - 1) * dilation + 1 + extra
        if whole <= 2 * padding:
            raise ValueError(
                f"padding is cut from both ends of the result, so it must be less than half of {whole}, "
                f"but got {padding}."
            )
        return Slide(whole - 2 * padding, size, taps, stride, dilation, padding)

    n = x.ndim - 2
    steps = per_axis("stride", stride, n, least=1), per_axis("dilation", dilation, n, least=1)
    pads = per_axis("padding", padding, n, least=0), per_axis("output_padding", output_padding, n, least=0)
    return tuple(map(along, x.shape[2:], weight.shape[2:], *steps, *pads))


def conv_transpose_reference(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    layout: str = "NCHW",
) -> Array:
    n = weight.ndim - 2
    x = to_batch(input, n, layout)
    window = _window(x, weight, stride, padding, output_padding, dilation)
    x = x.reshape(len(x), groups, len(weight) // groups, *x.shape[2:])
    filters = weight.reshape(groups, len(weight) // groups, *weight.shape[1:])
    stamps = jnp.einsum("ngci,gcou->ngoiu" if n == 1 else "ngcij,gcouv->ngoiujv", x, filters)
    stamps, places = lax.collapse(stamps, 1, 3), np.ix_(*(slide.visited().ravel() for slide in window))
    y = jnp.zeros((*stamps.shape[:2], *(slide.inputs for slide in window)), x.dtype)
    stamps = stamps.reshape(*stamps.shape[:2], *(place.size for place in places))
    y = y.at[:, :, *places].add(stamps, mode="drop", wrap_negative_indices=False)
    return from_batch(y if bias is None else y + as_column(bias, n), input, layout)


def _conv_transpose(
    n: int, input: Array, weight: Array, bias: Array | None, path: Any, groups: int, layout: str
) -> Array:
    arguments.floats(input=input, weight=weight)
    x = to_batch(input, n, layout)
    check_weights(x, weight, bias, groups, transposed=True)
    y = convolution(f"conv_transpose{n}d", _window(x, weight, *path), True, x, by_group(weight, groups), bias)
    return from_batch(y, input, layout)


def _flops(input: Array, weight: Array, *_: Any, **__: Any) -> int:
    return 2 * input.size * math.prod(weight.shape[1:])


_declare = functools.partial(operator, family="convolution", reference=conv_transpose_reference, flops=_flops)


@_declare(cases=cases.CONV_TRANSPOSE1D)
@jitted
def conv_transpose1d(
    input: Float[Array, "*batch in_channels length"],
    weight: Float[Array, "in_channels out_per_group kernel_length"],
    bias: Float[Array, "out_channels"] | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    layout: str = "NCL",
) -> Float[Array, "*batch out_channels out_length"]:
    r"""Stamp a filter onto the result for each element of a sequence, which lengthens it.

    $$y_{o,\; si + du - p} \mathrel{+=} \sum_c W_{c,o,u} \, x_{c,i}$$

    Args:
        input: [batch, in_channels, length]. The batch axis may be left out.
        weight: [in_channels, out_channels / groups, kernel_length].
        bias: [out_channels].
        stride: $s$, the step between stamps.
        padding: $p$, the elements cut from each end of the result.
        output_padding: $q$, the elements added to the far end. Less than `stride` or `dilation`.
        groups: Splits the channels into groups that do not mix.
        dilation: $d$, the step between a filter's taps.
        layout: `"NLC"` if the input and the result have their channels last. The weight does not change.

    Returns:
        [batch, out_channels, length], where an axis of $n$ with $k$ taps has become
        $(n - 1)s + d(k - 1) + 1 - 2p + q$.

    Examples:
        >>> zoo.conv_transpose1d(jnp.array([[1.0, 2.0]]), jnp.ones((1, 1, 3)), stride=2)
        Array([[1., 1., 3., 2., 2.]], dtype=float32)
    """
    return _conv_transpose(
        1, input, weight, bias, (stride, padding, output_padding, dilation), groups, layout
    )


@_declare(cases=cases.CONV_TRANSPOSE2D)
@jitted
def conv_transpose2d(
    input: Float[Array, "*batch in_channels height width"],
    weight: Float[Array, "in_channels out_per_group kernel_height kernel_width"],
    bias: Float[Array, "out_channels"] | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    layout: str = "NCHW",
) -> Float[Array, "*batch out_channels out_height out_width"]:
    r"""Stamp a filter onto the result for each pixel of an image, which enlarges it.

    $$y_{o,\; si + du - p,\; sj + dv - p} \mathrel{+=} \sum_c W_{c,o,u,v} \, x_{c,i,j}$$

    Args:
        input: [batch, in_channels, height, width]. The batch axis may be left out.
        weight: [in_channels, out_channels / groups, kernel_height, kernel_width].
        bias: [out_channels].
        stride: $s$, the step between stamps. One number, or one for each axis; so are the other sizes.
        padding: $p$, the elements cut from each end of the result.
        output_padding: $q$, the elements added to the far end. Less than `stride` or `dilation`.
        groups: Splits the channels into groups that do not mix.
        dilation: $d$, the step between a filter's taps.
        layout: `"NHWC"` if the input and the result have their channels last. The weight does not change.

    Returns:
        [batch, out_channels, height, width], where an axis of $n$ with $k$ taps has become
        $(n - 1)s + d(k - 1) + 1 - 2p + q$.

    Examples:
        >>> zoo.conv_transpose2d(jnp.array([[[1.0, 2.0]]]), jnp.ones((1, 1, 2, 2)), stride=2)
        Array([[[1., 1., 2., 2.],
                [1., 1., 2., 2.]]], dtype=float32)
    """
    return _conv_transpose(
        2, input, weight, bias, (stride, padding, output_padding, dilation), groups, layout
    )
