"""The kernels of a depthwise convolution, in which each channel has a filter of its own.

The matrix products of conv_kernels.py would be 1 × 1 here. So this is the pooling template: a tile holds
many channels, and each tap multiplies it by a column of weights.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from zoo.core.call import pallas_call, tiled
from zoo.core.target import Target
from zoo.core.tiles import load, widen
from zoo.templates.reduce import sum_over
from zoo.templates.windows.geometry import Window
from zoo.templates.windows.pooling import channel_by_channel, pool_windows


def convolve(
    window: Window, x: Array, weight: Array, bias: Array | None, *, backward: bool, name: str
) -> Array:
    """Slide `weight`, [channels, 1, 1, taps], over images [batch, channels, *spatial axes]."""

    def step(totals: list[Array], _: None, x: Array, weight: Array) -> list[Array]:
        return [totals[0] + weight * x]

    options: Any = {"weight": weight[:, 0, 0], "bias": bias, "backward": backward, "name": name}
    return pool_windows(step, window, [(x, 0)], init=[np.float32(0)], dtypes=[x.dtype], **options)[0]


@tiled
def weight_gradient(target: Target, window: Window, x: Array, dy: Array, *, groups: int, name: str) -> Array:
    """[channels, 1, 1, taps], from the images at the window's inputs and at its outputs."""
    dtype, (channels, pixels) = x.dtype, channel_by_channel(target, window, x.shape)
    taps = pixels.taps
    loaded = taps.per_tile * channels.tile * math.prod(pixels.shape)
    parts = target.parts(pixels.count, programs=channels.count * taps.count, elements=loaded)

    def weight_kernel(table_ref: Any, x_ref: Any, dy_ref: Any, real_ref: Any, dw_ref: Any) -> None:
        part, t, step = pl.program_id(0), pl.program_id(2), pl.program_id(3)
        p = parts.index(part, step)

        @pl.when(step == 0)
        def _() -> None:
            dw_ref[...] = jnp.zeros_like(dw_ref)

        @pl.when(parts.has(part, step))
        def _() -> None:
            is_real = pixels.mask(real_ref[...], p) > 0
            for n, x in enumerate(pixels.read(x_ref, table_ref, 0, p, t)):
                terms = jnp.where(is_real, load(dy_ref) * widen(x), 0)
                dw_ref[n] += terms.sum(range(1, terms.ndim), keepdims=True).reshape(channels.tile, 1)

    def at_outputs(images: Array) -> tuple[Array, Any]:
        return pixels.result(
            images[:, None], channels, lambda part, c, t, step: (0, c, 0, parts.index(part, step))
        )

    x, x_spec = pixels.source(
        x[:, None], channels, lambda part, c, t, step: (0, c, 0, parts.index(part, step), t)
    )
    (dy, dy_spec), (real, real_spec) = at_outputs(dy), at_outputs(jnp.ones((1, 1, *dy.shape[2:]), jnp.int32))
    partial = pallas_call(
        weight_kernel,
        ShapeDtypeStruct((parts.count, taps.count, taps.per_tile, groups, 1), jnp.float32),
        name=name,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(parts.count, channels.count, taps.count, parts.steps),
            in_specs=[x_spec, dy_spec, real_spec],
            out_specs=pl.BlockSpec(
                (None, None, taps.per_tile, channels.tile, 1), lambda part, c, t, *_: (part, t, 0, c, 0)
            ),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",)),
    )(pixels.table, x, dy, real)
    dw = sum_over(partial, [0], name=f"{name}_parts") if parts.count > 1 else partial
    return taps.out_of_order(jnp.moveaxis(dw[0, ..., 0], -1, 0))[:, None, None].astype(dtype)
