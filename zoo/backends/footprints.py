"""Which part of which ref each step of a grid reads and writes, as far as that is known before it runs.

Index maps, and conditions such as `pl.program_id(2) == 0`, are integer arithmetic on the position in the
grid. NumPy does that arithmetic for all steps at once. Each answer is an array with an axis for each axis of
the grid, of length 1 where the position makes no difference. Whatever depends on data is None.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from zoo.backends.operations import LOADS, STORES, Block, Body, Op, Program, Value

_MOST_STEPS = 2**21  # an answer that would be longer is left unknown

# A range along each axis of a ref, or None for a part of it that is not known.
Region = tuple[range, ...] | None
# For each axis of a ref or an array: where a part of it starts at every step, or None, and its length.
Spans = Sequence[tuple[Any, int]]

INTEGER_FUNCTIONS: dict[str, Any] = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "max": np.maximum, "min": np.minimum},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"where": np.where, "convert": np.asarray, "broadcast": np.asarray},
    "div": lambda a, b: (a - np.fmod(a, b)) // b if b.all() else None,
    "rem": lambda a, b: np.fmod(a, b) if b.all() else None,
}


@dataclasses.dataclass(frozen=True)
class Access:
    """A load or a store, with the steps at which it `may` happen and those at which it `must`."""

    is_store: bool
    region: Region
    spans: Spans
    may: np.ndarray
    must: np.ndarray


def fits(*arrays: np.ndarray) -> bool:
    return math.prod(np.broadcast_shapes(*(x.shape for x in arrays))) <= _MOST_STEPS


def whole(ref: Value) -> tuple[range, ...]:
    return tuple(map(range, ref.shape))


def covers(outer: Region, inner: tuple[range, ...]) -> bool:
    return outer is not None and all(
        a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, inner, strict=True)
    )


def may_overlap(a: Region, b: Region) -> bool:
    return (
        a is None
        or b is None
        or all(x.start < y.stop and y.start < x.stop for x, y in zip(a, b, strict=True))
    )


class Footprints:
    """`of[ref]` lists the accesses to a ref, in the order in which a step makes them."""

    def __init__(self, program: Program) -> None:
        self.always = np.ones((1,) * len(program.grid), bool)
        self.of: dict[Value, list[Access]] = defaultdict(list)
        self._values: dict[Value, np.ndarray] = {}
        self._regions: dict[Value, Region] = {}
        self._spans: dict[Value, Spans] = {}
        self._conditional = np.ones_like(self.always)  # has the shape of all conditions together
        for axis, (position, size) in enumerate(zip(program.ids, program.grid, strict=True)):
            if size.constant and size.constant <= _MOST_STEPS:
                self._values[position] = self.along(axis, size.constant)
        self._follow(program.body, self.always, self.always)
        self.starts = functools.cache(self._starts)

    def along(self, axis: int, size: int) -> np.ndarray:
        """The position along one axis."""
        return np.arange(size, dtype=np.int32).reshape(
            [-1 if n == axis else 1 for n in range(self.always.ndim)]
        )

    def value(self, x: Value) -> Any:
        """An integer of the kernel's body at every step."""
        return self._values.get(x) if x.constant is None else np.full(self.always.shape, x.constant)

    def _starts(self, block: Block) -> list[Any]:
        """Where a block starts along each axis of its array."""
        self._follow(block.starts, self.always, self.always)
        found = []
        for axis, start in enumerate(map(self.value, block.starts.outputs)):
            last, before = block.last_start(axis), block.margins[axis][0]
            start = start if last else np.zeros(self.always.shape)
            found.append(None if start is None else np.clip(start.astype(np.int64), 0, last) - before)
        return found

    def _follow(self, body: Body, may: np.ndarray, must: np.ndarray) -> None:
        for op in body.ops:
            if op.name in LOADS | STORES:
                ref = op.inputs[0]
                is_sure = must if op.name == "store" else ~self.always
                needed = may & self._is_needed(op, body) if op.name == "load" else may
                spans = self._spans.get(ref) or [(None, size) for size in ref.shape]
                access = Access(op.name in STORES, self._region(ref), spans, needed, is_sure)
                self.of[ref.root or ref].append(access)
            elif op.name == "window" and op.inputs[0].root:
                self._regions[op.outputs[0]] = self._window(op)
                self._spans[op.outputs[0]] = self._spans.get(op.inputs[0]) or self._moving_window(op)
            elif op.name == "cond" and (which := self._condition(op.inputs[0])) is not None:
                for n, branch in enumerate(op.bodies):
                    is_taken = np.clip(which, 0, len(op.bodies) - 1) == n
                    self._follow(branch, may & is_taken, must & is_taken)
            elif op.bodies:
                for inner in op.bodies:
                    self._follow(inner, may, ~self.always)
            else:
                self._evaluate(op)

    def _evaluate(self, op: Op) -> None:
        """A tile counts as a number if all its elements are that number."""
        args = [self.value(x) for x in op.inputs]
        is_integer = all(x.dtype.kind in "iub" for x in op.inputs + op.outputs)
        if op.name in INTEGER_FUNCTIONS and is_integer and all(x is not None for x in args) and fits(*args):
            with np.errstate(all="ignore"):
                result = INTEGER_FUNCTIONS[op.name](*args)
            if result is not None:
                self._values[op.outputs[0]] = np.asarray(result).astype(op.outputs[0].dtype)

    def _condition(self, x: Value) -> Any:
        value = self.value(x)
        if value is None or not fits(value, self._conditional):
            return None
        self._conditional = np.broadcast_arrays(self._conditional, value)[0]
        return value

    def _is_needed(self, load: Op, body: Body) -> np.ndarray:
        """`jnp.where(k == 0, 0, total_ref[...])` loads at every step, but not to any effect at the first."""
        (x,) = load.outputs
        users = [op for op in body.ops if x in op.uses]
        if x in body.outputs or [op.name for op in users] != ["where"] or users[0].inputs.count(x) > 1:
            return self.always
        for op in body.ops[body.ops.index(load) : body.ops.index(users[0])]:
            self._evaluate(op)
        condition = self._condition(users[0].inputs[0])
        return self.always if condition is None else condition == (x is users[0].inputs[1])

    def _region(self, ref: Value) -> Region:
        return whole(ref) if ref.root is ref else self._regions[ref]

    def _window(self, op: Op) -> Region:
        """Only a plain slice of a whole ref is followed."""
        ref, *starts = op.inputs
        if ref.root is not ref or any(s.constant is None for s in starts) or set(op.params["steps"]) - {1}:
            return None
        sizes = [1 if size is None else size for size in op.params["sizes"]]
        region = tuple(range(s.constant, s.constant + size) for s, size in zip(starts, sizes, strict=True))
        return region if covers(whole(ref), region) else None

    def _moving_window(self, op: Op) -> Spans:
        ref, *starts = op.inputs
        spans = []
        for start, size, step, whole in zip(
            map(self.value, starts), op.params["sizes"], op.params["steps"], ref.shape, strict=True
        ):
            length = ((size or 1) - 1) * step + 1
            if start is not None and op.params["slides"]:
                start = np.clip(start, 0, whole - length)
            spans.append((start, length))
        return spans
