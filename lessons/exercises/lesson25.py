"""Lesson 25: train a language model."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

import zoo
from lessons.checks import holds_at_most, is_own_kernel, moves_at_most
from lessons.exercises.trials import agrees, given, normal
from lessons.grading import Exercise


def clip(gradient, limit):
    length = jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(gradient)))
    return jax.tree.map(lambda g: g * (limit / jnp.maximum(length, limit)), gradient)


def _clips(what, size, advice):
    def make():
        head, up, down = (size * x for x in normal((5, 7), (2, 9, 3), (11,)))
        return [{"head": head, "layers": {"up": up, "down": down}}, np.float32(2)]

    return agrees(clip, what, make, advice)


def fused_adam(w, mean, square, g):
    def kernel(w_ref, mean_ref, square_ref, g_ref, new_w_ref, new_mean_ref, new_square_ref):
        g = g_ref[...]
        mean = 0.9 * mean_ref[...] + 0.1 * g
        square = 0.99 * square_ref[...] + 0.01 * g * g
        new_w_ref[...] = w_ref[...] - 0.01 * mean / (jnp.sqrt(square) + 1e-8)
        new_mean_ref[...], new_square_ref[...] = mean, square

    tile = pl.BlockSpec((128, 256), lambda i, j: (i, j))
    return zoo.pallas_call(
        kernel,
        (jax.ShapeDtypeStruct(w.shape, w.dtype),) * 3,
        grid=(pl.cdiv(w.shape[0], 128), pl.cdiv(w.shape[1], 256)),
        in_specs=[tile] * 4,
        out_specs=(tile,) * 3,
    )(w, mean, square, g)


def _adam(w, mean, square, g):
    mean, square = 0.9 * mean + 0.1 * g, 0.99 * square + 0.01 * g * g
    return w - 0.01 * mean / (jnp.sqrt(square) + 1e-8), mean, square


def _updates(rows, columns, advice):
    def make():
        w, mean, root, g = normal(*[(rows, columns)] * 4)
        return w, mean, root**2, g

    return agrees(_adam, f"matrices of {rows} × {columns}", make, advice)


def _untouched_state():
    return [*normal((150, 300)), *np.zeros((3, 150, 300), np.float32)]


def token_losses(logits, targets):
    def kernel(logits_ref, targets_ref, out_ref):
        z, target = logits_ref[...], targets_ref[...]
        z = z - z.max(axis=1, keepdims=True)
        is_target = lax.broadcasted_iota(jnp.int32, z.shape, 1) == target
        of_target = jnp.where(is_target, z, 0).sum(axis=1, keepdims=True)
        losses = jnp.log(jnp.exp(z).sum(axis=1, keepdims=True)) - of_target
        out_ref[...] = jnp.where(target == -100, 0, losses)

    tokens, vocabulary = logits.shape
    column = pl.BlockSpec((64, 1), lambda i: (i, 0))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((tokens, 1), logits.dtype),
        grid=(pl.cdiv(tokens, 64),),
        in_specs=[pl.BlockSpec((64, vocabulary), lambda i: (i, 0)), column],
        out_specs=column,
    )(logits, targets)


def _token_losses(logits, targets):
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.maximum(targets, 0), axis=1)
    return jnp.where(targets == -100, 0, -picked)


def _scores(what, advice, tokens=150, size=1, shift=0, padded=0):
    def make():
        targets = np.random.default_rng(0).integers(97, size=(tokens, 1), dtype=np.int32)
        targets[:padded] = -100
        return size * normal((tokens, 97))[0] + shift, targets

    return agrees(_token_losses, what, make, advice)


_MATRICES, _TARGETS = [(2048, 2048)] * 4, np.zeros((4096, 1), np.int32)

EXERCISES = {
    "25.1": Exercise(
        solution=[clip],
        why="One factor for all the arrays keeps the gradient's direction, and changes only its length. "
        "Dividing by the larger of the length and the limit needs no branch, and never divides by zero.",
        checks=[
            _clips("a long gradient", 3, "Take one length, over all the arrays together."),
            _clips("a short gradient", 0.01, "A gradient within the limit stays as it is."),
            _clips("a gradient of zero", 0, "Do not divide by a length of zero."),
        ],
    ),
    "25.2": Exercise(
        solution=[fused_adam],
        why="Four arrays come in and three go out: 28 bytes for each weight, and about a dozen FLOPs. So an "
        "optimizer is memory-bound. Under `jax.jit`, XLA fuses this much by itself.",
        checks=[
            is_own_kernel(_MATRICES),
            _updates(512, 512, "Return `w`, `mean` and `square`. The weight moves by the new averages."),
            _updates(150, 300, "Round the grid up with `pl.cdiv`, along both axes."),
            agrees(
                _adam, "gradients that are all zero", _untouched_state, "Add 1e-8 to the root: 0 / 0 is NaN."
            ),
            holds_at_most(4_000_000, _MATRICES),
            moves_at_most(30 * 2048**2, _MATRICES, "Do it all in one launch, which reads each array once."),
        ],
    ),
    "25.3": Exercise(
        solution=[token_losses],
        why="The probabilities are never stored: a row of logits comes in, and one number goes out. The "
        "shift by the maximum cancels between the two terms, so it need not be added back.",
        checks=[
            given(is_own_kernel([(4096, 1000)]), _TARGETS),
            _scores("512 tokens", "The loss is the log-sum-exp, less the target's logit.", tokens=512),
            _scores("150 tokens", "The last tile is ragged. Round the grid up with `pl.cdiv`."),
            _scores("large logits", "Subtract each row's maximum before the exponential.", size=1000),
            _scores(
                "logits far below zero", "Subtract the maximum even if it is negative.", size=30, shift=-300
            ),
            _scores("some padding", "Where the target is -100, the loss is 0.", padded=20),
            given(holds_at_most(2_000_000, [(4096, 1000)]), _TARGETS),
        ],
    ),
}
