"""The geometry of a sliding window, for any number of spatial sides.

Each element of a window is a *tap*. Output `o` reads, through tap `t`, the input at

    o × stride + t × dilation − padding

Two rearrangements turn that into something that every chip can load, a run of neighbouring elements.

1. *Phases.* Deal the padded input out like cards into `stride` piles. A tap then reads a single pile, with
   no gaps. With stride 2, `a b c d e` becomes `a c e` and `b d`, and three taps read `a c`, `b d` and `c e`.
2. *One line.* Join the rows of a pile, then the images of the batch, end to end. Moving one row down is
   now moving one *pitch* along, so a tap is a single shift however many sides the image has.

The outputs lie on a line with the same pitch. It has gaps at the ends of rows, where a window would wrap
around. Kernels compute those too, and they are cut away afterwards. Nothing is copied once for each tap,
so the lines are about as large as the padded images.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl


@dataclasses.dataclass(frozen=True)
class Side:
    """A window's path along one spatial side, from `inputs` elements to `outputs`.

    `padding` comes before the first input. After the last there is as much as the windows need.
    """

    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    padding: int
    pitch_multiple: int = 1

    @property
    def reach(self) -> int:
        """From the first tap to the last."""
        return (self.taps - 1) * self.dilation

    @property
    def phases(self) -> int:
        """The number of piles. A window that never moves has no stride: each element is a pile."""
        return self.stride if self.outputs > 1 else max(self.padding + self.inputs, self.reach + 1)

    @property
    def pitch(self) -> int:
        """The length of a row in one pile. The padding before the next row also serves after this one."""
        read = self.outputs + self.reach // self.phases - self.padding // self.phases
        least = max(self.outputs, read, pl.cdiv(self.padding + self.inputs, self.phases))
        return least + -least % self.pitch_multiple

    def pile(self, x: Array, phase: int, axis: int, fill: float) -> Array:
        """One pile of the padded input, along `axis`."""
        first = (phase - self.padding) % self.phases
        x = lax.slice_in_dim(x, min(first, self.inputs), None, self.phases, axis)
        before, widths = min((first + self.padding) // self.phases, self.pitch), [(0, 0)] * x.ndim
        widths[axis] = (before, self.pitch - before - x.shape[axis])
        return jnp.pad(x, widths, constant_values=fill)

    def visited(self) -> np.ndarray:
        """[outputs, taps]: the input that each tap reads. Padding is below 0, or `inputs` and above."""
        starts = np.arange(self.outputs) * self.stride - self.padding
        return starts[:, None] + np.arange(self.taps) * self.dilation


@dataclasses.dataclass(frozen=True)
class Window:
    """A window's path over a batch of images, and the moves between images and lines."""

    batch: int
    sides: tuple[Side, ...]

    def each(self, name: str) -> tuple[int, ...]:
        """One attribute of every side."""
        return tuple(getattr(side, name) for side in self.sides)

    @property
    def phases(self) -> int:
        return math.prod(self.each("phases"))

    @property
    def length(self) -> int:
        """Of the outputs' line, and of each phase of the inputs' line."""
        return self.batch * math.prod(self.each("pitch"))

    def with_aligned_rows(self, multiple: int) -> "Window":
        """The same window, with rows that are longer than `multiple` padded to a multiple of it."""
        *outer, last = self.sides
        if last.pitch <= multiple:
            return self
        return Window(self.batch, (*outer, dataclasses.replace(last, pitch_multiple=multiple)))

    def taps(self) -> tuple[np.ndarray, np.ndarray]:
        """For each tap, in row-major order: the phase that it reads, and its shift along that phase."""
        phase = shift = np.zeros(1, np.int64)
        for side in self.sides:
            along, pile = np.divmod(np.arange(side.taps) * side.dilation, side.phases)
            phase = np.add.outer(phase * side.phases, pile).ravel()
            shift = np.add.outer(shift * side.pitch, along).ravel()
        return phase, shift

    def inputs_to_line(self, x: Array, fill: float = 0) -> Array:
        """[batch, channels, *inputs] to [channels, phases, length]."""
        widths = [(s.padding, s.pitch * s.phases - s.padding - s.inputs) for s in self.sides]
        x = jnp.pad(x, [(0, 0), (0, 0), *widths], constant_values=fill)
        x = x.reshape(*x.shape[:2], *(n for side in self.sides for n in (side.pitch, side.phases)))
        x = x.transpose(1, *range(3, x.ndim, 2), 0, *range(2, x.ndim, 2))
        return x.reshape(len(x), self.phases, self.length)

    def piles_end_to_end(self, x: Array, fill: float, spare: int) -> Array:
        """`inputs_to_line` as [channels, phases × length], with at least `spare` more elements of `fill`.

        This cuts out each pile in turn, which suits a few of them.
        """
        channels, pitch, rows = x.shape[1], self.sides[-1].pitch, []
        for phase in np.ndindex(self.each("phases")):
            pile = x.swapaxes(0, 1)
            for axis, (side, n) in enumerate(zip(self.sides, phase, strict=True), start=2):
                pile = side.pile(pile, n, axis, fill)
            rows.append(lax.collapse(pile, 1, -1))
        rows.append(jnp.full((channels, pl.cdiv(spare, pitch), pitch), fill, x.dtype))
        return lax.collapse(jnp.concatenate(rows, axis=1), 1)

    def line_to_inputs(self, line: Array) -> Array:
        """[phases, channels, length] to [batch, channels, *inputs]."""
        n, channels = len(self.sides), line.shape[1]
        x = line.reshape(*self.each("phases"), channels, self.batch, *self.each("pitch"))
        x = x.transpose(n + 1, n, *(axis for side in range(n) for axis in (n + 2 + side, side)))
        x = x.reshape(self.batch, channels, *(side.pitch * side.phases for side in self.sides))
        return x[(..., *(slice(side.padding, side.padding + side.inputs) for side in self.sides))]

    def outputs_to_line(self, y: Array, fill: float = 0) -> Array:
        """[batch, channels, *outputs] to [channels, length], with `fill` in the gaps."""
        widths = [(0, side.pitch - side.outputs) for side in self.sides]
        y = jnp.pad(y, [(0, 0), (0, 0), *widths], constant_values=fill)
        return y.swapaxes(0, 1).reshape(y.shape[1], self.length)

    def line_to_outputs(self, line: Array) -> Array:
        """[1, channels, length] to [batch, channels, *outputs]."""
        y = line.reshape(line.shape[1], self.batch, *self.each("pitch")).swapaxes(0, 1)
        return y[(..., *map(slice, self.each("outputs")))]

    def for_each_image(self, table: Array) -> Array:
        """A table over one image's positions, as a batch of images with one channel."""
        return jnp.broadcast_to(table, (self.batch, 1, *table.shape))


def patches(x: Array, sides: Sequence[Side], fill: float = 0) -> Array:
    """Every window written out, [batch, channels, *outputs, taps]: for references, never for kernels."""
    for axis, side in enumerate(sides, start=2):
        at = np.where(side.visited() >= 0, side.visited(), side.inputs)
        x = jnp.moveaxis(jnp.take(x, at, axis, mode="fill", fill_value=fill), axis + 1, -1)
    return x.reshape(*x.shape[: 2 + len(sides)], math.prod(side.taps for side in sides))
