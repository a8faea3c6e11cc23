"""Attention, read backwards from its second product.

    result = probabilities @ value ← dropout ← softmax ← scales, masks and biases ← query @ keyᵀ

This file finds the two products and the softmax. scores.py reads the steps before the softmax,
dropout.py those after it, and masking.py runs them.
"""

import math

from jax import Array

from zoo.graph.constants import number
from zoo.graph.nodes import Graph, Node, is_from_jax
from zoo.graph.pattern import Match, NearMiss, check_precision, in_one_type
from zoo.graph.patterns.dropout import Dropout, read_dropout
from zoo.graph.patterns.masking import attend
from zoo.graph.patterns.scores import Scores, read_scores
from zoo.graph.views import Label, Values, View, trails


def find_attention(node: Node) -> Match | None:
    if node.op != "dot_general":
        return None
    result = View.of(node)
    left, right, summed = result.factors()
    misses = []
    for weights, value in [(left, right), (right, left)]:
        for trail in trails(weights.node, _may_be_softmax):
            try:
                return _attention(result, *read_dropout(weights, trail), value, summed)
            except NearMiss as miss:
                misses.append(miss)
    if misses:
        raise misses[0]
    return None


def _is_product(node: Node) -> bool:
    return node.op == "dot_general"


def _is_wrapped_softmax(node: Node) -> bool:
    """From JAX 0.12, `jax.nn.softmax` is a call with a gradient rule. We trust the rule if it is JAX's."""
    rule = node.params.get("jvp_jaxpr_fun")
    return rule is not None and is_from_jax(rule) and rule.debug_info.func_name == "_softmax_jvp"


def _may_be_softmax(node: Node) -> bool:
    """Whether this may be the softmax of something that is made from a product."""
    is_like = _is_wrapped_softmax(node) or (node.op == "div" and View.of(node).operand().bare.op == "exp")
    return is_like and any(trails(node, _is_product))


def _softmax_input(softmax: View, summed: list[Label], anchor: Node) -> View:
    """The s in exp(s − max s) / Σ exp(s − max s), with both taken along the keys."""
    if _is_wrapped_softmax(softmax.node):
        body = Graph(softmax.node.params["call_jaxpr"])
        inner = View(body.outputs[0], softmax.labels).peeled(casts=True)
        if len(body.inputs) > 1 or inner.op != "div":
            raise NearMiss(anchor, "the softmax has a where= argument")
        return View(softmax.node.inputs[0], _softmax_input(inner, summed, anchor).labels).bare

    exp = softmax.operand().bare
    total = softmax.operand(1).reduction("reduce_sum", exp)
    if not total or total[0] != exp:
        raise NearMiss(anchor, "the exponentials are not divided by their plain sum")
    if total[1] != summed or len(summed) != 1:
        raise NearMiss(anchor, "the softmax is not along the one axis that the second product sums over")
    if (shifted := exp.operand()).op == "sub":
        scores, peak = shifted.operand(0).bare, shifted.operand(1).peeled()
        # `jax.nn.softmax` wraps the maximum in two steps. The shift cancels, so it has no gradient anyway.
        while peak.op == "stop_gradient" or (peak.op == "max" and number(peak.node.inputs[0]) == -math.inf):
            peak = peak.operand(len(peak.node.inputs) - 1).peeled()
        if peak.reduction("reduce_max", scores) == (scores, summed):
            return scores
    raise NearMiss(anchor, "the softmax does not subtract each row's maximum, so it can overflow")


def _attention(
    result: View, softmax: View, dropout: Dropout | None, value: View, summed: list[Label]
) -> Match:
    before_softmax = _softmax_input(softmax, summed, softmax.node)
    misses = [NearMiss(softmax.node, "the scores are not a product of queries and keys")]
    for trail in trails(before_softmax.node, _is_product):
        try:
            scores = read_scores(before_softmax, trail, value, summed[0])
            scores.dropout = dropout
            check_precision(scores.product.node)
            check_precision(result.node)
            return _match(result, scores, value)
        except NearMiss as miss:
            misses.append(miss)
    raise misses[-1]


def _match(result: View, scores: Scores, value: View) -> Match:
    *lead, queries, keys = scores.layout
    value_width = [axis for axis in value.axes if axis not in scores.product.axes]

    def run(values: Values) -> Array:
        q, k, v = in_one_type(
            result.node,
            query=scores.query.arranged(values, [*lead, queries, scores.width]),
            key=scores.key.arranged(values, [*lead, keys, scores.width]),
            value=value.arranged(values, [*lead, keys, value_width]),
        )
        return result.restored(attend(scores, values, q, k, v), [*lead, queries, value_width])

    detail = ", ".join(["zoo.scaled_dot_product_attention", *scores.described()])
    return Match(detail, [view.node for view in (value, *scores.views())], run, [scores.product.node])
