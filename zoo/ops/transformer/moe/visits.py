"""The grid of a grouped matmul, in which each output tile needs only a short run of input tiles.

Cut the same rows in two ways, into tiles and into groups, and mark the pairs that share a row:

              group 0   group 1   group 2
    tile 0       ■
    tile 1       ■         ■         ■
    tile 2                           ■

Rows are sorted by group, so there are fewer marks than tiles + groups. A kernel *visits* each mark. Its
outputs follow one of the two axes, and it sums over its inputs along the other.

A grid of outputs × inputs can skip the unmarked pairs. That is free on a CPU or GPU, but on a TPU even a
skipped step takes time. So several outputs can share one position in the grid, and one list of visits.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from zoo.core.tiles import Axis, unravel


class Visit(NamedTuple):
    """What one step does."""

    output: Any
    input: Any
    k: Any  # the step's number within its visit
    has_work: Any
    is_first: Any  # of its output's steps
    is_last: Any


@dataclasses.dataclass(frozen=True)
class Visits:
    """Two axes of a grid: `outputs.count` positions that are independent, and `steps` steps for each.

    Attributes:
        outputs: Its `tile` is the number of outputs that share a position.
        inputs: The number of inputs.
        depth: The number of steps in each visit.
    """

    outputs: Axis
    inputs: int
    depth: int = 1

    @property
    def steps(self) -> int:
        return (self.outputs.tile - 1 + self.inputs) * self.depth

    def tables(self, first: Array, stop: Array) -> tuple[Array, ...]:
        """What a kernel must prefetch, if output `o` needs the inputs from `first[o]` up to `stop[o]`."""
        if self.outputs.tile == 1:
            return first, stop
        # An output that needs no input is listed once, so that it gets its zeros.
        starts = jnp.cumsum(jnp.pad(jnp.maximum(stop - first, 1), (1, 0)), dtype=jnp.int32)
        visits = jnp.arange(self.outputs.size + self.inputs, dtype=jnp.int32)
        output_of = jnp.searchsorted(starts, visits, side="right").astype(jnp.int32) - 1
        return first, stop, starts, jnp.minimum(output_of, self.outputs.size - 1)

    def at(self, position: Array, step: Array, tables: Any) -> Visit:
        """A step that has no work names the same tiles as the last that had, and so fetches nothing."""
        first, stop, *lists = tables
        if self.outputs.tile == 1:
            length = (stop[position] - first[position]) * self.depth
            visit, k = unravel(jnp.maximum(jnp.minimum(step, length - 1), 0), (self.inputs, self.depth))
            own = jnp.minimum(first[position] + visit, self.inputs - 1)
            return Visit(position, own, k, step < length, step == 0, step == self.steps - 1)

        (starts, output_of), lowest = lists, position * self.outputs.tile
        length = (
            starts[jnp.minimum(lowest + self.outputs.tile, self.outputs.size)] - starts[lowest]
        ) * self.depth
        visit, k = unravel(jnp.minimum(step, length - 1), (self.steps // self.depth, self.depth))
        visit = starts[lowest] + visit
        output, is_real = output_of[visit], step < length
        return Visit(
            output,
            jnp.minimum(first[output] + visit - starts[output], self.inputs - 1),
            k,
            has_work=is_real & (first[output] < stop[output]),
            is_first=is_real & (visit == starts[output]) & (k == 0),
            is_last=is_real & (visit == starts[output + 1] - 1) & (k == self.depth - 1),
        )
