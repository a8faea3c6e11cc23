"""Pixel shuffle: trade channels for resolution.

    y[c, h r + i, w r + j] = x[c r² + i r + j, h, w]

There is no arithmetic. With the channels seen as (c, i, j), the operator only puts the sides in another
order. A grid step reads the same tile of r² channels and weaves them into one tile that is r times as tall
and as wide. The gradient is the same kernel with the two orders swapped.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.compiled import compiled
from zoo.core.launch import Ids, Operand, Refs, launch
from zoo.core.registry import operator
from zoo.core.target import Target, per_target
from zoo.core.tiles import Axis, load, store
from zoo.ops.nn.cases import pixel_shuffle as cases


def pixel_shuffle_reference(input: Array, upscale_factor: int, *, layout: str = "NCHW") -> Array:
    x = jnp.moveaxis(input, -1, -3) if layout.endswith("C") else input
    *batch, channels, h, w = x.shape
    r = upscale_factor
    x = x.reshape(*batch, channels // r**2, r, r, h, w)
    y = jnp.einsum("...cijhw->...chiwj", x).reshape(*batch, channels // r**2, h * r, w * r)
    return jnp.moveaxis(y, -3, -1) if layout.endswith("C") else y


@per_target
def _move(target: Target, x: Array, r: int, undo: bool) -> Array:
    """From packed planes [P, r, r, H, W] to spread ones [P, H r, W r], or with `undo` the other way."""
    height, width = (x.shape[1] // r, x.shape[2] // r) if undo else x.shape[3:]
    # A GPU rounds lengths up to powers of two, and r may not be one. There a step takes one (i, j).
    square = Axis(r, target.pick(cpu=r, tpu=r, gpu=1))
    pixels = target.pick(cpu=2**16 // r**2, tpu=8 * 128, gpu=2**11)
    cols = target.split(width, target.pick(cpu=pixels, tpu=128, gpu=pixels))
    rows = target.split(height, target.pick(cpu=pixels // cols.tile, tpu=8, gpu=pixels // cols.tile))
    planes = target.split(len(x), target.pick(cpu=pixels, tpu=1, gpu=pixels) // (rows.tile * cols.tile))

    def tiling(axes: Sequence[Axis], index: Callable[..., Ids]) -> Operand:
        return Operand(ShapeDtypeStruct([a.size for a in axes], x.dtype), [a.tile for a in axes], index)

    packed = tiling([planes, square, square, rows, cols], lambda p, h, w, i, j: (p, i, j, h, w))
    spread = tiling([planes, rows, square, cols, square], lambda p, h, w, i, j: (p, h, i, w, j))
    tile_shape, order = (spread.block, (0, 2, 4, 1, 3)) if undo else (packed.block, (0, 3, 1, 4, 2))
    if square.count == 1:  # a TPU would pad a last side of r to 128, so keep (h, i) and (w, j) merged
        merged = [Axis(side.size * r, side.tile * r) for side in (rows, cols)]
        spread = tiling([planes, *merged], lambda p, h, w, i, j: (p, h, w))
    source, result = (spread, packed) if undo else (packed, spread)

    def body(ids: Ids, refs: Refs) -> None:
        store(refs.y, load(refs.x).reshape(tile_shape).transpose(order).reshape(refs.y.shape))

    (y,) = launch(
        target,
        body,
        name="pixel_shuffle_backward" if undo else "pixel_shuffle",
        grid=[side.count for side in (planes, rows, cols, square, square)],
        inputs={"x": dataclasses.replace(source, array=x.reshape(source.array.shape))},
        outputs={"y": result},
    )
    return y if undo else y.reshape(len(x), height * r, width * r)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _shuffle(r: int, undo: bool, x: Array) -> Array:
    return _move(x, r, undo)


_shuffle.defvjp(lambda *args: (_shuffle(*args), None), lambda r, undo, _, dy: (_shuffle(r, not undo, dy),))


@operator(
    family="resampling",
    reference=pixel_shuffle_reference,
    cases=cases.PIXEL_SHUFFLE,
    flops=lambda *_, **__: 0,
)
@compiled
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
    arguments.floats(input=input)
    r = arguments.whole_number("upscale_factor", upscale_factor, least=1)
    channels_last = arguments.channels_last(layout, 2)
    if input.ndim < 3:
        raise ValueError(f"input must have channels, a height and a width, but has shape {input.shape}.")
    x = jnp.moveaxis(input, -1, -3) if channels_last else input
    *batch, channels, h, w = x.shape
    if channels % r**2:
        raise ValueError(
            f"The channels must be a multiple of upscale_factor² = {r**2}, but an input of shape "
            f"{input.shape} in layout {layout} has {channels}."
        )
    c = channels // r**2
    y = _shuffle(r, False, x.reshape(math.prod(batch) * c, r, r, h, w)).reshape(*batch, c, h * r, w * r)
    return jnp.moveaxis(y, -3, -1) if channels_last else y
