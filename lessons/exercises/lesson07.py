"""Lesson 7: a photo through ResNet."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import zoo
from lessons.checks import stand_ins
from lessons.exercises.trials import agrees, normal
from lessons.grading import Exercise, Wrong


def output_height(height, filter_height, stride, padding):
    return (height + 2 * padding - filter_height) // stride + 1


def _agrees_with_conv2d(answer):
    trials = [
        ((10, 3, 1, 0), "Count the filter's first position too."),
        ((10, 3, 1, 1), "The padding is added at both ends."),
        ((10, 3, 2, 0), "A last stride that does not fit is not taken."),
        ((23, 2, 3, 1), "Add the padding and take off the filter before you divide."),
    ]
    for (height, size, stride, padding), advice in trials:
        conv = functools.partial(zoo.conv2d, stride=(stride, 1), padding=(padding, 0))
        expected = jax.eval_shape(conv, *stand_ins([(1, 1, height, 1), (1, 1, size, 1)])).shape[2]
        if (got := answer(height, size, stride, padding)) != expected:
            raise Wrong(
                f"For height {height}, filter {size}, stride {stride} and padding {padding} you give "
                f"{got!r}, and zoo.conv2d gives {expected}.\n{advice}"
            )
    return f"agrees with zoo.conv2d in {len(trials)} cases"


def _conv(x, weight):
    return jax.lax.conv(x, weight, (1, 1), "SAME")


def _launches(operator, count, shapes):
    def check(answer):
        names = [launch.name for launch in zoo.explain(answer, *stand_ins(shapes), platform="cpu").launches]
        if (found := sum(name.startswith(operator) for name in names)) != count:
            raise Wrong(f"Your answer should call zoo.{operator}. Calls expected: {count}. Found: {found}.")
        return f"uses zoo.{operator}"

    return check


def pointwise_conv(x, weight):
    channels_last = jnp.moveaxis(x, 1, -1)
    return jnp.moveaxis(zoo.linear(channels_last, weight[:, :, 0, 0]), -1, 1)


def basic_block(x, w1, w2):
    hidden = zoo.relu(zoo.conv2d(x, w1, padding=1))
    return zoo.relu(x + zoo.conv2d(hidden, w2, padding=1))


def fold_batch_norm(weight, mean, variance, scale, shift):
    factor = scale / jnp.sqrt(variance + 1e-5)
    return weight * factor[:, None, None, None], shift - mean * factor


def _folds(answer):
    weight, (mean, spread, scale, shift) = normal((4, 4, 4, 4), (4, 4))
    variance = spread**2 * np.float32([1, 1, 1, 0])  # a channel that never varied
    got = answer(weight, mean, variance, scale, shift)
    if not isinstance(got, tuple | list) or [np.shape(x) for x in got] != [weight.shape, mean.shape]:
        raise Wrong(
            "Return two arrays: a weight in the shape of the old one, and a bias of shape (outputs,)."
        )
    advice = [
        "The weight is wrong. Each filter, along the first axis, takes its own channel's factor. "
        "Did you keep the 1e-5?",
        "The weight is right, and the bias is wrong. The mean is multiplied by the factor too.",
    ]
    for ours, right, text in zip(
        got, fold_batch_norm(weight, mean, variance, scale, shift), advice, strict=True
    ):
        if not np.allclose(ours, right, rtol=1e-4, atol=1e-6):
            raise Wrong(text)
    return "gives the weight and the bias that take the place of batch norm"


_POINTWISE, _BLOCK = [(2, 5, 3, 7), (6, 5, 1, 1)], [(2, 3, 5, 7), (3, 3, 3, 3), (3, 3, 3, 3)]

EXERCISES = {
    "7.1": Exercise(
        solution=[output_height],
        why="The first position is free, and each further one takes a whole stride of the rows that are "
        "left. Pooling follows the same rule.",
        checks=[_agrees_with_conv2d],
    ),
    "7.2": Exercise(
        solution=[pointwise_conv],
        why="Each pixel is a row, and its channels are the columns. In the layout NHWC, with channels last, "
        'no axis would have to move: the zoo\'s image operators take it as `layout="NHWC"`.',
        checks=[
            agrees(_conv, "two random images", lambda: normal(*_POINTWISE), "Move axes: don't reshape them."),
            _launches("linear", 1, _POINTWISE),
        ],
    ),
    "7.3": Exercise(
        solution=[basic_block],
        why="A padding of 1 keeps the size, so that the shortcut can be added. Plain `jnp.maximum` is at "
        "least as good for the last ReLU, because XLA can fuse it with the addition.",
        checks=[
            agrees(
                lambda x, w1, w2: jnp.maximum(x + _conv(jnp.maximum(_conv(x, w1), 0), w2), 0),
                "two random images",
                lambda: normal(*_BLOCK),
                "The shortcut is added before the last ReLU.",
            ),
            _launches("conv2d", 2, _BLOCK),
        ],
    ),
    "7.4": Exercise(
        solution=[fold_batch_norm],
        why="This runs once, when the model is loaded, and spares every photo 53 launches with two trips "
        "each. It is the best kind of fusion: no kernel had to be written.",
        checks=[_folds],
    ),
}
