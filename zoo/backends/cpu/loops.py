"""The statements of a loop nest, and a builder that writes them."""

import contextlib
import dataclasses
import keyword
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from zoo.backends.cpu.expressions import (
    INT64,
    ZERO,
    Buffer,
    Constant,
    Expression,
    Index,
    Load,
    Position,
    Variable,
    as_index,
    call,
    constant,
    greatest,
    load,
    loads_in,
    row_major,
)
from zoo.backends.cpu.machine import Machine
from zoo.backends.operations import ELEMENTWISE

CACHE_LINE = 64  # bytes


@dataclasses.dataclass
class Assign:
    variable: Variable
    value: Expression


@dataclasses.dataclass
class Store:
    buffer: Buffer
    index: tuple[Index, ...]
    value: Expression


@dataclasses.dataclass
class Prefetch:
    """A hint to bring an element into the cache. It reads nothing, so it may lie outside its buffer."""

    buffer: Buffer
    index: tuple[Index, ...]


@dataclasses.dataclass
class Allocate:
    """A buffer in the thread's workspace."""

    buffer: Buffer


@dataclasses.dataclass
class View:
    """A buffer that is its parent's memory from `start` on. Nothing is copied."""

    buffer: Buffer
    start: tuple[Index, ...]


@dataclasses.dataclass
class Either:
    """A buffer that is its second parent if the condition holds, and otherwise its first."""

    buffer: Buffer
    condition: Expression


@dataclasses.dataclass
class For:
    counter: Variable
    start: Index
    stop: Index
    step: int
    body: list["Statement"]


@dataclasses.dataclass
class While:
    """`test` runs before each look at the condition."""

    test: list["Statement"]
    condition: Expression
    body: list["Statement"]


@dataclasses.dataclass
class If:
    condition: Expression
    body: list["Statement"]


@dataclasses.dataclass
class Comment:
    text: str


Statement = Assign | Store | Prefetch | Allocate | View | Either | For | While | If | Comment


@dataclasses.dataclass
class Nest:
    """A launch as loops.

    Attributes:
        operands: The arrays that XLA passes in, in order.
        results: The arrays that it wants back. One that is updated in place is among the operands too.
        parallel: The counter and the size of each parallel axis. `body` is one task.
    """

    name: str
    operands: list[Buffer]
    results: list[Buffer]
    parallel: list[tuple[Variable, Expression]]
    body: list[Statement]


# A value is named after its operation, but must not be mistaken for it.
_TAKEN = {*ELEMENTWISE, *keyword.kwlist, "sum", *"ijklmnpq"}


def counted(variable: Variable) -> Index:
    return Index(terms=((variable, 1),))


def _far_apart(x: Load) -> Variable | None:
    """A counter that moves `x` over many short rows, each on another page. A core cannot foresee those."""
    size = x.dtype.itemsize
    if x.lanes == 1 or x.buffer.shape[-1] * size > 1024:
        return None
    far = [i for i, stride in zip(x.index, x.buffer.strides, strict=True) if (stride or 0) * size >= 2048]
    counters = [v for i in far for v, _ in i.terms if v.is_counter and v.high - v.low >= 15]
    return counters[-1] if counters else None


class Builder:
    """Appends statements to the block that is open."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.statements: list[Statement] = []
        self._names: Counter[str] = Counter()
        self._depth = 0

    def emit(self, statement: Statement) -> None:
        self.statements.append(statement)

    def name(self, stem: str) -> str:
        self._names[stem] += 1
        return stem if self._names[stem] == 1 and stem not in _TAKEN else f"{stem}_{self._names[stem]}"

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Statement]]:
        outer, self.statements = self.statements, []
        yield self.statements
        self.statements = outer

    def let(self, name: str, value: Expression) -> Expression:
        """Compute a value here, once."""
        if isinstance(value, Constant | Position) or (isinstance(value, Variable) and not value.is_mutable):
            return value
        self.emit(Assign(variable := Variable(value.dtype, value.lanes, self.name(name)), value))
        return variable

    def variable(self, name: str, first: Expression, lanes: int = 1) -> Variable:
        """A variable that can be assigned again."""
        self.emit(Assign(variable := Variable(first.dtype, lanes, self.name(name), is_mutable=True), first))
        return variable

    def clamp(self, name: str, value: Expression, low: int, high: int) -> Index:
        """An integer as an index, moved into a range. This is the only way from data to an address."""
        index = as_index(value)
        if low == high or (index and index.is_constant):
            return Index(min(max(index.constant if index else low, low), high))
        if index and index.is_within(low, high):
            return index
        most = max(min(high, greatest(value)), low)
        wide = value if value.dtype == INT64 else call("convert", value, dtype=INT64)
        inside = call("min", call("max", wide, constant(low, INT64)), constant(high, INT64))
        self.emit(Assign(variable := Variable(INT64, 1, self.name(name), low=low, high=most), inside))
        return counted(variable)

    def allocate(
        self, name: str, shape: Sequence[int], dtype: np.dtype, strides: Sequence[int] = ()
    ) -> Buffer:
        self.emit(
            Allocate(
                buffer := Buffer(self.name(name), tuple(shape), dtype, tuple(strides or row_major(shape)))
            )
        )
        return buffer

    def store(self, buffer: Buffer, index: Sequence[Index], value: Expression) -> None:
        for part in [*loads_in(value), load(buffer, index)]:
            if rows := _far_apart(part):
                self.prefetch(part, counted(rows), 4)
        self.emit(Store(buffer, tuple(index), value))

    def prefetch(self, x: Expression, counter: Index, ahead: int) -> None:
        """Ask for the memory that `x` will read once a loop's counter has grown by `ahead`."""
        for variable, _ in counter.terms:
            for part in loads_in(x):
                later = tuple(i.first + dict(i.terms).get(variable, 0) * ahead for i in part.index)
                moves = part.lanes > 1 and later != tuple(i.first for i in part.index)
                if moves and Prefetch(part.buffer, later) not in self.statements:
                    self.emit(Prefetch(part.buffer, later))

    def prefetch_further(self, x: Expression, distance: int) -> None:
        """Ask for the memory that lies `distance` bytes beyond each stretch that `x` reads."""
        for part in loads_in(x):
            size = part.dtype.itemsize
            for lane in range(0, part.lanes, CACHE_LINE // size) if part.lanes > 1 else ():
                later = tuple(i.first + i.step * (lane + distance // size) for i in part.index)
                self.emit(Prefetch(part.buffer, later))

    def unrolled(self, count: int, times: int) -> Iterator[Index]:
        """A loop whose body is written out several times, so that less time goes into counting."""
        for first, length in self.strips(count, times):
            yield from (first + n for n in range(length))

    def when(self, condition: Expression) -> Iterator[None]:
        """`for _ in when(...)` writes an `if`, or nothing at all if the condition is known to be false."""
        if isinstance(condition, Constant):
            yield from [None] * bool(condition.value)
            return
        with self.block() as body:
            yield
        if body:
            self.emit(If(condition, body))

    def loop(self, start: Index | int, stop: Index | int, step: int = 1, name: str = "") -> Iterator[Index]:
        """`for i in loop(...)` writes a loop. Its Python body runs once, or never if the loop is empty."""
        start, stop = ZERO + start, ZERO + stop
        low, high = start.bounds[0], stop.bounds[1] - 1
        if start.is_constant:
            high -= (high - low) % step
        if high < low:
            return
        if high == low and start.is_constant and stop.is_constant:
            yield start
            return
        name = name or "ijklmnpq"[self._depth % 8] + "_" * (self._depth // 8)
        counter = Variable(INT64, 1, name, is_counter=True, low=low, high=high)
        self._depth += 1
        with self.block() as body:
            yield counted(counter)
        self._depth -= 1
        self.emit(For(counter, start, stop, step, body))

    def loops(self, shape: Sequence[int]) -> Iterator[tuple[Index, ...]]:
        """A loop for each axis."""
        if not shape:
            yield ()
            return
        for i in self.loop(0, shape[0]):
            for rest in self.loops(shape[1:]):
                yield i, *rest

    def strips(self, size: int, width: int) -> Iterator[tuple[Index, int]]:
        """A loop over whole strips, then one narrower strip for the rest. So no lane ever needs a mask."""
        rest = size % width
        for start in self.loop(0, size - rest, width):
            yield start, width
        if rest:
            yield Index(size - rest), rest

    def vectors(self, shape: Sequence[int], axis: int | None, lanes: int) -> Iterator[tuple[Index, ...]]:
        """Loops over every element, in vectors along one axis."""
        if axis is None or 0 in shape:
            yield from self.loops([0] if 0 in shape else shape)
            return
        for outer in self.loops([*shape[:axis], *shape[axis + 1 :]]):
            for start, width in self.strips(shape[axis], lanes):
                yield *outer[:axis], start.vector(width), *outer[axis:]
