"""Lesson 4: tracing, recompiles and dynamic shapes."""

import numbers

import jax
import jax.numpy as jnp
import numpy as np

from lessons.exercises.predictions import predicts
from lessons.grading import Exercise, Wrong


def count_traces():
    return {"a": 1, "b": 2, "c": 1, "d": 10}


_NUDGES = {
    "a": "Are an array's numbers part of the key?",
    "b": "How many different shapes are there? The cache outlasts a pass over the data.",
    "c": "An argument that is not static is traced, even if it is a Python number.",
    "d": "The value of a static argument is part of the key.",
}


def mean_above(x, threshold):
    is_above = x > threshold
    return jnp.where(is_above, x, 0).sum() / jnp.maximum(is_above.sum(), 1)


def masked_softmax(scores, length):
    is_real = jnp.arange(len(scores)) < length
    return jax.nn.softmax(jnp.where(is_real, scores, -jnp.inf))


def _traced(answer, trials):
    """Run the answer under `jax.jit`. A trial is its arguments, the right result, and advice."""
    compiled = jax.jit(answer)
    for arguments, expected, advice in trials:
        try:
            got = compiled(*arguments)
        except (jax.errors.JAXTypeError, IndexError) as error:
            raise Wrong(
                f"jax.jit cannot trace your function: {type(error).__name__}.\nNo shape and no `if` may "
                "depend on a traced value. Keep every array whole, and choose with `jnp.where`."
            ) from None
        if got is None or np.shape(got) != np.shape(expected) or not np.allclose(got, expected, atol=1e-6):
            given = " and ".join(map(str, arguments))
            raise Wrong(f"For {given}\nyou give {got},\nand it should be {expected}.\n{advice}")


def _is_the_mean(answer):
    x = np.random.default_rng(0).standard_normal(7, np.float32).round(2)
    trials = [
        ((x, 0.0), x[x > 0].mean(), "Divide by the number of elements that count."),
        ((x, -1.0), x[x > -1].mean(), "The threshold may be negative."),
        ((x, float(x.min())), np.sort(x)[1:].mean(), "An element equal to the threshold does not exceed it."),
        ((x, 9.0), 0.0, "With no element above the threshold, you must not divide by 0."),
    ]
    _traced(answer, trials)
    with jax.disable_jit():  # XLA may turn a product with a mask into a `where`, and hide the mistake
        got = answer(jnp.array([1, -np.inf, 3]), 0.0)
    if not np.isclose(got, 2):
        raise Wrong(
            f"For [1, -inf, 3] and 0.0, without jax.jit, you give {got}, and it should be 2.\nInfinity times "
            "0 is NaN. Leave elements out with `jnp.where`, and not by multiplying by a mask."
        )
    return "is traced, and gives the mean for several thresholds"


def _ignores_the_padding(answer):
    def trial(real, filler, advice):
        real, extra = np.array(real, np.float32), 6 - len(real)
        weights = np.exp(real.astype(np.float64) - real.max())
        scores = np.pad(real, (0, extra), constant_values=filler)
        return (scores, len(real)), np.pad(weights / weights.sum(), (0, extra)), advice

    trials = [
        trial([1, -1, 0.5], 0, "A score of 0 still gets a share. Mask every place from `length` on."),
        trial([2, 0, 1, -3], np.nan, "NaN times 0 is NaN, and so is NaN plus anything. Use `jnp.where`."),
        trial(
            [-2e9],
            7,
            "Real scores can be very low. Put `-jnp.inf` in the padding (no finite score is low enough), "
            "and leave the exponentials to `jax.nn.softmax`, which keeps them from all rounding to 0.",
        ),
        trial([3, 1, 4, 1, 5, 9], 0, "There may be no padding at all."),
    ]
    _traced(answer, trials)
    return "is traced, and ignores whatever the padding holds"


def bucket(length):
    size = 64
    while size < length:
        size += max(64, size // 4)
    return size


def _is_thrifty(answer):
    sizes = {length: answer(length) for length in range(1, 4097)}
    for length, size in sizes.items():
        if not isinstance(size, numbers.Integral) or size < length:
            raise Wrong(f"For {length} you give {size!r}. A bucket is a whole number, at least the length.")
        if size - length > max(64, length / 4):
            raise Wrong(
                f"A request of {length} rows is padded to {size}, but may gain only {max(64, length // 4)}. "
                "Let the buckets grow more slowly."
            )
    count = len(set(sizes.values()))
    if count > 20:
        raise Wrong(f"You use {count} buckets, and the limit is 20. Long requests can afford wider gaps.")
    return f"uses {count} buckets, and pads no request by too much"


EXERCISES = {
    "4.1": Exercise(
        solution=[count_traces],
        why="Count the keys. New numbers never make one, and a Python number is traced unless you declare "
        "it static. The short last batch in (b) is the commonest surprise: pad it, or drop it.",
        checks=[predicts(count_traces, _NUDGES)],
    ),
    "4.2": Exercise(
        solution=[mean_above],
        why="The selection becomes a mask, and its length becomes a count, which is a value and not a "
        "shape. The `if` becomes a divisor that is never 0.",
        checks=[_is_the_mean],
    ),
    "4.3": Exercise(
        solution=[masked_softmax],
        why="The exponential of minus infinity is exactly 0, so the padding adds nothing to the sum and "
        "gets no share of it. Attention hides tokens in just this way, in lesson 9.",
        checks=[_ignores_the_padding],
    ),
    "4.4": Exercise(
        solution=[bucket],
        why="Equal gaps bound the waste in rows, and equal ratios bound it as a share. Use the first for "
        "short requests and the second for long ones. This takes 17 buckets.",
        checks=[_is_thrifty],
    ),
}
