"""Run attention so that its masks mean what they meant in the original.

The kernel leaves a masked key out. Plain code gives it a very low score instead. The two agree except in a
row that has nothing better to look at. There the kernel gives zeros, while plain code gives NaN for a fill
of -inf, and the mean of all the values for a fill such as -1e9. This file puts those rows back.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from zoo.graph.constants import Band
from zoo.graph.patterns.scores import Bias, Mask, Scores
from zoo.graph.views import Values
from zoo.ops.transformer.attention.for_flax import blind_rows_see_all
from zoo.ops.transformer.attention.scaled_dot_product import scaled_dot_product_attention


def attend(scores: Scores, values: Values, q: Array, k: Array, v: Array) -> Array:
    """The attention of arrays that are laid out as `scores.layout` says."""
    for op, factor in scores.factors:  # what multiplies a row of scores may as well multiply its query
        array = factor.arranged(values, scores.layout)
        q = q * array if op == "mul" else q / array
    k, v = k.astype(q.dtype), v.astype(q.dtype)

    biases = [_bias(bias, scores, values) for bias in scores.biases]
    conditions = [x for mask in scores.masks for x in _conditions(mask, scores, values)]
    fills = {mask.fill for mask in scores.masks}
    has_one_fill = len(fills) == 1 and not biases and -math.inf not in fills
    kept = scores.dropout and scores.dropout.kept.arranged(values, scores.layout)
    if has_one_fill and conditions and kept is not None:  # after dropout, an empty row is no plain mean
        q, visible = blind_rows_see_all(q, _visible(scores.band, conditions, q, k))
        return _kernel(scores, q, k, v, visible, kept)[0]

    mask = sum(biases[1:], biases[0]) if biases else None
    if conditions:
        visible = functools.reduce(jnp.logical_and, conditions)
        mask = visible if mask is None else jnp.where(visible, mask, -jnp.inf)
    out, lse = _kernel(scores, q, k, v, mask, kept, **_band_options(scores.band))

    if mask is None and not scores.band.has_empty_row(q.shape[-2], k.shape[-2]):
        return out
    if fills <= {-math.inf}:
        return _with_empty_rows(out, lse, v, jnp.nan)
    if has_one_fill and kept is None:
        return _with_empty_rows(out, lse, v, 1)
    # A bias can sink a visible score to the level of the masked ones. If any row comes near, do it slowly.
    level = max(fills) / 2 + sum(jnp.maximum(bias.max(), 0) for bias in biases)
    slowly = jax.checkpoint(lambda: _with_masked_keys(scores, values, q, k, v, kept))
    return lax.cond(lse.min() > level, lambda: out, slowly)


def _kernel(
    scores: Scores, q: Array, k: Array, v: Array, mask: Array | None, kept: Any, **options: Any
) -> Any:
    """The output, and each row's log-sum-exp, which is -inf if the row sees no key."""
    options |= {"dropout_p": scores.dropout.rate, "dropout_mask": kept} if scores.dropout else {}
    return scaled_dot_product_attention(
        q, k, v, mask, scale=scores.scale, softcap=scores.softcap, return_lse=True, **options
    )


def _bias(bias: Bias, scores: Scores, values: Values) -> Array:
    return bias.array.arranged(values, scores.layout).astype(jnp.float32) * bias.gain


def _conditions(mask: Mask, scores: Scores, values: Values) -> list[Array]:
    return [array.arranged(values, scores.layout) == wanted for array, wanted in mask.arrays]


def _visible(band: Band, conditions: list[Array], q: Array, k: Array) -> Array:
    in_band = band.holds(jnp.arange(q.shape[-2])[:, None], jnp.arange(k.shape[-2]))
    return functools.reduce(jnp.logical_and, conditions, in_band)


def _band_options(band: Band) -> dict[str, Any]:
    """A band in the operator's words, which let it skip the tiles outside."""
    low, high = band
    if high == math.inf:
        return {} if low == -math.inf else {"q_offset": int(low), "window": (0, None)}
    window = None if low == -math.inf else (int(high - low), 0)
    return {"is_causal": True, "q_offset": int(high), "window": window}


def _with_empty_rows(out: Array, lse: Array, v: Array, weight: float) -> Array:
    """Give each row that sees no key `weight` times the mean of the values."""
    weights = jnp.where(lse[..., None] == -jnp.inf, jnp.float32(weight), 0)
    return (out + weights * v.mean(-2, jnp.float32, keepdims=True)).astype(out.dtype)


def _with_masked_keys(scores: Scores, values: Values, q: Array, k: Array, v: Array, kept: Any) -> Array:
    """Attention in which masked keys take part, for twice the work.

    Each key gets a twin of zeros with the same value. Where the key is masked, its twin stands in for it,
    with the fill as its whole score.
    """
    visible, added = jnp.ones(k.shape[-2], bool), jnp.zeros((), jnp.float32)
    for step in scores.steps:
        if isinstance(step, Bias):
            added += _bias(step, scores, values)
        else:
            is_seen = _visible(step.band, _conditions(step, scores, values), q, k)
            visible, added = visible & is_seen, jnp.where(is_seen, added, step.fill)
    mask = jnp.concatenate([jnp.where(visible, added, -jnp.inf), jnp.where(visible, -jnp.inf, added)], -1)
    k, v = jnp.concatenate([k, jnp.zeros_like(k)], -2), jnp.concatenate([v, v], -2)
    kept = kept if kept is None or kept.shape[-1] == 1 else jnp.concatenate([kept, kept], -1)
    out, lse = _kernel(scores, q, k, v, mask, kept)
    return _with_empty_rows(out, lse, v, jnp.nan)
