"""The row template: elementwise arithmetic with reductions in between, as in the norms.

A body is written as if a whole row were in its tile:

    def rms_norm(row, x):
        return x * lax.rsqrt(row.mean(x * x))

If rows do fit, that is one kernel, which reads the input once. If they do not, each reduction is a launch of
the reduction template, and the result is one of the elementwise template. All of those run the same body: it
is handed the reductions that are already known, and the first one that is not is what that launch computes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental.pallas import tpu as pltpu

from zoo.core.call import pallas_call, tiled
from zoo.core.operands import is_float, like
from zoo.core.target import Target
from zoo.core.tiles import store, widen
from zoo.templates.broadcasting import Layout, broadcast_spec, load_all
from zoo.templates.elementwise import map_tiles
from zoo.templates.gradients import differentiable, float_gradients, pull_back
from zoo.templates.reduce import MAX, MIN, SUM, Reduction, reduce_tiles, sum_like


class Row:
    """Reductions along a row that leave out padding. Each gives float32, in a shape that broadcasts back.

    Attributes:
        size: The number of elements in a row.
    """

    def __init__(self, size: int, reduce: Callable[[Reduction, Array], Array]) -> None:
        self.size = size
        self.reduce = reduce

    def sum(self, x: Array) -> Array:
        return self.reduce(SUM, x)

    def mean(self, x: Array) -> Array:
        return self.sum(x) / self.size

    def max(self, x: Array) -> Array:
        return self.reduce(MAX, x)

    def min(self, x: Array) -> Array:
        return self.reduce(MIN, x)


@tiled
def map_rows(
    target: Target,
    fn: Callable[..., Any],
    *arrays: Array,
    axes: Sequence[int],
    outputs: Sequence[ShapeDtypeStruct],
    name: str,
) -> list[Array]:
    """Apply `fn(row, *tiles)` to arrays that broadcast together, with no gradient.

    A "row" is all the elements along `axes`. An output has either the arrays' full shape, or that shape
    with 1 on `axes`.
    """
    layout = Layout.of(arrays, axes)
    *stack, height, width = layout.sizes
    size = math.prod(layout.sizes[axis] for axis in layout.reduced)
    rows, columns = target.tiles(
        {"rows": height, "columns": width},
        cpu=(1, 2**15),
        tpu=(8, 2**14),
        gpu=(1, 2**12),
        stretch=True,
        whole=[("rows", "columns")[dim] for dim in layout.reduced_in_tile],
    )
    grid, tile = (*stack, rows.count, columns.count), (rows.tile, columns.tile)
    if 0 in layout.shape or any(grid[axis] > 1 for axis in layout.reduced):
        return _in_passes(fn, arrays, size, axes, outputs, name)

    def rows_kernel(in_refs: list[Any], *out_refs: Any) -> None:
        along = [(dim, (rows, columns)[dim], 0) for dim in layout.reduced_in_tile]
        row = Row(size, lambda how, x: how.of_tile(jnp.broadcast_to(x, tile), along))
        for out_ref, y in zip(out_refs, jax.tree.leaves(fn(row, *load_all(in_refs, arrays))), strict=True):
            store(out_ref, y)

    inputs, out_shape = [layout.merge(x) for x in arrays], [layout.merge(y) for y in outputs]
    block = (*[None] * len(stack), *tile)
    results = pallas_call(
        rows_kernel,
        out_shape,
        name=name,
        grid=grid,
        in_specs=[[broadcast_spec(x, block, lambda *ids: ids) for x in inputs]],
        out_specs=[broadcast_spec(y, block, lambda *ids: ids) for y in out_shape],
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel" for _ in grid]),
    )(inputs)
    return [y.reshape(output.shape) for y, output in zip(results, outputs, strict=True)]


def _in_passes(
    fn: Callable[..., Any],
    arrays: Sequence[Array],
    size: int,
    axes: Sequence[int],
    outputs: Sequence[ShapeDtypeStruct],
    name: str,
) -> list[Array]:
    def replay(*tiles: Array) -> tuple[list[Array], list[tuple[Reduction, Array]]]:
        """Run the body on the arrays' tiles and the reductions so far. Also give the reductions it lacks."""
        known, lacking = list(tiles[len(arrays) :]), []

        def reduce(how: Reduction, x: Array) -> Array:
            if known:
                return known.pop(0)
            lacking.append((how, x))
            return jnp.zeros((1, 1), jnp.float32)  # nothing computed from this is kept

        return jax.tree.leaves(fn(Row(size, reduce), *tiles[: len(arrays)])), lacking

    reductions: list[Reduction] = []
    probes = [ShapeDtypeStruct((1, 1), x.dtype) for x in arrays]
    jax.eval_shape(lambda *tiles: reductions.extend(how for how, _ in replay(*map(widen, tiles))[1]), *probes)

    totals: list[Array] = []
    for how in reductions:
        pass_name = f"{name}_pass{len(totals) + 1}"
        totals.append(
            reduce_tiles(lambda *t: replay(*t)[1][0][1], *arrays, *totals, axes=axes, how=how, name=pass_name)
        )

    results: dict[int, Array] = {}
    for shape in dict.fromkeys(out.shape for out in outputs):
        chosen = [n for n, out in enumerate(outputs) if out.shape == shape]
        # An output with one value a row can depend on the row's elements only through the reductions.
        needed = [
            x if jnp.broadcast_shapes(x.shape, shape) == shape else jnp.zeros((), x.dtype) for x in arrays
        ]
        body = functools.partial(lambda chosen, *tiles: [replay(*tiles)[0][n] for n in chosen], chosen)
        values = map_tiles(body, *needed, *totals, outputs=[outputs[n] for n in chosen], name=name)
        results.update(zip(chosen, values, strict=True))
    return [results[n] for n in range(len(outputs))]


def apply_rows(fn: Callable[..., Any], *arrays: Array, axes: Sequence[int], outputs: Any, name: str) -> Any:
    """`map_rows`, with a backward kernel too. `outputs` is one output or a tuple of them, as `fn` gives."""
    leaves, structure = jax.tree.flatten(outputs)

    def forward(*arrays: Array) -> Any:
        return jax.tree.unflatten(structure, map_rows(fn, *arrays, axes=axes, outputs=leaves, name=name))

    return differentiable(forward, functools.partial(_row_gradients, fn, axes, f"{name}_backward"), arrays)


def _row_gradients(
    fn: Callable[..., Any], axes: Sequence[int], name: str, arrays: Sequence[Array], d_out: Any
) -> tuple[Array | None, ...]:
    d_outs, shape = float_gradients(d_out), jnp.broadcast_shapes(*(x.shape for x in arrays))
    floats = [n for n, x in enumerate(arrays) if is_float(x)]
    if not d_outs or not floats:
        return (None,) * len(arrays)

    def body(row: Row, *tiles: Array) -> list[Array]:
        stretched = jnp.broadcast_arrays(*tiles)
        # Where an output has one value for each row, the row's elements share its gradient.
        dys = [t if dy.shape == shape else t / row.size for t, dy in zip(stretched, d_outs, strict=False)]
        spread = Row(row.size, functools.partial(_spread_reduction, row, dys[0].shape))
        gradients = pull_back(functools.partial(fn, spread), stretched[len(dys) :], dys, d_out)
        return [gradients[n] for n in floats]

    outputs = [like(x) if x.shape == shape else ShapeDtypeStruct(shape, jnp.float32) for x in arrays]
    results = map_rows(body, *d_outs, *arrays, axes=axes, outputs=[outputs[n] for n in floats], name=name)
    gradients = {
        n: dx if arrays[n].shape == shape else sum_like(arrays[n], lambda dx: dx, dx, name=f"{name}_sum")
        for n, dx in zip(floats, results, strict=True)
    }
    return tuple(gradients.get(n) for n in range(len(arrays)))


def _spread_reduction(row: Row, tile: tuple[int, ...], how: Reduction, x: Array) -> Array:
    """A reduction whose result fills the tile, and whose gradient is a reduction along the row again.

    Left to itself, JAX would sum the gradient over one tile, padding included, and not over the row.
    """
    x = jnp.broadcast_to(x, tile).astype(jnp.float32)
    result = jnp.broadcast_to(row.reduce(how, lax.stop_gradient(x)), tile)

    def backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, None]:
        (x, result), total = saved, row.sum(gradient)
        if how is SUM:
            return jnp.broadcast_to(total, tile), None
        # The compiler may compute x twice and round it differently, so a tie is anything within rounding.
        # Values of another order altogether, such as a mask's -1e9, say nothing about that rounding.
        is_comparable = jnp.abs(x) < 2**12 * (1 + jnp.abs(result))
        rounding = 2**-21 * row.max(jnp.where(is_comparable, jnp.abs(x), 0))
        is_extreme = ((x == result) | (jnp.abs(x - result) <= rounding)).astype(jnp.float32)
        return total * (is_extreme / row.sum(is_extreme)), None

    with_gradient = jax.custom_vjp(lambda x, result: result)
    with_gradient.defvjp(lambda x, result: (result, (x, result)), backward)
    return with_gradient(x, result)
