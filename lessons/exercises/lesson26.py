"""Lesson 26: training at scale."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

import zoo
from lessons.checks import holds_at_most, is_own_kernel, moves_at_most, stand_ins
from lessons.exercises.trials import agrees, finishes_each_tile, normal
from lessons.grading import Exercise, Wrong


def accumulate(summed_loss, w, parts, counts):
    total = jnp.zeros_like(w)
    for part in parts:
        total += jax.grad(summed_loss)(w, part)
    return total / sum(counts)


def _summed_loss(w, rows):
    """A row of zeros is padding: it adds nothing."""
    return jnp.sum(jnp.tanh(rows @ w) ** 2)


def _accumulates(counts, advice):
    def make():
        w, parts = normal((5, 3), (len(counts), 8, 5))
        return w, parts * (np.arange(8)[:, None] < np.reshape(counts, (-1, 1, 1)))

    def at_once(w, parts):
        return jax.grad(lambda w: _summed_loss(w, parts.reshape(-1, 5)) / sum(counts))(w)

    check = agrees(at_once, f"parts of {counts} real tokens", make, advice)
    return lambda answer: check(lambda w, parts: answer(_summed_loss, w, parts, np.float32(counts)))


def deep(x, weights):
    def layer(x, w):
        return jnp.tanh(x @ w), None

    @jax.checkpoint
    def group(x, four):
        return lax.scan(layer, x, four)

    return lax.scan(group, x, weights.reshape(4, 4, *weights.shape[1:]))[0]


def _deep(x, weights):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0]


def _deep_arguments():
    x, weights = normal((10, 8), (16, 8, 8))
    return x, weights / 3


def _keeps_few(answer):
    tokens, width = 1009, 8  # a prime, so that arrays like x can be told from the weights
    residuals = jax.eval_shape(
        lambda *arguments: jax.vjp(answer, *arguments)[1], *stand_ins([(tokens, width), (16, width, width)])
    )
    kept = sum(x.size for x in jax.tree.leaves(residuals) if x.size % tokens == 0) // (tokens * width)
    if kept > 4:
        raise Wrong(f"Your forward pass keeps {kept} arrays like x. Checkpoint several layers together.")
    if kept < 2:
        raise Wrong("The backward pass would recompute all 16 layers at once. Use more groups than one.")
    return f"keeps {kept} arrays like x"


def head_logsumexp(x, table):
    (tokens, width), vocabulary = x.shape, len(table)
    rows, columns = 512, 256

    def kernel(x_ref, table_ref, out_ref, peak_ref, total_ref):
        j = pl.program_id(1)

        @pl.when(j == 0)
        def _():
            peak_ref[...] = jnp.full(peak_ref.shape, -jnp.inf, jnp.float32)
            total_ref[...] = jnp.zeros(total_ref.shape, jnp.float32)

        logits = x_ref[...] @ table_ref[...].T
        inside = j * columns + lax.broadcasted_iota(jnp.int32, logits.shape, 1) < vocabulary
        logits = jnp.where(inside, logits, -jnp.inf)
        peak = jnp.maximum(peak_ref[...], logits.max(axis=1, keepdims=True))
        earlier = total_ref[...] * jnp.exp(peak_ref[...] - peak)
        total = earlier + jnp.exp(logits - peak).sum(axis=1, keepdims=True)
        peak_ref[...], total_ref[...], out_ref[...] = peak, total, peak + jnp.log(total)

    return zoo.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct((tokens, 1), jnp.float32)] * 3,
        grid=(pl.cdiv(tokens, rows), pl.cdiv(vocabulary, columns)),
        in_specs=[
            pl.BlockSpec((rows, width), lambda i, j: (i, 0)),
            pl.BlockSpec((columns, width), lambda i, j: (j, 0)),
        ],
        out_specs=[pl.BlockSpec((rows, 1), lambda i, j: (i, 0))] * 3,
    )(x, table)[0]


def _head_logsumexp(x, table):
    return jax.nn.logsumexp(x @ table.T, axis=1, keepdims=True)


def _sums(what, advice, tokens=600, vocabulary=1100, size=1, first=0, last=0):
    """The logits are random, plus `first` for the first 50 entries of the vocabulary and `last` after."""

    def make():
        x, table = normal((tokens, 16), (vocabulary, 16))
        x *= size
        x[:, 0], table[:, 0] = 1, np.where(np.arange(vocabulary) < 50, first, last)
        return x, table

    return agrees(_head_logsumexp, what, make, advice)


_HEAD = [(4096, 576), (49152, 576)]

EXERCISES = {
    "26.1": Exercise(
        solution=[accumulate],
        why="A mean of means gives every *part* the same weight, so a token counts for more where it has few "
        "neighbours. Add up the sums, and divide once. The wrong version trains, and its loss falls, which "
        "is why this bug is easy to miss.",
        checks=[
            _accumulates([8, 1, 3], "Every real token should have the same weight. Divide once, at the end."),
            _accumulates([5, 0], "Do not divide by a part's own count."),
        ],
    ),
    "26.2": Exercise(
        solution=[deep],
        why="With groups of g layers out of n, the forward pass keeps n / g inputs, and the backward pass "
        "holds the activations of g layers while it works on a group. The sum is least near g = √n. Each "
        "layer still runs forward only twice.",
        checks=[
            agrees(_deep, "16 layers", _deep_arguments, "Apply every layer, in order.", grad=True),
            _keeps_few,
        ],
    ),
    "26.3": Exercise(
        solution=[head_logsumexp],
        why="With 512 tokens to a tile, the table is read 8 times, and no logit ever reaches main memory. "
        "The loss is this, less the target's logit, which is one short dot product for each token.",
        checks=[
            is_own_kernel(_HEAD),
            _sums(
                "3,072 logits of zero for each token",
                "Set the peak and the total at the first tile of the vocabulary, and only there. "
                "Every tile adds to the total.",
                tokens=1024,
                vocabulary=3072,
                size=0,
            ),
            _sums(
                "3,072 random logits for each token",
                "When the peak rises, rescale the total. The result is the peak plus the log of the total.",
                tokens=1024,
                vocabulary=3072,
            ),
            _sums(
                "600 tokens and a vocabulary of 1,100",
                "The last tiles are ragged. Round the grid up, and use `jnp.where` to set the logits beyond "
                "the vocabulary to -inf.",
            ),
            _sums(
                "logits near 300", "Subtract the running peak before the exponential.", first=300, last=300
            ),
            _sums("logits near -300", "Start the peak at -inf, and not at 0.", first=-300, last=-300),
            _sums("high logits and then low ones", "The peak must never fall.", first=300),
            _sums("low logits and then high ones", "Every tile may raise the peak.", last=300),
            finishes_each_tile(_HEAD),
            holds_at_most(6_000_000, _HEAD),
            moves_at_most(1_200_000_000, _HEAD, "Take more tokens in a tile, to read the table less often."),
        ],
    ),
}
