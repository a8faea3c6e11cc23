"""The kernels of flash attention (Dao and others, 2022), which never hold the score matrix.

Forward, a tile of queries walks along the keys and keeps three things for each query: the largest score
so far (`peak`), the sum of exp(score − peak) (`total`), and the values summed with those weights. When a
new tile raises the peak, the two sums are scaled down to match. At the end, one division gives softmax.

Backward, each tile of probabilities P is computed again from the saved peak and total. Then

    dV = Pᵀ dO        dS = P (dO Vᵀ − δ)        dQ = dS K        dK = dSᵀ Q

where δ = Σ dO O is one number for each query. dQ sums over keys while dK and dV sum over queries, so
they are two kernels, and no two grid positions ever add to the same tile.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from zoo.core.launch import Ids, Refs
from zoo.core.target import Target, per_target
from zoo.core.tiles import dot, store, widen
from zoo.ops.transformer.scores import GROUP, KEY, QUERY, Arrays, Options, Scores
from zoo.templates.fold import fold
from zoo.templates.sheet import like

Running = tuple[Array, Array, Array]


def _finite(peak: Array) -> Array:
    """A query that has seen no key has peak -inf, and -inf − -inf would be NaN."""
    return jnp.where(peak == -jnp.inf, 0, peak)


def _reciprocal(total: Array) -> Array:
    return 1 / jnp.where(total == 0, 1, total)


def softmax_init(queries: int, value_width: int) -> Running:
    """The peak, total and weighted values of queries that have seen no key."""
    column = jnp.zeros((queries, 1), jnp.float32)
    return column - jnp.inf, column, jnp.zeros((queries, value_width), jnp.float32)


def softmax_step(
    running: Running, s: Array, v: Array, drop: Callable[[Array], Array] = lambda p: p
) -> Running:
    """Take in one tile of scores, and the values of its keys."""
    old_peak, total, weighted = running
    peak = jnp.maximum(old_peak, s.max(axis=1, keepdims=True))
    p = jnp.exp(s - _finite(peak))
    shrink = jnp.exp(old_peak - _finite(peak))
    weighted = shrink * weighted + dot(drop(p).astype(v.dtype), v)
    return peak, shrink * total + p.sum(axis=1, keepdims=True), weighted


def softmax_finish(running: Running) -> Array:
    """The output: zeros for a query that has seen no key."""
    _, total, weighted = running
    return weighted * _reciprocal(total)


@per_target
def flash_forward(target: Target, options: Options, arrays: Arrays, dtype: Any) -> list[Array]:
    """The output in `dtype`, then each query's log-sum-exp, peak and total."""
    scores = Scores(target, options, arrays)

    def init() -> Running:
        return softmax_init(scores.queries.tile, scores.value_width.tile)

    def step(ids: Ids, refs: Refs, running: Running) -> Running:
        s, _ = scores.tile(ids, refs, scores.load_queries(ids, refs.q), scores.load_keys(ids, refs))
        v = scores.load_keys(ids, refs, values=True)
        return softmax_step(running, s, v, functools.partial(scores.drop, ids, refs))

    def finish(ids: Ids, refs: Refs, running: Running) -> None:
        peak, total, _ = running
        store(refs.out, softmax_finish(running))
        store(refs.lse, peak + jnp.log(total))
        store(refs.peak, peak)
        store(refs.total, total)

    out = jax.ShapeDtypeStruct((*arrays.q.shape[:-1], arrays.v.shape[-1]), dtype)
    return fold(
        target,
        init,
        step,
        finish,
        name="attention",
        grid=scores.grid,
        over=[KEY],
        span=scores.key_span,
        scalars=scores.scalars,
        inputs=scores.inputs,
        outputs={"out": scores.operand(out, QUERY)}
        | dict.fromkeys(["lse", "peak", "total"], scores.per_query()),
    )


@per_target
def flash_backward(
    target: Target, options: Options, saved: Any, gradients: tuple[Array, Array]
) -> tuple[Arrays]:
    (arrays, out, peak, total), (d_out, d_lse) = saved, gradients
    scores = Scores(target, options, arrays, backward=True)
    per_query = {"peak": peak, "total": total, "d_lse": d_lse}
    inputs = scores.inputs | {name: scores.per_query(x) for name, x in per_query.items()}
    inputs |= {"out": scores.operand(out, QUERY), "d_out": scores.operand(d_out, QUERY)}
    backward_fold = functools.partial(fold, target, grid=scores.grid, scalars=scores.scalars, inputs=inputs)

    def recompute(scores: Scores, ids: Ids, refs: Refs) -> Refs:
        """One tile's probabilities and the gradient of its scores, with the tiles that they came from."""
        q, k = scores.load_queries(ids, refs.q), scores.load_keys(ids, refs)
        out, d_out = (scores.load_queries(ids, ref, values=True) for ref in (refs.out, refs.d_out))
        peak, total, d_lse = (
            scores.turn(scores.queries.mask(getattr(refs, name)[...], ids[QUERY], 0)) for name in per_query
        )
        s, slope = scores.tile(ids, refs, q, k)
        p = jnp.exp(s - _finite(peak)) * _reciprocal(total)
        dp = scores.drop(ids, refs, scores.pairs(d_out, scores.load_keys(ids, refs, values=True)))
        delta = scores.turn((widen(d_out) * widen(out)).sum(axis=1, keepdims=True))
        ds = p * (dp - delta + d_lse)  # the derivative of log-sum-exp with respect to a score is P too
        return Refs(
            q=q, k=k, d_out=d_out, p=scores.drop(ids, refs, p), ds=ds, d_qk=(ds * slope).astype(q.dtype)
        )

    def query_step(ids: Ids, refs: Refs, dq: Array) -> Array:
        tile = recompute(scores, ids, refs)
        return dq + dot(tile.d_qk, tile.k)

    (dq,) = backward_fold(
        lambda: jnp.zeros((scores.queries.tile, scores.width.tile), jnp.float32),
        query_step,
        lambda ids, refs, dq: store(refs.dq, dq),
        name="attention_backward_query",
        over=[KEY],
        span=scores.key_span,
        outputs={"dq": scores.operand(like(arrays.q), QUERY)},
    )

    # dK and dV need Pᵀ and dSᵀ. A CPU would first copy a transposed tile, so it computes them turned.
    by_key = scores.turned_if(target.platform == "cpu")

    def key_step(ids: Ids, refs: Refs, sums: list[Array]) -> list[Array]:
        tile = recompute(by_key, ids, refs)
        dk = dot(tile.d_qk, tile.q, transpose_a=not by_key.turned)
        dv = dot(tile.p.astype(tile.d_out.dtype), tile.d_out, transpose_a=not by_key.turned)
        return [sums[0] + dk, sums[1] + dv]

    def key_finish(ids: Ids, refs: Refs, sums: list[Array]) -> None:
        store(refs.dk, sums[0])
        store(refs.dv, sums[1])

    dk, dv = backward_fold(
        lambda: [
            jnp.zeros((scores.keys.tile, w.tile), jnp.float32) for w in (scores.width, scores.value_width)
        ],
        key_step,
        key_finish,
        name="attention_backward_key_value",
        over=[GROUP, QUERY],  # every query head of a group adds to the key head that they share
        span=scores.query_span,
        outputs={"dk": scores.operand(like(arrays.k), KEY), "dv": scores.operand(like(arrays.v), KEY)},
    )

    d_mask = None
    if arrays.mask is not None and arrays.mask.dtype != jnp.bool_:
        # An additive mask gets dS, summed along every side on which the mask was broadcast.
        shape = arrays.mask.shape
        output = scores.operand(like(arrays.mask), QUERY, KEY)

        def mask_step(ids: Ids, refs: Refs, total: Array) -> Array:
            ds = recompute(scores, ids, refs).ds
            for dim in (1, 0):
                ds = ds.sum(axis=dim, keepdims=True) if output.block[dim - 2] == 1 else ds
            return total + ds

        (d_mask,) = backward_fold(
            lambda: jnp.zeros(output.block[-2:], jnp.float32),
            mask_step,
            lambda ids, refs, total: store(refs.d_mask, total),
            name="attention_backward_mask",
            over=[axis for axis, size in enumerate(shape) if size == 1],
            outputs={"d_mask": output},
        )
    return (Arrays(dq, dk, dv, d_mask, *[None] * 5),)  # type: ignore[arg-type]


def _flash_saving(options: Options, arrays: Arrays) -> Any:
    # The backward pass subtracts δ from numbers close to it, so δ needs the output before it is rounded.
    out, lse, peak, total = flash_forward(options, arrays, jnp.float32)
    # Peak and total are kept apart, because under a mask of -1e38 their sum, lse, loses the total.
    return (out.astype(arrays.q.dtype), lse), (arrays, out, peak, total)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def flash_attention(options: Options, arrays: Arrays) -> tuple[Array, Array]:
    """The attention output, and the log-sum-exp of each query's scores."""
    out, lse, _, _ = flash_forward(options, arrays, arrays.q.dtype)
    return out, lse


flash_attention.defvjp(_flash_saving, flash_backward)
