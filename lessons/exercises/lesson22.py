"""Lesson 22: paged attention."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from lessons.checks import is_own_kernel, moves_at_most
from lessons.exercises.attention import UNSET, attend, keeps_its_peak, raised
from lessons.exercises.chips import survives_simulation
from lessons.exercises.trials import agrees, diagnosed, given, has_nan, normal
from lessons.grading import Answer, Exercise, Wrong

_LENGTHS = np.int32([50, 32, 5, 17])
_TABLE = np.int32([[7, 2, 9, 4, -1], [5, 11, -1, -1, -1], [0, -1, -1, -1, -1], [10, 3, -1, -1, -1]])
_GROWN = np.int32([[7, 2, 9, 4, -1], [5, 11, 6, -1, -1], [0, -1, -1, -1, -1], [10, 3, -1, -1, -1]])
_REQUESTS = "requests of 50, 32, 5 and 17 tokens"


def _in_slots(level):
    """Each request's `level(length)`, laid out in 13 pages of 16, with NaN in the other slots."""
    slots = np.full((13, 16), np.nan, np.float32)
    for pages, length in zip(_TABLE, _LENGTHS, strict=True):
        token = np.arange(length)
        slots[pages[token // 16], token % 16] = level(length)
    return slots


def _pools(count, stale=np.nan):
    """Pools with `stale` in every slot that holds no token."""
    used = _in_slots(np.ones)[:, :, None] == 1
    return [np.where(used, pool, stale) for pool in normal(*[(13, 16, 32)] * count)]


def _caches(pool):
    """Each request's tokens, as one array."""
    return [pool[pages].reshape(-1, pool.shape[2])[:n] for pages, n in zip(_TABLE, _LENGTHS, strict=True)]


def newest_index(r, j, table_ref, lengths_ref):
    last = (lengths_ref[r] - 1) // 16
    return table_ref[r, jnp.maximum(last - 1 + j, 0)], 0, 0


def _fetch_two(index_map, pool):
    def kernel(table_ref, lengths_ref, page_ref, out_ref):
        out_ref[...] = page_ref[...]

    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(4, 2),
        in_specs=[pl.BlockSpec((None, 16, 32), index_map)],
        out_specs=pl.BlockSpec((None, 16, 32), lambda r, j, *tables: (r, j, 0)),
    )
    out_shape = jax.ShapeDtypeStruct((4, 32, 32), pool.dtype)
    return zoo.pallas_call(kernel, out_shape, grid_spec=grid_spec)(_TABLE, _LENGTHS, pool)


def add_page(page_ref, out_ref, j, length):
    token = j * page_ref.shape[0] + lax.broadcasted_iota(jnp.int32, page_ref.shape, 0)
    out_ref[...] += jnp.where(token < length, page_ref[...], 0).sum(axis=0, keepdims=True) / length


def _over_pages(body, pool):
    def kernel(table_ref, lengths_ref, page_ref, out_ref):
        j, length = pl.program_id(1), lengths_ref[pl.program_id(0)]

        @pl.when(j == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        pl.when(j * 16 < length)(lambda: body(page_ref, out_ref, j, length))

    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=_TABLE.shape,
        in_specs=[pl.BlockSpec((None, 16, 32), lambda r, j, table_ref, _: (table_ref[r, j], 0, 0))],
        out_specs=pl.BlockSpec((None, 1, 32), lambda r, j, *tables: (r, 0, 0)),
    )
    out_shape = jax.ShapeDtypeStruct((4, 1, 32), pool.dtype)
    return zoo.pallas_call(kernel, out_shape, grid_spec=grid_spec)(_TABLE.clip(0), _LENGTHS, pool)


def _selects(answer: Answer) -> str:
    """XLA's simplifier turns some products with a mask into a `where`, so run the answer without it."""
    as_written = jax.jit(answer, compiler_options={"xla_disable_hlo_passes": "algsimp"})
    if np.isnan(as_written(*_pools(1))).any():
        raise Wrong(
            "Your answer multiplies stale slots by 0, and 0 times NaN is NaN. XLA happens to hide that on a "
            "CPU, but no compiler promises to. Remove them with `where`."
        )
    return "removes stale slots without the compiler's help"


def append(pool, new, table, lengths):
    _, size, d = pool.shape

    def kernel(table_ref, lengths_ref, page_ref, new_ref, out_ref):
        slot = lax.broadcasted_iota(jnp.int32, page_ref.shape, 0)
        out_ref[...] = jnp.where(slot == lengths_ref[pl.program_id(0)] % size, new_ref[...], page_ref[...])

    def page_index(r, table_ref, lengths_ref):
        return table_ref[r, lengths_ref[r] // size], 0, 0

    page = pl.BlockSpec((None, size, d), page_index)
    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(len(new),),
        in_specs=[page, pl.BlockSpec((None, 1, d), lambda r, *tables: (r, 0, 0))],
        out_specs=page,
    )
    out_shape = jax.ShapeDtypeStruct(pool.shape, pool.dtype)
    launch = zoo.pallas_call(kernel, out_shape, grid_spec=grid_spec, input_output_aliases={2: 0})
    return launch(table, lengths, pool, new)


def _appended(pool, new, table=_GROWN, lengths=_LENGTHS):
    return jnp.asarray(pool).at[table[np.arange(len(new)), lengths // 16], lengths % 16].set(new[:, 0])


def verify(q, keys, values, table, lengths):
    (_, count, d), size = q.shape, keys.shape[1]

    def kernel(table_ref, lengths_ref, q_ref, k_ref, v_ref, out_ref, peak_ref, total_ref, mix_ref):
        j = pl.program_id(1)
        filled = lengths_ref[pl.program_id(0)] - j * size

        @pl.when(j == 0)
        def _():
            peak_ref[...] = jnp.full_like(peak_ref, -jnp.inf)
            total_ref[...] = jnp.zeros_like(total_ref)
            mix_ref[...] = jnp.zeros_like(mix_ref)

        @pl.when(filled > 0)
        def _():
            row, slot = (lax.broadcasted_iota(jnp.int32, (count, size), axis) for axis in (0, 1))
            scores = jnp.where(slot <= filled - count + row, q_ref[...] @ k_ref[...].T * d**-0.5, -jnp.inf)
            v = jnp.where(lax.broadcasted_iota(jnp.int32, v_ref.shape, 0) < filled, v_ref[...], 0)

            peak = jnp.maximum(peak_ref[...], scores.max(axis=1, keepdims=True))
            shrink, weights = jnp.exp(peak_ref[...] - peak), jnp.exp(scores - peak)
            peak_ref[...] = peak
            total_ref[...] = total_ref[...] * shrink + weights.sum(axis=1, keepdims=True)
            mix_ref[...] = mix_ref[...] * shrink + weights @ v

        @pl.when(j == pl.num_programs(1) - 1)
        def _():
            out_ref[...] = mix_ref[...] / total_ref[...]

    def page_index(r, j, table_ref, lengths_ref):
        return table_ref[r, jnp.minimum(j, (lengths_ref[r] - 1) // size)], 0, 0

    pages = pl.BlockSpec((None, size, d), page_index)
    queries = pl.BlockSpec((None, count, d), lambda r, j, *tables: (r, 0, 0))
    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=table.shape,
        in_specs=[queries, pages, pages],
        out_specs=queries,
        scratch_shapes=[pltpu.VMEM((count, width), jnp.float32) for width in (1, 1, d)],
    )
    out_shape = jax.ShapeDtypeStruct(q.shape, q.dtype)
    return zoo.pallas_call(kernel, out_shape, grid_spec=grid_spec)(table, lengths, q, keys, values)


def _verified(q, keys, values, *_):
    requests = zip(q, _caches(keys), _caches(values), strict=True)
    return jnp.stack([attend(q, k, v, np.tri(len(q), len(k), len(k) - len(q), bool)) for q, k, v in requests])


def _guesses(level=np.zeros, stale=np.nan):
    """The arguments of `verify`, with four queries for each request."""
    keys, values = _pools(2, stale)
    levels = np.nan_to_num(_in_slots(level), nan=stale)
    return *raised(*normal((4, 4, 32)), keys, levels), values, _TABLE, _LENGTHS


def _equal_guesses():
    q, *rest = _guesses(stale=3.0)
    return np.zeros_like(q), *rest


def _means(pool):
    return jnp.stack([cache.mean(axis=0, keepdims=True) for cache in _caches(pool)])


_POOL = (1000, 16, 32)
_APPENDING, _VERIFYING = [_POOL, (4, 1, 32)], [(4, 4, 32), _POOL, _POOL]

EXERCISES = {
    "22.1": Exercise(
        solution=[newest_index],
        why="The last token is number `length - 1`, and its page is the last. With a window, the grid no "
        "longer grows with the conversation, and older pages can go back to the pool.",
        complete=lambda index_map: partial(_fetch_two, index_map),
        checks=[
            agrees(
                lambda pool: pool[np.int32([9, 4, 5, 11, 0, 0, 10, 3])].reshape(4, 32, 32),
                _REQUESTS,
                lambda: normal((13, 16, 32)),
                "Look the page up in the table. The last token is number length - 1. Never go below 0.",
            )
        ],
    ),
    "22.2": Exercise(
        solution=[add_page],
        why="The broken mask was right only for a request's first page, and multiplying by it let NaN "
        "through. In a pool that starts as zeros, neither bug shows until a page is used a second time.",
        complete=lambda body: partial(_over_pages, body),
        checks=[
            agrees(
                _means,
                f"{_REQUESTS}, and finite leftovers",
                lambda: _pools(1, stale=3.0),
                "Each page adds its share. A slot is stale by its position in the whole request.",
            ),
            agrees(
                _means,
                "NaN in the stale slots",
                lambda: _pools(1),
                "0 times NaN is NaN. Remove the stale slots with `where`.",
            ),
            _selects,
        ],
    ),
    "22.3": Exercise(
        solution=[append],
        why="One page comes in and goes out for each request, however large the pool. The pool is argument "
        "2 because the two tables come first.",
        checks=[
            given(is_own_kernel(_APPENDING), _GROWN, _LENGTHS),
            agrees(
                _appended,
                _REQUESTS,
                lambda: [*_pools(1), *normal((4, 1, 32)), _GROWN, _LENGTHS],
                "Alias the pool to the output, and keep the page's other slots. After a full page, the new "
                "key starts the next one.",
            ),
            given(survives_simulation(_appended, [(13, 16, 32), (4, 1, 32)]), _GROWN, _LENGTHS),
            given(moves_at_most(40_000, _APPENDING, "Visit only the pages that change."), _GROWN, _LENGTHS),
        ],
    ),
    "22.4": Exercise(
        solution=[verify],
        why="Four tokens are checked for the traffic of one, which is why guessing pays when decoding is "
        "memory-bound. An early row may see nothing of the last page, but by then its peak is finite.",
        checks=[
            given(is_own_kernel(_VERIFYING), _TABLE, _LENGTHS),
            diagnosed(
                _verified,
                f"equal scores, and {_REQUESTS}",
                _equal_guesses,
                [(has_nan, UNSET)],
                "With equal scores, a row is the mean of the values that it sees. Row i sees positions up to "
                "length - count + i, counted over all of the request's pages. The other scores must be -inf.",
            ),
            agrees(
                _verified,
                "random scores",
                lambda: _guesses(stale=3.0),
                "The masks are right. Scale the scores, and shrink both the total and the mix.",
            ),
            agrees(
                _verified,
                "NaN in the stale slots",
                _guesses,
                "Stale values need a mask too. It must be a `where`, since 0 times NaN is NaN.",
            ),
            keeps_its_peak(_verified, _guesses),
            given(moves_at_most(42_000, _VERIFYING, "Stay on a request's last page."), _TABLE, _LENGTHS),
        ],
    ),
}
