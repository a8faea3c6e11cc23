"""How JAX's primitives on values are written in the operations of `operations.py`.

A rule takes the recorder, the equation and the values of its inputs, and gives the values of its outputs.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zoo.backends.kernel import UnsupportedError
from zoo.backends.operations import COMPARISONS, ELEMENTWISE, Value, constant, new_ref
from zoo.backends.recorder import INT32, RULES, Recorder, Rule, checked_type, rule, widened


def _result(equation: Any) -> Any:
    return equation.outvars[0].aval


# Elementwise functions


@rule(*ELEMENTWISE - {"round", "where", "convert", "bitcast"}, "add_any")
def _elementwise(r: Recorder, equation: Any, *args: Value) -> Value:
    name = equation.primitive.name.removesuffix("_any")
    if name not in COMPARISONS:  # an exponent may be an integer, and a product wider than its factors
        args = tuple(r.convert(x, checked_type(_result(equation).dtype)) for x in args)
    return r.elementwise(name, *args)


@rule("convert_element_type")
def _convert(r: Recorder, equation: Any, x: Value) -> Value:
    return r.convert(x, checked_type(_result(equation).dtype))


@rule("bitcast_convert_type", "bitcast")
def _bitcast(r: Recorder, equation: Any, x: Value) -> Value:
    dtype = checked_type(_result(equation).dtype)
    if dtype.itemsize != x.dtype.itemsize:
        raise UnsupportedError("it casts bits between types of different widths")
    return r.op("bitcast", [x], x.shape, dtype)


@rule("select_n")
def _select(r: Recorder, _: Any, which: Value, result: Value, *others: Value) -> Value:
    for n, case in enumerate(others, start=1):
        is_chosen = which if which.dtype == bool else r.elementwise("ge", which, constant(n, which.dtype))
        result = r.elementwise("where", is_chosen, case, result)
    return result


@rule("integer_pow", "square")
def _power(r: Recorder, equation: Any, x: Value) -> Value:
    exponent, base = equation.params.get("y", 2), r.convert(x, widened(x.dtype))
    one = constant(1, base.dtype)
    result = base if exponent else r.broadcast(one, x.shape)
    for bit in f"{abs(exponent):b}"[1:]:
        result = r.elementwise("mul", result, result)
        result = r.elementwise("mul", result, base) if bit == "1" else result
    return r.convert(r.elementwise("div", one, result) if exponent < 0 else result, x.dtype)


@rule("round")
def _round(r: Recorder, equation: Any, x: Value) -> Value:
    if equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return r.elementwise("round", x)
    return r.trace(_round_away_from_zero, x)[0]


def _round_away_from_zero(x: Array) -> Array:
    whole = lax.floor(abs(x))
    return lax.sign(x) * jnp.where(abs(x) - whole >= 0.5, whole + 1, whole)


def _sign(x: Array) -> Array:
    one = lax.full_like(x, 1)
    return lax.select(x > 0, one, lax.select(x < 0, -one, x))


def _formula(fn: Callable[..., Array]) -> Rule:
    """The rule for a primitive that is a few lines of JAX."""

    def record(r: Recorder, _: Any, *args: Value) -> Value:
        (result,) = r.trace(fn, *(r.convert(x, widened(x.dtype)) for x in args))
        return result if result.dtype == bool else r.convert(result, args[0].dtype)

    return record


RULES["sign"] = _formula(_sign)
RULES["rsqrt"] = _formula(lambda x: 1 / lax.sqrt(x))
RULES["reciprocal"] = _formula(lambda x: 1 / x)
RULES["log2"] = _formula(lambda x: lax.log(x) / math.log(2))
RULES["one_minus_square"] = _formula(lambda x: (1 + x) * (1 - x))
RULES["is_finite"] = _formula(lambda x: abs(x) < np.inf)
RULES["clamp"] = _formula(lambda low, x, high: lax.min(lax.max(x, low), high))


# Shapes


@rule(
    "stop_gradient",
    "copy",
    "copy_p",
    "multiple_of",
    "max_contiguous",
    "name",
    "pvary",
    "stage",
    "optimization_barrier",
    "reshard",
    "sharding_constraint",
)
def _identity(r: Recorder, _: Any, *args: Value) -> list[Value]:
    return list(args)


@rule("iota")
def _iota(r: Recorder, equation: Any) -> Value:
    numbers = r.op("iota", [], _result(equation).shape, INT32, axis=equation.params["dimension"])
    return r.convert(numbers, checked_type(_result(equation).dtype))


@rule("broadcast_in_dim", "broadcast_to")
def _broadcast(r: Recorder, equation: Any, x: Value) -> Value:
    return r.broadcast(x, _result(equation).shape, equation.params.get("broadcast_dimensions"))


@rule("transpose")
def _transpose(r: Recorder, equation: Any, x: Value) -> Value:
    return r.transpose(x, equation.params["permutation"])


@rule("reshape", "squeeze")
def _reshape(r: Recorder, equation: Any, x: Value) -> Value:
    order = equation.primitive.name == "reshape" and equation.params["dimensions"]
    return r.reshape(r.transpose(x, order or ()), _result(equation).shape)


@rule("slice")
def _slice(r: Recorder, equation: Any, x: Value) -> Value:
    return r.window(x, equation.params["start_indices"], _result(equation).shape, equation.params["strides"])


@rule("dynamic_slice")
def _dynamic_slice(r: Recorder, equation: Any, x: Value, *starts: Value) -> Value:
    return r.window(x, starts, _result(equation).shape)


@rule("rev")
def _reverse(r: Recorder, equation: Any, x: Value) -> Value:
    steps = [-1 if axis in equation.params["dimensions"] else 1 for axis in range(len(x.shape))]
    return r.window(x, [(n - 1) * (step < 0) for n, step in zip(x.shape, steps, strict=True)], x.shape, steps)


@rule("split", "unstack")
def _split(r: Recorder, equation: Any, x: Value) -> list[Value]:
    sizes = equation.params.get("sizes") or [None] * len(equation.outvars)
    starts = itertools.accumulate((1 if size is None else int(size) for size in sizes), initial=0)
    return [
        r.slab(x, equation.params["axis"], start, size) for start, size in zip(starts, sizes, strict=False)
    ]


@rule("concatenate", "stack")
def _join(r: Recorder, equation: Any, *parts: Value) -> Value:
    axis, is_stack = equation.params.get("dimension", equation.params.get("axis")), "axis" in equation.params
    joined, start = r.allocate(new_ref(_result(equation).shape, parts[0].dtype, "joined")), 0
    for part in parts:
        r.store(r.slab(joined, axis, start, None if is_stack else part.shape[axis]), part)
        start += 1 if is_stack else part.shape[axis]
    return r.load(joined)


@rule("tile")
def _tile(r: Recorder, equation: Any, x: Value) -> Value:
    shape = [n for pair in zip(equation.params["reps"], x.shape, strict=True) for n in pair]
    return r.reshape(r.broadcast(x, shape, range(1, len(shape), 2)), _result(equation).shape)


@rule("dynamic_update_slice")
def _update(r: Recorder, _: Any, x: Value, update: Value, *starts: Value) -> Value:
    updated = r.allocate(new_ref(x.shape, x.dtype, "updated"), x)
    r.store(r.window(updated, starts, update.shape), update)
    return r.load(updated)


@rule("pad")
def _pad(r: Recorder, equation: Any, x: Value, fill: Value) -> Value:
    """Padding that is negative is cut off afterwards."""
    shape, (before, after, between) = (
        _result(equation).shape,
        np.reshape(equation.params["padding_config"], (-1, 3)).T,
    )
    roomy = (shape - np.minimum(before, 0) - np.minimum(after, 0)).tolist()
    padded = r.allocate(new_ref(tuple(roomy), x.dtype, "padded"), fill)
    r.store(r.window(padded, np.maximum(before, 0).tolist(), x.shape, (between + 1).tolist()), x)
    return r.window(r.load(padded), np.maximum(-before, 0).tolist(), shape)


@rule("roll")
def _roll(r: Recorder, equation: Any, x: Value, shift: Value) -> list[Value]:
    axis = equation.params["axis"]
    if equation.params["stride"]:
        raise UnsupportedError("it uses pltpu.roll with a stride")

    def roll(x: Array, shift: Array) -> Array:
        size = x.shape[axis]
        return lax.dynamic_slice_in_dim(lax.concatenate([x, x], axis), size - shift % size, size, axis)

    return r.trace(roll, x, shift)


# Reductions and products

_HOW = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor"}


@rule(*(f"reduce_{name}" for name in _HOW))
def _reduce(r: Recorder, equation: Any, x: Value) -> Value:
    how, axes = _HOW[equation.primitive.name.removeprefix("reduce_")], tuple(equation.params["axes"])
    wide = r.convert(x, widened(x.dtype))
    return r.convert(r.op("reduce", [wide], _result(equation).shape, wide.dtype, how=how, axes=axes), x.dtype)


@rule("cumsum", "cumprod", "cummax", "cummin")
def _cumulate(r: Recorder, equation: Any, x: Value) -> Value:
    how, wide = _HOW[equation.primitive.name.removeprefix("cum")], r.convert(x, widened(x.dtype))
    options = {"how": how, "axis": equation.params["axis"], "reverse": equation.params["reverse"]}
    return r.convert(r.op("cumulate", [wide], x.shape, wide.dtype, **options), x.dtype)


@rule("argmax", "argmin")
def _position_of_extreme(r: Recorder, equation: Any, x: Value) -> Value:
    (axis,), extreme = equation.params["axes"], jnp.max if equation.primitive.name == "argmax" else jnp.min

    def first(x: Array) -> Array:
        wins = (x == extreme(x, axis, keepdims=True)) | (x != x)
        return jnp.where(wins, lax.broadcasted_iota(jnp.int32, x.shape, axis), x.shape[axis]).min(axis)

    return r.convert(r.trace(first, x)[0], checked_type(_result(equation).dtype))


@rule("dot_general")
def _dot(r: Recorder, equation: Any, a: Value, b: Value) -> Value:
    (a_summed, b_summed), (a_batch, b_batch) = equation.params["dimension_numbers"]
    dtype = checked_type(_result(equation).dtype)
    if dtype.kind in "iub" and {a.dtype.kind, b.dtype.kind} - set("iub"):
        raise UnsupportedError("it asks for an integer product of floats")

    def matrices(x: Value, batch: Sequence[int], summed: Sequence[int], *, is_left: bool) -> Value:
        """[*batch, all other axes, all summed axes], or for the right factor the other way round."""
        others = [axis for axis in range(len(x.shape)) if axis not in (*batch, *summed)]
        groups = [*([axis] for axis in batch), *((others, summed) if is_left else (summed, others))]
        shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
        order = [axis for group in groups for axis in group]
        return r.convert(r.reshape(r.transpose(x, order), shape), widened(dtype))

    a, b = matrices(a, a_batch, a_summed, is_left=True), matrices(b, b_batch, b_summed, is_left=False)
    shape = (*a.shape[:-1], b.shape[-1])
    product = r.op("dot", [a, b], shape, a.dtype, precision=equation.params["precision"])
    return r.convert(r.reshape(product, _result(equation).shape), dtype)
