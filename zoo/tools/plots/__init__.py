"""Pictures of launches and timings. They need matplotlib, so `import zoo` does not import this package."""

from zoo.backends.extras import require

require("lessons", "matplotlib")

# ruff: noqa: E402
from zoo.tools.drawing.operands import BLUE, GREEN, ORANGE, RED
from zoo.tools.plots.errors import plot_errors
from zoo.tools.plots.picture import Picture
from zoo.tools.plots.roofline import plot_roofline
from zoo.tools.plots.tiles import plot_tiles
from zoo.tools.plots.timeline import plot_timeline
from zoo.tools.plots.times import plot_profile, plot_times

__all__ = [
    "BLUE",
    "GREEN",
    "ORANGE",
    "RED",
    "Picture",
    "plot_errors",
    "plot_profile",
    "plot_roofline",
    "plot_tiles",
    "plot_timeline",
    "plot_times",
]
