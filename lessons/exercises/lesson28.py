"""Lesson 28: batching."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

import zoo
from lessons.checks import holds_at_most, is_own_kernel
from lessons.exercises.predictions import computes
from lessons.exercises.trials import agrees, normal
from lessons.grading import Exercise


def steps_needed(answers, rows):
    free_at = [0] * rows
    for steps in answers:
        free_at[free_at.index(min(free_at))] += steps
    return max(free_at)


def reusable(prompt, earlier, page_size):
    def names(text):
        return [text[:end] for end in range(page_size, len(text) + 1, page_size)]

    known = {name for text in earlier for name in names(text)}
    count = 0
    for name in names(prompt[:-1]):
        if name not in known:
            break
        count += page_size
    return count


def choose(logits, noise, temperatures):
    rows, vocabulary = logits.shape

    def kernel(logits_ref, noise_ref, temperatures_ref, out_ref):
        scores = logits_ref[...] + temperatures_ref[...] * noise_ref[...]
        places = lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        is_best = scores == scores.max(axis=1, keepdims=True)
        out_ref[...] = jnp.where(is_best, places, vocabulary).min(axis=1, keepdims=True)

    wide, column = pl.BlockSpec((8, vocabulary), lambda i: (i, 0)), pl.BlockSpec((8, 1), lambda i: (i, 0))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((rows, 1), jnp.int32),
        grid=(pl.cdiv(rows, 8),),
        in_specs=[wide, wide, column],
        out_specs=column,
    )(logits, noise, temperatures)


def _choose(logits, noise, temperatures):
    scores = jnp.where(temperatures == 0, logits, logits / temperatures + noise)
    return scores.argmax(axis=1, keepdims=True).astype(jnp.int32)


def _chooses(what, temperatures, advice, ties=False, rows=21):
    def make():
        logits, noise = normal((rows, 300), (rows, 300))
        return np.sign(logits) if ties else logits, noise, np.resize(np.float32(temperatures), (rows, 1))

    return agrees(_choose, what, make, advice)


_BATCH = [(32, 49152), (32, 49152), (32, 1)]

EXERCISES = {
    "28.1": Exercise(
        solution=[steps_needed],
        why="The total over the rows is only a lower bound, because one request cannot use two rows. A long "
        "answer that starts last keeps the chip nearly idle to the end. A busy server has no end, so there "
        "it comes close to the bound.",
        checks=[
            computes(
                steps_needed,
                (((3, 5, 2), 1), "With one row, the requests run one after another."),
                (((3, 5, 2), 8), "With rows to spare, only the longest matters."),
                (((9, 1, 1, 1, 1, 1), 2), "A request takes whichever row is free first."),
                (((1, 1, 1, 1, 9), 2), "Requests start in their order of arrival, and each uses one row."),
                (((4, 22, 6, 3, 5, 3, 19, 7, 16, 4, 6, 5), 4), "Compare with the lesson's picture."),
            )
        ],
    ),
    "28.2": Exercise(
        solution=[reusable],
        why="A page's name must stand for everything before it too. Here the name is that whole text, and "
        "the recipe's chain of hashes is a short way to say the same. A request must also read its last "
        "token, so a prompt that ends exactly at a page's end reads that page again.",
        checks=[
            computes(
                reusable,
                (((1, 2, 3, 4, 9), ((1, 2, 3, 4, 5, 6),), 2), "Two whole pages are the same."),
                (((1, 2, 3, 4, 5, 6, 9), ((1, 2, 3, 4, 5, 6),), 4), "Only whole pages are shared."),
                (((3, 4, 1, 2, 9), ((1, 2, 3, 4),), 2), "A page depends on all the tokens before it."),
                (
                    ((1, 2, 7, 8, 9), ((1, 2, 3, 4), (5, 6, 7, 8)), 2),
                    "A page depends on all the tokens before it, and not only on its place.",
                ),
                (
                    ((1, 2, 3, 4), ((1, 2, 3, 4),), 2),
                    "The last token must be read, for its logits, so its whole page is read again.",
                ),
                (((1, 2, 3), (), 2), "Nothing has been read yet."),
            )
        ],
    ),
    "28.3": Exercise(
        solution=[choose],
        why="Multiplying through by the temperature makes 0 an ordinary value, so one program serves every "
        "mix of requests. The noise is an argument so that each row's can come from its own seed. One "
        "generator for the whole batch would make your text depend on your row.",
        checks=[
            is_own_kernel(_BATCH),
            _chooses("several temperatures", [0.2, 1, 3], "Each row has its own temperature.", rows=32),
            _chooses("21 rows", [0.2, 1, 3], "The last tile is ragged. Round the grid up with `pl.cdiv`."),
            _chooses("some temperatures of 0", [0, 0.7], "Do not divide by a temperature of 0."),
            _chooses("ties", [0], "On a tie, take the first place.", ties=True),
            holds_at_most(8_000_000, _BATCH),
        ],
    ),
}
