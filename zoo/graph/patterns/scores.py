"""What happens to attention scores between the first product and the softmax."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from zoo.graph.constants import Band, band, number
from zoo.graph.nodes import Node
from zoo.graph.pattern import NearMiss, in_words
from zoo.graph.patterns.dropout import Dropout
from zoo.graph.views import Label, View

# A score that is filled with this or less gets a weight of exactly 0 beside any ordinary score.
HIDDEN = -1e8


@dataclasses.dataclass
class Bias:
    """scores + gain · array"""

    array: View
    gain: float
    dtype: Any  # the narrowest type that the sum has on its way to the softmax


@dataclasses.dataclass
class Mask:
    """where(visible, scores, fill). A score is visible in the band, where each array has the given value."""

    arrays: list[tuple[View, bool]]
    fill: float
    band: Band = Band()  # noqa: RUF009


@dataclasses.dataclass
class Scores:
    """steps(softcap(scale · factors · query @ keyᵀ))"""

    product: View
    query: View
    key: View
    width: list[Label]
    layout: list[list[Label]]  # [*batch, heads, queries, keys]
    scale: float
    factors: list[tuple[str, View]]  # arrays that multiply ("mul") or divide ("div") the scores
    softcap: float | None
    steps: list[Bias | Mask]
    dropout: Dropout | None = None  # of the weights that they become

    @property
    def masks(self) -> list[Mask]:
        return [step for step in self.steps if isinstance(step, Mask)]

    @property
    def biases(self) -> list[Bias]:
        return [step for step in self.steps if isinstance(step, Bias)]

    @property
    def band(self) -> Band:
        return _overlap([mask.band for mask in self.masks])

    def views(self) -> list[View]:
        """The arrays that the scores are computed from."""
        masks = [array for mask in self.masks for array, _ in mask.arrays]
        masks += [self.dropout.kept] if self.dropout else []
        return [self.query, self.key, *masks, *(b.array for b in self.biases), *(x for _, x in self.factors)]

    def described(self) -> list[str]:
        low, high = self.band
        features = {
            "causal" if self.band == Band(high=0) else f"keys {low:+g} to {high:+g}": self.band != Band(),
            "mask": any(mask.arrays for mask in self.masks),
            "bias": self.biases,
            "softcap": self.softcap,
            "dropout": self.dropout,
        }
        return [name for name, is_used in features.items() if is_used]


def read_scores(view: View, trail: list[Node], value: View, keys: Label) -> Scores:
    """Walk along a trail from the softmax's input back to a product."""
    scale, softcap, dtype = 1.0, None, view.node.dtype
    factors: list[tuple[str, View]] = []
    steps: list[Bias | Mask] = []
    for node, source in itertools.pairwise(trail):
        n = [x.plain for x in node.inputs].index(source)
        dtype = node.dtype if node.dtype.itemsize < dtype.itemsize else dtype
        # The kernel scales first, then caps, then masks. We meet them in the opposite order.
        may_mask = not factors and softcap is None
        if view.is_move or node.is_cast:
            pass
        elif node.op == "neg":
            scale = -scale
        elif node.op == "mul" or (node.op == "div" and n == 0):
            factor = view.operand(1 - n).peeled()
            if constant := number(factor.node):
                scale = scale * constant if node.op == "mul" else scale / constant
            elif keys in factor.axes:
                raise NearMiss(node, "the scores are scaled by an array that differs from key to key")
            else:
                factors.append((node.op, factor))
        elif node.op == "tanh" and may_mask and scale > 0:
            softcap = scale
        elif (node.op == "add" or (node.op == "sub" and n == 0)) and may_mask:
            steps.insert(0, Bias(view.operand(1 - n).peeled(), scale if node.op == "add" else -scale, dtype))
        elif node.op == "select_n" and node.inputs[0].dtype == bool and may_mask:
            fill = _fill(node, node.inputs[3 - n], scale, dtype)
            steps.insert(0, Mask(list(_conditions(view.operand(0), n == 2)), fill))
        else:
            raise NearMiss(node, f"the scores go through {in_words(node)} where the kernel has no such step")
        view = view.operand(n)

    query, key, width = view.factors()
    query, key = (key, query) if keys in query.axes else (query, key)
    if keys in query.axes or not math.isfinite(scale):
        raise NearMiss(view.node, "the scores are not a scaled product of queries and keys")

    # An axis that only the queries have runs along the sequence, or along heads that share their keys.
    shared = [axis for axis in view.axes if axis is not keys and axis in key.axes + value.axes]
    own = sorted((axis for axis in view.axes if axis not in [*shared, keys]), key=lambda axis: -axis.size)
    options = [(axis, _with_bands(steps, axis, keys)) for axis in own]
    queries, steps = next((o for o in options if o[1] != steps), options[0]) if own else (None, steps)
    lead = [[axis] for axis in shared + own if axis is not queries]
    layout = [*lead, [queries] if queries else [], [keys]]

    scores = Scores(view, query, key, width, layout, scale, factors, softcap, steps)
    for bias in scores.biases:
        if bias.dtype.itemsize < 4:
            reason = f"a bias is added in {bias.dtype}, where a large one rounds the scores away; use float32"
            raise NearMiss(view.node, reason)
    return scores


def _hidden(dtype: Any) -> float:
    return max(HIDDEN, float(jnp.finfo(dtype).min) / 2)


def _fill(where: Node, fill: Node, gain: float, dtype: Any) -> float:
    """What a masked score is by the time that it reaches the softmax."""
    if (value := number(fill)) is None:
        raise NearMiss(where, "masked scores are filled with an array or a traced value, not with a number")
    with np.errstate(over="ignore"):
        value = float(np.asarray(value * gain).astype(dtype))
    if not value <= _hidden(dtype):
        raise NearMiss(where, f"masked scores become {value:g}, which may not hide them; use -jnp.inf")
    return value


def _conditions(view: View, wanted: bool, depth: int = 8) -> Iterator[tuple[View, bool]]:
    """Split "this array is `wanted`" into conditions that must all hold."""
    view = view.peeled()
    if view.op == "not":
        yield from _conditions(view.operand(), not wanted, depth)
    elif view.op == ("and" if wanted else "or") and depth:
        yield from _conditions(view.operand(0), wanted, depth - 1)
        yield from _conditions(view.operand(1), wanted, depth - 1)
    elif number(view.node) != wanted:
        yield view, wanted


def _overlap(bands: list[Band]) -> Band:
    return Band(max(b.low for b in [Band(), *bands]), min(b.high for b in [Band(), *bands]))


def _with_bands(steps: list[Bias | Mask], queries: Label, keys: Label) -> list[Bias | Mask]:
    """The steps, with a band in the place of each constant array that only describes one."""

    def band_of(view: View, inside: float, outside: tuple[float, float]) -> Band | None:
        if not view.node.is_constant or queries not in view.axes or keys not in view.axes:
            return None
        return band(view.node, view.labels.index(queries), view.labels.index(keys), inside, outside)

    def simplified(step: Bias | Mask) -> Bias | Mask:
        if isinstance(step, Mask):
            bands = {(x, wanted): band_of(x, wanted, (not wanted,) * 2) for x, wanted in step.arrays}
            arrays = [array for array in step.arrays if bands[array] is None]
            return Mask(arrays, step.fill, _overlap([found for found in bands.values() if found]))
        if step.gain == 0:
            return step
        # Adding a finite number hides a score only while its row has another one that stays visible.
        for limit in [_hidden(step.dtype), -math.inf] if len(steps) == 1 else [-math.inf]:
            ends = -math.inf / step.gain, limit / step.gain
            found = band_of(step.array, 0, (min(ends), max(ends)))
            if found and (limit == -math.inf or not found.has_empty_row(queries.size, keys.size)):
                return Mask([], -math.inf, found)
        return step

    return [simplified(step) for step in steps]
