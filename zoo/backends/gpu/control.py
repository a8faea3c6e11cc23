"""Branches and loops, which carry the variables that they change."""

import functools
from collections.abc import Callable, Sequence

from zoo.backends.gpu.builder import padded
from zoo.backends.gpu.writer import Writer
from zoo.backends.operations import Body, Op, Value
from zoo.backends.recorder import BOOL, INT32


class ControlWriter(Writer):
    def _at(self, op: Op) -> list[Value]:
        return self.run(op.bodies[0], self[op.inputs[0]])

    def _cond(self, op: Op, cases: range | None = None) -> list[Value]:
        """A choice among many cases halves them at each `if`."""
        cases = cases or range(len(op.bodies))
        if len(cases) == 1:
            return self.run(op.bodies[cases[0]])
        halves = cases[: len(cases) // 2], cases[len(cases) // 2 :]
        is_later = self.code.call("gt", self[op.inputs[0]], halves[0][-1])
        branches = [functools.partial(self._cond, op, half) for half in halves]
        if is_later.constant is not None:
            return branches[bool(is_later.constant)]()
        state = _State(self, op, op.outputs)
        return state.emit("cond", [is_later], [state.body([], branch) for branch in branches])

    def _for(self, op: Op) -> list[Value]:
        (body,), (start, stop) = op.bodies, (self[x] for x in op.inputs)
        name = f"id{self.program.ids.index(body.inputs[0])}"
        return self._counting(name, start, stop, _State(self, op, []), [], functools.partial(self.run, body))

    def _counting(
        self, name: str, start: Value, stop: Value, state: "_State", firsts: list[Value], step: Callable
    ) -> list[Value]:
        """A `for` loop, whose `step` takes the counter and the carries."""
        code, counter, carries = self.code, Value((), INT32, name), state.fresh()
        position = code.within(counter, code.range(start)[0], code.range(stop)[1] - 1)
        inputs = [code.suggest(start, "start"), code.suggest(stop, "stop"), *state.entering(firsts)]
        body = state.body([counter, *carries], lambda: step(position, *state.scattered(carries)))
        return state.emit("for", inputs, [body])

    def _as_for(self, op: Op, firsts: dict[Value, Value]) -> list[Value] | None:
        """Triton pipelines only `for`, so a `while` that counts up to a limit becomes one."""
        code, (test, step), rises = self.code, op.bodies, _rises(op.bodies[1])
        if [inner.name for inner in test.ops] != ["lt"]:
            return None
        counter, limit = test.ops[0].inputs
        if rises.get(counter) != 1 or (limit in firsts and rises.get(limit) != 0):
            return None
        bounds = firsts[counter], firsts.get(limit) or self[limit]
        if not all(-(2**31) <= n < 2**31 for x in bounds for n in code.range(x)):
            return None
        start, stop = (code.convert(x, INT32) for x in bounds)
        carried = [x for x in step.inputs if x not in rises]

        def at(i: Value, values: Sequence[Value]) -> list[Value]:
            """All the carries of the `while`. Those that only rise follow from the counter."""
            now = firsts | dict(zip(carried, values, strict=True)) | {counter: code.convert(i, counter.dtype)}
            for x, rise in rises.items():
                if rise and x is not counter:
                    steps = code.convert(code.call("sub", i, start), x.dtype)
                    now[x] = code.call("add", firsts[x], code.call("mul", steps, rise))
            return [now[x] for x in step.inputs]

        def one_step(i: Value, *values: Value) -> list[Value]:
            results = dict(zip(step.inputs, self.run(step, *at(i, values)), strict=True))
            return [results[x] for x in carried]

        state = _State(self, op, carried)
        lasts = self._counting("step", start, stop, state, [firsts[x] for x in carried], one_step)
        return at(code.call("max", start, stop), lasts)

    def _while(self, op: Op) -> list[Value]:
        (test, step), firsts = op.bodies, [self[x] for x in op.inputs]
        if (results := self._as_for(op, dict(zip(step.inputs, firsts, strict=True)))) is not None:
            return results

        def tested(values: Sequence[Value]) -> list[Value]:
            return [*self.run(test, *values), *values]

        state = _State(self, op, [*test.outputs, *op.outputs])
        inputs, fresh = state.entering(tested(firsts)), state.fresh()
        body = state.body(fresh, lambda: tested(self.run(step, *state.scattered(fresh)[1:])))
        return state.emit("while", inputs, [body])[1:]


class _State:
    """What a branch or a loop can change: its own results, and the variables that it stores to."""

    def __init__(self, writer: Writer, op: Op, results: Sequence[Value]) -> None:
        self.code, self.variables = writer.code, writer.variables
        self.refs = [ref for ref in dict.fromkeys(op.writes) if ref in self.variables]
        self.like = [*results, *self.refs]

    def fresh(self) -> list[Value]:
        return [Value(padded(x.shape), x.dtype, x.name.removesuffix("_ref")) for x in self.like]

    def gathered(self, results: Sequence[Value]) -> list[Value]:
        """Triton wants a variable to keep its shape, so none may leave an axis to be broadcast."""
        values = [*results, *(self.variables[ref] for ref in self.refs)]
        return [self.code.spread(x, padded(like.shape)) for x, like in zip(values, self.like, strict=True)]

    def entering(self, results: Sequence[Value]) -> list[Value]:
        """A loop's first carries, no two of them the same value.

        Triton finds out what a loop carries by trying one step. After `a = b = x`, the step `a, b = b, a + b`
        would seem to leave `a` alone, and Triton would then silently keep it at `x`.
        """
        code, values = self.code, self.gathered(results)
        for n, x in enumerate(values):
            if x in values[:n] and x.constant is None:
                again = code.made_by(x, "broadcast") or Op("where", [code.constant(True, BOOL), x, x], [])
                (values[n],) = code.emit(Op(again.name, again.inputs, [Value(x.shape, x.dtype)]))
        return values

    def scattered(self, values: list[Value]) -> list[Value]:
        results = len(values) - len(self.refs)
        self.variables.update(zip(self.refs, values[results:], strict=True))
        return values[:results]

    def body(self, inputs: list[Value], write: Callable[[], list[Value]]) -> Body:
        before = dict(self.variables)
        body = self.code.body(inputs, lambda: self.gathered(write()))
        self.variables.clear()
        self.variables.update(before)
        return body

    def emit(self, name: str, inputs: list[Value], bodies: list[Body]) -> list[Value]:
        return self.scattered(self.code.emit(Op(name, inputs, self.fresh(), bodies=bodies)))


def _rises(step: Body) -> dict[Value, int]:
    """The carries of a loop to which each step only adds a whole number, or nothing."""
    sums = {
        op.outputs[0]: op.inputs for op in step.ops if op.name == "add" and op.outputs[0].dtype.kind == "i"
    }
    rises = {}
    for old, new in zip(step.inputs, step.outputs, strict=True):
        if new is old:
            rises[old] = 0
        elif new in sums and sums[new][0] is old and sums[new][1].constant is not None:
            rises[old] = int(sums[new][1].constant)
    return rises
