"""Lesson 23: mixture of experts."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from lessons.checks import holds_at_most, is_own_kernel, moves_at_most
from lessons.exercises.attention import in_one_step
from lessons.exercises.chips import lowers, survives_simulation
from lessons.exercises.trials import agrees, diagnosed, given, has_nan, normal
from lessons.grading import Exercise


def gates_kernel(scores_ref, gates_ref):
    scores = scores_ref[...]
    expert = lax.broadcasted_iota(jnp.int32, scores.shape, 1)

    def winner(scores):
        is_best = scores == scores.max(axis=1, keepdims=True)
        return expert == jnp.where(is_best, expert, scores.shape[1]).min(axis=1, keepdims=True)

    first = winner(scores)
    second = winner(jnp.where(first, -jnp.inf, scores))
    weights = jnp.where(first | second, jnp.exp(scores - scores.max(axis=1, keepdims=True)), 0)
    gates_ref[...] = weights / weights.sum(axis=1, keepdims=True)


def _gates(scores):
    best, chosen = lax.top_k(scores, 2)
    return jnp.zeros_like(scores).at[jnp.arange(len(scores))[:, None], chosen].set(jax.nn.softmax(best))


def wide_matmul(rows, weights, owner):
    _, k, n = weights.shape

    def kernel(owner_ref, rows_ref, weight_ref, out_ref):
        out_ref[...] = rows_ref[...] @ weight_ref[...]

    grid = (pl.cdiv(n, 256), len(owner))
    rows_spec = pl.BlockSpec((32, k), lambda j, i, owner_ref: (i, 0))
    weight_spec = pl.BlockSpec((None, k, 256), lambda j, i, owner_ref: (owner_ref[i], 0, j))
    out_spec = pl.BlockSpec((32, 256), lambda j, i, owner_ref: (i, j))
    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1, grid=grid, in_specs=[rows_spec, weight_spec], out_specs=out_spec
    )
    out_shape = jax.ShapeDtypeStruct((len(rows), n), rows.dtype)
    return zoo.pallas_call(kernel, out_shape, grid_spec=grid_spec)(owner, rows, weights)


def _row_by_row(rows, weights, experts):
    return jnp.einsum("rk,rkn->rn", rows, weights[experts])


def _by_owner(rows, weights, owner):
    return _row_by_row(rows, weights, owner.repeat(32))


def visit_kernel(tile_ref, expert_ref, starts_ref, rows_ref, weight_ref, out_ref):
    step = pl.program_id(0)
    expert = expert_ref[step]
    row = tile_ref[step] * 32 + lax.broadcasted_iota(jnp.int32, out_ref.shape, 0)
    is_mine = (row >= starts_ref[expert]) & (row < starts_ref[expert + 1])
    out_ref[...] = jnp.where(is_mine, rows_ref[...] @ weight_ref[...], out_ref[...])


_SIZES = [0, 40, 3, 0, 21, 50]
_EXPERT_OF_ROW = np.repeat(np.arange(6, dtype=np.int32), _SIZES)


def _visiting(kernel, rows, weights):
    tiles, experts = np.unique([np.arange(len(rows)) // 32, _EXPERT_OF_ROW], axis=1).astype(np.int32)
    spec = pl.BlockSpec((32, 16), lambda s, tile_ref, *_: (tile_ref[s], 0))
    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=3,
        grid=(len(tiles),),
        in_specs=[spec, pl.BlockSpec((None, 16, 16), lambda s, _, expert_ref, __: (expert_ref[s], 0, 0))],
        out_specs=spec,
    )
    launch = zoo.pallas_call(kernel, jax.ShapeDtypeStruct(rows.shape, rows.dtype), grid_spec=grid_spec)
    return launch(tiles, experts, np.cumsum([0, *_SIZES], dtype=np.int32), rows, weights)


def weight_gradient(rows, dy, weights, owner):
    _, k, n = weights.shape

    def kernel(owner_ref, rows_ref, dy_ref, zeros_ref, out_ref):
        i = pl.program_id(0)

        @pl.when((i == 0) | (owner_ref[i] != owner_ref[jnp.maximum(i - 1, 0)]))
        def _():
            out_ref[...] = zeros_ref[...]

        out_ref[...] += rows_ref[...].T @ dy_ref[...]

    matrix = pl.BlockSpec((None, k, n), lambda i, owner_ref: (owner_ref[i], 0, 0))
    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(len(owner),),
        in_specs=[*(pl.BlockSpec((32, width), lambda i, owner_ref: (i, 0)) for width in (k, n)), matrix],
        out_specs=matrix,
    )
    out_shape = jax.ShapeDtypeStruct(weights.shape, weights.dtype)
    launch = zoo.pallas_call(kernel, out_shape, grid_spec=grid_spec, input_output_aliases={3: 0})
    return launch(owner, rows, dy, jnp.zeros_like(weights))


_OWNER = np.int32([1, 1, 2, 4, 4])


def _summed(rows, dy, weights, owner=_OWNER):
    products = rows.reshape(len(owner), 32, -1).mT @ dy.reshape(len(owner), 32, -1)
    return jnp.zeros_like(weights).at[owner].add(products)


_LARGE, _LARGE_OWNER = [(4096, 512), (4, 512, 1024)], np.arange(128, dtype=np.int32) // 32
_GRADIENT = [(160, 16), (160, 128), (6, 16, 128)]

EXERCISES = {
    "23.1": Exercise(
        solution=[gates_kernel],
        why="For a small k, taking the maximum k times beats a sort. Ties are not rare: scores in `bfloat16` "
        "tie often, and a token of zeros ties everywhere.",
        complete=in_one_step,
        checks=[
            agrees(
                _gates,
                "random scores",
                lambda: normal((32, 8)),
                "Only a row's two highest scores enter the softmax, and every other gate is 0.",
            ),
            agrees(
                _gates,
                "scores far below zero",
                lambda: [normal((32, 8))[0] - 200],
                "Subtract the maximum before exp. Hide the winner with -inf, since 0 would win again.",
            ),
            agrees(
                _gates,
                "tied scores",
                lambda: [normal((32, 8))[0].round() + 0],  # adding 0 turns -0 into 0
                "Exactly two experts get a gate. Of equal scores, take the first.",
            ),
            lowers([(32, 8)], "v5e", "h100"),
        ],
    ),
    "23.2": Exercise(
        solution=[wide_matmul],
        why="With the rows last, a tile of weights stays for the whole of its group. The rows are fetched "
        "again for each tile of columns, but they are much the smaller tile.",
        checks=[
            given(is_own_kernel(_LARGE), _LARGE_OWNER),
            agrees(
                _by_owner,
                "512 columns, and experts 0, 3 and 5 empty",
                lambda: [*normal((160, 16), (6, 16, 512)), _OWNER],
                "The weights' index map looks up the owner of the tile of rows. The weights and the output "
                "move along the columns together.",
            ),
            agrees(
                _by_owner,
                "600 columns",
                lambda: [*normal((160, 16), (6, 16, 600)), _OWNER],
                "The last tile of columns is ragged. Round the grid up.",
            ),
            given(holds_at_most(1_000_000, _LARGE), _LARGE_OWNER),
            given(moves_at_most(60_000_000, _LARGE, "Let the tile of weights stay put."), _LARGE_OWNER),
        ],
    ),
    "23.3": Exercise(
        solution=[visit_kernel],
        why="Every row belongs to exactly one visit, so the output needs no zeros to start from. The "
        "arithmetic is about that of padding, but the padded copy of the rows is gone.",
        complete=lambda kernel: partial(_visiting, kernel),
        checks=[
            agrees(
                lambda rows, weights: _row_by_row(rows, weights, _EXPERT_OF_ROW),
                f"groups of {_SIZES} rows",
                lambda: normal((114, 16), (6, 16, 16)),
                "Count rows from the top of the array, and keep the rows of the other experts as they are.",
            )
        ],
    ),
    "23.4": Exercise(
        solution=[weight_gradient],
        why="An output that no step visits is never written, and an optimizer would add that junk to the "
        "expert's weights. The alias gives it a value. So would one idle visit to each empty expert.",
        checks=[
            given(is_own_kernel(_GRADIENT), _OWNER),
            diagnosed(
                _summed,
                "experts 0, 3 and 5 empty",
                lambda: [*normal(*_GRADIENT), _OWNER],
                [
                    (
                        lambda got, *_: (got[[0, 3, 5]] != 0).any(),
                        "An empty expert needs zeros, and no step visits it. What does its output start as?",
                    ),
                    (has_nan, "Each expert's total must start from zero, at the first tile that it owns."),
                ],
                "Experts 1 and 4 own two tiles each. Start a total only when the owner changes, and add "
                "every tile's rows.T @ dy to it.",
            ),
            given(survives_simulation(_summed, _GRADIENT), _OWNER),
        ],
    ),
}
