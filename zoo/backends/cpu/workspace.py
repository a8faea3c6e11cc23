"""Where each buffer lies in a thread's workspace. One that is no longer needed gives up its place.

The workspace is on the heap, because a thread's stack is too small for a large tile.
"""

import math
from collections.abc import Iterator, Sequence

from zoo.backends.cpu.expressions import Buffer, Expression, loads_in
from zoo.backends.cpu.loops import (
    CACHE_LINE,
    Allocate,
    Either,
    For,
    If,
    Prefetch,
    Statement,
    Store,
    View,
    While,
)


def size_of(buffer: Buffer) -> int:
    """In bytes."""
    last = sum((size - 1) * (stride or 0) for size, stride in zip(buffer.shape, buffer.strides, strict=True))
    return (last + 1) * buffer.dtype.itemsize if math.prod(buffer.shape) else 0


def layout(statements: Sequence[Statement]) -> dict[Buffer, range]:
    """The bytes of each buffer. A single number gets none, since it can stay in a register."""
    places: dict[Buffer, range] = {}
    used: dict[int, set[Buffer]] = {}

    def note_uses(statement: Statement) -> set[Buffer]:
        own = {relative for buffer in _buffers(statement) for relative in _with_parents(buffer)}
        used[id(statement)] = own.union(*map(note_uses, _inner(statement)))
        return used[id(statement)]

    def place(block: Sequence[Statement], taken: list[range]) -> None:
        last_use = {buffer: n for n, statement in enumerate(block) for buffer in used[id(statement)]}
        live: list[Buffer] = []
        for n, statement in enumerate(block):
            if isinstance(statement, Allocate | For | If | While):
                live = [buffer for buffer in live if last_use[buffer] >= n]
                busy = taken + [places[buffer] for buffer in live]
                if not isinstance(statement, Allocate):
                    place(_inner(statement), busy)
                elif math.prod(statement.buffer.shape) != 1:
                    places[statement.buffer] = _first_gap(busy, size_of(statement.buffer))
                    live.append(statement.buffer)

    for statement in statements:
        note_uses(statement)
    place(statements, [])
    return places


def _first_gap(busy: list[range], size: int) -> range:
    start, size = 0, size + -size % CACHE_LINE
    for other in sorted(busy, key=lambda place: place.start):
        if start + size <= other.start:
            break
        start = max(start, other.stop)
    return range(start, start + size)


def _inner(statement: Statement) -> Sequence[Statement]:
    if isinstance(statement, While):
        return [*statement.test, *statement.body]
    return statement.body if isinstance(statement, For | If) else []


def _with_parents(buffer: Buffer) -> Iterator[Buffer]:
    yield buffer
    for parent in buffer.parents:
        yield from _with_parents(parent)


def _buffers(statement: Statement) -> Iterator[Buffer]:
    if isinstance(statement, Store | Prefetch | Allocate | View | Either):
        yield statement.buffer
    for x in vars(statement).values():
        if isinstance(x, Expression):
            yield from (part.buffer for part in loads_in(x))
