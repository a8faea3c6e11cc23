"""Lesson 1: your first kernel."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

import zoo
from lessons.checks import holds_at_most, is_own_kernel, matches, moves_at_most, stand_ins
from lessons.exercises.trials import normal
from lessons.grading import Challenge, Exercise, Wrong
from zoo.tools.tables import shape_text


def gate_kernel(x_ref, g_ref, out_ref):
    out_ref[...] = x_ref[...] / (1 + jnp.exp(-g_ref[...]))


def _launch_gate(kernel):
    def gate(x, g):
        spec = pl.BlockSpec((128, 128), lambda i, j: (i, j))
        grid = (pl.cdiv(x.shape[0], 128), pl.cdiv(x.shape[1], 128))
        out_shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return zoo.pallas_call(kernel, out_shape, grid=grid, in_specs=[spec, spec], out_specs=spec)(x, g)

    return gate


def add_bias(x, bias):
    def kernel(x_ref, bias_ref, out_ref):
        out_ref[...] = x_ref[...] + bias_ref[...]

    x_spec = pl.BlockSpec((128, 256), lambda i, j: (i, j))
    bias_spec = pl.BlockSpec((1, 256), lambda i, j: (0, j))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(pl.cdiv(x.shape[0], 128), pl.cdiv(x.shape[1], 256)),
        in_specs=[x_spec, bias_spec],
        out_specs=x_spec,
    )(x, bias)


def _bias_tile_is_one_row(answer):
    for launch in zoo.explain(answer, *stand_ins([(512, 512), (1, 512)])).launches:
        for block in launch.blocks:
            if block.array_shape == (1, 512) and block.shape[0] not in (1, None):
                raise Wrong(
                    f"The bias has one row, but your tile of it has {block.shape[0]}, so the rest of the "
                    "tile is padding.\nMake the tile one row high, and let `+` stretch it."
                )
    return "reads one row of the bias"


def transpose(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...].T

    rows, columns = x.shape
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((columns, rows), x.dtype),
        grid=(pl.cdiv(rows, 128), pl.cdiv(columns, 128)),
        in_specs=[pl.BlockSpec((128, 128), lambda i, j: (i, j))],
        out_specs=pl.BlockSpec((128, 128), lambda i, j: (j, i)),
    )(x)


def blend(x, y, t):
    def kernel(x_ref, y_ref, t_ref, out_ref):
        start = x_ref[...]
        out_ref[...] = start + t_ref[...] * (y_ref[...] - start)

    spec = pl.BlockSpec((128, 256), lambda i, j: (i, j))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(pl.cdiv(x.shape[0], 128), pl.cdiv(x.shape[1], 256)),
        in_specs=[spec, spec, spec],
        out_specs=spec,
    )(x, y, t)


def _slow_squared_gate(x, g):
    def relu_kernel(x_ref, out_ref):
        out_ref[...] = jnp.maximum(x_ref[...], 0)

    def square_kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] * x_ref[...]

    def multiply_kernel(x_ref, y_ref, out_ref):
        out_ref[...] = x_ref[...] * y_ref[...]

    def run(kernel, *arrays):
        height, width = 256, 8
        spec = pl.BlockSpec((height, width), lambda i, j: (i, j))
        return zoo.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            grid=(pl.cdiv(x.shape[0], height), pl.cdiv(x.shape[1], width)),
            in_specs=[spec] * len(arrays),
            out_specs=spec,
        )(*arrays)

    positive = run(relu_kernel, g)
    squared = run(square_kernel, positive)
    return run(multiply_kernel, x, squared)


def squared_gate(x, g):
    def kernel(x_ref, g_ref, out_ref):
        positive = jnp.maximum(g_ref[...], 0)
        out_ref[...] = x_ref[...] * (positive * positive)

    height, width = 16, 2048
    spec = pl.BlockSpec((height, width), lambda i, j: (i, j))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(pl.cdiv(x.shape[0], height), pl.cdiv(x.shape[1], width)),
        in_specs=[spec, spec],
        out_specs=spec,
    )(x, g)


def _plain_squared_gate(x, g):
    return x * jnp.maximum(g, 0) ** 2


def _moves_long_stretches(answer):
    launches = zoo.explain(answer, *stand_ins([_LARGE] * 2)).launches
    tile = min((block.shape for launch in launches for block in launch.blocks), key=lambda shape: shape[-1])
    if tile[-1] < 1024:
        raise Wrong(
            f"A tile of {shape_text(tile)} lies in memory in stretches of only {tile[-1]} numbers. They "
            "must be at least 1,024 long.\nNeighbours in a row are neighbours in memory. Which axis of the "
            "tile should be the long one?"
        )
    return f"reads and writes in stretches of {tile[-1]:,} numbers or more"


_EVEN, _RAGGED, _LARGE = (512, 512), (300, 700), (2048, 2048)

EXERCISES = {
    "1.1": Exercise(
        solution=[gate_kernel],
        why="Load both tiles, compute with ordinary `jnp` functions, and store. The body never learns how "
        "large the arrays are or which tile it has, so it serves for every shape.",
        complete=_launch_gate,
        checks=[matches(lambda x, g: x * jax.nn.sigmoid(g), [_EVEN] * 2, [_RAGGED] * 2)],
    ),
    "1.2": Exercise(
        solution=[add_bias],
        why="The bias is one row of tiles, so its row index is always 0, and its column index follows the "
        "output's. An index map that ignores a grid axis is how a kernel broadcasts.",
        checks=[
            is_own_kernel([_EVEN, (1, 512)]),
            _bias_tile_is_one_row,
            matches(jnp.add, [_EVEN, (1, 512)], [_RAGGED, (1, 700)]),
            holds_at_most(1_000_000, [_LARGE, (1, 2048)]),
        ],
    ),
    "1.3": Exercise(
        solution=[transpose],
        why="A transpose happens at two scales. The body transposes the elements inside a tile, and the "
        "output's index map sends tile `(i, j)` to place `(j, i)`. On the diagonal `i == j`, which is why "
        "those tiles were right all along.",
        checks=[
            is_own_kernel([_EVEN]),
            matches(jnp.transpose, [_EVEN], [_RAGGED]),
            holds_at_most(1_000_000, [_LARGE]),
        ],
    ),
    "1.4": Exercise(
        solution=[blend],
        why="Three arrays come in and one goes out: 4 trips, and no kernel can do with fewer. One kernel "
        "for each of the subtraction, the product and the sum would make 9. Four tiles of 128 × 256 take "
        "524 kB.",
        checks=[
            is_own_kernel([_EVEN] * 3),
            matches(lambda x, y, t: x + t * (y - x), [_EVEN] * 3, [_RAGGED] * 3),
            holds_at_most(1_000_000, [_LARGE] * 3),
            moves_at_most(
                70_000_000,
                [_LARGE] * 3,
                "Each array should make one trip. Use one launch, and tile lengths that divide 2048.",
            ),
        ],
    ),
    "1.5": Exercise(
        solution=[squared_gate],
        why="There are two separate gains. Fusion turns 2 + 2 + 3 trips into 3, the fewest possible. Then "
        "the tile's shape makes those trips quicker without changing their bytes. Memory arrives at least "
        "16 numbers at a time, so a tile that is 8 wide uses only part of each delivery, and then jumps to "
        "another row. A band of 16 whole rows is one unbroken stretch, which the hardware can fetch ahead.",
        checks=[
            is_own_kernel([_EVEN] * 2),
            # The second is ragged along both axes for narrow tiles, and for the widest too.
            matches(_plain_squared_gate, [(256, 2048)] * 2, [(301, 2100)] * 2),
        ],
        challenge=Challenge(
            start=_slow_squared_gate,
            peer=zoo.elementwise(_plain_squared_gate),
            arguments=lambda: normal(_LARGE, _LARGE),
            flops=3 * 2048 * 2048,
            budgets=[
                moves_at_most(
                    55_000_000,
                    [_LARGE] * 2,
                    "That allows three trips. Does any array go to memory only to be read back? If not, "
                    "choose tile lengths that divide 2048, or you pay for padding.",
                ),
                _moves_long_stretches,
                holds_at_most(1_000_000, [_LARGE] * 2),
            ],
        ),
    ),
}
