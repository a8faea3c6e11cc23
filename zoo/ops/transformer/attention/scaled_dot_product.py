"""Scaled dot-product attention.

    O = softmax(scale Q Kᵀ + mask) V

This file has the reference and the public function. The kernels are in flash.py and flash_backward.py,
and the tile of scores that they share is in scores.py.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.operands import is_array
from zoo.core.registry import operator
from zoo.ops.transformer.attention.cases import scaled_dot_product as cases
from zoo.ops.transformer.attention.flash_backward import flash_attention
from zoo.ops.transformer.attention.scores import Masks, Options, Scalars
from zoo.templates.elementwise import apply_elementwise
from zoo.templates.random import kept, seed_from

Reach = tuple[int | None, int | None]
Segments = Array | tuple[Array, Array]


def attention_reference(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    q_offset: int | Array = 0,
    kv_lengths: Array | None = None,
    window: Reach | None = None,
    softcap: float | None = None,
    segment_ids: Segments | None = None,
    dropout_key: Array | None = None,
    dropout_mask: Array | None = None,
    return_lse: bool = False,
) -> Any:
    if enable_gqa:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], axis=-3) for x in (key, value))
    scores = query @ key.mT * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if softcap:
        scores = softcap * jnp.tanh(scores / softcap)

    def per_batch_row(x: Any) -> Array:
        return jnp.asarray(x)[..., None, None, None] if jnp.ndim(x) else x

    queries = jnp.arange(scores.shape[-2], dtype=jnp.int32)[:, None]
    keys = jnp.arange(scores.shape[-1], dtype=jnp.int32)
    distance = keys - (queries + per_batch_row(q_offset))
    left, right = window or (None, None)
    visible = distance <= 0 if is_causal else jnp.ones(distance.shape, bool)
    if left is not None:
        visible &= distance >= -left
    if right is not None:
        visible &= distance <= right
    if kv_lengths is not None:
        visible &= keys < per_batch_row(kv_lengths)
    if segment_ids is not None:
        of_query, of_key = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        visible &= of_query[..., None, :, None] == of_key[..., None, None, :]
    if attn_mask is not None and attn_mask.dtype == jnp.bool_:
        visible &= attn_mask
    elif attn_mask is not None:
        scores, visible = scores + attn_mask, visible & (attn_mask != -jnp.inf)

    scores, visible = jnp.broadcast_arrays(scores, visible)
    sees_any = visible.any(axis=-1, keepdims=True)
    scores = jnp.where(sees_any, jnp.where(visible, scores, -jnp.inf), 0)
    p = jnp.where(sees_any, jax.nn.softmax(scores, axis=-1), 0)
    if dropout_p:
        head = jnp.arange(math.prod(p.shape[:-2]), dtype=jnp.int32).reshape(*p.shape[:-2], 1, 1)
        if dropout_mask is None:
            dropout_mask = kept(dropout_p, tuple(seed_from("dropout_key", dropout_key)), head, queries, keys)
        p = jnp.where(dropout_mask, p / (1 - dropout_p if dropout_p < 1 else 1), 0)
    lse = jnp.where(sees_any[..., 0], jax.nn.logsumexp(scores, axis=-1), -jnp.inf)
    return (p @ value, lse) if return_lse else p @ value


def _jax_attention(
    query: Array,
    key: Array,
    value: Array,
    is_causal: bool = False,
    enable_gqa: bool = False,
    window: Any = None,
) -> Array:
    """`jax.nn.dot_product_attention`, which keeps heads after length, and needs no flag for groups."""
    q, k, v = (x.swapaxes(1, 2) for x in (query, key, value))
    return jax.nn.dot_product_attention(q, k, v, is_causal=is_causal, local_window_size=window).swapaxes(1, 2)


def attention_flops(
    query: Array, key: Array, value: Array, *_: Any, is_causal: bool = False, window: Any = None, **__: Any
) -> int:
    """Two products for each pair of a query and a key that the causal mask and the window let through."""
    pairs = visible_pairs(np.arange(query.shape[-2]), key.shape[-2], is_causal, window)
    return 2 * math.prod(query.shape[:-2]) * pairs * (query.shape[-1] + value.shape[-1])


def visible_pairs(positions: np.ndarray, keys: int, is_causal: bool, window: Any) -> int:
    """How many keys the queries at these positions see in all."""
    left, right = window_bounds(window, is_causal)
    first = 0 if left is None else np.maximum(positions - left, 0)
    stop = np.full_like(positions, keys) if right is None else np.minimum(positions + right + 1, keys)
    return int((stop - first).clip(0).sum())


@operator(
    family="transformer",
    reference=attention_reference,
    cases=cases.ATTENTION,
    flops=attention_flops,
    peer=_jax_attention,
)
def scaled_dot_product_attention(
    query: Float[Array, "*batch heads queries width"],
    key: Float[Array, "*#batch key_heads keys width"],
    value: Float[Array, "*#batch key_heads keys value_width"],
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    q_offset: int | Array = 0,
    kv_lengths: Array | None = None,
    window: Reach | None = None,
    softcap: float | None = None,
    segment_ids: Segments | None = None,
    dropout_key: Array | None = None,
    dropout_mask: Array | None = None,
    return_lse: bool = False,
) -> Any:
    r"""Flash attention, in memory that grows with the length and not with its square.

    $$O = \operatorname{softmax}\left(\frac{Q K^\top}{\sqrt{d}} + M\right) V$$

    A query sees a key only if every option allows it. One that sees no key gives zeros. Tiles that the
    causal mask, the window or `kv_lengths` hide are skipped. With 16-bit inputs, a TPU or GPU rounds the
    probabilities to 16 bits too, unless you are inside `jax.default_matmul_precision("highest")`.

    Args:
        query: [..., heads, queries, width]. The axes before the heads are the batch.
        key: [..., key heads, keys, width].
        value: [..., key heads, keys, value width].
        attn_mask: Broadcasts to [..., heads, queries, keys]. Booleans say where a query may look.
            Floats are added to the scores, and get a gradient.
        dropout_p: The probability of dropping each attention weight. It needs one of the two below.
        is_causal: A query sees only the keys up to its own position.
        scale: Multiplies the scores. By default 1 / √width.
        enable_gqa: Let consecutive query heads share a key head.
        q_offset: The position of query 0 among the keys, such as the length of a cache: an integer, or
            one for each batch row. It may be traced or negative, and a new value compiles nothing.
        kv_lengths: The number of valid keys in each batch row. The keys after them may hold anything.
        window: `(left, right)`: how many keys a query sees before and after its own position.
            Either may be `None`, for no bound.
        softcap: Replace each scaled score s by softcap · tanh(s / softcap), before `attn_mask` is added.
        segment_ids: Integers [..., length], or a pair of them for queries and keys. A query sees only
            the keys of its own segment.
        dropout_key: A `jax.random` key, from which the kernel draws the weights to drop.
        dropout_mask: In place of a key, your own draw: booleans that broadcast like `attn_mask`, and are
            True for a weight that is kept.
        return_lse: Also return the log-sum-exp of each query's scores: float32 [..., heads, queries].

    Returns:
        [..., heads, queries, value width].

    Differences from PyTorch:
        The keyword-only arguments are additions, and `attn_mask` may be combined with `is_causal`.

    Examples:
        >>> zeros, values = jnp.zeros((1, 1, 4, 1)), jnp.arange(4.0).reshape(1, 1, 4, 1)
        >>> zoo.scaled_dot_product_attention(zeros, zeros, values, is_causal=True).ravel()
        Array([0. , 0.5, 1. , 1.5], dtype=float32)
    """
    arguments.floats(query=query, key=key, value=value)
    if is_array(scale):  # not known when the kernel is built, so it goes into the queries
        query, scale = _scaled(query, scale), 1.0
    options = _options(query, dropout_p, is_causal, scale, window, softcap)
    # As arrays these are traced, so that one compilation serves every value.
    offsets, lengths = (x if x is None or is_array(x) else _as_array(x) for x in (q_offset, kv_lengths))
    if dropout_mask is not None and (dropout_key is not None or not dropout_p):
        raise ValueError("dropout_mask needs a dropout_p above 0 to scale by, and no dropout_key beside it.")
    arrays: Any = (query, key, value, attn_mask, segment_ids, offsets, lengths, dropout_key, dropout_mask)
    grouped = arguments.flag("enable_gqa", enable_gqa)
    return _attention(options, *arrays, grouped=grouped, return_lse=arguments.flag("return_lse", return_lse))


@jitted
def _scaled(query: Array, scale: Any) -> Array:
    arguments.broadcasts_to("scale", scale.shape, ())
    return apply_elementwise(jnp.multiply, query, scale, name="attention_scale")


def _as_array(numbers: Any) -> Any:
    return jnp.asarray(numbers) if isinstance(numbers, list | tuple) else np.asarray(numbers)


def _options(query: Array, dropout_p: Any, is_causal: bool, scale: Any, window: Any, softcap: Any) -> Options:
    if query.ndim < 2 or query.shape[-1] == 0:
        raise ValueError(
            f"query must be [..., length, width] with a width above 0, but has shape {query.shape}."
        )
    if not 0 <= arguments.number("dropout_p", dropout_p) <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, but got {dropout_p}.")
    if softcap is not None and not arguments.number("softcap", softcap) > 0:
        raise ValueError(f"softcap must be above 0, but got {softcap}. Pass None for no cap.")
    left, right = window_bounds(window, is_causal)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else arguments.number("scale", scale)
    return Options(scale, left, right, softcap and float(softcap), float(dropout_p))


def window_bounds(window: Any, is_causal: bool) -> tuple[int | None, int | None]:
    """How many keys a query sees before its own position, and after it. None is no bound."""
    if window is not None and not (isinstance(window, tuple | list) and len(window) == 2):
        raise ValueError(f"window must be a pair (left, right), but got {window!r}. Use None for no bound.")
    left, right = (
        None if bound is None else min(arguments.whole_number("Each bound of window", bound, least=0), 2**30)
        for bound in window or (None, None)
    )
    return left, 0 if arguments.flag("is_causal", is_causal) else right


def check_heads(heads: int, key_heads: int, grouped: bool) -> None:
    if heads != key_heads and (key_heads == 0 or heads % key_heads):
        raise ValueError(f"The key heads must divide the query heads, but got {key_heads} and {heads}.")
    if key_heads not in (1, heads) and not grouped:
        raise ValueError(
            f"query has {heads} heads but key has {key_heads}. To share them, pass enable_gqa=True."
        )


def _heads(q: Array, k: Array, v: Array, grouped: bool) -> tuple[int, int]:
    """The number of query heads and of key heads."""
    shapes = f"shapes {q.shape}, {k.shape} and {v.shape}"
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            f"query and key must have one width, and key and value one length, but got {shapes}. "
            "The layout is [..., heads, length, width]."
        )
    (key_heads,) = arguments.broadcast(key=k.shape[-3:-2], value=v.shape[-3:-2], what="The heads of")
    heads = key_heads if q.shape[-3] == 1 and not grouped else q.shape[-3]
    check_heads(heads, key_heads, grouped)
    return heads, key_heads


@jitted
def _attention(
    options: Options,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    segments: Segments | None,
    offsets: Array,
    lengths: Array | None,
    dropout_key: Array | None,
    dropout_mask: Array | None,
    *,
    grouped: bool,
    return_lse: bool,
) -> Any:
    """Check the shapes, and bring every array to the axes that the kernels use."""
    if key.ndim < 2 or value.ndim < 2:
        raise ValueError(
            f"key and value must be [..., length, width], but got shapes {key.shape} and {value.shape}."
        )
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = (x[None] if x.ndim == 2 else x for x in (query, key, value))
    heads, key_heads = _heads(q, k, v, grouped)
    batch = arguments.broadcast(
        query=q.shape[:-3], key=k.shape[:-3], value=v.shape[:-3], what="The batch axes of"
    )
    rows, group, queries, keys = math.prod(batch), heads // max(key_heads, 1), q.shape[-2], k.shape[-2]

    def flat(x: Array, *sizes: int) -> Array:
        return jnp.broadcast_to(x, (*batch, *sizes)).reshape(rows, *sizes)

    def integers(name: str, x: Array, *sizes: int) -> Array:
        arguments.integers(name, x)
        arguments.broadcasts_to(name, x.shape, (*batch, *sizes))
        return flat(x.astype(jnp.int32), *sizes)

    def like_scores(name: str, x: Array) -> Array:
        arguments.broadcasts_to(name, x.shape, (*batch, heads, queries, keys))
        *lead, own_heads, height, width = (1, 1, 1, *x.shape)
        x = x if math.prod(lead) == 1 else flat(x, own_heads, height, width)
        head_shape = (1, 1) if own_heads == 1 else (key_heads, group)
        x = x.reshape(1 if math.prod(lead) == 1 else rows, *head_shape, height, width)
        return x.astype(jnp.int8) if x.dtype == jnp.bool_ else x  # a TPU cannot load booleans

    if mask is not None:
        if not (is_array(mask) and mask.dtype == jnp.bool_):
            arguments.floats(attn_mask=mask)
        mask = like_scores("attn_mask", mask)
    if dropout_mask is not None:
        arguments.booleans("dropout_mask", dropout_mask)
        dropout_mask = like_scores("dropout_mask", dropout_mask)

    q_segments = k_segments = None
    if segments is not None:
        of_query, of_key = (
            segments if isinstance(segments, tuple | list) and len(segments) == 2 else [segments] * 2
        )
        q_segments = integers("segment_ids", of_query, queries)[:, None, None, :, None]
        k_segments = integers("segment_ids", of_key, keys)[:, None, None, None, :]

    scalars = Scalars(
        integers("q_offset", offsets),
        None if lengths is None else integers("kv_lengths", lengths),
        seed_from("dropout_key", dropout_key) if options.dropout and dropout_mask is None else None,
    )
    shape, value_width = (*batch, heads, queries)[1 - rank :], v.shape[-1]
    if 0 in shape:
        out, lse = jnp.zeros(0, q.dtype), jnp.zeros(0, jnp.float32)
    else:
        q = flat(q, heads, *q.shape[-2:]).reshape(rows, key_heads, group, *q.shape[-2:])
        k, v = (flat(x, key_heads, *x.shape[-2:]) for x in (k, v))
        v = v if value_width else jnp.pad(v, [(0, 0)] * 3 + [(0, 1)])  # a tile cannot be empty
        masks = Masks(mask, q_segments, k_segments, dropout_mask)
        out, lse = flash_attention(options, q, k, v, masks, scalars)
    out = out[..., :value_width].reshape(*shape, value_width)
    return (out, lse.reshape(shape)) if return_lse else out
