"""Lesson 29: long sequences."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

import zoo
from lessons.checks import is_own_kernel, moves_at_most
from lessons.exercises.attention import raised
from lessons.exercises.predictions import computes
from lessons.exercises.trials import agrees, given, normal
from lessons.grading import Exercise


def texts_that_fit(memory, per_token, length, window, sinks):
    kept = min(length, window + sinks)
    return memory // (pl.cdiv(kept, 32) * 32 * per_token)


def slide(keys, speeds, sinks, drop):
    a, b = jnp.split(keys[sinks + drop :], 2, axis=1)
    cos, sin = jnp.cos(-drop * speeds), jnp.sin(-drop * speeds)
    moved = jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=1)
    return jnp.concatenate([keys[:sinks], moved])


def _slides(sinks, drop, advice):
    """The reference turns the surviving keys afresh, so it does not rely on turns adding up."""
    (plain,), speeds = normal((20, 8)), np.float32([1, 0.3, 0.1, 0.01])

    def turned(keys):
        pairs = (keys[:, :4] + 1j * keys[:, 4:]) * np.exp(1j * np.arange(len(keys))[:, None] * speeds)
        return np.float32(np.concatenate([pairs.real, pairs.imag], axis=1))

    check = agrees(
        lambda *_: turned(np.delete(plain, range(sinks, sinks + drop), axis=0)),
        f"{sinks} sinks and a drop of {drop}",
        lambda: [turned(plain), speeds],
        advice,
    )
    return given(check, sinks, drop)


def merge_kernel(results_ref, lse_ref, out_ref):
    lse = lse_ref[...]
    shares = jnp.exp(lse - lse.max(axis=0))
    results = jnp.where(lse == -jnp.inf, 0, results_ref[...])
    out_ref[...] = (shares * results).sum(axis=0) / shares.sum(axis=0)


def _launch_merge(kernel):
    return lambda results, lse: zoo.pallas_call(kernel, jax.ShapeDtypeStruct(results.shape[1:], jnp.float32))(
        results, lse
    )


def _merges(what, advice, spread=0, masked=False):
    def make():
        results, lse, offsets = normal((4, 9, 16), (4, 9, 1), (9, 1))
        if masked:
            results[1:3, :5], lse[1:3, :5] = np.nan, -np.inf
        return results, lse + spread * offsets

    return agrees(
        lambda results, lse: (jax.nn.softmax(lse, axis=0) * jnp.nan_to_num(results)).sum(axis=0),
        what,
        make,
        advice,
    )


def sliding(q, k, v, window):
    halo = pl.cdiv(window - 1, 8) * 8

    def kernel(q_ref, k_ref, v_ref, out_ref):
        scores = q_ref[...] @ k_ref[...].T / 8
        start = pl.program_id(0) * 64
        query = start + lax.broadcasted_iota(jnp.int32, scores.shape, 0)
        key = start - halo + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        scores = jnp.where((key >= 0) & (key <= query) & (query - key < window), scores, -jnp.inf)
        weights = jnp.exp(scores - scores.max(axis=1, keepdims=True))
        out_ref[...] = weights @ v_ref[...] / weights.sum(axis=1, keepdims=True)

    own = pl.BlockSpec((64, 64), lambda i: (i, 0))
    with_halo = pl.BlockSpec((pl.Element(halo + 64), pl.Element(64)), lambda i: (i * 64, 0))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(len(q) // 64,),
        in_specs=[own, with_halo, with_halo],
        out_specs=own,
    )(q, *(jnp.pad(x, [(halo, 0), (0, 0)]) for x in (k, v)))


def _sliding(q, k, v, window):
    distance = np.arange(len(q))[:, None] - np.arange(len(q))
    return jax.nn.softmax(q @ k.T / 8, where=(distance >= 0) & (distance < window)) @ v


def _attends_within(window, what, advice, shift=0, first_row=0):
    """Every score is `shift` higher, and only the queries from `first_row` on are compared."""

    def make():
        q, k, v = normal(*[(320, 64)] * 3)
        return *raised(np.round(q), np.round(k), shift), v  # rounded, so that even large scores are exact

    def later(attention):
        return lambda q, k, v: attention(q, k, v, window)[first_row:]

    check = agrees(later(_sliding), what, make, advice)
    return lambda answer: check(later(answer))


_LONG = [(16384, 64)] * 3

EXERCISES = {
    "29.1": Exercise(
        solution=[texts_that_fit],
        why="Once a text is longer than the window, its length no longer matters. Four sinks on top of a "
        "round window cost a whole page, which is a reason to count them as part of the window.",
        checks=[
            computes(
                texts_that_fit,
                ((10**9, 46080, 8192, 1020, 4), "A long text keeps its window and its sinks."),
                ((10**9, 46080, 8192, 1024, 4), "Round up to whole pages."),
                ((10**9, 46080, 64, 1024, 4), "A short text keeps only what it has."),
                ((10**6, 46080, 8192, 64, 0), "Only whole texts count."),
            )
        ],
    ),
    "29.2": Exercise(
        solution=[slide],
        why="One turn, backwards by the length of the slide, serves every key that moves. The values are "
        "never turned, so they only move. A slide rewrites the whole cache, so the recipe drops many tokens "
        "at once, and slides seldom.",
        checks=[
            _slides(0, 3, "A key that moves up by `drop` rows is turned back by `drop * speeds`."),
            _slides(4, 5, "The sinks do not move, so they are not turned."),
        ],
    ),
    "29.3": Exercise(
        solution=[merge_kernel],
        why="Both are old lessons. Subtract the maximum before an exponential, for each query separately. "
        "And mask with `where`, since a share of 0 does not remove a NaN.",
        complete=_launch_merge,
        checks=[
            _merges("gentle scores", "Weight each result by its share of the total."),
            _merges("scores in the hundreds", "Subtract each query's largest log-sum-exp.", spread=300),
            _merges("masked parts", "0 × NaN is NaN. Replace a masked part's result.", masked=True),
        ],
    ),
    "29.4": Exercise(
        solution=[sliding],
        why="A sliding window is a convolution's halo, on one side only. Each step fetches 264 keys however "
        "long the text is. For a window of thousands they would not fit on the chip, and you would sweep "
        "over their tiles with an online softmax.",
        checks=[
            given(is_own_kernel(_LONG), 200),
            _attends_within(
                1, "a window of 1", "It holds only the query's own key. Every other score must become -inf."
            ),
            _attends_within(
                150,
                "a window of 150, counting rows from query 192",
                "Fetch all the `window - 1` keys before the tile, hide those that are too old for each "
                "query, and divide the scores by 8.",
                first_row=192,
            ),
            _attends_within(512, "a window longer than the text", "Mask the padding before the text."),
            _attends_within(
                150, "scores near 120", "Subtract each row's maximum before the exponential.", 120
            ),
            _attends_within(
                150,
                "scores near -120",
                "Take the maximum of the visible scores alone. It may be far below 0, and so may they.",
                -120,
            ),
            given(moves_at_most(60_000_000, _LONG, "Fetch only the keys that the tile can see."), 200),
        ],
    ),
}
