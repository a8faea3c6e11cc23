"""The cross-entropy of a softmax along the last axis, as optax writes it and as people do by hand.

    with class numbers     logsumexp(x) − x[label], or log_softmax(x)[label]
    with probabilities     sum(target · log_softmax(x))

The last two lack the minus sign, which the function adds afterwards.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from zoo.graph.examples import instances, steps_between
from zoo.graph.nodes import Graph, Node
from zoo.graph.pattern import Match, NearMiss
from zoo.graph.views import Values, trails
from zoo.ops.nn.cross_entropy import cross_entropy


def _with_labels(example: Any) -> Callable[..., Array]:
    example.stand_ins = jax.ShapeDtypeStruct((2, 2), jnp.float32), jax.ShapeDtypeStruct((2, 1), jnp.int32)
    return example


@_with_labels
def _optax(x: Array, labels: Array) -> Array:
    return jax.nn.logsumexp(x, -1) - jnp.take_along_axis(x, labels, -1).take(0, axis=-1)


@_with_labels
def _picked(x: Array, labels: Array) -> Array:
    return jnp.take_along_axis(jax.nn.log_softmax(x), labels, -1)


def _weighted(x: Array, target: Array) -> Array:
    return (target * jax.nn.log_softmax(x)).sum(-1)


_FORMS = {"sub": (_optax, 1), "gather": (_picked, -1), "reduce_sum": (_weighted, -1)}  # by the last step


def find_cross_entropy(node: Node) -> Match | None:
    rule = node.params.get("jvp_jaxpr_fun")
    if rule is not None and rule.debug_info.func_name == "_weighted_logsoftmax_jvp":
        raise NearMiss(node, "it has its own gradient rule. Use optax.softmax_cross_entropy, without safe_")
    if node.op not in _FORMS or not _looks_like_one(node):
        return None
    example, sign = _FORMS[node.op]
    for x, target in instances(example, node):
        if target.shape == (x.shape if target.is_float else (*x.shape[:-1], 1)):
            work = [
                step for step in steps_between([x, target], node) if step.op in ("exp", "custom_jvp_call")
            ]
            run = functools.partial(_run, node, sign, x, target)
            return Match("zoo.cross_entropy", [x, target], run, work)
    raise NearMiss(
        node,
        "the pattern has one target a row, along the last axis, without where=. From JAX 0.12 it also needs "
        "signed labels, outside jax.vmap. Call zoo.cross_entropy",
    )


def _run(result: Node, sign: int, x: Node, target: Node, values: Values) -> Array:
    classes = x.shape[-1]
    logits, targets = jnp.reshape(values[x], (-1, classes)), jnp.asarray(values[target])
    if target.is_float:
        losses = cross_entropy(logits, targets.reshape(logits.shape).astype(logits.dtype), reduction="none")
    else:  # JAX counts a negative label from the end, and gives NaN for one that is out of range
        labels = targets.ravel().astype(jnp.int32)
        losses = cross_entropy(logits, labels % classes, reduction="none")
        losses = jnp.where((-classes <= labels) & (labels < classes), losses, jnp.nan)
    return sign * losses.reshape(result.shape)


def _looks_like_one(node: Node) -> bool:
    """Whether it takes a picked value from a log-sum-exp, or picks from or weighs the log of a softmax."""
    first = node.inputs[0]
    if node.op == "sub":
        return bool(_back_to("gather", node.inputs[1])) and _is_log_sum_exp(first)
    starts = [first] if node.op == "gather" else _back_to("mul", first)
    return any(_is_log_sum_exp(step.inputs[1]) for x in starts for step in _back_to("sub", x))


def _is_log_sum_exp(node: Node) -> bool:
    node = node.unmoved
    if node.op == "custom_jvp_call":  # as `jax.nn.logsumexp` is from JAX 0.12
        node = Graph(node.params["call_jaxpr"]).outputs[0]
    sums = [total for log in _back_to("log", node) for total in _back_to("reduce_sum", log)]
    return any(_back_to("exp", total.inputs[0]) for total in sums)


def _back_to(op: str, node: Node) -> list[Node]:
    """The steps of one kind that lie a few elementwise steps before a node."""
    return [trail[-1] for trail in trails(node, lambda x: x.op == op, longest=5)]
