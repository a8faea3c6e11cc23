"""Patterns by example: find where a graph computes what a small plain function computes.

The example is traced into a graph too, and the two are compared from the result backwards. What JAX writes
depends on shapes, which we do not know until we know the inputs. So there are two rounds. A loose one
ignores shapes and numbers, and proposes inputs. Then the example is traced for just those inputs, and must
agree in everything except the order of a sum's two terms and the grouping of a product.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.graph.constants import number
from zoo.graph.nodes import MOVES, Graph, Node
from zoo.graph.pattern import Match, Pattern

Bound = dict[Node, Node]  # from the example's inputs to the nodes that play their parts

_COMMUTATIVE = {"add", "and", "eq", "max", "min", "ne", "or"}
_SHAPING = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze"}


def by_example(example: Callable[..., Any], kernel: Callable[..., Any]) -> Pattern:
    """The pattern that calls `kernel` wherever a function computes `example`."""
    _sketch(example)  # so that a bad example is refused at once

    def find(node: Node) -> Match | None:
        for inputs in instances(example, node):
            run = functools.partial(_call, kernel, inputs)
            return Match(_name(kernel), inputs, run, steps_between(inputs, node), is_users=True)
        return None

    return Pattern(_name(example), find)


def instances(example: Callable[..., Any], node: Node) -> Iterator[list[Node]]:
    """Each list of inputs for which `node` is `example(*inputs)`."""
    sketch = _sketch(example)
    for bound in _compare(sketch.outputs[0], node, {}, exact=False):
        inputs = [bound[x] for x in sketch.inputs]
        try:
            graph = _traced(example, *(x.aval for x in inputs))
        except (TypeError, ValueError, IndexError):  # the example does not take such shapes
            continue
        bound = dict(zip(graph.inputs, inputs, strict=True))
        if any(True for _ in _compare(graph.outputs[0], node, bound, exact=True)):
            yield inputs


def steps_between(inputs: Sequence[Node], result: Node) -> list[Node]:
    """The arithmetic that leads from the inputs to the result."""
    steps, stack = {result: None}, [result]
    while stack:
        for x in stack.pop().inputs:
            if x not in steps and x.plain not in inputs and not x.is_constant:
                steps[x] = None
                stack.append(x)
    return [x for x in steps if x is result or x.plain.op not in MOVES | _SHAPING]


def _call(kernel: Callable[..., Any], inputs: Sequence[Node], values: Any) -> Any:
    return kernel(*(jnp.asarray(values[x]) for x in inputs))


def _name(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def _traced(example: Callable[..., Any], *avals: Any) -> Graph:
    return _traced_under(jax.default_matmul_precision.value, jax.enable_x64.value, example, *avals)


@functools.lru_cache(256)
def _traced_under(_precision: Any, _x64: bool, example: Callable[..., Any], *avals: Any) -> Graph:
    """The two settings change what is traced, so they are part of the cache's key."""
    return Graph(jax.make_jaxpr(lambda *arrays: example(*arrays))(*avals))


@functools.lru_cache(256)
def _sketch(example: Callable[..., Any]) -> Graph:
    """The example's graph for stand-ins with as few axes as it takes, or for its own `stand_ins`."""
    parameters = inspect.signature(example).parameters.values()
    count = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    rule = f"The pattern {_name(example)} must be a function that computes one array from all its arguments"
    for rank in (2, 3, 4):
        stand_ins = [jax.ShapeDtypeStruct((2,) * rank, jnp.float32)] * count
        try:
            graph = _traced(example, *getattr(example, "stand_ins", stand_ins))
            break
        except (TypeError, ValueError, IndexError) as error:
            if rank == 4:
                raise ValueError(
                    f"{rule}, but on float32 arrays with axes of length 2 it raised: {error}"
                ) from error
    if not count or len(graph.outputs) != 1 or not all(x in graph.users for x in graph.inputs):
        used = sum(x in graph.users for x in graph.inputs)
        raise ValueError(f"{rule}, but it gives {len(graph.outputs)} and computes with {used} of {count}.")
    return graph


def _compare(want: Node, got: Node, bound: Bound, *, exact: bool) -> Iterator[Bound]:
    """Each way to bind the rest of the example's inputs so that `want` is `got`."""
    want, got = want.plain, got.plain
    if exact and (want.shape, want.dtype) != (got.shape, got.dtype):
        return
    if want.op == "input":
        if not exact and got.op == "broadcast_in_dim":  # the example may add this broadcast itself
            yield from _compare(want, got.inputs[0], bound, exact=exact)
        if bound.get(want, got) is got:
            yield bound | {want: got}
    elif (wanted := number(want)) is not None:
        if (given := number(got)) is not None and (not exact or _close(wanted, given, want)):
            yield bound
    elif not exact and want.op in _SHAPING:
        yield from _compare(want.inputs[0], got, bound, exact=exact)
    elif not exact and got.op in _SHAPING:
        yield from _compare(want, got.inputs[0], bound, exact=exact)
    elif _parts(want):
        scale, factors = _flattened(want)
        for got_scale, got_factors in _groupings(got, len(factors)):
            if len(got_factors) == len(factors) and (not exact or _close(scale, got_scale, want)):
                for order in dict.fromkeys(itertools.permutations(got_factors)):
                    yield from _compare_all(factors, order, bound, exact)
    elif want.op == got.op and len(want.inputs) == len(got.inputs) and (not exact or _same_step(want, got)):
        for order in [got.inputs, got.inputs[::-1]] if want.op in _COMMUTATIVE else [got.inputs]:
            yield from _compare_all(want.inputs, order, bound, exact)


def _compare_all(wanted: Sequence[Node], given: Sequence[Node], bound: Bound, exact: bool) -> Iterator[Bound]:
    if not wanted:
        yield bound
        return
    for extended in _compare(wanted[0], given[0], bound, exact=exact):
        yield from _compare_all(wanted[1:], given[1:], extended, exact)


def _close(a: float, b: float, node: Node) -> bool:
    """Whether two numbers differ by no more than the rounding of a node's type."""
    return math.isclose(
        a, b, rel_tol=min(4 * float(jnp.finfo(node.dtype).eps), 2**-7) if node.is_float else 0
    )


def _same_step(want: Node, got: Node) -> bool:
    if want.op in ("constant", "captured"):
        return want.value is got.value or (want.is_constant and np.array_equal(want.value, got.value))
    if want.op == "result":
        return want.value == got.value
    if want.op == "custom_jvp_call":  # such as `jax.nn.relu`. A look-alike may have another gradient.
        same_value = str(want.params["call_jaxpr"]) == str(got.params["call_jaxpr"])
        return same_value and all(x.is_float for x in got.inputs) and _derivative(want) == _derivative(got)
    return want.params == got.params


def _derivative(node: Node) -> str:
    return str(jax.make_jaxpr(lambda *xs: jax.jvp(node.apply, xs, xs))(*(x.aval for x in node.inputs)))


def _parts(node: Node) -> tuple[float, Sequence[Node]] | None:
    """A node as a number times some factors, if it is a product."""
    if node.op == "mul":
        return 1, node.inputs
    if node.op == "neg":
        return -1, node.inputs
    if node.op == "div" and node.is_float and (divisor := number(node.inputs[1])):
        return 1 / divisor, node.inputs[:1]
    power = number(node.inputs[1]) if node.op == "pow" else 2 if node.op == "square" else node.params.get("y")
    return (1, node.inputs[:1] * int(power)) if power in (2, 3) else None


def _flattened(node: Node) -> tuple[float, list[Node]]:
    """A product with all its brackets removed."""
    if (value := number(node)) is not None:
        return value, []
    if not (parts := _parts(node.plain)):
        return 1, [node]
    inner = [_flattened(x) for x in parts[1]]
    return parts[0] * math.prod(scale for scale, _ in inner), [x for _, factors in inner for x in factors]


def _groupings(node: Node, most: int, depth: int = 5) -> list[tuple[float, list[Node]]]:
    """Each way to remove some of a product's brackets that leaves at most `most` factors."""
    node = node.plain
    if (value := number(node)) is not None:
        return [(value, []), (1, [node])]
    ways: list[tuple[float, list[Node]]] = []
    if depth and (parts := _parts(node)):
        ways = [(parts[0], [])]
        for x in parts[1]:
            pairs = itertools.product(ways, _groupings(x, most, depth - 1))
            ways = [(a * b, left + right) for (a, left), (b, right) in pairs if len(left + right) <= most]
    return [(1, [node]), *ways]
