"""The backward kernels of flash attention.

Each tile of probabilities P is computed again from the saved peak and total. Then

    dV = Pᵀ dO        dS = P (dO Vᵀ − δ)        dQ = dS K        dK = dSᵀ Q

where δ = Σ dO O is one number for each query, which a small kernel computes first. dK and dV sum over
queries, but dQ sums over keys. If all of a head's dQ fits on the chip, one kernel adds to all three, and the
heads run side by side. Otherwise dQ has a kernel of its own, which computes P and dS once more. An additive
mask gets another.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from zoo.core.call import pallas_call, tiled
from zoo.core.operands import is_float, like
from zoo.core.target import Target
from zoo.core.tiles import dot, load, store
from zoo.ops.transformer.attention.flash import finite, flash_forward, nearest, reciprocal, tile_scores
from zoo.ops.transformer.attention.scores import Masks, Options, Position, Scalars, Scores
from zoo.templates.broadcasting import broadcast_spec
from zoo.templates.rows import Row, map_rows


class Inputs(NamedTuple):
    """What every backward kernel reads: as arrays, as BlockSpecs or as refs."""

    q: Any
    k: Any
    v: Any
    masks: Masks
    peak: Any
    total: Any
    d_out: Any
    delta: Any


class _Tiles(NamedTuple):
    """The factors of the three products, and the gradient of the scores."""

    q: Array
    k: Array
    d_out: Array
    p: Array
    d_qk: Array
    ds: Array


def delta_of(out: Array, d_out: Array, d_lse: Array) -> Array:
    """δ, less the gradient of log-sum-exp, whose derivative with respect to a score is P too."""

    def delta(row: Row, out: Array, d_out: Array, d_lse: Array) -> Array:
        return row.sum(d_out * out) - d_lse

    name = "attention_backward_delta"
    return map_rows(delta, out, d_out, d_lse, axes=[out.ndim - 1], outputs=[like(d_lse)], name=name)[0]


def _recompute(scores: Scores, scalars: Scalars, refs: Inputs, at: Position) -> _Tiles:
    q, d_out = (scores.load_queries(ref, at) for ref in (refs.q, refs.d_out))
    k, v = (scores.load_keys(ref, scalars, at) for ref in (refs.k, refs.v))
    peak, total, delta = (
        scores.queries.mask(load(ref), at.i, 0) for ref in (refs.peak, refs.total, refs.delta)
    )
    s, slope = scores.tile(q, k, scalars, refs.masks, at)
    p = jnp.exp(s - finite(peak)) * reciprocal(total)
    dp = scores.drop(dot(d_out, v, transpose_b=True), scalars, refs.masks, at)
    ds = p * (dp - delta)
    dropped = scores.drop(p, scalars, refs.masks, at)
    return _Tiles(q, k, d_out, dropped.astype(q.dtype), (ds * slope).astype(q.dtype), ds)


def _specs(scores: Scores, inputs: Inputs, position: Callable[..., Position]) -> Inputs:
    """`position` takes the arguments of an index map, and gives the tile of scores that the step works on."""
    queries, keys = scores.queries.tile, scores.keys.tile

    def by_query(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, None, queries, x.shape[-1]), lambda *ids: (*position(*ids)[:4], 0))

    def by_key(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, None, keys, x.shape[-1]), lambda *ids: ((at := position(*ids)).b, at.h, at.j, 0)
        )

    masks = jax.tree.map(
        lambda x: broadcast_spec(x, (None, None, None, queries, keys), position), inputs.masks
    )
    return Inputs(by_query(inputs.q), by_key(inputs.k), by_key(inputs.v), masks, *map(by_query, inputs[4:]))


def _query_gradient(scores: Scores, scalars: Scalars, inputs: Inputs) -> Array:
    """The forward kernel's grid: a tile of queries walks along the keys."""

    def query_kernel(scalar_refs: Scalars, refs: Inputs, dq_ref: Any, total_ref: Any) -> None:
        at = Position(*map(pl.program_id, range(5)))
        start, stop = scores.key_range(scalar_refs, at.b, at.i)

        @pl.when(at.j == 0)
        def _() -> None:
            total_ref[...] = jnp.zeros_like(total_ref)

        @pl.when((start <= at.j) & (at.j < stop))
        def _() -> None:
            tiles = _recompute(scores, scalar_refs, refs, at)
            total_ref[...] += dot(tiles.d_qk, tiles.k)

        @pl.when(at.j == scores.keys.count - 1)
        def _() -> None:
            store(dq_ref, total_ref[...])

    def position(b: Any, h: Any, g: Any, i: Any, j: Any, scalar_refs: Scalars) -> Position:
        return Position(b, h, g, i, nearest(j, *scores.key_range(scalar_refs, b, i)))

    specs = _specs(scores, inputs, position)
    return pallas_call(
        query_kernel,
        like(inputs.q),
        name="attention_backward_query",
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(*inputs.q.shape[:3], scores.queries.count, scores.keys.count),
            in_specs=[specs],
            out_specs=specs.q,
            scratch_shapes=[pltpu.VMEM(specs.q.block_shape[-2:], jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 4 + ("arbitrary",)),
    )(scalars, inputs)


def _gradients(scores: Scores, scalars: Scalars, inputs: Inputs, *, with_queries: bool) -> list[Array]:
    """dK, dV and perhaps dQ. A tile of keys walks along the queries of every head that shares it."""
    (batch, key_heads, group, length, width), queries = inputs.q.shape, scores.queries

    def key_kernel(scalar_refs: Scalars, refs: Inputs, out_refs: list[Any], k_sum: Any, v_sum: Any) -> None:
        (dk_ref, dv_ref, *dq_refs), (b, h, j, g, i) = out_refs, map(pl.program_id, range(5))
        start, stop = scores.query_range(scalar_refs, b, j)

        @pl.when(with_queries and j == 0)
        def _() -> None:
            dq_refs[0][g, i] = jnp.zeros((queries.tile, width), jnp.float32)

        @pl.when((g == 0) & (i == 0))
        def _() -> None:
            k_sum[...], v_sum[...] = jnp.zeros_like(k_sum), jnp.zeros_like(v_sum)

        @pl.when((start <= i) & (i < stop))
        def _() -> None:
            tiles = _recompute(scores, scalar_refs, refs, Position(b, h, g, i, j))
            k_sum[...] += dot(tiles.d_qk, tiles.q, transpose_a=True)
            v_sum[...] += dot(tiles.p, tiles.d_out, transpose_a=True)
            if with_queries:
                dq_refs[0][g, i] += dot(tiles.d_qk, tiles.k)

        @pl.when((g == group - 1) & (i == queries.count - 1))
        def _() -> None:
            store(dk_ref, k_sum[...])
            store(dv_ref, v_sum[...])

    def position(b: Any, h: Any, j: Any, g: Any, i: Any, scalar_refs: Scalars) -> Position:
        return Position(b, h, g, nearest(i, *scores.query_range(scalar_refs, b, j)), j)

    specs = _specs(scores, inputs, position)
    dq = ShapeDtypeStruct((batch, key_heads, group, queries.count, queries.tile, width), jnp.float32)
    dq_spec = pl.BlockSpec((None, None, *dq.shape[2:]), lambda b, h, *_: (b, h, 0, 0, 0, 0))
    along_keys: Any = "arbitrary" if with_queries else "parallel"
    dk, dv, *dqs = pallas_call(
        key_kernel,
        [[like(inputs.k), like(inputs.v), *[dq] * with_queries]],
        name="attention_backward" if with_queries else "attention_backward_key_value",
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(batch, key_heads, scores.keys.count, group, queries.count),
            in_specs=[specs],
            out_specs=[[specs.k, specs.v, *[dq_spec] * with_queries]],
            scratch_shapes=[pltpu.VMEM(spec.block_shape[-2:], jnp.float32) for spec in (specs.k, specs.v)],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", along_keys, "arbitrary", "arbitrary")
        ),
    )(scalars, inputs)[0]
    return [dk, dv, *(lax.collapse(x, 3, 5)[..., :length, :].astype(inputs.q.dtype) for x in dqs)]


def _mask_gradient(scores: Scores, scalars: Scalars, inputs: Inputs) -> Array:
    """dS, summed along every axis on which the mask was broadcast. Those axes come last in the grid."""
    mask, counts = inputs.masks.mask, (*inputs.q.shape[:3], scores.queries.count, scores.keys.count)
    summed = [axis for axis in range(5) if mask.shape[axis] == 1]
    order = [*(axis for axis in range(5) if axis not in summed), *summed]

    def position(*ids: Any) -> Position:
        return Position(*(ids[order.index(axis)] for axis in range(5)))

    def mask_kernel(scalar_refs: Scalars, refs: Inputs, d_mask_ref: Any, total_ref: Any) -> None:
        at = position(*map(pl.program_id, range(5)))

        @pl.when(sum(at[axis] for axis in summed) == 0)
        def _() -> None:
            total_ref[...] = jnp.zeros_like(total_ref)

        ds = _recompute(scores, scalar_refs, refs, at).ds
        for dim in (1, 0):
            ds = ds.sum(axis=dim, keepdims=True) if total_ref.shape[dim] == 1 else ds
        total_ref[...] += ds

        @pl.when(sum(counts[axis] - 1 - at[axis] for axis in summed) == 0)
        def _() -> None:
            store(d_mask_ref, total_ref[...])

    specs = _specs(scores, inputs, position)
    semantics: Any = tuple("arbitrary" if axis in summed else "parallel" for axis in order)
    return pallas_call(
        mask_kernel,
        like(mask),
        name="attention_backward_mask",
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=tuple(counts[axis] for axis in order),
            in_specs=[specs],
            out_specs=specs.masks.mask,
            scratch_shapes=[pltpu.VMEM(specs.masks.mask.block_shape[-2:], jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
    )(scalars, inputs)


@tiled
def flash_backward(target: Target, options: Options, scalars: Scalars, inputs: Inputs) -> tuple[Any, ...]:
    """The gradients of q, k, v and the masks."""
    scores = tile_scores(target, options, inputs.q, inputs.v, backward=True)
    fits = 0 < math.prod(inputs.q.shape[2:]) <= target.pick(cpu=2**20, tpu=2**16, gpu=2**12)
    has_enough_heads = math.prod(inputs.q.shape[:2]) >= target.pick(cpu=8, tpu=1, gpu=128)
    with_queries = fits and (has_enough_heads or scores.keys.count == 1)
    dk, dv, *dqs = _gradients(scores, scalars, inputs, with_queries=with_queries)
    dq = dqs[0] if with_queries else _query_gradient(scores, scalars, inputs)
    return dq, dk, dv, Masks(_mask_gradient(scores, scalars, inputs) if is_float(inputs.masks.mask) else None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def flash_attention(
    options: Options, q: Array, k: Array, v: Array, masks: Masks, scalars: Scalars
) -> tuple[Array, Array]:
    """The attention output, and the log-sum-exp of each query's scores, with their gradients."""
    out, lse, _, _ = flash_forward(options, q, k, v, masks, scalars, q.dtype)
    return out, lse


def _saving(options: Options, q: Array, k: Array, v: Array, masks: Masks, scalars: Scalars) -> Any:
    # The backward pass subtracts δ from numbers close to it, so δ needs the output before it is rounded.
    out, lse, peak, total = flash_forward(options, q, k, v, masks, scalars, jnp.float32)
    # Peak and total are kept apart, because under a mask of -1e38 their sum, lse, loses the total.
    return (out.astype(q.dtype), lse), (scalars, (q, k, v, masks, out, peak, total))


def _backward(options: Options, saved: Any, gradients: tuple[Array, Array]) -> tuple[Any, ...]:
    (scalars, (q, k, v, masks, out, peak, total)), (d_out, d_lse) = saved, gradients
    inputs = Inputs(q, k, v, masks, peak, total, d_out, delta_of(out, d_out, d_lse))
    return *flash_backward(options, scalars, inputs), None


flash_attention.defvjp(_saving, _backward)
