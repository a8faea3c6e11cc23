"""Lesson 11: refs, grids and BlockSpecs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from lessons.checks import holds_at_most, is_own_kernel, matches, moves_at_most
from lessons.exercises.trials import agrees, finishes_each_tile, given, normal
from lessons.grading import Exercise


def fade_kernel(frame_ref, out_ref):
    out_ref[...] = frame_ref[...] * pl.program_id(0) / (pl.num_programs(0) - 1)


def _launch_fade(kernel):
    def fade(video):
        spec = pl.BlockSpec((None, *video.shape[1:]), lambda f: (f, 0, 0))
        out_shape = jax.ShapeDtypeStruct(video.shape, video.dtype)
        return zoo.pallas_call(kernel, out_shape, grid=(len(video),), in_specs=[spec], out_specs=spec)(video)

    return fade


def _faded(video):
    return video * np.linspace(0, 1, len(video), dtype=video.dtype)[:, None, None]


def split_heads(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    tokens, heads = x.shape[0], x.shape[1] // 128
    x_spec = pl.BlockSpec((64, 128), lambda h, t: (t, h))
    out_spec = pl.BlockSpec((None, 64, 128), lambda h, t: (h, t, 0))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((heads, tokens, 128), x.dtype),
        grid=(heads, pl.cdiv(tokens, 64)),
        in_specs=[x_spec],
        out_specs=out_spec,
    )(x)


def sum_stack(x):
    def kernel(x_ref, out_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        out_ref[...] += x_ref[...]

    count, rows, columns = x.shape
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((rows, columns), x.dtype),
        grid=(pl.cdiv(rows, 64), count),
        in_specs=[pl.BlockSpec((None, 64, columns), lambda i, n: (n, i, 0))],
        out_specs=pl.BlockSpec((64, columns), lambda i, n: (i, 0)),
    )(x)


def _summed(x):
    return x.sum(axis=0)


def bag_of_words(table, ids):
    def kernel(ids_ref, vector_ref, out_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        out_ref[...] += vector_ref[...]

    width = table.shape[2]
    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=ids.shape,
        in_specs=[pl.BlockSpec((None, 1, width), lambda d, t, ids_ref: (ids_ref[d, t], 0, 0))],
        out_specs=pl.BlockSpec((None, 1, width), lambda d, t, ids_ref: (d, 0, 0)),
    )
    out_shape = jax.ShapeDtypeStruct((len(ids), 1, width), table.dtype)
    return zoo.pallas_call(kernel, out_shape, grid_spec=grid_spec)(ids, table)


def _bags(table, ids):
    return table[ids].sum(axis=1)


def _ids(words, shape):
    return np.random.default_rng(0).integers(words, size=shape, dtype=np.int32)


_TABLE, _IDS = (50_000, 1, 256), _ids(50_000, (8, 100))
_KEEP_THE_TOTAL = "Set a total to zero only in its first step, and add to it with `+=` in every step."

EXERCISES = {
    "11.1": Exercise(
        solution=[fade_kernel],
        why="The frame's axis is squeezed out of the ref, so the body learns its frame from `pl.program_id` "
        "and the number of frames from `pl.num_programs`. Both are single integers, which stretch over the "
        "tile.",
        complete=_launch_fade,
        checks=[matches(_faded, [(5, 16, 128)], [(3, 9, 20)])],
    ),
    "11.2": Exercise(
        solution=[split_heads],
        why="In `x` a head is a column of tiles, and in the result it is a squeezed first axis. The body "
        "sees the same matrix on both ends, so the BlockSpecs do the whole rearrangement. An attention "
        "kernel can read its heads with `x_spec` directly, and skip this copy altogether.",
        checks=[
            is_own_kernel([(128, 256)]),
            matches(lambda x: x.reshape(len(x), -1, 128).swapaxes(0, 1), [(150, 384)], [(128, 512)]),
            holds_at_most(100_000, [(4096, 1024)]),
        ],
    ),
    "11.3": Exercise(
        solution=[sum_stack],
        why="The summed axis goes last, so that an output tile stays on the chip until it is finished. The "
        "grid, both index maps and the `pl.program_id` in the body all have to change together.",
        checks=[
            is_own_kernel([(3, 200, 128)]),
            finishes_each_tile([(3, 200, 128)]),
            agrees(
                _summed,
                "one matrix of 128 × 128",
                lambda: normal((1, 128, 128)),
                "Is each total set to zero in its first step? `pl.program_id` must ask about the summed "
                "axis, and the index maps must take their arguments in the order of the grid.",
            ),
            agrees(_summed, "3 matrices of 128 × 128", lambda: normal((3, 128, 128)), _KEEP_THE_TOTAL),
            agrees(_summed, "3 matrices of 200 × 128", lambda: normal((3, 200, 128)), "Round the grid up."),
            holds_at_most(100_000, [(16, 4096, 128)]),
        ],
    ),
    "11.4": Exercise(
        solution=[bag_of_words],
        why="The table's index map gathers, and the output's accumulates. 800 vectors come in and 8 go out, "
        "at 1,024 bytes each, from a table of 51 MB. A gather followed by a sum would move three times as "
        "much, since the gathered vectors would go out and come back.",
        checks=[
            given(is_own_kernel([_TABLE]), _IDS),
            given(finishes_each_tile([_TABLE]), _IDS),
            agrees(
                _bags,
                "3 documents of one token",
                lambda: [*normal((20, 1, 128)), _ids(20, (3, 1))],
                "Each result should be just the vector that `ids` names. NaN means that the total was never "
                "set to zero. Other numbers mean that an index map chose the wrong vector.",
            ),
            agrees(
                _bags,
                "3 documents of 7 tokens",
                lambda: [*normal((20, 1, 128)), _ids(20, (3, 7))],
                _KEEP_THE_TOTAL,
            ),
            given(moves_at_most(850_000, [_TABLE], "Let the index map fetch one vector a step."), _IDS),
        ],
    ),
}
