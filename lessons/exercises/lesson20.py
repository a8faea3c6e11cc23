"""Lesson 20: flash attention."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from lessons.checks import computes_at_most, holds_at_most, is_own_kernel, moves_at_most, stand_ins
from lessons.exercises.attention import (
    CAUSAL_TRIALS,
    ENTROPY_TRIALS,
    UNSET,
    WINDOW_TRIALS,
    in_one_step,
    keeps_its_peak,
)
from lessons.exercises.trials import agrees, diagnosed, finishes_each_tile, has_nan, normal
from lessons.grading import Challenge, Exercise


def logsumexp_kernel(x_ref, out_ref, peak_ref, total_ref):
    @pl.when(pl.program_id(1) == 0)
    def _():
        peak_ref[...] = jnp.full_like(peak_ref, -jnp.inf)
        total_ref[...] = jnp.zeros_like(total_ref)

    x = x_ref[...]
    peak = jnp.maximum(peak_ref[...], x.max(axis=1, keepdims=True))
    shrink = jnp.exp(peak_ref[...] - peak)
    total_ref[...] = total_ref[...] * shrink + jnp.exp(x - peak).sum(axis=1, keepdims=True)
    peak_ref[...] = peak

    @pl.when(pl.program_id(1) == pl.num_programs(1) - 1)
    def _():
        out_ref[...] = peak_ref[...] + jnp.log(total_ref[...])


def _along_rows(kernel, x):
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((len(x), 1), x.dtype),
        grid=(len(x) // 8, x.shape[1] // 128),
        in_specs=[pl.BlockSpec((8, 128), lambda i, j: (i, j))],
        out_specs=pl.BlockSpec((8, 1), lambda i, j: (i, 0)),
        scratch_shapes=[pltpu.VMEM((8, 1), jnp.float32)] * 2,
    )(x)


_logsumexp = partial(jax.nn.logsumexp, axis=1, keepdims=True)


def _rows(level=np.zeros):
    return normal((16, 384))[0] + np.float32(level(384))


def flash_step(peak, total, mix, scores, values):
    new_peak = jnp.maximum(peak, scores.max(axis=1, keepdims=True))
    shrink, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
    return new_peak, total * shrink + weights.sum(axis=1, keepdims=True), mix * shrink + weights @ values


def _with_step(step, scores, values):
    rows, width = len(scores), values.shape[1]

    def kernel(scores_ref, values_ref, out_ref):
        state = jnp.full((rows, 1), -jnp.inf), jnp.zeros((rows, 1)), jnp.zeros((rows, width))
        for start in range(0, len(values), 128):
            state = step(*state, scores_ref[:, start : start + 128], values_ref[start : start + 128, :])
        _, total, mix = state
        out_ref[...] = mix / total

    return zoo.pallas_call(kernel, jax.ShapeDtypeStruct((rows, width), values.dtype))(scores, values)


def _mixed(scores, values):
    return jax.nn.softmax(scores) @ values


def merge_kernel(first_ref, first_lse_ref, second_ref, second_lse_ref, out_ref):
    peak = jnp.maximum(first_lse_ref[...], second_lse_ref[...])
    first, second = jnp.exp(first_lse_ref[...] - peak), jnp.exp(second_lse_ref[...] - peak)
    out_ref[...] = (first * first_ref[...] + second * second_ref[...]) / (first + second)


def _merged(first, first_lse, second, second_lse):
    return second + jax.nn.sigmoid(first_lse - second_lse) * (first - second)


def _halves(first_offset=0, second_offset=0):
    first, first_lse, second, second_lse = normal((24, 64), (24, 1), (24, 64), (24, 1))
    return first, first_lse + np.float32(first_offset), second, second_lse + np.float32(second_offset)


def my_flash(q, k, v):
    (n, d), tile = q.shape, 256

    def kernel(q_ref, k_ref, v_ref, out_ref, peak_ref, total_ref, mix_ref):
        i, j = pl.program_id(0), pl.program_id(1)

        @pl.when(j == 0)
        def _():
            peak_ref[...] = jnp.full_like(peak_ref, -jnp.inf)
            total_ref[...] = jnp.zeros_like(total_ref)
            mix_ref[...] = jnp.zeros_like(mix_ref)

        @pl.when(j <= i)
        def _():
            query = i * tile + lax.broadcasted_iota(jnp.int32, (tile, tile), 0)
            key = j * tile + lax.broadcasted_iota(jnp.int32, (tile, tile), 1)
            scores = jnp.where(query >= key, q_ref[...] @ k_ref[...].T * d**-0.5, -jnp.inf)
            inside = j * tile + lax.broadcasted_iota(jnp.int32, v_ref.shape, 0) < n

            peak = jnp.maximum(peak_ref[...], scores.max(axis=1, keepdims=True))
            shrink, weights = jnp.exp(peak_ref[...] - peak), jnp.exp(scores - peak)
            peak_ref[...] = peak
            total_ref[...] = total_ref[...] * shrink + weights.sum(axis=1, keepdims=True)
            mix_ref[...] = mix_ref[...] * shrink + weights @ jnp.where(inside, v_ref[...], 0)

        @pl.when(j == i)
        def _():
            out_ref[...] = mix_ref[...] / total_ref[...]

    queries = pl.BlockSpec((tile, d), lambda i, j: (i, 0))
    keys = pl.BlockSpec((tile, d), lambda i, j: (jnp.minimum(i, j), 0))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(pl.cdiv(n, tile), pl.cdiv(n, tile)),
        in_specs=[queries, keys, keys],
        out_specs=queries,
        scratch_shapes=[pltpu.VMEM((tile, width), jnp.float32) for width in (1, 1, d)],
    )(q, k, v)


def entropy(q, k):
    (n, d), tile = q.shape, 256

    def kernel(q_ref, k_ref, out_ref, peak_ref, total_ref, mix_ref):
        i, j = pl.program_id(0), pl.program_id(1)

        @pl.when(j == 0)
        def _():
            peak_ref[...] = jnp.full_like(peak_ref, -jnp.inf)
            total_ref[...] = jnp.zeros_like(total_ref)
            mix_ref[...] = jnp.zeros_like(mix_ref)

        @pl.when(j <= i)
        def _():
            query = i * tile + lax.broadcasted_iota(jnp.int32, (tile, tile), 0)
            key = j * tile + lax.broadcasted_iota(jnp.int32, (tile, tile), 1)
            visible = query >= key
            scores = jnp.where(visible, q_ref[...] @ k_ref[...].T * d**-0.5, -jnp.inf)

            peak = jnp.maximum(peak_ref[...], scores.max(axis=1, keepdims=True))
            shrink, weights = jnp.exp(peak_ref[...] - peak), jnp.exp(scores - peak)
            terms = jnp.where(visible, weights * scores, 0)  # a hidden key has 0 times -inf
            peak_ref[...] = peak
            total_ref[...] = total_ref[...] * shrink + weights.sum(axis=1, keepdims=True)
            mix_ref[...] = mix_ref[...] * shrink + terms.sum(axis=1, keepdims=True)

        @pl.when(j == i)
        def _():
            out_ref[...] = peak_ref[...] - mix_ref[...] / total_ref[...] + jnp.log(total_ref[...])

    keys = pl.BlockSpec((tile, d), lambda i, j: (jnp.minimum(i, j), 0))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((n, 1), q.dtype),
        grid=(pl.cdiv(n, tile), pl.cdiv(n, tile)),
        in_specs=[pl.BlockSpec((tile, d), lambda i, j: (i, 0)), keys],
        out_specs=pl.BlockSpec((tile, 1), lambda i, j: (i, 0)),
        scratch_shapes=[pltpu.VMEM((tile, 1), jnp.float32)] * 3,
    )(q, k)


def _every_tile(q, k, v):
    (n, d), window, tile = q.shape, 256, 512

    def kernel(q_ref, k_ref, v_ref, out_ref, peak_ref, total_ref, mix_ref):
        i, j = pl.program_id(0), pl.program_id(1)

        @pl.when(j == 0)
        def _():
            peak_ref[...] = jnp.full_like(peak_ref, -1e30)
            total_ref[...] = jnp.zeros_like(total_ref)
            mix_ref[...] = jnp.zeros_like(mix_ref)

        query = i * tile + lax.broadcasted_iota(jnp.int32, (tile, tile), 0)
        key = j * tile + lax.broadcasted_iota(jnp.int32, (tile, tile), 1)
        visible = (query >= key) & (query - key < window)
        scores = jnp.where(visible, q_ref[...] @ k_ref[...].T * d**-0.5, -jnp.inf)
        inside = j * tile + lax.broadcasted_iota(jnp.int32, v_ref.shape, 0) < n

        peak = jnp.maximum(peak_ref[...], scores.max(axis=1, keepdims=True))
        shrink, weights = jnp.exp(peak_ref[...] - peak), jnp.exp(scores - peak)
        peak_ref[...] = peak
        total_ref[...] = total_ref[...] * shrink + weights.sum(axis=1, keepdims=True)
        mix_ref[...] = mix_ref[...] * shrink + weights @ jnp.where(inside, v_ref[...], 0)

        @pl.when(j == pl.num_programs(1) - 1)
        def _():
            out_ref[...] = mix_ref[...] / total_ref[...]

    queries, keys = pl.BlockSpec((tile, d), lambda i, j: (i, 0)), pl.BlockSpec((tile, d), lambda i, j: (j, 0))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(pl.cdiv(n, tile), pl.cdiv(n, tile)),
        in_specs=[queries, keys, keys],
        out_specs=queries,
        scratch_shapes=[pltpu.VMEM((tile, width), jnp.float32) for width in (1, 1, d)],
    )(q, k, v)


def windowed(q, k, v):
    (n, d), window, tile = q.shape, 256, 64
    back = (window + tile - 2) // tile  # how many tiles before its own a tile's first query can see

    def kernel(q_ref, k_ref, v_ref, out_ref, peak_ref, total_ref, mix_ref):
        i, step = pl.program_id(0), pl.program_id(1)
        j = i - back + step

        @pl.when(step == 0)
        def _():
            peak_ref[...] = jnp.full_like(peak_ref, -1e30)
            total_ref[...] = jnp.zeros_like(total_ref)
            mix_ref[...] = jnp.zeros_like(mix_ref)

        @pl.when(j >= 0)
        def _():
            query = i * tile + lax.broadcasted_iota(jnp.int32, (tile, tile), 0)
            key = j * tile + lax.broadcasted_iota(jnp.int32, (tile, tile), 1)
            visible = (query >= key) & (query - key < window)
            scores = jnp.where(visible, q_ref[...] @ k_ref[...].T * d**-0.5, -jnp.inf)
            inside = j * tile + lax.broadcasted_iota(jnp.int32, v_ref.shape, 0) < n

            peak = jnp.maximum(peak_ref[...], scores.max(axis=1, keepdims=True))
            shrink, weights = jnp.exp(peak_ref[...] - peak), jnp.exp(scores - peak)
            peak_ref[...] = peak
            total_ref[...] = total_ref[...] * shrink + weights.sum(axis=1, keepdims=True)
            mix_ref[...] = mix_ref[...] * shrink + weights @ jnp.where(inside, v_ref[...], 0)

        @pl.when(step == back)
        def _():
            out_ref[...] = mix_ref[...] / total_ref[...]

    queries = pl.BlockSpec((tile, d), lambda i, step: (i, 0))
    keys = pl.BlockSpec((tile, d), lambda i, step: (jnp.maximum(i - back + step, 0), 0))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(pl.cdiv(n, tile), back + 1),
        in_specs=[queries, keys, keys],
        out_specs=queries,
        scratch_shapes=[pltpu.VMEM((tile, width), jnp.float32) for width in (1, 1, d)],
    )(q, k, v)


def _zoos_window(*arrays):
    heads = (x[None, None] for x in arrays)
    return zoo.scaled_dot_product_attention(*heads, is_causal=True, window=(255, 0))[0, 0]


def _stays_near_the_window(answer):
    """One budget, with advice for how far the answer has come."""
    flops = zoo.explain(answer, *stand_ins(_TIMED)).flops
    if flops > 12e9:
        advice = "Most steps compute a tile of scores and then hide all of it."
    elif flops > 4e9:
        advice = "Tiles can be wholly hidden on both sides of the window."
    else:
        advice = "How many keys does a query meet, against the 256 that it needs? That depends on the tile."
    return computes_at_most(850_000_000, _TIMED, advice)(answer)


_LONG, _TIMED = [(4096, 64)] * 3, [(8192, 64)] * 3
_OVERFLOW = "Subtract the larger of the two before every exp, so that the larger weight is 1."

EXERCISES = {
    "20.1": Exercise(
        solution=[logsumexp_kernel],
        why="One number now stands for both the peak and the total: a weight is `exp(score - lse)`. That is "
        "all that attention saves for its backward pass.",
        complete=lambda kernel: partial(_along_rows, kernel),
        checks=[
            diagnosed(
                _logsumexp,
                "one tile a row",
                lambda: normal((16, 128)),
                [(has_nan, UNSET)],
                "The total is a sum of exp(x - peak), so its logarithm is too small by the peak.",
            ),
            agrees(
                _logsumexp,
                "three tiles a row, all zeros",
                lambda: [np.zeros((16, 384), np.float32)],
                "Start only at a row's first tile, and add to the total at every tile.",
            ),
            agrees(_logsumexp, "three tiles a row", lambda: [_rows()], "Shrink the old total first."),
            keeps_its_peak(_logsumexp, lambda level: [_rows(level)]),
        ],
    ),
    "20.2": Exercise(
        solution=[flash_step],
        why="The mix is relative to the peak just as the total is, so it shrinks too. And any number would "
        "do for the peak in exact arithmetic, but only the largest so far keeps `shrink` from overflowing.",
        complete=lambda step: partial(_with_step, step),
        checks=[
            agrees(
                _mixed,
                "three tiles of keys",
                lambda: normal((16, 384), (384, 32)),
                "Everything that was summed under the old peak must shrink.",
            ),
            keeps_its_peak(_mixed, lambda level: [_rows(level), *normal((384, 32))]),
        ],
    ),
    "20.3": Exercise(
        solution=[merge_kernel],
        why="Since parts can be merged in any order, the keys can be shared among cores or chips. That is "
        "how a long context is decoded on a GPU, and how `zoo.ring_attention` works.",
        complete=in_one_step,
        checks=[
            agrees(_merged, "ordinary scores", _halves, "Weigh each half by the exp of its log-sum-exp."),
            # High enough to overflow, and low enough that a sound `logaddexp` is within the tolerance.
            agrees(_merged, "high scores", lambda: _halves(100, 100), _OVERFLOW),
            agrees(
                _merged,
                "low scores",
                lambda: _halves(-100, -100),
                "Both weights underflow to 0. " + _OVERFLOW,
            ),
            agrees(_merged, "the second half far above the first", lambda: _halves(0, 990), _OVERFLOW),
            agrees(_merged, "the first half far above the second", lambda: _halves(990, 0), _OVERFLOW),
        ],
    ),
    "20.4": Exercise(
        solution=[my_flash],
        why="Of 256 steps, 136 now do any work. `pl.when` saves the arithmetic, and the clamp saves the "
        "traffic. A row of tiles is complete at the diagonal, so it can finish there.",
        checks=[
            is_own_kernel(_LONG),
            *CAUSAL_TRIALS,
            finishes_each_tile(_LONG),
            holds_at_most(400_000, _LONG),
            computes_at_most(2_800_000_000, _LONG, "Skip the steps above the diagonal with `pl.when`."),
            moves_at_most(
                21_000_000,
                _LONG,
                "Clamp the keys' index map, so that hidden tiles are not fetched. If you have, take larger "
                "tiles: the keys make a trip for each tile of queries.",
            ),
        ],
    ),
    "20.5": Exercise(
        solution=[entropy],
        why="Since `log p = score - lse`, the entropy is the log-sum-exp less the mean score, and that mean "
        "is a mix whose values are the scores themselves. Anything of the form `sum(weight * something)` "
        "can be kept online, as long as the something does not depend on the peak.",
        checks=[
            is_own_kernel(_LONG[:2]),
            *ENTROPY_TRIALS,
            finishes_each_tile(_LONG[:2]),
            holds_at_most(400_000, _LONG[:2]),
            computes_at_most(
                1_500_000_000,
                _LONG[:2],
                "Make each tile of scores only once, and skip the tiles above the diagonal.",
            ),
        ],
    ),
    "20.6": Exercise(
        solution=[windowed],
        why="Skipping the hidden tiles leaves a band along the diagonal, and a query then meets about "
        "`window + tile` keys. So here *small* tiles waste least, until a step is too small to pay for "
        "itself. The zoo's tiles suit attention in general, and a kernel for one job can beat them. This "
        "grid has steps only for the band, which on a TPU also saves fetching the other tiles.",
        checks=[is_own_kernel(_TIMED), *WINDOW_TRIALS, finishes_each_tile(_TIMED)],
        challenge=Challenge(
            start=_every_tile,
            peer=_zoos_window,
            arguments=lambda: normal(*_TIMED),
            flops=4 * 8192 * 256 * 64,
            budgets=[_stays_near_the_window],
        ),
    ),
}
