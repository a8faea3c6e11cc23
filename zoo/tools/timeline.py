"""A model of when a launch loads, computes and stores, with and without double buffering.

The chip has one arithmetic unit at its peak speed, and one path to memory at its full bandwidth, which
loads and stores share in the order in which they were started. Nothing else costs time. The order is
that of Pallas's TPU pipeline (`pltpu.emit_pipeline`): an input block is loaded only when it differs from
that of the step before, and an output block is stored when the grid moves on from it.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from zoo.tools.drawing.operands import require_steps
from zoo.tools.launches.costs import Launch
from zoo.tools.roofline import Roofline
from zoo.tools.tables import Tabular, duration

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """When each step loads, computes and stores. Each is [steps, 2]: a start and an end, in seconds."""

    load: np.ndarray
    compute: np.ndarray
    store: np.ndarray

    @property
    def seconds(self) -> float:
        return float(self.store.max())


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Timeline(Tabular):
    """The modelled schedules of a launch: `single` has one buffer for each operand, and `double` two."""

    kernel: str
    roofline: Roofline
    single: Schedule
    double: Schedule

    def schedules(self) -> list[tuple[str, Schedule]]:
        return [("one buffer", self.single), ("double buffering", self.double)]

    def plot(self, steps: int = 12) -> "Figure":
        """Draw the first `steps` grid steps of both schedules."""
        from zoo.tools.plots import plot_timeline

        return plot_timeline(self, steps)

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        def busy(schedule: Schedule, *lanes: np.ndarray) -> str:
            return f"{sum(np.diff(lane).sum() for lane in lanes) / (schedule.seconds or 1):.0%}"

        rows = [
            [title, duration(s.seconds), busy(s, s.compute), busy(s, s.load, s.store)]
            for title, s in self.schedules()
        ]
        return ["schedule", "modelled time", "arithmetic busy", "memory busy"], rows

    def _notes(self) -> Sequence[str]:
        return [f"A model of {self.kernel} on {self.roofline.name}, not a measurement."]


def model_timeline(launch: Launch, roofline: Roofline) -> Timeline:
    steps = require_steps(launch.grid)
    loads, stores = np.zeros(steps), np.zeros(steps)
    for block in launch.blocks:
        lane = stores if block.is_output else loads
        lane += launch.moves(block) * (block.bytes / roofline.bytes_per_second)
    computes = launch.step_flops / roofline.flops_per_second
    return Timeline(
        launch.name, roofline, _one_buffer(loads, computes, stores), _two_buffers(loads, computes, stores)
    )


def _one_buffer(loads: np.ndarray, computes: np.ndarray, stores: np.ndarray) -> Schedule:
    """Each thing waits for the one before it."""
    lengths = np.stack([loads, computes, stores], axis=1)
    ends = lengths.cumsum().reshape(lengths.shape)
    return Schedule(*np.stack([ends - lengths, ends], axis=-1).swapaxes(0, 1))


def _two_buffers(loads: np.ndarray, computes: np.ndarray, stores: np.ndarray) -> Schedule:
    """A step starts the next step's load, computes, starts its store, and waits for the store before."""
    load, compute, store = np.zeros((3, len(loads), 2))
    now = memory_free = 0.0

    def start_copy(seconds: float) -> tuple[float, float]:
        nonlocal memory_free
        if not seconds:
            return now, now
        start = max(now, memory_free)
        memory_free = start + seconds
        return start, memory_free

    load[0] = start_copy(loads[0])
    for step in range(len(loads)):
        if step + 1 < len(loads):
            load[step + 1] = start_copy(loads[step + 1])
        start = max(now, load[step, 1])
        now = start + computes[step]
        compute[step] = start, now
        store[step] = start_copy(stores[step])
        if step:
            now = max(now, store[step - 1, 1])
    return Schedule(load, compute, store)
