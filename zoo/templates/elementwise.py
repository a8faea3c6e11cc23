"""The elementwise template: each output element depends only on the inputs at its own position."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental.pallas import tpu as pltpu

from zoo.core.call import pallas_call, tiled
from zoo.core.operands import is_float, like
from zoo.core.target import Target
from zoo.core.tiles import store, widen
from zoo.templates.broadcasting import Layout, broadcast_spec, load_all
from zoo.templates.gradients import differentiable, float_gradients, pull_back
from zoo.templates.reduce import reduce_tiles, sum_like


@tiled
def map_tiles(
    target: Target, fn: Callable[..., Any], *arrays: Array, outputs: Sequence[ShapeDtypeStruct], name: str
) -> list[Array]:
    """Apply `fn` to tiles of arrays that broadcast together, with no gradient.

    `fn` gets each tile in 32 bits, and gives a tile for each output. Padding needs no mask here: whatever
    is computed from it lands beyond the edge.
    """
    layout = Layout.of([*arrays, *outputs])
    *stack, height, width = layout.sizes
    # Tiles are as wide as can be, because a row is contiguous in memory. Their size is a share of a CPU's
    # second-level cache, of a TPU's vector memory, or of a GPU's registers.
    rows, columns = target.tiles(
        {"rows": height, "columns": width}, cpu=(1, 2**15), tpu=(8, 2**14), gpu=(1, 2**12), stretch=True
    )
    block = (*[None] * len(stack), rows.tile, columns.tile)

    def elementwise_kernel(in_refs: list[Any], *out_refs: Any) -> None:
        for out_ref, tile in zip(out_refs, jax.tree.leaves(fn(*load_all(in_refs, arrays))), strict=True):
            store(out_ref, tile)

    inputs, out_shape = [layout.merge(x) for x in arrays], [layout.merge(y) for y in outputs]
    results = pallas_call(
        elementwise_kernel,
        out_shape,
        name=name,
        grid=(*(max(size, 1) for size in stack), rows.count, columns.count),
        in_specs=[[broadcast_spec(x, block, lambda *ids: ids) for x in inputs]],
        out_specs=[broadcast_spec(y, block, lambda *ids: ids) for y in out_shape],
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel" for _ in block]),
    )(inputs)
    return [y.reshape(output.shape) for y, output in zip(results, outputs, strict=True)]


def apply_elementwise(
    fn: Callable[..., Any],
    *arrays: Array,
    name: str,
    gradient: Callable[..., Sequence[Array]] | None = None,
    dtypes: Any = None,
) -> Any:
    """Apply `fn` to arrays that broadcast together, with a backward kernel too.

    Args:
        fn: From a tile of each array, one tile or a tuple of them.
        arrays: Integer and boolean ones get no gradient.
        name: The kernel's name.
        gradient: From the result's gradient and a tile of each array, a gradient for each array.
            Without it, JAX differentiates `fn` inside the kernel.
        dtypes: The type of each result, by default the first array's.
    """
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays))
    probes = [ShapeDtypeStruct((1, 1), x.dtype) for x in arrays]
    results, structure = jax.tree.flatten(jax.eval_shape(lambda *tiles: fn(*map(widen, tiles)), *probes))
    outputs = [
        ShapeDtypeStruct(shape, t) for t in jax.tree.leaves(dtypes) or [arrays[0].dtype] * len(results)
    ]

    def forward(*arrays: Array) -> Any:
        return jax.tree.unflatten(structure, map_tiles(fn, *arrays, outputs=outputs, name=name))

    backward = functools.partial(elementwise_gradients, fn, name=f"{name}_backward", gradient=gradient)
    return differentiable(forward, backward, arrays)


def sum_elementwise(
    fn: Callable[..., Array], *arrays: Array, axes: Sequence[int], name: str, dtype: Any, divisor: int = 1
) -> Array:
    """The sum of `fn(*arrays)` over `axes`, which stay with size 1, with backward kernels too.

    The terms never leave the chip. Each gradient has a kernel of its own, so that XLA can drop those that
    nobody asked for, such as that of a loss's target.
    """

    def forward(*arrays: Array) -> Array:
        return reduce_tiles(fn, *arrays, axes=axes, finish=lambda s: s / divisor, dtype=dtype, name=name)

    def backward(arrays: Sequence[Array], d_out: Array) -> tuple[Array | None, ...]:
        def of(n: int) -> Array | None:
            return elementwise_gradients(
                lambda *tiles: fn(*tiles) / divisor, arrays, d_out, name=f"{name}_backward", wanted=[n]
            )[n]

        return tuple(map(of, range(len(arrays))))

    return differentiable(forward, backward, arrays)


def elementwise_gradients(
    fn: Callable[..., Any],
    arrays: Sequence[Array],
    d_out: Any,
    *,
    name: str,
    gradient: Callable[..., Sequence[Array]] | None = None,
    wanted: Sequence[int] | None = None,
) -> tuple[Array | None, ...]:
    """The backward kernels, for all arrays or the `wanted` ones. An array that was broadcast gets a sum."""
    d_outs, shape = float_gradients(d_out), jnp.broadcast_shapes(*(x.shape for x in arrays))

    def tile_gradients(wanted: Sequence[int], *tiles: Array) -> list[Array]:
        # Stretching the tiles first keeps the sum for a broadcast array out of the derivative.
        stretched = jnp.broadcast_arrays(*tiles)
        dys, xs = stretched[: len(d_outs)], stretched[len(d_outs) :]
        if gradient:
            gradients = gradient(jax.tree.unflatten(jax.tree.structure(d_out), dys), *xs)
        else:
            gradients = pull_back(fn, xs, dys, d_out)
        return [gradients[n] for n in wanted]

    floats = [n for n in wanted or range(len(arrays)) if is_float(arrays[n]) and d_outs]
    whole = [n for n in floats if arrays[n].shape == shape]
    gradients: dict[int, Array] = {}
    if whole:
        body = functools.partial(tile_gradients, whole)
        results = map_tiles(body, *d_outs, *arrays, outputs=[like(arrays[n]) for n in whole], name=name)
        gradients.update(zip(whole, results, strict=True))
    for n in set(floats) - set(whole):
        one = functools.partial(lambda n, *tiles: tile_gradients([n], *tiles)[0], n)
        gradients[n] = sum_like(arrays[n], one, *d_outs, *arrays, name=f"{name}_sum")
    return tuple(gradients.get(n) for n in range(len(arrays)))
