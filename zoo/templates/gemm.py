"""The GEMM template: a tiled matrix product with an optional epilogue.

GEMM is the BLAS name for a general matrix multiply. An [m, n] tile of the result is the sum, over tiles
along k, of an [m, k] tile of `a` times a [k, n] tile of `b`. The *epilogue* is elementwise work done on the
finished tile while it is still on the chip, such as adding a bias. `@tiled` supplies the argument `target`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from zoo.core.call import pallas_call, tiled
from zoo.core.operands import like
from zoo.core.target import Target
from zoo.core.tiles import Axis, Parts, dot, load, store
from zoo.templates.broadcasting import broadcast_spec, for_each_matrix
from zoo.templates.elementwise import map_tiles
from zoo.templates.reduce import sum_over


@tiled
def multiply_tiles(
    target: Target,
    a: Array,
    b: Array,
    *extras: Array,
    name: str,
    transpose_a: bool = False,
    transpose_b: bool = False,
    epilogue: Callable[..., Any] | None = None,
    dtype: Any = None,
) -> Any:
    """`epilogue(a @ b, *extras)` for stacks of matrices, with no gradient.

    Args:
        a: [..., m, k], or [..., k, m] with `transpose_a`.
        b: [..., k, n], or [..., n, k] with `transpose_b`. The leading axes of `a` and `b` broadcast.
        extras: Arrays that broadcast to the result. The epilogue gets their tiles in 32 bits.
        dtype: The result's type, by default that of `a`. A tuple of types, if the epilogue gives several.
    """
    stack, dtype = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]), dtype or a.dtype
    a, b, *others = (lax.broadcast_to_rank(jnp.asarray(x), len(stack) + 2) for x in (a, b, *extras))
    rows, depth = reversed(a.shape[-2:]) if transpose_a else a.shape[-2:]
    columns, itemsize = b.shape[-2 if transpose_b else -1], jnp.result_type(a, b).itemsize

    # Large tiles use each loaded element more often, and a CPU's compiler cuts them again to fit its caches.
    # With 8 rows or fewer there is little to reuse, and long runs of `b` matter more. On any processor, large
    # tiles pay only if there are enough of them to keep all of it busy. A shorter axis gets a shorter tile.
    # A CPU keeps a narrow tile of `b` in its cache whole, unless k is long.
    is_wide = rows > 128 and (transpose_a or min(depth, columns) > 768)
    is_large = itemsize == 2 and rows * columns >= 2**22
    m, n, k = target.tiles(
        {"m": rows, "n": columns, "k": depth},
        cpu=(512, 256 if is_wide else 96, 2048) if rows > 8 else (8, 128, 4096),
        tpu=(512, 512, 512),
        gpu=(128, 256, 64) if is_large else (64, 128, 128 // itemsize),
        matrix=True,
    )
    a_block = (k.tile, m.tile) if transpose_a else (m.tile, k.tile)
    b_block = (n.tile, k.tile) if transpose_b else (k.tile, n.tile)
    a_spec = pl.BlockSpec(a_block, lambda i, j, s: (s, i) if transpose_a else (i, s))
    b_spec = pl.BlockSpec(b_block, lambda i, j, s: (j, s) if transpose_b else (s, j))

    def product(a_ref: Any, b_ref: Any, s: Array) -> Array:
        # Padding along k would be summed into real results. Padding along m and n lands beyond the edge.
        a_tile = k.mask(a_ref[...], s, 0 if transpose_a else 1)
        b_tile = k.mask(b_ref[...], s, 1 if transpose_b else 0)
        return dot(a_tile, b_tile, transpose_a=transpose_a, transpose_b=transpose_b)

    tile_count, loaded = math.prod(stack) * m.count * n.count, (m.tile + n.tile) * k.tile
    parts = target.parts(k.count, programs=tile_count, elements=loaded, matrix=True)
    if parts.count > 1:  # too few output tiles to keep the processor busy
        partial = for_each_matrix(_split_k(product, [a_spec, b_spec], m, n, parts, name), a, b)
        return _add_up(partial, extras, epilogue, dtype, name)

    def matmul_kernel(a_ref: Any, b_ref: Any, extra_refs: list[Any], out_ref: Any, total_ref: Any) -> None:
        s = pl.program_id(2)

        @pl.when(s == 0)
        def _() -> None:
            total_ref[...] = jnp.zeros_like(total_ref)

        total_ref[...] += product(a_ref, b_ref, s)

        @pl.when(s == k.count - 1)
        def _() -> None:
            tiles = epilogue(total_ref[...], *map(load, extra_refs)) if epilogue else total_ref[...]
            jax.tree.map(store, out_ref, tiles)

    out = jax.tree.map(lambda dtype: ShapeDtypeStruct((rows, columns), dtype), dtype)  # one, or several
    out_spec = pl.BlockSpec((m.tile, n.tile), lambda i, j, s: (i, j))
    launch = pallas_call(
        matmul_kernel,
        [out],
        name=name,
        grid=(m.count, n.count, k.count),
        in_specs=[
            a_spec,
            b_spec,
            [broadcast_spec(x, (m.tile, n.tile), lambda i, j, s: (i, j)) for x in others],
        ],
        out_specs=[jax.tree.map(lambda _: out_spec, out)],
        scratch_shapes=[pltpu.VMEM((m.tile, n.tile), jnp.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
    )
    return for_each_matrix(launch, a, b, others)[0]  # which adds the stack's axes to the front of the grid


def _split_k(
    product: Callable[..., Array], specs: list[Any], m: Axis, n: Axis, parts: Parts, name: str
) -> Callable[..., Array]:
    """For a small result with a long k, which has too few tiles to keep the processor busy.

    Each part of k gets a position on one more axis of the grid, and sums into a matrix of its own.
    """

    def split_k_kernel(a_ref: Any, b_ref: Any, partial_ref: Any) -> None:
        part, step = pl.program_id(0), pl.program_id(3)

        @pl.when(step == 0)
        def _() -> None:
            partial_ref[...] = jnp.zeros_like(partial_ref)

        @pl.when(parts.has(part, step))
        def _() -> None:
            partial_ref[...] += product(a_ref, b_ref, parts.index(part, step))

    def by_part(spec: Any) -> pl.BlockSpec:
        return spec.replace(index_map=lambda part, i, j, step: spec.index_map(i, j, parts.index(part, step)))

    return pallas_call(
        split_k_kernel,
        ShapeDtypeStruct((parts.count, m.size, n.size), jnp.float32),
        name=name,
        grid=(parts.count, m.count, n.count, parts.steps),
        in_specs=[by_part(spec) for spec in specs],
        out_specs=pl.BlockSpec((None, m.tile, n.tile), lambda part, i, j, step: (part, i, j)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",)),
    )


def _add_up(partial: Array, extras: Sequence[Array], epilogue: Any, dtype: Any, name: str) -> Any:
    """From the partial products of `_split_k`, [..., parts, m, n], to the result."""
    total = sum_over(partial, [-3], dtype=jnp.float32 if epilogue else dtype, name=f"{name}_parts")
    total = total.squeeze(-3)
    if not epilogue:
        return total
    dtypes, structure = jax.tree.flatten(dtype)
    outputs = [like(total, dtype) for dtype in dtypes]
    return jax.tree.unflatten(
        structure, map_tiles(epilogue, total, *extras, outputs=outputs, name=f"{name}_epilogue")
    )


def product_gradients(a: Array, b: Array, dc: Array, *, name: str) -> tuple[Array, Array]:
    """The gradients of `a @ b`: dA = dC Bᵀ and dB = Aᵀ dC."""

    def factors(operand: Array, k_axis: int, *arrays: Array) -> list[Array]:
        """A broadcast operand's gradient is also summed over the stack, so those axes become a part of k."""
        own = lax.broadcast_to_rank(operand, dc.ndim).shape
        summed = [axis for axis in range(dc.ndim - 2) if own[axis] != dc.shape[axis]]
        first, stop = dc.ndim + k_axis - len(summed), dc.ndim + k_axis
        moved = [jnp.moveaxis(lax.broadcast_to_rank(x, dc.ndim), summed, range(first, stop)) for x in arrays]
        return [lax.collapse(x, first, stop + 1) for x in moved]

    da = multiply_tiles(*factors(a, -1, dc, b), transpose_b=True, dtype=a.dtype, name=f"{name}_left")
    db = multiply_tiles(*factors(b, -2, a, dc), transpose_a=True, dtype=b.dtype, name=f"{name}_right")
    return da.reshape(a.shape), db.reshape(b.shape)
