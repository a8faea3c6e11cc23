"""Lesson 12: ragged edges and masks."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from lessons.checks import holds_at_most, is_own_kernel, matches, moves_at_most
from lessons.exercises.trials import agrees, given, normal
from lessons.grading import Exercise, Wrong


def triangle_kernel(x_ref, out_ref):
    row = pl.program_id(0) * 64 + lax.broadcasted_iota(jnp.int32, x_ref.shape, 0)
    column = pl.program_id(1) * 128 + lax.broadcasted_iota(jnp.int32, x_ref.shape, 1)
    out_ref[...] = jnp.where(row >= column, x_ref[...], 0)


def _launch_triangle(kernel):
    def triangle(x):
        spec = pl.BlockSpec((64, 128), lambda i, j: (i, j))
        grid = (pl.cdiv(x.shape[0], 64), pl.cdiv(x.shape[1], 128))
        out_shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return zoo.pallas_call(kernel, out_shape, grid=grid, in_specs=[spec], out_specs=spec)(x)

    return triangle


def row_max(x):
    rows, columns = x.shape

    def kernel(x_ref, out_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            out_ref[...] = jnp.full_like(out_ref, -jnp.inf)

        column = pl.program_id(1) * 128 + lax.broadcasted_iota(jnp.int32, x_ref.shape, 1)
        tile = jnp.where(column < columns, x_ref[...], -jnp.inf)
        out_ref[...] = jnp.maximum(out_ref[...], tile.max(axis=1, keepdims=True))

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((rows, 1), x.dtype),
        grid=(pl.cdiv(rows, 8), pl.cdiv(columns, 128)),
        in_specs=[pl.BlockSpec((8, 128), lambda i, j: (i, j))],
        out_specs=pl.BlockSpec((8, 1), lambda i, j: (i, 0)),
    )(x)


def _largest(x):
    return x.max(axis=1, keepdims=True)


def x_index_from(d, t, starts_ref):
    return d, jnp.maximum(t, starts_ref[d] // 256), 0


def _launch_with_index(x_index):
    def kernel(starts_ref, x_ref, out_ref):
        first, start = starts_ref[pl.program_id(0)], pl.program_id(1) * 256

        @pl.when(start == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        @pl.when(start + 256 > first)
        def _():
            token = start + lax.broadcasted_iota(jnp.int32, x_ref.shape, 0)
            out_ref[...] += jnp.where(token >= first, x_ref[...], 0).sum(axis=0, keepdims=True)

    def index(*args):
        tile = x_index(*args)
        if not isinstance(tile, tuple | list) or len(tile) != 3:
            raise Wrong("The input has three axes, so its index map must return three numbers.")
        return tuple(tile)

    def sum_documents(batch, starts):
        documents, tokens, width = batch.shape
        grid_spec = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(documents, tokens // 256),
            in_specs=[pl.BlockSpec((None, 256, width), index)],
            out_specs=pl.BlockSpec((None, 1, width), lambda d, t, starts_ref: (d, 0, 0)),
        )
        out_shape = jax.ShapeDtypeStruct((documents, 1, width), batch.dtype)
        return zoo.pallas_call(kernel, out_shape, grid_spec=grid_spec)(starts, batch)

    return sum_documents


def _sum_from(batch, starts):
    real = jnp.arange(batch.shape[1])[:, None] >= starts[:, None, None]
    return jnp.where(real, batch, 0).sum(axis=1, keepdims=True)


def mean_squared_error(x, y):
    rows, columns = x.shape

    def kernel(x_ref, y_ref, out_ref):
        i, j = pl.program_id(0), pl.program_id(1)

        @pl.when((i == 0) & (j == 0))
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        row = i * 128 + lax.broadcasted_iota(jnp.int32, x_ref.shape, 0)
        column = j * 256 + lax.broadcasted_iota(jnp.int32, x_ref.shape, 1)
        squares = jnp.where((row < rows) & (column < columns), (x_ref[...] - y_ref[...]) ** 2, 0)
        out_ref[...] += squares.sum(keepdims=True) / (rows * columns)

    spec = pl.BlockSpec((128, 256), lambda i, j: (i, j))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((1, 1), x.dtype),
        grid=(pl.cdiv(rows, 128), pl.cdiv(columns, 256)),
        in_specs=[spec, spec],
        out_specs=pl.BlockSpec((1, 1), lambda i, j: (0, 0)),
    )(x, y)


def _loss(x, y):
    return ((x - y) ** 2).mean(keepdims=True)


_BATCH, _STARTS = (5, 1024, 128), np.array([0, 255, 256, 700, 1023], np.int32)
_USEFUL_TILES = int((4 - _STARTS // 256).sum())
_LARGE = [(4000, 4000)] * 2
_MUST_LOSE = "The padding and the starting value must both lose to every element."

EXERCISES = {
    "12.1": Exercise(
        solution=[triangle_kernel],
        why="Both positions count from the corner of the whole matrix, not of the tile. The ragged edge "
        "needs no mask, because nothing is combined. This is the causal mask of attention, which fills "
        "with `-inf` where this fills with 0.",
        complete=_launch_triangle,
        checks=[matches(jnp.tril, [(256, 256)], [(150, 300)])],
    ),
    "12.2": Exercise(
        solution=[row_max],
        why="The padding and the accumulator's first value both take part in the maximum, so both must be "
        "its identity, `-inf`. Any finite stand-in fails on a row that lies below it.",
        checks=[
            is_own_kernel([(20, 300)]),
            agrees(
                _largest,
                "20 rows of 300, each lower than the last",
                lambda: [normal((20, 300))[0] - np.arange(20, dtype=np.float32)[:, None]],
                _MUST_LOSE,
            ),
            agrees(_largest, "rows near -1e35", lambda: [1e34 * (normal((20, 300))[0] - 10)], _MUST_LOSE),
            holds_at_most(1_000_000, [(4096, 100_000)]),
        ],
    ),
    "12.3": Exercise(
        solution=[x_index_from],
        why="The steps over junk name the first useful tile. It is fetched once, a little early, and is "
        "still there when the body wants it.",
        complete=_launch_with_index,
        checks=[
            agrees(
                _sum_from,
                f"starts {_STARTS.tolist()}",
                lambda: [*normal(_BATCH), _STARTS],
                "A step whose tile has a real token must get tile t itself.",
            ),
            given(
                moves_at_most(
                    (_USEFUL_TILES * 256 + 5) * 128 * 4,
                    [_BATCH],
                    f"Only {_USEFUL_TILES} of the 20 tiles have a real token. Clamp t from below.",
                ),
                _STARTS,
            ),
        ],
    ),
    "12.4": Exercise(
        solution=[mean_squared_error],
        why="Both axes are summed, so both are masked, and both axes of the grid share the accumulator. "
        "One `where` after the subtraction covers the padding of both inputs. The divisor is the true "
        "number of elements.",
        checks=[
            is_own_kernel(_LARGE),
            agrees(
                _loss,
                "two matrices of 512 × 1024",
                lambda: normal((512, 1024), (512, 1024)),
                "Zero the total in the very first step alone, and divide by the number of all elements.",
            ),
            agrees(
                _loss,
                "two matrices of 301 × 703",
                lambda: normal((301, 703), (301, 703)),
                "Both axes are ragged, and both are summed. Mask both, and count only real elements.",
            ),
            holds_at_most(1_000_000, _LARGE),
            moves_at_most(140_000_000, _LARGE, "Read each matrix once, in one launch."),
        ],
    ),
}
