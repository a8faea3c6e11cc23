"""The reduction template: sums, maxima and minima over any axes, one tile at a time.

The reduced axes come last in the grid, and each step joins its tile to an accumulator. If the result is so
small that this would leave most of the processor idle, as for the gradient of a bias, the steps are split
into parts. Then a second launch reduces the parts' results.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from zoo.core.call import pallas_call, tiled
from zoo.core.operands import reduced_shape
from zoo.core.target import Target
from zoo.core.tiles import Axis, store, unravel
from zoo.templates.broadcasting import Layout, broadcast_spec, load_all


@dataclasses.dataclass(frozen=True)
class Reduction:
    """How to reduce inside a tile, how to join two partial results, and the result for no elements."""

    within: Callable[..., Array]
    join: Callable[[Array, Array], Array]
    identity: float

    def of_tile(self, x: Array, axes: Sequence[tuple[int, Axis, Any]]) -> Array:
        """Reduce a tile along each `(dim, axis, the tile's index on that axis)`, leaving out padding."""
        x = x.astype(jnp.float32)
        for dim, axis, index in axes:
            x = axis.mask(x, index, dim, self.identity)
        for dim, _, _ in reversed(axes):
            x = self.within(x, axis=dim, keepdims=True)
        return x


SUM = Reduction(jnp.sum, jnp.add, 0.0)
MAX = Reduction(jnp.max, jnp.maximum, -jnp.inf)
MIN = Reduction(jnp.min, jnp.minimum, jnp.inf)


@tiled
def reduce_tiles(
    target: Target,
    fn: Callable[..., Array],
    *arrays: Array,
    axes: Sequence[int],
    name: str,
    how: Reduction = SUM,
    finish: Callable[[Array], Array] = lambda total: total,
    dtype: Any = jnp.float32,
) -> Array:
    """`finish(how(fn(*arrays)))` over `axes`, which stay in the result with size 1.

    The arrays broadcast together. `fn` is elementwise, and its result never leaves the chip.
    """
    layout = Layout.of(arrays, axes)
    output = ShapeDtypeStruct(reduced_shape(layout.shape, axes), dtype)
    if 0 in layout.shape:
        return finish(jnp.full(output.shape, how.identity, jnp.float32)).astype(dtype)

    *stack, height, width = layout.sizes
    rows, columns = target.tiles(
        {"rows": height, "columns": width},
        cpu=(1, 2**15),
        tpu=(8, 2**14),
        gpu=(1, 2**12) if 1 in layout.reduced_in_tile else (32, 128),  # narrow tiles make more programs
        stretch=True,
    )
    tile, counts = (rows.tile, columns.tile), (*stack, rows.count, columns.count)
    kept = [axis for axis in range(len(counts)) if axis not in layout.reduced]
    kept_counts, reduced_counts = [counts[axis] for axis in kept], [counts[axis] for axis in layout.reduced]
    parts = target.parts(math.prod(reduced_counts), programs=math.prod(kept_counts), elements=math.prod(tile))
    grid, is_split = (parts.count, *kept_counts, parts.steps), parts.count > 1

    def tile_index(part: Any, *ids: Any) -> list[Any]:
        """The grid's last axis walks through the tiles along all the reduced axes."""
        found = [*ids[:-1], *unravel(parts.index(part, ids[-1]), reduced_counts)]
        return [found[[*kept, *layout.reduced].index(axis)] for axis in range(len(counts))]

    def reduce_kernel(in_refs: list[Any], out_ref: Any, total_ref: Any) -> None:
        part, *ids, step = map(pl.program_id, range(len(grid)))
        index = tile_index(part, *ids, step)[-2:]

        @pl.when(step == 0)
        def _() -> None:
            total_ref[...] = jnp.full_like(total_ref, how.identity)

        @pl.when(parts.has(part, step))
        def _() -> None:
            x = jnp.broadcast_to(fn(*load_all(in_refs, arrays)), tile)
            along = [(dim, (rows, columns)[dim], index[dim]) for dim in layout.reduced_in_tile]
            total_ref[...] = how.join(total_ref[...], how.of_tile(x, along))

        @pl.when(step == parts.steps - 1)
        def _() -> None:
            store(out_ref, total_ref[...] if is_split else finish(total_ref[...]))

    inputs, block = [layout.merge(x) for x in arrays], (*[None] * len(stack), *tile)
    out = ShapeDtypeStruct((parts.count, *layout.merge(output).shape), jnp.float32 if is_split else dtype)
    semantics: Any = ("parallel",) * len(grid[:-1]) + ("arbitrary",)
    result = pallas_call(
        reduce_kernel,
        out,
        name=name,
        grid=grid,
        in_specs=[[broadcast_spec(x, block, tile_index) for x in inputs]],
        out_specs=broadcast_spec(out, (None, *block), lambda part, *ids: (part, *tile_index(part, *ids))),
        scratch_shapes=[pltpu.VMEM(reduced_shape(tile, layout.reduced_in_tile), jnp.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
    )(inputs)
    if is_split:
        options: Any = {"axes": [0], "how": how, "finish": finish, "dtype": dtype}
        result = reduce_tiles(lambda partial: partial, result, name=f"{name}_parts", **options)
    return result.reshape(output.shape)


def sum_over(x: Array, axes: Sequence[int], *, name: str, dtype: Any = jnp.float32) -> Array:
    """The sum over `axes`, which stay in the result with size 1."""
    return reduce_tiles(lambda tile: tile, x, axes=axes, name=name, dtype=dtype)


def sum_like(array: Array, fn: Callable[..., Array], *arrays: Array, name: str) -> Array:
    """Sum `fn(*arrays)` down to the shape and type of `array`: the gradient of something broadcast."""
    rank = max(x.ndim for x in arrays)
    axes = [axis for axis in range(-rank, 0) if axis < -array.ndim or array.shape[axis] == 1]
    return reduce_tiles(fn, *arrays, axes=axes, name=name, dtype=array.dtype).reshape(array.shape)
