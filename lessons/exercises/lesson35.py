"""Lesson 35: linear attention."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from lessons.checks import holds_at_most, is_own_kernel, moves_at_most
from lessons.exercises.trials import agrees, normal
from lessons.grading import Exercise


def _linear(q, k, v):
    return jnp.tril(q @ k.mT) @ v


def _tokens(*leading, values=24):
    return normal((*leading, 16), (*leading, 16), (*leading, values))


def carry_on(q, k, v, state):
    n, chunk = len(q), 32

    def kernel(q_ref, k_ref, v_ref, first_ref, out_ref, state_ref):
        @pl.when(pl.program_id(0) == 0)
        def _():
            state_ref[...] = first_ref[...]

        is_real = pl.program_id(0) * chunk + lax.broadcasted_iota(jnp.int32, (chunk, 1), 0) < n
        q, k, v = q_ref[...], jnp.where(is_real, k_ref[...], 0), jnp.where(is_real, v_ref[...], 0)
        out_ref[...] = q @ state_ref[...] + jnp.tril(q @ k.T) @ v
        state_ref[...] += k.T @ v

    keys, values = (pl.BlockSpec((chunk, x.shape[1]), lambda i: (i, 0)) for x in (k, v))
    whole = pl.BlockSpec(state.shape, lambda i: (0, 0))
    return zoo.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (v, state)],
        grid=(pl.cdiv(n, chunk),),
        in_specs=[keys, keys, values, whole],
        out_specs=[values, whole],
    )(q, k, v, state)


def _carried(q, k, v, state):
    return _linear(q, k, v) + q @ state, state + k.T @ v


def _from_state(tokens, size=1):
    return lambda: [*_tokens(tokens), size * normal((16, 24))[0]]


def many_heads(q, k, v):
    heads, n, _ = q.shape

    def kernel(q_ref, k_ref, v_ref, out_ref, state_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            state_ref[...] = jnp.zeros_like(state_ref)

        q, k, v = q_ref[...], k_ref[...], v_ref[...]
        out_ref[...] = q @ state_ref[...] + jnp.tril(q @ k.T) @ v
        state_ref[...] += k.T @ v

    keys, values = (pl.BlockSpec((None, 32, x.shape[2]), lambda h, i: (h, i, 0)) for x in (k, v))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(v.shape, v.dtype),
        grid=(heads, n // 32),
        in_specs=[keys, keys, values],
        out_specs=values,
        scratch_shapes=[pltpu.VMEM((k.shape[2], v.shape[2]), jnp.float32)],
    )(q, k, v)


def decay_step(state, q, k, v, faded):
    scores = jnp.tril((q @ k.T) * jnp.exp(faded - faded.T))
    out = jnp.exp(faded) * (q @ state) + scores @ v
    at_end = faded[-1:]
    return out, jnp.exp(at_end) * state + (k * jnp.exp(at_end - faded)).T @ v


def _one_chunk(step, state, q, k, v, log_decay):
    def kernel(*refs):
        *inputs, out_ref, state_ref = refs
        out_ref[...], state_ref[...] = step(*(ref[...] for ref in inputs))

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (v, state)]
    return zoo.pallas_call(kernel, shapes)(state, q, k, v, jnp.cumsum(log_decay, axis=0))


def _decayed(state, *tokens):
    def step(state, token):
        q, k, v, log_decay = token
        state = jnp.exp(log_decay) * state + jnp.outer(k, v)
        return state, q @ state

    return lax.scan(step, state, tokens)[::-1]


def _decays(rate, *, state=1, queries=1, values=1):
    """The log decays are multiples of a power of two, so that their running sums are exact."""
    log_decay = -rate * np.random.default_rng(0).integers(0, 4, (32, 1)).astype(np.float32)
    log_decay[0] = -rate
    q, k, v = _tokens(32)
    return lambda: [state * normal((16, 24))[0], queries * q, k, values * v, log_decay]


def wide_attention(q, k, v):
    (n, width), chunk, columns = q.shape, 32, 256

    def kernel(q_ref, k_ref, v_ref, out_ref, state_ref):
        i = pl.program_id(1)

        @pl.when(i == 0)
        def _():
            state_ref[...] = jnp.zeros_like(state_ref)

        q, k = q_ref[...], k_ref[...]
        v = jnp.where(i * chunk + lax.broadcasted_iota(jnp.int32, v_ref.shape, 0) < n, v_ref[...], 0)
        out_ref[...] = q @ state_ref[...] + jnp.tril(q @ k.T) @ v
        state_ref[...] += k.T @ v

    keys = pl.BlockSpec((chunk, width), lambda j, i: (i, 0))
    values = pl.BlockSpec((chunk, columns), lambda j, i: (i, j))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(v.shape, v.dtype),
        grid=(pl.cdiv(v.shape[1], columns), pl.cdiv(n, chunk)),
        in_specs=[keys, keys, values],
        out_specs=values,
        scratch_shapes=[pltpu.VMEM((width, columns), jnp.float32)],
    )(q, k, v)


_LONG = [(4096, 64)] * 3 + [(64, 64)]
_WIDE = [(4096, 128), (4096, 128), (4096, 1024)]

EXERCISES = {
    "35.1": Exercise(
        solution=[carry_on],
        why="The second output stays on the chip from the first step to the last, so it serves as the state. "
        "The padding of `k` now matters: the causal mask hid it from the scores, but it went into the last "
        "state. With `k` and `v` both zero, a token leaves the state as it is.",
        checks=[
            is_own_kernel(_LONG),
            agrees(
                _carried,
                "512 tokens and a state of zeros",
                _from_state(512, size=0),
                "Return the outputs, then the state. Set the state at the first step only. Each chunk "
                "reads it, and then adds to it.",
            ),
            agrees(
                _carried, "a state that is not zero", _from_state(512), "Start from the state that is given."
            ),
            agrees(
                _carried,
                "301 tokens",
                _from_state(301),
                "Round the grid up. The last chunk is ragged: mask the rows of both `k` and `v` with "
                "`jnp.where`, or their padding goes into the state.",
            ),
            holds_at_most(200_000, _LONG),
        ],
    ),
    "35.2": Exercise(
        solution=[many_heads],
        why="The axis that carries the state goes last, and every head starts with an empty state. Now no "
        "head needs anything from another, so the compiler gives each core its own scratch and heads.",
        checks=[
            is_own_kernel([(3, 96, 16)] * 3),
            agrees(
                _linear,
                "one head of three chunks",
                lambda: _tokens(1, 96),
                "Clear the state at a head's first chunk and at no other. The grid, the index maps and "
                "`pl.program_id` must agree on which axis counts chunks.",
            ),
            agrees(
                _linear,
                "three heads of one chunk",
                lambda: _tokens(3, 32),
                "Each head needs an empty state, but finds what the head before it left in the scratch.",
            ),
            agrees(
                _linear,
                "three heads of three chunks",
                lambda: _tokens(3, 96),
                "The heads take turns with one scratch buffer. Let each finish before the next begins.",
            ),
            holds_at_most(200_000, [(8, 4096, 64)] * 3),
        ],
    ),
    "35.3": Exercise(
        solution=[decay_step],
        why="Between token `s` and token `t`, things fade by `exp(faded[t] - faded[s])`. Every exponent that "
        "we keep is such a difference, and at most 0. Scaling `q` by `exp(faded)` and `k` by `exp(-faded)` "
        "is the same algebra with fewer exponentials, but it overflows once `faded` is below −88.",
        complete=lambda step: partial(_one_chunk, step),
        checks=[
            agrees(
                _decayed,
                "no decay",
                _decays(0),
                "This is the lesson's chunk. Return the outputs, then the new state. A query sees its own "
                "key, and no later one.",
            ),
            agrees(
                _decayed,
                "values of zero, so that only the old state counts",
                _decays(1 / 32, values=0),
                "The old state has faded by `exp(faded[t])` when token t reads it, and by the last of those "
                "at the end of the chunk.",
            ),
            agrees(
                _decayed,
                "queries of zero, so that only the new state counts",
                _decays(1 / 32, state=0, queries=0),
                "A token's write fades by the decays of the tokens after it, and not by its own.",
            ),
            agrees(
                _decayed,
                "gentle decay",
                _decays(1 / 32),
                "The score of query t for key s fades by the decays after s, up to and including t's.",
            ),
            agrees(
                _decayed,
                "fast decay",
                _decays(16),
                "An exponential has overflowed. Subtract before you take it. Above the diagonal it overflows "
                "even so, and infinity times 0 is NaN. So multiply first, and then mask with `jnp.tril`.",
            ),
        ],
    ),
    "35.4": Exercise(
        solution=[wide_attention],
        why="A column of the output needs only that column of the state, which needs only that column of "
        "`v`. So tiles of columns are independent, and their padding needs no mask. They can also run on "
        "different cores. The price is that each reads `q` and `k`, and makes the scores, again. Cutting "
        "the state's rows would leave partial outputs to be added up.",
        checks=[
            is_own_kernel(_WIDE),
            agrees(
                _linear,
                "256 tokens, and values of width 1024",
                lambda: _tokens(256, values=1024),
                "Each part of the state must be cleared at its own first chunk, and then see all the chunks "
                "in order. So the chunks are the grid's last axis.",
            ),
            agrees(
                _linear,
                "101 tokens, and values of width 300",
                lambda: _tokens(101, values=300),
                "Round both axes of the grid up, and mask the rows of `v` beyond the last token with "
                "`jnp.where`.",
            ),
            holds_at_most(300_000, _WIDE),
            moves_at_most(55_000_000, _WIDE, "`q` and `k` make a trip for each part. Take wider parts."),
        ],
    ),
}
