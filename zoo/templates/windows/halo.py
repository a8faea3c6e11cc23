"""Tiles of an image with a halo, read from the image where it lies.

A tile of the result needs the same tile of the source, and a *halo* round it, which it shares with its
neighbours. `pl.Element` lets such blocks overlap, and lets them hang over the edge where the window's padding
is. In the kernel, each tap is a shifted slice of the block, and a mask puts in the padding.

A kernel's grid has three axes for its window, which are always called `f`, `p` and `t`:

    f   the phase of the result: there is only one, except going backward with a stride
    p   the tile of pixels, counted through all the images of the batch
    t   the tile of taps: on a CPU usually the whole window, and on a GPU one tap, which needs no halo

Images are [batch, groups, channels, *spatial axes]. Any of the first three may be broadcast.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from zoo.core.target import Target
from zoo.core.tiles import Axis, unravel
from zoo.templates.windows.geometry import TapTiles, Window


class HaloTiles:
    """The tiles of one pass of a window over a batch of images.

    Args:
        backward: Whether the pass goes from the window's outputs to its inputs.
        pixels: The most pixels in a tile.

    Attributes:
        shape: Of a tile of the result, without its channels.
        count: The number of such tiles in each phase.
        taps: The tiles of taps.
        table: The scalars that a kernel must prefetch.
    """

    def __init__(self, target: Target, window: Window, batch: int, *, backward: bool, pixels: int) -> None:
        self._batch, self._gathers = batch, [slide.gather(backward=backward) for slide in window]
        lengths = [gather.length for gather in self._gathers]
        sizes = dict(zip(("depth", "height", "width")[-len(window) :], lengths, strict=True))
        wide = (*[1] * (len(window) - 1), pixels)
        self._axes = target.tiles(sizes, cpu=wide, tpu=wide, gpu=wide, stretch=True)
        self.shape = tuple(axis.tile for axis in self._axes)
        self.count = batch * math.prod(axis.count for axis in self._axes)

        # A GPU fetches the next steps' tiles ahead of time, and has no room for those of many taps. And taps
        # that lie further apart than a tile is long would share nothing but unused pixels.
        budget = min(target.pick(cpu=49, tpu=1, gpu=1), target.max_tile or 49)
        most = [budget if gather.gap <= n else 1 for gather, n in zip(self._gathers, self.shape, strict=True)]
        self.taps = TapTiles(window, self._gathers, most, budget)
        self.table = self.taps.table(self.taps.shifts)
        self._lowest = self.taps.shifts.min((0, 1)).tolist()
        self._highest = self.taps.shifts.max((0, 1)).tolist()

    def source(
        self, images: Array, channels: Axis, index_map: Callable[..., Any], fill: float = 0
    ) -> tuple[Array, Any]:
        """The array that taps slide over, and its BlockSpec. The map gives (group, channel, f, p, t)."""
        with_halo = []
        for n, (gather, axis) in enumerate(zip(self._gathers, self._axes, strict=True)):
            size = (axis.tile - 1) * gather.stride + (self.taps.tile[n] - 1) * gather.gap + 1
            end = (axis.count - 1) * axis.tile * gather.stride + self._highest[n] + size
            padding = max(-self._lowest[n], 0), max(end - gather.source, 0)
            with_halo.append(pl.Element(size, padding))

        def index(*args: Any) -> tuple[Any, ...]:
            *ids, table_ref = args
            g, c, f, p, t = index_map(*ids)
            image, corner = self._corner(table_ref, f, p, t)
            return image, g, c, *(i + block.padding[0] for i, block in zip(corner, with_halo, strict=True))

        return images, _spec(images, channels, with_halo, index)

    def read(self, ref: Any, table_ref: Any, f: Any, p: Any, t: Any, fill: float = 0) -> list[Array]:
        """From a block of a `source`, a tile [channels, *shape] for each tap, with `fill` for padding."""
        _, corner = self._corner(table_ref, f, p, t)

        def tile(tap: tuple[int, ...]) -> Array:
            slices, inside = [], []
            for n, (gather, axis) in enumerate(zip(self._gathers, self._axes, strict=True)):
                start = tap[n] * gather.gap
                slices.append(pl.ds(start, axis.tile, gather.stride if axis.tile > 1 else 1))
                position = corner[n] + start + gather.stride * axis.positions(0, n + 1, ref.ndim)
                # Most taps can reach only one of the two edges, or neither.
                if self._lowest[n] + start < 0:
                    inside.append(position >= 0)
                if self._highest[n] + start + (axis.size - 1) * gather.stride >= gather.source:
                    inside.append(position < gather.source)
            x = ref[:, *slices]
            return jnp.where(functools.reduce(jnp.logical_and, inside), x, fill) if inside else x

        return [tile(tap) for tap in np.ndindex(self.taps.tile)]

    def result(
        self, images: Any, channels: Axis, index_map: Callable[..., Any], fill: float = 0
    ) -> tuple[Any, Any]:
        """An array with the result's pixels, and its BlockSpec. `index_map` gives (group, channel, f, p).

        It is an input, or the `jax.ShapeDtypeStruct` of an output. With a stride of 2, an axis is seen as
        [length, 2], and a block has every second pixel.
        """
        phases = [len(gather.phases) for gather in self._gathers]

        def by_phase(along: Any, phase: Any) -> list[Any]:
            return [x for n, count in enumerate(phases) for x in (along[n], phase[n])[: 1 + (count > 1)]]

        def index(*args: Any) -> tuple[Any, ...]:
            g, c, f, p = index_map(*args[:-1])
            image, *tiles = self._unravel(p)
            return image, g, c, *by_phase(tiles, unravel(f, phases))

        shape = (*images.shape[:3], *by_phase([axis.size for axis in self._axes], phases))
        if isinstance(images, ShapeDtypeStruct):
            array: Any = ShapeDtypeStruct(shape, images.dtype)
        else:
            ends = [(0, -gather.result % len(gather.phases)) for gather in self._gathers]
            array = jnp.pad(images, [(0, 0)] * 3 + ends, constant_values=fill).reshape(shape)
        return array, _spec(array, channels, by_phase(self.shape, [None] * len(phases)), index)

    def mask(self, x: Array, p: Any) -> Array:
        """A tile with the result's pixels, with zeros where it hangs over an edge."""
        for n, (axis, index) in enumerate(zip(self._axes, self._unravel(p)[1:], strict=True)):
            x = axis.mask(x, index, n + 1)
        return x

    def images(self, y: Array, shape: tuple[int, ...]) -> Array:
        """A finished `result`, as the images of this shape that it stands for."""
        y = y.reshape(*shape[:3], *(gather.length * len(gather.phases) for gather in self._gathers))
        return lax.slice(y, [0] * y.ndim, shape)

    def _unravel(self, p: Any) -> list[Any]:
        """The image, and the tile along each spatial axis."""
        return unravel(p, [self._batch, *(axis.count for axis in self._axes)])

    def _corner(self, table_ref: Any, f: Any, p: Any, t: Any) -> tuple[Any, list[Any]]:
        """The image of a source's block, and its first pixel, which is negative in the padding."""
        (image, *tiles), shifts = self._unravel(p), self.taps.look_up(self.taps.shifts, table_ref, f, t)
        along = zip(tiles, self.shape, self._gathers, shifts, strict=True)
        return image, [i * (tile * gather.stride) + shift for i, tile, gather, shift in along]


def _spec(images: Any, channels: Axis, pixels: list[Any], index: Callable[..., Any]) -> pl.BlockSpec:
    batch, groups, size = images.shape[:3]

    def index_map(*args: Any) -> tuple[Any, ...]:
        image, g, c, *rest = index(*args)
        return image if batch > 1 else 0, g if groups > 1 else 0, c if size == channels.size else 0, *rest

    return pl.BlockSpec((None, None, channels.tile if size == channels.size else 1, *pixels), index_map)
