"""Writing new tokens into a paged KV cache.

    pages[slot // page size, :, slot % page size] = token

The pool may fill most of the memory, so the kernel's output *aliases* its input: they are one buffer, and
the grid visits only the tiles that change.

A TPU moves whole pages, and fetches the next one before the last is written back. Sorting the tokens by
slot makes the visits to a page consecutive, so that it stays on the chip until it is done. A padding token
has no tile to go to, so its step repeats the last real token's.
"""

import functools
import math
from typing import Any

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
from zoo.core.tiles import load, store
from zoo.ops.transformer.attention.cases import paged as cases
from zoo.ops.transformer.inference import without_gradient
from zoo.ops.transformer.quantized.conversion import quantize_reference, to_int8
from zoo.ops.transformer.quantized.storage import Quantized, require_quantized

Pages = Array | Quantized

_LARGEST_PAGE = 128  # a page is one tile
_TOKENS_PER_LAUNCH = 2**15  # a TPU keeps scalar tables in a memory of 1 MB


def write_pages_reference(pages: Pages, tokens: Array, slots: Array) -> Pages:
    count, _, size, _ = pages.shape
    page = jnp.where(slots < 0, count, slots // size)

    def put(pool: Array, new: Array) -> Array:
        return jnp.asarray(pool).at[page, :, slots % size].set(new, mode="drop")

    return jax.tree.map(put, pages, quantize_reference(tokens) if isinstance(pages, Quantized) else tokens)


@tiled
def _scatter(target: Target, pool: Array, new: Array, *, slots: Array, order: Array) -> Array:
    """Step t writes `new[order[t]]` to `slots[t]`. The slots are sorted, or all -1."""
    _, heads, size, width = pool.shape
    (most,) = target.tiles({"heads": heads}, cpu=(64,), tpu=(8,), gpu=(1,))
    head_tile = max(n for n in range(1, most.tile + 1) if heads % n == 0)  # a ragged tile could copy the pool
    band = 1 if target.least_rows == 1 else size  # the slots in a tile: a TPU moves a whole page

    def page_of(slots_ref: Any, t: Array) -> Array:
        return lax.div(jnp.maximum(slots_ref[jnp.maximum(t, 0)], 0), jnp.int32(size))

    def write_kernel(slots_ref: Any, order_ref: Any, old_ref: Any, new_ref: Any, out_ref: Any) -> None:
        t = pl.program_id(1)
        if band > 1:  # consecutive steps then work on one output tile
            is_new_page = (t == 0) | (page_of(slots_ref, t) != page_of(slots_ref, t - 1))
            pl.when(is_new_page)(lambda: store(out_ref, old_ref[...]))
        tile = load(out_ref if band > 1 else old_ref)
        row = jnp.where(slots_ref[t] < 0, jnp.int32(-1), lax.rem(slots_ref[t], jnp.int32(band)))
        store(out_ref, jnp.where(lax.broadcasted_iota(jnp.int32, tile.shape, 1) == row, load(new_ref), tile))

    def slot_index(h: Array, t: Array, slots_ref: Any, order_ref: Any) -> tuple[Any, ...]:
        in_page = lax.rem(jnp.maximum(slots_ref[t], 0), jnp.int32(size))
        return page_of(slots_ref, t), h, in_page if band == 1 else 0, 0

    in_pool = pl.BlockSpec((None, head_tile, band, width), slot_index)
    token = pl.BlockSpec((None, head_tile, 1, width), lambda h, t, _, order_ref: (order_ref[t], h, 0, 0))
    return pallas_call(
        write_kernel,
        like(pool),
        name="write_pages",
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(heads // head_tile, slots.size),
            in_specs=[in_pool, token],
            out_specs=in_pool,
        ),
        input_output_aliases={2: 0},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary" if band > 1 else "parallel")
        ),
    )(slots, order, pool, new[:, :, None])


def _write(pages: Pages, tokens: Array, slots: Array) -> Pages:
    capacity, steps = pages.shape[0] * pages.shape[2], jnp.arange(slots.size, dtype=jnp.int32)
    is_real = (slots >= 0) & (slots < capacity)
    slots, order = lax.sort_key_val(jnp.where(is_real, slots, capacity), steps)
    last_real = jnp.maximum(is_real.sum(dtype=jnp.int32) - 1, 0)
    steps = jnp.minimum(steps, last_real)
    slots, order = jnp.where(is_real.any(), slots[steps], -1), order[steps]
    new = to_int8(tokens) if isinstance(pages, Quantized) else tokens
    for start in range(0, slots.size, _TOKENS_PER_LAUNCH):
        part = slice(start, start + _TOKENS_PER_LAUNCH)
        pages = jax.tree.map(functools.partial(_scatter, slots=slots[part], order=order[part]), pages, new)
    return pages


@jitted
def _write_pages(pages: Pages, tokens: Array, slots: Array) -> Pages:
    flat = tokens.reshape(slots.size, *tokens.shape[-2:]), slots.reshape(-1).astype(jnp.int32)
    return without_gradient("write_pages", "Train without a cache.", _write, pages, *flat)


def require_pages(name: str, pages: Any) -> None:
    """Require a pool of KV pages."""
    if isinstance(pages, Quantized):
        require_quantized(name, pages)
    else:
        arguments.floats(**{name: pages})
    if len(pages.shape) != 4 or not math.prod(pages.shape) or pages.shape[2] > _LARGEST_PAGE:
        raise ValueError(
            f"{name} must be [pages, key heads, page size, width], with no empty axis and a page size of at "
            f"most {_LARGEST_PAGE}, but has shape {pages.shape}."
        )


@operator(family="transformer", reference=write_pages_reference, cases=cases.WRITE, flops=lambda *_: 0)
def write_pages(
    pages: Float[Array, "pages key_heads page_size width"] | Quantized,
    tokens: Float[Array, "*tokens key_heads width"],
    slots: Int[Array, "*tokens"],
) -> Float[Array, "pages key_heads page_size width"] | Quantized:
    r"""Store tokens' keys, or their values, in a pool of pages for `zoo.paged_attention`.

    $$P_{\lfloor s_t / n \rfloor,\; s_t \bmod n} = x_t$$

    Call it inside a `jax.jit` that donates the pool, and the pool is updated in place. Otherwise JAX must
    keep the old pool, and copies it. `zoo.paged_attention` lists the pools that are copied in any case.
    This is for inference: `jax.grad` raises.

    Args:
        pages: The pool, [pages, key heads, page size, width], with at most 128 tokens a page. If it is
            8-bit, from `zoo.quantize`, each head of each token is quantized with a scale of its own.
        tokens: [..., key heads, width]. They are rounded to the pool's type.
        slots: [...]: for each token, page × page size + its place in the page. A negative slot marks
            padding, and is skipped. Under `jax.jit`, so is one beyond the pool. No two tokens may have the
            same slot.

    Returns:
        The updated pool.

    Examples:
        >>> write = jax.jit(zoo.write_pages, donate_argnums=0)
        >>> tokens = jnp.array([7.0, 8.0, 9.0]).reshape(3, 1, 1)
        >>> write(jnp.zeros((2, 1, 2, 1)), tokens, jnp.array([3, -1, 0])).ravel()
        Array([9., 0., 0., 7.], dtype=float32)
    """
    require_pages("pages", pages)
    arguments.floats(tokens=tokens)
    arguments.integers("slots", slots)
    count, heads, size, width = pages.shape
    if tokens.shape != (*slots.shape, heads, width):
        raise ValueError(
            f"tokens must be [..., key heads, width], which for slots {slots.shape} and pages {pages.shape} "
            f"is {(*slots.shape, heads, width)}, but has shape {tokens.shape}."
        )
    if not isinstance(slots, jax.core.Tracer):
        known = np.asarray(slots)
        used, times = np.unique(known[known >= 0], return_counts=True)
        if (wrong := used[(used >= count * size) | (times > 1)]).size:
            raise ValueError(
                f"Slots must differ and lie below {count * size}, but {wrong[0]} does not. Pad with -1."
            )
    return _write_pages(pages, tokens, slots)
