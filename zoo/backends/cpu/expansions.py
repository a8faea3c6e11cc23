"""Operations that no single instruction does as JAX defines them, in terms of ones that it does.

On a CPU a division by zero ends the process, and a shift by too many bits or a conversion of too large a
float gives any result at all. JAX defines each of these, so each gets a guard.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from zoo.backends.cpu import maths
from zoo.backends.cpu.expressions import BOOL, Call, Expression, call, constant
from zoo.backends.cpu.machine import Machine
from zoo.backends.flatten import flatten_function
from zoo.backends.operations import ON_BOOLEANS, SHIFTS
from zoo.backends.recorder import FLOAT32, HALF_TYPES

_BITS = np.dtype(np.uint16)
_flattened = functools.cache(flatten_function)


def expand(x: Call, machine: Machine) -> Expression | None:
    """What to compute in place of `x`, or None if there is an instruction for it."""
    name, args, dtype = x.name, x.args, x.dtype
    if name == "convert":
        return _convert(args[0], dtype, machine)
    if name in maths.FUNCTIONS and dtype == FLOAT32:
        return _inlined(maths.FUNCTIONS[name], args[0])
    if name == "logistic":
        one = constant(1, dtype)
        return call("div", one, call("add", one, call("exp", call("neg", args[0]))))
    if dtype == BOOL and name in ON_BOOLEANS:
        return call(ON_BOOLEANS[name], *args)
    if name == "not":
        return call("xor", args[0], constant(-1, dtype))
    if dtype.kind not in "iu":
        return None
    if name == "neg":
        return call("sub", constant(0, dtype), args[0])
    if name == "abs":
        return call("max", args[0], call("neg", args[0])) if dtype.kind == "i" else args[0]
    if name in ("div", "rem"):
        return _divide(name, *args)
    return _shift(name, *args) if name in SHIFTS else None


def _inlined(fn: Callable[..., Any], x: Expression) -> Expression:
    """A function of `maths.py`, applied to an expression."""
    body = _flattened(fn, x.dtype)
    values = {body.inputs[0]: x}
    for op in body.ops:
        args = [values[v] if v.constant is None else constant(v.constant, v.dtype) for v in op.inputs]
        values[op.outputs[0]] = call(op.name, *args, dtype=op.outputs[0].dtype, may_fuse=True)
    return values[body.outputs[0]]


def _convert(x: Expression, dtype: np.dtype, machine: Machine) -> Expression | None:
    if half := {x.dtype, dtype}.intersection(HALF_TYPES):
        is_bfloat = half.pop() == jnp.bfloat16
        if machine.has_float16 and not is_bfloat:
            return None
        if dtype == FLOAT32:
            return _inlined(
                maths.bfloat_to_float if is_bfloat else maths.half_to_float, call("bitcast", x, dtype=_BITS)
            )
        return call(
            "bitcast", _inlined(maths.float_to_bfloat if is_bfloat else maths.float_to_half, x), dtype=dtype
        )
    if dtype == BOOL:
        return call("ne", x, constant(0, x.dtype))
    if x.dtype.kind == "f" and dtype.kind in "iu":  # NaN becomes 0, and what is too large becomes the limit
        least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
        result = call("unguarded_convert", x, dtype=dtype)
        result = call(
            "where", call("ge", x, constant(float(greatest + 1), x.dtype)), constant(greatest, dtype), result
        )
        result = call("where", call("le", x, constant(float(least), x.dtype)), constant(least, dtype), result)
        return call("where", call("ne", x, x), constant(0, dtype), result)
    return None


def _divide(name: str, a: Expression, b: Expression) -> Expression:
    """x / 0 is -1 and x % 0 is x. The least integer over -1, which overflows, is itself."""
    is_zero = is_unsafe = call("eq", b, constant(0, b.dtype))
    if b.dtype.kind == "i":
        is_least = call("eq", a, constant(np.iinfo(a.dtype).min, a.dtype))
        is_unsafe = call("or", is_zero, call("and", is_least, call("eq", b, constant(-1, b.dtype))))
    result = call(f"unguarded_{name}", a, call("where", is_unsafe, constant(1, b.dtype), b))
    return call("where", is_zero, constant(-1, a.dtype) if name == "div" else a, result)


def _shift(name: str, x: Expression, amount: Expression) -> Expression:
    """A negative amount counts as a very large one."""
    bits, unsigned = 8 * x.dtype.itemsize, np.dtype(f"u{x.dtype.itemsize}")
    is_small = call("lt", call("bitcast", amount, dtype=unsigned), constant(bits, unsigned))
    if name == "shift_right_arithmetic":
        return call(f"unguarded_{name}", x, call("where", is_small, amount, constant(bits - 1, x.dtype)))
    return call("where", is_small, call(f"unguarded_{name}", x, amount), constant(0, x.dtype))
