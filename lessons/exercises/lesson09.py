"""Lesson 9: attention, from the call to the kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import zoo
from lessons.checks import stand_ins
from lessons.exercises.predictions import computes
from lessons.exercises.trials import agrees, normal
from lessons.grading import Exercise, Wrong
from zoo import scaled_dot_product_attention as attention


def texts_that_fit(free_bytes, layers, query_heads, key_heads, width, tokens):
    one_token = layers * 2 * key_heads * width * 2
    return free_bytes // (tokens * one_token)


def prefix_attention(q, k, v, prefix):
    positions = jnp.arange(q.shape[2])
    visible = (positions < prefix) | (positions <= positions[:, None])
    return attention(q, k, v, attn_mask=visible)


def _plain(q, k, v, last_visible):
    """Attention in which each query sees the keys up to a position of its own."""
    k, v = (jnp.repeat(jnp.nan_to_num(x), q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    visible = jnp.arange(k.shape[2]) <= last_visible[..., None]
    return jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5, where=visible) @ v


def _prefix_reference(q, k, v, prefix):
    return _plain(q, k, v, jnp.maximum(jnp.arange(q.shape[2]), prefix - 1))


def _prompt(prefix=4):
    return [*normal(*[(1, 2, 11, 8)] * 3), np.int32(prefix)]


def attend_to_cache(q, keys, values, lengths):
    first = lengths - q.shape[2]
    return attention(q, keys, values, is_causal=True, enable_gqa=True, q_offset=first, kv_lengths=lengths)


def _cache_reference(q, keys, values, lengths):
    return _plain(q, keys, values, lengths[:, None, None] + jnp.arange(-q.shape[2], 0))


def _caches(lengths=(7, 5, 13), unused=np.nan):
    q, *caches = normal((3, 4, 5, 8), (3, 2, 13, 8), (3, 2, 13, 8))
    lengths = np.array(lengths, np.int32)
    is_valid = np.arange(13)[:, None] < lengths[:, None, None, None]
    return [q, *(np.where(is_valid, cache, np.float32(unused)) for cache in caches), lengths]


def _calls_attention_once(make):
    def check(answer):
        launches = zoo.explain(answer, *make(), platform="cpu").launches
        if [launch.name for launch in launches] != ["attention"]:
            raise Wrong("Do the work in one call of the zoo's attention, so that no scores are stored.")
        return "is one launch of the attention kernel"

    return check


def tiles_computed(tokens, tile, left):
    count = 0
    for row in range(tokens // tile):
        earliest_key = max(row * tile - left, 0)
        count += row - earliest_key // tile + 1
    return count


def _agrees_with_the_kernel(answer):
    for tokens, tile, left in [(96, 16, 0), (96, 16, 16), (160, 32, 33)]:
        with zoo.config(max_tile=tile):
            call = functools.partial(attention, window=(left, 0))
            (launch,) = zoo.explain(call, *stand_ins([(1, 1, tokens, 16)] * 3), platform="cpu").launches
        rows = (launch.step_flops.reshape(tokens // tile, -1) >= 4 * tile * tile * 16).sum(axis=1)
        if (got := answer(tokens, tile, left)) != rows.sum():
            raise Wrong(
                f"For tokens, tile, left = {tokens, tile, left} you count {got!r}, but the kernel computes "
                f"{rows.sum()} tiles.\nRow by row, it computes {', '.join(map(str, rows))}."
            )
    return "agrees with 3 real launches"


EXERCISES = {
    "9.1": Exercise(
        solution=[texts_that_fit],
        why="Only keys and values are kept, so the query heads do not count. Most texts never fill the room "
        "that they are given, and lesson 22 wins that waste back.",
        checks=[
            computes(
                texts_that_fit,
                ((2**33, 32, 32, 32, 128, 1024), "Count both keys and values, at 2 bytes a number."),
                ((2**33, 32, 32, 8, 128, 8192), "Query heads that share a key head share its cache."),
                ((10**9, 30, 9, 3, 64, 2000), "A part of a text does not count. Round down."),
            )
        ],
    ),
    "9.2": Exercise(
        solution=[prefix_attention],
        why="Options can only hide keys, so a rule with an *or* in it needs a mask of its own. The price is "
        "that no tile is skipped.",
        checks=[
            agrees(
                _prefix_reference,
                "11 tokens and a prefix of 4",
                _prompt,
                "Rows are queries and columns are keys. Keys 0 to 3 are visible to all, and `is_causal` "
                "would hide some of them.",
            ),
            agrees(_prefix_reference, "a prefix of 9", lambda: _prompt(9), "Use the argument `prefix`."),
            _calls_attention_once(_prompt),
        ],
    ),
    "9.3": Exercise(
        solution=[attend_to_cache],
        why="This one call serves a prefill, a decode step and everything between, for texts of different "
        "lengths. The lengths are values, so it compiles once for each number of new tokens.",
        checks=[
            agrees(
                _cache_reference,
                "5 new tokens, and no older ones",
                lambda: _caches((5, 5, 5), unused=1),
                "A new token may not see later ones, so set `is_causal`. `q_offset` is the position of the "
                "first new token, which here is 0.",
            ),
            agrees(
                _cache_reference,
                "5 new tokens, and lengths of 7, 5 and 13",
                lambda: _caches(unused=1),
                "The new tokens are the last valid rows, so each text needs a `q_offset` of its own.",
            ),
            agrees(
                _cache_reference,
                "NaN in the unused rows",
                _caches,
                "A weight of 0 times NaN is NaN. Say which rows are valid, with `kv_lengths`.",
            ),
            _calls_attention_once(_caches),
        ],
    ),
    "9.4": Exercise(
        solution=[tiles_computed],
        why="A window that reaches one key into a tile pays for all of it. Smaller tiles follow the edge of "
        "a mask more closely, and larger ones move fewer bytes, so a narrow window wants smaller tiles.",
        checks=[_agrees_with_the_kernel],
    ),
}
