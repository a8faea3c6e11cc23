"""Maths functions made of additions, multiplications and bit operations.

A CPU has no instruction for `exp`, and the C library's takes one number at a time. So the compiler traces
these functions on a float32 scalar, and inlines them on vectors. They have no branches and no tables: each
reduces its argument to a short interval, evaluates a polynomial there, and selects the special values last.

They run with subnormals flushed to zero, and are accurate with or without fused multiply-adds. The order of
the additions matters. `jax.jit` is free to fold `(x + c) - c` into `x`, so call them eagerly to try them.
"""

import math
from collections.abc import Callable

import numpy as np
from jax import Array, lax

# Coefficients, lowest power first. Each set minimizes the worst relative error of its function: weighted
# least squares on 600 Chebyshev points (Lawson's algorithm), fitted again after each is rounded to float32.
EXP = (1.0, 0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646)
EXP2 = (1.0, 0.6931472, 0.24022648, 0.0555036, 0.009618506, 0.0013390806, 0.00015326461)
LOG = (-0.4999999, 0.33333948, -0.25001782, 0.19962151, -0.16570109, 0.14916925, -0.1430936, 0.087394305)
ERF = (1.1283792, 0.34221905, 0.08048502, 0.012578019, 0.001473296,
       8.6081185e-05, 2.718096e-05, -1.8748132e-06, 2.3345855e-07)  # fmt: skip
ERFC = (0.5539568, -1.478969, 1.629685, -0.63452685, -0.46552292,
        0.41594413, 0.27459827, -0.2157334, -0.20949742)  # fmt: skip

LN2 = math.log(2)
LN2_HIGH = 355 / 512  # ln 2 to nine bits, so that its product with an exponent is exact
ROUND = 1.5 * 2**23  # floats of this size are whole numbers, so adding it rounds to one, held in the low bits
SIGN = -(2**31)  # the sign bit, as an int32


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.int32)


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, np.float32)


def _where(condition: Array, a: Array | float, b: Array | float) -> Array:
    """`jnp.where` for float32, which is quicker to trace."""
    return lax.select(condition, *(np.float32(v) if isinstance(v, float) else v for v in (a, b)))


def _clamp(x: Array, low: float, high: float) -> Array:
    """Two instructions. A NaN fails both comparisons, and so passes through."""
    x = _where(x < low, low, x)
    return _where(x > high, high, x)


def _polynomial(x: Array, coefficients: tuple[float, ...]) -> Array:
    """Horner's rule: one multiply-add for each power."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _reduce(x: Array, bias: int) -> tuple[Array, Array]:
    """Write x as n ln 2 + r with |r| <= ln 2 / 2. Return n + bias in a float's exponent field, and r.

    ln 2 is subtracted in two parts (Cody and Waite's method), so that r keeps its low bits.
    """
    rounded = x * (1 / LN2) + (ROUND + bias)
    n = rounded - (ROUND + bias)
    return _bits(rounded) << 23, x - n * LN2_HIGH - n * (LN2 - LN2_HIGH)


def _expm1_reduced(r: Array) -> Array:
    """e^r - 1, for |r| <= ln 2 / 2."""
    return r * _polynomial(r, EXP)


def exp(x: Array) -> Array:
    """e^x = 2^n e^r, and multiplying by 2^n is adding n to the exponent field."""
    exponent, r = _reduce(x, bias=0)
    y = _float(_bits(_expm1_reduced(r) + 1.0) + exponent)
    return _where(x <= 88.72283, _where(x < -87.33654, 0.0, y), x + math.inf)


def exp2(x: Array) -> Array:
    """2^x = 2^n 2^r, where n is the nearest whole number. r is exact, and so is 2^n."""
    rounded = x + ROUND
    y = _float(_bits(_polynomial(x - (rounded - ROUND), EXP2)) + (_bits(rounded) << 23))
    return _where(x < 128.0, _where(x < -126.0, 0.0, y), x + math.inf)


def expm1(x: Array) -> Array:
    """e^x - 1 = 2^n (e^r - 1) + (2^n - 1), which loses no digits near zero, where n is 0."""
    exponent, r = _reduce(_clamp(x, -20.0, 89.0), bias=126)
    half = _float(exponent)  # 2^(n - 1), because n may be 128 and 2^128 is not a float32
    return _where(abs(x) < 2.0**-25, x, (half * _expm1_reduced(r) + (half - 0.5)) * 2.0)


def logistic(x: Array) -> Array:
    """1 / (1 + e^-x). At the ends of the clamp 2^n is 0 and infinity, so the limits need no selects."""
    exponent, r = _reduce(_clamp(-x, -88.0, 89.0), bias=127)
    return 1.0 / (_float(exponent) * (_expm1_reduced(r) + 1.0) + 1.0)


def tanh(x: Array) -> Array:
    """tanh |x| = t / (t + 2), where t = e^2|x| - 1 is found as in `expm1`. The sign is copied from x."""
    size = _where(abs(x) > 10.0, 10.0, abs(x))
    exponent, r = _reduce(size + size, bias=127)
    t = _float(exponent) * _expm1_reduced(r) + (_float(exponent) - 1.0)
    return _float(_bits(t / (t + 2.0)) | (_bits(x) & SIGN))


def log(x: Array) -> Array:
    """log x = n ln 2 + log(1 + f), where x = 2^n (1 + f) and 1 + f is between √½ and √2."""
    n = (_bits(x) - 0x3F3504F3) >> 23  # the bits of √½
    f = _float(_bits(x) - (n << 23)) - 1.0
    y = lax.convert_element_type(n, np.float32) * LN2 + (f * f * _polynomial(f, LOG) + f)
    return _where(x > 0.0, _where(x < math.inf, y, x), _where(x == 0.0, -math.inf, math.nan))


def log1p(x: Array) -> Array:
    """log(1 + x) = log u + d / u, where u is the rounded sum and d is what the rounding lost."""
    u = x + 1.0
    lost = x - (u - 1.0)
    return _where(u == 1.0, x, log(u) + _where(abs(lost) > 0.0, lost / u, 0.0))


def erf(x: Array) -> Array:
    """erf x = t / √(1 + t²), where t is an odd polynomial. The form levels off at ±1 as erf does."""
    x = _clamp(x, -5.0, 5.0)
    t = x * _polynomial(x * x, ERF)
    return t / lax.sqrt(t * t + 1.0)


def erfc(x: Array) -> Array:
    """erfc a = e^-a² p / (1 + 2a), where p is a polynomial in a / (a + 2) that stays between 1 and 1.3.

    The form is Shepherd and Laframboise's (1981). For a negative x, erfc x = 2 - erfc |x|.
    """
    a = _where(abs(x) > 9.375, 9.375, abs(x))  # here 2^n is 0
    t = a / (a + 2.0)
    p_minus_1 = t * _polynomial(t - 0.5, ERFC)
    # The exponential would magnify the rounding error of a², so square the first 12 bits, which is exact.
    high = _float(_bits(a) & -4096)
    rest = (high - a) * (high + a)
    rounded = a * a * (-1 / LN2) + (ROUND + 127)
    n = rounded - (ROUND + 127)
    e_minus_1 = _expm1_reduced((n * -LN2_HIGH - high * high) + (rest - n * (LN2 - LN2_HIGH)))
    product = e_minus_1 * p_minus_1 + p_minus_1 + e_minus_1 + 1.0
    y = product / (a + a + 1.0) * _float(_bits(rounded) << 23)
    return _where(x < 0.0, 2.0 - y, y)


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    function.__name__: function for function in (exp, exp2, expm1, log, log1p, tanh, logistic, erf, erfc)
}


def bfloat_to_float(bits: Array) -> Array:
    """A bfloat16 is the upper half of a float32."""
    return _float(lax.convert_element_type(bits, np.int32) << 16)


def float_to_bfloat(x: Array) -> Array:
    """Add just under half of the last bit that is kept, and one more if that bit is odd: ties go to even."""
    bits = _bits(x)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return lax.convert_element_type(lax.select(x == x, rounded, np.int32(0x7FC0)), np.uint16)


def half_to_float(bits: Array) -> Array:
    """Move the fields into place, and change the exponent's bias from 15 to 127."""
    wide = lax.convert_element_type(bits, np.int32)
    size = wide & 0x7FFF
    y = _where(size < 0x7C00, _float((size << 13) + (112 << 23)), _float((size << 13) | 0x7F800000))
    y = _where(size < 0x0400, lax.convert_element_type(size, np.float32) * 2.0**-24, y)  # subnormal
    return _float(_bits(y) | ((wide << 16) & SIGN))


def float_to_half(x: Array) -> Array:
    """Change the bias and round as for bfloat16. Adding 0.5 rounds a subnormal to its unit, 2^-24."""
    size = _where(abs(x) > 65536.0, 65536.0, abs(x))  # 2^16 comes out as infinity
    bits = _bits(size)
    normal = (bits + (0xFFF - (112 << 23)) + ((bits >> 13) & 1)) >> 13
    half = lax.select(size < 2.0**-14, _bits(size + 0.5) - 0x3F000000, normal)
    half = lax.select(x == x, half, np.int32(0x7E00))
    return lax.convert_element_type(half | ((_bits(x) >> 16) & 0x8000), np.uint16)
