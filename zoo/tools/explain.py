"""`zoo.explain`: what each kernel launch in a function reads, holds and computes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from zoo.core import arguments
from zoo.core.config import PLATFORMS
from zoo.core.target import current_target
from zoo.tools.drawing.steps import Steps, step_through
from zoo.tools.launches.costs import Block, Launch, describe_launch
from zoo.tools.launches.tracing import launches_in
from zoo.tools.roofline import Roofline, given_or_measured
from zoo.tools.tables import Tabular, metric, shape_text
from zoo.tools.timeline import Timeline, model_timeline

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Explanation(Tabular):
    """The launches of a function, in order. It prints as a table.

    A method that shows one launch takes its number or its kernel's name as `launch`, by default the first.
    `names` are titles for its operands, inputs first. By default they are the names of the kernel's refs.
    """

    launches: tuple[Launch, ...]

    @property
    def bytes_moved(self) -> int:
        return sum(launch.bytes_moved * launch.repeats for launch in self.launches)

    @property
    def on_chip_bytes(self) -> int:
        """The most that any launch holds."""
        return max((launch.on_chip_bytes for launch in self.launches), default=0)

    @property
    def flops(self) -> int:
        return sum(launch.flops * launch.repeats for launch in self.launches)

    def plot(
        self,
        step: int | Sequence[int] | None = None,
        *,
        launch: int | str = 0,
        names: Sequence[str] | None = None,
    ) -> "Figure":
        """Draw the tiles of one step: a position in the grid, or a number. By default the middle one."""
        from zoo.tools.plots import plot_tiles

        return plot_tiles(self._launch(launch), step, names=names)

    def steps(self, *, launch: int | str = 0, names: Sequence[str] | None = None, start: int = 0) -> Steps:
        """Step through the grid, in a notebook or a browser. It holds up to 64 steps, from `start` on."""
        return step_through(self._launch(launch), names, start)

    def timeline(self, roofline: Roofline | None = None, *, launch: int | str = 0) -> Timeline:
        """Model the loads, arithmetic and stores on a chip, by default with this machine's roofline."""
        return model_timeline(self._launch(launch), given_or_measured(roofline))

    def plot_roofline(self, roofline: Roofline | None = None) -> "Figure":
        """Place each launch on a roofline, by default this machine's, at its FLOPs per byte moved."""
        work: dict[str, tuple[int, int]] = {}
        for n, launch in enumerate(self.launches):
            cost = launch.flops, launch.bytes_moved
            if work.setdefault(launch.name, cost) != cost and cost not in work.values():
                work[f"{launch.name}, launch {n}"] = cost
        return given_or_measured(roofline).plot(work)

    def plot_errors(self, got: Any, expected: Any) -> "Figure":
        """Draw where an output differs from its reference, with the edges of the tiles that wrote it."""
        from zoo.tools.plots import plot_errors

        block = self.writer_of(np.shape(got))
        if block is None or np.shape(got) != np.shape(expected):
            return plot_errors(got, expected)
        got, expected = (np.reshape(x, block.array_shape) for x in (got, expected))
        return plot_errors(got, expected, block.shape)

    def writer_of(self, shape: tuple[int, ...]) -> Block | None:
        """The last output of a launch that has this shape, or else one that could be reshaped to it."""
        outputs = [block for launch in reversed(self.launches) for block in launch.blocks if block.is_output]
        same_size = [block for block in outputs if math.prod(block.array_shape) == math.prod(shape)]
        return min(same_size, key=lambda block: block.array_shape != shape, default=None)

    def _launch(self, which: int | str) -> Launch:
        if not self.launches:
            raise ValueError("The function launches no kernel, so it has no grid to show.")
        for n, launch in enumerate(self.launches):
            if which in (n, n - len(self.launches), launch.name):
                return launch
        known = ", ".join(dict.fromkeys(launch.name for launch in self.launches))
        raise ValueError(
            f"launch must be a number below {len(self.launches)} or one of {known}, but got {which!r}."
        )

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        def blocks(launch: Launch) -> str:
            lines = [
                f"{'out' if b.is_output else 'in '} {shape_text(b.shape)} of {shape_text(b.array_shape)}"
                for b in launch.blocks
            ]
            return "\n".join(lines)

        rows = [
            [
                launch.name + (f" ({launch.repeats} times)" if launch.repeats != 1 else ""),
                shape_text(launch.grid or (1,)),
                blocks(launch),
                metric(launch.bytes_moved, "B"),
                metric(launch.on_chip_bytes, "B"),
                metric(launch.flops),
                launch.backend,
            ]
            for launch in self.launches
        ]
        header = ["kernel", "grid", "blocks", "bytes moved", "on-chip bytes", "FLOPs", "back end"]
        return header, rows or [["no kernel is launched"] + [""] * 6]

    def _notes(self) -> Sequence[str]:
        notes = [f"{x.name} is not native, because {x.reason}." for x in self.launches if x.reason]
        return list(dict.fromkeys(notes))


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None) -> Explanation:
    """Describe each kernel that `fn(*args)` launches, without running it.

    The figures are counted from the launch's real grid, index maps and body.

    The result prints as a table, and draws itself with `plot`, `steps`, `timeline`, `plot_roofline` and
    `plot_errors`.

    Args:
        fn: Any JAX function that launches kernels, through the zoo or through `pl.pallas_call`.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand for an array.
        platform: Whose tiles the zoo's operators use: `"cpu"`, `"tpu"` or `"gpu"`. By default this machine's.

    Examples:
        >>> x = jnp.ones((1024, 1024))
        >>> launch = zoo.explain(zoo.matmul, x, x, platform="tpu").launches[0]
        >>> launch.grid, launch.blocks[0].shape, launch.bytes_moved
        ((2, 2, 2), (512, 512), 20971520)
    """
    platform = current_target().platform if platform is None else platform
    arguments.one_of("platform", platform, PLATFORMS)
    return Explanation(tuple(describe_launch(found, platform) for found in launches_in(fn, args, platform)))
