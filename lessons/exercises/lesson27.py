"""Lesson 27: quantization."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

import zoo
from lessons.checks import holds_at_most, is_own_kernel, moves_at_most
from lessons.exercises.trials import agrees, normal
from lessons.grading import Exercise, Wrong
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


def _clear_of_ties():
    """Rows whose quotients are never near a half, where two right answers could round differently."""
    rng = np.random.default_rng(0)
    steps = rng.integers(-126, 127, size=(150, 70)) + rng.uniform(-0.4, 0.4, (150, 70))
    steps[np.arange(150), rng.integers(70, size=150)] = rng.choice([-127, 127], 150)
    steps[3] = 0
    return [np.float32(steps * rng.uniform(0.001, 2, (150, 1)))]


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


_ROWS = [(4096, 1536)]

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
            agrees(
                _quantize_rows,
                "150 rows, one of them zeros",
                _clear_of_ties,
                "A scale is the row's largest size over 127. Round to the nearest code.",
            ),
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
}
