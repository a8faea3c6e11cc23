"""A jaxpr as a graph that is easy to search.

A jaxpr is a list of equations, and `jax.numpy` hides many of them in nested `jit` calls. The graph has one
node for each value, which points at the nodes that it is computed from. Nested calls are opened, and
arithmetic that is written twice becomes one node, so "the same value" is just `is`.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from zoo.graph.formulas import FORMULAS

# Operations that keep every element, and at most move or repeat it.
MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
# Operations that change nothing but JAX's own bookkeeping.
COPIES = {"copy", "pvary", "stage"}
ELEMENTWISE = {*FORMULAS, *COPIES, "erf", "erfc", "logistic", "tanh"}

_MERGED = ELEMENTWISE | MOVES | {"iota", "reduce_max", "reduce_sum", "slice"}
_FOLDED = {*FORMULAS, *COPIES, *MOVES, "constant", "iota", "outer", "slice"}
_LONGEST_FORMULA = 200


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One value. `op` is a primitive's name, or one of these:

    input       an argument
    outer       an argument of a loop's or a branch's body, which is a constant outside it
    constant    a number or an array that is known now
    captured    a tracer that the function closes over
    result      one of the several results of its input
    """

    op: str
    aval: Any
    inputs: tuple["Node", ...] = ()
    equation: Any = None
    value: Any = None  # of a constant or a captured tracer; for a result, its position
    source: Any = None  # where the user wrote it
    cache: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.shape: tuple[int, ...] = getattr(self.aval, "shape", ())
        self.dtype: Any = getattr(self.aval, "dtype", np.dtype(object))
        self.size = math.prod(self.shape)
        self.params: dict[str, Any] = self.equation.params if self.equation else {}
        self.is_float = jnp.issubdtype(self.dtype, jnp.floating)
        is_whole = jnp.issubdtype(self.dtype, jnp.integer) or self.dtype == bool
        self.steps: int = min(1 + sum(x.steps for x in self.inputs), _LONGEST_FORMULA)
        # Whether `constants.sample` can work out its elements now.
        self.is_constant: bool = (
            self.op in _FOLDED
            and (self.is_float or (is_whole and self.op != "div"))
            and self.steps < _LONGEST_FORMULA
            and (self.op != "reshape" or self.params["dimensions"] is None)  # or it also transposes
            and all(x.is_constant for x in self.inputs)
        )

    @property
    def plain(self) -> "Node":
        """This value before any copies of it."""
        node = self
        while node.op in COPIES or (node.is_cast and node.inputs[0].dtype == node.dtype):
            node = node.inputs[0]
        return node

    @property
    def unmoved(self) -> "Node":
        """These elements before they were reshaped, transposed or repeated."""
        return self.inputs[0].unmoved if self.op in MOVES else self

    @property
    def is_cast(self) -> bool:
        """Whether it turns one floating-point type into another."""
        return self.op == "convert_element_type" and self.is_float and self.inputs[0].is_float

    def apply(self, *operands: Any, **new_params: Any) -> Any:
        """Compute this value from those of its inputs, as the original function does."""
        if self.op == "result":
            return operands[0][self.value]
        if self.equation is None:
            return self.value
        primitive, origin = self.equation.primitive, self.equation.source_info
        names = source_info_util.current_name_stack() + origin.name_stack
        with source_info_util.user_context(origin.traceback, name_stack=names), self.equation.ctx.manager:
            result = primitive.bind(*operands, **primitive.get_bind_params(self.params | new_params))
        return result[0] if primitive.multiple_results and len(result) == 1 else result


class Graph:
    """The nodes of a jaxpr that its results or its side effects need, each after its inputs.

    `operands` has, for the body of a loop or a branch, the node that each argument always equals, or None.
    """

    def __init__(self, jaxpr: Any, operands: Sequence[Node | None] = ()) -> None:
        self.nodes: list[Node] = []
        self._seen: dict[Any, Node] = {}
        outer = dict(enumerate(operands))
        self.inputs = [
            Node("outer", var.aval, (x,))
            if (x := outer.get(n)) and x.is_constant
            else Node("input", var.aval)
            for n, var in enumerate(jaxpr.invars)
        ]
        self.outputs = self._read(jaxpr, self.inputs, None)
        self.nodes = self.needed({})
        self.users: dict[Node, list[Node]] = {}
        for node in self.nodes:
            for x in node.inputs:
                self.users.setdefault(x, []).append(node)

    def needed(self, new_inputs: dict[Node, Collection[Node]]) -> list[Node]:
        """The nodes that must be computed, once some are computed from other inputs."""
        wanted = set(self.outputs)
        for node in reversed(self.nodes):
            if node in wanted or (node.equation and node.equation.effects):
                wanted.update([node], new_inputs.get(node, node.inputs))
        return [node for node in self.nodes if node in wanted]

    def _add(self, node: Node, key: Any = None) -> Node:
        """Add a node, unless one with the same key is there."""
        if key is not None and self._seen.setdefault(key, node) is not node:
            return self._seen[key]
        self.nodes.append(node)
        return node

    def _read(self, jaxpr: Any, arguments: Sequence[Node], call_site: Any) -> list[Node]:
        """Add a jaxpr's equations, and give the nodes of its results."""
        nodes = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(getattr(jaxpr, "constvars", ()), getattr(jaxpr, "consts", ()), strict=True):
            is_known = not isinstance(value, jax.core.Tracer | jax.Ref)
            node = Node("constant" if is_known else "captured", var.aval, value=value)
            nodes[var] = self._add(node, (var.aval, id(value)))

        def read(atom: Any) -> Node:
            if not isinstance(atom, Literal):
                return nodes[atom]
            key = (atom.aval, np.asarray(atom.val).tobytes() if np.ndim(atom.val) == 0 else id(atom.val))
            return self._add(Node("constant", atom.aval, value=atom.val), key)

        for equation in jaxpr.eqns:
            results = self._read_equation(equation, tuple(map(read, equation.invars)), call_site)
            nodes.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _read_equation(self, equation: Any, inputs: tuple[Node, ...], call_site: Any) -> list[Node]:
        op, params, source = equation.primitive.name, equation.params, call_site or equation.source_info
        if op == "jit" and not _places_arrays(params):
            # JAX traces its own functions once, so their equations name whichever line called them first.
            return self._read(params["jaxpr"], inputs, source if is_from_jax(params["jaxpr"]) else None)
        if len(equation.outvars) == 1:
            node = Node(op, equation.outvars[0].aval, inputs, equation, source=source)
            return [self._add(node, (op, inputs, *params.items()) if op in _MERGED else None)]
        call = self._add(Node(op, None, inputs, equation, source=source))
        return [
            self._add(Node("result", var.aval, (call,), value=n, source=source))
            for n, var in enumerate(equation.outvars)
        ]


def _places_arrays(params: dict[str, Any]) -> bool:
    """Whether a `jit` call says which devices hold its arrays. Opening it would lose that."""
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def is_from_jax(function: Any) -> bool:
    """Whether a jaxpr or a gradient rule is one of JAX's own."""
    return Path(function.debug_info.func_filename or "").is_relative_to(Path(jax.__file__).parent)
