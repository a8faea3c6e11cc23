"""Blocks that a program keeps a copy of. On a GPU any other block is only an address."""

import dataclasses
from collections.abc import Callable

from zoo.backends.operations import Block, Body, Op, Value, constant, new_ref
from zoo.backends.recorder import INT32, Recorder


class Held:
    """A block that a program copies, as a TPU does, and keeps for as long as it does not move.

    The kernel's ref is then the copy, and `place` is the ref to where it came from. A block that moves inside
    `depth` loops remembers that in `origin`, which starts at -1.
    """

    def __init__(self, block: Block, depth: int) -> None:
        self.block, self.depth, self.at_origin = block, depth, block
        self.place = new_ref(block.ref.shape, block.ref.dtype, block.ref.name)
        self.origin = [new_ref((), start.dtype, "origin") for start in block.starts.outputs if depth]
        if depth:
            r = Recorder([])
            self.at_origin = dataclasses.replace(
                block, starts=r.body([], lambda: [*map(r.load, self.origin)])
            )

    def start(self, r: Recorder) -> None:
        for ref in self.origin:
            r.store(ref, constant(-1, ref.dtype))
        if not self.depth:
            self.fetch(r, [])

    def has_moved(self, r: Recorder) -> tuple[Value, list[Value]]:
        """Also gives where the block now starts."""
        r.ops += self.block.starts.ops
        has_moved, starts = constant(False, bool), []
        for axis, (ref, x) in enumerate(zip(self.origin, self.block.starts.outputs, strict=True)):
            last = constant(self.block.last_start(axis), x.dtype)
            starts.append(r.elementwise("min", r.elementwise("max", x, constant(0, x.dtype)), last))
            has_moved = r.elementwise("or", has_moved, r.elementwise("ne", starts[-1], r.load(ref)))
        return has_moved, starts

    def fetch(self, r: Recorder, starts: list[Value]) -> None:
        for ref, start in zip(self.origin, starts, strict=True):
            r.store(ref, start)
        r.store(self.block.ref, r.load(self.place))

    def write_back(self, r: Recorder) -> None:
        is_fetched = constant(True, bool)
        if self.origin:
            is_fetched = r.elementwise("ge", r.load(self.origin[0]), constant(0, self.origin[0].dtype))
        when(r, is_fetched, lambda: r.store(self.place, r.load(self.block.ref)))


def when(r: Recorder, condition: Value, record: Callable[[], None]) -> None:
    """As `pl.when`."""

    def branch() -> list[Value]:
        record()
        return []

    r.ops.append(Op("cond", [r.convert(condition, INT32)], [], bodies=[Body([], [], []), r.body([], branch)]))
