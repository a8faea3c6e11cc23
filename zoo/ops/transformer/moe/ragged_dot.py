"""The ragged dot, or grouped matmul: each group of rows is multiplied by a matrix of its own.

    y[rows of g] = x[rows of g] W[g]
    dx[rows of g] = dy[rows of g] W[g]ᵀ        dW[g] = x[rows of g]ᵀ dy[rows of g]

The groups' sizes are data, so no shape may depend on them. The rows are cut into tiles as usual, and a
small table says which groups each tile meets. A tile that meets several is multiplied once for each, and
keeps only the rows that belong to it. So the work is that of one matmul plus at most one tile a group.

For dW the roles are exchanged: each group sums over the tiles that it meets. visits.py has the grid of both.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float, Int

from zoo.core import arguments
from zoo.core.call import pallas_call, tiled
from zoo.core.jit import jitted
from zoo.core.registry import operator
from zoo.core.target import Target
from zoo.core.tiles import Axis, dot, store, widen
from zoo.ops.transformer.moe.cases import ragged_dot as cases
from zoo.ops.transformer.moe.visits import Visits


def ragged_dot_reference(lhs: Array, rhs: Array, group_sizes: Array) -> Array:
    ends, row = jnp.cumsum(group_sizes)[:, None], jnp.arange(len(lhs))
    belongs = (ends - group_sizes[:, None] <= row) & (row < ends)
    return jnp.einsum("gmk,gkn->mn", jnp.where(belongs[:, :, None], lhs, 0), rhs)


def _row_tile(rows: int, groups: int, least: int, most: int) -> int:
    """Each group wastes up to a tile of rows, so a tile should be shorter than the average group."""
    return min(max(pl.next_power_of_2(rows // groups) // 4, least), most)


def _visits(target: Target, outputs: int, inputs: int, depth: int = 1) -> Visits:
    """On a TPU all the outputs share one list of visits."""
    return Visits(Axis(outputs, target.pick(cpu=1, tpu=outputs, gpu=1)), inputs, depth)


def _within(rows: Axis, t: Array, start: Array, end: Array, tile: Array) -> Array:
    """Row tile `t`, with zeros outside the rows from `start` up to `end`."""
    row = t * rows.tile + lax.broadcasted_iota(jnp.int32, tile.shape, 0)
    return jnp.where((start <= row) & (row < end), widen(tile), 0).astype(tile.dtype)


@tiled
def _multiply(target: Target, x: Array, w: Array, edges: Array, *, transpose: bool, name: str) -> Array:
    """Rows `edges[g]` up to `edges[g + 1]` of x, times `w[g]` or its transpose."""
    between = functools.partial(_row_tile, len(x), len(w))
    rows, n, k = target.tiles(
        {"rows": len(x), "n": w.shape[1 if transpose else 2], "k": x.shape[1]},
        cpu=(between(32, 512), 1024, 2048),
        tpu=(between(128, 512), 512, 512),
        gpu=(between(16, 64), 128, 32),
        matrix=True,
    )
    visits = _visits(target, rows.count, len(w), k.count)

    # Empty groups go to the back of the list, where no tile meets them. Their weights are never read.
    is_empty = edges[:-1] == edges[1:]
    group = jnp.argsort(is_empty, stable=True).astype(jnp.int32)
    starts, ends = (jnp.where(is_empty, rows.count * rows.tile, e)[group] for e in (edges[:-1], edges[1:]))
    tile_starts = jnp.arange(rows.count, dtype=jnp.int32) * rows.tile
    first = jnp.searchsorted(ends, tile_starts, side="right").astype(jnp.int32)
    stop = jnp.searchsorted(starts, tile_starts + rows.tile).astype(jnp.int32)

    def ragged_kernel(tables: Any, groups: Any, x_ref: Any, w_ref: Any, out_ref: Any, total_ref: Any) -> None:
        starts_ref, ends_ref = groups[1:]
        t, g, s, has_work, is_first, is_last = visits.at(pl.program_id(0), pl.program_id(2), tables)

        @pl.when(is_first)
        def _() -> None:
            total_ref[...] = jnp.zeros_like(total_ref)

        @pl.when(has_work)
        def _() -> None:
            x_tile, w_tile = k.mask(x_ref[...], s, 1), k.mask(w_ref[...], s, 1 if transpose else 0)
            product = dot(x_tile, w_tile, transpose_b=transpose)
            total_ref[...] += _within(rows, t, starts_ref[g], ends_ref[g], product)

        @pl.when(is_last)
        def _() -> None:
            store(out_ref, total_ref[...])

    def x_index(i: Any, j: Any, step: Any, tables: Any, groups: Any) -> tuple[Any, ...]:
        return (visit := visits.at(i, step, tables)).output, visit.k

    def w_index(i: Any, j: Any, step: Any, tables: Any, groups: Any) -> tuple[Any, ...]:
        visit, (group_ref, _, _) = visits.at(i, step, tables), groups
        return group_ref[visit.input], *((j, visit.k) if transpose else (visit.k, j))

    def out_index(i: Any, j: Any, step: Any, tables: Any, groups: Any) -> tuple[Any, ...]:
        return visits.at(i, step, tables).output, j

    return pallas_call(
        ragged_kernel,
        ShapeDtypeStruct((rows.size, n.size), x.dtype),
        name=name,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(visits.outputs.count, n.count, visits.steps),
            in_specs=[
                pl.BlockSpec((rows.tile, k.tile), x_index),
                pl.BlockSpec((None, n.tile, k.tile) if transpose else (None, k.tile, n.tile), w_index),
            ],
            out_specs=pl.BlockSpec((rows.tile, n.tile), out_index),
            scratch_shapes=[pltpu.VMEM((rows.tile, n.tile), jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
    )(visits.tables(first, stop), (group, starts, ends), x, w)


@tiled
def _weight_gradient(target: Target, x: Array, dy: Array, edges: Array, dtype: Any) -> Array:
    groups = len(edges) - 1
    between = functools.partial(_row_tile, len(x), groups)
    rows, k, n = target.tiles(
        {"rows": len(x), "k": x.shape[1], "n": dy.shape[1]},
        cpu=(between(32, 512), 1024, 1024),
        tpu=(between(128, 512), 512, 512),
        gpu=(between(16, 64), 64, 64),
        matrix=True,
    )
    visits, first = _visits(target, groups, rows.count), edges[:-1] // rows.tile
    stop = jnp.where(edges[:-1] < edges[1:], (edges[1:] - 1) // rows.tile + 1, first)

    def weight_kernel(
        tables: Any, edges_ref: Any, x_ref: Any, dy_ref: Any, dw_ref: Any, total_ref: Any
    ) -> None:
        g, t, _k, has_work, is_first, is_last = visits.at(pl.program_id(0), pl.program_id(3), tables)

        @pl.when(is_first)
        def _() -> None:
            total_ref[...] = jnp.zeros_like(total_ref)

        @pl.when(has_work)
        def _() -> None:
            # Both factors are masked: a zero in one would not cancel another group's NaN in the other.
            x, dy = (_within(rows, t, edges_ref[g], edges_ref[g + 1], ref[...]) for ref in (x_ref, dy_ref))
            total_ref[...] += dot(x, dy, transpose_a=True)

        @pl.when(is_last)
        def _() -> None:
            store(dw_ref, total_ref[...])

    return pallas_call(
        weight_kernel,
        ShapeDtypeStruct((groups, k.size, n.size), dtype),
        name="ragged_dot_backward_rhs",
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(visits.outputs.count, k.count, n.count, visits.steps),
            in_specs=[
                pl.BlockSpec((rows.tile, k.tile), lambda g, i, j, s, t, _: (visits.at(g, s, t).input, i)),
                pl.BlockSpec((rows.tile, n.tile), lambda g, i, j, s, t, _: (visits.at(g, s, t).input, j)),
            ],
            out_specs=pl.BlockSpec(
                (None, k.tile, n.tile), lambda g, i, j, s, t, _: (visits.at(g, s, t).output, i, j)
            ),
            scratch_shapes=[pltpu.VMEM((k.tile, n.tile), jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",)),
    )(visits.tables(first, stop), edges, x, dy)


@jax.custom_vjp
def _grouped(x: Array, w: Array, edges: Array) -> Array:
    return _multiply(x, w, edges, transpose=False, name="ragged_dot")


def _grouped_backward(saved: tuple[Array, Array, Array], dy: Array) -> tuple[Array, Array, None]:
    x, w, edges = saved
    dx = _multiply(dy, w, edges, transpose=True, name="ragged_dot_backward_lhs")
    return dx, _weight_gradient(x, dy, edges, w.dtype), None


_grouped.defvjp(lambda *args: (_grouped(*args), args), _grouped_backward)


@jitted
def multiply_groups(lhs: Array, rhs: Array, group_sizes: Array) -> Array:
    """`ragged_dot` without its checks. `lhs` may be float32 beside a 16-bit `rhs`."""
    if lhs.size == 0 or rhs.size == 0:
        return jnp.zeros_like(lhs, shape=(len(lhs), rhs.shape[2]))
    # The limits keep every tile inside its array, whatever traced sizes hold.
    sizes = jnp.clip(group_sizes.astype(jnp.int32), 0, len(lhs))
    return _grouped(lhs, rhs, jnp.minimum(jnp.cumsum(jnp.pad(sizes, (1, 0)), dtype=jnp.int32), len(lhs)))


@operator(
    family="mixture of experts",
    reference=ragged_dot_reference,
    cases=cases.RAGGED_DOT,
    flops=lambda lhs, rhs, group_sizes: 2 * lhs.size * rhs.shape[2],
    peer=lax.ragged_dot,
)
def ragged_dot(
    lhs: Float[Array, "rows in"], rhs: Float[Array, "groups in out"], group_sizes: Int[Array, "groups"]
) -> Float[Array, "rows out"]:
    r"""Multiply each group of rows by its own matrix, as `jax.lax.ragged_dot` does.

    $$y_i = x_i \, W_{\operatorname{group}(i)}$$

    Args:
        lhs: [rows, in]: the rows of group 0, then those of group 1, and so on. Rows past the last group
            give zeros, get a gradient of zero and cost no arithmetic.
        rhs: [groups, in, out].
        group_sizes: [groups]. They may be traced, and may be 0. Under `jax.jit` they are not known in time
            to refuse bad ones: a negative size counts as 0, and groups end where the rows do.

    Returns:
        [rows, out].

    Examples:
        >>> zoo.ragged_dot(jnp.ones((4, 1)), jnp.array([[[10.0]], [[20.0]], [[30.0]]]), jnp.array([2, 0, 1]))
        Array([[10.],
               [10.],
               [30.],
               [ 0.]], dtype=float32)
    """
    arguments.floats(lhs=lhs, rhs=rhs)
    arguments.integers("group_sizes", group_sizes)
    if lhs.ndim != 2 or rhs.ndim != 3 or lhs.shape[1] != rhs.shape[1]:
        raise ValueError(
            f"ragged_dot needs lhs [rows, in] and rhs [groups, in, out], but got shapes {lhs.shape} and "
            f"{rhs.shape}. For weights stored as [groups, out, in], pass rhs.swapaxes(1, 2)."
        )
    if group_sizes.shape != rhs.shape[:1]:
        raise ValueError(
            f"group_sizes must have one size for each matrix of rhs, shape {rhs.shape[:1]}, but has shape "
            f"{group_sizes.shape}. Give an unused matrix the size 0."
        )
    if not isinstance(group_sizes, jax.core.Tracer):
        sizes = np.asarray(group_sizes)
        if (sizes < 0).any():
            raise ValueError(f"group_sizes must not be negative, but holds {sizes.min()}.")
        if sizes.sum() > len(lhs):
            raise ValueError(
                f"group_sizes must add up to at most the {len(lhs)} rows of lhs, but adds up to "
                f"{sizes.sum()}. If it holds the groups' ends, pass jnp.diff(group_sizes, prepend=0)."
            )
    return multiply_groups(lhs, rhs, group_sizes)
