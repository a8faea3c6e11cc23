"""A roofline, with pieces of work placed on it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from zoo.tools.drawing.operands import BLUE, GREEN, INK, ORANGE, RED
from zoo.tools.plots.picture import Picture
from zoo.tools.tables import metric

_MOST_POINTS = 12


def plot_roofline(roofline: Any, work: Mapping[str, Sequence[float]]) -> Figure:
    """Draw the two roofs, and a mark for each `(flops, bytes)` or `(flops, bytes, seconds)`.

    Work that was timed is a filled mark at the speed that it reached. Other work is a hollow mark on the
    roof, at the most that it could reach. The first twelve are drawn.
    """
    for name, numbers in work.items():
        if len(numbers) not in (2, 3) or not all(0 <= n < math.inf for n in numbers) or 0 in numbers[2:]:
            raise ValueError(
                "Work is (flops, bytes) or (flops, bytes, seconds), with a time above 0 and no negative "
                f"number, but {name!r} is {numbers!r}."
            )
    height = max(4, 1 + 0.36 * min(len(work), _MOST_POINTS))  # for the legend
    figure = Picture(figsize=(8.2, height), layout="constrained", facecolor="white")
    axes = figure.subplots()
    looks = zip(itertools.cycle([BLUE, ORANGE, GREEN, RED]), itertools.cycle("os^"), strict=False)
    marks, labels, intensities = [], [], [roofline.ridge]
    for name, (flops, moved, *timed) in itertools.islice(work.items(), _MOST_POINTS):
        if not flops or not moved:  # a logarithmic axis has no 0
            marks += axes.plot([], [], " ")
            labels.append(f"{name}\n(no {'bytes' if flops else 'arithmetic'}: not drawn)")
            continue
        colour, marker = next(looks)
        intensity, allowed = flops / moved, flops / roofline.seconds(flops, moved)
        speed = flops / timed[0] if timed else allowed
        axes.vlines(intensity, speed, allowed, color=colour, linewidth=0.8, linestyle=":")
        marks += axes.plot(
            intensity, speed, marker, color=colour, mfc=colour if timed else "white", ms=8, mew=1.8, zorder=3
        )
        labels.append(name)
        intensities.append(intensity)

    x = np.array([min(*intensities, roofline.ridge / 10) / 3, roofline.ridge, max(intensities) * 8])
    axes.plot(x, np.minimum(x * roofline.bytes_per_second, roofline.flops_per_second), color=INK)
    axes.set(xscale="log", yscale="log", xlim=(x[0], x[-1]), xlabel="FLOPs per byte", ylabel="FLOP/s")
    axes.axvspan(x[0], roofline.ridge, color=INK, alpha=0.05, linewidth=0)
    axes.set_ylim(top=max(axes.get_ylim()[1], 3 * roofline.flops_per_second))
    for align, at, text in (
        ("left", 0.02, f"memory-bound: {metric(roofline.bytes_per_second, 'B/s')}"),
        ("right", 0.98, f"compute-bound: {metric(roofline.flops_per_second, 'FLOP/s')}"),
    ):
        axes.text(at, 0.97, text, transform=axes.transAxes, ha=align, va="top", fontsize=9, color=INK)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: metric(value)))
        axis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"Roofline of {roofline.name}", fontsize=11, color=INK, parse_math=False)
    if marks:
        title = "filled: measured\nhollow: the most possible"
        title += f"\nthe first {_MOST_POINTS} of {len(work)}" if len(work) > _MOST_POINTS else ""
        legend = figure.legend(
            marks, labels, loc="outside right upper", frameon=False, fontsize=8, title=title, title_fontsize=8
        )
        for label in legend.get_texts():
            label.set_parse_math(False)
    return figure
