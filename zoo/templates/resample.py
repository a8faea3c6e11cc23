"""The resampling template: each output along one axis is made from a short run of neighbouring inputs.

    y[j] = Σ weight[j, k] x[start[j] + k],  for k < count[j]

The inputs that an output reads are its *taps*. They depend only on the sizes, so NumPy lists them before
the kernel is built, and an index map follows the list. A grid step combines whole slices across that axis,
one tap at a time. An image is resampled one axis after the other, and the gradient is the same kernel with
the list turned around.

A matrix of weights would do the same in one product, but it would have input × output entries, nearly all
zero, and each zero would carry a NaN to an output that never read it.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from zoo.core.call import pallas_call, tiled
from zoo.core.target import Target
from zoo.core.tiles import load, store

# A TPU keeps scalar tables in a memory of 1 MB, so a longer axis takes several launches.
_OUTPUTS_PER_LAUNCH = 2**15


@dataclasses.dataclass(frozen=True, eq=False)
class Taps:
    """For each output along an axis, the run of inputs that it reads. The runs never move backwards.

    Attributes:
        size: The number of inputs.
        start: [outputs], the first input of each run.
        count: [outputs], the length of each run.
        weight: [outputs, the longest run]. What lies beyond the end of a run is not used.
    """

    size: int
    start: np.ndarray
    count: np.ndarray
    weight: np.ndarray

    @staticmethod
    def clamped(size: int, first: np.ndarray, weight: np.ndarray) -> "Taps":
        """Runs of one length that begin at `first`. A tap beyond an edge gives its weight to the edge."""
        index = np.clip(first.astype(np.int64)[:, None] + np.arange(weight.shape[1]), 0, size - 1)
        start, merged = index[:, 0], np.zeros_like(weight)
        np.add.at(merged, (np.arange(len(index))[:, None], index - start[:, None]), weight)
        return Taps(size, start, index[:, -1] + 1 - start, merged)

    @property
    def outputs(self) -> int:
        return len(self.start)

    def table(self) -> tuple[np.ndarray, np.ndarray]:
        """In the shape of `weight`: the input that each tap reads, and whether it is part of its run."""
        k = np.arange(self.weight.shape[1])
        return np.minimum(self.start[:, None] + k, self.size - 1), k < self.count[:, None]

    def transposed(self) -> "Taps":
        """For each input, the run of outputs that read it."""
        inputs = np.arange(self.size)
        start = np.searchsorted(self.start + self.count, inputs, side="right")
        count = np.searchsorted(self.start, inputs, side="right") - start
        index, used = self.table()
        output, read = np.nonzero(used)[0], index[used]
        weight = np.zeros((self.size, count.max(initial=1)))
        weight[read, output - start[read]] = self.weight[used]
        return Taps(self.outputs, np.minimum(start, self.outputs - 1), count, weight)


class Tap(NamedTuple):
    """One step of `reduce_taps`: the positions of the output and the input, and the weight between them."""

    output: Array
    input: Array
    weight: Array


@tiled
def reduce_taps(
    target: Target,
    step: Callable[..., Sequence[Array]],
    *arrays: Array,
    taps: Taps,
    axis: int,
    init: Sequence[np.number],
    dtypes: Sequence[Any],
    name: str,
) -> list[Array]:
    """For each output along `axis`, run `totals = step(tap, totals, *tiles)` over its taps, with no gradient.

    The arrays have one shape. Each total begins as a 32-bit number from `init`, and is stored as the
    matching one of `dtypes`. Padding needs no mask: what is computed from it lands beyond the edge.
    """
    before, after = arrays[0].shape[:axis], arrays[0].shape[axis + 1 :]
    if 0 in (*arrays[0].shape, taps.outputs):
        shape = (*before, taps.outputs, *after)
        return [jnp.full(shape, value, dtype) for value, dtype in zip(init, dtypes, strict=True)]

    # The axes before the resampled one become a tile's rows, and those after it its columns. If that would
    # make the rows too short to read quickly, or if a block cannot have just one position along its second
    # last axis, as on a TPU, the resampled axis moves to the front instead.
    stays = target.least_rows == 1 and math.prod(after) >= 32
    others, cut = (*before, *after), axis
    while not stays and cut > 0 and math.prod(others[cut:]) < 128:
        cut -= 1
    rows, columns = target.tiles(
        {"rows": math.prod(others[:cut]), "columns": math.prod(others[cut:])},
        cpu=(1, 2**15),
        tpu=(8, 2**13),
        gpu=(1, 2**11),
        stretch=True,
    )

    def ordered(along: Any, row: Any, column: Any) -> tuple[Any, ...]:
        return (row, along, column) if stays else (along, row, column)

    block, shape = ordered(None, rows.tile, columns.tile), ordered(taps.size, rows.size, columns.size)
    inputs = [(x if stays else jnp.moveaxis(x, axis, 0)).reshape(shape) for x in arrays]

    def launch(first: int) -> list[Array]:
        """The outputs from `first` on. The grid is (row tile, column tile, output, tap)."""
        start, count, weight = (
            x[first : first + _OUTPUTS_PER_LAUNCH] for x in (taps.start, taps.count, taps.weight)
        )

        def taps_kernel(start_ref: Any, count_ref: Any, weight_ref: Any, in_refs: Any, *refs: Any) -> None:
            j, k = pl.program_id(2), pl.program_id(3)
            out_refs, total_refs = refs[: len(dtypes)], refs[len(dtypes) :]

            @pl.when(k == 0)
            def _() -> None:
                for total_ref, value in zip(total_refs, init, strict=True):
                    total_ref[...] = jnp.full_like(total_ref, value)

            @pl.when(k < count_ref[j])
            def _() -> None:
                tap = Tap(first + j, start_ref[j] + k, weight_ref[...])
                totals = step(tap, [ref[...] for ref in total_refs], *map(load, in_refs))
                for total_ref, total in zip(total_refs, totals, strict=True):
                    total_ref[...] = total

            @pl.when(k == weight.shape[1] - 1)
            def _() -> None:
                for out_ref, total_ref in zip(out_refs, total_refs, strict=True):
                    store(out_ref, total_ref[...])

        def tap_index(r: Any, c: Any, j: Any, k: Any, start_ref: Any, count_ref: Any) -> tuple[Any, ...]:
            # A step with no tap names the same tile as the one before, and so fetches nothing.
            return ordered(start_ref[j] + jnp.maximum(jnp.minimum(k, count_ref[j] - 1), 0), r, c)

        return pallas_call(
            taps_kernel,
            [ShapeDtypeStruct(ordered(len(start), rows.size, columns.size), dtype) for dtype in dtypes],
            name=name,
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=2,
                grid=(rows.count, columns.count, *weight.shape),
                in_specs=[
                    pl.BlockSpec((None, None, 1, 1), lambda r, c, j, k, *_: (j, k, 0, 0)),
                    [pl.BlockSpec(block, tap_index)] * len(inputs),
                ],
                out_specs=[pl.BlockSpec(block, lambda r, c, j, *_: ordered(j, r, c))] * len(dtypes),
                scratch_shapes=[pltpu.VMEM((rows.tile, columns.tile), value.dtype) for value in init],
            ),
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",)),
        )(jnp.int32(start), jnp.int32(count), jnp.float32(weight[..., None, None]), inputs)

    def restore(pieces: Sequence[Array]) -> Array:
        if stays:
            return jnp.concatenate(pieces, axis=1).reshape(*before, taps.outputs, *after)
        return jnp.moveaxis(jnp.concatenate(pieces).reshape(taps.outputs, *others), 0, axis)

    launches = map(launch, range(0, taps.outputs, _OUTPUTS_PER_LAUNCH))
    return [restore(pieces) for pieces in zip(*launches, strict=True)]


def shrinking_first(by_axis: Mapping[int, Taps]) -> list[tuple[int, Taps]]:
    """An order for the passes in which no array in between is larger than both the input and the output.

    Among equals, the last axis, which costs a transposition, gets the smaller array.
    """

    def rank(axis: int) -> tuple[float, int]:
        growth = by_axis[axis].outputs / max(by_axis[axis].size, 1)
        return growth, -axis if growth > 1 else axis

    return [(axis, by_axis[axis]) for axis in sorted(by_axis, key=rank)]


def resample(x: Array, by_axis: Mapping[int, Taps], *, name: str) -> Array:
    """Weighted sums of taps along each of the given axes, with a backward kernel too."""

    def add_tap(tap: Tap, totals: list[Array], x: Array) -> list[Array]:
        return [totals[0] + tap.weight * x]

    def forward(x: Array) -> Array:
        y = x
        for n, (axis, taps) in enumerate(shrinking_first(by_axis), start=1):
            dtype = x.dtype if n == len(by_axis) else jnp.float32  # round only once
            (y,) = reduce_taps(
                add_tap, y, taps=taps, axis=axis, init=[np.float32(0)], dtypes=[dtype], name=name
            )
        return y

    def backward(_: None, dy: Array) -> tuple[Array]:
        turned = {axis: taps.transposed() for axis, taps in by_axis.items()}
        return (resample(dy, turned, name=f"{name}_backward"),)

    differentiable = jax.custom_vjp(forward)
    differentiable.defvjp(lambda x: (differentiable(x), None), backward)
    return differentiable(x)


def resample_reference(x: Array, by_axis: Mapping[int, Taps]) -> Array:
    """`resample` in plain `jax.numpy`."""
    for axis, taps in by_axis.items():
        index, used = taps.table()
        terms = jnp.moveaxis(x, axis, -1)[..., index] * taps.weight.astype(x.dtype)
        x = jnp.moveaxis(jnp.where(used, terms, 0).sum(axis=-1), -1, axis)
    return x
