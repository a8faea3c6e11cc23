"""The tiling that the elementwise, reduction and row templates share.

Arrays of any rank that broadcast together are seen as a stack of two-dimensional sheets. Neighbouring
sides are merged wherever every array allows it, the last two are cut into tiles, and each side before
them is a grid axis. An array that is broadcast along a side keeps its one element there, so it is never
stretched in memory.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from zoo.core.launch import Ids, Operand, Refs
from zoo.core.target import Target
from zoo.core.tiles import Axis, load, store


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which of the arrays' sides are merged, and which of the merged sides are reduced."""

    shape: tuple[int, ...]  # that the arrays broadcast to
    groups: tuple[tuple[int, ...], ...]
    reduced: tuple[int, ...]

    @staticmethod
    def of(arrays: Sequence[Any], axes: Sequence[int] = ()) -> "Layout":
        shape = jnp.broadcast_shapes(*(x.shape for x in arrays))
        reduced = {axis % len(shape) for axis in axes} if shape else set()
        shapes = [_with_rank(x.shape, len(shape)) for x in arrays]

        def role(side: int) -> tuple[bool, ...]:
            return (side in reduced, *(own[side] == 1 for own in shapes))

        sides = [side for side, size in enumerate(shape) if size != 1]
        groups = [tuple(group) for _, group in itertools.groupby(sides, role)]
        if len(groups) == 1 and len(groups[0]) > 1:  # a sheet needs rows
            groups = _rows_and_columns(groups[0], shape)
        groups = [()] * (2 - len(groups)) + groups
        merged_reduced = tuple(n for n, group in enumerate(groups) if group and group[0] in reduced)
        return Layout(shape, tuple(groups), merged_reduced)

    def merged(self, shape: Sequence[int]) -> tuple[int, ...]:
        own = _with_rank(shape, len(self.shape))
        return tuple(math.prod(own[side] for side in group) for group in self.groups)

    @property
    def sides(self) -> tuple[int, ...]:
        return self.merged(self.shape)

    @property
    def count(self) -> int:
        """How many elements go into each reduction."""
        return math.prod(self.sides[side] for side in self.reduced)


def _with_rank(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


def _rows_and_columns(sides: tuple[int, ...], shape: Sequence[int]) -> list[tuple[int, ...]]:
    """Cut a run of sides in two, with enough of them in the columns to fill a vector register."""
    cut = len(sides) - 1
    while cut > 1 and math.prod(shape[side] for side in sides[cut:]) < 128:
        cut -= 1
    return [sides[:cut], sides[cut:]]


@dataclasses.dataclass(frozen=True)
class Sheet:
    """A layout with its last two sides cut into tiles for one target."""

    layout: Layout
    rows: Axis
    cols: Axis

    @staticmethod
    def tiled(target: Target, layout: Layout) -> "Sheet":
        """Tiles as wide as the budget allows, because a row is contiguous in memory."""
        *_, height, width = layout.sides
        cols = target.split(width, _budget(target) // _least_tile(target)[0])
        return Sheet(layout, target.split(height, _budget(target) // _footprint(target, cols, 1)), cols)

    @staticmethod
    def with_whole_reductions(target: Target, layout: Layout) -> "Sheet | None":
        """Tiles that each hold all the elements of their reductions, or None if such tiles are too large."""
        rank = len(layout.sides)
        if any(side < rank - 2 for side in layout.reduced):
            return None
        sizes = dict(enumerate(layout.sides[-2:]))
        whole = {n: target.whole(size) for n, size in sizes.items() if rank - 2 + n in layout.reduced}
        if not whole:
            return Sheet.tiled(target, layout)
        held = math.prod(_footprint(target, axis, dim) for dim, axis in whole.items())
        least = math.prod(_least_tile(target)[n] for n in sizes if n not in whole)
        capped = target.max_tile is not None and any(axis.size > target.max_tile for axis in whole.values())
        if capped or held * least > target.pick(cpu=2**18, tpu=2**17, gpu=2**14):
            return None
        want = max(least, _budget(target) // held)
        return Sheet(layout, *(whole.get(n) or target.split(size, want) for n, size in sizes.items()))

    @property
    def grid(self) -> tuple[int, ...]:
        return (*(max(n, 1) for n in self.layout.sides[:-2]), self.rows.count, self.cols.count)

    @property
    def tile(self) -> tuple[int, int]:
        return self.rows.tile, self.cols.tile

    @property
    def reduced_dims(self) -> tuple[int, ...]:
        """The sides of a tile that are reduced: 0, 1, both or neither."""
        first = len(self.grid) - 2
        return tuple(side - first for side in self.layout.reduced if side >= first)

    def operand(self, array: Any) -> Operand:
        shape = self.layout.merged(array.shape)
        dtype = jnp.int8 if array.dtype == jnp.bool_ else array.dtype  # booleans travel as bytes
        is_output = isinstance(array, ShapeDtypeStruct)
        merged = ShapeDtypeStruct(shape, dtype) if is_output else array.reshape(shape).astype(dtype)
        tile = [1 if n == 1 else side for n, side in zip(shape[-2:], self.tile, strict=True)]
        block = [None] * (len(shape) - 2) + tile
        return Operand(
            merged, block, lambda *ids: [0 if n == 1 else i for n, i in zip(shape, ids, strict=True)]
        )

    def operands(self, prefix: str, arrays: Sequence[Any]) -> dict[str, Operand]:
        return {f"{prefix}{n}": self.operand(x) for n, x in enumerate(arrays)}

    def mask(self, x: Array, ids: Ids, fill: float) -> Array:
        """A whole tile of `x`, with `fill` wherever a reduced side runs beyond its edge."""
        x = jnp.broadcast_to(x, self.tile)
        for dim in self.reduced_dims:
            x = (self.rows, self.cols)[dim].mask(x, ids[dim - 2], dim, fill)
        return x


def _budget(target: Target) -> int:
    """Elements in a tile: a share of the L2 cache, of a TPU's vector memory, or of a GPU's registers."""
    return target.pick(cpu=2**15, tpu=2**17, gpu=2**12)


def _least_tile(target: Target) -> tuple[int, int]:
    return target.pick(cpu=(1, 16), tpu=(8, 128), gpu=(1, 16))


def _footprint(target: Target, axis: Axis, dim: int) -> int:
    """The room that a tile's side takes. A narrow one still fills a whole vector register."""
    return axis.tile + -axis.tile % _least_tile(target)[dim]


def load_inputs(refs: Refs, arrays: Sequence[Any]) -> list[Array]:
    """The tiles of `Sheet.operands("in", arrays)`, widened to 32 bits."""
    tiles = [load(getattr(refs, f"in{n}")) for n in range(len(arrays))]
    return [tile != 0 if x.dtype == jnp.bool_ else tile for tile, x in zip(tiles, arrays, strict=True)]


def store_outputs(refs: Refs, values: Sequence[Array]) -> None:
    """Store the tiles of `Sheet.operands("out", ...)`."""
    for n, value in enumerate(values):
        store(getattr(refs, f"out{n}"), value)


def restore(results: Sequence[Array], outputs: Sequence[ShapeDtypeStruct]) -> list[Array]:
    """Undo the merging of sides."""
    return [x.reshape(out.shape).astype(out.dtype) for x, out in zip(results, outputs, strict=True)]


def like(array: Any, dtype: Any = None) -> ShapeDtypeStruct:
    """An output with the shape of `array`, and its type unless another is given."""
    return ShapeDtypeStruct(array.shape, array.dtype if dtype is None else dtype)


def reduced_shape(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    """`shape` with 1 on each of `axes`."""
    return tuple(1 if side in axes or side - len(shape) in axes else n for side, n in enumerate(shape))
