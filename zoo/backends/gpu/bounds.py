"""From a condition such as `k * 64 < length` to the start and the stop of the loop over `k`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from zoo.backends.operations import Body, Op, Value, constant
from zoo.backends.recorder import INT32, Recorder


def bounds(r: Recorder, condition: Body, size: Value, moving: set[Value]) -> tuple[Value, Value, bool]:
    """Record the range of steps outside which a condition is false. Also says if it is true throughout it.

    Args:
        condition: From the position in the loop to the condition.
        size: The loop's length, a constant.
        moving: The refs whose blocks depend on the position.
    """
    (position,), needs = condition.inputs, condition.ops
    start, stop, moving = constant(0, INT32), size, {position, *moving}
    makers = {x: op for op in needs for x in op.outputs}
    for need in needs:
        moving.update(need.outputs if moving.intersection(need.uses) else ())

    def at_first_step(*values: Value) -> list[Value]:
        results = [Value(x.shape, x.dtype) for x in values]
        r.ops.append(Op("at", [constant(0, INT32)], results, bodies=[Body([position], needs, [*values])]))
        return results

    is_solved = True
    for term in _conjuncts(condition.outputs[0], makers):
        if term not in moving and term.dtype == bool:
            stop = r.elementwise("where", *at_first_step(term), stop, constant(0, INT32))
            continue
        op = makers.get(term)
        if op is None or op.name not in ("lt", "le", "gt", "ge"):
            is_solved = False
            continue
        low, high = op.inputs[:: 1 if op.name in ("lt", "le") else -1]
        slopes = [_slope(x, position, moving, makers) for x in (low, high)]
        slope = 0 if None in slopes else slopes[0] - slopes[1]
        if not 0 < abs(slope) * (int(size.constant) + 1) < 2**31:
            is_solved = False
            continue
        # If `low` gains on `high`, the comparison ends the loop. If not, its opposite delays the start.
        low, high = at_first_step(low, high)[:: 1 if slope > 0 else -1]
        or_equal = op.name.endswith("e") == (slope > 0)
        count = functools.partial(_count, slope=abs(slope), or_equal=or_equal, most=int(size.constant))
        (steps,) = r.trace(count, low, high)
        if slope > 0:
            stop = r.elementwise("min", stop, steps)
        else:
            start = r.elementwise("max", start, steps)
    return start, stop, is_solved


def _conjuncts(x: Value, makers: dict[Value, Op]) -> Iterator[Value]:
    """The conditions that must all hold for `x` to be true."""
    op = makers.get(x)
    if op and op.name in ("and", "convert") and op.inputs[0].dtype == bool:
        for term in op.inputs:
            yield from _conjuncts(term, makers)
    else:
        yield x


def _slope(x: Value, position: Value, moving: set[Value], makers: dict[Value, Op]) -> Any:
    """How much an integer grows from each step to the next, or None if that is not a constant."""
    if x.dtype != INT32:
        return None
    if x is position or x not in moving:
        return int(x is position)
    op = makers[x]
    if op.name not in ("add", "sub", "mul"):
        return None
    a, b = (_slope(y, position, moving, makers) for y in op.inputs)
    if a is None or b is None:
        return None
    if op.name == "mul":
        return next(((a + b) * int(y.constant) for y in op.inputs if y.constant is not None), None)
    return a + b if op.name == "add" else a - b


def _count(low: Array, high: Array, *, slope: int, or_equal: bool, most: int) -> Array:
    """At how many of the steps 0, 1, ... `low + slope * step` is still below `high`."""
    room, enough = jnp.maximum(high, low) - low, most * slope - or_equal
    room = jnp.where(room < 0, enough, jnp.minimum(room, enough))  # negative if the difference overflows
    count = lax.div(room + (slope - 1 + or_equal), jnp.int32(slope))
    return jnp.where(high < low, 0, count) if or_equal else count
