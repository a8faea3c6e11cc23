"""A map of the wrong elements in a kernel's output."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from zoo.tools.drawing.operands import INK, MOST_OUTLINES, RED, plane
from zoo.tools.plots.picture import Picture
from zoo.tools.tolerance import compare


def plot_errors(got: Any, expected: Any, tile: Sequence[int] | None = None) -> Figure:
    """Draw where an array differs from its reference by more than `zoo.check` allows.

    Of an array with more than two axes, the matrix with the most wrong elements is drawn.

    Args:
        got: A kernel's output.
        expected: The reference's.
        tile: The output's block shape, to draw the tile edges.
    """
    comparison = compare("the output", got, expected)
    if not comparison.error.size:
        raise ValueError(
            f"An array needs at least one element to be drawn, but got shape {comparison.error.shape}."
        )
    rows, columns = plane(comparison.error.shape)
    wrong = (comparison.error > 1).reshape(-1, rows, columns)
    is_nan = np.isnan(comparison.got.astype(np.float64)).reshape(wrong.shape)
    worst = wrong.sum(axis=(1, 2)).argmax()
    kinds = {"right": "#DDE3E9", "wrong": RED, "NaN: never written, or padding": INK}

    figure = Picture(figsize=(5.6, 3.4), layout="constrained", facecolor="white")
    axes = figure.subplots()
    axes.imshow(
        wrong[worst] * (1 + is_nan[worst]),
        cmap=ListedColormap(list(kinds.values())),
        vmin=0,
        vmax=2,
        extent=(0, columns, rows, 0),
        aspect=min(max(rows / columns, 0.15), 3) * columns / rows,
        interpolation="nearest",
    )
    if tile is not None:
        for size, length, axis in zip((rows, columns), plane(tile), (axes.yaxis, axes.xaxis), strict=True):
            if size / length <= MOST_OUTLINES:
                edges = range(0, size, length)
                axis.set_ticks(edges[:: math.ceil(len(edges) / 8)])
                axis.set_ticks(edges, minor=True)
                axis.grid(which="both", color="white", linewidth=1)
    axes.set(xlabel="column", ylabel="row")
    axes.set_title(f"{wrong.sum():,} of {wrong.size:,} elements are wrong", fontsize=11, color=INK)
    key = [Patch(color=colour, label=kind) for kind, colour in kinds.items()]
    figure.legend(handles=key, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure
