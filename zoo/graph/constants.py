"""Values that do not depend on the function's arguments, such as a scale or a causal mask.

There are many ways to write a triangle. So we do not read how a mask was written: we work out its elements,
some rows at a time, and look at their shape.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from zoo.graph.formulas import FORMULAS
from zoo.graph.nodes import Node

_ELEMENTS_AT_A_TIME = 2**21


def sample(node: Node, index: Sequence[Any]) -> np.ndarray:
    """`value[index]` of a constant node, without the rest of it. The indices broadcast together."""
    index = [0 if size == 1 else i for size, i in zip(node.shape, index, strict=False)]
    params = node.params
    if node.op == "constant":
        values = np.asarray(node.value)[tuple(index)]
    elif node.op == "iota":
        values = index[params["dimension"]]
    elif node.op == "broadcast_in_dim":
        values = sample(node.inputs[0], [index[d] for d in params["broadcast_dimensions"]])
    elif node.op == "transpose":
        values = sample(node.inputs[0], [index[d] for d in np.argsort(params["permutation"])])
    elif node.op == "slice":
        steps = zip(params["start_indices"], params["strides"] or [1] * len(index), index, strict=True)
        values = sample(node.inputs[0], [start + stride * i for start, stride, i in steps])
    elif node.op in ("reshape", "squeeze"):
        flat = sum(i * math.prod(node.shape[d + 1 :]) for d, i in enumerate(index))
        values = sample(node.inputs[0], np.unravel_index(flat, node.inputs[0].shape))
    else:
        operands = [sample(x, index) for x in node.inputs] + ([params["y"]] if "y" in params else [])
        with np.errstate(all="ignore"):
            values = FORMULAS[node.op](*operands) if node.op in FORMULAS else operands[0]
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(node.dtype, copy=False)


def number(node: Node) -> float | None:
    """The one number that a node holds everywhere, if that is known."""
    return float(sample(node, [0] * len(node.shape))) if node.is_constant and _is_uniform(node) else None


def _is_uniform(node: Node) -> bool:
    if node.size <= 1 or not node.inputs:
        return node.size == 1
    return all(map(_is_uniform, node.inputs))


class Band(NamedTuple):
    """The elements of a matrix with low ≤ column − row ≤ high. A causal mask is `Band(high=0)`."""

    low: float = -math.inf
    high: float = math.inf

    def holds(self, rows: Any, columns: Any) -> Any:
        bounds = [columns >= rows + int(self.low)] if self.low > -math.inf else []
        bounds += [columns <= rows + int(self.high)] if self.high < math.inf else []
        return bounds[0] & bounds[-1] if bounds else np.True_

    def has_empty_row(self, rows: int, columns: int) -> bool:
        return self.high < 0 or self.low > min(self.high, columns - rows)


def band(
    node: Node, row_dim: int, column_dim: int, inside: float, outside: tuple[float, float]
) -> Band | None:
    """The band, if there is one, where a constant equals `inside`, with all else in the range `outside`."""
    key = ("band", row_dim, column_dim, inside, outside)
    if key not in node.cache:  # every layer of a model asks about the same mask
        node.cache[key] = _band(node, row_dim, column_dim, inside, outside)
    return node.cache[key]


def _band(
    node: Node, row_dim: int, column_dim: int, inside: float, outside: tuple[float, float]
) -> Band | None:
    height, width = node.shape[row_dim], node.shape[column_dim]

    # The first column, from the bottom up, and then the first row meet each diagonal once.
    diagonals = np.arange(1 - height, width)
    index: list[Any] = [0] * len(node.shape)
    index[row_dim], index[column_dim] = np.maximum(-diagonals, 0), np.maximum(diagonals, 0)
    found = diagonals[np.broadcast_to(sample(node, index) == inside, diagonals.shape)].tolist()
    if not found:
        return None
    guess = Band(
        found[0] if found[0] > 1 - height else -math.inf, found[-1] if found[-1] < width - 1 else math.inf
    )

    index = list(np.indices(node.shape, np.int32, sparse=True))
    for rows in np.array_split(index[row_dim], min(height, 1 + node.size // _ELEMENTS_AT_A_TIME), row_dim):
        index[row_dim] = rows
        values = sample(node, index)
        values = values.astype(np.float32) if node.is_float else values
        is_outside = (values >= outside[0]) & (values <= outside[1])
        if not np.where(guess.holds(rows, index[column_dim]), values == inside, is_outside).all():
            return None
    return guess
