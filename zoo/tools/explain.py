"""`zoo.explain`: what each kernel launch in a function reads, holds and computes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.experimental import pallas as pl

from zoo.backends.kernel import Kernel, block_shape
from zoo.backends.lowering import AUTO, NATIVE, ON_CPU, RUNNER, TRITON, TRITON_INTERPRETER, why_not_native
from zoo.core import arguments
from zoo.core.target import PLATFORMS, current_target
from zoo.tools.roofline import Roofline, given_or_measured
from zoo.tools.steps import Steps, step_through
from zoo.tools.tables import Tabular, metric, sides
from zoo.tools.timeline import Timeline, model_timeline
from zoo.tools.tracing import Found, follow, launches_in, over_grid

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """One operand of a launch.

    Attributes:
        is_output: Whether the kernel produces it.
        array_shape: The shape of the whole array.
        shape: The shape of its block, with 1 for a squeezed side.
        dtype: Its type.
        starts: [steps, sides]: where the block begins at each grid step. None if that depends on values
            that only running the function would give.
        transfers: How often the block moves. One that stays where it is between two steps does not.
    """

    is_output: bool
    array_shape: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    starts: np.ndarray | None
    transfers: int

    @property
    def bytes(self) -> int:
        """The size of one block."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    """One kernel launch.

    Attributes:
        name: The kernel's name.
        grid: The number of steps along each axis.
        blocks: The inputs, then the outputs.
        bytes_moved: Between memory and the chip, counting a ragged block as whole.
        on_chip_bytes: One block of each operand, and the scratch. Double buffering needs the blocks twice,
            and the kernel's own temporaries come on top.
        flops: Floating-point operations on whole blocks. An exponential or a maximum counts as one.
        repeats: How often a `scan` around the launch runs it. The figures above are for once.
        step_flops: [steps]: how `flops` is spread over the grid steps, in running order.
        backend: What runs it. On a CPU: "native", "runner", "interpreter", "simulator", "Triton's
            interpreter", or "none" if the launch would raise. Otherwise "Mosaic" or "Triton".
        reason: Why that is not "native", on a CPU.
    """

    name: str
    grid: tuple[int, ...]
    blocks: tuple[Block, ...]
    bytes_moved: int
    on_chip_bytes: int
    flops: int
    repeats: int
    step_flops: np.ndarray = dataclasses.field(repr=False)
    backend: str = ""
    reason: str = ""

    def moves(self, block: Block) -> np.ndarray:
        """[steps]: whether an input block is loaded before each step, or an output block stored after it."""
        moves = np.ones(math.prod(self.grid), bool)
        if block.starts is not None:
            changes = (block.starts[1:] != block.starts[:-1]).any(axis=1)
            moves[slice(-1) if block.is_output else slice(1, None)] = changes
        return moves


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Explanation(Tabular):
    """The launches of a function, in order. It prints as a table.

    A method that shows one launch takes its number or its kernel's name as `launch`, by default the first.
    `names` are titles for its operands, inputs first.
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
                f"{'out' if b.is_output else 'in '} {sides(b.shape)} of {sides(b.array_shape)}"
                for b in launch.blocks
            ]
            return "\n".join(lines)

        rows = [
            [
                launch.name + (f" ({launch.repeats} times)" if launch.repeats != 1 else ""),
                sides(launch.grid or (1,)),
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


def _back_end(params: dict[str, Any], platform: str) -> tuple[str, str]:
    """What would run a launch and, on a CPU, why the native back end would not."""
    mark, target = params["interpret"], current_target()
    if mark in ON_CPU and (target.platform == platform or platform != "cpu"):
        mark = (
            target.interpret if target.platform == platform else False
        )  # what it is when it is not traced here
    if mark in (AUTO, NATIVE):
        reason = why_not_native(Kernel(params))
        return ("native", "") if not reason else ("runner" if mark == AUTO else "none", reason)
    if mark and mark != TRITON:
        names = {RUNNER: "runner", True: "interpreter", TRITON_INTERPRETER: "Triton's interpreter"}
        return names.get(mark, "simulator"), "it was asked for"
    if platform == "cpu":
        return "none", "it is not launched with `zoo.pallas_call`"
    return {"tpu": "Mosaic", "gpu": "Triton"}[platform], ""


def describe_launch(found: Found, platform: str) -> Launch:
    backend, reason = _back_end(found.params, platform)
    kernel, mapping, name = found.params["jaxpr"], found.params["grid_mapping"], Kernel(found.params).name
    operands = iter(found.operands)
    sizes = [size if isinstance(size, int) else next(operands) for size in mapping.grid]
    if any(size is None for size in sizes):
        raise ValueError(
            f"The grid of {name} depends on a value that is not known before it runs. Pass real arrays."
        )
    grid = tuple(int(size) for size in sizes)
    scalars = [next(operands) for _ in range(mapping.num_index_operands)]
    terms: list[int] = []

    def at_step(ids: list[Any]) -> Any:
        indices = [follow(m.index_map_jaxpr, [*ids, *scalars], ids)[0] for m in mapping.block_mappings]
        own_ids = [i for axis, i in enumerate(ids) if axis not in mapping.vmapped_dims]
        _, counted = follow(kernel, scalars + [None] * (len(kernel.invars) - len(scalars)), own_ids)
        terms.extend(flops for flops, _ in counted)
        return indices, [often for _, often in counted]

    indices, often = over_grid(at_step, grid)
    blocks = tuple(
        _block(m, index, math.prod(grid), is_output=n >= mapping.num_inputs)
        for n, (m, index) in enumerate(zip(mapping.block_mappings, indices, strict=True))
    )
    scratch = sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in mapping.scratch_avals)
    step_flops = np.zeros(math.prod(grid), np.int64)
    for flops, times in zip(terms, jax.device_get(often), strict=True):
        step_flops += flops * times.astype(np.int64)
    return Launch(
        name=name,
        grid=grid,
        blocks=blocks,
        bytes_moved=sum(block.bytes * block.transfers for block in blocks),
        on_chip_bytes=sum(block.bytes for block in blocks) + scratch,
        flops=int(step_flops.sum()),
        repeats=found.repeats,
        step_flops=step_flops,
        backend=backend,
        reason=reason,
    )


def _block(mapping: Any, index: Sequence[Any], steps: int, *, is_output: bool) -> Block:
    shape, array = block_shape(mapping), mapping.array_aval
    starts, transfers = None, steps
    if all(i is not None for i in index):
        strides = [
            1 if isinstance(side, pl.Element) else n
            for side, n in zip(mapping.block_shape, shape, strict=True)
        ]
        before = [side.padding[0] if isinstance(side, pl.Element) else 0 for side in mapping.block_shape]
        starts = np.array(index, np.int64).reshape(len(shape), steps).T * np.array(strides, np.int64)
        starts -= np.array(before, np.int64)
        transfers = min(steps, 1) + int((starts[1:] != starts[:-1]).any(axis=1).sum())
    return Block(is_output, array.shape, shape, np.dtype(array.dtype), starts, transfers)
