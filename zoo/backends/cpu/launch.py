"""From a grid and its BlockSpecs to the loops round a kernel's body.

The independent axes number the tasks, and the others become loops inside a task. A block is a view of its
array: nothing is copied. There are two exceptions. A block that hangs over an edge is copied while it does.
And where a kernel could tell a view from the copy that a TPU makes, the block is *held* as a TPU holds it.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from zoo.backends.cpu import edges, tiles
from zoo.backends.cpu.body import Scope
from zoo.backends.cpu.expressions import (
    INT32,
    INT64,
    ZERO,
    Buffer,
    Constant,
    Expression,
    Index,
    Variable,
    call,
    constant,
    load,
    position,
    row_major,
)
from zoo.backends.cpu.forwarding import forwarded
from zoo.backends.cpu.loops import Assign, Builder, Comment, Either, Nest, View, counted
from zoo.backends.cpu.machine import Machine
from zoo.backends.cpu.tiles import Stored
from zoo.backends.independence import Plan
from zoo.backends.operations import Block, Program, Value, identifier

_LONGEST_AXIS = 2**31 - 1


def loop_nest(program: Program, plan: Plan, machine: Machine) -> Nest:
    return _Launch(forwarded(program), plan, Builder(machine)).nest()


@dataclasses.dataclass
class _Held:
    """A copy of a block, and where it came from: -1 before the first step."""

    copy: Stored
    origin: list[Variable]

    def has_moved(self, starts: Sequence[Index]) -> Expression:
        pairs = zip(self.origin, starts or [ZERO], strict=True)
        return call("not", edges.all_of([call("eq", old, position(new)) for old, new in pairs]))

    def move(self, code: Builder, starts: Sequence[Index]) -> None:
        for variable, start in zip(self.origin, starts or [ZERO], strict=True):
            code.emit(Assign(variable, position(start)))


class _Launch:
    def __init__(self, program: Program, plan: Plan, code: Builder) -> None:
        self.program, self.plan, self.code = program, plan, code
        self.tiles: dict[Value, Any] = {}
        self.blocks = [block for block in program.inputs + program.outputs if block.ref in program.touched]
        self.in_order = [axis for axis in range(len(program.grid)) if axis not in plan.parallel]
        self.held: dict[Block, _Held] = {}
        self.held_at_edges: dict[Block, _Held] = {}  # outputs, whose padding must last while they stay put

        self.arrays = {
            size: self._array("grid_size", (), size) for size in program.grid if size.constant is None
        }
        self.arrays |= {ref: self._array(ref.name, ref.shape, ref) for ref in program.scalars}
        self.arrays |= {b.ref: self._array(b.ref.name, b.array_shape, b.ref) for b in program.inputs}
        self.operands = list(self.arrays.values())
        for block in program.outputs:
            source = program.aliases.get(block)
            array = (
                self.arrays[source.ref]
                if source
                else self._array(block.ref.name, block.array_shape, block.ref)
            )
            self.arrays[block.ref] = array
            if not source and block.ref in plan.unwritten:
                self.operands.append(array)  # it arrives full of NaN
        # Whatever else is stored to in place must be a result too, so that XLA spares the caller's array.
        in_place = [*program.scalars, *(block.ref for block in program.inputs if not block.is_fetched)]
        changed = [block.ref for block in program.outputs] + [
            ref for ref in in_place if ref in program.written
        ]
        self.results = list(dict.fromkeys(self.arrays[ref] for ref in changed))

    def _array(self, name: str, shape: tuple[int, ...], like: Value) -> Buffer:
        return Buffer(self.code.name(name.removesuffix("_ref")), shape, like.dtype, row_major(shape))

    def nest(self) -> Nest:
        program, code = self.program, self.code
        parallel = []
        for size in program.grid:
            if size.constant is None:
                self.tiles[size] = tiles.uniform((), load(self.arrays[size], ()))
        for axis in self.plan.parallel:
            size = program.grid[axis]
            counter = Variable(INT64, 1, f"id{axis}", low=0, high=int(size.constant or _LONGEST_AXIS) - 1)
            self.tiles[program.ids[axis]] = tiles.uniform((), position(counted(counter), INT32))
            parallel.append((counter, Scope(code, self.tiles)[size].at(())))

        self.tiles |= {ref: Stored(self.arrays[ref]) for ref in program.scalars}
        for ref in program.scratch:
            self.tiles[ref] = Stored(code.allocate(ref.name, ref.shape, ref.dtype))
            if ref in self.plan.unwritten:
                edges.clear(code, self.tiles[ref])
        for block in self.blocks:
            if self._must_be_held(block):
                self.held[block] = self._hold(block, block.ref.name)
                self.tiles[block.ref] = _squeezed(block, self.held[block].copy)
            elif block in program.outputs and any(map(sum, block.margins)) and self._depth(block):
                self.held_at_edges[block] = self._hold(block, f"{block.ref.name}_edge")

        self._steps(0)
        for block in self.held:
            self._release(block)
        return Nest(identifier(program.name), self.operands, self.results, parallel, code.statements)

    def _hold(self, block: Block, name: str) -> _Held:
        copy = Stored(self.code.allocate(name, block.shape, block.ref.dtype))
        return _Held(copy, [self.code.variable("origin", constant(-1, INT64)) for _ in block.shape or [1]])

    def _steps(self, depth: int) -> None:
        """The loops over the axes in order, from this one inwards."""
        with contextlib.ExitStack() as open_blocks:
            for block in self.blocks:
                if block not in self.held and self._depth(block) == depth:
                    self.tiles[block.ref] = _squeezed(block, open_blocks.enter_context(self._opened(block)))
            if depth == len(self.in_order):
                self._move_held_blocks()
                Scope(self.code, self.tiles).run(self.program.body)
                return
            axis = self.in_order[depth]
            size = Scope(self.code, self.tiles)[self.program.grid[axis]].at(())
            for i in self.code.loop(0, self.code.clamp("size", size, 0, _LONGEST_AXIS), name=f"id{axis}"):
                self.tiles[self.program.ids[axis]] = tiles.uniform((), position(i, INT32))
                self._steps(depth + 1)

    def _depth(self, block: Block) -> int:
        """Inside how many loops a block must be looked up: it stays put in the others."""
        return self.program.depth(block, self.in_order)

    def _starts(self, block: Block) -> list[Index]:
        """Run the index map. A block that would lie outside its array is moved back."""
        starts = Scope(self.code, self.tiles).run(block.starts)
        return [
            self.code.clamp("start", x.at(()), 0, block.last_start(axis)) for axis, x in enumerate(starts)
        ]

    def _window(self, block: Block, starts: Sequence[Index]) -> Stored:
        corner = [start - before for start, (before, _) in zip(starts, block.margins, strict=True)]
        return tiles.window(Stored(self.arrays[block.ref]), corner, block.shape)

    @contextlib.contextmanager
    def _opened(self, block: Block) -> Iterator[Stored]:
        code, array, name = self.code, self.arrays[block.ref], block.ref.name
        window = self._window(block, starts := self._starts(block))
        corner, room = window.mapping.start, [a - b for a, b in zip(array.shape, block.shape, strict=True)]
        is_inside = edges.all_of([edges.is_between(i, 0, last) for i, last in zip(corner, room, strict=True)])
        is_edge = code.let(
            "is_edge", call("not", is_inside) if min(room, default=0) >= 0 else constant(True, bool)
        )

        choices = []
        if not (isinstance(is_edge, Constant) and is_edge.value):
            inside = [code.clamp("start", position(i), 0, last) for i, last in zip(corner, room, strict=True)]
            choices.append(Buffer(code.name(name), block.shape, array.dtype, array.strides, (array,)))
            code.emit(View(choices[0], tuple(inside)))
        if isinstance(is_edge, Constant) and not is_edge.value:
            yield Stored(choices[0])
            return

        code.emit(Comment(f"{name} is a copy where it hangs over the edge"))
        held = self.held_at_edges.get(block)
        choices.append(held.copy.buffer if held else code.allocate(f"{name}_edge", block.shape, array.dtype))
        for _ in code.when(call("and", is_edge, held.has_moved(starts)) if held else is_edge):
            edges.fetch(code, window, Stored(choices[-1]))
        if held:
            held.move(code, starts)
        if len(choices) == 2:
            strides = tuple(a if a == b else None for a, b in zip(*(c.strides for c in choices), strict=True))
            choices.insert(0, Buffer(code.name(name), block.shape, array.dtype, strides, tuple(choices)))
            code.emit(Either(choices[0], is_edge))
        yield Stored(choices[0])
        if block.ref in self.program.written:
            for _ in code.when(is_edge):
                edges.write_back(code, Stored(choices[-1]), window)

    def _must_be_held(self, block: Block) -> bool:
        """An input that the kernel stores to, and both halves of an aliased pair if it uses both."""
        program = self.program
        pairs = [pair for pair in program.aliases.items() if block in pair]
        is_shared = any(new.ref in program.written and old.ref in program.touched for new, old in pairs)
        return block.is_fetched and (is_shared or (block in program.inputs and block.ref in program.written))

    def _move_held_blocks(self) -> None:
        """Blocks that move on are written back first, and only then are new blocks fetched."""
        code, moves = self.code, []
        for block, held in self.held.items():
            starts = self._starts(block)
            moves.append((block, starts, has_moved := code.let("has_moved", held.has_moved(starts))))
            for _ in code.when(has_moved):
                self._release(block)
        for block, starts, has_moved in moves:
            for _ in code.when(has_moved):
                edges.fetch(code, self._window(block, starts), self.held[block].copy)
                self.held[block].move(code, starts)

    def _release(self, block: Block) -> None:
        code, held = self.code, self.held[block]
        if block in self.program.outputs:
            for _ in code.when(call("ge", held.origin[0], constant(0, INT64))):
                starts = [
                    code.clamp("start", held.origin[n], 0, block.last_start(n))
                    for n in range(len(block.shape))
                ]
                edges.write_back(code, held.copy, self._window(block, starts))


def _squeezed(block: Block, tile: Stored) -> Stored:
    sizes = [None if axis in block.squeezed else size for axis, size in enumerate(block.shape)]
    return tiles.window(tile, [ZERO] * len(sizes), sizes)
