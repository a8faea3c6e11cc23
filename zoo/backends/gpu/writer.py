"""From a schedule's operations on tiles and refs to a routine's. `control.py` adds branches and loops.

Refs disappear. A block becomes offsets into its array. Scratch that is always used whole becomes a variable,
which the loops carry. Triton cannot index a tile, so any other scratch lives in a *workspace* in main memory,
with a part for each program. So does a computed tile that is sliced or joined.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from zoo.backends.gpu import arithmetic
from zoo.backends.gpu.builder import Builder, padded
from zoo.backends.gpu.memory import Memory, View, unravel
from zoo.backends.gpu.schedule import Schedule, covers_all
from zoo.backends.operations import ELEMENTWISE, Body, Op, Program, Value, new_ref
from zoo.backends.recorder import INT32, unwritten

MOST_ELEMENTS = 2**20  # in one of Triton's tiles
_GROUP = 8  # rows of output tiles whose programs start together


class Writer:
    """Goes through a schedule's operations, with a method for each kind: `_load` for `load`, and so on.

    `values` has what each of their values has become, and `variables` what is now in each ref that is one.
    """

    def __init__(self, program: Program, plan: Schedule) -> None:
        self.program, self.plan, self.code = program, plan, Builder()
        self.programs = math.prod(int(program.grid[axis].constant) for axis in plan.parallel)
        self.values: dict[Value, Any] = {}
        self.views: dict[Value, View] = {}  # where tiles lie, so that a part of one can be loaded again
        self.variables: dict[Value, Value] = {}
        self.workspaces: list[Value] = []

        self.tables = {
            x: new_ref(x.shape, x.dtype, x.name)
            for x in [*program.grid, *program.scalars]
            if x.constant is None
        }
        blocks = program.inputs + program.outputs
        self.arrays = {
            block.ref: new_ref(block.array_shape, block.ref.dtype, block.ref.name) for block in blocks
        }
        self.arrays |= {new.ref: self.arrays[old.ref] for new, old in program.aliases.items()}
        self.inputs = [*self.tables.values(), *(self.arrays[block.ref] for block in program.inputs)]
        self.memory = Memory(self.code, {self.arrays[block.ref] for block in program.outputs})

    def write(self) -> list[Value]:
        code, program = self.code, self.program
        self.number = code.within(code.pure("program_id", [], (), INT32), 0, self.programs - 1)
        code.label(self.number, "program")
        for axis, position in zip(self.plan.parallel, self._position(), strict=True):
            self.values[program.ids[axis]] = code.label(position, f"id{axis}")
        for x, array in self.tables.items():
            view = self.memory.whole(array)
            self.values[x] = view if x.root else self.memory.load(view)
        for ref in self.plan.private:
            self.values[ref] = self._private(ref)
        return self.run(Body([], self.plan.ops, []))

    def _position(self) -> list[Value]:
        """Programs start roughly in order. In a product, a group of rows then shares columns in the cache."""
        code, program = self.code, self.program
        sizes = [int(program.grid[axis].constant) for axis in self.plan.parallel]
        ids = [program.ids[axis] for axis in self.plan.parallel[-2:]]
        shares_columns = any(
            [i in block.starts.uses for i in ids] == [False, True] for block in program.inputs
        )
        has_product = any(op.name == "dot" for op in program.body.walk())
        if not (shares_columns and has_product and sizes[-2] % _GROUP == 0 and sizes[-1] > _GROUP):
            return unravel(code, self.number, sizes)
        grouped = [*sizes[:-2], sizes[-2] // _GROUP, sizes[-1], _GROUP]
        *outer, group, column, row = unravel(code, self.number, grouped)
        return [*outer, code.call("add", code.call("mul", group, _GROUP), row), column]

    def __getitem__(self, x: Value) -> Any:
        if x.constant is not None:
            return self.code.constant(x.constant, x.dtype)
        if block := self.plan.blocks.get(x):
            return self.memory.block(self.arrays[block.ref], block, self.run(block.starts))
        return self.values[x]

    def run(self, body: Body, *inputs: Value) -> list[Value]:
        """What a body makes is forgotten when it ends, except what it stores."""
        inner = copy.copy(self)
        inner.values = self.values | dict(zip(body.inputs, inputs, strict=True))
        inner.views = dict(self.views)
        for op in body.ops:
            kind = "elementwise" if op.name in ELEMENTWISE else op.name.removeprefix("masked_")
            results = getattr(inner, f"_{kind}")(op)
            results = results if isinstance(results, list) else [results]
            inner.values.update(zip(op.outputs, results, strict=True))
        return [inner[x] for x in body.outputs]

    # Tiles

    def _elementwise(self, op: Op) -> Value:
        x, (result,) = op.inputs[0], op.outputs
        if op.name == "convert" and x in self.views and self.views[x].array.dtype == x.dtype:
            self.views[result] = self.views[x]
        return arithmetic.elementwise(self.code, op.name, [self[x] for x in op.inputs], result.dtype)

    def _iota(self, op: Op) -> Value:
        return self.code.lanes(padded(op.outputs[0].shape), op.params["axis"])

    def _broadcast(self, op: Op) -> Value:
        x = self.code.transpose(self[op.inputs[0]], np.argsort(op.params["axes"]).tolist())
        lengths = dict(zip(sorted(op.params["axes"]), x.shape, strict=False))
        return self.code.reshape(x, [lengths.get(axis, 1) for axis in range(len(op.outputs[0].shape))])

    def _transpose(self, op: Op) -> Value:
        return self.code.transpose(self[op.inputs[0]], op.params["order"])

    def _reshape(self, op: Op) -> Value:
        (x,), (result,) = op.inputs, op.outputs
        if not self[x].shape or _long(x.shape) == _long(result.shape):
            return self._squeezed(self[x], x.shape, result.shape)
        if _same_lanes(x.shape, result.shape):
            return self.code.reshape(self.code.spread(self[x], padded(x.shape)), padded(result.shape))
        return self._loaded(result, self.memory.reshaped(self._in_memory(x), result.shape))

    def _squeezed(self, x: Value, old: Sequence[int], new: Sequence[int]) -> Value:
        """A reshape that only adds and drops axes of length 1."""
        lengths = (length for length, size in zip(x.shape, old, strict=False) if size != 1)
        return self.code.reshape(x, [1 if size == 1 else next(lengths, 1) for size in new])

    def _reduce(self, op: Op) -> Value:
        return arithmetic.reduce(self.code, self[op.inputs[0]], op.inputs[0].shape, **op.params)

    def _cumulate(self, op: Op) -> Value:
        return arithmetic.cumulate(self.code, self[op.inputs[0]], op.inputs[0].shape, **op.params)

    def _dot(self, op: Op) -> Value:
        a, b = op.inputs
        return arithmetic.dot(self.code, self[a], self[b], op.outputs[0].shape, a.shape[-1], **op.params)

    # Refs

    def _workspace(self, like: Value, name: str) -> View:
        self.workspaces.append(array := new_ref((self.programs, *like.shape), like.dtype, name))
        self.memory.changing.add(array)
        return self.memory.whole(array, self.number)

    def _private(self, ref: Value) -> View | None:
        if ref in self.plan.in_parts:
            return self._workspace(ref, ref.name)
        self.variables[ref] = self.code.constant(unwritten(ref.dtype), ref.dtype)
        return None

    def _allocate(self, op: Op) -> View | None:
        return self._private(op.outputs[0])

    def _in_memory(self, x: Value) -> View:
        if x not in self.views:
            self.views[x] = self._workspace(x, "spilled")
            self.memory.store(self.views[x], self[x])
        return self.views[x]

    def _loaded(self, x: Value, view: View) -> Value:
        self.views[x] = view
        tile = self.memory.load(view)
        if tile.dtype == x.dtype:
            return tile
        return arithmetic.elementwise(self.code, "convert", [tile], x.dtype)

    def _window(self, op: Op) -> Any:
        (x, *starts), (result,) = op.inputs, op.outputs
        if x.root in self.variables:
            return None
        if not x.root and (covers_all(op) or not self[x].shape):
            return self._squeezed(self[x], x.shape, result.shape)
        whole = self[x] if x.root else self._in_memory(x)
        view = self.memory.window(whole, [self[start] for start in starts], **op.params)
        return view if x.root else self._loaded(result, view)

    def _load(self, op: Op) -> Value:
        ref, *masking = op.inputs
        if ref.root in self.variables:
            return self._squeezed(self.variables[ref.root], ref.root.shape, ref.shape)
        if masking or self[ref].array in self.memory.changing:
            return self.memory.load(self[ref], *(self[x] for x in reversed(masking)))
        return self._loaded(op.outputs[0], self[ref])

    def _store(self, op: Op) -> list[Value]:
        ref, x, *mask = op.inputs
        if ref.root in self.variables:
            tile = self._squeezed(self[x], ref.shape, ref.root.shape)
            self.variables[ref.root] = self.code.label(tile, f"new_{ref.root.name}")
        else:
            self.memory.store(self[ref], self[x], *(self[m] for m in mask))
        return []


def _long(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _same_lanes(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    """Whether the extra lanes of one shape fall on those of the other, so that Triton's reshape will do."""

    def lanes(shape: tuple[int, ...]) -> np.ndarray:
        return np.arange(math.prod(padded(shape))).reshape(padded(shape))[tuple(map(slice, shape))].ravel()

    sizes = {math.prod(padded(shape)) for shape in (old, new)}
    return len(sizes) == 1 and (max(sizes) > MOST_ELEMENTS or np.array_equal(lanes(old), lanes(new)))
