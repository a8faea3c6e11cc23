"""Lesson 32's `Code`, simulated: an answer is recorded, counted and run by NumPy, never as machine code."""

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lessons.grading import Answer, Wrong

_LONGEST_PROGRAM = 2000
_NOT_A_NUMBER = (
    "The counter of a `code.loop` is a stand-in: it can only be added and multiplied. Make each decision "
    "from the shapes, which are plain numbers."
)

Counters = dict[object, int]


class _Index:
    def __init__(self, value: Callable[[Counters], int], largest: int) -> None:
        self.value, self.largest = value, largest

    def _combine(self, operation: Callable[[int, int], int], number: Any) -> "_Index":
        other = _index(number)
        return _Index(
            lambda at: operation(self.value(at), other.value(at)), operation(self.largest, other.largest)
        )

    def __add__(self, other: Any) -> "_Index":
        return self._combine(operator.add, other)

    def __mul__(self, other: Any) -> "_Index":
        return self._combine(operator.mul, other)

    def _refuse(self, *_: Any) -> Any:
        raise Wrong(_NOT_A_NUMBER)

    __radd__, __rmul__ = __add__, __mul__
    __sub__ = __rsub__ = __floordiv__ = __mod__ = __index__ = __bool__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = _refuse


def _index(number: Any) -> _Index:
    if isinstance(number, _Index):
        return number
    if operator.index(number) < 0:
        raise Wrong(f"Indices cannot be negative here, but one is {number}.")
    return _Index(lambda _: number, number)


@dataclasses.dataclass(frozen=True)
class _Matrix:
    name: str
    shape: tuple[int, int]


@dataclasses.dataclass(eq=False)
class _Vector:
    lanes: int


@dataclasses.dataclass(eq=False)
class _Loop:
    values: range
    body: list[Any] = dataclasses.field(default_factory=list)
    totals: set[_Vector] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(frozen=True)
class _Access:
    is_store: bool
    vector: _Vector
    matrix: _Matrix
    row: _Index
    column: _Index


class Recording:
    """What `answer(code, a, b, c, *settings)` writes down, for a product of m × k and k × n.

    Attributes:
        accesses: How many loads and stores the program makes when it runs.
        widest: The most lanes in one of them.
        most_totals: The most totals that the body of one loop adds to.
    """

    def __init__(self, answer: Answer, m: int, k: int, n: int, *settings: int) -> None:
        self.accesses = self.widest = self.most_totals = self._length = 0
        self._open, self._rounds = [_Loop(range(1))], 1
        answer(self, _Matrix("a", (m, k)), _Matrix("b", (k, n)), _Matrix("c", (m, n)), *settings)
        if self._open[1:]:
            raise Wrong("A `code.loop` was left before its end. The machine code has no `break`.")

    def _emit(self, statement: Any) -> None:
        self._length += 1
        if self._length > _LONGEST_PROGRAM:
            raise Wrong(
                f"Your program is more than {_LONGEST_PROGRAM} instructions long. A Python `for` is "
                "unrolled, so use `code.loop` for the loops that grow with the matrices."
            )
        self._open[-1].body.append(statement)

    def loop(self, *bounds: int) -> Iterator[_Index]:
        if not (values := range(*bounds)):
            return
        if values.start < 0 or values.step < 0:
            raise Wrong("A loop counts upwards, from 0 or more.")
        self._emit(loop := _Loop(values))
        self._open.append(loop)
        self._rounds *= len(values)
        yield _Index(lambda at: at[loop], values[-1])
        self._rounds //= len(values)
        self._open.pop()

    def _access(self, is_store: bool, vector: _Vector, matrix: _Matrix, row: Any, column: Any) -> None:
        row, column = _index(row), _index(column)
        if vector.lanes < 1:
            raise Wrong(
                "A vector needs at least one lane. Where nothing is left over, write no block for it."
            )
        if row.largest >= matrix.shape[0] or column.largest + vector.lanes > matrix.shape[1]:
            raise Wrong(
                f"{matrix.name}[{row.largest}, {column.largest}:{column.largest + vector.lanes}] is not "
                f"inside an array of {matrix.shape}."
            )
        self.accesses += self._rounds
        self.widest = max(self.widest, vector.lanes)
        self._emit(_Access(is_store, vector, matrix, row, column))

    def load(self, array: _Matrix, row: Any, column: Any, lanes: int = 1) -> _Vector:
        self._access(False, vector := _Vector(operator.index(lanes)), array, row, column)
        return vector

    def store(self, array: _Matrix, row: Any, column: Any, vector: _Vector) -> None:
        if array.name != "c":
            raise Wrong(f"Store only to c, and leave {array.name} as it is.")
        self._access(True, vector, array, row, column)

    def add_product(self, total: _Vector, x: _Vector, vector: _Vector) -> None:
        if x.lanes != 1 or vector.lanes != total.lanes:
            raise Wrong("In `add_product(total, x, vector)`, x needs 1 lane, and the others equally many.")
        self._open[-1].totals.add(total)
        self.most_totals = max(self.most_totals, len(self._open[-1].totals))
        self._emit((total, x, vector))

    def run(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> int:
        """Changes `c`, and gives the most rows of `b` that were begun and unfinished at one moment."""
        arrays, registers = {"a": a, "b": b, "c": c}, dict[_Vector, np.ndarray]()
        counters: Counters = {}
        seen, unfinished, most = np.zeros(b.shape, bool), set[int](), 0

        def execute(statement: Any) -> None:
            nonlocal most
            match statement:
                case _Loop(values, body):
                    for counters[statement] in values:
                        for inner in body:
                            execute(inner)
                case _Access(is_store, vector, matrix, row, column):
                    i, j = row.value(counters), column.value(counters)
                    place = arrays[matrix.name][i, j : j + vector.lanes]
                    if is_store:
                        place[:] = registers[vector]
                    else:
                        registers[vector] = place.copy()
                    if matrix.name == "b":
                        seen[i, j : j + vector.lanes] = True
                        (unfinished.discard if seen[i].all() else unfinished.add)(i)
                        most = max(most, len(unfinished))
                case (total, x, vector):
                    registers[total] += registers[x] * registers[vector]

        execute(self._open[0])
        return most
