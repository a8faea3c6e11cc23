"""The builder, which writes the operations of a routine and simplifies them as it goes.

It does no operation twice, moves out of a loop whatever is the same at every step, and knows the range of
each integer. The ranges remove most masks and clamps: `rows < 1024` is simply true unless a tile is ragged.

A tile is a scalar if all its elements are the same. Otherwise it has all its axes, with length 1 along those
on which it does not vary, and broadcasts as in NumPy.
"""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zoo.backends.footprints import INTEGER_FUNCTIONS
from zoo.backends.operations import COMPARISONS, Body, Op, Value, constant
from zoo.backends.recorder import BOOL, FLOAT32, HALF_TYPES, INT32

Range = tuple[int, int]  # the least and the greatest value

# The least and the greatest result of each of these come from the ends of its inputs' ranges.
_MONOTONIC: dict[str, Any] = {"min": min, "max": max, "convert": int}
_MONOTONIC |= {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")}
_NEUTRAL = {"add": 0, "sub": 0, "or": 0, "xor": 0, "mul": 1, "div": 1}


@dataclasses.dataclass
class _Scope:
    is_loop: bool
    ops: list[Op] = dataclasses.field(default_factory=list)
    known: dict[Any, Value] = dataclasses.field(default_factory=dict)


class Builder:
    def __init__(self) -> None:
        self.scopes = [_Scope(is_loop=False)]
        self.makers: dict[Value, Op] = {}  # of the values that do not depend on when they are made
        self._depths: dict[Value, int] = {}
        self._ranges: dict[Value, Range] = {}
        self._constants: dict[Any, Value] = {}

    def constant(self, number: Any, dtype: Any = INT32) -> Value:
        x = constant(number, dtype)
        return self._constants.setdefault((x.dtype, x.constant.tobytes()), x)

    def pure(
        self, name: str, inputs: Sequence[Value], shape: Sequence[int], dtype: Any, **params: Any
    ) -> Value:
        """An operation whose result depends on its inputs alone."""
        key = (name, *inputs, tuple(shape), dtype, *params.values())
        for scope in self.scopes:
            if key in scope.known:
                return scope.known[key]
        depth, needed = len(self.scopes) - 1, max((self._depths.get(x, 0) for x in inputs), default=0)
        while self.scopes[depth].is_loop and depth > needed:
            depth -= 1
        result = self.scopes[depth].known[key] = Value(tuple(shape), np.dtype(dtype))
        self.makers[result], self._depths[result] = Op(name, list(inputs), [result], params), depth
        self.scopes[depth].ops.append(self.makers[result])
        return result

    def emit(self, op: Op) -> list[Value]:
        """An operation that must stay where it is."""
        self.scopes[-1].ops.append(op)
        self._depths.update(dict.fromkeys(op.outputs, len(self.scopes) - 1))
        return op.outputs

    def body(self, inputs: list[Value], write: Callable[[], list[Value]]) -> Body:
        """What `write` writes, as the body of a loop or, if it has no inputs, of a branch."""
        self._depths.update(dict.fromkeys(inputs, len(self.scopes)))
        self.scopes.append(_Scope(is_loop=bool(inputs)))
        outputs = write()
        return Body(inputs, self.scopes.pop().ops, outputs)

    def made_by(self, x: Value, name: str) -> Any:
        """The operation that made `x`, if it has this name."""
        op = self.makers.get(x)
        return op if op and op.name == name else None

    def label(self, x: Value, name: str) -> Value:
        """Ask for a variable of this name in the source. The first name that a value gets stays."""
        named = self._vector(x) or x
        if named.constant is None and not named.name:
            named.name = name.removesuffix("_ref")
        return x

    def suggest(self, x: Value, name: str) -> Value:
        """A name for `x`, in case it needs a variable."""
        if op := self.makers.get(x):
            op.params.setdefault("name", name)
        return x

    # Ranges

    def range(self, x: Value) -> Range:
        if x.constant is not None:
            return int(x.constant), int(x.constant)
        return self._ranges.get(x) or _limits(x.dtype)

    def within(self, x: Value, low: int, high: int) -> Value:
        """Note what is known of a new integer."""
        if low >= high:
            return self.constant(low, x.dtype)
        self._ranges[x] = low, high
        return x

    def _range_of(self, name: str, args: Sequence[Value]) -> Range | None:
        ranges = [self.range(x) for x in args]
        (low, high), (least, most) = ranges[0], ranges[-1]
        if name in _MONOTONIC:
            corners = [int(_MONOTONIC[name](*corner)) for corner in itertools.product(*ranges)]
            return min(corners), max(corners)
        if name == "where":
            return min(ranges[1][0], least), max(ranges[1][1], most)
        if name in ("eq", "ne") and (high < least or most < low):
            return (0, 0) if name == "eq" else (1, 1)
        if name in ("div", "rem") and low >= 0 and least > 0:
            return (low // most, high // least) if name == "div" else (0, min(high, most - 1))
        return None

    # Elementwise operations

    def call(self, name: str, *operands: Value | int | float, dtype: Any = None) -> Value:
        """A Python number takes the type of the last value."""
        like = [x for x in operands if isinstance(x, Value)][-1].dtype
        args = [x if isinstance(x, Value) else self.constant(x, like) for x in operands]
        dtype = np.dtype(dtype or (BOOL if name in COMPARISONS else like))
        if (simpler := self._simplified(name, args, dtype)) is not None:
            return simpler
        tiles = [x for x in args if x.shape]
        if tiles and all(self._vector(x) and x.shape == tiles[0].shape for x in tiles):
            # `(start + lanes)[:, None]` is easier to read and to share than `start + lanes[:, None]`.
            vectors = [self._vector(x) or x for x in args]
            return self.reshape(self.call(name, *vectors, dtype=dtype), tiles[0].shape)

        known = self._range_of(name, args) if all(x.dtype.kind in "iub" for x in args) else None
        result = self.pure(name, args, np.broadcast_shapes(*(x.shape for x in args)), dtype)
        if known and dtype.kind in "iub" and _limits(dtype)[0] <= known[0] and known[1] <= _limits(dtype)[1]:
            return self.within(result, *known)
        return result

    def convert(self, x: Value, dtype: Any) -> Value:
        return x if x.dtype == dtype else self.call("convert", x, dtype=dtype)

    def clamp(self, x: Value, low: int, high: int) -> Value:
        return self.call("min", self.call("max", x, low), high)

    def all_of(self, conditions: Sequence[Value]) -> Value:
        result = self.constant(True, BOOL)
        for condition in sorted(conditions, key=lambda x: self._depths.get(x, 0)):
            result = self.call("and", result, condition)
        return result

    def _vector(self, x: Value) -> Any:
        op = self.made_by(x, "reshape")
        return op.inputs[0] if op and op.inputs[0].shape == (max(x.shape, default=0),) else None

    def _conjuncts(self, x: Value) -> set[Value]:
        """The conditions that are known to hold where `x` does."""
        found, pending = set(), [x]
        while pending:
            if (y := pending.pop()) not in found:
                found.add(y)
                pending += op.inputs if (op := self.made_by(y, "and")) else []
        return found

    def _simplified(self, name: str, args: list[Value], dtype: np.dtype) -> Value | None:
        a, b = args[0], args[-1]
        if name == "where":
            return self._chosen(*args)
        if name == "convert":
            if a.constant is not None and (a.dtype.kind in "iub" or dtype.kind not in "iu"):
                with np.errstate(over="ignore"):
                    return self.constant(a.constant, dtype)
            op = self.made_by(a, "convert")
            is_round_trip = op and dtype in HALF_TYPES and (op.inputs[0].dtype, a.dtype) == (dtype, FLOAT32)
            return op.inputs[0] if is_round_trip else None
        is_integer = b.dtype.kind in "iub"
        is_exact = name in (INTEGER_FUNCTIONS if is_integer else ("add", "sub", "mul", "neg", *COMPARISONS))
        if is_exact and all(x.constant is not None for x in args):
            with np.errstate(all="ignore"):
                return self.constant(INTEGER_FUNCTIONS[name](*(x.constant for x in args)), dtype)
        if not is_integer:
            return None
        for x, y in [(a, b)] if name in ("sub", "div") else [(a, b), (b, a)]:
            if y.constant is not None and y.constant == _NEUTRAL.get(name):
                return x
            if name == "and" and dtype == BOOL and (y.constant or y in self._conjuncts(x)):
                return x
            if name in ("and", "or") and dtype == BOOL and x.constant == (name == "or"):
                return x
            if name in ("min", "max") and self.range(x)[1] <= self.range(y)[0]:
                return x if name == "min" else y
        if name == "rem" and self.range(a)[0] >= 0 and self.range(a)[1] < self.range(b)[0]:
            return a
        if name == "gt" and b.constant == 0 and (op := self.made_by(a, "convert")):
            return op.inputs[0] if op.inputs[0].dtype == BOOL else None
        return None

    def _chosen(self, condition: Value, a: Value, b: Value) -> Value | None:
        """`where(inside, tile, 0)` becomes a mask on the tile's load, which can then feed a dot directly."""
        if condition.constant is not None:
            return a if condition.constant else b
        converted = self.made_by(a, "convert")
        load = self.made_by(converted.inputs[0] if converted else a, "load")
        if not load or b is not self.constant(0, b.dtype) or load.inputs[3].constant != 0:
            return None
        array, offsets, mask, other = load.inputs
        # A new mask along the last axis would stop a load from taking several elements at once.
        is_for_rows = self._vector(condition) and condition.shape[-1] == 1
        fits = np.broadcast_shapes(condition.shape, a.shape) == a.shape
        if not fits or not (is_for_rows or condition in self._conjuncts(mask)):
            return None
        masked = self.pure(
            "load", [array, offsets, self.all_of([mask, condition]), other], a.shape, array.dtype
        )
        masked.name = load.outputs[0].name
        return self.convert(masked, a.dtype)

    # Shapes

    def lanes(self, shape: Sequence[int], axis: int) -> Value:
        """Each element's position along one axis."""
        numbers = self.within(self.pure("arange", [], [shape[axis]], INT32), 0, shape[axis] - 1)
        self.label(numbers, f"lanes{shape[axis]}")
        return self.reshape(numbers, [size if n == axis else 1 for n, size in enumerate(shape)])

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        if not x.shape:
            return x
        op = self.made_by(x, "reshape")
        x = op.inputs[0] if op else x
        return x if x.shape == tuple(shape) else self._moved("reshape", x, shape)

    def spread(self, x: Value, shape: Sequence[int]) -> Value:
        """With every axis at its full length."""
        return x if x.shape == tuple(shape) else self._moved("broadcast", x, shape)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if not x.shape:
            return x
        if op := self.made_by(x, "convert"):
            return self.convert(self.transpose(op.inputs[0], order), x.dtype)
        if op := self.made_by(x, "transpose"):
            return self.transpose(op.inputs[0], [op.params["order"][axis] for axis in order])
        shape, long_axes = [x.shape[axis] for axis in order], [axis for axis in order if x.shape[axis] > 1]
        if long_axes == sorted(long_axes):
            return self.reshape(x, shape)
        return self._moved("transpose", x, shape, order=tuple(order))

    def _moved(self, name: str, x: Value, shape: Sequence[int], **params: Any) -> Value:
        result = self.pure(name, [x], shape, x.dtype, **params)
        if x in self._ranges:
            self._ranges[result] = self._ranges[x]
        return result


def _limits(dtype: np.dtype) -> Range:
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def padded(shape: Sequence[int]) -> tuple[int, ...]:
    """Triton's tiles have lengths that are powers of two. The extra lanes hold junk, and are never stored."""
    return tuple(1 << max(size - 1, 0).bit_length() for size in shape)
