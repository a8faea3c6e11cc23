"""Lesson 14: tiled matmul, templates and epilogues."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from lessons.checks import holds_at_most, is_own_kernel, moves_at_most
from lessons.exercises.trials import agrees, finishes_each_tile, normal
from lessons.grading import Exercise


def scale_and_add(product, gain, residual):
    return product * gain + residual


def linear(x, weight):
    def kernel(x_ref, weight_ref, out_ref):
        @pl.when(pl.program_id(2) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        out_ref[...] += x_ref[...] @ weight_ref[...].T

    (m, k), (n, _) = x.shape, weight.shape
    x_spec = pl.BlockSpec((128, 128), lambda i, j, s: (i, s))
    weight_spec = pl.BlockSpec((256, 128), lambda i, j, s: (j, s))
    out_spec = pl.BlockSpec((128, 256), lambda i, j, s: (i, j))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((m, n), jnp.float32),
        grid=(pl.cdiv(m, 128), pl.cdiv(n, 256), k // 128),
        in_specs=[x_spec, weight_spec],
        out_specs=out_spec,
    )(x, weight)


def small_matmul(a, b):
    (m, k), (_, n) = a.shape, b.shape

    def kernel(a_ref, b_ref, out_ref, total_ref):
        s = pl.program_id(2)

        @pl.when(s == 0)
        def _():
            total_ref[...] = jnp.zeros_like(total_ref)

        column = s * 128 + lax.broadcasted_iota(jnp.int32, a_ref.shape, 1)
        row = s * 128 + lax.broadcasted_iota(jnp.int32, b_ref.shape, 0)
        a_tile, b_tile = jnp.where(column < k, a_ref[...], 0), jnp.where(row < k, b_ref[...], 0)
        total_ref[...] += jnp.dot(a_tile, b_tile, preferred_element_type=jnp.float32)

        @pl.when(s == pl.num_programs(2) - 1)
        def _():
            out_ref[...] = total_ref[...].astype(out_ref.dtype)

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((m, n), a.dtype),
        grid=(pl.cdiv(m, 16), pl.cdiv(n, 128), pl.cdiv(k, 128)),
        in_specs=[
            pl.BlockSpec((16, 128), lambda i, j, s: (i, s)),
            pl.BlockSpec((128, 128), lambda i, j, s: (s, j)),
        ],
        out_specs=pl.BlockSpec((16, 128), lambda i, j, s: (i, j)),
        scratch_shapes=[pltpu.VMEM((16, 128), jnp.float32)],
    )(a, b)


def gated(x, gate, up):
    (m, k), (_, n) = x.shape, gate.shape
    tile_m, tile_n, tile_k = 512, 512, 128

    def load(ref, axis):
        position = pl.program_id(2) * tile_k + lax.broadcasted_iota(jnp.int32, ref.shape, axis)
        return jnp.where(position < k, ref[...], 0)

    def kernel(x_ref, gate_ref, up_ref, out_ref, gate_total, up_total):
        @pl.when(pl.program_id(2) == 0)
        def _():
            gate_total[...] = jnp.zeros_like(gate_total)
            up_total[...] = jnp.zeros_like(up_total)

        x_tile = load(x_ref, 1)
        gate_total[...] += x_tile @ load(gate_ref, 0)
        up_total[...] += x_tile @ load(up_ref, 0)

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            out_ref[...] = jax.nn.silu(gate_total[...]) * up_total[...]

    weight_spec = pl.BlockSpec((tile_k, tile_n), lambda i, j, s: (s, j))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((m, n), x.dtype),
        grid=(pl.cdiv(m, tile_m), pl.cdiv(n, tile_n), pl.cdiv(k, tile_k)),
        in_specs=[pl.BlockSpec((tile_m, tile_k), lambda i, j, s: (i, s)), weight_spec, weight_spec],
        out_specs=pl.BlockSpec((tile_m, tile_n), lambda i, j, s: (i, j)),
        scratch_shapes=[pltpu.VMEM((tile_m, tile_n), jnp.float32)] * 2,
    )(x, gate, up)


def _gated_arguments():
    """Weights at the scale that a model has, so that the products are near 1."""
    x, gate, up = normal((530, 601), (601, 550), (601, 550))
    return x, gate / 25, up / 25


_LARGE = [(2048, 4096), (4096, 2048), (4096, 2048)]

EXERCISES = {
    "14.1": Exercise(
        solution=[scale_and_add],
        why="The template cuts a tile of each extra array to match the product's, so the epilogue reads like "
        "the formula. The residual makes one trip, and the bare product none.",
        complete=zoo.gemm,
        checks=[
            agrees(
                lambda a, b, gain, residual: (a @ b) * gain + residual,
                "a product of 20 × 30 and 30 × 40",
                lambda: normal((20, 30), (30, 40), (1, 40), (20, 40)),
                "The gain scales the product alone.",
                grad=True,
            )
        ],
    ),
    "14.2": Exercise(
        solution=[linear],
        why="As in a transpose, there are two scales. The index map `(j, s)` finds the right tile of the "
        "weight, and `.T` turns it round on the chip. The output is `float32`, so it can be its own "
        "accumulator.",
        checks=[
            is_own_kernel([(256, 384), (512, 384)]),
            agrees(
                lambda x, weight: x @ weight.T,
                "x of 200 × 384 and a weight of 600 × 384",
                lambda: normal((200, 384), (600, 384)),
                "The grid's axes run along m, n and k. The weight's axes are n and k.",
            ),
            holds_at_most(400_000, [(4096, 4096)] * 2),
        ],
    ),
    "14.3": Exercise(
        solution=[small_matmul],
        why="Zero times NaN is NaN, so both factors need the mask. And a total that lives in the output is "
        "rounded to the output's type at every step, so it moves to `float32` scratch. A test on even sizes "
        "in `float32` sees neither bug.",
        checks=[
            is_own_kernel([(512, 512)] * 2),
            agrees(
                jnp.matmul,
                "a product of 20 × 300 and 300 × 200",
                lambda: normal((20, 300), (300, 200)),
                "k is ragged here. Is the padding of both factors masked?",
            ),
            agrees(
                jnp.matmul,
                "bfloat16 ones and k = 40,960",
                lambda: [np.ones(shape, jnp.bfloat16) for shape in [(16, 40_960), (40_960, 128)]],
                "The total stopped growing. Keep it in float32 scratch, and round it in the last step.",
            ),
            holds_at_most(1_000_000, [(4096, 4096)] * 2),
        ],
    ),
    "14.4": Exercise(
        solution=[gated],
        why="With output tiles of 512 × 512, each of the three inputs makes four trips, and the output one: "
        "419 MB. The room comes from `tile_k`, which has no effect on the traffic. Each tile of `x` serves "
        "two products, and neither product ever reaches main memory.",
        checks=[
            is_own_kernel(_LARGE),
            agrees(
                lambda x, gate, up: jax.nn.silu(x @ gate) * (x @ up),
                "m = 530, k = 601 and n = 550",
                _gated_arguments,
                "Zero both totals, mask all three inputs along k, and apply silu only to a finished total.",
            ),
            finishes_each_tile(_LARGE),
            holds_at_most(5_000_000, _LARGE),
            moves_at_most(430_000_000, _LARGE, "Use one launch, a larger output tile and a smaller tile_k."),
        ],
    ),
}
