"""Ring attention (Liu and others, 2023): attention over a sequence that is split among devices.

Each device keeps its queries, and the blocks of keys and values go round the ring. Flash attention on
one block gives an output O_b and the log-sum-exp L_b of its scores, and the blocks merge exactly:

    L = log Σ exp(L_b)        O = Σ exp(L_b − L) O_b

Backward, the keys and values go round again rather than being kept, so that no device ever holds the whole
sequence. The sums dK and dV follow one step behind them, and gain a term at each device.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.operands import like
from zoo.core.registry import operator
from zoo.ops.transformer.attention.flash import flash_forward
from zoo.ops.transformer.attention.flash_backward import Inputs, delta_of, flash_backward
from zoo.ops.transformer.attention.scaled_dot_product import (
    Reach,
    attention_reference,
    check_heads,
    visible_pairs,
    window_bounds,
)
from zoo.ops.transformer.attention.scores import Masks, Options, Scalars
from zoo.ops.transformer.collective.cases import ring_attention as cases
from zoo.ops.transformer.collective.ring import Ring, add
from zoo.templates.elementwise import map_tiles

Partial = tuple[Array, Array]  # the output and the log-sum-exp over some of the keys
Block = tuple[Array, Array, Array | None]  # keys, values and their segments


def ring_attention_reference(
    query: Array,
    key: Array,
    value: Array,
    axis_name: str,
    *,
    segment_ids: Array | None = None,
    **options: Any,
) -> Array:
    def whole(x: Array, axis: int) -> Array:
        return lax.all_gather(x, axis_name, axis=x.ndim + axis, tiled=True)

    return attention_reference(
        query,
        whole(key, -2),
        whole(value, -2),
        q_offset=lax.axis_index(axis_name) * query.shape[-2],
        segment_ids=None if segment_ids is None else (segment_ids, whole(segment_ids, -1)),
        **options,
    )


def _merge(old: Partial, new: Partial) -> Partial:
    def shares(lse_a: Array, lse_b: Array) -> tuple[Array, Array, Array]:
        peak = jnp.maximum(lse_a, lse_b)
        peak = jnp.where(peak == -jnp.inf, 0, peak)  # for a query that has seen no key yet
        return jnp.exp(lse_a - peak), jnp.exp(lse_b - peak), peak

    def merged_out(out_a: Array, lse_a: Array, out_b: Array, lse_b: Array) -> Array:
        a, b, _ = shares(lse_a, lse_b)
        return (a * out_a + b * out_b) / jnp.where(a + b == 0, 1, a + b)

    def merged_lse(lse_a: Array, lse_b: Array) -> Array:
        a, b, peak = shares(lse_a, lse_b)
        return peak + jnp.log(a + b)

    (out,) = map_tiles(merged_out, *old, *new, outputs=[like(old[0])], name="ring_attention_merge")
    (lse,) = map_tiles(merged_lse, old[1], new[1], outputs=[like(old[1])], name="ring_attention_merge_lse")
    return out, lse


def _meeting(ring: Ring, own: Masks, source: Array, block: Block) -> tuple[Masks, Scalars]:
    """For this device's queries and the keys from `source`. A causal mask skips later blocks."""
    k, _, k_segments = block
    offsets = jnp.full(len(k), (ring.device() - source) * k.shape[-2], jnp.int32)
    return own._replace(k_segments=k_segments), Scalars(offsets)


def _forward(ring: Ring, options: Options, q: Array, k: Array, v: Array, masks: Masks) -> tuple[Array, Any]:
    def visit(source: Array, block: Block, so_far: Partial) -> Partial:
        out, lse, _, _ = flash_forward(
            options, q, *block[:2], *_meeting(ring, masks, source, block), jnp.float32
        )
        return _merge(so_far, (out, lse))

    queries = q.shape[:-1]
    nothing = jnp.zeros((*queries, v.shape[-1]), jnp.float32), jnp.full((*queries, 1), -jnp.inf, jnp.float32)
    out, lse = ring.circulate((k, v, masks.k_segments), visit, nothing)
    return out.astype(q.dtype), (q, k, v, masks, out, lse)


def _backward(ring: Ring, options: Options, saved: Any, d_out: Array) -> tuple[Array | None, ...]:
    q, k, v, own_masks, out, lse = saved
    delta = delta_of(out, d_out, jnp.zeros_like(lse))

    def visit(source: Array, block: Block, sums: list[Array]) -> list[Array]:
        masks, scalars = _meeting(ring, own_masks, source, block)
        # With the whole row's lse as the peak and 1 as the total, a block's probabilities are the final ones.
        inputs = Inputs(q, *block[:2], masks, lse, jnp.ones_like(lse), d_out, delta)
        dq, *behind = sums
        pairs = zip([dq, *ring.send(behind)], flash_backward(options, scalars, inputs)[:3], strict=True)
        return [add(total, term, name="ring_attention_backward_add") for total, term in pairs]

    zeros = [jnp.zeros_like(x, jnp.float32) for x in (q, k, v)]
    sums = ring.circulate((k, v, own_masks.k_segments), visit, zeros)
    dq, dk, dv = (total.astype(q.dtype) for total in sums)
    return dq, *ring.send((dk, dv)), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _ring_attention(ring: Ring, options: Options, q: Array, k: Array, v: Array, masks: Masks) -> Array:
    return _forward(ring, options, q, k, v, masks)[0]


_ring_attention.defvjp(_forward, _backward)


def _flops(
    query: Array, key: Array, value: Array, *_: Any, is_causal: bool = False, window: Any = None, **__: Any
) -> int:
    """For all the devices together, whose arrays come stacked."""
    length = query.shape[0] * query.shape[-2]
    pairs = visible_pairs(np.arange(length), length, is_causal, window)
    return 2 * math.prod(query.shape[1:-2]) * pairs * (query.shape[-1] + value.shape[-1])


@operator(family="collective", reference=ring_attention_reference, cases=cases.RING_ATTENTION, flops=_flops)
@jitted
def ring_attention(
    query: Float[Array, "*batch heads length width"],
    key: Float[Array, "*batch key_heads length width"],
    value: Float[Array, "*batch key_heads length value_width"],
    axis_name: str,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    segment_ids: Int[Array, "*#batch length"] | None = None,
    window: Reach | None = None,
) -> Float[Array, "*batch heads length value_width"]:
    r"""Attention over a sequence that is split among devices, in the memory of one device's part.

    $$O = \sum_b e^{L_b - L}\, O_b \qquad L = \log \sum_b e^{L_b}$$

    Device d holds the positions from d × length on. Each block of keys and values travels to the next
    device while flash attention runs on it. A causal mask skips the blocks of later devices, so the last
    device has the most to do.

    Args:
        query: This device's queries, [..., heads, length, width].
        key: This device's keys, [..., key heads, length, width].
        value: This device's values, [..., key heads, length, value width].
        axis_name: The axis of `jax.shard_map` along which the sequence is split.
        is_causal: A query sees only the keys up to its own position in the whole sequence.
        scale: Multiplies the scores. By default 1 / √width.
        enable_gqa: Let consecutive query heads share a key head. Only the key heads travel.
        segment_ids: Integers [..., length]. A query sees only the keys of its own segment, on any device.
        window: `(left, right)`: how many keys a query sees before and after its own position, on any device.

    Returns:
        [..., heads, length, value width].

    Differences from PyTorch:
        It gives this device's rows of `scaled_dot_product_attention` on the whole sequence.

    Examples:
        >>> attend = lambda qk, v: zoo.ring_attention(qk, qk, v, "i", is_causal=True)
        >>> zeros, values = jnp.zeros((2, 1, 2, 1)), jnp.arange(4.0).reshape(2, 1, 2, 1)
        >>> out = jax.vmap(attend, axis_name="i")(zeros, values)  # vmap plays two devices
        >>> [round(y, 4) for y in out.ravel().tolist()]
        [0.0, 0.5, 1.0, 1.5]
    """
    arguments.floats(query=query, key=key, value=value)
    _check_shapes(query.shape, key.shape, value.shape, arguments.flag("enable_gqa", enable_gqa))
    *batch, heads, length, width = query.shape
    options = Options(
        1 / math.sqrt(width) if scale is None else arguments.number("scale", scale),
        *window_bounds(window, is_causal),
    )
    ring, rows, key_heads = Ring.along(axis_name), math.prod(batch), key.shape[-3]

    masks = Masks()
    if segment_ids is not None:
        arguments.integers("segment_ids", segment_ids)
        arguments.broadcasts_to("segment_ids", segment_ids.shape, (*batch, length))
        ids = jnp.broadcast_to(segment_ids.astype(jnp.int32), (*batch, length))
        masks = Masks(None, ids.reshape(rows, 1, 1, length, 1), ids.reshape(rows, 1, 1, 1, length))

    shape = (*batch, heads, length, value.shape[-1])
    if 0 in shape:
        return jnp.zeros_like(query, shape=shape)
    q = query.reshape(rows, key_heads, -1, length, width)
    k, v = (x.reshape(rows, key_heads, length, -1) for x in (key, value))
    return _ring_attention(ring, options, *ring.varying((q, k, v, masks))).reshape(shape)


def _check_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], grouped: bool) -> None:
    if min(len(q), len(k)) < 3 or q[-1] == 0 or (q[:-3], q[-2:], v[:-1]) != (k[:-3], k[-2:], k[:-1]):
        raise ValueError(
            "On each device, query, key and value must be [..., heads, length, width] with one batch and one "
            f"length, and query and key with one width above 0, but got shapes {q}, {k} and {v}. "
            "Split all three along their length."
        )
    check_heads(q[-3], k[-3], grouped)
