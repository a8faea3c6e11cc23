"""What a TPU needs in order to slide a window, and the choice between that and tiles with a halo.

A TPU loads no strided slice, and fetches only from multiples of 128 along an array's last axis. So there the
images are first copied into a layout in which a tap is one shift along one axis:

1. A stride is split into phases. With stride 2, `a b c d e` becomes `a c e` and `b d`, and three taps read
   `a c`, `b d` and `c e`, with no gaps.
2. The rows of a padded image, and then the images of the batch, are joined end to end. Moving one row down is
   then moving one *pitch* along.

The result has the same pitch, so it has gaps at the ends of its rows. The kernel computes those too, and they
are cut away afterwards. A step fetches its tile from the multiple of 128 before it, and then rotates it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from zoo.core.target import Target, power_of_two_below
from zoo.core.tiles import Axis, load
from zoo.templates.windows.geometry import TapTiles, Window
from zoo.templates.windows.halo import HaloTiles


def window_tiles(target: Target, window: Window, batch: int, *, backward: bool, pixels: int) -> HaloTiles:
    """The tiles of a pass over a window, in the platform's layout."""
    layout: Any = target.pick(cpu=HaloTiles, tpu=FlatTiles, gpu=HaloTiles)
    return layout(target, window, batch, backward=backward, pixels=pixels)


class FlatTiles:
    """`HaloTiles` for flattened images, with the same attributes and methods."""

    def __init__(self, target: Target, window: Window, batch: int, *, backward: bool, pixels: int) -> None:
        self._batch, self._gathers = batch, [slide.gather(backward=backward) for slide in window]
        self.taps = TapTiles(window, self._gathers, [1] * len(window), 1)
        self._before = np.maximum(-self.taps.shifts.min((0, 1)), 0)
        self._strides = [gather.stride for gather in self._gathers]
        along, phase = np.divmod(self.taps.shifts + self._before, self._strides)
        self._pitches = (along.max((0, 1)) + [gather.length for gather in self._gathers]).tolist()
        # XLA takes minutes to compile the joining of long rows, unless they are aligned.
        aligned, self._spare = (power_of_two_below(min(n, target.max_tile or n)) for n in (128, 256))
        self._pitches[-1] += -self._pitches[-1] % aligned if self._pitches[-1] > aligned else 0
        length = batch * math.prod(self._pitches)

        self._starts = (_flat(phase, self._strides) * length + _flat(along, self._pitches))[..., None]
        self.table = self.taps.table(self._starts)
        (positions,) = target.tiles({"pixels": length}, cpu=(pixels,), tpu=(pixels,), gpu=(pixels,))
        self._axis = Axis(length, positions.tile + -positions.tile % self._spare)
        self.shape, self.count = (self._axis.tile,), self._axis.count

    def source(
        self, images: Array, channels: Axis, index_map: Callable[..., Any], fill: float = 0
    ) -> tuple[Array, Any]:
        n, sizes = len(self._pitches), np.multiply(self._pitches, self._strides)
        x = self._padded(images, self._before, sizes, fill)
        x = x.reshape(*x.shape[:3], *np.ravel([self._pitches, self._strides], order="F"))
        x = lax.collapse(x.transpose(1, 2, *range(4, 3 + 2 * n, 2), 0, *range(3, 3 + 2 * n, 2)), 2)
        # A block that counts in elements must lie inside its array.
        rows = channels if x.shape[1] == channels.size else Axis(1, 1)
        end = int(self._starts.max()) + self.count * self._axis.tile + self._spare
        ends = [(0, 0), (0, rows.count * rows.tile - rows.size), (0, max(end - x.shape[2], 0))]
        x = jnp.pad(x, ends, constant_values=fill)

        def index(*args: Any) -> tuple[Any, ...]:
            *ids, table_ref = args
            g, c, f, p, t = index_map(*ids)
            (start,) = self.taps.look_up(self._starts, table_ref, f, t)
            first = lax.div(jnp.int32(p * self._axis.tile + start), jnp.int32(self._spare)) * self._spare
            return g, c * rows.tile if rows is channels else 0, first

        return _squeezed(x, (None, pl.Element(rows.tile), pl.Element(self._axis.tile + self._spare)), index)

    def read(self, ref: Any, table_ref: Any, f: Any, p: Any, t: Any, fill: float = 0) -> list[Array]:
        (start,), width = self.taps.look_up(self._starts, table_ref, f, t), ref.shape[1]
        turn = lax.rem(width - lax.rem(jnp.int32(start), jnp.int32(self._spare)), jnp.int32(width))
        return [pltpu.roll(load(ref), turn, 1)[:, : self._axis.tile].astype(ref.dtype)]

    def result(
        self, images: Any, channels: Axis, index_map: Callable[..., Any], fill: float = 0
    ) -> tuple[Any, Any]:
        shape, n = (self.taps.phases, *images.shape[1:3], self._axis.size), len(self._pitches)
        if isinstance(images, ShapeDtypeStruct):
            x: Any = ShapeDtypeStruct(shape, images.dtype)
        else:
            phases = [len(gather.phases) for gather in self._gathers]
            x = self._padded(images, [0] * n, np.multiply(self._pitches, phases), fill)
            x = x.reshape(*x.shape[:3], *np.ravel([self._pitches, phases], order="F"))
            x = x.transpose(*range(4, 3 + 2 * n, 2), 1, 2, 0, *range(3, 3 + 2 * n, 2)).reshape(shape)
        is_shared = shape[2] != channels.size

        def index(*args: Any) -> tuple[Any, ...]:
            g, c, f, p = index_map(*args[:-1])
            return f, g if shape[1] > 1 else 0, 0 if is_shared else c, p

        return _squeezed(x, (None, None, 1 if is_shared else channels.tile, self._axis.tile), index)

    def mask(self, x: Array, p: Any) -> Array:
        return self._axis.mask(x, p, 1)

    def images(self, y: Array, shape: tuple[int, ...]) -> Array:
        n, phases = len(self._pitches), [len(gather.phases) for gather in self._gathers]
        y = y.reshape(*phases, *shape[1:3], self._batch, *self._pitches)
        y = y.transpose(n + 2, n, n + 1, *(axis for i in range(n) for axis in (n + 3 + i, i)))
        return lax.slice(y.reshape(*shape[:3], *np.multiply(self._pitches, phases)), [0] * len(shape), shape)

    def _padded(self, images: Array, before: Any, sizes: Any, fill: float) -> Array:
        """The whole batch, with each spatial axis padded or cut to its size."""
        images = jnp.broadcast_to(images, (self._batch, *images.shape[1:]))
        after = sizes - before - images.shape[3:]
        ends = [(int(a), int(b), 0) for a, b in zip(before, after, strict=True)]
        return lax.pad(images, jnp.array(fill, images.dtype), [(0, 0, 0)] * 3 + ends)


def _flat(index: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """From [..., axes] to the position in a flattened array of these sizes."""
    return np.ravel_multi_index(tuple(np.moveaxis(index, -1, 0)), sizes)


def _squeezed(x: Any, block: tuple[Any, ...], index: Callable[..., Any]) -> tuple[Any, pl.BlockSpec]:
    """Drop the leading axes of length 1, such as a single group. With them XLA compiles slowly for a TPU."""
    n = next(n for n, size in enumerate(x.shape) if size != 1 or block[n] is not None)
    x = x.update(shape=x.shape[n:]) if isinstance(x, ShapeDtypeStruct) else x.reshape(x.shape[n:])
    return x, pl.BlockSpec(block[n:], lambda *args: index(*args)[n:])
