"""From a grid to the work of one program.

A GPU runs many *programs* at once, in any order. Each position along the independent axes of the grid becomes
a program, and the other axes become loops inside it. Triton can fetch the tiles of later steps ahead of time
only if the loop has no branch round them, so two kinds of `pl.when` are taken out of it:

    for k in range(n):                      total = 0
        if k == 0: total = 0                for k in range(min(i + 1, n)):
        if k <= i: total += ...      →          total += ...
        if k == n - 1: out = total          out = total

This adds two operations to those of `operations.py`. `for` runs its body at each position from its first
input up to its second, and `at` runs its body at one position.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

from zoo.backends import independence
from zoo.backends.footprints import Footprints
from zoo.backends.gpu.bounds import bounds
from zoo.backends.gpu.held import Held, when
from zoo.backends.kernel import UnsupportedError
from zoo.backends.operations import LOADS, STORES, Block, Body, Op, Program, Value, constant
from zoo.backends.recorder import INT32, Recorder

_LARGEST_COPY = 2**16  # elements of an aliased input


@dataclasses.dataclass(frozen=True)
class Schedule:
    """What one program does.

    Attributes:
        parallel: The axes of the grid that number the programs.
        blocks: The refs that are addresses in an array.
        private: The refs that each program has to itself: scratch, and blocks that it holds on to.
        in_parts: The refs that are not always loaded and stored whole.
    """

    parallel: tuple[int, ...]
    blocks: dict[Value, Block]
    private: list[Value]
    in_parts: set[Value]
    ops: list[Op]


def schedule(program: Program, *, is_for_gpu: bool) -> Schedule:
    """A kernel that was written for a GPU (`is_for_gpu`) takes every axis to be parallel."""
    if is_for_gpu:
        program = dataclasses.replace(program, declared=[True] * len(program.grid))
    if any(ref in program.written for ref in program.scalars):
        raise UnsupportedError("it stores to prefetched scalars, which only a TPU can")
    footprints = Footprints(program)
    plan = independence.plan(program, footprints, in_place=True)
    for message in () if is_for_gpu else plan.warnings:
        warnings.warn(message, stacklevel=1)
    # The number of programs must be known before the launch, so an axis of traced size stays a loop.
    parallel = tuple(axis for axis in plan.parallel if program.grid[axis].constant)
    return _Scheduler(program, footprints, parallel).schedule()


def covers_all(window: Op) -> bool:
    """Whether a window only drops axes of length 1."""
    is_plain = window.params["slides"] and set(window.params["steps"]) <= {1}
    return is_plain and math.prod(window.outputs[0].shape) == math.prod(window.inputs[0].shape)


@dataclasses.dataclass(frozen=True)
class _Part:
    """Some operations of a step. For a `pl.when` that can be moved, `truth` says at which steps it runs."""

    ops: list[Op]
    truth: Any = None


class _Scheduler:
    def __init__(self, program: Program, footprints: Footprints, parallel: tuple[int, ...]) -> None:
        self.program, self.footprints, self.parallel = program, footprints, parallel
        self.loops = [axis for axis in range(len(program.grid)) if axis not in parallel]
        ops = list(program.body.walk())
        partial = [op for op in ops if "masked" in op.name or (op.name == "window" and not covers_all(op))]
        self.in_parts = {op.inputs[0].root for op in partial if op.inputs[0].root}
        self.loaded = {op.inputs[0].root for op in ops if op.name in LOADS}

        blocks = program.inputs + program.outputs
        depths = {block: program.depth(block, self.loops) for block in blocks}
        for new, old in program.aliases.items():  # so that one is written back before the other is fetched
            depths[new] = depths[old] = max(depths[new], depths[old])
        self.held = [Held(block, depths[block]) for block in blocks if self._is_held(block)]
        self.blocks = {block.ref: block for block in blocks if not self._is_held(block)}
        self.blocks |= {held.place: held.block for held in self.held}
        self.arrays = {ref: program.aliases.get(block, block) for ref, block in self.blocks.items()}
        changed = {program.aliases.get(block, block) for block in program.outputs}
        self.read_only = {*program.scalars, *(ref for ref in self.blocks if self.arrays[ref] not in changed)}

    def _is_held(self, block: Block) -> bool:
        """An output that is added to, and any block where a kernel could tell the array from a copy."""
        program, ref = self.program, block.ref
        if block in program.outputs:
            is_read = ref in self.loaded or program.aliases.get(block, block).ref in self.loaded
            return block.is_fetched and ref in program.written and is_read and ref not in self.in_parts
        if ref in program.written:
            if not block.is_fetched and block not in program.aliases.values():
                raise UnsupportedError(f"it stores to its input {ref.name}, which no output is aliased to")
            return block.is_fetched
        output = next((new.ref for new, old in program.aliases.items() if old is block), None)
        if output not in program.written or ref not in self.loaded or not block.is_fetched:
            return False
        if ref not in self.in_parts:
            return True
        # This copy would be in a workspace. It is made only if it is small, and a load can follow a store.
        ops = program.body.ops
        first_store = next(n for n, op in enumerate(ops) if output in op.writes)
        is_own = all(program.ids[axis] in block.starts.uses for axis in self.parallel)
        has_steps = any(program.grid[axis].constant != 1 for axis in self.loops)
        matters = has_steps or ref in _touched(ops[first_store:], LOADS)
        return matters and is_own and math.prod(ref.shape) <= _LARGEST_COPY

    def schedule(self) -> Schedule:
        ops = self.program.body.ops
        parts = [self._part(op, ops[:n]) for n, op in enumerate(ops)]
        for depth in reversed(range(len(self.loops))):
            parts = self._loop(self.loops[depth], self._holding(depth + 1, parts))
        first, last = Recorder([]), Recorder([])
        for held in self.held:
            held.start(first)
            if held.block in self.program.outputs:
                held.write_back(last)
        private = [
            *self.program.scratch,
            *(ref for held in self.held for ref in (held.block.ref, *held.origin)),
        ]
        blocks = self.blocks | {held.place: held.at_origin for held in self.held}
        return Schedule(self.parallel, blocks, private, self.in_parts, [*first.ops, *_ops(parts), *last.ops])

    def _holding(self, depth: int, parts: list[_Part]) -> list[_Part]:
        """Before these parts, held blocks that move on are written back. Only then are new ones fetched."""
        r = Recorder([])
        moves = [(held, *held.has_moved(r)) for held in self.held if held.depth == depth]
        for held, has_moved, _ in moves:
            if held.block in self.program.outputs:
                when(r, has_moved, functools.partial(held.write_back, r))
        for held, has_moved, starts in moves:
            when(r, has_moved, functools.partial(held.fetch, r, starts))
        return [_Part(r.ops), *parts]

    def _part(self, op: Op, earlier: Sequence[Op]) -> _Part:
        """A `pl.when` takes along whatever it needs, so that it can stand anywhere."""
        truth = self.footprints.value(op.inputs[0]) if _is_when(op) else None
        if truth is None or (needs := self._needs(op.uses, earlier)) is None:
            return _Part([op])
        return _Part([*needs, op], truth > 0)

    def _needs(self, values: Sequence[Value], ops: Sequence[Op]) -> list[Op] | None:
        """The operations that make these values, or None if it matters when they run."""
        wanted, needs = set(values), []
        for op in reversed(ops):
            if wanted.intersection(op.outputs):
                if op.name == "allocate" or not _touched([op], LOADS | STORES) <= self.read_only:
                    return None
                wanted.update(op.uses)
                needs.append(op)
        return needs[::-1]

    def _loop(self, axis: int, parts: list[_Part]) -> list[_Part]:
        position, size = self.program.ids[axis], self.program.grid[axis]

        def at(step: int, part: _Part) -> _Part:
            op = Op("at", [constant(step, INT32)], [], bodies=[Body([position], part.ops, [])])
            return _Part([op], None if part.truth is None else part.truth.take([step], axis))

        if size.constant == 0:
            return []
        before, after, last = list[_Part](), list[_Part](), int(size.constant or 0) - 1
        if size.constant is not None:
            before, parts = self._peeled(parts, axis, 0)
            after, parts = (found[::-1] for found in self._peeled(parts[::-1], axis, last))
        if size.constant == 1:
            middle = at(0, _Part(_ops(parts)))
        else:
            recorder = Recorder([])
            start, stop, ops = self._bounded(recorder, position, size, _ops(parts))
            middle = _Part([*recorder.ops, Op("for", [start, stop], [], bodies=[Body([position], ops, [])])])
        return [*(at(0, part) for part in before), middle, *(at(last, part) for part in after)]

    def _peeled(self, parts: list[_Part], axis: int, step: int) -> tuple[list[_Part], list[_Part]]:
        """The parts that run only at this step, and can move ahead of all the others. Then those others."""
        moved, others = list[_Part](), list[_Part]()
        for part in parts:
            is_once = (
                part.truth is not None
                and part.truth.shape[axis] == self.program.grid[axis].constant
                and part.truth.sum() == part.truth.take(step, axis).sum()
            )
            (moved if is_once and self._commute(part.ops, _ops(others)) else others).append(part)
        return moved, others

    def _commute(self, a: list[Op], b: list[Op]) -> bool:
        def memory(ops: list[Op], kinds: set[str]) -> set[Any]:
            return {self.arrays.get(ref, ref) for ref in _touched(ops, kinds)}

        return not any(memory(x, STORES) & memory(y, LOADS | STORES) for x, y in [(a, b), (b, a)])

    def _bounded(
        self, r: Recorder, position: Value, size: Value, ops: list[Op]
    ) -> tuple[Value, Value, list[Op]]:
        """If a whole step is under one `pl.when`, turn its comparisons into the loop's start and stop."""
        branch, *others = [op for op in ops if op.writes] or [Op("nothing", [], [])]
        needs = self._needs(branch.inputs, ops) if _is_when(branch) and not others else None
        if needs is None or size.constant is None:
            return constant(0, INT32), size, ops
        moving = {ref for ref, block in self.blocks.items() if position in block.starts.uses}
        start, stop, is_solved = bounds(r, Body([position], needs, branch.inputs), size, moving)
        if is_solved:
            ops = [inner for op in ops for inner in (branch.bodies[1].ops if op is branch else [op])]
        return start, stop, ops


def _ops(parts: Sequence[_Part]) -> list[Op]:
    return [op for part in parts for op in part.ops]


def _touched(ops: list[Op], kinds: set[str]) -> set[Any]:
    return {op.inputs[0].root for op in Body([], ops, []).walk() if op.name in kinds}


def _is_when(op: Op) -> bool:
    return op.name == "cond" and len(op.bodies) == 2 and not op.outputs and not op.bodies[0].ops
