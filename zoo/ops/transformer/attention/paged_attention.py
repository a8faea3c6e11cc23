"""Paged attention (Kwon and others, 2023): attention over a KV cache that is scattered over a pool.

    O = softmax(scale Q Kᵀ + causal mask) V        key t of request r is in page table[r, t // page size]

Requests grow at their own pace, so each takes pages from a shared pool as it needs them. Gathering a
request's pages into one array would copy its whole cache for every new token. Here the index map reads the
block table, so each tile comes straight from the pool, and the loop stops at the request's last page.

The softmax is that of flash.py. The query heads that share a key head go into one tile as extra rows, so a
page is fetched once for all of them.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float, Int

from zoo.core import arguments
from zoo.core.call import pallas_call, tiled
from zoo.core.jit import jitted
from zoo.core.operands import like
from zoo.core.registry import operator
from zoo.core.target import Target
from zoo.core.tiles import dot, load, store
from zoo.ops.transformer.attention.cases import paged as cases
from zoo.ops.transformer.attention.flash import add_to_softmax, nearest, reciprocal, start_softmax
from zoo.ops.transformer.attention.scaled_dot_product import (
    Reach,
    attention_reference,
    check_heads,
    visible_pairs,
    window_bounds,
)
from zoo.ops.transformer.attention.write_pages import Pages, require_pages
from zoo.ops.transformer.inference import without_gradient
from zoo.ops.transformer.quantized.conversion import dequantize_reference
from zoo.ops.transformer.quantized.storage import Quantized


def paged_attention_reference(
    query: Array,
    key_pages: Pages,
    value_pages: Pages,
    block_table: Array,
    lengths: Array,
    *,
    q_offset: Array | None = None,
    scale: float | None = None,
    window: Reach | None = None,
) -> Array:
    def gathered(pages: Any) -> Array:
        pages = jnp.asarray(dequantize_reference(pages) if isinstance(pages, Quantized) else pages)
        _, heads, size, width = pages.shape
        keys = jnp.arange(block_table.shape[1] * size)[:, None]
        x = pages[block_table].swapaxes(1, 2).reshape(len(query), heads, len(keys), width)
        return jnp.where(keys < lengths[:, None, None, None], x, 0)

    offsets = lengths - query.shape[2] if q_offset is None else q_offset
    k, v = gathered(key_pages), gathered(value_pages)
    visible: dict[str, Any] = {
        "is_causal": True,
        "q_offset": offsets,
        "kv_lengths": lengths,
        "window": window,
    }
    return attention_reference(query, k, v, scale=scale, enable_gqa=True, **visible).astype(query.dtype)


class _Tables(NamedTuple):
    """The prefetched scalars."""

    pages: Any  # the block table, flattened
    lengths: Any
    offsets: Any
    broken: Any  # 1 for a request that gives NaN


@tiled
def _attend(
    target: Target,
    q: Array,
    k: Pages,
    v: Pages,
    tables: _Tables,
    *,
    group: int,
    scale: float,
    left: int | None,
) -> Array:
    """q is [requests, key heads, rows, width], and row r belongs to query r // group."""
    (pool, _, page_size, width), columns = k.shape, tables.pages.size // len(q)
    (rows,) = target.tiles({"rows": q.shape[2]}, cpu=(96,), tpu=(512,), gpu=(32,), matrix=True)
    # One small page is too little work for a step, so a step joins up to 8. But a GPU joins tiles slowly,
    # and for a few rows a CPU would spend longer on the copy than on the products.
    joined = max(1, min(8, min(128, target.max_tile or 128) // page_size))
    on_cpu = joined if rows.tile > 8 else pl.cdiv(joined, 4)
    (pages,) = target.tiles({"pages": columns}, cpu=(on_cpu,), tpu=(joined,), gpu=(1,))
    keys_per_step = pages.tile * page_size

    def first_step(r: Array, i: Array, table_refs: _Tables) -> Array:
        """For tile `i` of request `r`'s rows. The pages before its window are never fetched."""
        if left is None:
            return jnp.int32(0)
        first_query = table_refs.offsets[r] + lax.div(i * rows.tile, jnp.int32(group))
        return lax.div(jnp.maximum(first_query - left, 0), jnp.int32(keys_per_step))

    def steps_needed(r: Array, i: Array, table_refs: _Tables) -> Array:
        last_query = lax.div(i * rows.tile + (rows.tile - 1), jnp.int32(group))
        stop = jnp.minimum(table_refs.lengths[r], table_refs.offsets[r] + last_query + 1)
        return lax.div(stop + (keys_per_step - 1), jnp.int32(keys_per_step))

    def paged_kernel(
        table_refs: _Tables, q_ref: Any, k_refs: Any, v_refs: Any, out_ref: Any, *scratch: Any
    ) -> None:
        r, i, j = pl.program_id(0), pl.program_id(2), pl.program_id(3)
        peak_ref, total_ref, mix_ref = scratch

        @pl.when(j == 0)
        def _() -> None:
            start_softmax(peak_ref, total_ref, mix_ref)

        @pl.when((j >= first_step(r, i, table_refs)) & (j < steps_needed(r, i, table_refs)))
        def _() -> None:
            q, k, v, first = q_ref[...], _joined(k_refs), _joined(v_refs), j * keys_per_step
            in_use = jnp.minimum(table_refs.lengths[r] - first, keys_per_step)
            s = dot(q, k.astype(q.dtype), transpose_b=True) * scale
            row, key = i * rows.tile + _iota(s, 0), _iota(s, 1)
            own_query = first + key - table_refs.offsets[r]  # the first query that sees this key
            visible = (key < in_use) & (own_query * group <= row)  # without dividing by the group
            if left is not None:
                visible &= row < jnp.minimum(own_query + left + 1, rows.size) * group
            # A stale slot may hold NaN, which a weight of 0 would not remove.
            v = jnp.where(_iota(v, 0) < in_use, v, 0).astype(q.dtype)
            add_to_softmax(peak_ref, total_ref, mix_ref, jnp.where(visible, s, -jnp.inf), v)

        @pl.when(j == pages.count - 1)
        def _() -> None:
            out = mix_ref[...] * reciprocal(total_ref[...])
            store(out_ref, jnp.where(table_refs.broken[r] != 0, jnp.nan, out))

    def page_spec(n: int, array: Array) -> pl.BlockSpec:
        """For the step's page number `n`."""

        def index_map(r: Array, h: Array, i: Array, j: Array, table_refs: _Tables) -> tuple[Any, ...]:
            step = nearest(j, first_step(r, i, table_refs), steps_needed(r, i, table_refs))
            column = step * pages.tile + n
            entry = table_refs.pages[r * columns + jnp.minimum(column, columns - 1)]
            return jnp.clip(entry, 0, pool - 1), h, 0, 0  # an unused entry may hold anything

        return pl.BlockSpec((None, None, *array.shape[2:]), index_map)

    # The pool is passed once for each page of a step, each time with an index map of its own.
    k_specs, v_specs = (
        [jax.tree.map(functools.partial(page_spec, n), x) for n in range(pages.tile)] for x in (k, v)
    )
    by_row = pl.BlockSpec((None, None, rows.tile, width), lambda r, h, i, *_: (r, h, i, 0))
    return pallas_call(
        paged_kernel,
        like(q),
        name="paged_attention",
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(*q.shape[:2], rows.count, pages.count),
            in_specs=[by_row, k_specs, v_specs],
            out_specs=by_row,
            scratch_shapes=[pltpu.VMEM((rows.tile, n), jnp.float32) for n in (1, 1, width)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",)),
    )(tables, q, [k] * pages.tile, [v] * pages.tile)


def _joined(page_refs: list[Any]) -> Array:
    """The pages of one step as one tile, in float32."""

    def page(ref: Any) -> Array:
        return load(ref.values) * load(ref.scales) if isinstance(ref, Quantized) else load(ref)

    return jnp.concatenate([page(ref) for ref in page_refs])


def _iota(tile: Array, dim: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, tile.shape, dim)


def _broken(table: Any, lengths: Any, pool: int, page_size: int) -> Any:
    """Which requests reach beyond their row of the table, or use a page that the pool does not have."""
    used = np.arange(table.shape[1], dtype=np.int32) * page_size < lengths[:, None]
    is_lost = (used & ((table < 0) | (table >= pool))).any(axis=1)
    return is_lost | (lengths < 0) | (lengths > table.shape[1] * page_size)


@jitted
def _paged_attention(
    query: Array,
    k: Pages,
    v: Pages,
    table: Array,
    lengths: Array,
    offsets: Array | None,
    scale: float,
    left: int | None,
) -> Array:
    requests, heads, queries, width = query.shape
    pool, key_heads, page_size, _ = k.shape
    if query.size == 0:
        return query
    table, lengths, group = table.astype(jnp.int32), lengths.astype(jnp.int32), heads // key_heads
    offsets = lengths - queries if offsets is None else offsets.astype(jnp.int32)
    broken = _broken(table, lengths, pool, page_size).astype(jnp.int32)
    q = query.reshape(requests, key_heads, group, queries, width).swapaxes(2, 3)
    out = without_gradient(
        "paged_attention",
        "To train, use zoo.scaled_dot_product_attention.",
        functools.partial(_attend, group=group, scale=scale, left=left),
        q.reshape(requests, key_heads, queries * group, width),
        k,
        v,
        _Tables(table.reshape(-1), lengths, offsets, broken),
    )
    return out.reshape(q.shape).swapaxes(2, 3).reshape(query.shape)


def _flops(
    query: Array,
    key_pages: Pages,
    value_pages: Pages,
    block_table: Array,
    *_: Any,
    window: Any = None,
    **__: Any,
) -> int:
    """Two products for each pair of a query and a key that it sees, if every request fills its row."""
    (requests, heads, queries, width), keys = query.shape, block_table.shape[1] * key_pages.shape[2]
    pairs = visible_pairs(np.arange(keys - queries, keys), keys, is_causal=True, window=window)
    return 4 * requests * heads * width * pairs


@operator(family="transformer", reference=paged_attention_reference, cases=cases.ATTENTION, flops=_flops)
def paged_attention(
    query: Float[Array, "requests heads queries width"],
    key_pages: Float[Array, "pages key_heads page_size width"] | Quantized,
    value_pages: Float[Array, "pages key_heads page_size width"] | Quantized,
    block_table: Int[Array, "requests columns"],
    lengths: Int[Array, "requests"],
    *,
    q_offset: Int[Array, "requests"] | None = None,
    scale: float | None = None,
    window: Reach | None = None,
) -> Float[Array, "requests heads queries width"]:
    r"""Causal attention of each request's newest tokens over its pages of a KV cache.

    $$O = \operatorname{softmax}\left(\frac{Q K^\top}{\sqrt{d}} + M\right) V$$

    One query for each request is a decoding step, and several are a chunk of a prompt. Store their keys and
    values with `zoo.write_pages` first. Slots and table entries past a request's length may hold anything.
    A query that sees no key gives zeros, so a length of 0 pads a batch. This is for inference: `jax.grad`
    raises.

    The cost follows the tokens in use, whatever the size of the pool. On a TPU avoid a pool of float16,
    which gets copied.

    Args:
        query: [requests, heads, queries, width].
        key_pages: The pool, [pages, key heads, page size, width], with at most 128 tokens a page. Consecutive
            query heads share a key head. It may have any float type, or be 8-bit from `zoo.quantize`.
        value_pages: The same for values.
        block_table: [requests, columns]: each request's pages, in order. Requests may share pages. Under
            `jax.jit`, a request that uses a page outside the pool, or overruns its row, gives NaN.
        lengths: The number of tokens that each request has in the cache, the queries' own included.
        q_offset: The position of each request's first query. By default the queries are its last tokens.
            Give it when chunks are padded at the end.
        scale: Multiplies the scores. By default 1 / √width.
        window: `(left, right)`, as in `zoo.scaled_dot_product_attention`: a query sees its own key and `left`
            before it. The mask is causal, so `right` changes nothing.

    Returns:
        The shape and type of `query`.

    Examples:
        >>> values = jnp.arange(6.0).reshape(3, 1, 2, 1)  # three pages of two tokens
        >>> table, lengths = jnp.array([[2, 0]]), jnp.array([3])  # the tokens are 4, 5, 0
        >>> zoo.paged_attention(jnp.zeros((1, 1, 2, 1)), 0 * values, values, table, lengths).ravel()
        Array([4.5, 3. ], dtype=float32)
    """
    arguments.floats(query=query)
    require_pages("key_pages", key_pages)
    require_pages("value_pages", value_pages)
    pool, key_heads, page_size, width = key_pages.shape
    if query.ndim != 4 or query.shape[3] != width or key_pages.shape != value_pages.shape:
        raise ValueError(
            "paged_attention needs query [requests, heads, queries, width] and two pools [pages, key heads, "
            f"page size, width], but got shapes {query.shape}, {key_pages.shape} and {value_pages.shape}."
        )
    check_heads(query.shape[1], key_heads, grouped=True)
    arguments.integers("block_table", block_table)
    if block_table.ndim != 2 or len(block_table) != len(query) or block_table.shape[1] == 0:
        raise ValueError(
            f"block_table must have a row of pages for each of the {len(query)} requests, "
            f"but has shape {block_table.shape}."
        )
    for name, x in {"lengths": lengths, "q_offset": lengths if q_offset is None else q_offset}.items():
        arguments.integers(name, x)
        if x.shape != query.shape[:1]:
            raise ValueError(
                f"{name} must have a number for each of the {len(query)} requests, but has shape {x.shape}."
            )
    if not any(isinstance(x, jax.core.Tracer) for x in (block_table, lengths)):
        table, counts = np.asarray(block_table), np.asarray(lengths)
        if (broken := _broken(table, counts, pool, page_size)).any():
            r = broken.argmax()
            raise ValueError(
                f"A request's tokens must fit in its row of block_table, on pages from 0 to {pool - 1}, but "
                f"request {r} has length {counts[r]} and the pages {table[r]}, of {page_size} tokens each."
            )
    scale = 1 / math.sqrt(width) if scale is None else arguments.number("scale", scale)
    left, _ = window_bounds(window, is_causal=True)
    return _paged_attention(query, key_pages, value_pages, block_table, lengths, q_offset, scale, left)
