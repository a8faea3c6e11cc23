"""Lesson 27: quantization."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

import zoo
from lessons.checks import computes_at_most, holds_at_most, is_own_kernel, moves_at_most
from lessons.exercises.trials import agrees, finishes_each_tile, normal
from lessons.grading import Challenge, Exercise, Wrong
from zoo.backends.kernel import equations


def unpack_kernel(bytes_ref, scales_ref, out_ref):
    both = bytes_ref[...].astype(jnp.int32)
    codes = jnp.concatenate([both & 15, both >> 4], axis=1)
    codes = jnp.where(codes >= 8, codes - 16, codes)
    out_ref[...] = codes.astype(jnp.float32) * scales_ref[...]


def _launch_unpack(kernel):
    def unpack(packed, scales):
        out = jax.ShapeDtypeStruct((len(packed), 2 * packed.shape[1]), jnp.float32)
        return zoo.pallas_call(kernel, out)(packed, scales)

    return unpack


def _unpacks(least, advice):
    codes = np.random.default_rng(0).integers(least, 8, size=(9, 64), dtype=np.int8)
    first, second = np.split(codes.view(np.uint8) % 16, 2, axis=1)
    return agrees(
        lambda _, scales: codes * scales,
        f"codes from {least} to 7",
        lambda: [first + 16 * second, *normal((9, 1))],
        advice,
    )


def quantize_rows(x):
    def kernel(x_ref, codes_ref, scales_ref):
        x = x_ref[...]
        scales = jnp.abs(x).max(axis=1, keepdims=True) / 127
        codes_ref[...] = jnp.round(x / jnp.where(scales == 0, 1, scales)).astype(jnp.int8)
        scales_ref[...] = scales

    rows, width = x.shape
    tile, column = pl.BlockSpec((64, width), lambda i: (i, 0)), pl.BlockSpec((64, 1), lambda i: (i, 0))
    return zoo.pallas_call(
        kernel,
        (jax.ShapeDtypeStruct(x.shape, jnp.int8), jax.ShapeDtypeStruct((rows, 1), jnp.float32)),
        grid=(pl.cdiv(rows, 64),),
        in_specs=[tile],
        out_specs=(tile, column),
    )(x)


def _quantize_rows(x):
    rounded = zoo.reference.quantize(x)
    return rounded.values, rounded.scales


def _rounds(what, rows, advice, has_zeros=False):
    def make():
        """Rows whose quotients are never near a half, where two right answers could round differently."""
        rng = np.random.default_rng(0)
        steps = rng.integers(-126, 127, size=(rows, 70)) + rng.uniform(-0.4, 0.4, (rows, 70))
        steps[np.arange(rows), rng.integers(70, size=rows)] = rng.choice([-127, 127], rows)
        steps[3] *= not has_zeros
        return [np.float32(steps * rng.uniform(0.001, 2, (rows, 1)))]

    return agrees(_quantize_rows, what, make, advice)


def integer_kernel(x_ref, w_ref, x_scales_ref, w_scales_ref, out_ref):
    total = jnp.dot(x_ref[...], w_ref[...].T, preferred_element_type=jnp.int32)
    out_ref[...] = total.astype(jnp.float32) * x_scales_ref[...] * w_scales_ref[...]


def _launch_integer(kernel):
    return lambda x, w, *scales: zoo.pallas_call(kernel, jax.ShapeDtypeStruct((len(x), len(w)), jnp.float32))(
        x, w, *scales
    )


def _codes_and_scales():
    rng = np.random.default_rng(0)
    return [rng.integers(-127, 128, (rows, 200), np.int8) for rows in (5, 12)] + normal((5, 1), (1, 12))


def _multiplies_codes(answer):
    program = jax.make_jaxpr(answer)(*_codes_and_scales()).jaxpr
    products = [e for e in equations(program) if e.primitive.name == "dot_general"]
    if not products or any(x.aval.dtype != jnp.int8 for e in products for x in e.invars):
        raise Wrong("The values are right, but there is no matmul of int8 by int8. Convert after the sum.")
    return "multiplies int8 by int8"


def _dequantize_first(x, pairs, scales, zeros):
    groups, _, outputs = pairs.shape

    def dequantize_kernel(pairs_ref, scales_ref, zeros_ref, w_ref):
        both = pairs_ref[...].astype(jnp.int32)
        codes = jnp.concatenate([both & 15, both >> 4]).astype(jnp.float32)
        w_ref[...] = (codes - zeros_ref[...].astype(jnp.float32)) * scales_ref[...]

    def matmul_kernel(x_ref, w_ref, out_ref):
        out_ref[...] = x_ref[...] @ w_ref[...]

    w = zoo.pallas_call(
        dequantize_kernel,
        jax.ShapeDtypeStruct((32 * groups, outputs), jnp.float32),
        grid=(groups, pl.cdiv(outputs, 512)),
        in_specs=[pl.BlockSpec((None, rows, 512), lambda g, j: (g, 0, j)) for rows in (16, 1, 1)],
        out_specs=pl.BlockSpec((32, 512), lambda g, j: (g, j)),
    )(pairs, scales, zeros)
    return zoo.pallas_call(
        matmul_kernel,
        jax.ShapeDtypeStruct((len(x), outputs), jnp.float32),
        grid=(pl.cdiv(outputs, 512),),
        in_specs=[pl.BlockSpec(x.shape, lambda j: (0, 0)), pl.BlockSpec((len(w), 512), lambda j: (0, j))],
        out_specs=pl.BlockSpec((len(x), 512), lambda j: (0, j)),
    )(x, w)


def decode_linear(x, pairs, scales, zeros):
    groups, _, outputs = pairs.shape

    def kernel(x_ref, pairs_ref, scales_ref, zeros_ref, out_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            out_ref[...] = jnp.zeros(out_ref.shape, jnp.float32)

        x, both = x_ref[...], pairs_ref[...].astype(jnp.int32)
        sums = x[:, :16] @ (both & 15).astype(jnp.float32) + x[:, 16:] @ (both >> 4).astype(jnp.float32)
        sums -= x.sum(axis=1, keepdims=True) * zeros_ref[...].astype(jnp.float32)
        out_ref[...] += sums * scales_ref[...]

    one_group = [pl.BlockSpec((None, rows, 512), lambda j, g: (g, 0, j)) for rows in (16, 1, 1)]
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((len(x), outputs), jnp.float32),
        grid=(pl.cdiv(outputs, 512), groups),
        in_specs=[pl.BlockSpec((len(x), 32), lambda j, g: (0, g)), *one_group],
        out_specs=pl.BlockSpec((len(x), 512), lambda j, g: (0, j)),
    )(x, pairs, scales, zeros)


def _weight(pairs, scales, zeros):
    return zoo.Quantized(pairs, scales, zeros, 32 * len(pairs))


def _decode_arguments(tokens, groups, outputs, highest_zero=15):
    rng = np.random.default_rng(0)
    return [
        rng.standard_normal((tokens, 32 * groups), np.float32),
        rng.integers(256, size=(groups, 16, outputs), dtype=np.uint8),
        np.float32(rng.uniform(0.01, 0.1, (groups, 1, outputs))),
        rng.integers(highest_zero + 1, size=(groups, 1, outputs), dtype=np.uint8),
    ]


def _decodes(what, advice, *, tokens=1, groups=1, outputs=4096, highest_zero=15):
    return agrees(
        lambda x, *parts: zoo.reference.quantized_linear(x, _weight(*parts)),
        what,
        lambda: _decode_arguments(tokens, groups, outputs, highest_zero),
        advice,
    )


def _on_bytes(check):
    """A check of shapes alone passes float32 arrays, and two of these arguments are uint8."""
    return lambda answer: check(
        lambda x, pairs, scales, zeros: answer(x, pairs.astype(jnp.uint8), scales, zeros.astype(jnp.uint8))
    )


_ROWS = [(4096, 1536)]
_GROUPS, _OUTPUTS = 128, 14336
_DECODE = [(1, 32 * _GROUPS), *[(_GROUPS, rows, _OUTPUTS) for rows in (16, 1, 1)]]

EXERCISES = {
    "27.1": Exercise(
        solution=[unpack_kernel],
        why="A mask picks the high bits but leaves them 16 times too large, so they need a shift. And four "
        "bits taken out of a byte do not bring their sign along. Formats differ in just such details, so "
        "test an unpacker on every code.",
        complete=_launch_unpack,
        checks=[
            _unpacks(0, "The high four bits must be shifted down. The bits of 0 to 7 stand for themselves."),
            _unpacks(-8, "The bits of 8 to 15 stand for -8 to -1, in both halves."),
        ],
    ),
    "27.2": Exercise(
        solution=[quantize_rows],
        why="With whole rows on the chip, the maximum and the rounding share one read. Cutting the fraction "
        "off, in place of rounding, would double the error and pull every value towards zero.",
        checks=[
            is_own_kernel(_ROWS),
            _rounds(
                "512 rows", 512, "A scale is the row's largest size over 127. Round to the nearest code."
            ),
            _rounds("150 rows", 150, "The last tile is ragged. Round the grid up with `pl.cdiv`."),
            _rounds("a row of zeros", 150, "Its codes and its scale should all be 0.", has_zeros=True),
            holds_at_most(2_000_000, _ROWS),
            moves_at_most(32_000_000, _ROWS, "Find the scales and the codes in the same launch."),
        ],
    ),
    "27.3": Exercise(
        solution=[integer_kernel],
        why="The sum in int32 is exact, for rows of up to 133,000 inputs. The catch is in the model: "
        "activations have far worse outliers than weights, so rounding them does more harm.",
        complete=_launch_integer,
        checks=[
            agrees(
                lambda x, w, x_scales, w_scales: (x * x_scales) @ (w.T * w_scales),
                "5 tokens and 12 outputs",
                _codes_and_scales,
                "Sum in int32, and then apply both scales.",
            ),
            _multiplies_codes,
        ],
    ),
    "27.4": Exercise(
        solution=[decode_linear],
        why="Three things were wasted. The float matrix made a trip to memory and back, which is over ten "
        "times the bytes of the codes. Each weight was shifted and scaled, though its whole group shares "
        "those two numbers: Σ x · scale · (code − zero) = scale · (Σ x · code − zero · Σ x). And joining the "
        "two halves stored a tile of codes, only to read it again. With a product for each half, a code goes "
        "from its byte to the sum without leaving the registers. No count of ours sees that last gain, so "
        "read `zoo.source` and ask the clock as well. The zoo's kernel takes both halves from one load.",
        checks=[
            _on_bytes(is_own_kernel(_DECODE)),
            _decodes(
                "one group, and zero points of 0",
                "The low four bits meet the group's first 16 inputs, and the high four its last 16. "
                "Scale the sum.",
                highest_zero=0,
            ),
            _decodes(
                "one group",
                "Every code has the zero point subtracted, so the sum loses `zero` times the sum of the "
                "group's inputs. Convert before you subtract: uint8 has no negative numbers.",
            ),
            _decodes(
                "five groups",
                "Each group has its own inputs, scale and zero point. Start the total at the first group "
                "only, and add every group to it.",
                groups=5,
            ),
            _decodes("700 outputs", "Round the grid up with `pl.cdiv`.", groups=5, outputs=700),
            _decodes("three tokens", "Each token has its own sums.", tokens=3, groups=5, outputs=700),
            _on_bytes(finishes_each_tile(_DECODE)),
        ],
        challenge=Challenge(
            start=_dequantize_first,
            peer=lambda x, *parts: zoo.quantized_linear(x, _weight(*parts)),
            arguments=lambda: _decode_arguments(1, _GROUPS, _OUTPUTS),
            flops=2 * 32 * _GROUPS * _OUTPUTS,
            budgets=[
                _on_bytes(
                    moves_at_most(
                        50_000_000, _DECODE, "Multiply in the kernel that unpacks, and store no floats."
                    )
                ),
                _on_bytes(
                    computes_at_most(
                        150_000_000,
                        _DECODE,
                        "The product alone takes 2 FLOPs for each weight. Apply a group's scale and zero "
                        "point to its sum, and not to each of its weights.",
                    )
                ),
                _on_bytes(holds_at_most(2_000_000, _DECODE)),
            ],
        ),
    ),
}
