"""Adaptive pooling: the caller names the output's size, and the windows follow from it.

    Of m outputs over n inputs, output j covers the inputs from ⌊j n / m⌋ up to ⌈(j + 1) n / m⌉.

Unless m divides n, the windows differ in size and overlap, so no stride describes them. A table of taps
does. The mean or maximum of a rectangle is that of its rows' means or maxima, so the resampling template
pools one axis at a time.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator, per_element
from zoo.ops.nn.cases import adaptive_pool as cases
from zoo.templates.resample import Tap, Taps, reduce_taps, resample, resample_reference, shrinking_first

OutputSize = int | Sequence[int | None]


def windows(size: int, outputs: int) -> Taps:
    """The windows along one axis, with the weights that average each."""
    j = np.arange(outputs)
    start, stop = j * size // outputs, -(-(j + 1) * size // outputs)
    count = stop - start
    return Taps(size, start, count, np.ones(count.max(initial=1)) / count[:, None])


def _taps_by_axis(input: Array, output_size: Any, layout: str) -> dict[int, Taps]:
    """The windows along the height and along the width, by axis."""
    if input.ndim not in (3, 4):
        raise ValueError(f"input must be an image of 3 axes or a batch of 4, but has shape {input.shape}.")
    first = input.ndim - (3 if arguments.channels_last(layout, 2) else 2)
    if 0 in input.shape[first : first + 2]:
        raise ValueError(f"input must have a height and a width of at least 1, but has shape {input.shape}.")
    sizes = output_size if isinstance(output_size, tuple | list) else [output_size] * 2
    if len(sizes) != 2 or output_size is None:
        raise ValueError(f"output_size must be one number or a pair (height, width), but got {output_size}.")
    by_axis = {}
    for axis, size in enumerate(sizes, start=first):
        n = input.shape[axis]
        by_axis[axis] = windows(
            n, n if size is None else arguments.whole_number("output_size", size, least=0)
        )
    return by_axis


def adaptive_avg_pool2d_reference(input: Array, output_size: OutputSize, *, layout: str = "NCHW") -> Array:
    return resample_reference(input, _taps_by_axis(input, output_size, layout))


def adaptive_max_pool2d_reference(
    input: Array, output_size: OutputSize, return_indices: bool = False, *, layout: str = "NCHW"
) -> Array | tuple[Array, Array]:
    (h, rows), (w, cols) = _taps_by_axis(input, output_size, layout).items()
    # A short window is filled up by repeating its last pixel.
    i, j = (np.minimum(t.table()[0], (t.start + t.count - 1)[:, None]) for t in (rows, cols))
    index = i[:, None, :, None] * cols.size + j[None, :, None, :]
    index = index.reshape(rows.outputs, cols.outputs, i.shape[1] * j.shape[1])
    image = jnp.moveaxis(input, (h, w), (-2, -1))
    pixels = image.reshape(*image.shape[:-2], rows.size * cols.size)
    patches = pixels[..., index]
    first_largest = jnp.where(patches == patches.max(-1, keepdims=True), index, pixels.shape[-1]).min(-1)
    last_nan = jnp.where(jnp.isnan(patches), index, -1).max(-1)
    winner = jnp.where(last_nan >= 0, last_nan, first_largest)
    values = jnp.take_along_axis(pixels[..., None, :], winner, axis=-1)
    values, winner = (jnp.moveaxis(y, (-2, -1), (h, w)) for y in (values, winner))
    return (values, winner) if return_indices else values


def _keep_larger(
    stride: int, tap: Tap, totals: list[Array], x: Array, index_so_far: Array | int = 0
) -> list[Array]:
    """As in PyTorch, the first of equal pixels wins, and the last NaN beats everything."""
    best, best_index = totals
    index = index_so_far + tap.input * stride
    is_larger = (x > best) | ((x == best) & (index < best_index))
    wins = is_larger | (jnp.isnan(x) & (~jnp.isnan(best) | (index > best_index)))
    return [jnp.where(wins, x, best), jnp.where(wins, index, best_index)]


def _add_if_won(
    stride: int, size: int, tap: Tap, totals: list[Array], dy: Array, index: Array
) -> list[Array]:
    """Each pixel collects from the windows that it won, so no two grid steps write to one place."""
    winner = lax.rem(lax.div(index, jnp.int32(stride)), jnp.int32(size))
    return [totals[0] + jnp.where(winner == tap.output, dy, 0)]


def _max_pool(x: Array, by_axis: Mapping[int, Taps]) -> tuple[Array, Array]:
    passes = shrinking_first(by_axis)
    # An index is row × width + column. Each pass adds the term for its own axis.
    strides = {axis: math.prod(by_axis[later].size for later in by_axis if later > axis) for axis in by_axis}

    def forward(x: Array) -> tuple[tuple[Array, Array], list[Array]]:
        arrays, indices = [x], []
        for axis, taps in passes:
            arrays = reduce_taps(
                functools.partial(_keep_larger, strides[axis]),
                *arrays,
                taps=taps,
                axis=axis,
                init=[np.float32(-np.inf), np.int32(2**31 - 1)],
                dtypes=[x.dtype, jnp.int32],
                name="adaptive_max_pool2d",
            )
            indices.append(arrays[1])
        return (arrays[0], arrays[1]), indices

    def backward(indices: list[Array], d_out: tuple[Array, Any]) -> tuple[Array]:
        dy = d_out[0]
        for (axis, taps), index, dtype in zip(
            passes[::-1], indices[::-1], [jnp.float32, dy.dtype], strict=True
        ):
            (dy,) = reduce_taps(
                functools.partial(_add_if_won, strides[axis], taps.size),
                dy,
                index,
                taps=taps.transposed(),
                axis=axis,
                init=[np.float32(0)],
                dtypes=[dtype],
                name="adaptive_max_pool2d_backward",
            )
        return (dy,)

    differentiable = jax.custom_vjp(lambda x: forward(x)[0])
    differentiable.defvjp(forward, backward)
    return differentiable(x)


@operator(family="pooling", reference=adaptive_avg_pool2d_reference, cases=cases.AVG, flops=per_element(1))
@jitted
def adaptive_avg_pool2d(
    input: Float[Array, "*batch channels height width"], output_size: OutputSize, *, layout: str = "NCHW"
) -> Float[Array, "*batch channels rows columns"]:
    r"""Average an image down to a given size.

    $$y_{ij} = \operatorname{mean}\{x_{hw} \mid h \in R_i(H, H_\text{out}),\ w \in R_j(W, W_\text{out})\}
    \qquad R_j(n, m) = \big[\lfloor jn/m \rfloor, \lceil (j+1)n/m \rceil\big)$$

    Args:
        input: [N, C, H, W] or [C, H, W].
        output_size: One number or (height, width). `None` in the pair keeps that axis's size. It may be
            larger than the input.
        layout: "NHWC" puts the channels last, in the input and the result.

    Examples:
        >>> zoo.adaptive_avg_pool2d(jnp.arange(10.0).reshape(1, 1, 10), (None, 3))
        Array([[[1.5, 4.5, 7.5]]], dtype=float32)
    """
    arguments.floats(input=input)
    changed = {
        axis: t for axis, t in _taps_by_axis(input, output_size, layout).items() if t.outputs != t.size
    }
    return resample(input, changed, name="adaptive_avg_pool2d")


@operator(family="pooling", reference=adaptive_max_pool2d_reference, cases=cases.MAX, flops=per_element(1))
@jitted
def adaptive_max_pool2d(
    input: Float[Array, "*batch channels height width"],
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    layout: str = "NCHW",
) -> Float[Array, "*pooled"] | tuple[Float[Array, "*pooled"], Int[Array, "*pooled"]]:
    r"""Shrink an image to a given size, keeping the largest pixel of each window.

    $$y_{ij} = \max\{x_{hw} \mid h \in R_i(H, H_\text{out}),\ w \in R_j(W, W_\text{out})\}
    \qquad R_j(n, m) = \big[\lfloor jn/m \rfloor, \lceil (j+1)n/m \rceil\big)$$

    Args:
        input: [N, C, H, W] or [C, H, W]. A window that holds a NaN gives NaN. Of equal pixels, the first
            gets the gradient.
        output_size: One number or (height, width). `None` in the pair keeps that axis's size. It may be
            larger than the input.
        return_indices: Also give the place of each maximum, as row × W + column.
        layout: "NHWC" puts the channels last, in the input and the results.

    Returns:
        The maxima, or (maxima, indices).

    Differences from PyTorch:
        The indices are int32.

    Examples:
        >>> zoo.adaptive_max_pool2d(jnp.array([[[1.0, 5.0, 2.0, 3.0, 3.0]]]), (1, 2), return_indices=True)
        (Array([[[5., 3.]]], dtype=float32), Array([[[1, 3]]], dtype=int32))
    """
    arguments.floats(input=input)
    values, indices = _max_pool(input, _taps_by_axis(input, output_size, layout))
    return (values, indices) if arguments.flag("return_indices", return_indices) else values
