"""The pooling template: a reduction over each window, in which channels do not mix.

Max pooling, average pooling and depthwise convolution differ only in what a tap adds to the accumulator.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from zoo.core.call import pallas_call, tiled
from zoo.core.target import Target
from zoo.core.tiles import Axis, load, store, widen
from zoo.templates.windows.geometry import Window
from zoo.templates.windows.halo import HaloTiles
from zoo.templates.windows.tpu import window_tiles


def channel_by_channel(
    target: Target, window: Window, shape: Sequence[int], *, backward: bool = False
) -> tuple[Axis, HaloTiles]:
    """The tiles of channels and of pixels, for images of this shape. Small images get more channels."""
    most = target.pick(cpu=2048, tpu=2048, gpu=256)
    pixels = window_tiles(target, window, shape[0], backward=backward, pixels=most)
    size = max(math.prod(pixels.shape), 16)
    (channels,) = target.tiles({"channels": shape[1]}, cpu=(2**13 // size,), tpu=(64,), gpu=(2**11 // size,))
    return channels, pixels


@tiled
def pool_windows(
    target: Target,
    step: Callable[..., Sequence[Array]],
    window: Window,
    sources: Sequence[tuple[Array, float]],
    *,
    init: Sequence[np.number],
    dtypes: Sequence[Any],
    name: str,
    backward: bool = False,
    per_pixel: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    finish: Callable[..., Sequence[Array]] = lambda totals, per_pixel: totals,
) -> list[Array]:
    """For each pixel of the result, run `totals = step(totals, per_pixel, *tiles)` over its taps.

    Args:
        step: Gets a 32-bit tile of each source for one tap.
        sources: Images [batch, channels, *spatial axes], each with the value of its padding. After the first,
            one may be [1, 1, ...], and then serves every image and channel.
        init: Where each total begins, as a 32-bit number.
        dtypes: The type that each total is stored as.
        backward: Whether to go from the window's outputs to its inputs.
        per_pixel: [1, 1, ...], with a value for each pixel of the result.
        weight: [channels, taps]. `step` gets the tap's column after the tiles.
        bias: [channels], which is added to the results.
        finish: From the last totals and `per_pixel`, the results.
    """
    batch, size = sources[0][0].shape[:2]
    shape = (batch, 1, size, *(slide.inputs if backward else slide.outputs for slide in window))
    if 0 in shape:
        return [jnp.zeros(shape, dtype)[:, 0] for dtype in dtypes]
    channels, pixels = channel_by_channel(target, window, (batch, size), backward=backward)
    taps, column = pixels.taps, (channels.tile, *[1] * len(pixels.shape))

    def pool_kernel(table_ref: Any, source_refs: Any, per_pixel_ref: Any, filters: Any, *refs: Any) -> None:
        out_refs, total_refs = refs[: len(dtypes)], refs[len(dtypes) :]
        (weight_ref, bias_ref), (f, p, t) = filters, map(pl.program_id, range(1, 4))

        @pl.when(t == 0)
        def _() -> None:
            for total_ref, value in zip(total_refs, init, strict=True):
                total_ref[...] = jnp.full_like(total_ref, value)

        @pl.when(taps.has(table_ref, f, t))
        def _() -> None:
            totals: Sequence[Array] = [ref[...] for ref in total_refs]
            reads = [pixels.read(x, table_ref, f, p, t, sources[n][1]) for n, x in enumerate(source_refs)]
            if weight_ref is not None:
                reads.append([widen(weight_ref[n]).reshape(column) for n in range(taps.per_tile)])
            for tiles in zip(*reads, strict=True):
                totals = step(totals, jax.tree.map(load, per_pixel_ref), *map(widen, tiles))
            for total_ref, total in zip(total_refs, totals, strict=True):
                total_ref[...] = total

        @pl.when(t == taps.count - 1)
        def _() -> None:
            results = finish([ref[...] for ref in total_refs], jax.tree.map(load, per_pixel_ref))
            for out_ref, result in zip(out_refs, results, strict=True):
                store(out_ref, result if bias_ref is None else result + load(bias_ref).reshape(column))

    def source(images: Array, fill: float) -> tuple[Array, Any]:
        return pixels.source(images[:, None], channels, lambda c, f, p, t: (0, c, f, p, t), fill)

    def result(images: Any) -> tuple[Any, Any]:
        return pixels.result(images, channels, lambda c, f, p, t: (0, c, f, p), fill=1)

    inputs, in_specs = zip(*itertools.starmap(source, sources), strict=True)
    out_shape, out_specs = zip(*(result(ShapeDtypeStruct(shape, dtype)) for dtype in dtypes), strict=True)
    per_pixel, per_pixel_spec = (None, None) if per_pixel is None else result(per_pixel[:, None])
    filters, filter_specs = [weight, bias], list[Any]([None, None])
    if weight is not None:
        filters[0] = jnp.moveaxis(taps.in_order(weight), 0, -1)[..., None]  # [steps, taps, channels, 1]
        block = (None, taps.per_tile, channels.tile, 1)
        filter_specs[0] = pl.BlockSpec(block, lambda c, f, p, t, _: (f * taps.count + t, 0, c, 0))
    if bias is not None:
        filters[1], filter_specs[1] = bias[:, None], pl.BlockSpec((channels.tile, 1), lambda c, *_: (c, 0))
    results = pallas_call(
        pool_kernel,
        out_shape,
        name=name,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(channels.count, taps.phases, pixels.count, taps.count),
            in_specs=[in_specs, per_pixel_spec, filter_specs],
            out_specs=out_specs,
            scratch_shapes=[pltpu.VMEM((channels.tile, *pixels.shape), value.dtype) for value in init],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",)),
    )(pixels.table, inputs, per_pixel, filters)
    return [pixels.images(y, shape)[:, 0] for y in results]
