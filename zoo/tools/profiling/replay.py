"""Run a traced function part by part, on real values, and time each part."""

import dataclasses
import functools
import time
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any

import jax
from jax import lax

from zoo.tools.launches.tracing import Values, inner_jaxprs
from zoo.tools.profiling.parts import Part, Site, cut


@dataclasses.dataclass(frozen=True)
class Run:
    """One run of a part, which stands for `repeats` of them if it is in a loop."""

    part: Part
    operands: Sequence[Any]
    repeats: int
    seconds: float


def evaluate(jaxpr: Any, *args: Any) -> list[Any]:
    """The results of a jaxpr or a part."""
    values = Values(jaxpr, args)
    for e in jaxpr.eqns:
        with e.ctx.manager:
            result = e.primitive.bind(*values.read(e.invars), **e.primitive.get_bind_params(e.params))
        values.write(e, result if e.primitive.multiple_results else [result])
    return values.read(jaxpr.outvars)


class Replay:
    """Keeps the parts and their compiled programs from one pass over a function to the next."""

    def __init__(self) -> None:
        self._parts: dict[tuple[int, Site], list[Part]] = {}
        self._programs: dict[Hashable, Callable[..., Any]] = {}

    def run(
        self, jaxpr: Any, args: Sequence[Any], site: Site, repeats: int = 1
    ) -> Generator[Run, None, list[Any]]:
        """Run each part once, in order. The generator returns the jaxpr's results."""
        if (id(jaxpr), site) not in self._parts:
            self._parts[id(jaxpr), site] = cut(jaxpr, site)
        parts, values = self._parts[id(jaxpr), site], Values(jaxpr, args)
        last_reader = {v: part for part in parts for v in part.invars}
        results_of_jaxpr = set(map(id, jaxpr.outvars))
        for part in parts:
            if part.opens:
                (equation,) = part.eqns
                values.write(equation, (yield from self._open(part, values, repeats)))
            else:
                operands = values.read(part.invars)
                results, seconds = self._time(part, operands, part.name)
                values.update(zip(part.outvars, results, strict=True))
                yield Run(part, operands, repeats, seconds)
            for v in part.invars:  # so that no more is held than the function itself would hold
                if last_reader[v] is part and id(v) not in results_of_jaxpr:
                    del values[v]
        return values.read(jaxpr.outvars)

    def _time(self, part: Part, operands: Sequence[Any], label: str) -> tuple[list[Any], float]:
        program = self._compiled(part.program, part.names[0], functools.partial(evaluate, part))
        with jax.profiler.TraceAnnotation(label, source=part.site.source):
            start = time.perf_counter()
            results = jax.block_until_ready(program(*operands))
            return results, time.perf_counter() - start

    def _compiled(self, key: Hashable, name: str, fn: Any) -> Callable[..., Any]:
        if key not in self._programs:
            fn.__name__ = name  # what XLA's events in a trace give as their module
            self._programs[key] = jax.jit(fn)
        return self._programs[key]

    def _open(self, part: Part, values: Values, repeats: int) -> Generator[Run, None, list[Any]]:
        """A loop's first trip is timed and stands for all. The loop also runs whole, for its results."""
        (equation,) = part.eqns
        name, params, operands = equation.primitive.name, equation.params, values.read(equation.invars)
        if name == "cond":
            branch = params["branches"][int(operands[0])]
            return (yield from self.run(branch, operands[1:], part.site, repeats))
        if name == "while":
            loop = self._compiled(part.program, name, functools.partial(_count_trips, params))
            with jax.profiler.TraceAnnotation("every trip of the loop"):
                trips, results = jax.block_until_ready(loop(*operands))
            if trips:
                first = operands[params["cond_nconsts"] :]
                yield from self.run(params["body_jaxpr"], first, part.site, repeats * int(trips))
            return results
        if name == "scan":
            body, index = params["jaxpr"], -1 if params["reverse"] else 0
            if params["length"]:
                triples = zip(operands, equation.invars, body.invars, strict=True)
                first = [x[index] if whole.aval.ndim > one.aval.ndim else x for x, whole, one in triples]
                yield from self.run(body, jax.block_until_ready(first), part.site, repeats * params["length"])
            wanted, _ = self._time(part, values.read(part.invars), "every trip of the loop")
            by_variable = dict(zip(part.outvars, wanted, strict=True))
            return [by_variable.get(v) for v in equation.outvars]
        return (yield from self.run(inner_jaxprs(equation)[0], operands, part.site, repeats))


def _count_trips(params: dict[str, Any], *operands: Any) -> tuple[Any, list[Any]]:
    """Run a `while` equation, with a counter beside its state."""
    a, b = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return lax.while_loop(
        lambda state: evaluate(params["cond_jaxpr"], *operands[:a], *state[1])[0],
        lambda state: (state[0] + 1, evaluate(params["body_jaxpr"], *operands[a:b], *state[1])),
        (0, list(operands[b:])),
    )
