"""Find the kernel launches in a function, and follow each one's integer arithmetic through its grid.

Which block a step reads, and whether a `pl.when` lets it compute, depend only on integers: the grid
position and the scalar tables. So the walk below evaluates the integer operations and steps over the
floating-point ones. No kernel is run.
"""

import dataclasses
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from zoo.core.jit import over_leaves
from zoo.core.operands import is_array, is_shaped
from zoo.core.target import emulated

_ARITHMETIC = {"abs", "add", "add_any", "div", "integer_pow", "max", "min", "mul", "neg", "square", "sub"}
_FUNCTIONS = {"cos", "erf", "exp", "exp2", "expm1", "log", "log1p", "logistic", "pow", "rsqrt", "sin", "sqrt"}
_ONE_FLOP_AN_ELEMENT = _ARITHMETIC | _FUNCTIONS | {"tanh"}
_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "argmax", "argmin", "cumsum"}
CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}


@dataclasses.dataclass(frozen=True)
class Found:
    """A `pallas_call` equation, its operands' values where known, and how often a loop repeats it."""

    params: dict[str, Any]
    operands: Sequence[Any]
    repeats: int


class Values(dict):
    """The values of a jaxpr's variables. Reading one that is not known gives None."""

    def __init__(self, jaxpr: Any, args: Sequence[Any]) -> None:
        super().__init__(zip(jaxpr.invars, args, strict=True))
        self.update(zip(opened(jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=False))

    def read(self, atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else self.get(atom) for atom in atoms]

    def write(self, equation: Any, results: Sequence[Any]) -> None:
        self.update(zip(equation.outvars, results, strict=False))


def opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def inner_jaxprs(equation: Any) -> list[Any]:
    """The jaxprs inside an equation, with their constants."""
    params = [item for p in equation.params.values() for item in (p if isinstance(p, tuple) else [p])]
    return [p for p in params if hasattr(p, "eqns")] or list(jaxprs_in_params(equation.params))


def _is_float(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.floating)


def _evaluate(equation: Any, args: Sequence[Any]) -> list[Any]:
    """The results of an integer operation whose arguments are all known. Otherwise nothing."""
    if equation.effects or any(x is None for x in args) or any(map(_is_float, equation.outvars)):
        return []
    if equation.primitive.name in ("axis_index", "pvary") or "axis_name" in equation.params:
        return []
    result = equation.primitive.bind(*args, **equation.primitive.get_bind_params(equation.params))
    return result if equation.primitive.multiple_results else [result]


def launches_in(fn: Callable[..., Any], args: Sequence[Any], platform: str) -> list[Found]:
    """What `fn(*args)` launches, with a platform's tiles. A `jax.ShapeDtypeStruct` can stand for an array."""
    call, arrays = over_leaves(is_shaped, fn, args)
    with emulated(platform).pinned():
        jaxpr = jax.make_jaxpr(call)(*arrays.values())
    known = [x if is_array(x) and not isinstance(x, jax.core.Tracer) else None for x in arrays.values()]
    return list(find_launches(jaxpr, known))


def find_launches(jaxpr: Any, args: Sequence[Any], repeats: int = 1) -> Generator[Found, None, list[Any]]:
    """Every `pallas_call` in a jaxpr, in order. The generator returns the jaxpr's known results."""
    values = Values(jaxpr, args)
    for equation in jaxpr.eqns:
        name, operands, inner = equation.primitive.name, values.read(equation.invars), inner_jaxprs(equation)
        if name == "pallas_call":
            yield Found(equation.params, operands, repeats)
        elif name in CALLS:
            values.write(equation, (yield from find_launches(inner[0], operands, repeats)))
        elif name == "cond" and operands[0] is not None:
            values.write(equation, (yield from find_launches(inner[int(operands[0])], operands[1:], repeats)))
        else:
            times = repeats * (equation.params["length"] if name == "scan" else 1)
            found = [f for body in inner for f in find_launches(body, [None] * len(body.invars), times)]
            yield from found
            values.write(equation, [] if found else _evaluate(equation, operands))
    return values.read(jaxpr.outvars)


def over_grid(fn: Callable[..., Any], grid: Sequence[int]) -> Any:
    """`fn(ids)` at every grid position in order, stacked."""
    positions = np.indices(grid, np.int32).reshape(len(grid), math.prod(grid))
    return jax.jit(jax.vmap(lambda ids: fn(list(ids)), in_axes=1))(positions)


def follow(jaxpr: Any, args: Sequence[Any], ids: Sequence[Any]) -> tuple[list[Any], list[tuple[int, Any]]]:
    """Walk a kernel or an index map at one grid position.

    Gives its integer results, and its FLOPs as terms (how many, how often). Where a branch depends on
    data, the costliest one counts. A loop whose length depends on data counts once.
    """
    values, terms = Values(jaxpr, args), []
    for equation in jaxpr.eqns:
        name, operands, inner = equation.primitive.name, values.read(equation.invars), inner_jaxprs(equation)
        if name == "program_id":
            values.write(equation, [ids[equation.params["axis"]]])
        elif name == "get" and operands[0] is not None:  # a scalar table
            (indexer,) = equation.params["tree"].unflatten(operands[1:]) or [None]
            if indexer and all(i is not None and not hasattr(i, "start") for i in indexer.indices):
                values.write(equation, [jnp.asarray(operands[0])[indexer.indices]])
        elif name in CALLS:
            results, inner_terms = follow(inner[0], operands, ids)
            values.write(equation, results)
            terms += inner_terms
        elif name == "cond":
            branches = [follow(branch, operands[1:], ids)[1] for branch in inner]
            costliest = int(np.argmax([sum(flops for flops, _ in branch) for branch in branches]))
            taken = costliest if operands[0] is None else operands[0]
            terms += [
                (flops, often * (taken == n)) for n, branch in enumerate(branches) for flops, often in branch
            ]
        elif inner:
            times = _trips(equation, operands)
            for body in inner:
                terms += [(n, often * times) for n, often in follow(body, [None] * len(body.invars), ids)[1]]
        elif flops := flops_of(equation):
            terms.append((flops, 1))
        else:
            values.write(equation, _evaluate(equation, operands))
    return values.read(jaxpr.outvars), terms


def _trips(equation: Any, operands: Sequence[Any]) -> Any:
    if equation.primitive.name == "scan":
        return equation.params["length"]
    if equation.primitive.name == "while":
        # A `fori_loop` with traced bounds carries its counter and its limit first, and only compares them.
        start, stop, *_ = *operands[equation.params["cond_nconsts"] + equation.params["body_nconsts"] :], None
        is_counted = [e.primitive.name for e in equation.params["cond_jaxpr"].eqns] == ["lt"]
        if is_counted and start is not None and stop is not None:
            return jnp.maximum(stop - start, 0)
    return 1


def flops_of(equation: Any) -> int:
    """The floating-point operations of one primitive, without those of any jaxpr inside it."""
    name = equation.primitive.name
    if name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[d] for d in contracted)
        return 2 * equation.outvars[0].aval.size * depth
    if name == "ragged_dot_general":
        return 2 * equation.invars[0].aval.size * equation.outvars[0].aval.shape[-1]
    if name == "conv_general_dilated":
        weight, result = equation.invars[1].aval, equation.outvars[0].aval
        taps = weight.size // max(weight.shape[equation.params["dimension_numbers"].rhs_spec[0]], 1)
        # The zeros that a transposed convolution puts between its inputs need no arithmetic.
        dilations = equation.params["lhs_dilation"]
        return 2 * result.size * taps // math.prod(dilations)
    if name.startswith("reduce_window") and _is_float(equation.outvars[0]):
        return equation.outvars[0].aval.size * math.prod(equation.params["window_dimensions"])
    if name in _REDUCTIONS and _is_float(equation.invars[0]):
        return equation.invars[0].aval.size
    if name in _ONE_FLOP_AN_ELEMENT and _is_float(equation.outvars[0]):
        return equation.outvars[0].aval.size
    return 0
