"""The graph pass: try each pattern at each node, then run the graph with the matches in place.

No node is ever edited or removed. A match only gives one node another way to be computed, and what is then
no longer needed is not run.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jax.extend.core.primitives import convert_element_type_p

from zoo.core.arguments import FLOAT_TYPES
from zoo.graph.nodes import Graph, Node
from zoo.graph.pattern import Match, NearMiss, Pattern
from zoo.graph.report import Finding, Report


class Rewrite:
    """A jaxpr, the matches in it, and the rewrites of the loops and branches in it."""

    def __init__(self, jaxpr: Any, patterns: Sequence[Pattern], operands: Sequence[Node | None] = ()) -> None:
        self.jaxpr, self.graph = jaxpr, Graph(jaxpr, operands)
        self.matches: dict[Node, Match] = {}
        self._taken: set[Node] = set()
        self._fused: dict[Node, Finding] = {}
        self._left: dict[Node, Finding] = {}
        self._position = {node: n for n, node in enumerate(self.graph.nodes)}
        for pattern in patterns:
            # From the end, so that a norm with its weight is found before the norm alone.
            for node in reversed(self.graph.nodes):
                if node.equation and node.size and node.plain is node and node not in self._taken:
                    self._try(pattern, node)
        self.bodies = {
            node: {name: [Rewrite(body, patterns, known) for body in _listed(node.params[name])]}
            for node in self.graph.nodes
            if node not in self._taken
            for name, known in _body_of(node)
        }

    def _try(self, pattern: Pattern, node: Node) -> None:
        try:
            match = pattern.find(node)
            if match is None or not self._taken.isdisjoint(match.work):
                return
            replaced = self._replaced(match, node)
            _check_types(match, node, replaced)
        except NearMiss as miss:
            if miss.node not in self._taken:
                self._left.setdefault(miss.node, Finding.at(miss.node, pattern.name, str(miss)))
            return
        self.matches[node] = match
        self._taken |= replaced
        self._fused[node] = Finding.at(node, pattern.name, match.detail)
        for step in replaced & self._left.keys():  # a near miss is no news if a part of it was fused
            if self._left[step].pattern == pattern.name:
                del self._left[step]

    def _replaced(self, match: Match, result: Node) -> set[Node]:
        """The nodes from the match's first steps up to its result, which nothing else may need."""
        replaced, stack = {result}, list(match.work)
        while stack:
            if (node := stack.pop()) in replaced:
                continue
            if (
                node in self.graph.outputs
                or node in match.inputs
                or self._position[node] > self._position[result]
                or node not in self.graph.users
            ):
                raise NearMiss(
                    match.work[0],
                    "a value from inside it is returned or used elsewhere, so it must be computed anyway",
                )
            replaced.add(node)
            stack += self.graph.users[node]
        return replaced

    def report(self) -> Report:
        report = Report([], [])
        for node in self.graph.nodes:
            report.fused.extend([self._fused[node]] if node in self._fused else [])
            report.left.extend([self._left[node]] if node in self._left else [])
            for bodies in self.bodies.get(node, {}).values():
                for inner in map(Rewrite.report, bodies):
                    report.fused.extend(inner.fused)
                    report.left.extend(inner.left)
        return report

    def run(self, *arguments: Any) -> list[Any]:
        """The jaxpr's results."""
        values = dict(zip(self.graph.inputs, arguments, strict=True))
        for node in self.graph.needed({node: match.inputs for node, match in self.matches.items()}):
            if node in self.matches:
                values[node] = _typed_like(node, self.matches[node].run(values))
                continue
            params: dict[str, Any] = {}
            for name, bodies in self.bodies.get(node, {}).items():
                jaxprs = tuple(body.rewritten() for body in bodies)
                params[name] = jaxprs if isinstance(node.params[name], tuple) else jaxprs[0]
            values[node] = node.apply(*(values[x] for x in node.inputs), **params)
        return [values[node] for node in self.graph.outputs]

    def rewritten(self) -> Any:
        """A jaxpr that can stand in for the original one as the body of a loop or a branch."""
        if not self.report().fused:
            return self.jaxpr
        # A body may not have constants of its own. The `jit` keeps them one level down.
        new = jax.make_jaxpr(jax.jit(self.run))(*(x.aval for x in self.graph.inputs))
        return new if isinstance(self.jaxpr, ClosedJaxpr) else new.jaxpr


def _listed(bodies: Any) -> Sequence[Any]:
    return bodies if isinstance(bodies, tuple) else [bodies]


def _body_of(node: Node) -> list[tuple[str, Sequence[Node | None]]]:
    """The parameter that holds a node's body, if we go into it, and the operands that reach it unchanged.

    We stay out of functions with their own gradient rule, of `shard_map`, and of kernels.
    """
    params = node.params
    if node.op == "scan":
        # JAX 0.12 lists a scan's constants in `ft_in`.
        count = params["num_consts"] if "num_consts" in params else len(params["ft_in"].unpack()[0])
        return [("jaxpr", node.inputs[:count])]
    if node.op == "while":
        return [("body_jaxpr", node.inputs[params["cond_nconsts"] :][: params["body_nconsts"]])]
    if node.op == "cond":
        return [("branches", node.inputs[1:])]
    return [("jaxpr", node.inputs)] if node.op in ("remat2", "jit") else []


def _check_types(match: Match, result: Node, replaced: set[Node]) -> None:
    """Require that the kernel takes these arrays, and that it skips no rounding that the result shows."""
    anchor = match.work[0]
    if not match.is_users:
        if result.dtype.name not in FLOAT_TYPES:
            raise NearMiss(anchor, f"it is in {result.dtype}, and the kernels take {', '.join(FLOAT_TYPES)}")
        if others := {x.dtype.name for x in replaced if x.is_float} - {result.dtype.name, "float32"}:
            raise NearMiss(anchor, f"a step is in {min(others)}, but the result is in {result.dtype}")
    try:
        got = jax.eval_shape(
            lambda *arrays: match.run(dict(zip(match.inputs, arrays, strict=True))),
            *(x.aval for x in match.inputs),
        )
    except (TypeError, ValueError, NotImplementedError) as error:
        raise NearMiss(anchor, f"the operator refuses its arguments: {error}") from None
    is_like = getattr(got, "shape", None) == result.shape and (
        not match.is_users or got.dtype == result.dtype
    )
    if not is_like:
        raise NearMiss(anchor, f"the kernel must give {result.dtype}{list(result.shape)}, but gives {got}")


def _typed_like(node: Node, x: Any) -> Any:
    if node.aval.weak_type:  # it takes on the type of whatever it meets later, as a Python number does
        return convert_element_type_p.bind(x, new_dtype=node.dtype, weak_type=True, sharding=None)
    return jnp.asarray(x, node.dtype)
