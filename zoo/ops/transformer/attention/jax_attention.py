"""Flash attention behind the signature of `jax.nn.dot_product_attention`.

JAX keeps the length before the heads, and names its options differently. This file only translates,
and for_flax.py does so for Flax.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator
from zoo.ops.transformer.attention.cases import jax_attention as cases
from zoo.ops.transformer.attention.for_flax import FlaxOptions, from_flax
from zoo.ops.transformer.attention.scaled_dot_product import (
    attention_flops,
    attention_reference,
    scaled_dot_product_attention,
)
from zoo.templates.elementwise import apply_elementwise


def _hidden(bias: Array, visible: Array) -> Array:
    return jnp.where(visible, bias, -jnp.inf)


def _translated(
    attention: Callable[..., Any],
    hide: Callable[[Array, Array], Array],
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    query_seq_lengths: Array | None = None,
    key_value_seq_lengths: Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    return_residual: bool = False,
    **same_name: Any,
) -> Any:
    q, k, v = (x.swapaxes(-2, -3) for x in (query, key, value))
    q, k, v = (x[None] if x.ndim == 3 else x for x in (q, k, v))
    segments = None
    if query_seq_lengths is not None:  # padding queries go into a segment that has no keys
        is_padding = jnp.arange(q.shape[2], dtype=jnp.int32) >= query_seq_lengths[:, None]
        segments = is_padding.astype(jnp.int32), jnp.zeros((len(k), k.shape[2]), jnp.int32)
    out, lse = attention(
        q,
        k,
        v,
        mask if bias is None else bias if mask is None else hide(bias, mask),
        enable_gqa=True,
        kv_lengths=key_value_seq_lengths,
        window=(local_window_size,) * 2 if isinstance(local_window_size, int) else local_window_size,
        segment_ids=segments,
        return_lse=True,
        **same_name,
    )
    out = out.swapaxes(1, 2).reshape(*query.shape[:-1], value.shape[-1])
    residual = jax.lax.stop_gradient(lse).swapaxes(1, 2).reshape(query.shape[:-1]).astype(query.dtype)
    return (out, residual) if return_residual else out


def dot_product_attention_reference(*args: Any, **kwargs: Any) -> Any:
    return _translated(attention_reference, _hidden, *args, **kwargs)


def _flops(query: Array, key: Array, value: Array, *_: Any, is_causal: bool = False, **__: Any) -> int:
    heads_first = jax.eval_shape(lambda *arrays: [x.swapaxes(-2, -3) for x in arrays], query, key, value)
    return attention_flops(*heads_first, is_causal=is_causal)


@operator(
    family="transformer",
    reference=dot_product_attention_reference,
    cases=cases.DOT_PRODUCT_ATTENTION,
    flops=_flops,
    peer=jax.nn.dot_product_attention,
)
def dot_product_attention(
    query: Float[Array, "*batch queries heads width"],
    key: Float[Array, "*batch keys key_heads width"],
    value: Float[Array, "*batch keys key_heads width"],
    bias: Float[Array, "*#batch #heads #queries #keys"] | None = None,
    mask: Bool[Array, "*#batch #heads #queries #keys"] | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Int[Array, " batch"] | None = None,
    key_value_seq_lengths: Int[Array, " batch"] | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    deterministic: bool | None = None,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    broadcast_dropout: bool = True,
    dtype: Any = None,
    precision: None = None,
    module: None = None,
    qk_attn_weights_einsum: None = None,
    attn_weights_value_einsum: None = None,
) -> Any:
    r"""Flash attention with the arguments and the layout of `jax.nn.dot_product_attention`.

    $$O = \operatorname{softmax}\left(\frac{Q K^\top}{\sqrt{d}} + B\right) V$$

    It is also an `attention_fn` for Flax, whose layers pass the arguments from `deterministic` on. With those
    it follows Flax: any batch axes, a mask of numbers, the same dropout for the same key, and the mean of the
    values for a query that `mask` lets see nothing.

    Args:
        query: [batch, queries, heads, width], or without the batch.
        key: [batch, keys, key heads, width]. Consecutive query heads share a key head.
        value: The shape of `key`.
        bias: Added to the scores. It broadcasts to [batch, heads, queries, keys].
        mask: Booleans that say where a query may look. Given both, the zoo first merges `mask` and `bias`
            into one array of their common shape.
        scale: Multiplies the scores. By default 1 / √width.
        is_causal: A query sees only the keys up to its own position.
        query_seq_lengths: The number of valid queries in each batch row. The others give zeros.
        key_value_seq_lengths: The number of valid keys in each batch row.
        local_window_size: `(left, right)`, or one number for both.
        implementation: `None` or `"xla"`, which in JAX mean the same. `"cudnn"` is not built.
        return_residual: Also return each query's log-sum-exp, [batch, queries, heads], with no gradient.
        deterministic: Turns dropout off.
        dropout_rng: A `jax.random` key.
        dropout_rate: The probability of dropping each attention weight.
        broadcast_dropout: Drop the same weights in all heads and batch rows.
        dtype: The type of the result. By default that of the inputs.
        precision: Not built: the kernels follow `jax.default_matmul_precision`.
        module: Not built. Flax passes it for `sow_weights=True`, but the weights are never stored.
        qk_attn_weights_einsum: Not built.
        attn_weights_value_einsum: Not built.

    Differences from PyTorch:
        It follows JAX, with one difference: a query that sees no key gives zeros and a residual of -inf,
        where JAX gives the mean of all the values.

    Examples:
        >>> zeros, values = jnp.zeros((4, 1, 1)), jnp.arange(4.0).reshape(4, 1, 1)
        >>> zoo.dot_product_attention(zeros, zeros, values, local_window_size=(1, 0)).ravel()
        Array([0. , 0.5, 1.5, 2.5], dtype=float32)
    """
    arguments.not_built(
        **{f"implementation={implementation!r}": implementation not in (None, "xla")},
        **{"sow_weights": module is not None, "precision": precision is not None},
        qk_attn_weights_einsum=qk_attn_weights_einsum is not None,
        attn_weights_value_einsum=attn_weights_value_einsum is not None,
    )
    rate, flax = arguments.number("dropout_rate", dropout_rate), None
    if deterministic is not None or rate or dtype is not None:
        is_off = deterministic is not None and arguments.flag("deterministic", deterministic)
        flax = FlaxOptions(dropout_rng, 0.0 if is_off else rate, broadcast_dropout, dtype)
    return _attention(
        flax,
        *(query, key, value, bias, mask),
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        return_residual=return_residual,
    )


@jitted
def _attention(flax: FlaxOptions | None, *arrays: Any, query_seq_lengths: Any, **options: Any) -> Any:
    shape = getattr(arrays[0], "shape", ())
    if flax:
        arrays, changed = from_flax(flax, *arrays, is_causal=options["is_causal"])
        options |= changed
    query, key, value, bias, mask = arrays
    arguments.floats(query=query, key=key, value=value)
    arguments.optional_floats(bias=bias)
    if any(x.ndim not in (3, 4) for x in (query, key, value)):
        raise ValueError(
            "query, key and value must be [batch, length, heads, width] or [length, heads, width], "
            f"but got shapes {query.shape}, {key.shape} and {value.shape}."
        )
    if mask is not None:
        arguments.booleans("mask", mask)
    if mask is not None and bias is not None:
        arguments.broadcast(bias=bias.shape, mask=mask.shape)
    query_lengths = None if query_seq_lengths is None else jnp.atleast_1d(jnp.asarray(query_seq_lengths))
    if query_lengths is not None:
        arguments.integers("query_seq_lengths", query_lengths)
        arguments.broadcasts_to("query_seq_lengths", query_lengths.shape, query.shape[:-3] or (1,))
    hide = functools.partial(apply_elementwise, _hidden, name="attention_bias")
    result = _translated(
        scaled_dot_product_attention, hide, *arrays, query_seq_lengths=query_lengths, **options
    )
    return jax.tree.map(lambda y: y.reshape(*shape[:-3], *y.shape[query.ndim - 3 :]), result)
