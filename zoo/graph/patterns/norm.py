"""Layer and RMS normalization.

    y = c / √(mean(c²) + ε) · weight + bias        c = x − mean x, or for RMS normalization c = x

The search starts from the division by the square root, wherever it stands among the factors.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from zoo.graph.constants import number
from zoo.graph.nodes import Node
from zoo.graph.pattern import Match, NearMiss, in_one_type, in_words
from zoo.graph.views import Label, Values, View, trails
from zoo.ops.nn.norm import layer_norm, rms_norm

_ONE_PASS = (
    "the variance is not written as a mean of squares but as mean(x²) − mean(x)², which cancels where the "
    "kernel does not. Use x.var, or in Flax pass use_fast_variance=False"
)
_OTHER_AXES = (
    "it normalizes along other axes than the last. "
    'Call zoo.batch_norm, zoo.instance_norm or zoo.group_norm if it is one of those; all take layout="NHWC"'
)
_GROUPS = (
    "its statistics are spread from groups of channels, as in Flax's GroupNorm, and no pattern reads that. "
    'Call zoo.group_norm(x, groups, scale, bias, eps, layout="NHWC")'
)


class Mean(NamedTuple):
    """The sum of `of` along `axes`, divided by `divisor`."""

    of: View
    axes: list[Label]
    divisor: float
    total: Node

    @property
    def is_true(self) -> bool:
        return math.isclose(self.divisor, math.prod(axis.size for axis in self.axes), rel_tol=1e-6)


def find_norm(node: Node) -> Match | None:
    if node.op not in ("add", "mul", "div") and not node.is_cast:
        return None
    result = View.of(node)
    top = result.peeled(casts=True)
    for scaled, bias in top.either_way() if top.op == "add" else [(top, None)]:
        for variance, factors in _over_square_root(scaled):
            if match := _norm(result, variance, factors, bias and bias.peeled()):
                return match
    return None


def _over_square_root(view: View, depth: int = 2) -> Iterator[tuple[View, list[View]]]:
    """Each way to read a value as some factors over a square root: what is under it, and the factors."""
    view = view.peeled(casts=True)
    if view.op == "rsqrt" or (view.op == "pow" and number(view.node.inputs[1]) == -0.5):
        yield view.operand(), []
    elif view.op == "div":
        above, below = view.operand(0), view.operand(1).peeled(casts=True)
        if _is_square_root(below):
            yield below.operand(), [] if number(above.node) == 1 else [above]
        elif below.op == "add" and below.node.size < view.node.size:
            for root, _ in below.either_way():
                if _is_square_root(root := root.peeled(casts=True)) and _sum_in(root.operand(), view):
                    raise NearMiss(root.node, "eps is added outside the square root")
    elif view.op == "mul" and depth:
        for inner, other in view.either_way():
            for variance, factors in _over_square_root(inner, depth - 1):
                yield variance, [*factors, other]


def _is_square_root(view: View) -> bool:
    return view.op == "sqrt" or (view.op == "pow" and number(view.node.inputs[1]) == 0.5)


def _sum_in(statistic: View, whole: View) -> list[Node] | None:
    """The steps back from a statistic to a sum over an array like `whole`."""
    top = statistic.peeled().node
    for start in (top, *top.inputs):  # a statistic may be repeated before eps is added
        for trail in trails(start.unmoved, lambda x: x.op == "reduce_sum"):
            if trail[-1].inputs[0].size == whole.node.size:
                return trail
    return None


def _norm(result: View, under_root: View, factors: list[View], bias: View | None) -> Match | None:
    trail = _sum_in(under_root, result)
    if not trail or not factors:
        return None
    anchor = trail[-1]
    is_grouped = len(anchor.inputs[0].shape) > len(result.node.shape)
    variance, eps = _without_eps(under_root, anchor)
    variance = _unclamped(variance)
    is_one_pass = variance.op == "sub" and bool(_squared(variance.operand(1).peeled(casts=True)))
    mean = _mean(variance.operand() if is_one_pass else variance, result)
    squared = mean and _squared(mean.of)
    if not mean or not squared:
        odd = [step for step in trail if step.op.startswith(("stop_gradient", "custom_"))]
        cause = f"goes through {in_words(odd[0])}" if odd else "is not written as a mean of squares"
        raise NearMiss(anchor, _GROUPS if is_grouped else f"the variance {cause}")
    axes = mean.axes
    if not axes:
        return None
    if not mean.is_true:
        size = math.prod(axis.size for axis in axes)
        raise NearMiss(anchor, f"the sum of {size} squares is divided by {mean.divisor:g}")
    is_last = axes == result.axes[-len(axes) :]
    if is_one_pass or not is_last:
        raise NearMiss(anchor, _GROUPS if is_grouped else _ONE_PASS if is_last else _OTHER_AXES)

    centred = _centred(squared, axes)
    for values, weight in _values_and_weight(factors):
        work = [anchor, mean.of.node]
        if centred and (also := _centred(values, axes)) and also.of == centred.of:
            x, work = centred.of, [*work, centred.total, also.total]
        elif _uncentred(values) == squared and bias is None:
            x, centred = squared, None
        else:
            continue
        if all(set(parameter.axes) <= set(axes) for parameter in (weight, bias) if parameter):
            return _match(result, x, axes, weight, bias, eps, work, is_centred=bool(centred))
        return None  # the rest is something else, such as a residual. The norm alone is found next.
    if bias is None:
        unlike = "the values that are divided are not those whose squares are averaged"
        raise NearMiss(anchor, _GROUPS if is_grouped else unlike)
    return None


def _without_eps(view: View, anchor: Node) -> tuple[View, float]:
    view = view.peeled(casts=True)
    for variance, eps in view.either_way() if view.op == "add" else []:
        if (value := number(eps.node)) is not None:
            return variance, value
        if not eps.peeled().axes and variance.axes:
            raise NearMiss(anchor, "eps is traced, and the kernel needs a number")
    return view, 0.0


def _unclamped(variance: View) -> View:
    """The v in max(0, v), which is how Equinox and Flax guard a variance."""
    view = variance.peeled(casts=True)
    for inner, floor in view.either_way() if view.op == "max" else []:
        if number(floor.node) == 0:
            return inner.peeled(casts=True)
    return view


def _uncentred(view: View) -> View:
    """The x in x − 0. Flax's RMSNorm subtracts a mean of 0."""
    return view.operand().bare if view.op == "sub" and number(view.node.inputs[1]) == 0 else view


def _mean(view: View, whole: View) -> Mean | None:
    view, count = view.peeled(casts=True), 1.0
    if view.op == "div" and (divisor := number(view.node.inputs[1])):
        view, count = view.operand(), divisor
    elif view.op == "mul":
        for total, share in view.either_way():
            if fraction := number(share.node):
                view, count = total, 1 / fraction
    found = view.reduction("reduce_sum", whole)
    return found and Mean(*found, count, view.peeled(casts=True).node)


def _squared(view: View) -> View | None:
    """The value whose square this is."""
    inputs = view.node.inputs
    is_square = (
        view.op == "square"
        or (view.op == "integer_pow" and view.node.params["y"] == 2)
        or (view.op == "pow" and number(inputs[1]) == 2)
        or (view.op == "mul" and inputs[0].plain is inputs[1].plain)
    )
    return view.operand().bare if is_square else None


def _centred(view: View, axes: list[Label]) -> Mean | None:
    """The mean in x − mean x."""
    mean = _mean(view.operand(1), view) if view.op == "sub" else None
    return mean if mean and mean.is_true and mean.axes == axes and mean.of == view.operand().bare else None


def _values_and_weight(factors: list[View]) -> Iterator[tuple[View, View | None]]:
    """Each way to read the factors as the values to normalize, and perhaps a weight."""
    if len(factors) == 1:
        yield factors[0].bare, None
        pairs = factors[0].either_way() if factors[0].op == "mul" else []
    else:
        pairs = [(factors[0], factors[1]), (factors[1], factors[0])] if len(factors) == 2 else []
    for values, weight in pairs:
        yield values.bare, weight.peeled()


def _match(
    result: View,
    x: View,
    axes: list[Label],
    weight: View | None,
    bias: View | None,
    eps: float,
    work: list[Node],
    *,
    is_centred: bool,
) -> Match:
    groups = [result.axes[: -len(axes)], axes]
    parameters = {name: view for name, view in (("weight", weight), ("bias", bias)) if view}
    operator = layer_norm if is_centred else rms_norm

    def run(values: Values) -> Array:
        (rows,) = in_one_type(result.node, input=x.arranged(values, groups))
        arrays = {
            name: jnp.broadcast_to(view.arranged(values, [axes]), rows.shape[1:])
            for name, view in parameters.items()
        }
        return result.restored(operator(rows, rows.shape[1:], eps=eps, **arrays), groups)

    detail = ", ".join([f"zoo.{operator.__name__}", *parameters, f"eps {eps:.3g}"])
    return Match(detail, [view.node for view in (x, *parameters.values())], run, work)
