"""Maths functions in a native kernel are accurate, and treat special values as JAX does."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

import zoo
from zoo.backends.cpu import maths

# The bound in ulp (units in the last place of a float32), the float64 reference, and where to sample densely.
TABLE = {
    # Written in maths.py
    "exp": (1.5, np.exp, (-88, 89)),
    "exp2": (1.5, np.exp2, (-127, 129)),
    "expm1": (2.5, np.expm1, (-20, 89)),
    "log": (1.5, np.log, (0, 4)),
    "log1p": (2, np.log1p, (-1, 4)),
    "tanh": (3.5, np.tanh, (-10, 10)),
    "logistic": (3, lambda x: 1 / (1 + np.exp(-x)), (-88, 20)),
    "erf": (4.5, np.vectorize(math.erf), (-5, 5)),
    "erfc": (3.5, np.vectorize(math.erfc), (-4, 10)),
    # From the hardware
    "sqrt": (0.5, np.sqrt, (0, 4)),
    "rsqrt": (1.5, lambda x: 1 / np.sqrt(x), (0, 4)),
    # From the C library
    "sin": (2, np.sin, (-100, 100)),
    "cos": (2, np.cos, (-100, 100)),
    "tan": (4, np.tan, (-100, 100)),
    "asin": (4, np.arcsin, (-1, 1)),
    "acos": (4, np.arccos, (-1, 1)),
    "atan": (4, np.arctan, (-10, 10)),
    "atan2": (4, np.arctan2, (-10, 10)),
    "sinh": (4, np.sinh, (-90, 90)),
    "cosh": (4, np.cosh, (-90, 90)),
    "asinh": (4, np.arcsinh, (-10, 10)),
    "acosh": (4, np.arccosh, (1, 10)),
    "atanh": (4, np.arctanh, (-1, 1)),
    "cbrt": (4, np.cbrt, (-10, 10)),
    "pow": (2, np.power, (0, 30)),
}
BINARY = {"atan2", "pow"}
TINY = float(np.finfo(np.float32).tiny)  # the smallest normal number
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2, -2, 200, -200, 1e30, -1e30])
# The last argument with a normal result and the first without, at both ends of exp and exp2.
THRESHOLDS = np.float32([88.72283, 88.72284, -87.33654, -87.33655, 127.99999, 128, -126, -126.00001])
CONVERSIONS = {
    "float16": (np.float16, maths.half_to_float, maths.float_to_half),
    "bfloat16": (jnp.bfloat16, maths.bfloat_to_float, maths.float_to_bfloat),
}

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")  # NumPy, on NaN and inf


def in_kernel(name, *args):
    def kernel(*refs):
        refs[-1][...] = getattr(lax, name)(*(ref[...] for ref in refs[:-1]))

    size = len(args[0])
    block = pl.BlockSpec((min(size, 1024),), lambda i: (i,))
    with zoo.config(target="native"):
        call = zoo.pallas_call(
            kernel,
            ShapeDtypeStruct((size,), jnp.float32),
            grid=(pl.cdiv(size, 1024),),
            in_specs=[block] * len(args),
            out_specs=block,
        )
        return np.asarray(call(*args))


def unfused(name, x):
    """One operation at a time, as on a CPU without fused multiply-adds."""
    return np.asarray(jax.vmap(maths.FUNCTIONS[name])(x))


def arguments(name):
    """Points in the function's interval, near zero, near one and of every magnitude. None is subnormal."""
    rng, count = np.random.default_rng(0), 2**15

    def sample():
        parts = [
            rng.uniform(*TABLE[name][2], count),
            rng.uniform(-1.5, 1.5, count),
            1 + rng.normal(size=count) * 2 ** rng.uniform(-24, 0, count),
            rng.choice([-1, 1], count) * 2 ** rng.uniform(-126, 127.99, count),
        ]
        x = np.concatenate(parts).astype(np.float32)
        x[: len(THRESHOLDS)] = THRESHOLDS
        return x

    return [sample() for _ in range(1 + (name in BINARY))]


def ulp_errors(got, exact):
    unit = np.ldexp(1.0, np.frexp(np.maximum(abs(exact), TINY))[1] - 24)
    errors = np.nan_to_num(abs(got - exact) / unit, nan=np.inf, posinf=np.inf)
    overflowed = np.isinf(got) & (got == exact.astype(np.float32))
    flushed = (got == 0) & (abs(exact) < TINY)
    return np.where(overflowed | flushed | (np.isnan(got) & np.isnan(exact)), 0, errors)


def assert_same(got, expected):
    """Equal, with the sign of a zero. Any NaN stands for any other."""
    got, expected = np.asarray(got, np.float32), np.asarray(expected, np.float32)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


def runs(names):
    """Every function in a kernel, and those of maths.py unfused too."""
    cases = [(in_kernel, name) for name in names]
    return pytest.mark.parametrize("run, name", cases + [(unfused, n) for n in names if n in maths.FUNCTIONS])


@runs(TABLE)
def test_error_is_within_the_bound(run, name):
    bound, reference, _ = TABLE[name]
    args = arguments(name)
    errors = ulp_errors(run(name, *args), reference(*(x.astype(np.float64) for x in args)))
    worst = errors.argmax()
    assert errors[worst] <= bound, f"{errors[worst]:.2f} ulp at {[float(x[worst]) for x in args]}"


def run_on(run, name, *values):
    """Repeat the values to the length of `arguments`, so that eager operations are compiled only once."""
    return run(name, *(np.resize(x, 2**17) for x in values))[: len(values[0])]


@runs(TABLE)
def test_special_values_are_those_of_jax(run, name):
    args = [x.ravel() for x in np.meshgrid(SPECIAL, SPECIAL)] if name in BINARY else [SPECIAL]
    got, expected = run_on(run, name, *args), np.asarray(getattr(lax, name)(*args))
    exact = ~np.isfinite(expected) | np.isin(abs(expected), [0, 1])
    assert_same(got[exact], expected[exact])
    np.testing.assert_allclose(got, expected, rtol=1e-5)


@runs(["exp2"])
def test_powers_of_two_are_exact(run, name):
    n = np.arange(-126, 128)
    assert_same(run_on(run, name, n.astype(np.float32)), 2.0**n)


@runs(["tanh", "erf", "logistic"])
def test_limits_are_reached_and_never_passed(run, name):
    y = run(name, np.linspace(-100, 100, 2**17, dtype=np.float32))
    assert (y.min(), y.max()) == (0 if name == "logistic" else -1, 1)


@pytest.mark.parametrize("name", CONVERSIONS)
def test_every_16_bit_float_widens_exactly(name):
    dtype, widen, _ = CONVERSIONS[name]
    bits = np.arange(2**16).astype(np.uint16)
    assert_same(jax.jit(jax.vmap(widen))(bits), bits.view(dtype))


@pytest.mark.parametrize("name", CONVERSIONS)
def test_narrowing_rounds_to_nearest_even(name):
    dtype, _, narrow = CONVERSIONS[name]
    values = np.arange(2**16).astype(np.uint16).view(dtype).astype(np.float64)
    unbounded = np.where(np.isinf(values), np.sign(values) * 2.0 ** jnp.finfo(dtype).maxexp, values)
    halfway = ((unbounded[:-1] + unbounded[1:]) / 2).astype(np.float32)
    neighbours = [np.nextafter(halfway, np.float32(end)) for end in (-np.inf, np.inf)]
    nans = np.uint32([0x7F800001, 0xFF800001, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)  # easily rounded away
    anything = np.random.default_rng(0).integers(2**32, size=2**16, dtype=np.uint32).view(np.float32)
    x = np.concatenate([values.astype(np.float32), halfway, *neighbours, nans, anything])
    assert_same(np.asarray(jax.jit(jax.vmap(narrow))(x)).view(dtype), x.astype(dtype))


def test_nothing_traces_to_64_bits():
    calls = [(function, np.float32(1)) for function in maths.FUNCTIONS.values()]
    for _, widen, narrow in CONVERSIONS.values():
        calls += [(widen, np.uint16(1)), (narrow, np.float32(1))]
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"):
        for function, x in calls:
            equations = jax.make_jaxpr(function)(x).eqns
            dtypes = {v.aval.dtype.name for e in equations for v in (*e.invars, *e.outvars)}
            assert dtypes <= {"float32", "int32", "uint16", "bool"}, function.__name__
