"""Arithmetic as JAX defines it, on tiles with extra lanes.

An elementwise operation may do what it likes to those lanes. A reduction or a product must first fill them
with a value that changes nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from zoo.backends.gpu.builder import Builder, padded
from zoo.backends.operations import ON_BOOLEANS, SHIFTS, Value
from zoo.backends.recorder import BOOL, FLOAT32, HALF_TYPES, INT32

_INT8 = np.dtype(np.int8)


def elementwise(code: Builder, name: str, args: Sequence[Value], dtype: np.dtype) -> Value:
    """Triton leaves a division by zero, a long shift and a float too large for an integer undefined."""
    x = args[0]
    if name == "convert" and x.dtype.kind == "f" and dtype.kind in "iu":
        least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
        result = code.call("where", code.call("gt", x, float(least)), code.convert(x, dtype), least)
        result = code.call("where", code.call("lt", x, float(greatest + 1)), result, greatest)
        return code.call("where", code.call("eq", x, x), result, 0)
    if name == "convert" and dtype == BOOL:
        return code.call("ne", x, 0)
    if dtype == BOOL and name in ON_BOOLEANS:
        return code.call(ON_BOOLEANS[name], *args)
    if name in ("div", "rem") and dtype.kind in "iu":
        is_zero = code.call("eq", args[1], 0)
        result = code.call(name, x, code.call("where", is_zero, 1, args[1]))
        return code.call("where", is_zero, code.constant(-1, dtype) if name == "div" else x, result)
    if name == "neg" and dtype.kind == "f":  # Triton 3.7 computes 0 - x, which loses the sign of a zero
        return code.call("mul", x, -1)
    if name == "not" and dtype.kind == "u":  # and its interpreter cannot invert an unsigned integer
        return code.call("xor", x, code.constant(-1, dtype))
    if name in SHIFTS:
        return _shift(code, name, *args)
    if name in ("population_count", "clz") and dtype.itemsize < 4:
        count = code.call(name, code.convert(_as_kind(code, x, "u"), INT32))
        return code.convert(code.call("sub", count, (32 - 8 * dtype.itemsize) * (name == "clz")), dtype)
    if name in ("population_count", "clz"):
        return code.convert(code.call(name, _as_kind(code, x, "i"), dtype=INT32), dtype)
    return code.call(name, *args, dtype=dtype)


def _as_kind(code: Builder, x: Value, kind: str) -> Value:
    """The same bits, signed or unsigned."""
    return code.convert(x, np.dtype(f"{kind}{x.dtype.itemsize}"))


def _shift(code: Builder, name: str, x: Value, amount: Value) -> Value:
    """Triton's `>>` is logical or arithmetic by its type. A negative amount counts as a very large one."""
    kind = {"shift_right_logical": "u", "shift_right_arithmetic": "i"}.get(name, x.dtype.kind)
    bits = 8 * x.dtype.itemsize
    is_small = code.call("lt", _as_kind(code, amount, "u"), bits)
    amount = code.call("where", is_small, _as_kind(code, amount, kind), bits - 1)
    result = code.convert(code.call(name, _as_kind(code, x, kind), amount), x.dtype)
    return result if name == "shift_right_arithmetic" else code.call("where", is_small, result, 0)


def _neutral(how: str, dtype: np.dtype) -> Any:
    if how in ("max", "min"):
        limits = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return limits[how == "min"]
    return {"mul": 1, "and": -1}.get(how, 0)


def _filled(code: Builder, x: Value, lanes: Sequence[int], axis: int, size: int, fill: Any) -> Value:
    """`x` with `fill` in the lanes from `size` on."""
    return code.call("where", code.call("lt", code.lanes(lanes, axis), size), x, fill)


def _combinable(code: Builder, x: Value, how: str) -> tuple[Value, str]:
    """Triton combines nothing narrower than 32 bits."""
    how = {"and": "min", "or": "max"}.get(how, how) if x.dtype == BOOL else how
    return code.convert(x, INT32) if x.dtype.itemsize < 4 else x, how


def _narrowed(code: Builder, x: Value, dtype: np.dtype, how: str) -> Value:
    x = code.call("and", x, 1) if dtype == BOOL and how == "xor" else x
    return elementwise(code, "convert", [x], dtype) if x.dtype != dtype else x


def reduce(code: Builder, x: Value, shape: Sequence[int], axes: Sequence[int], how: str) -> Value:
    dtype, lanes = x.dtype, list(padded(shape))
    x, how = _combinable(code, x, how)
    for axis in sorted(axes, reverse=True):
        x = code.spread(_filled(code, x, lanes, axis, shape[axis], _neutral(how, x.dtype)), lanes)
        length = lanes.pop(axis)
        x = (
            code.reshape(x, lanes)
            if length == 1
            else code.pure("reduce", [x], lanes, x.dtype, how=how, axis=axis)
        )
    return _narrowed(code, x, dtype, how)


def cumulate(code: Builder, x: Value, shape: Sequence[int], *, how: str, axis: int, reverse: bool) -> Value:
    dtype, lanes = x.dtype, padded(shape)
    x, how = _combinable(code, x, how)
    x = code.spread(
        _filled(code, x, lanes, axis, shape[axis], _neutral(how, x.dtype)) if reverse else x, lanes
    )
    return _narrowed(
        code, code.pure("cumulate", [x], lanes, x.dtype, how=how, axis=axis, reverse=reverse), dtype, how
    )


def dot(code: Builder, a: Value, b: Value, shape: Sequence[int], depth: int, precision: Any) -> Value:
    """[..., m, depth] times [..., depth, n] gives `shape`."""
    dtype, (*batch, m, n), (k,) = a.dtype, padded(shape), padded([depth])
    # `flatten.py` widens the factors of every product, and the matrix units want them as they were.
    sources = [op.inputs[0] if (op := code.made_by(x, "convert")) else x for x in (a, b)]
    narrow = HALF_TYPES if dtype == FLOAT32 else (_INT8,) if dtype == INT32 else ()
    if sources[0].dtype == sources[1].dtype and sources[0].dtype in narrow:
        a, b = sources
    a = code.spread(_filled(code, a, [*batch, m, k], len(batch) + 1, depth, 0), [*batch, m, k])
    b = code.spread(_filled(code, b, [*batch, k, n], len(batch), depth, 0), [*batch, k, n])

    if dtype.kind in "iub" and (a.dtype, dtype) != (_INT8, INT32):  # no instruction for these
        factors = [code.reshape(a, [*batch, m, k, 1]), code.reshape(b, [*batch, 1, k, n])]
        terms = elementwise(code, "mul", factors, dtype)
        return reduce(code, terms, [*batch, m, k, n], [len(batch) + 1], "or" if dtype == BOOL else "add")
    least = 32 if a.dtype == _INT8 else 16  # that one instruction sums
    a, b = _lengthened(code, a, len(batch) + 1, least), _lengthened(code, b, len(batch), least)
    stack = [math.prod(batch)] if math.prod(batch) > 1 else []
    a, b = (code.reshape(x, [*stack, *x.shape[-2:]]) for x in (a, b))
    precision = _input_precision(precision) if a.dtype == FLOAT32 else None
    return code.reshape(code.pure("dot", [a, b], [*stack, m, n], dtype, precision=precision), [*batch, m, n])


def _lengthened(code: Builder, x: Value, axis: int, least: int) -> Value:
    """With zeros after its lanes, to make at least this many."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if size >= least:
        return x
    copies = code.spread(code.reshape(x, [*before, 1, size, *after]), [*before, least // size, size, *after])
    lanes = [*before, least, *after]
    return _filled(code, code.reshape(copies, lanes), lanes, axis, size, 0)


def _input_precision(precision: Any) -> str:
    """Triton's word for what `jax.default_matmul_precision` or the product itself asked for."""
    names = {
        getattr(p, "name", "HIGHEST") for p in (precision if isinstance(precision, tuple) else [precision])
    }
    if precision is None or names <= {"DEFAULT", "HIGH", "TF32_TF32_F32", "F16_F16_F32", "BF16_BF16_F32"}:
        return "tf32"
    return "tf32x3" if names <= {"TF32_TF32_F32_X3", "BF16_BF16_F32_X3"} else "ieee"
