"""A still of one grid step: the tiles that it reads and writes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from zoo.tools.drawing.operands import (
    BLUE,
    INK,
    MOST_OUTLINES,
    ORANGE,
    TILE,
    corners_of,
    extent,
    operand_names,
    plane,
    step_position,
    tile_caption,
)
from zoo.tools.launches.costs import Block, Launch
from zoo.tools.plots.picture import Picture
from zoo.tools.tables import shape_text

_PANELS_IN_A_ROW = 4
_PANEL_INCHES = 2.2
_TEXT_INCHES = 1.25  # three lines above a panel and two below


def plot_tiles(
    launch: Launch, step: int | Sequence[int] | None = None, *, names: Sequence[str] | None = None
) -> Figure:
    """Draw each operand as its tiles, and colour the ones that one grid step reads and writes.

    An operand is drawn by its last two axes, and the slice under it gives the others. Long axes are
    shortened, but axes of equal size get equal length. A part that no step visits stays white.
    In a reduction, all the steps that contribute to an output tile count as writing it.

    Args:
        launch: One of `zoo.explain(fn, *args).launches`.
        step: A position in the grid, or the number of a step in running order. By default the middle one.
        names: A title for each operand, inputs first. By default, the names of the kernel's refs.
    """
    position = step_position(launch.grid, step)
    number = int(np.ravel_multi_index(position, launch.grid)) if position else 0
    names = operand_names(launch, names)

    # Each panel is a box of a size in inches, with room above for its title and below for its slice.
    longest = max(1, *(n for block in launch.blocks for n in plane(block.array_shape)))
    if all(plane(block.array_shape)[0] == 1 for block in launch.blocks):
        columns, inches = 1, 3 * _PANEL_INCHES  # strips read best one above another
    else:
        rows = math.ceil(len(launch.blocks) / _PANELS_IN_A_ROW)
        columns, inches = math.ceil(len(launch.blocks) / rows), _PANEL_INCHES
    boxes = [
        [0.3 if n == 1 else max(0.5, inches * math.sqrt(n / longest)) for n in plane(block.array_shape)]
        for block in launch.blocks
    ]
    rows = math.ceil(len(boxes) / columns)
    cell_width = inches + 0.4
    row_heights = [
        max(tall for tall, _ in boxes[row * columns :][:columns]) + _TEXT_INCHES for row in range(rows)
    ]
    width, height = max(columns * cell_width, 6.4), sum(row_heights) + 0.8
    figure = Picture(figsize=(width, height), facecolor="white")
    for n, (block, name, (tall, wide)) in enumerate(zip(launch.blocks, names, boxes, strict=True)):
        x = width / 2 + (n % columns - (columns - 1) / 2) * cell_width - wide / 2
        y = height - 1.15 - sum(row_heights[: n // columns]) - tall
        axes = figure.add_axes((x / width, y / height, wide / width, tall / height))
        _draw_operand(axes, block, name, number)

    where = f"step {position} of grid {launch.grid}" if position else "one step, no grid"
    figure.suptitle(f"{launch.name}: {where}", y=1 - 0.08 / height, fontsize=11, color=INK, parse_math=False)
    key = [
        Patch(color=BLUE, label="read by this step"),
        Patch(color=ORANGE, label="written by this step"),
        Patch(color=TILE, alpha=0.3, label="other steps"),
    ]
    if any(_overhangs(block) for block in launch.blocks):
        key.append(Patch(facecolor="white", edgecolor=TILE, hatch="////", label="beyond the edge"))
    figure.legend(
        handles=key, loc="lower center", ncols=len(key), frameon=False, fontsize=9, columnspacing=1.2
    )
    return figure


def _overhangs(block: Block) -> bool:
    if block.starts is None:
        return False
    corners = corners_of(block)
    return bool((corners < 0).any() or (corners + plane(block.shape) > plane(block.array_shape)).any())


def _draw_operand(axes: Axes, block: Block, name: str, step: int) -> None:
    size, tile = np.array(plane(block.array_shape)), np.array(plane(block.shape))
    axes.set_title(
        f"{name}\n{shape_text(block.array_shape)}\ntiles of {shape_text(block.shape)}",
        fontsize=10,
        color=INK,
        parse_math=False,
    )
    axes.set(xticks=[], yticks=[], frame_on=False)
    low, high = extent(block)
    caption = tile_caption(block, step)
    if block.starts is None:
        axes.add_patch(_box(low, size, facecolor=TILE, alpha=0.3))
    else:
        corners = np.unique(corners_of(block), axis=0)
        counts = [len(np.unique(starts)) for starts in corners.T]
        _draw_tiles(axes, corners, counts, tile)
        caption += _crowding(*counts)
        if _overhangs(block):
            _hatch_outside(axes, size, low, high)
        colour = ORANGE if block.is_output else BLUE
        # The outline keeps a tile visible when it is thinner than a pixel.
        current = _box(
            corners_of(block)[step], tile, facecolor=colour, edgecolor=colour, linewidth=1.5, zorder=2
        )
        axes.add_patch(current)
    axes.add_patch(_box(np.zeros(2), size, fill=False, edgecolor=INK, linewidth=1.2, zorder=4))
    axes.set(xlim=(low[1], high[1]), ylim=(high[0], low[0]))
    axes.set_xlabel(caption, fontsize=9, color=INK)


def _crowding(down: int, across: int) -> str:
    """A line that counts the tiles, where there are too many to outline."""
    notes = [f"{n} tiles {way}" for n, way in ((down, "down"), (across, "across")) if n > MOST_OUTLINES]
    return "\n" + ", ".join(notes) if notes else ""


def _draw_tiles(axes: Axes, corners: np.ndarray, counts: list[int], tile: np.ndarray) -> None:
    """Translucent tiles, so that the places where they overlap are darker."""
    outline = np.array([[0, 0], [0, 1], [1, 1], [1, 0]]) * tile
    polygons = (corners[:, None] + outline)[..., ::-1]
    # As an image, a million tiles make no larger a file than ten.
    crowded = max(counts) > MOST_OUTLINES
    axes.add_collection(
        PolyCollection(
            list(polygons), facecolor=TILE, alpha=0.3, linewidth=0, antialiased=False, rasterized=crowded
        )
    )
    if not crowded:
        axes.add_collection(PolyCollection(list(polygons), facecolor="none", edgecolor=TILE, linewidth=0.7))
        return
    for dim, line in enumerate((axes.axhline, axes.axvline)):
        if counts[dim] <= MOST_OUTLINES:
            for start in np.unique(corners[:, dim]):
                line(start, color=TILE, linewidth=0.7, zorder=1)


def _hatch_outside(axes: Axes, size: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    for dim in range(2):
        for start, stop in ((low[dim], 0), (size[dim], high[dim])):
            corner, lengths = low.astype(float), (high - low).astype(float)
            corner[dim], lengths[dim] = start, stop - start
            style = {"facecolor": (1, 1, 1, 0.6), "edgecolor": TILE, "hatch": "////", "linewidth": 0}
            axes.add_patch(_box(corner, lengths, zorder=3, **style))


def _box(corner: np.ndarray, lengths: np.ndarray, **style: Any) -> Rectangle:
    return Rectangle((corner[1], corner[0]), lengths[1], lengths[0], clip_on=False, **style)
