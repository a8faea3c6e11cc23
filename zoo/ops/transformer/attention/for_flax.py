"""What Flax asks of an `attention_fn`, beyond `jax.nn.dot_product_attention`.

Flax has any number of batch axes, masks of floats, dropout, and a type to compute in. It hides a key with a
very low score, so a query that may see no key attends to all of them evenly. This file only translates.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from zoo.core import arguments


class FlaxOptions(NamedTuple):
    dropout_rng: Array | None
    dropout_rate: float  # 0 when deterministic
    broadcast_dropout: bool
    dtype: Any


def blind_rows_see_all(q: Array, visible: Array) -> tuple[Array, Array]:
    """Queries [..., length, width] and a mask that give a row that saw no key equal scores for all."""
    is_blind = ~visible.any(axis=-1, keepdims=True)
    return jnp.where(is_blind, 0, q), visible | is_blind


def from_flax(
    flax: FlaxOptions,
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    mask: Array | None,
    *,
    is_causal: bool,
) -> tuple[Any, dict[str, Any]]:
    """The five arrays with one batch axis, and the options that make attention on them equal Flax's."""
    for name, x in {"query": q, "key": k, "value": v}.items():
        arguments.floats(**{name: x})
        if x.ndim < 3 or x.shape[:-3] != q.shape[:-3]:
            raise ValueError(f"{name} must be [*batch, length, heads, width], but has shape {x.shape}.")
    q, k, v = (x.astype(flax.dtype or jnp.result_type(q, k, v)) for x in (q, k, v))
    *batch, queries, heads, _ = q.shape
    scores = (*batch, heads, queries, k.shape[-3])
    options: dict[str, Any] = {}

    def with_one_batch_axis(x: Array) -> Array:
        x = jax.lax.broadcast_to_rank(x, len(scores))
        if math.prod(x.shape[:-3]) != 1:
            x = jnp.broadcast_to(x, (*batch, *x.shape[-3:]))
        return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])

    if bias is not None:
        arguments.broadcasts_to("bias", bias.shape, scores)
    if mask is not None:
        arguments.broadcasts_to("mask", mask.shape, scores)
        visible = jax.lax.broadcast_to_rank(mask != 0, 3)
        visible = visible & jnp.tri(queries, k.shape[-3], dtype=bool) if is_causal else visible
        heads_first, mask = blind_rows_see_all(q.swapaxes(-2, -3), visible)
        q, options["is_causal"] = heads_first.swapaxes(-2, -3), False
        bias = None if bias is None else blind_rows_see_all(bias, visible)[0]
    if rate := flax.dropout_rate:
        if flax.dropout_rng is None:
            raise ValueError(
                "Dropout needs a key. Pass dropout_rng=jax.random.key(0), or deterministic=True."
            )
        kept = jax.random.bernoulli(
            flax.dropout_rng, 1 - rate, scores[-2:] if flax.broadcast_dropout else scores
        )
        options |= {"dropout_p": rate, "dropout_mask": with_one_batch_axis(kept)}
    return [None if x is None else with_one_batch_axis(x) for x in (q, k, v, bias, mask)], options
