"""Follow the copies of a hand-written pipeline without running it, since a wrong one may wait for ever."""

from collections.abc import Generator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from lessons.grading import Wrong
from zoo.backends.kernel import equations

# What happens ("dma_start", "dma_wait" or "get"), then its refs by name, each followed by its indices.
Event = tuple[str, list[Any]]


def events(jaxpr: Any, args: Sequence[Any], step: int) -> Generator[Event, None, list[Any]]:
    """The copies and reads that a traced body makes in one step. `args` has a name for each ref.

    Which branches run depends only on integers, so those are evaluated and everything else is None.
    """
    values = dict(zip(jaxpr.invars, args, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values.get(atom) for atom in atoms]

    for equation in jaxpr.eqns:
        primitive, operands, results = equation.primitive, read(equation.invars), []
        if primitive.name in ("dma_start", "dma_wait", "get"):
            yield primitive.name, operands
        elif primitive.name == "program_id":
            results = [np.int32(step)]
        elif primitive.name == "cond" and operands[0] is not None:
            results = yield from events(equation.params["branches"][int(operands[0])], operands[1:], step)
        elif any(isinstance(operand, str) for operand in operands):
            if any(e.primitive.name.startswith("dma") for e in _inside(equation)):
                raise Wrong("The check cannot follow these copies. Use only Python's `for` and `pl.when`.")
        elif all(x is not None for x in operands) and not any(map(_is_float, equation.outvars)):
            results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=False))
    return read(jaxpr.outvars)


def _inside(equation: Any) -> list[Any]:
    return [inner for body in jaxprs_in_params(equation.params) for inner in equations(body)]


def _is_float(variable: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, jnp.floating)


def audit(kernel: Any, names: Sequence[str], steps: int, slots: int) -> None:
    """Refuse a body whose starts and waits do not pair up, or that leaves one of its slots idle.

    `names` are those of its refs: the input, the output, the input's buffer, and any others.
    """
    where = f"With {steps} step{'s' * (steps != 1)} and {slots} slot{'s' * (slots != 1)}"
    x, out, buffer, *_ = names
    in_flight: dict[str, bool] = {}  # for each busy semaphore, whether its copy is a store
    loads = 0
    for step in range(steps):
        for kind, operands in events(kernel, names, step):
            refs = [operand for operand in operands if isinstance(operand, str)]
            if kind == "get":
                if refs == [buffer] and loads < min(step + slots, steps):
                    raise Wrong(
                        f"{where}, step {step} reads its tile when {loads} of the loads have been started. "
                        f"To keep every slot busy, {min(step + slots, steps)} should have been."
                    )
                continue
            slot = [int(index) for index in operands[-1:] if not isinstance(index, str)]
            semaphore = f"{refs[-1]}{slot or ''}"
            if slot and not 0 <= slot[0] < slots:
                raise Wrong(f"{where}, step {step} uses {semaphore}, which does not exist.")
            if kind == "dma_wait":
                if in_flight.pop(semaphore, None) is None:
                    raise Wrong(
                        f"{where}, step {step} waits on {semaphore}, but no copy is in flight there. "
                        "It would wait for ever."
                    )
            elif semaphore in in_flight:
                raise Wrong(
                    f"{where}, step {step} starts a copy on {semaphore}, which an earlier copy is still "
                    "using. Wait for that one first, or use another slot."
                )
            else:
                in_flight[semaphore] = out in refs
                loads += x in refs
        if "stores" in names and step < steps - 1 and not any(in_flight.values()):
            raise Wrong(
                f"{where}, no store is in flight at the end of step {step}. Wait for it a step later."
            )
    if in_flight:
        raise Wrong(
            f"{where}, the kernel ends with a copy in flight on {', '.join(in_flight)}. "
            "Every start needs a wait, and a tile beyond the last must not be started."
        )
    if not loads:
        raise Wrong(f"Your body starts no copy from {x}. Use `pltpu.make_async_copy`.")
