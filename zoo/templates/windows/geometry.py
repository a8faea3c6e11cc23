"""The geometry of a sliding window. All of it is known before the kernel is built.

Each element of a window is a *tap*. Along one axis, output `o` reads through tap `t` the input at

    o × stride + t × dilation − padding

Going *backward*, each output would add to all the inputs of its window, and two tiles would race for the
inputs that they share. So each input gathers instead. With a stride of 2, the even inputs are read by some
taps and the odd inputs by the others: they are two *phases*. Within a phase, the next input gathers from the
next output, so going backward is a window with a stride of 1 for each phase, and the same kernels serve.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl


class Gather(NamedTuple):
    """One direction of a window along one axis.

    Element `i` of phase `f` of the result reads `source[i × stride + shift]` for each `(tap, shift)` in
    `phases[f]`. The shifts rise by `gap`.
    """

    source: int
    result: int
    stride: int
    gap: int
    phases: list[list[tuple[int, int]]]

    @property
    def length(self) -> int:
        """Of one phase of the result."""
        return pl.cdiv(self.result, len(self.phases))


@dataclasses.dataclass(frozen=True)
class Slide:
    """A window's path along one spatial axis, from `inputs` elements to `outputs`.

    `padding` comes before the first input. After the last there is as much as the windows need.
    """

    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    padding: int

    def visited(self) -> np.ndarray:
        """[outputs, taps]: the input that each tap reads. Padding is below 0, or `inputs` and above."""
        starts = np.arange(self.outputs) * self.stride - self.padding
        return starts[:, None] + np.arange(self.taps) * self.dilation

    def gather(self, *, backward: bool) -> Gather:
        first = list(enumerate(self.visited()[0].tolist()))  # each tap of output 0, and its input
        if not backward:
            # A window that never moves may have any stride. This one wastes no space in a TPU's layout.
            stride = self.stride if self.outputs > 1 else (self.taps - 1) * self.dilation + 1
            return Gather(self.inputs, self.outputs, stride, self.dilation, [first])
        phases = [
            [(tap, (f - at) // self.stride) for tap, at in reversed(first) if (f - at) % self.stride == 0]
            for f in range(min(self.stride, self.inputs))
        ]
        gap = self.dilation // math.gcd(self.stride, self.dilation)
        return Gather(self.outputs, self.inputs, 1, gap, phases)


Window = tuple[Slide, ...]  # one for each spatial axis


class TapTiles:
    """The taps of a window, cut into tiles as any other reduced axis is. A grid step takes one such tile.

    Args:
        gathers: One for each spatial axis.
        most: For each axis, the most taps in a tile.
        budget: The most taps in a tile altogether.

    Attributes:
        tile: The taps in a tile, along each axis. It divides the taps of every phase.
        phases: The number of phases, of all axes together.
        count: The number of steps of the phase that has the most. The others skip the rest.
        per_tile: The number of taps in a tile.
        numbers: [phases, count, taps in a tile]: the number of each tap in the flattened window.
        shifts: [phases, count, axes]: the shift of each step's first tap.
    """

    def __init__(self, window: Window, gathers: Sequence[Gather], most: Sequence[int], budget: int) -> None:
        self.tile: tuple[int, ...] = ()
        for gather, longest in zip(gathers[::-1], most[::-1], strict=True):
            sizes = range(1, min(longest, budget // math.prod(self.tile)) + 1)
            dividing = [n for n in sizes if not any(len(taps) % n for taps in gather.phases)]
            self.tile = (max(dividing), *self.tile)

        def steps_of(phase: Sequence[list[tuple[int, int]]]) -> list[Any]:
            pairs = zip(phase, self.tile, strict=True)
            runs = ([taps[i : i + n] for i in range(0, len(taps), n)] for taps, n in pairs)
            return list(itertools.product(*runs))

        found = [steps_of(phase) for phase in itertools.product(*(gather.phases for gather in gathers))]
        self._counts = [len(steps) for steps in found]
        self.phases, self.count, self.per_tile = len(found), max(1, *self._counts), math.prod(self.tile)
        self.numbers = np.zeros((self.phases, self.count, self.per_tile), np.int32)
        self.shifts = np.zeros((self.phases, self.count, len(gathers)), np.int32)
        for f, steps in enumerate(found):
            for t, runs in enumerate(steps):
                numbers = np.ix_(*([tap for tap, _ in run] for run in runs))
                self.numbers[f, t] = np.ravel_multi_index(numbers, [slide.taps for slide in window]).ravel()
                self.shifts[f, t] = [run[0][1] for run in runs]
            # A skipped step names the same tile as the one before, and so fetches nothing.
            self.shifts[f, len(steps) :] = self.shifts[f, max(len(steps) - 1, 0)]

    def table(self, starts: np.ndarray) -> Array:
        """The scalars to prefetch: the number of steps of each phase, then `starts`, [phases, count, any]."""
        return jnp.asarray(np.concatenate([self._counts, starts.ravel()]), jnp.int32)

    def has(self, table_ref: Any, f: Any, t: Any) -> Any:
        """Whether phase `f` has a step `t`."""
        return min(self._counts) == self.count or t < table_ref[f]

    def look_up(self, starts: np.ndarray, table_ref: Any, f: Any, t: Any) -> list[Any]:
        """`starts[f, t]`, from the table. What is the same at every step is a constant."""
        first = self.phases + (f * self.count + t) * starts.shape[-1]
        columns = starts.reshape(-1, starts.shape[-1]).T
        return [
            table_ref[first + n] if np.ptp(column) else int(column[0]) for n, column in enumerate(columns)
        ]

    def in_order(self, weight: Array) -> Array:
        """[..., taps] to [..., phases × count, taps in a tile]."""
        if not np.array_equal(self.numbers.ravel(), np.arange(weight.shape[-1])):
            weight = weight[..., self.numbers.ravel()]
        return weight.reshape(*weight.shape[:-1], self.phases * self.count, self.per_tile)

    def out_of_order(self, gradient: Array) -> Array:
        """Undo `in_order`, for a forward pass, in which every tap comes once."""
        flat, places = lax.collapse(gradient, gradient.ndim - 2), np.argsort(self.numbers.ravel())
        return flat if np.array_equal(places, np.arange(len(places))) else flat[..., places.astype(np.int32)]


def patches(x: Array, window: Window, fill: float = 0) -> Array:
    """Every window written out, [batch, channels, *outputs, taps]: for references, never for kernels."""
    for axis, slide in enumerate(window, start=2):
        at = np.where(slide.visited() >= 0, slide.visited(), slide.inputs)
        x = jnp.moveaxis(jnp.take(x, at, axis, mode="fill", fill_value=fill), axis + 1, -1)
    return x.reshape(*x.shape[: 2 + len(window)], math.prod(slide.taps for slide in window))
