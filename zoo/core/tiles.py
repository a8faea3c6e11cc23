"""An axis cut into tiles, a reduction split into parts, and the small functions that most kernels share."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis of `size` elements, cut into tiles of `tile`.

    If the tile does not divide the size, the last tile is *ragged*: it hangs over the edge, and what it
    reads there may be anything, NaN included. Stores beyond the edge are dropped.
    """

    size: int
    tile: int

    @property
    def count(self) -> int:
        """The number of tiles. An empty axis has one, all of it padding, so that a sum of nothing is 0."""
        return max(1, pl.cdiv(self.size, self.tile))

    @property
    def ragged(self) -> bool:
        return self.count * self.tile != self.size

    def positions(self, index: Any, dim: int, ndim: int = 2) -> Array:
        """Where the elements of tile `index` lie on this axis, laid along `dim` so as to broadcast."""
        shape = [1] * ndim
        shape[dim] = self.tile
        return index * self.tile + lax.broadcasted_iota(jnp.int32, tuple(shape), dim % ndim)

    def mask(self, x: Array, index: Any, dim: int, fill: float = 0) -> Array:
        """Replace what lies beyond the edge with `fill`. Multiplying by 0 would not do: 0 × NaN is NaN."""
        if not self.ragged:
            return x
        inside = index * self.tile + lax.broadcasted_iota(jnp.int32, x.shape, dim % x.ndim) < self.size
        return jnp.where(inside, widen(x), fill).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Parts:
    """A reduction of `total` steps, split into parts of `steps` steps each, which can run side by side.

    Each part gives a partial result, and a second kernel combines those. The order of the additions depends
    on the shapes alone, so every run gives the same bits, which atomic additions would not.
    """

    total: int
    steps: int

    @property
    def count(self) -> int:
        return pl.cdiv(self.total, self.steps)

    def has(self, part: Any, step: Any) -> Any:
        """Whether this step has work to do. The last part may be shorter than the others."""
        return self.total % self.steps == 0 or part * self.steps + step < self.total

    def index(self, part: Any, step: Any) -> Any:
        """The number of this step in the whole reduction. A step with no work repeats the last."""
        if self.total % self.steps:
            return jnp.minimum(part * self.steps + step, self.total - 1)
        return part * self.steps + step if self.count > 1 else step


def unravel(number: Any, counts: Sequence[int]) -> list[Any]:
    """From a position along one grid axis that stands for several, to the position along each of those."""

    def position(axis: int) -> Any:
        inner, outer = math.prod(counts[axis + 1 :]), math.prod(counts[:axis])
        quotient = lax.div(number, jnp.int32(inner)) if inner > 1 else number
        return lax.rem(quotient, jnp.int32(counts[axis])) if outer > 1 else quotient

    return [position(axis) if count > 1 else 0 for axis, count in enumerate(counts)]


def widen(x: Array) -> Array:
    """A tile in 32 bits, the width in which every target can do arithmetic."""
    if x.dtype == jnp.bool_:
        return x
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(jnp.float32)
    return x if x.dtype.itemsize == 4 else x.astype(jnp.int32)


def load(ref: Any) -> Array:
    """Read a tile and widen it."""
    return widen(ref[...])


def store(ref: Any, value: Array) -> None:
    """Write a tile, rounding it to the type of the output."""
    ref[...] = jnp.broadcast_to(value, ref.shape).astype(ref.dtype)


def dot(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    """Multiply two matrix tiles, summing in float32.

    A TPU or GPU rounds float32 factors to fewer bits unless `jax.default_matmul_precision` forbids it.
    """
    if a.dtype != b.dtype:
        a, b = widen(a), widen(b)
    contract = ((0 if transpose_a else 1,), (1 if transpose_b else 0,))
    precision = None if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(a, b, (contract, ((), ())), precision, preferred_element_type=jnp.float32)
