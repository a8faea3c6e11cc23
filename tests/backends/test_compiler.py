"""Our compilers give what the grid runner gives."""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from tests.backends import random_kernels
from tests.backends.random_kernels import assert_same_on_both, on_both

SEEDS = range(int(os.environ.get("ZOO_RANDOM_KERNELS", "60")))


def in_one_kernel(fn, *args, ours="native"):
    def kernel(*refs):
        for ref, y in zip(refs[len(args) :], fn(*(ref[...] for ref in refs[: len(args)])), strict=True):
            ref[...] = y

    return on_both(zoo.pallas_call(kernel, jax.eval_shape(fn, *args)), *args, ours=ours)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_kernel(seed, compiler):
    call, arrays = random_kernels.launch(seed, masks_padding=compiler != "native")
    assert_same_on_both(call, *arrays, ours=compiler)


def all_pairs(values, dtype):
    return [
        np.array(operand).astype(dtype) for operand in zip(*itertools.product(values, repeat=2), strict=True)
    ]


FLOATS = [
    0.0,
    -0.0,
    0.5,
    -0.5,
    1,
    -1,
    1.5,
    2.5,
    -3.5,
    0.1,
    7,
    255.7,
    -129,
    65000,
    3e9,
    -3e9,
    np.inf,
    -np.inf,
    np.nan,
]
INTEGER_TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.filterwarnings("ignore:overflow")
def test_arithmetic_on_floats_is_exact(dtype, compiler):
    def fn(x, y):
        unary = [
            lax.neg,
            lax.abs,
            lax.sign,
            lax.floor,
            lax.ceil,
            lax.round,
            jnp.round,
            lax.sqrt,
            lax.is_finite,
        ]
        binary = [
            lax.add,
            lax.sub,
            lax.mul,
            lax.div,
            lax.rem,
            lax.max,
            lax.min,
            lax.lt,
            lax.ge,
            lax.eq,
            lax.ne,
        ]
        converted = [x.astype(name) for name in [*INTEGER_TYPES, "bool", "bfloat16", "float16", "float32"]]
        return [f(x) for f in unary] + [f(x, y) for f in binary] + converted

    for n, (ours, theirs) in enumerate(in_one_kernel(fn, *all_pairs(FLOATS, dtype), ours=compiler)):
        np.testing.assert_array_equal(ours, theirs, f"result {n}", strict=True)
        is_number = theirs == theirs
        if compiler != "native" and n in (14, 15):
            is_number &= theirs != 0  # the interpreter's maximum is NumPy's, to which 0 and -0 are alike
        np.testing.assert_array_equal(
            np.signbit(ours[is_number]), np.signbit(theirs[is_number]), f"result {n}"
        )


@pytest.mark.parametrize("dtype", INTEGER_TYPES)
def test_arithmetic_on_integers_is_exact_and_never_traps(dtype, compiler):
    def fn(x, y):
        unary = [
            jnp.negative,
            jnp.abs,
            lax.sign,
            lax.bitwise_not,
            lax.clz,
            lax.population_count,
            lambda x: x**3,
        ]
        binary = [
            lax.add,
            lax.mul,
            lax.div,
            lax.rem,
            jnp.floor_divide,
            jnp.remainder,
            lax.max,
            lax.min,
            lax.lt,
        ]
        binary += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
        converted = [x.astype(name) for name in [*INTEGER_TYPES, "bool", "float32", "float16"]]
        return [f(x) for f in unary] + [f(x, y) for f in binary] + converted

    ends = np.iinfo(dtype)
    values = [0, 1, -1, 2, -3, 7, 8, 15, 16, 31, 32, 100, ends.min, ends.max]
    for n, (ours, theirs) in enumerate(in_one_kernel(fn, *all_pairs(values, dtype), ours=compiler)):
        np.testing.assert_array_equal(ours, theirs, f"result {n}", strict=True)


def test_64_bit_types(compiler):
    def fn(x, n):
        return [
            jnp.exp(x),
            jax.nn.sigmoid(x),
            lax.erf(x),
            x @ x.T,
            x.sum(0),
            n * n // 3,
            n.astype(float),
            (x * 1e12).astype(int),
        ]

    with jax.enable_x64():
        x = np.random.default_rng(0).standard_normal((11, 20))
        for ours, theirs in in_one_kernel(fn, x, 10**9 * np.arange(-2, 3), ours=compiler):
            np.testing.assert_allclose(ours, theirs, rtol=1e-12, strict=True)


@pytest.mark.parametrize("turned", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        *[(1, 1, 1), (1, 700, 150), (5, 67, 70), (7, 45, 14), (8, 1024, 9), (70, 33, 1)],
        *[(13, 600, 35), (20, 130, 49), (9, 300, 18), (50, 1024, 300)],
    ],
    ids=str,
)
def test_products_of_every_layout(shape, turned):
    m, k, n = shape
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-4, 5, size).astype(np.float32) for size in [(m, k), (k, n), (m, n)])

    def kernel(a_ref, b_ref, c_ref, out_ref):
        x, y = (ref[...].T if flag else ref[...] for ref, flag in zip((a_ref, b_ref), turned, strict=True))
        out_ref[...] = c_ref[...]
        out_ref[...] += x @ y

    with zoo.config(target="native"):
        result = zoo.pallas_call(kernel, c)(a.T if turned[0] else a, b.T if turned[1] else b, c)
    np.testing.assert_array_equal(result, c + a @ b)


def test_a_product_may_overwrite_its_own_factor(compiler):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]
        out_ref[...] += out_ref[...] @ out_ref[...]

    x = np.random.default_rng(0).integers(-4, 5, (40, 40)).astype(np.float32)
    with zoo.config(target=compiler):
        np.testing.assert_array_equal(zoo.pallas_call(kernel, x)(x), x + x @ x)


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize(
    "block", [(12, 2, 20), (12, 4, 10), (12, 3, 20)], ids=["whole rows", "parts", "ragged"]
)
def test_an_accumulator_for_one_step_is_not_stored(steps, block):
    def kernel(a_ref, b_ref, out_ref, total_ref):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total_ref[...] = jnp.zeros_like(total_ref)

        total_ref[...] += a_ref[...] @ b_ref[...].reshape(k, -1)

        @pl.when(pl.program_id(2) == steps - 1)
        def _():
            out_ref[...] = (total_ref[...] + 1).reshape(block)

    random, k = np.random.default_rng(0), 600 // steps
    a, b = (random.integers(-4, 5, size).astype(np.float32) for size in [(12, 600), (600, 4, 20)])
    call = zoo.pallas_call(
        kernel,
        jnp.zeros((12, 4, 20)),
        grid=(pl.cdiv(4, block[1]), 20 // block[2], steps),
        in_specs=[
            pl.BlockSpec((12, k), lambda i, j, s: (0, s)),
            pl.BlockSpec((k, *block[1:]), lambda i, j, s: (s, i, j)),
        ],
        out_specs=pl.BlockSpec(block, lambda i, j, s: (0, i, j)),
        scratch_shapes=[pltpu.VMEM((12, block[1] * block[2]), jnp.float32)],
    )
    with zoo.config(target="native"):
        np.testing.assert_array_equal(call(a, b), np.tensordot(a, b, 1) + 1)
    assert ("total_ref" in str(zoo.source(call, a, b))) == (steps > 1)


def test_scratch_keeps_what_it_was_given_when_its_source_changes(compiler):
    def kernel(x_ref, out_ref, kept_ref):
        out_ref[...] = x_ref[...]
        kept_ref[...] = out_ref[...].T
        out_ref[...] = 2 * x_ref[...]
        out_ref[...] += kept_ref[...]

    x = jnp.arange(256.0).reshape(16, 16)
    with zoo.config(target=compiler):
        result = zoo.pallas_call(kernel, x, scratch_shapes=[pltpu.VMEM(x.shape, x.dtype)])(x)
    np.testing.assert_array_equal(result, 2 * x + x.T)


def test_a_long_sum_does_not_lose_its_small_terms():
    def kernel(x_ref, out_ref):
        out_ref[0] = x_ref[...].sum()

    with zoo.config(target="native"):
        total = zoo.pallas_call(kernel, jnp.zeros(1))(jnp.full(2**23, 0.1))
    np.testing.assert_allclose(total, 2**23 * 0.1, rtol=1e-5)


def test_one_array_may_be_both_aliased_and_plain(compiler):
    def kernel(_, x_ref, out_ref):
        out_ref[...] = x_ref[...] + 1

    same, before = pl.BlockSpec((2,), lambda i: i), pl.BlockSpec((2,), lambda i: jnp.maximum(i - 1, 0))
    x, specs = jnp.arange(6.0), {"in_specs": [same, before], "out_specs": same}
    call = zoo.pallas_call(kernel, x, grid=3, input_output_aliases={0: 0}, **specs)
    for ours, theirs in on_both(jax.jit(lambda x: call(y := 2 * x, y)), x, ours=compiler):
        np.testing.assert_array_equal(ours, theirs)
        np.testing.assert_array_equal(ours, [1, 3, 1, 3, 5, 7])


def test_a_loops_test_may_hold_several_reductions(compiler):
    def fn(x):
        def goes_on(carry):
            return (carry[1].sum(0)[0] < 100 * x.max(0)[0]) & (carry[0] < 20)

        return [lax.while_loop(goes_on, lambda carry: (carry[0] + 1, 2 * carry[1]), (0, x))[1]]

    ((ours, _),) = in_one_kernel(fn, jnp.ones((4, 8)), ours=compiler)
    np.testing.assert_array_equal(ours, 32)


def test_an_outputs_padding_lasts_while_its_block_stays(compiler):
    def kernel(out):
        out[...] = jnp.where(pl.program_id(0) % 2 == 0, 1, out[...] / out[...].sum())

    call = zoo.pallas_call(kernel, jnp.zeros(6), grid=4, out_specs=pl.BlockSpec((4,), lambda i: i // 2))
    for result in on_both(call, ours=compiler)[0]:
        np.testing.assert_array_equal(result, 0.25)


def test_a_long_chain_of_operations():
    def fn(x):
        for _ in range(200):
            x = -x.astype(jnp.bfloat16).astype(jnp.float32)
        return [x]

    ((ours, _),) = in_one_kernel(fn, jnp.arange(16.0))
    np.testing.assert_array_equal(ours, np.arange(16))


def test_a_start_too_large_for_int32_goes_to_the_end():
    ((ours, _),) = in_one_kernel(
        lambda x: [lax.dynamic_slice(x, [x[0] - 1], [2])], jnp.arange(8, dtype="uint32")
    )
    np.testing.assert_array_equal(ours, [6, 7])


def _shifting_carries(x):
    def step(_, carry):
        return jnp.int32(-7), carry[0], carry[2] + lax.div(carry[0], carry[1]) + lax.rem(carry[1], 2)

    return lax.fori_loop(0, 4, step, tuple(x[0, :3].astype(jnp.int32) + 3))[2][None]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: lax.broadcast_in_dim(x, (4, 3, 2), (2, 0)),
        lambda x: x**2.5 + 10.0**x + x % 3.0 + jnp.arctan2(1.0, x),
        lambda x: lax.switch(x[1, 3].astype(int) * 15, [lambda n=n: x + n for n in range(110)]),
        lambda x: lax.bitcast_convert_type(jnp.where(x > 3, np.uint32(0x15AE43FD).view("f4"), x), "u4") % 16,
        _shifting_carries,
        lambda x: jnp.where((x[0, 1] == 1) & (x > 3), x, 0),
    ],
    ids=[
        "unsorted broadcast",
        "constant arguments",
        "many branches",
        "awkward constant",
        "constant carry",
        "scalar mask",
    ],
)
def test_rare_forms(fn, compiler):
    ((ours, theirs),) = in_one_kernel(lambda x: [fn(x)], jnp.arange(8.0).reshape(2, 4), ours=compiler)
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
