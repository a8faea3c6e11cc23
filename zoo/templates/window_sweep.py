"""The window template: a fold over the taps of a sliding window, for convolution and pooling.

`zoo.templates.window` lays images out as lines, on which a tap is a shift. For each tile of the result,

    carry = init()
    for each tap:
        carry = step(the same tile of the source, shifted by the tap, carry)
    finish(carry)

Neighbouring tiles read overlapping stretches of the source. The overlap is called the *halo*.

Going *backward*, from outputs to inputs, each output would add to all the inputs of its window, and two
tiles would race for the inputs that they share. So each input gathers instead: it visits the taps that read
its phase, with their shifts reversed. That is the same loop with another table.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from zoo.core.launch import Ids, Operand, Operands, Refs
from zoo.core.target import Target
from zoo.core.tiles import Axis, widen
from zoo.templates.fold import fold
from zoo.templates.window import Window

# A sweep adds three axes to the end of its caller's grid.
PHASE, POSITION, STEP = -3, -2, -1

LONGEST_RUN = 49  # of taps in one step, on a CPU


@dataclasses.dataclass(frozen=True)
class Source(Operand):
    """Lines [..., rows, length] that the taps slide over, and what lies beyond their ends.

    `block` and `index` leave out the last side.
    """

    fill: float = 0


class Sweep:
    """The tiles and the table of taps for one pass over a window.

    Args:
        backward: Whether the pass goes from the window's outputs to its inputs.
        want: The most positions in a tile.

    Attributes:
        window: The window as this target lays it out. Every line must come from this one.
        positions: The result's line, cut into tiles.
        run: How many taps one step takes. A CPU takes several, and makes one product or one loop of them.
        taps: [phases of the result, steps, run]: which tap comes when. A phase that has fewer steps than
            the others skips the rest.
    """

    def __init__(self, target: Target, window: Window, *, backward: bool = False, want: int) -> None:
        untuned = dataclasses.replace(target, cutter=None)  # an alignment is no tile for `zoo.tune` to try
        if target.platform == "tpu":  # XLA takes minutes to compile the joining of long, unaligned rows
            window = window.with_aligned_rows(untuned.split(2**20, 128).tile)
        self.target, self.window, self.backward = target, window, backward
        phase, shift = window.taps()
        self._margin = int(shift.max()) if backward else 0
        offsets = self._margin - shift if backward else phase * window.length + shift
        owner = phase if backward else np.zeros_like(phase)  # the phase of the result that a tap adds to

        counts = np.bincount(owner, minlength=window.phases if backward else 1)
        longest = min(target.pick(cpu=LONGEST_RUN, tpu=1, gpu=1), target.max_tile or math.inf)
        self.run = max(n for n in range(1, int(longest) + 1) if not (counts % n).any())
        taps = np.zeros((len(counts), counts.max()), np.int64)
        taps[np.arange(counts.max()) < counts[:, None]] = np.argsort(owner, kind="stable")
        self.taps = taps.reshape(len(counts), -1, self.run)
        self._offsets, self._steps = offsets[taps].ravel(), counts // self.run

        # A CPU or GPU loads from any offset. A TPU fetches from multiples of 128 alone, so it takes a tile
        # and its halo and shifts them on the chip. Taps that fall in the same halo share that fetch.
        self._halo = target.pick(cpu=0, tpu=untuned.split(2**20, 256).tile, gpu=0)
        tile = target.split(window.length, want, matrix=True, vectors=True).tile
        self.positions = Axis(window.length, tile + -tile % (self._halo or 1))
        self._end = int(self._offsets.max()) + self.positions.count * self.positions.tile + self._halo

    def to_line(self, images: Array, fill: float = 0) -> Array:
        """The images that this pass reads, as [channels, length]."""
        if self.backward:
            return self.window.outputs_to_line(images, fill)
        if self.target.platform == "cpu" and self.window.phases <= 4:
            # XLA's one loop for all the piles and the margin divides at every element, and is 3 times slower.
            spare = self._end - self.window.phases * self.window.length
            return self.window.piles_end_to_end(images, fill, max(spare, 0))
        return lax.collapse(self.window.inputs_to_line(images, fill), 1)

    def result(self, *rows: int, dtype: Any) -> ShapeDtypeStruct:
        """The lines that this pass writes: [phases, *rows, length]."""
        return ShapeDtypeStruct((len(self.taps), *rows, self.window.length), dtype)

    def to_images(self, lines: Array) -> Array:
        """A `result` as a batch of images, with its rows for channels."""
        lines = lax.collapse(lines, 1, -1)
        return self.window.line_to_inputs(lines) if self.backward else self.window.line_to_outputs(lines)

    def tiles(self, lines: Any, rows: int) -> Operand:
        """Lines [phases, channels, length] in tiles that no tap shifts, for a grid of channel tiles.

        One channel serves for all.
        """
        block = (None, 1 if lines.shape[1] == 1 else rows, self.positions.tile)
        return Operand(lines, block, lambda c, f, p, t: (f, 0 if lines.shape[1] == 1 else c, p))

    def in_visiting_order(self, weight: Array) -> Array:
        """[..., taps] to [..., phases, steps, run]."""
        if not np.array_equal(self.taps.ravel(), np.arange(weight.shape[-1])):
            weight = weight[..., self.taps.ravel().astype(np.int32)]
        return weight.reshape(*weight.shape[:-1], *self.taps.shape)

    def fold(
        self,
        init: Callable[[], Any],
        step: Callable[[Ids, Refs, Any], Any],
        finish: Callable[[Ids, Refs, Any], None],
        *,
        name: str,
        grid: Sequence[int],
        over: Sequence[int] = (STEP,),
        sources: Mapping[str, Source],
        inputs: Operands,
        outputs: Operands,
    ) -> list[Array]:
        """`zoo.templates.fold.fold` on the grid `(*grid, phases, tiles of positions, steps)`.

        In `step`, each source is a list with one shifted tile for each tap of the run.
        """
        phases, steps, _ = self.taps.shape

        def offset(ids: Ids, table: Any, tap: int) -> Array:
            return table[(ids[PHASE] * steps + ids[STEP]) * self.run + tap]

        def shifted_step(ids: Ids, refs: Refs, carry: Any) -> Any:
            def tile(key: str, tap: int) -> Array:
                return self._shifted(getattr(refs, f"{key}{tap}"), lambda: offset(ids, refs.offsets, tap))

            tiles = {key: [tile(key, tap) for tap in range(self.run)] for key in sources}
            return step(ids, Refs(**vars(refs), **tiles), carry)

        def without_tables(operands: Operands) -> Operands:
            return {
                key: o and _squeezed(Operand(o.array, o.block, lambda *where, o=o: o.index(*where[:-2])))
                for key, o in operands.items()
            }

        def own_steps(*where: Any) -> tuple[Array, Array]:
            *ids, _, steps_of_phase = where
            return jnp.int32(0), steps_of_phase[ids[PHASE]]

        windows = {
            f"{key}{tap}": operand
            for key, source in sources.items()
            for tap, operand in enumerate(self._overlapping(_squeezed(source), offset))
        }
        results = fold(
            self.target,
            init,
            shifted_step,
            finish,
            name=name,
            grid=(*grid, phases, self.positions.count, steps),
            over=over,
            span=own_steps if (self._steps < steps).any() else None,
            scalars={
                "offsets": jnp.asarray(self._offsets, jnp.int32),
                "steps": jnp.asarray(self._steps, jnp.int32),
            },
            inputs={**windows, **without_tables(inputs)},
            outputs=without_tables(outputs),
        )
        return [
            y.reshape(o.array.shape) for y, o in zip(results, filter(None, outputs.values()), strict=True)
        ]

    def _overlapping(self, source: Source, offset: Callable[..., Array]) -> list[Operand]:
        """For each tap of a run, tiles of the source that start at any element, and so may overlap."""
        *squeezed, rows = source.block
        tile, halo = self.positions.tile, self._halo
        *_, height, length = source.array.shape
        widths = [
            (0, Axis(height, rows).count * rows - height),
            (self._margin, max(0, self._end - self._margin - length)),
        ]
        array = jnp.pad(source.array, [(0, 0)] * len(squeezed) + widths, constant_values=source.fill)

        def index(tap: int, *where: Any) -> Ids:
            ids, (table, _) = where[:-2], where[-2:]
            *plane, row = source.index(*ids)
            start = ids[POSITION] * tile + offset(ids, table, tap)
            if halo:
                return *plane, row * rows, lax.div(start, jnp.int32(halo)) * halo
            # The minimum changes nothing, but shows the compiler that no tile hangs over the edge.
            return *plane, row * rows, lax.min(start, jnp.int32(array.shape[-1] - tile))

        block = (*squeezed, pl.Element(rows), pl.Element(tile + halo))
        return [Operand(array, block, functools.partial(index, tap)) for tap in range(self.run)]

    def _shifted(self, ref: Any, offset: Callable[[], Array]) -> Array:
        """One tap's tile. Where it came with a halo, rotate its first element to the front."""
        if not self._halo:
            return ref[...]
        width = ref.shape[1]
        turn = lax.rem(width - lax.rem(offset(), jnp.int32(self._halo)), jnp.int32(width))
        return pltpu.roll(widen(ref[...]), turn, 1)[:, : self.positions.tile].astype(ref.dtype)


def _squeezed(operand: Any) -> Any:
    """Drop the leading sides of size 1, such as a single group. With them XLA compiles slowly for a TPU."""
    array, n = operand.array, 0
    while operand.block[n] is None and array.shape[n] == 1:
        n += 1
    is_output = isinstance(array, ShapeDtypeStruct)
    array = array.update(shape=array.shape[n:]) if is_output else array.reshape(array.shape[n:])
    return dataclasses.replace(
        operand, array=array, block=operand.block[n:], index=lambda *where: operand.index(*where)[n:]
    )


def channel_by_channel(
    target: Target, window: Window, channels: int, *, backward: bool = False
) -> tuple[Sweep, Axis]:
    """The sweep, and the tiles of channels, for a kernel in which channels do not mix."""
    rows = target.split(channels, target.pick(cpu=16, tpu=64, gpu=8))
    want = target.pick(cpu=2**16 // rows.tile, tpu=2048, gpu=256)
    return Sweep(target, window, backward=backward, want=want), rows
