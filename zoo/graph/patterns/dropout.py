"""What happens to attention weights between the softmax and the second product.

The kernel can do one thing there: set some weights to 0, and scale the rest up. It is given the very mask
that the function draws, so a key gives the same result with or without `fuse`.
"""

import itertools
from typing import NamedTuple

from zoo.graph.constants import number
from zoo.graph.nodes import Node
from zoo.graph.pattern import NearMiss, in_words
from zoo.graph.views import View


class Dropout(NamedTuple):
    """where(kept, weights / (1 − rate), 0)"""

    kept: View
    rate: float


def read_dropout(view: View, trail: list[Node]) -> tuple[View, Dropout | None]:
    """Walk along a trail from the weights back to the softmax. Gives the softmax, and the dropout if any."""
    gain, steps = 1.0, []
    masks: list[View] = []
    for node, source in itertools.pairwise(trail):
        n = [x.plain for x in node.inputs].index(source)
        if not view.is_move and not node.is_cast:
            steps.append(node)
            factor, mask = _step(view, n) or (0, None)
            gain, masks = gain * factor, masks + ([mask] if mask else [])
            if not factor:
                break
        view = view.operand(n)
    if steps and (len(masks) != 1 or gain <= 1):
        raise NearMiss(
            steps[-1], f"{in_words(steps[-1])} is applied after the softmax, and is no dropout of fixed rate"
        )
    return view, Dropout(masks[0], 1 - 1 / gain) if steps else None


def _step(view: View, n: int) -> tuple[float, View | None] | None:
    """A step as a number, and perhaps a mask, that its operand `n` is multiplied by."""
    inputs = view.node.inputs
    if view.op == "select_n" and n == 2 and inputs[0].dtype == bool and number(inputs[1]) == 0:
        return 1, view.operand(0).peeled()
    if view.op == "div" and n == 0 and (divisor := number(inputs[1])):
        return 1 / divisor, None
    return _factor(view.operand(1 - n)) if view.op == "mul" else None


def _factor(view: View) -> tuple[float, View | None] | None:
    """A value as a number times a mask, such as Flax's `keep.astype(dtype) / keep_probability`."""
    view = view.peeled(casts=True)
    if (value := number(view.node)) is not None:
        return value, None
    if view.op == "convert_element_type" and view.node.inputs[0].dtype == bool:
        return 1, view.operand().peeled()
    if view.op == "div" and (divisor := number(view.node.inputs[1])) and (inner := _factor(view.operand())):
        return inner[0] / divisor, inner[1]
    return None
