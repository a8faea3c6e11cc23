"""Loops for sums, maxima and the like."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from zoo.backends.cpu.expressions import (
    Expression,
    Index,
    call,
    constant,
    lanes_of,
    resized,
    shuffle,
    spread,
)
from zoo.backends.cpu.loops import Assign, Builder
from zoo.backends.cpu.tiles import Stored, Tile, Where, transpose

# A float that has grown large no longer feels a small term. So a long sum adds up sums of this length.
_LONGEST_SUM = 256


def identity(how: str, dtype: np.dtype) -> Expression:
    """The result for no elements."""
    ends: Any = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    if dtype.kind in "iu":
        ends = np.iinfo(dtype).min, np.iinfo(dtype).max
    return constant({"max": ends[0], "min": ends[1], "mul": 1, "and": -1}.get(how, 0), dtype)


def reduce(code: Builder, how: str, tile: Tile, axes: Sequence[int]) -> Stored:
    """Vectors lie along the tile's fast axis. If that is reduced too, their lanes are combined at the end."""
    along, lanes = tile.vector_axis, 4 * code.machine.lanes  # four registers, so that none waits for another
    kept = [axis for axis in range(len(tile.shape)) if axis not in axes]
    tile = transpose(tile, [*kept, *sorted(axes, key=lambda axis: axis == along)])
    result = Stored(code.allocate("sum" if how == "add" else how, tile.shape[: len(kept)], tile.dtype))
    nothing = identity(how, tile.dtype)

    def total(outer: Where, width: int) -> Expression:
        """Reduce the axes that `outer` leaves open, to a vector of this width."""
        if len(outer) == len(tile.shape):
            return spread(tile.at(outer), width)
        size = tile.shape[len(outer)]
        if along not in axes or len(outer) < len(tile.shape) - 1:
            return _fold(code, how, nothing, width, size, lambda i: total((*outer, i), width))

        def vector(start: Index, count: int) -> Expression:
            return spread(tile.at((*outer, start.vector(count))), count)

        count, rest = divmod(size, width)
        parts = [_fold(code, how, nothing, width, count, lambda i: vector(i * width, width))] if count else []
        if rest:
            parts.append(resized(vector(Index(size - rest), rest), rest, width, nothing))
        return call(how, *parts) if len(parts) == 2 else parts[0] if parts else spread(nothing, width)

    if along in axes:
        width = min(lanes, pl.next_power_of_2(tile.shape[-1]))
        for index in code.loops(result.shape):
            result.put(code, index, across_lanes(how, total(index, width)))
    else:
        for index in code.vectors(result.shape, None if along is None else kept.index(along), lanes):
            result.put(code, index, total(index, lanes_of(index)))
    return result


def _fold(
    code: Builder, how: str, nothing: Expression, lanes: int, count: int, term: Callable[[Index], Expression]
) -> Expression:
    if count == 1:
        return term(Index(0))
    total, part = code.variable("total", nothing, room := pl.next_power_of_2(lanes)), 1
    while how == "add" and nothing.dtype.kind == "f" and count > part * _LONGEST_SUM:
        part *= _LONGEST_SUM
    for start, size in code.strips(count, part):
        value = _fold(code, how, nothing, lanes, size, lambda i, start=start: term(start + i))  # type: ignore[misc]
        code.emit(Assign(total, call(how, total, resized(value, lanes, room))))
    return resized(total, room, lanes)


def across_lanes(how: str, x: Expression) -> Expression:
    """Combine the two halves of a vector until one lane is left."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = call(how, shuffle(x, x, range(half)), shuffle(x, x, range(half, 2 * half)))
    return x


def cumulate(code: Builder, how: str, tile: Tile, axis: int, reverse: bool) -> Stored:
    """Running totals along an axis."""
    result, size = Stored(code.allocate("running", tile.shape, tile.dtype)), tile.shape[axis]
    others = [1 if n == axis else length for n, length in enumerate(tile.shape)]
    along = None if tile.vector_axis == axis else tile.vector_axis
    for first in code.vectors(others, along, 2 * code.machine.lanes):
        lanes = lanes_of(first)
        total = code.variable("total", identity(how, tile.dtype), room := pl.next_power_of_2(lanes))
        for i in code.loop(0, size):
            index = (*first[:axis], Index(size - 1) - i if reverse else i, *first[axis + 1 :])
            code.emit(Assign(total, call(how, total, resized(tile.at(index), lanes, room))))
            result.put(code, index, resized(total, room, lanes))
    return result
