"""Lazy tiles. A tile is not an array, but a function from an index to the expression for that element.

So `exp(x - peak)` stores nothing, and neither does a transpose, a slice or a broadcast. They all become part
of the loop that finally needs their elements. That is all there is to fusion here.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from zoo.backends.cpu.expressions import (
    ZERO,
    Buffer,
    Expression,
    Index,
    call,
    load,
    shuffle,
    spread,
)
from zoo.backends.cpu.loops import Builder, View
from zoo.backends.operations import MATHS

Where = tuple[Index, ...]


@dataclasses.dataclass(frozen=True)
class Mapping:
    """From an index of one tile to an index of its source: a slice, a transpose or a broadcast.

    Attributes:
        start: Where element 0 comes from.
        moves: For each axis of the tile, the source's axis that it runs along and by what step, or None.
    """

    start: Where
    moves: tuple[tuple[int, int] | None, ...]

    def __call__(self, index: Where) -> Where:
        result = list(self.start)
        for i, move in zip(index, self.moves, strict=True):
            if move:
                result[move[0]] += i * move[1]
        return tuple(result)

    def after(self, first: "Mapping") -> "Mapping":
        def followed(move: tuple[int, int] | None) -> tuple[int, int] | None:
            own = move and self.moves[move[0]]
            return (own[0], own[1] * move[1]) if move and own else None

        return Mapping(self(first.start), tuple(map(followed, first.moves)))


class Tile:
    """A value that has not been computed yet.

    Attributes:
        cost: Roughly how many instructions an element takes.
        reads: The memory that it depends on, each with the place that it is read from in step with the
            tile's own index, or with None if it is read in some other order.
        fast_axis: The axis along which its elements are neighbours in memory, if there is one.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: np.dtype,
        compute: Callable[[Where], Expression],
        cost: int = 0,
        reads: frozenset[tuple[Buffer, Any]] = frozenset(),
        fast_axis: int | None = None,
    ) -> None:
        self.shape, self.dtype, self.cost, self.reads, self.fast_axis = (
            tuple(shape),
            dtype,
            cost,
            reads,
            fast_axis,
        )
        self._compute = functools.cache(compute)  # so that a value with two uses is one expression

    def at(self, index: Sequence[Index]) -> Expression:
        return self._compute(tuple(index))

    def mapped(self, shape: Sequence[int], mapping: Mapping) -> "Tile":
        fast = _fast_axis(shape, [move == (self.fast_axis, 1) for move in mapping.moves], mapping)
        return Tile(
            shape,
            self.dtype,
            lambda index: self.at(mapping(index)),
            self.cost + bool(self.cost),
            self.unordered_reads,
            fast,
        )

    @property
    def unordered_reads(self) -> frozenset[tuple[Buffer, Any]]:
        return frozenset((memory, None) for memory, _ in self.reads)

    @property
    def vector_axis(self) -> int | None:
        """The best axis for a vector to lie along."""
        long_axes = [axis for axis, size in enumerate(self.shape) if size > 1]
        return self.fast_axis if self.fast_axis is not None else max(long_axes, default=None)


class Stored(Tile):
    """A tile in memory: a ref, a part of one, or a value that has been computed."""

    def __init__(
        self, buffer: Buffer, shape: Sequence[int] | None = None, mapping: Mapping | None = None
    ) -> None:
        rank, shape = len(buffer.shape), buffer.shape if shape is None else tuple(shape)
        mapping = mapping or Mapping((ZERO,) * rank, tuple((axis, 1) for axis in range(rank)))
        moves = tuple(move if size > 1 else None for move, size in zip(mapping.moves, shape, strict=True))
        self.buffer, self.mapping = buffer, mapping
        self.place = (buffer, shape, locate := Mapping(mapping.start, moves))
        self.strides = [0 if m is None else (s := buffer.strides[m[0]]) and s * m[1] for m in moves]
        fast = _fast_axis(shape, [stride == 1 for stride in self.strides], locate)
        reads = frozenset([(buffer.memory, self.place)])
        super().__init__(shape, buffer.dtype, lambda index: load(buffer, locate(index)), 0, reads, fast)

    def mapped(self, shape: Sequence[int], mapping: Mapping) -> "Stored":
        return Stored(self.buffer, shape, self.mapping.after(mapping))

    def put(self, code: Builder, index: Sequence[Index], value: Expression) -> None:
        code.store(self.buffer, self.mapping(tuple(index)), value)


class Deferred(Tile):
    """A tile whose elements cannot be computed one by one, but which can be stored anywhere."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype, reads: frozenset[tuple[Buffer, Any]]) -> None:
        super().__init__(shape, dtype, self._refuse, reads=reads)

    def _refuse(self, _: Where) -> Expression:
        raise AssertionError("This tile must be stored before its elements are used.")

    def store(self, code: Builder, out: Stored) -> None:
        raise NotImplementedError


class Joined(Deferred):
    """A stack of lazy matrices, reshaped into one tall matrix, as a tile of unpacked 4-bit weights is.

    A product with few rows loops over the stack, and so never stores it.
    """

    def __init__(self, stack: Tile) -> None:
        super().__init__((math.prod(stack.shape[:-1]), stack.shape[-1]), stack.dtype, stack.unordered_reads)
        self.stack = stack

    def store(self, code: Builder, out: Stored) -> None:
        copy(code, self.stack, cast(Stored, reshape(code, out, self.stack.shape, "stack")))


class Reshaped(Deferred):
    """A deferred tile in another shape. It goes straight into a destination that can take its own shape."""

    def __init__(self, tile: Deferred, shape: Sequence[int]) -> None:
        super().__init__(shape, tile.dtype, tile.unordered_reads)
        self.tile = tile

    def store(self, code: Builder, out: Stored) -> None:
        view = _view(code, out, self.tile.shape, "reshaped")
        flat = view or Stored(code.allocate("reshaped", self.tile.shape, self.dtype))
        self.tile.store(code, flat)
        if not view:
            copy(code, cast(Stored, _view(code, flat, self.shape, "reshaped")), out)


def _fast_axis(shape: Sequence[int], is_fast: Sequence[bool], mapping: Mapping) -> int | None:
    """A tile that is broadcast has none: it is as cheap to read across its copies as along them."""
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    if any(mapping.moves[axis] is None for axis in long_axes):
        return None
    return next((axis for axis in long_axes if is_fast[axis]), None)


def uniform(shape: Sequence[int], value: Expression) -> Tile:
    return Tile(shape, value.dtype, lambda _: value)


def elementwise(name: str, tiles: Sequence[Tile], dtype: np.dtype) -> Tile:
    """The tiles have one shape."""
    cost = max(tile.cost for tile in tiles) + (8 if name in MATHS else 3 if name in ("div", "sqrt") else 1)
    reads = frozenset().union(*(tile.reads for tile in tiles))
    fast = max((tile.fast_axis for tile in tiles if tile.fast_axis is not None), default=None)
    return Tile(
        tiles[0].shape, dtype, lambda i: call(name, *(t.at(i) for t in tiles), dtype=dtype), cost, reads, fast
    )


def broadcast(tile: Tile, shape: Sequence[int], axes: Sequence[int]) -> Tile:
    """Axis n of the tile becomes axis `axes[n]`."""
    moves = {axis: (own, 1) for own, axis in enumerate(axes) if tile.shape[own] != 1}
    return tile.mapped(shape, Mapping((ZERO,) * len(axes), tuple(map(moves.get, range(len(shape))))))


def transpose(tile: Any, order: Sequence[int]) -> Any:
    mapping = Mapping((ZERO,) * len(order), tuple((axis, 1) for axis in order))
    return tile.mapped([tile.shape[axis] for axis in order], mapping)


def window(tile: Any, start: Sequence[Index], sizes: Sequence[int | None], steps: Sequence[int] = ()) -> Any:
    """A slice. An axis whose size is None disappears."""
    kept = [(axis, size) for axis, size in enumerate(sizes) if size is not None]
    moves = tuple((axis, steps[axis] if steps else 1) for axis, _ in kept)
    return tile.mapped([size for _, size in kept], Mapping(tuple(start), moves))


def reshape(code: Builder, tile: Tile, shape: Sequence[int], name: str) -> Tile:
    """Splitting an axis is one more mapping. To merge axes, they must lie end to end in memory."""
    if mapping := _splitting(tile.shape, shape):
        return tile.mapped(shape, mapping)
    if tile.cost and tuple(shape[1:]) == tile.shape[-1:] and tile.vector_axis == len(tile.shape) - 1:
        return Joined(tile)
    if view := _view(code, tile, shape, name):
        return view
    return cast(Stored, _view(code, computed(code, tile, name), shape, name))


def _view(code: Builder, tile: Tile, shape: Sequence[int], name: str) -> Stored | None:
    """The tile's memory in another shape, unless that would merge axes that do not lie end to end."""
    if not isinstance(tile, Stored):
        return None
    sizes: list[int] = []
    strides: list[int] = []
    for size, stride in zip(tile.shape, tile.strides, strict=True):
        if size == 1:
            continue
        if stride is None or stride <= 0:
            return None
        if strides[-1:] == [size * stride]:  # it goes on where the axis before it leaves off
            sizes[-1], strides[-1] = sizes[-1] * size, stride
        else:
            sizes, strides = [*sizes, size], [*strides, stride]
    if not (mapping := _splitting(sizes, shape)):
        return None
    steps = tuple(strides[move[0]] * move[1] if move else 1 for move in mapping.moves)
    buffer = Buffer(code.name(name), tuple(shape), tile.dtype, steps, (tile.buffer,))
    code.emit(View(buffer, tile.mapping.start))
    return Stored(buffer)


def _splitting(old: Sequence[int], new: Sequence[int]) -> Mapping | None:
    """The mapping for a reshape that merges no axes."""
    pending = [(axis, size) for axis, size in enumerate(old) if size != 1]
    moves: list[tuple[int, int] | None] = []
    for size in new:
        if size == 1 or 0 in old:
            moves.append(None)
            continue
        axis, left = pending.pop(0)
        if left % size:
            return None
        moves.append((axis, left // size))
        pending[:0] = [(axis, left // size)] * (left > size)
    return Mapping((ZERO,) * len(old), tuple(moves))


def computed(code: Builder, tile: Tile, name: str) -> Stored:
    """The tile, in a new buffer."""
    result = Stored(code.allocate(name, tile.shape, tile.dtype))
    copy(code, tile, result)
    return result


def copy(code: Builder, tile: Tile, destination: Stored) -> None:
    """Write the loops that compute a tile and store it, unless it is there already."""
    if isinstance(tile, Stored) and tile.place == destination.place:
        return
    across = destination.fast_axis if destination.fast_axis is not None else tile.vector_axis
    down, square = tile.fast_axis, min(code.machine.lanes, 8)
    if across is None or down is None or down == across or min(tile.shape[across], tile.shape[down]) < square:
        for index in code.vectors(tile.shape, across, 2 * code.machine.lanes):
            destination.put(code, index, tile.at(index))
        return
    # The source is fast along one axis and the destination along another. Go by squares, turned in registers.
    order = [*(axis for axis in range(len(tile.shape)) if axis not in (across, down)), across, down]
    tile, destination = transpose(tile, order), transpose(destination, order)
    for outer in code.loops(tile.shape[:-2]):
        for i, height in code.strips(tile.shape[-2], square):
            for j, width in code.strips(tile.shape[-1], square):
                if height == width == square:
                    rows = [spread(tile.at((*outer, i + n, j.vector(square))), square) for n in range(square)]
                    for n, column in enumerate(_turned(code, rows)):
                        destination.put(code, (*outer, i.vector(square), j + n), column)
                else:
                    for k in code.loop(0, width):
                        index = (*outer, i.vector(height), j + k)
                        destination.put(code, index, tile.at(index))


def _turned(code: Builder, rows: list[Expression]) -> list[Expression]:
    """Transpose a square: swap the corners of every 2 × 2 block, then of every 4 × 4 block, and so on."""
    size, rows = len(rows), [code.let("row", row) for row in rows]
    for gap in (2**n for n in range(int(math.log2(size)))):
        left = [lane + size - gap if lane & gap else lane for lane in range(size)]
        for n in (n for n in range(size) if not n & gap):
            a, b = rows[n], rows[n + gap]
            rows[n], rows[n + gap] = (code.let("row", shuffle(a, b, [p + s for p in left])) for s in (0, gap))
    return rows
