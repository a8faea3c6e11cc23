"""What the pictures of a launch share: the colours, and where an operand's tiles lie on a page."""

import math
import numbers
import re
from collections.abc import Sequence

import numpy as np

from zoo.tools.launches.costs import Block, Launch

# From Okabe and Ito's palette, whose colours stay distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
INK, TILE = "#333333", "#8FA3B5"

MOST_OUTLINES = 64  # along one axis; more would merge into a solid colour


def require_steps(grid: tuple[int, ...]) -> int:
    """The number of steps in a grid."""
    if 0 in grid:
        raise ValueError(f"A grid needs at least one step to be drawn, but got {grid}.")
    return math.prod(grid)


def step_position(grid: tuple[int, ...], step: int | Sequence[int] | None) -> tuple[int, ...]:
    require_steps(grid)
    if step is None:
        return tuple(size // 2 for size in grid)
    if isinstance(step, numbers.Integral) and 0 <= int(step) < math.prod(grid):
        return tuple(int(i) for i in np.unravel_index(step, grid))
    if (
        isinstance(step, Sequence)
        and len(step) == len(grid)
        and all(i in range(n) for i, n in zip(step, grid, strict=True))
    ):
        return tuple(int(i) for i in step)
    raise ValueError(
        f"step must be a position in the grid {grid} or a number below {math.prod(grid)}, but got {step!r}."
    )


def operand_names(launch: Launch, names: Sequence[str] | None) -> Sequence[str]:
    """The given names, or else the kernel's own. An operand that the kernel only numbers is numbered."""

    def numbered(role: str, count: int) -> list[str]:
        return [role] if count == 1 else [f"{role} {n}" for n in range(count)]

    outputs = sum(block.is_output for block in launch.blocks)
    if names is None:
        roles = numbered("input", len(launch.blocks) - outputs) + numbered("output", outputs)
        return [_own_name(block.ref_name) or role for block, role in zip(launch.blocks, roles, strict=True)]
    if len(names) != len(launch.blocks):
        raise ValueError(
            f"names must have one entry for each of {len(launch.blocks)} operands, but got {names!r}."
        )
    return [str(name) for name in names]


def _own_name(ref_name: str) -> str:
    """`x_ref` is x, `refs.q` is q and `k_refs[1]` is k[1]. `refs[1]` and `in_refs[1]` name nothing."""
    name = re.sub(r"(^|_)refs?\b", "", ref_name).removeprefix(".")
    return "" if re.match(r"(in|out|args)?\[", name) else name


def plane(shape: Sequence[int]) -> tuple[int, int]:
    """The last two axes. A vector is one row."""
    rows, columns = (1, 1, *shape)[-2:]
    return rows, columns


def corners_of(block: Block) -> np.ndarray:
    """[steps, 2]: the row and column at which the block begins."""
    assert block.starts is not None
    return np.pad(block.starts, [(0, 0), (2, 0)])[:, -2:]


def extent(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last corner of an area that holds the array and every tile of it."""
    low, high = np.zeros(2, int), np.maximum(plane(block.array_shape), 1)
    if block.starts is None:
        return low, high
    corners = corners_of(block)
    return np.minimum(corners.min(axis=0), low), np.maximum(corners.max(axis=0) + plane(block.shape), high)


def tile_caption(block: Block, step: int) -> str:
    """The tile of one step, as a slice of its array."""
    if block.starts is None:
        return "the data decides which tile"
    spans = zip(block.starts[step].tolist(), block.shape, strict=True)
    return "[" + ", ".join(str(start) if n == 1 else f"{start}:{start + n}" for start, n in spans) + "]"
