"""From a loop nest to LLVM's assembly language, which LLVM turns into machine code.

The result has three functions. `tasks` runs a range of tasks, `prepare` counts them and asks for huge
pages, and `handler`, which XLA calls, hands both to the code in `runtime.ll`.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from zoo.backends.cpu import workspace
from zoo.backends.cpu.expansions import expand
from zoo.backends.cpu.expressions import (
    BOOL,
    INT64,
    Buffer,
    Call,
    Constant,
    Expression,
    Index,
    Load,
    Position,
    Variable,
    call,
    constant,
    lanes_of,
)
from zoo.backends.cpu.instructions import Instructions, listed, literal, type_of
from zoo.backends.cpu.loops import (
    Allocate,
    Assign,
    Either,
    For,
    If,
    Nest,
    Prefetch,
    Statement,
    Store,
    View,
    While,
)
from zoo.backends.cpu.machine import Machine

_BYTE = np.dtype(np.uint8)  # what a boolean is in memory
_LARGE = 2**22  # bytes of a result, from which it gets huge pages
_TOO_LARGE = 2**51  # bytes that no system grants. More could overflow when multiplied by the threads.
_GUESSED_REPEATS = 32  # of a loop whose length depends on data

_MODULE = """\
{declarations}

define internal void @tasks(ptr %operands, ptr %results, ptr %workspace, i64 %first, i64 %stop) #0 {{
{tasks}
  ret void
}}

define internal i64 @prepare(ptr %operands, ptr %results) #0 {{
{prepare}
}}

declare ptr @zoo_launch(ptr, ptr, ptr, i64, i64)

define ptr @handler(ptr %frame) #0 {{
  %error = call ptr @zoo_launch(ptr %frame, ptr @prepare, ptr @tasks, i64 {workspace}, i64 {work})
  ret ptr %error
}}

attributes #0 = {{ nounwind "no-builtins" "min-legal-vector-width"="512" }}
"""


def module(nest: Nest, machine: Machine) -> str:
    tasks, prepare = _Function(nest, machine), _Function(nest, machine)
    tasks.places = workspace.layout(nest.body)
    sizes = tasks.grid_sizes()
    with tasks.loop("%first", "%stop", 1) as number:
        for (counter, _), size in zip(nest.parallel[::-1], sizes[::-1], strict=True):
            tasks.variables[counter] = tasks.get(f"urem i64 {number}, {size}")
            number = tasks.get(f"udiv i64 {number}, {size}")
        tasks.block(nest.body)

    for result in nest.results:
        if result not in nest.operands and (length := workspace.size_of(result)) >= _LARGE:
            prepare.call(
                "void", "zoo_use_huge_pages", [("ptr", prepare.pointer(result)), ("i64", str(length))]
            )
    count = "1"
    for size in prepare.grid_sizes():
        count = prepare.get(f"mul i64 {count}, {size}")
    prepare.do(f"ret i64 {count}")

    return _MODULE.format(
        declarations="\n".join(tasks.declarations | prepare.declarations),
        tasks=tasks.text(),
        prepare=prepare.text(),
        workspace=min(max((place.stop for place in tasks.places.values()), default=0), _TOO_LARGE),
        work=min(tasks.work, 2**30),
    )


class _Function(Instructions):
    def __init__(self, nest: Nest, machine: Machine) -> None:
        super().__init__(machine)
        self.nest = nest
        self.places: dict[Buffer, range] = {}
        self.variables: dict[Variable, str] = {}  # the value or, if it can be assigned again, its address
        self.pointers: dict[Buffer, str] = {}
        self.strides: dict[tuple[Buffer, int], str] = {}  # those that are known only at run time
        self.entry: list[str] = []
        self.computed: dict[tuple[Expression, int], str] = {}  # since anything last changed

    def text(self) -> str:
        return "\n".join(self.entry + self.lines)

    def grid_sizes(self) -> list[str]:
        wide = [call("convert", size, dtype=INT64) for _, size in self.nest.parallel]
        return [self.value(call("max", size, constant(0, INT64))) for size in wide]

    def slot(self, kind: str) -> str:
        """Room for one value on the stack, from where LLVM moves it into a register."""
        self.entry.append(f"  {(name := f'%slot{len(self.entry)}')} = alloca {kind}")
        return name

    # Statements

    def block(self, statements: Sequence[Statement]) -> None:
        self.computed.clear()
        for statement in statements:
            self.statement(statement)
            if not isinstance(statement, Assign) or statement.variable.is_mutable:
                self.computed.clear()
        self.computed.clear()

    def statement(self, statement: Statement) -> None:
        match statement:
            case Assign(variable, value) if variable.is_mutable:
                kind = type_of(variable.dtype, variable.lanes)
                self.variables[variable] = self.variables.get(variable) or self.slot(kind)
                self.do(
                    f"store {kind} {self.value(value, variable.lanes)}, ptr {self.variables[variable]}", 0
                )
            case Assign(variable, value):
                self.variables[variable] = self.value(value)
            case Store(buffer, index, value):
                self.store(buffer, index, self.value(value, lanes_of(index)))
            case Prefetch(buffer, index):
                address = self.address(buffer, index)
                self.call(
                    "void", "llvm.prefetch.p0", [("ptr", address), ("i32", "0"), ("i32", "3"), ("i32", "1")]
                )
            case Allocate(buffer) if buffer in self.places:
                self.pointers[buffer] = self.get(
                    f"getelementptr i8, ptr %workspace, i64 {self.places[buffer].start}"
                )
            case Allocate(buffer):
                self.pointers[buffer] = self.slot(type_of(_stored(buffer)))
            case View(buffer, start):
                self.pointers[buffer] = self.address(buffer.parents[0], start)
            case Either(buffer, condition):
                select, (a, b) = f"select i1 {self.value(condition)}", buffer.parents
                self.pointers[buffer] = self.get(f"{select}, ptr {self.pointers[b]}, ptr {self.pointers[a]}")
                for axis in (axis for axis, stride in enumerate(buffer.strides) if stride is None):
                    self.strides[buffer, axis] = self.get(
                        f"{select}, i64 {b.strides[axis]}, i64 {a.strides[axis]}"
                    )
            case For(counter, start, stop, step, body):
                repeats = (counter.high - counter.low) // step + 1 if stop.is_constant else _GUESSED_REPEATS
                with (
                    self.loop(self.sum(start), self.sum(stop), step) as self.variables[counter],
                    self.repeated(repeats),
                ):
                    self.block(body)
            case While(test, condition, body):
                self.start(again := self.label("while"))
                with self.repeated(_GUESSED_REPEATS):
                    self.block(test)
                    with self.branch(self.value(condition), again):
                        self.block(body)
            case If(condition, body):
                with self.branch(self.value(condition)):
                    self.block(body)

    def label(self, stem: str) -> str:
        return f"{stem}{len(self.lines)}"

    def start(self, label: str) -> None:
        self.lines += [f"  br label %{label}", f"{label}:"]

    @contextlib.contextmanager
    def branch(self, condition: str, afterwards: str = "") -> Iterator[None]:
        then, end = self.label("then"), self.label("end")
        self.lines += [f"  br i1 {condition}, label %{then}, label %{end}", f"{then}:"]
        yield
        self.lines += [f"  br label %{afterwards or end}", f"{end}:"]

    @contextlib.contextmanager
    def loop(self, first: str, stop: str, step: int) -> Iterator[str]:
        self.do(f"store i64 {first}, ptr {(slot := self.slot('i64'))}", 0)
        self.start(again := self.label("for"))
        counter = self.get(f"load i64, ptr {slot}", 0)
        with self.branch(self.get(f"icmp slt i64 {counter}, {stop}"), again):
            yield counter
            self.do(f"store i64 {self.get(f'add nsw i64 {counter}, {step}')}, ptr {slot}", 0)

    @contextlib.contextmanager
    def repeated(self, times: int) -> Iterator[None]:
        outer, self.repeats = self.repeats, self.repeats * times
        yield
        self.repeats = outer

    # Expressions

    def value(self, x: Expression, lanes: int = 0) -> str:
        """With `lanes`, a scalar is repeated in each."""
        lanes = lanes or x.lanes
        if isinstance(x, Constant):
            return literal(x, lanes)
        pending = [x]  # arguments first, without recursion: a long chain would pass Python's limit
        while pending:
            last = pending[-1]
            args = [arg for arg in getattr(last, "args", ()) if not isinstance(arg, Constant)]
            if (last, last.lanes) in self.computed:
                pending.pop()
            elif missing := [arg for arg in args if (arg, arg.lanes) not in self.computed]:
                pending.append(missing[0])
            else:
                self.computed[last, last.lanes] = self.compute(last)
        if (x, lanes) not in self.computed:
            self.computed[x, lanes] = self.shuffle(x.dtype, 1, self.computed[x, 1], "poison", [0] * lanes)
        return self.computed[x, lanes]

    def compute(self, x: Expression) -> str:
        kind = type_of(x.dtype, x.lanes)
        match x:
            case Variable():
                return (
                    self.get(f"load {kind}, ptr {self.variables[x]}", 0)
                    if x.is_mutable
                    else self.variables[x]
                )
            case Position():
                first = self.convert(self.sum(x.index), INT64, x.dtype, 1)
                if x.lanes == 1:
                    return first
                steps = listed(type_of(x.dtype), (lane * x.index.step for lane in range(x.lanes)))
                return self.get(
                    f"add {kind} {self.shuffle(x.dtype, 1, first, 'poison', [0] * x.lanes)}, {steps}"
                )
            case Load():
                return self.load(x.buffer, x.index)
            case Call(name="shuffle"):
                return self.shuffle(
                    x.dtype, x.args[0].lanes, self.value(x.args[0]), self.value(x.args[1]), x.picks
                )
        assert isinstance(x, Call)
        if simpler := expand(x, self.machine):
            return self.value(simpler, x.lanes)
        return self.operation(x, [self.value(arg, x.lanes) for arg in x.args])

    def sum(self, index: Index) -> str:
        """The index of the first lane."""
        total = ""
        for variable, factor in index.terms:
            term = (
                self.variables[variable]
                if factor == 1
                else self.get(f"mul nsw i64 {self.variables[variable]}, {factor}", 0)
            )
            total = self.get(f"add nsw i64 {total}, {term}", 0) if total else term
        if total and index.constant:
            return self.get(f"add nsw i64 {total}, {index.constant}", 0)
        return total or str(index.constant)

    # Memory

    def pointer(self, buffer: Buffer) -> str:
        if buffer not in self.pointers:  # one of XLA's arrays, whose address is 24 bytes into its record
            table = "results" if buffer in self.nest.results else "operands"
            n = getattr(self.nest, table).index(buffer)
            self.pointers[buffer] = name = f"%{table}{n}"
            self.entry += [
                f"  {name}.entry = getelementptr ptr, ptr %{table}, i64 {n}",
                f"  {name}.record = load ptr, ptr {name}.entry",
                f"  {name}.field = getelementptr i8, ptr {name}.record, i64 24",
                f"  {name} = load ptr, ptr {name}.field",
            ]
        return self.pointers[buffer]

    def address(self, buffer: Buffer, index: Sequence[Index]) -> str:
        """Of the first lane. The constant is added last, so that neighbours share the rest of the sum."""
        offset, address = _offset(buffer, index), self.pointer(buffer)
        parts = [
            self.get(f"mul nsw i64 {self.sum(i)}, {self.strides[buffer, axis]}", 0)
            for axis, i in enumerate(index)
            if buffer.strides[axis] is None
        ]
        for part in [*parts, self.sum(offset - offset.constant), str(offset.constant)]:
            if part != "0":
                address = self.get(f"getelementptr {type_of(_stored(buffer))}, ptr {address}, i64 {part}", 0)
        return address

    def load(self, buffer: Buffer, index: Sequence[Index]) -> str:
        dtype, lanes, step = _stored(buffer), lanes_of(index), _step(buffer, index)

        def read(lane: int, count: int) -> str:
            address = self.address(buffer, [i.first + lane * i.step for i in index])
            return self.get(f"load {type_of(dtype, count)}, ptr {address}, align {dtype.itemsize}", count)

        if lanes == 1 or step == 1:
            x = read(0, lanes)
        elif step == -1:
            x = self.shuffle(dtype, lanes, read(lanes - 1, lanes), "poison", range(lanes)[::-1])
        elif step == 2:  # two vectors, which overlap so as not to reach past the last element
            second = self.get(
                f"getelementptr {type_of(dtype)}, ptr {self.address(buffer, index)}, i64 {lanes - 1}"
            )
            second = self.get(f"load {type_of(dtype, lanes)}, ptr {second}, align {dtype.itemsize}", lanes)
            x = self.shuffle(
                dtype, lanes, read(0, lanes), second, [n + (n >= lanes) for n in range(0, 2 * lanes, 2)]
            )
        else:
            x = self.gathered(dtype, [read(lane, 1) for lane in range(lanes)])
        return (
            x if dtype == buffer.dtype else self.get(f"icmp ne {type_of(dtype, lanes)} {x}, zeroinitializer")
        )

    def store(self, buffer: Buffer, index: Sequence[Index], x: str) -> None:
        dtype, lanes = _stored(buffer), lanes_of(index)
        x = x if dtype == buffer.dtype else self.convert(x, BOOL, dtype, lanes)
        parts, count = ([x], lanes) if _step(buffer, index) == 1 else (self.scattered(dtype, x, lanes), 1)
        for lane, part in enumerate(parts):
            address = self.address(buffer, [i.first + lane * i.step for i in index])
            self.do(f"store {type_of(dtype, count)} {part}, ptr {address}, align {dtype.itemsize}", count)


def _stored(buffer: Buffer) -> np.dtype:
    return _BYTE if buffer.dtype == BOOL else buffer.dtype


def _offset(buffer: Buffer, index: Sequence[Index]) -> Index:
    """In elements, along the axes whose strides are known."""
    return sum((i * (stride or 0) for i, stride in zip(index, buffer.strides, strict=True)), Index())


def _step(buffer: Buffer, index: Sequence[Index]) -> int | None:
    """How many elements lie from one lane to the next."""
    is_known = all(stride is not None or not i.step for i, stride in zip(index, buffer.strides, strict=True))
    return _offset(buffer, index).step if is_known else None
