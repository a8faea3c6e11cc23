"""Windows that may hang over the edge of their array: ragged blocks, and masked loads and stores.

Such a window is copied to a buffer of its own, with NaN where the array has nothing. So the kernel's body
needs no masks, and no array is ever padded as a whole.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from zoo.backends.cpu import tiles
from zoo.backends.cpu.expressions import BOOL, Expression, Index, call, constant, lanes_of, load, position
from zoo.backends.cpu.loops import Builder
from zoo.backends.cpu.tiles import Stored, Where
from zoo.backends.recorder import unwritten


def clear(code: Builder, tile: Stored) -> None:
    """Fill a tile with NaN, or its like."""
    tiles.copy(code, tiles.uniform(tile.shape, constant(unwritten(tile.dtype), tile.dtype)), tile)


def fetch(code: Builder, window: Stored, copy: Stored) -> None:
    nothing = constant(unwritten(copy.dtype), copy.dtype)
    for index, where in _parts_inside(code, window, otherwise=lambda index: copy.put(code, index, nothing)):
        copy.put(code, index, load(window.buffer, where))


def write_back(code: Builder, copy: Stored, window: Stored) -> None:
    for index, where in _parts_inside(code, window):
        code.store(window.buffer, where, copy.at(index))


def all_of(conditions: Sequence[Expression]) -> Expression:
    true: Expression = constant(True, BOOL)
    return functools.reduce(lambda a, b: call("and", a, b), conditions, true)


def is_between(index: Index, low: int, high: int) -> Expression:
    x = position(index)
    return all_of([call("ge", x, position(Index(low))), call("le", x, position(Index(high)))])


def _parts_inside(
    code: Builder, window: Stored, otherwise: Callable[[Where], None] = lambda _: None
) -> Iterator[tuple[Where, Where]]:
    """Loops over what a window shares with its buffer, giving the index in each.

    A vector that is not all inside goes to `otherwise`. If it straddles the edge, its lanes follow singly.
    """

    def limits(index: Where, *, whole: bool) -> list[tuple[Index, int, int]]:
        """For each axis, the place of the first lane, and its range if all lanes, or any, are inside."""
        found = []
        for i, size in zip(window.mapping(index), window.buffer.shape, strict=True):
            back, ahead = sorted([0, i.step * (i.lanes - 1)], reverse=not whole)
            found.append((i.first, -back, size - 1 - ahead))
        return found

    def is_inside(index: Where, *, whole: bool = True) -> Expression:
        ranges = limits(index, whole=whole)
        return all_of([is_between(*r) if r[1] <= r[2] else constant(False, BOOL) for r in ranges])

    def if_inside(index: Where) -> Iterator[tuple[Where, Where]]:
        for _ in code.when(is_inside(index)):
            pairs = zip(window.mapping(index), limits(index, whole=True), strict=True)
            yield index, tuple(code.clamp("at", position(r[0]), *r[1:]) + (i - i.first) for i, r in pairs)

    for index in code.vectors(window.shape, window.vector_axis, 2 * code.machine.lanes):
        yield from if_inside(index)
        for _ in code.when(call("not", is_inside(index))):
            otherwise(index)
            for _ in code.when(all_of([constant(lanes_of(index) > 1, BOOL), is_inside(index, whole=False)])):
                for lane in code.loop(0, lanes_of(index)):
                    yield from if_inside(tuple(i.first + lane * i.step for i in index))
