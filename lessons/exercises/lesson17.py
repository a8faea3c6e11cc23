"""Lesson 17: backward kernels and dropout."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

import zoo
from lessons.checks import holds_at_most, is_own_kernel, moves_at_most
from lessons.exercises.trials import agrees, normal
from lessons.grading import Exercise
from zoo.templates.random import kept


def tanh_backward_kernel(y_ref, dy_ref, dx_ref):
    dx_ref[...] = dy_ref[...] * (1 - y_ref[...] ** 2)


def softmax_backward_kernel(y_ref, dy_ref, dx_ref):
    y, dy = y_ref[...], dy_ref[...]
    dx_ref[...] = y * (dy - (y * dy).sum(axis=1, keepdims=True))


def _attach(forward, kernel):
    """`forward`, with its output as the residual and `kernel` as the body of its backward pass."""

    def backward(y, dy):
        spec = pl.BlockSpec((64, y.shape[1]), lambda i: (i, 0))
        out_shape, grid = jax.ShapeDtypeStruct(y.shape, y.dtype), (pl.cdiv(len(y), 64),)
        return (zoo.pallas_call(kernel, out_shape, grid=grid, in_specs=[spec, spec], out_specs=spec)(y, dy),)

    layer = jax.custom_vjp(lambda x: forward(x))
    layer.defvjp(lambda x: (forward(x),) * 2, backward)
    return layer


def halve_kernel(x_ref, out_ref, columns, keep):
    height, width = x_ref.shape
    row = pl.program_id(0) * height + lax.broadcasted_iota(jnp.int32, x_ref.shape, 0)
    column = pl.program_id(1) * width + lax.broadcasted_iota(jnp.int32, x_ref.shape, 1)
    out_ref[...] = jnp.where(keep(row * columns + column), 2 * x_ref[...], 0)


_keep = partial(kept, 0.5, (np.int32(1), np.int32(2)))


def _launch_dropout(kernel):
    def drop(x, tile):
        spec = pl.BlockSpec(tile, lambda i, j: (i, j))
        return zoo.pallas_call(
            lambda x_ref, out_ref: kernel(x_ref, out_ref, x.shape[1], _keep),
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            grid=(pl.cdiv(x.shape[0], tile[0]), pl.cdiv(x.shape[1], tile[1])),
            in_specs=[spec],
            out_specs=spec,
        )(x)

    dropout = jax.custom_vjp(lambda x: drop(x, (32, 128)))
    dropout.defvjp(lambda x: (dropout(x), None), lambda _, dy: (drop(dy, (8, 256)),))
    return dropout


def _halved(x):
    return jnp.where(_keep(jnp.arange(x.size, dtype=jnp.int32).reshape(x.shape)), 2 * x, 0)


def rms_norm_backward(x, w, dy):
    rows, columns = x.shape

    def kernel(x_ref, w_ref, dy_ref, dx_ref, dw_ref):
        x, dy = x_ref[...], dy_ref[...]
        r = lax.rsqrt((x * x).mean(axis=1, keepdims=True) + 1e-6)
        x_hat, g = x * r, dy * w_ref[...]
        dx_ref[...] = r * (g - x_hat * (g * x_hat).mean(axis=1, keepdims=True))

        @pl.when(pl.program_id(0) == 0)
        def _():
            dw_ref[...] = jnp.zeros_like(dw_ref)

        row = pl.program_id(0) * 64 + lax.broadcasted_iota(jnp.int32, x.shape, 0)
        dw_ref[...] += jnp.where(row < rows, dy * x_hat, 0).sum(axis=0, keepdims=True)

    tiles = pl.BlockSpec((64, columns), lambda i: (i, 0))
    shared = pl.BlockSpec((1, columns), lambda i: (0, 0))
    return zoo.pallas_call(
        kernel,
        (jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct(w.shape, w.dtype)),
        grid=(pl.cdiv(rows, 64),),
        in_specs=[tiles, shared, tiles],
        out_specs=(tiles, shared),
    )(x, w, dy)


def _derived(x, w, dy):
    return jax.vjp(lambda x, w: x / jnp.sqrt((x**2).mean(axis=1, keepdims=True) + 1e-6) * w, x, w)[1](dy)


def _gradients_of(reference, advice):
    return agrees(reference, "a matrix of 100 × 300", lambda: normal((100, 300)), advice, grad=True)


def _tanh_slope(layer):
    """The gradient of a plain sum, in which dy is all ones."""

    def slope(fn):
        return jax.grad(lambda x: fn(x).sum())

    advice = "The slope is 1 - y², and y is the tanh already."
    return agrees(slope(jnp.tanh), "dy all ones", lambda: normal((100, 300)), advice)(slope(layer))


def _norm_trial(what, advice, rows=512, first=0, scale=1):
    """`dy` is zero before the row `first`."""

    def make():
        x, w, dy = normal((rows, 200), (1, 200), (rows, 200))
        dy[:first] = 0
        return scale * x, w, dy

    return agrees(_derived, what, make, advice)


_LARGE = [(4096, 1024), (1, 1024), (4096, 1024)]

EXERCISES = {
    "17.1": Exercise(
        solution=[tanh_backward_kernel],
        why="The slope comes from `y` alone, so `x` need not be kept, and no `tanh` is computed again. The "
        "same goes for the sigmoid, `exp` and ReLU.",
        complete=partial(_attach, jnp.tanh),
        checks=[_tanh_slope, _gradients_of(jnp.tanh, "Multiply the slope by dy.")],
    ),
    "17.2": Exercise(
        solution=[softmax_backward_kernel],
        why="A row of n elements has n × n slopes, but their sum folds into one number for the row, "
        "`(y * dy).sum()`. That number comes back in the backward pass of attention.",
        complete=partial(_attach, jax.nn.softmax),
        checks=[
            _gradients_of(
                jax.nn.softmax, "Every output of a row contributes, so dx needs the row's sum of y * dy."
            )
        ],
    ),
    "17.3": Exercise(
        solution=[halve_kernel],
        why="The column has to count from the edge of the array, and a row is `columns` long, whatever the "
        "tile's width. The broken body repeated its mask across each row of tiles, and gave the backward "
        "pass a different mask from the forward pass.",
        complete=_launch_dropout,
        checks=[
            agrees(
                _halved,
                "a single row, two tiles wide",
                lambda: normal((1, 256)),
                "The column must count from the edge of the array, and not from that of the tile.",
            ),
            agrees(
                _halved,
                "a matrix of 64 × 256",
                lambda: normal((64, 256)),
                "Both the row and the length of a row must be those of the whole array.",
            ),
            _gradients_of(_halved, "The backward pass has other tiles. Take their size from x_ref.shape."),
        ],
    ),
    "17.4": Exercise(
        solution=[rms_norm_backward],
        why="`x` and `dy` come in and `dx` goes out, while `dw` grows on the chip. The means run along whole "
        "rows and need no mask. The sum for `dw` runs down the ragged axis, and does.",
        checks=[
            is_own_kernel(_LARGE),
            _norm_trial(
                "512 rows of 200, and dy zero except for its last 8 rows",
                "Output 0 is dx and output 1 is dw. Compare each with its formula. NaN in dw suggests that "
                "it was never zeroed.",
                first=504,
            ),
            _norm_trial(
                "512 rows of 200", "Every tile adds to dw. Zero it only in the first step, and use +=."
            ),
            _norm_trial(
                "601 rows of 200",
                "The last tile is ragged. Round the grid up, and for dw, mask the rows that it sums with "
                "jnp.where.",
                rows=601,
            ),
            _norm_trial(
                "x near 0.001", "Add 1e-6 to the mean of the squares, before the square root.", scale=0.001
            ),
            holds_at_most(2_000_000, _LARGE),
            moves_at_most(
                51_000_000, _LARGE, "Read x and dy once. With partial sums, taller tiles make fewer of them."
            ),
        ],
    ),
}
