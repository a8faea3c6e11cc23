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


def write_where(code: Builder, mask: Stored, values: Stored, window: Stored) -> None:
    """One element at a time. Those that are masked off are not touched, since another thread may own them."""
    for index in code.loops(window.shape):
        for _ in code.when(mask.at(index)):
            for where in _if_inside(code, window, index):
                code.store(window.buffer, where, values.at(index))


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

    A vector that is not all inside goes to `otherwise`. If it straddles the edge, it is then moved until it
    is inside. Where the window is too short for that, its lanes follow singly.
    """
    axis = window.vector_axis
    along, step = (axis is not None and window.mapping.moves[axis]) or (None, 0)
    room = min(window.buffer.shape[along], window.shape[axis or 0]) if along is not None else 1
    for index in code.vectors(
        window.shape, axis, min(2 * code.machine.lanes, 1 << max(room, 1).bit_length() - 1)
    ):
        yield from ((index, where) for where in _if_inside(code, window, index))
        for _ in code.when(call("not", _all_within(_limits(window, index)))):
            otherwise(index)
            lanes, is_near = lanes_of(index), _all_within(_limits(window, index, is_any_enough=True))
            for _ in code.when(is_near) if lanes > 1 else ():
                assert axis is not None and along is not None
                first, low, high = _limits(window, index)[along]
                start = index[axis].first + code.clamp("at", position(first), low, high) - first
                can_move = (
                    is_between(start, 0, window.shape[axis] - lanes) if step == 1 else constant(False, BOOL)
                )
                for _ in code.when(can_move):
                    start = code.clamp("at", position(start), 0, window.shape[axis] - lanes)
                    moved = (*index[:axis], start.vector(lanes), *index[axis + 1 :])
                    yield from ((moved, where) for where in _if_inside(code, window, moved))
                for _ in code.when(call("not", can_move)):
                    for lane in code.loop(0, lanes):
                        one = tuple(i.first + lane * i.step for i in index)
                        yield from ((one, where) for where in _if_inside(code, window, one))


def _if_inside(code: Builder, window: Stored, index: Where) -> Iterator[Where]:
    """An `if` for all lanes being inside the buffer, which gives their index there."""
    limits = _limits(window, index)
    for _ in code.when(_all_within(limits)):
        firsts = [code.clamp("at", position(first), low, high) for first, low, high in limits]
        yield tuple(first + (i - i.first) for first, i in zip(firsts, window.mapping(index), strict=True))


def _limits(window: Stored, index: Where, *, is_any_enough: bool = False) -> list[tuple[Index, int, int]]:
    """For each axis of the buffer: where the first lane is, and where it may be if all are to be inside."""
    found = []
    for i, size in zip(window.mapping(index), window.buffer.shape, strict=True):
        lowest, highest = (i - i.first).bounds  # of the lanes, counted from the first
        low, high = (-highest, -lowest) if is_any_enough else (-lowest, -highest)
        found.append((i.first, low, size - 1 + high))
    return found


def _all_within(limits: list[tuple[Index, int, int]]) -> Expression:
    return all_of(
        [is_between(i, low, high) if low <= high else constant(False, BOOL) for i, low, high in limits]
    )
