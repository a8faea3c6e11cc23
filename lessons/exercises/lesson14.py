"""Lesson 14: tiled matmul, templates and epilogues."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from lessons.checks import computes_at_most, holds_at_most, is_own_kernel, moves_at_most
from lessons.exercises.trials import agrees, finishes_each_tile, normal
from lessons.grading import Exercise
from lessons.speed import Challenge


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


def best_score(a, b):
    (m, k), (_, n) = a.shape, b.shape
    tile_m, tile_n, tile_k = 512, 512, 256

    def load(ref, axis):
        position = pl.program_id(2) * tile_k + lax.broadcasted_iota(jnp.int32, ref.shape, axis)
        return jnp.where(position < k, ref[...], 0)

    def kernel(a_ref, b_ref, out_ref, total_ref):
        j, s = pl.program_id(1), pl.program_id(2)

        @pl.when((j == 0) & (s == 0))
        def _():
            out_ref[...] = jnp.full_like(out_ref, -jnp.inf)

        @pl.when(s == 0)
        def _():
            total_ref[...] = jnp.zeros_like(total_ref)

        total_ref[...] += load(a_ref, 1) @ load(b_ref, 0)

        @pl.when(s == pl.num_programs(2) - 1)
        def _():
            column = j * tile_n + lax.broadcasted_iota(jnp.int32, total_ref.shape, 1)
            scores = jnp.where(column < n, total_ref[...], -jnp.inf)
            out_ref[...] = jnp.maximum(out_ref[...], scores.max(axis=1, keepdims=True))

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((m, 1), a.dtype),
        grid=(pl.cdiv(m, tile_m), pl.cdiv(n, tile_n), pl.cdiv(k, tile_k)),
        in_specs=[
            pl.BlockSpec((tile_m, tile_k), lambda i, j, s: (i, s)),
            pl.BlockSpec((tile_k, tile_n), lambda i, j, s: (s, j)),
        ],
        out_specs=pl.BlockSpec((tile_m, 1), lambda i, j, s: (i, 0)),
        scratch_shapes=[pltpu.VMEM((tile_m, tile_n), jnp.float32)],
    )(a, b)


def _slow_gelu_layer(a, b, bias):
    (m, k), (_, n) = a.shape, b.shape
    tile_m, tile_n, tile_k = 16, 16, 16

    def kernel(a_ref, b_ref, bias_ref, out_ref, total_ref):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total_ref[...] = jnp.zeros_like(total_ref)

        total_ref[...] += a_ref[...] @ b_ref[...]
        out_ref[...] = jax.nn.gelu(total_ref[...] + bias_ref[...])

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((m, n), a.dtype),
        grid=(m // tile_m, n // tile_n, k // tile_k),
        in_specs=[
            pl.BlockSpec((tile_m, tile_k), lambda i, j, s: (i, s)),
            pl.BlockSpec((tile_k, tile_n), lambda i, j, s: (s, j)),
            pl.BlockSpec((1, tile_n), lambda i, j, s: (0, j)),
        ],
        out_specs=pl.BlockSpec((tile_m, tile_n), lambda i, j, s: (i, j)),
        scratch_shapes=[pltpu.VMEM((tile_m, tile_n), jnp.float32)],
    )(a, b, bias)


def gelu_layer(a, b, bias):
    (m, k), (_, n) = a.shape, b.shape
    tile_m, tile_n, tile_k = 256, 256, 256

    def kernel(a_ref, b_ref, bias_ref, out_ref, total_ref):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total_ref[...] = jnp.zeros_like(total_ref)

        total_ref[...] += a_ref[...] @ b_ref[...]

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            out_ref[...] = jax.nn.gelu(total_ref[...] + bias_ref[...])

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((m, n), a.dtype),
        grid=(m // tile_m, n // tile_n, k // tile_k),
        in_specs=[
            pl.BlockSpec((tile_m, tile_k), lambda i, j, s: (i, s)),
            pl.BlockSpec((tile_k, tile_n), lambda i, j, s: (s, j)),
            pl.BlockSpec((1, tile_n), lambda i, j, s: (0, j)),
        ],
        out_specs=pl.BlockSpec((tile_m, tile_n), lambda i, j, s: (i, j)),
        scratch_shapes=[pltpu.VMEM((tile_m, tile_n), jnp.float32)],
    )(a, b, bias)


def _trial(reference, advice, m=512, k=512, n=512, *, weights=1, last="", negative=False):
    """A trial of `a` and `weights` matrices like `b`. Along each axis in `last`, only their last 32 count."""

    def make():
        a, *others = normal((m, k), *[(k, n)] * weights)
        for b in others:
            b[: k - 32 if "k" in last else 0] = b[:, : n - 32 if "n" in last else 0] = 0
        return (abs(a), -abs(others[0])) if negative else (a, *(b / 25 for b in others))

    zeros = f", and zeros but for the last 32 along {' and '.join(last)}" if last else ""
    return agrees(reference, f"m = {m}, k = {k}, n = {n}{zeros}{', all scores < 0' * negative}", make, advice)


_plain = partial(_trial, jnp.matmul)
_gated = partial(_trial, lambda x, gate, up: jax.nn.silu(x @ gate) * (x @ up), weights=2)
_best = partial(_trial, lambda a, b: (a @ b).max(axis=1, keepdims=True), n=1024)


def _transposed(what, advice, *shapes):
    return agrees(lambda x, weight: x @ weight.T, what, lambda: normal(*shapes), advice)


def _partial_products_that_cancel():
    """The first 128 terms add up to 8,129, which bfloat16 cannot hold, and the other 128 to -8,128."""
    column = np.float32([1] + [64] * 127 + [0] + [-64] * 127)
    return np.ones((16, 256), jnp.bfloat16), np.tile(column[:, None], 128).astype(jnp.bfloat16)


_LARGE = [(2048, 4096), (4096, 2048), (4096, 2048)]
_SEARCH = [(4096, 256), (256, 8192)]
_LAYER = [(1024, 1024), (1024, 1024), (1, 1024)]
_ROUND_UP = "Some of the output has no step. Round the grid up with pl.cdiv."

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
            _transposed("one step", "Look at the shapes of your tiles.", (128, 128), (256, 128)),
            _transposed("several steps", "The weight's axes are n and k.", (200, 384), (600, 384)),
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
            _plain("This is one step. Zero the total, add the product, and store the total.", 16, 128, 128),
            _plain("k has three steps. Zero the total only in the first, and add to it in each.", 32, 384),
            _plain(_ROUND_UP, 20, 128, 200),
            _plain("Does the last tile of k get a step? Is the padding of both factors masked?", 20, 300),
            agrees(
                jnp.matmul,
                "bfloat16 ones and k = 40,960",
                lambda: [np.ones(shape, jnp.bfloat16) for shape in [(16, 40_960), (40_960, 128)]],
                "The total stopped growing. Keep it in float32 scratch, and round it in the last step.",
            ),
            agrees(
                jnp.matmul,
                "two large bfloat16 partial products that nearly cancel",
                _partial_products_that_cancel,
                "A partial product was rounded to bfloat16. Keep preferred_element_type=jnp.float32.",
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
            _gated("silu applies to the product with gate alone. Are both totals zeroed first?", last="k"),
            _gated("Add every partial product to its total, and apply silu only to a finished total."),
            _gated("Round the grid up. Both weights follow the output's column of tiles.", m=530, n=550),
            _gated("k is ragged. Round its steps up, and mask all three inputs with jnp.where.", k=601),
            finishes_each_tile(_LARGE),
            holds_at_most(5_000_000, _LARGE),
            moves_at_most(430_000_000, _LARGE, "Use one launch, a larger output tile and a smaller tile_k."),
        ],
    ),
    "14.5": Exercise(
        solution=[best_score],
        why="There are two reductions, one inside the other, and each has its own start. The sum along $k$ "
        "starts again for every tile of the product. The maximum along $n$ starts once for a row of tiles, "
        "and takes in only finished sums. Both axes are combined, so both are masked, each with its own "
        "identity. Attention, in lesson 20, reduces its scores on the chip in the same way.",
        checks=[
            is_own_kernel(_SEARCH),
            _best("Store each row's largest. Are the total and the maximum both set first?", last="kn"),
            _best("A score is a sum over all of k. Take the maximum only of a finished total.", last="n"),
            _best("Along n, the total starts again for each tile, but the maximum must carry on."),
            _best("Start the maximum at -inf.", negative=True),
            _best(_ROUND_UP, m=530),
            _best("k is ragged. Round its steps up, and mask both factors with jnp.where.", k=601),
            _best("n needs a last step, a mask, and a fill that loses to any score.", n=2100, negative=True),
            finishes_each_tile(_SEARCH),
            holds_at_most(3_000_000, [(4096, 65_536), (65_536, 8192)]),
            moves_at_most(200_000_000, _SEARCH, "Keep the product on the chip, in large tiles."),
        ],
    ),
    "14.6": Exercise(
        solution=[gelu_layer],
        why="With output tiles of 16 × 16, each input makes 64 trips, and with 256 × 256 it makes 4. The "
        "start also runs its epilogue in all 64 steps along $k$. That gives the right answer, because the "
        "last step overwrites the others, but 63 of every 64 GELUs are thrown away. A longer `tile_k` makes "
        "that waste smaller, and `pl.when` ends it. Once the kernel is compute-bound, larger tiles gain "
        "little more.",
        checks=[
            is_own_kernel(_LAYER),
            agrees(
                lambda a, b, bias: jax.nn.gelu(a @ b + bias),
                "m = 512, k = 1536 and n = 1024",
                lambda: normal((512, 1536), (1536, 1024), (1, 1024)),
                "Apply the bias and the GELU in the last step along k. Do your tile sizes divide 512?",
            ),
            finishes_each_tile(_LAYER),
        ],
        challenge=Challenge(
            start=_slow_gelu_layer,
            peer=zoo.gemm(lambda product, bias: jax.nn.gelu(product + bias)),
            arguments=lambda: normal(*_LAYER),
            flops=2 * 1024**3,
            budgets=[
                moves_at_most(72_000_000, _LAYER, "Which tile sizes are in the formula for the traffic?"),
                computes_at_most(2_224_500_000, _LAYER, "How often is each element's GELU computed?"),
                holds_at_most(5_000_000, _LAYER),
            ],
        ),
    ),
}
