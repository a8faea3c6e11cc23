"""The expressions of a loop nest: scalars, and vectors of a few *lanes* that one instruction handles at once.

Positions in memory are kept apart from other arithmetic, as an `Index`: a sum of loop counters times
constants. That form shows whether a vector's lanes lie side by side, and proves them inside their buffer.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from zoo.backends.operations import COMPARISONS

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)


@dataclasses.dataclass(eq=False)
class Expression:
    dtype: np.dtype
    lanes: int


@dataclasses.dataclass(eq=False)
class Constant(Expression):
    value: Any


@dataclasses.dataclass(eq=False)
class Variable(Expression):
    """Lives in a register. One that is part of an `Index` is sure to lie from `low` to `high`."""

    name: str
    is_mutable: bool = False
    is_counter: bool = False  # of a loop
    low: int = 0
    high: int = 0


@dataclasses.dataclass(frozen=True)
class Index:
    """`constant + Σ factor × variable + step × lane`, for each lane from 0 to `lanes - 1`."""

    constant: int = 0
    terms: tuple[tuple[Variable, int], ...] = ()
    step: int = 0
    lanes: int = 1

    def __add__(self, other: "Index | int") -> "Index":
        if not isinstance(other, Index):
            return Index(self.constant + int(other), self.terms, self.step, self.lanes)
        factors = dict(self.terms)
        for variable, factor in other.terms:
            factors[variable] = factors.get(variable, 0) + factor
        terms, step = tuple(term for term in factors.items() if term[1]), self.step + other.step
        return Index(self.constant + other.constant, terms, step, max(self.lanes, other.lanes) if step else 1)

    def __mul__(self, factor: int) -> "Index":
        if factor in (0, 1):
            return self if factor else ZERO
        terms = tuple((variable, own * int(factor)) for variable, own in self.terms)
        return Index(self.constant * int(factor), terms, self.step * int(factor), self.lanes)

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def vector(self, lanes: int) -> "Index":
        """This position and the ones after it."""
        return Index(self.constant, self.terms, 1, lanes) if lanes > 1 else self

    @property
    def first(self) -> "Index":
        """The first lane."""
        return Index(self.constant, self.terms)

    @property
    def is_constant(self) -> bool:
        return not self.terms and not self.step

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value."""
        ends = [(v.low * factor, v.high * factor) for v, factor in self.terms] + [
            (0, self.step * (self.lanes - 1))
        ]
        return self.constant + sum(map(min, ends)), self.constant + sum(map(max, ends))

    def is_within(self, low: int, high: int) -> bool:
        least, greatest = self.bounds
        return low <= least and greatest <= high


ZERO = Index()


@dataclasses.dataclass(eq=False)
class Position(Expression):
    """An `Index` as an integer."""

    index: Index


@dataclasses.dataclass(eq=False)
class Buffer:
    """An array in memory.

    Attributes:
        strides: For each axis, how many elements lie between neighbours. None is known only at run time.
        parents: The buffers that this one may be a part of.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int | None, ...]
    parents: tuple["Buffer", ...] = ()

    @property
    def memory(self) -> "Buffer":
        """Two buffers can overlap only if this is the same."""
        return self.parents[0].memory if self.parents else self

    def check(self, index: Sequence[Index]) -> None:
        """Every load and store is proved to lie inside its buffer. If one does not, the compiler is wrong."""
        if not all(i.is_within(0, size - 1) for i, size in zip(index, self.shape, strict=True)):
            raise AssertionError(f"{[i.bounds for i in index]} is not inside {self.name}, {self.shape}.")


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclasses.dataclass(eq=False)
class Load(Expression):
    buffer: Buffer
    index: tuple[Index, ...]


@dataclasses.dataclass(eq=False)
class Call(Expression):
    """An elementwise operation, `fma`, or `shuffle`. A scalar argument is repeated in every lane.

    Attributes:
        picks: For `shuffle`, which lanes of its two arguments make the result.
        may_fuse: Whether a multiplication and an addition may become one instruction, which rounds once.
    """

    name: str
    args: tuple[Expression, ...]
    picks: tuple[int, ...] = ()
    may_fuse: bool = False


def constant(value: Any, dtype: Any) -> Constant:
    return Constant(np.dtype(dtype), 1, np.asarray(value).astype(dtype)[()])


def position(index: Index, dtype: np.dtype = INT64) -> Expression:
    return constant(index.constant, dtype) if index.is_constant else Position(dtype, index.lanes, index)


def as_index(x: Expression) -> Index | None:
    if isinstance(x, Constant) and x.dtype in (INT32, INT64):
        return Index(int(x.value))
    return x.index if isinstance(x, Position) else None


def greatest(x: Expression) -> int:
    """A number that an integer is sure not to exceed."""
    if isinstance(x, Call) and x.name == "min":
        return min(map(greatest, x.args))
    return index.bounds[1] if (index := as_index(x)) else np.iinfo(x.dtype).max


def lanes_of(index: Sequence[Index]) -> int:
    return max((i.lanes for i in index), default=1)


def load(buffer: Buffer, index: Sequence[Index]) -> Load:
    buffer.check(index)
    return Load(buffer.dtype, lanes_of(index), buffer, tuple(index))


def loads_in(x: Expression) -> list[Load]:
    pending, seen = [x], dict[Expression, None]()
    while pending:
        if (part := pending.pop()) not in seen:
            seen[part] = None
            pending += part.args if isinstance(part, Call) else ()
    return [part for part in seen if isinstance(part, Load)]


def spread(x: Expression, lanes: int) -> Expression:
    return x if x.lanes == lanes else shuffle(x, x, [0] * lanes)


def resized(x: Expression, count: int, lanes: int, fill: Expression | None = None) -> Expression:
    """A vector of `count` lanes, cut short or filled up, by default with zeros.

    Loops keep their totals in a power of two of lanes: LLVM may carry any other width one lane at a time.
    """
    picks = [min(lane, count) for lane in range(lanes)]
    filler = spread(constant(0, x.dtype) if fill is None else fill, count)
    return x if count == lanes else shuffle(spread(x, count), filler, picks)


def shuffle(a: Expression, b: Expression, picks: Sequence[int]) -> Expression:
    return Call(a.dtype, len(picks), "shuffle", (a, b), tuple(picks))


def call(name: str, *args: Expression, dtype: np.dtype | None = None, may_fuse: bool = False) -> Expression:
    """An operation, or its result if that is known already."""
    dtype = (BOOL if name in COMPARISONS else args[-1].dtype) if dtype is None else dtype
    known = _folded(name, args, dtype) or _folded_positions(name, args, dtype)
    return known or Call(dtype, max(x.lanes for x in args), name, args, may_fuse=may_fuse)


def _folded(name: str, args: Sequence[Expression], dtype: np.dtype) -> Expression | None:
    if name in ("and", "or") and dtype == BOOL:
        for x, other in (args, args[::-1]):
            if isinstance(x, Constant):
                return other if x.value == (name == "and") else x
    first, last = args[0], args[-1]
    if name == "add" and dtype.kind in "iu" and isinstance(last, Constant) and last.value == 0:
        return first
    match first, last:  # as in `pl.when`
        case Call(name="convert", args=(flag,)), Constant(value=limit) if flag.dtype == BOOL:
            return {("ge", 1): flag, ("le", 0): call("not", flag)}.get((name, limit))
    if not isinstance(first, Constant):
        return None
    if name == "not" and dtype == BOOL:
        return constant(not first.value, BOOL)
    if name == "where":
        return args[1 if first.value else 2]
    if name == "convert" and (first.dtype.kind in "iub" or dtype.kind not in "iub"):
        with np.errstate(over="ignore"):
            return constant(first.value, dtype)
    return None


def _folded_positions(name: str, args: Sequence[Expression], dtype: np.dtype) -> Expression | None:
    a, b = as_index(args[0]), as_index(args[-1])
    if a is None or b is None or len(args) > 2:
        return None
    if name in COMPARISONS:
        low, high = (a - b).bounds
        signs = {int(np.sign(n)) for n in (low, high, min(max(0, low), high))}
        true_for = {"eq": {0}, "ne": {-1, 1}, "lt": {-1}, "le": {-1, 0}, "gt": {1}, "ge": {0, 1}}[name]
        return constant(signs <= true_for, BOOL) if signs <= true_for or not signs & true_for else None
    if name in ("max", "min"):
        low, high = (a - b).bounds
        return args[(low >= 0) != (name == "max")] if low >= 0 or high <= 0 else None
    results = {"add": a + b, "sub": a - b, "convert": a}
    if a.is_constant or b.is_constant:
        results["mul"] = b * a.constant if a.is_constant else a * b.constant
    if (
        name in results
        and dtype in (INT32, INT64)
        and results[name].is_within(np.iinfo(dtype).min, np.iinfo(dtype).max)
    ):
        return position(results[name], dtype)
    return None
