"""Pixel shuffle and its inverse: trade channels for resolution, and back.

    y[c, h r + i, w r + j] = x[c r² + i r + j, h, w]

There is no arithmetic. With the channels seen as (c, i, j), the operator only puts the axes in another
order. A grid step reads the same tile of r² channels and weaves them into one tile that is r times as tall
and as wide. The inverse is the same kernel with the two orders swapped, and each is the other's gradient.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.call import pallas_call, tiled
from zoo.core.jit import jitted
from zoo.core.registry import operator
from zoo.core.target import Target
from zoo.core.tiles import Axis, load, store
from zoo.ops.nn.cases import pixel_shuffle as cases


def pixel_shuffle_reference(input: Array, upscale_factor: int, *, layout: str = "NCHW") -> Array:
    x = jnp.moveaxis(input, -1, -3) if layout.endswith("C") else input
    *batch, channels, h, w = x.shape
    r = upscale_factor
    x = x.reshape(*batch, channels // r**2, r, r, h, w)
    y = jnp.einsum("...cijhw->...chiwj", x).reshape(*batch, channels // r**2, h * r, w * r)
    return jnp.moveaxis(y, -3, -1) if layout.endswith("C") else y


def pixel_unshuffle_reference(input: Array, downscale_factor: int, *, layout: str = "NCHW") -> Array:
    x = jnp.moveaxis(input, -1, -3) if layout.endswith("C") else input
    *batch, c, height, width = x.shape
    r = downscale_factor
    x = x.reshape(*batch, c, height // r, r, width // r, r)
    y = jnp.einsum("...chiwj->...cijhw", x).reshape(*batch, c * r**2, height // r, width // r)
    return jnp.moveaxis(y, -3, -1) if layout.endswith("C") else y


@tiled
def _move(target: Target, x: Array, r: int, undo: bool) -> Array:
    """From packed planes [P, r, r, H, W] to spread ones [P, H r, W r], or with `undo` the other way."""
    height, width = (x.shape[1] // r, x.shape[2] // r) if undo else x.shape[3:]
    # A GPU rounds lengths up to powers of two, and r may not be one. There a step takes one (i, j).
    square = Axis(r, target.pick(cpu=r, tpu=r, gpu=1))
    planes, rows, columns = target.tiles(
        {"planes": len(x), "rows": height, "columns": width},
        cpu=(1, 1, 2**16 // r**2),
        tpu=(1, 8, 128),
        gpu=(1, 1, 2**11),
        stretch=True,
    )

    def tiling(axes: Sequence[Axis], index_map: Callable[..., Any]) -> tuple[list[int], Any]:
        """An array's shape and its BlockSpec."""
        return [axis.size for axis in axes], pl.BlockSpec([axis.tile for axis in axes], index_map)

    packed = tiling([planes, square, square, rows, columns], lambda p, h, w, i, j: (p, i, j, h, w))
    spread = tiling([planes, rows, square, columns, square], lambda p, h, w, i, j: (p, h, i, w, j))
    tile, order = (
        (spread[1].block_shape, (0, 2, 4, 1, 3)) if undo else (packed[1].block_shape, (0, 3, 1, 4, 2))
    )
    if square.count == 1:  # a TPU would pad a last axis of r to 128, so keep (h, i) and (w, j) merged
        merged = [Axis(axis.size * r, axis.tile * r) for axis in (rows, columns)]
        spread = tiling([planes, *merged], lambda p, h, w, i, j: (p, h, w))
    (in_shape, in_spec), (out_shape, out_spec) = (spread, packed) if undo else (packed, spread)

    def shuffle_kernel(x_ref: Any, y_ref: Any) -> None:
        store(y_ref, load(x_ref).reshape(tile).transpose(order).reshape(y_ref.shape))

    y = pallas_call(
        shuffle_kernel,
        ShapeDtypeStruct(out_shape, x.dtype),
        name="pixel_unshuffle" if undo else "pixel_shuffle",
        grid=tuple(axis.count for axis in (planes, rows, columns, square, square)),
        in_specs=[in_spec],
        out_specs=out_spec,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 5),
    )(x.reshape(in_shape))
    return y if undo else y.reshape(len(x), height * r, width * r)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _shuffle(r: int, undo: bool, x: Array) -> Array:
    return _move(x, r, undo)


_shuffle.defvjp(lambda *args: (_shuffle(*args), None), lambda r, undo, _, dy: (_shuffle(r, not undo, dy),))


def _channels_first(input: Array, layout: str) -> Array:
    arguments.floats(input=input)
    channels_last = arguments.channels_last(layout, 2)
    if input.ndim < 3:
        raise ValueError(f"input must have channels, a height and a width, but has shape {input.shape}.")
    return jnp.moveaxis(input, -1, -3) if channels_last else input


@operator(
    family="resampling",
    reference=pixel_shuffle_reference,
    cases=cases.PIXEL_SHUFFLE,
    flops=lambda *_, **__: 0,
)
@jitted
def pixel_shuffle(
    input: Float[Array, "*batch channels height width"], upscale_factor: int, *, layout: str = "NCHW"
) -> Float[Array, "*batch fewer_channels taller wider"]:
    r"""Spread each group of r² channels over a square of r × r pixels.

    $$y_{c,\ hr+i,\ wr+j} = x_{cr^2+ir+j,\ h,\ w}$$

    Args:
        input: [..., C r², H, W].
        upscale_factor: r.
        layout: "NHWC" puts the channels last, in the input and the result. Their order is the same.

    Returns:
        [..., C, H r, W r].

    Examples:
        >>> zoo.pixel_shuffle(jnp.arange(4.0).reshape(4, 1, 1), 2)
        Array([[[0., 1.],
                [2., 3.]]], dtype=float32)
    """
    x = _channels_first(input, layout)
    r = arguments.whole_number("upscale_factor", upscale_factor, least=1)
    *batch, channels, h, w = x.shape
    if channels % r**2:
        raise ValueError(
            f"The channels must be a multiple of upscale_factor² = {r**2}, but an input of shape "
            f"{input.shape} in layout {layout} has {channels}."
        )
    c = channels // r**2
    y = _shuffle(r, False, x.reshape(math.prod(batch) * c, r, r, h, w)).reshape(*batch, c, h * r, w * r)
    return jnp.moveaxis(y, -3, -1) if layout.endswith("C") else y


@operator(
    family="resampling",
    reference=pixel_unshuffle_reference,
    cases=cases.PIXEL_UNSHUFFLE,
    flops=lambda *_, **__: 0,
)
@jitted
def pixel_unshuffle(
    input: Float[Array, "*batch channels height width"], downscale_factor: int, *, layout: str = "NCHW"
) -> Float[Array, "*batch more_channels shorter narrower"]:
    r"""Gather each square of r × r pixels into r² channels. This undoes `pixel_shuffle`.

    $$y_{cr^2+ir+j,\ h,\ w} = x_{c,\ hr+i,\ wr+j}$$

    Args:
        input: [..., C, H r, W r].
        downscale_factor: r.
        layout: "NHWC" puts the channels last, in the input and the result. Their order is the same.

    Returns:
        [..., C r², H, W].

    Differences from PyTorch:
        An empty input gives that shape too. PyTorch leaves its shape as it is.

    Examples:
        >>> zoo.pixel_unshuffle(jnp.arange(4.0).reshape(1, 2, 2), 2).shape
        (4, 1, 1)
    """
    x = _channels_first(input, layout)
    r = arguments.whole_number("downscale_factor", downscale_factor, least=1)
    *batch, c, height, width = x.shape
    if height % r or width % r:
        raise ValueError(
            f"The height and the width must be multiples of downscale_factor = {r}, but an input of shape "
            f"{input.shape} in layout {layout} has {height} and {width}. Crop or pad it."
        )
    y = _shuffle(r, True, x.reshape(math.prod(batch) * c, height, width))
    y = y.reshape(*batch, c * r**2, height // r, width // r)
    return jnp.moveaxis(y, -3, -1) if layout.endswith("C") else y
