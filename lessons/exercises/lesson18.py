"""Lesson 18: debugging kernels."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from lessons.checks import holds_at_most, is_own_kernel, matches, stand_ins
from lessons.exercises.chips import lowers, survives_simulation
from lessons.exercises.trials import agrees, normal
from lessons.grading import Answer, Exercise, Wrong
from zoo.backends.kernel import equations


def transpose(x):
    rows, columns = x.shape

    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...].T

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((columns, rows), x.dtype),
        grid=(pl.cdiv(rows, 128), pl.cdiv(columns, 128)),
        in_specs=[pl.BlockSpec((128, 128), lambda i, j: (i, j))],
        out_specs=pl.BlockSpec((128, 128), lambda i, j: (j, i)),
    )(x)


def add_next(x):
    rows, columns = x.shape

    def kernel(x_ref, out_ref):
        start = pl.program_id(0) * 8
        following = jnp.minimum(start + 8, rows - 8)
        out_ref[...] = x_ref[pl.ds(start, 8), :] + x_ref[pl.ds(following, 8), :]

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(rows // 8,),
        in_specs=[pl.BlockSpec(x.shape, lambda i: (0, 0))],
        out_specs=pl.BlockSpec((8, columns), lambda i: (i, 0)),
    )(x)


def _added_to_next(x):
    return x + jnp.concatenate([x[8:], x[-8:]])


def bias_gradient(dy):
    rows, columns = dy.shape

    def kernel(dy_ref, out_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        out_ref[...] += dy_ref[...].sum(axis=0, keepdims=True)

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((1, columns), dy.dtype),
        grid=(columns // 128, rows // 8),
        in_specs=[pl.BlockSpec((8, 128), lambda j, i: (i, j))],
        out_specs=pl.BlockSpec((1, 128), lambda j, i: (0, j)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
    )(dy)


def _column_sums(dy):
    return dy.sum(axis=0, keepdims=True)


def _shares_the_work(answer: Answer) -> str:
    for equation in equations(jax.make_jaxpr(answer)(*stand_ins([(64, 512)])).jaxpr):
        if "parallel" in (getattr(equation.params.get("compiler_params"), "dimension_semantics", None) or ()):
            return 'has a "parallel" axis'
    raise Wrong('No axis is "parallel", so the second core is idle. Which steps share no output?')


def squared_lengths(x):
    rows, columns = x.shape

    def kernel(x_ref, out_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        column = pl.program_id(1) * 128 + lax.broadcasted_iota(jnp.int32, x_ref.shape, 1)
        out_ref[...] += jnp.where(column < columns, x_ref[...] ** 2, 0).sum(axis=1, keepdims=True)

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((rows, 1), x.dtype),
        grid=(pl.cdiv(rows, 8), pl.cdiv(columns, 128)),
        in_specs=[pl.BlockSpec((8, 128), lambda i, j: (i, j))],
        out_specs=pl.BlockSpec((8, 1), lambda i, j: (i, 0)),
    )(x)


def _sums_of_squares(x):
    return (x**2).sum(axis=1, keepdims=True)


EXERCISES = {
    "18.1": Exercise(
        solution=[transpose],
        why="A correct diagonal meant that `i` and `j` were confused: tile `(i, j)` belongs at `(j, i)`. A "
        "last row of NaN in the output meant a grid that was rounded down, along the input's columns.",
        checks=[
            is_own_kernel([(384, 384)]),
            matches(jnp.transpose, [(384, 384)], [(200, 300)]),
            holds_at_most(1_000_000, [(2048, 2048)]),
        ],
    ),
    "18.2": Exercise(
        solution=[add_next],
        why="The zoo's compilers slid the last slice back in silence. With the clamp written in the kernel, "
        "a TPU does so too.",
        checks=[
            is_own_kernel([(24, 128)]),
            matches(_added_to_next, [(40, 128)], [(8, 256)]),
            survives_simulation(_added_to_next, [(24, 128)]),
        ],
    ),
    "18.3": Exercise(
        solution=[bias_gradient],
        why="Steps that share an output tile must be consecutive and on one core. So the rows are the last "
        'axis, and `"arbitrary"`. The columns share nothing, and can be divided between the cores.',
        checks=[
            is_own_kernel([(32, 256)]),
            matches(_column_sums, [(32, 256)], [(24, 128)]),
            survives_simulation(_column_sums, [(16, 384)]),
            _shares_the_work,
            holds_at_most(100_000, [(4096, 1024)]),
        ],
    ),
    "18.4": Exercise(
        solution=[squared_lengths],
        why="A legal tile brings a ragged edge, and so `pl.cdiv` and a mask. After any cure, run all the "
        "tools again.",
        checks=[
            is_own_kernel([(20, 300)]),
            lowers([(20, 300)], "v5e"),
            agrees(
                _sums_of_squares,
                "16 rows of 25,600, a length that the usual tiles divide",
                lambda: normal((16, 25_600)),
                "The grid must count tiles of your new size. Zero each total once, and then add to it.",
            ),
            agrees(
                _sums_of_squares,
                "16 rows of 1,100",
                lambda: normal((16, 1100)),
                "A legal width leaves a ragged tile. A total that is too small has missed that tile. One "
                "that is NaN has taken in its padding, which `jnp.where` must replace.",
            ),
            agrees(_sums_of_squares, "21 rows", lambda: normal((21, 300)), "Round the grid of rows up too."),
            holds_at_most(100_000, [(8, 1_000_000)]),
        ],
    ),
}
