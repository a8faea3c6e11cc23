"""The modelled schedules of a launch, as lanes of loads, arithmetic and stores."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from zoo.core.arguments import whole_number
from zoo.tools.drawing.operands import BLUE, GREEN, INK, ORANGE
from zoo.tools.plots.picture import Picture
from zoo.tools.tables import duration

_LANES = {"load": (BLUE, "white"), "compute": (GREEN, "white"), "store": (ORANGE, "black")}


def plot_timeline(timeline: Any, steps: int = 12) -> Figure:
    """Draw the first `steps` grid steps without and with double buffering, on one time axis."""
    total = len(timeline.single.compute)
    steps = min(whole_number("steps", steps, least=1), total)
    width = timeline.single.store[steps - 1, 1] or 1e-9

    figure = Picture(figsize=(8.2, 3.9), layout="constrained", facecolor="white")
    for axes, (title, schedule) in zip(figure.subplots(2, sharex=True), timeline.schedules(), strict=True):
        for y, (lane, (colour, ink)) in enumerate(_LANES.items()):
            spans = getattr(schedule, lane)[:steps]
            busy = [(step, start, end - start) for step, (start, end) in enumerate(spans) if end > start]
            for step, start, length in busy:
                # A white edge parts neighbours, but would hide a bar that is hardly a pixel wide.
                edge = "white" if length > width / 200 else colour
                axes.barh(y, length, left=start, height=0.75, color=colour, edgecolor=edge, linewidth=0.7)
                if length > width / 90 * len(str(step)):
                    axes.text(start + length / 2, y, step, ha="center", va="center", fontsize=8, color=ink)
        axes.set_yticks(range(len(_LANES)), list(_LANES))
        axes.set(ylim=(len(_LANES) - 0.4, -0.6), xlim=(0, width * 1.01))
        axes.set_title(f"{title}: {duration(schedule.seconds)} in all", loc="left", fontsize=10, color=INK)
        axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: duration(seconds)))
    shown = f"the first {steps} of {total:,} steps" if steps < total else "every step"
    axes.set_xlabel(f"modelled time, {shown}; a number is a grid step")
    title = f"A model, not a measurement: {timeline.kernel} on {timeline.roofline.name}"
    figure.suptitle(title, fontsize=11, color=INK, parse_math=False)
    return figure
