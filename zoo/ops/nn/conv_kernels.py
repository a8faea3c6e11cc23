"""The kernels of convolution.

    y[o, p] = Σ W[o, c, t] x[c, p + shift(t)]           over input channels c and taps t
    dx[c, p] = Σ W[o, c, t] dy[o, p − shift(t)]         over output channels o and taps t
    dW[o, c, t] = Σ dy[o, p] x[c, p + shift(t)]         over pixels p

A *tap* is one position of the filter: a 3 × 3 has nine. Each sum is a matmul in which one factor is a *patch
matrix*, with a row for each channel and tap, and a column for each pixel. The whole of it would hold every
pixel nine times, so it is never built. A step makes just its own tile of it, from shifted slices of a tile of
the image with a *halo*, the border that the taps reach into. That is the *implicit GEMM* of lesson 16.

The first two sums differ only in the direction of the shifts and a transposed weight, so they are one kernel.
For 3 × 3 filters on images of 56 × 56, a CPU's blocks are these. `windows/halo.py` makes the first and last.

    x        [64 inputs, 2 + 2 rows, 56 + 2 columns]      neighbouring blocks overlap by their halos
    weight   [up to 256 outputs, 64 inputs × 9 taps]
    y        [up to 256 outputs, 2 rows, 56 columns]      summed in float32 scratch, as [outputs, 112 pixels]
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from zoo.core.call import pallas_call, tiled
from zoo.core.target import Target
from zoo.core.tiles import Axis, dot, load, store, widen
from zoo.templates.reduce import sum_over
from zoo.templates.windows.geometry import Window
from zoo.templates.windows.halo import HaloTiles
from zoo.templates.windows.tpu import window_tiles


def _tiles(
    target: Target, window: Window, x: Array, outputs: int, inputs: int, backward: bool = False
) -> tuple[Axis, Axis, HaloTiles]:
    """The matmul's m is the output channels, its n the pixels, and its k the input channels and the taps."""
    most = target.pick(cpu=128, tpu=1024, gpu=128)
    pixels = window_tiles(target, window, len(x), backward=backward, pixels=most)
    outs, ins = target.tiles(
        {"outputs": outputs, "inputs": inputs},
        cpu=(256, 576 // pixels.taps.per_tile),  # so that k is 576: 64 channels of a 3 × 3
        tpu=(256, 256),
        gpu=(64, 128 // x.dtype.itemsize),
        matrix=True,
    )
    return outs, ins, pixels


def _patch_matrix(tiles: list[Array]) -> Array:
    """From a tile [channels, *pixels] for each tap, to one matrix [channels × taps, pixels]."""
    stacked = tiles[0] if len(tiles) == 1 else jnp.stack(tiles, axis=1)
    return stacked.reshape(len(tiles[0]) * len(tiles), -1)


def _by_group(images: Array, groups: int) -> Array:
    return images.reshape(len(images), groups, images.shape[1] // groups, *images.shape[2:])


@tiled
def convolve(
    target: Target, window: Window, x: Array, weight: Array, bias: Array | None, *, backward: bool, name: str
) -> Array:
    """Slide `weight`, [groups, outputs, inputs, taps], over images [batch, groups × inputs, *spatial axes].

    With `backward`, the images are at the window's outputs, and the result is at its inputs.
    """
    groups, outputs, inputs, _ = weight.shape
    outs, ins, pixels = _tiles(target, window, x, outputs, inputs, backward)
    taps = pixels.taps
    k = Axis(inputs * taps.per_tile, ins.tile * taps.per_tile)

    # The table says, for each phase, how many tiles of taps it has and how far each is shifted.
    def conv_kernel(
        table_ref: Any, x_ref: Any, w_ref: Any, bias_ref: Any, out_ref: Any, total_ref: Any
    ) -> None:
        f, p, c, t = map(pl.program_id, range(2, 6))

        @pl.when((c == 0) & (t == 0))
        def _() -> None:
            total_ref[...] = jnp.zeros_like(total_ref)

        @pl.when(taps.has(table_ref, f, t))
        def _() -> None:
            patches = _patch_matrix([ins.mask(tile, c, 0) for tile in pixels.read(x_ref, table_ref, f, p, t)])
            total_ref[...] += dot(k.mask(w_ref[...], c, 1), patches)

        @pl.when((c == ins.count - 1) & (t == taps.count - 1))
        def _() -> None:
            total = total_ref[...] if bias_ref is None else total_ref[...] + load(bias_ref)
            store(out_ref, total.reshape(out_ref.shape))

    grid = (
        groups,  # g
        outs.count,  # o: the tile of output channels
        taps.phases,  # f: only one, except that backward with a stride of 2, even and odd pixels go apart
        pixels.count,  # p: the tile of pixels, which is a rectangle in one image of the batch
        ins.count,  # c: the tile of input channels, summed
        taps.count,  # t: the tile of taps, summed. A CPU takes up to 49 in a step, and a TPU or GPU one.
    )
    shape = (len(x), groups, outputs, *(slide.inputs if backward else slide.outputs for slide in window))
    # These two maps name a group, a tile of channels, and then what `pixels` turns into rows and columns.
    images, x_spec = pixels.source(_by_group(x, groups), ins, lambda g, o, f, p, c, t: (g, c, f, p, t))
    out, out_spec = pixels.result(ShapeDtypeStruct(shape, x.dtype), outs, lambda g, o, f, p, *_: (g, o, f, p))
    weight = lax.collapse(jnp.moveaxis(taps.in_order(weight), 3, 1), 3)  # [groups, tiles of taps, outputs, k]
    w_spec = pl.BlockSpec(
        (None, None, outs.tile, k.tile), lambda g, o, f, p, c, t, _: (g, f * taps.count + t, o, c)
    )
    bias_spec = pl.BlockSpec((None, outs.tile, 1), lambda g, o, *_: (g, o, 0))
    y = pallas_call(
        conv_kernel,
        out,
        name=name,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=grid,
            in_specs=[x_spec, w_spec, None if bias is None else bias_spec],
            out_specs=out_spec,
            scratch_shapes=[pltpu.VMEM((outs.tile, math.prod(pixels.shape)), jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 4 + ("arbitrary",) * 2),
    )(pixels.table, images, weight, None if bias is None else bias.reshape(groups, outputs, 1))
    return lax.collapse(pixels.images(y, shape), 1, 3)


@tiled
def weight_gradient(target: Target, window: Window, x: Array, dy: Array, *, groups: int, name: str) -> Array:
    """[groups, outputs, inputs, taps], from the images at the window's inputs and at its outputs.

    It is a small result of a long sum, so the pixels are split into parts that run side by side.
    """
    dtype, x, dy = x.dtype, _by_group(x, groups), _by_group(dy, groups)
    outs, ins, pixels = _tiles(target, window, x, dy.shape[2], x.shape[2])
    taps = pixels.taps
    kept = groups, outs.count, ins.count, taps.count
    loaded = (outs.tile + ins.tile * taps.per_tile) * math.prod(pixels.shape)
    parts = target.parts(pixels.count, programs=math.prod(kept), elements=loaded)

    def weight_kernel(table_ref: Any, x_ref: Any, dy_ref: Any, real_ref: Any, dw_ref: Any) -> None:
        part, t, step = pl.program_id(0), pl.program_id(4), pl.program_id(5)
        p = parts.index(part, step)

        @pl.when(step == 0)
        def _() -> None:
            dw_ref[...] = jnp.zeros_like(dw_ref)

        @pl.when(parts.has(part, step))
        def _() -> None:
            # A pixel that is no output has a gradient of 0, but its window may hold NaN, and 0 × NaN is NaN.
            is_real = pixels.mask(real_ref[...], p) > 0
            tiles = pixels.read(x_ref, table_ref, 0, p, t)
            tiles = [jnp.where(is_real, widen(tile), 0).astype(tile.dtype) for tile in tiles]
            dy = pixels.mask(dy_ref[...], p).reshape(outs.tile, -1)
            dw_ref[...] += dot(_patch_matrix(tiles), dy, transpose_b=True)

    def output_index(part: Any, g: Any, o: Any, c: Any, t: Any, step: Any) -> tuple[Any, ...]:
        return g, o, 0, parts.index(part, step)

    x, x_spec = pixels.source(x, ins, lambda part, g, o, c, t, step: (g, c, 0, parts.index(part, step), t))
    real = jnp.ones((1, 1, 1, *dy.shape[3:]), jnp.int32)
    real, real_spec = pixels.result(real, Axis(1, 1), lambda *ids: (0, 0, *output_index(*ids)[2:]))
    dy, dy_spec = pixels.result(dy, outs, output_index)
    partial = pallas_call(
        weight_kernel,
        ShapeDtypeStruct((parts.count, groups, taps.count, ins.size * taps.per_tile, outs.size), jnp.float32),
        name=name,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(parts.count, *kept, parts.steps),
            in_specs=[x_spec, dy_spec, real_spec],
            out_specs=pl.BlockSpec(
                (None, None, None, ins.tile * taps.per_tile, outs.tile),
                lambda part, g, o, c, t, *_: (part, g, t, c, o),
            ),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 5 + ("arbitrary",)),
    )(pixels.table, x, dy, real)
    dw = sum_over(partial, [0], name=f"{name}_parts") if parts.count > 1 else partial
    dw = dw.reshape(groups, taps.count, ins.size, taps.per_tile, outs.size).transpose(0, 4, 2, 1, 3)
    return taps.out_of_order(dw).astype(dtype)
