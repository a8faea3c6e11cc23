"""The forward kernel of flash attention (Dao and others, 2022), which never holds the score matrix.

A tile of queries walks along the keys, and keeps three accumulators for each query: the largest score so far
(`peak`), the sum of exp(score − peak) (`total`), and the values summed with those weights (`mix`). When a new
tile raises the peak, the two sums are scaled down to match. At the end, one division gives softmax.

Several query heads may share a key head. They are a *group*, and have an axis of their own. `Masks` holds
the optional masks, and `Scalars` each batch row's offset and length. scores.py applies both to a tile.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from zoo.core.call import pallas_call, tiled
from zoo.core.target import Target
from zoo.core.tiles import dot, store
from zoo.ops.transformer.attention.scores import Masks, Options, Position, Scalars, Scores
from zoo.templates.broadcasting import broadcast_spec


def start_softmax(peak_ref: Any, total_ref: Any, mix_ref: Any) -> None:
    """The accumulators of queries that have seen no key."""
    peak_ref[...] = jnp.full_like(peak_ref, -jnp.inf)
    total_ref[...] = jnp.zeros_like(total_ref)
    mix_ref[...] = jnp.zeros_like(mix_ref)


def add_to_softmax(
    peak_ref: Any, total_ref: Any, mix_ref: Any, s: Array, v: Array, drop: Callable[..., Array] = lambda p: p
) -> None:
    """Take in one tile of scores, and the values of its keys. `drop` applies dropout."""
    peak = jnp.maximum(peak_ref[...], s.max(axis=1, keepdims=True))
    shrink, weights = jnp.exp(peak_ref[...] - finite(peak)), jnp.exp(s - finite(peak))
    total_ref[...] = total_ref[...] * shrink + weights.sum(axis=1, keepdims=True)
    mix_ref[...] = mix_ref[...] * shrink + dot(drop(weights).astype(v.dtype), v)
    peak_ref[...] = peak


def finite(peak: Array) -> Array:
    """A query that has seen no key has peak -inf, and -inf − -inf would be NaN."""
    return jnp.where(peak == -jnp.inf, 0, peak)


def reciprocal(total: Array) -> Array:
    """A query that has seen no key has total 0, and its output is 0."""
    return 1 / jnp.where(total == 0, 1, total)


def tile_scores(target: Target, options: Options, q: Array, v: Array, *, backward: bool = False) -> Scores:
    """Cut the queries and the keys into tiles. A tile always has the whole width of a head."""
    width, dtype = max(q.shape[-1], v.shape[-1]), target.factor_type(q.dtype)
    on_tpu = 512 if width <= 256 else 256
    # On a GPU a tile of queries or keys may have 16 kB. The backward kernels hold more of them at once.
    row_bytes = max(pl.next_power_of_2(width), 16) * dtype.itemsize
    on_gpu = min(64 if backward else 128, 2**14 // row_bytes)
    queries, keys = target.tiles(
        {"queries": q.shape[-2], "keys": v.shape[-2]},
        cpu=(256, 256),
        tpu=(on_tpu, on_tpu),
        gpu=(on_gpu, on_gpu),
        matrix=True,
    )
    return Scores(options, queries, keys, q.shape[1:3], dtype)


def nearest(index: Array, start: Array, stop: Array) -> Array:
    """For an index map: a skipped step names the same tile as its neighbour, and so fetches nothing."""
    return jnp.maximum(jnp.minimum(jnp.maximum(index, start), stop - 1), 0)


@tiled
def flash_forward(
    target: Target, options: Options, q: Array, k: Array, v: Array, masks: Masks, scalars: Scalars, dtype: Any
) -> list[Array]:
    """The output in `dtype`, each query's log-sum-exp, and for the backward pass its peak and total.

    q is [batch, key heads, group, queries, width], and k and v are [batch, key heads, keys, width].
    """
    scores = tile_scores(target, options, q, v)
    queries, keys, value_width = scores.queries, scores.keys, v.shape[-1]

    def flash_kernel(
        scalar_refs: Scalars, q_ref: Any, k_ref: Any, v_ref: Any, mask_refs: Masks, *refs: Any
    ) -> None:
        out_ref, lse_ref, last_peak_ref, last_total_ref, peak_ref, total_ref, mix_ref = refs
        at = Position(*map(pl.program_id, range(5)))
        start, stop = scores.key_range(scalar_refs, at.b, at.i)

        @pl.when(at.j == 0)
        def _() -> None:
            start_softmax(peak_ref, total_ref, mix_ref)

        @pl.when((start <= at.j) & (at.j < stop))  # the other tiles are hidden from all these queries
        def _() -> None:
            k, v = (scores.load_keys(ref, scalar_refs, at) for ref in (k_ref, v_ref))  # padding becomes 0
            q = scores.load_queries(q_ref, at)
            s, _slope = scores.tile(q, k, scalar_refs, mask_refs, at)  # scale × q kᵀ, and -inf where hidden
            drop = functools.partial(scores.drop, scalars=scalar_refs, masks=mask_refs, at=at)
            add_to_softmax(peak_ref, total_ref, mix_ref, s, v, drop)

        @pl.when(at.j == keys.count - 1)
        def _() -> None:
            store(out_ref, mix_ref[...] * reciprocal(total_ref[...]))
            lse_ref[...] = peak_ref[...] + jnp.log(total_ref[...])
            last_peak_ref[...], last_total_ref[...] = peak_ref[...], total_ref[...]

    def key_index(b: Any, h: Any, g: Any, i: Any, j: Any, scalar_refs: Scalars) -> tuple[Any, ...]:
        return b, h, nearest(j, *scores.key_range(scalar_refs, b, i)), 0

    def by_query(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, None, queries.tile, width), lambda b, h, g, i, j, _: (b, h, g, i, 0))

    def by_key(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, keys.tile, width), key_index)

    def by_score(mask: Array) -> pl.BlockSpec:
        block = (None, None, None, queries.tile, keys.tile)
        return broadcast_spec(mask, block, lambda *ids: (*ids[:4], key_index(*ids)[2]))

    per_query = ShapeDtypeStruct((*q.shape[:-1], 1), jnp.float32)
    return pallas_call(
        flash_kernel,
        [ShapeDtypeStruct((*q.shape[:-1], value_width), dtype), per_query, per_query, per_query],
        name="attention",
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(*q.shape[:3], queries.count, keys.count),  # batch, key heads, group, and the two tiles
            in_specs=[
                by_query(q.shape[-1]),
                by_key(k.shape[-1]),
                by_key(value_width),
                jax.tree.map(by_score, masks),
            ],
            out_specs=[by_query(value_width), by_query(1), by_query(1), by_query(1)],
            scratch_shapes=[pltpu.VMEM((queries.tile, width), jnp.float32) for width in (1, 1, value_width)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 4 + ("arbitrary",)),
    )(scalars, q, k, v, masks)
