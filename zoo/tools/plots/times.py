"""Bars of measured time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from zoo.core.arguments import whole_number
from zoo.tools.drawing.operands import BLUE, INK, ORANGE, TILE
from zoo.tools.plots.picture import Picture
from zoo.tools.tables import duration


def plot_times(times: Mapping[str, Sequence[float]]) -> Figure:
    """Draw each contender's median as a bar, and every run as a dot, from its times in seconds."""
    if not times or not all(map(len, times.values())):
        raise ValueError(f"times must hold at least one run of each contender, but got {times!r}.")
    figure = Picture(figsize=(6.8, 1 + 0.5 * len(times)), layout="constrained", facecolor="white")
    axes = figure.subplots()
    labels = []
    for row, (name, seconds) in enumerate(times.items()):
        runs = 1000 * np.asarray(seconds)
        axes.barh(row, np.median(runs), height=0.6, color=BLUE, alpha=0.45)
        axes.plot(runs, row + np.linspace(-0.2, 0.2, len(runs)), ".", color=INK, markersize=4)
        labels.append(f"{name}\n{np.median(runs):.2f} ms")
    axes.set_yticks(range(len(times)), labels, parse_math=False)
    axes.set(xlabel="milliseconds on this machine (bar: median, dots: single runs)", xlim=(0, None))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_profile(profile: Any, rows: int = 12) -> Figure:
    """Draw a bar for each of the slowest rows, with the time that the roofline allows inside it."""
    shown, rest = profile.rows[: whole_number("rows", rows, least=1)], profile.rows[rows:]
    bars = [(f"{r.name}\n{r.source}".strip(), r.seconds, BLUE if r.is_kernel else ORANGE) for r in shown]
    if rest:
        bars.append((f"{len(rest)} more", sum(row.seconds for row in rest), TILE))

    figure = Picture(figsize=(7.4, 1.5 + 0.42 * len(bars)), layout="constrained", facecolor="white")
    axes = figure.subplots()
    for y, (_, seconds, colour) in enumerate(bars):
        bar = axes.barh(y, 1000 * seconds, height=0.64, color=colour)
        axes.bar_label(bar, [f"{seconds / profile.parts_seconds:.0%}"], padding=4, fontsize=9, color=INK)
    for y, row in enumerate(shown):
        axes.barh(y, 1000 * row.seconds * min(row.roofline_fraction, 1), height=0.16, color=INK)
    axes.set_yticks(range(len(bars)), [label for label, _, _ in bars], fontsize=8.5, parse_math=False)
    axes.set_xlabel("milliseconds, each part timed on its own")
    axes.margins(x=0.08, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    title = f"parts: {duration(profile.parts_seconds)}; the whole function: {duration(profile.seconds)}"
    axes.set_title(title, fontsize=11, color=INK)
    key = {"Pallas kernel": BLUE, "plain JAX": ORANGE, "least time that the roofline allows": INK}
    handles = [Patch(color=colour, label=label) for label, colour in key.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure
