"""How each operation of a routine is written in Triton, as an expression."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from zoo.backends.operations import ELEMENTWISE, MATHS, Op, Value
from zoo.backends.recorder import BOOL, FLOAT32, INT32

# How tightly Python binds, from a comparison up to a name or a call.
COMPARISON, OR, XOR, AND, SHIFT, SUM, PRODUCT, UNARY, ATOM = range(9)

_OPERATORS = {
    **{
        "eq": "==",
        "ne": "!=",
        "lt": "<",
        "le": "<=",
        "gt": ">",
        "ge": ">=",
        "or": "|",
        "xor": "^",
        "and": "&",
    },
    **{"shift_left": "<<", "shift_right_logical": ">>", "shift_right_arithmetic": ">>"},
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%"},
}
_BINDING = {"|": OR, "^": XOR, "&": AND, "<<": SHIFT, ">>": SHIFT, "+": SUM, "-": SUM}
_BINDING |= {"*": PRODUCT, "/": PRODUCT, "%": PRODUCT}
_FUNCTIONS = {
    **{name: f"libdevice.{name}" for name in [*MATHS, "clz"]},
    **{
        name: f"tl.{name}"
        for name in ("abs", "floor", "ceil", "sqrt", "exp", "exp2", "log", "sin", "cos", "erf")
    },
    **{"where": "tl.where", "max": "tl.maximum", "min": "tl.minimum", "logistic": "tl.sigmoid"},
    **{"round": "libdevice.rint", "population_count": "libdevice.popc"},
}
_COMBINERS = {
    "max": "maximum",
    "min": "minimum",
    "mul": "multiply",
    "and": "both",
    "or": "either",
    "xor": "differ",
}

# Functions that the source defines if it uses them. Triton's interpreter cannot call NVIDIA's libdevice, so
# the maths that models often use is here too.
HELPERS = {
    "maximum": '''def maximum(a, b):
    """Triton's own skips NaN."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)''',
    "minimum": '''def minimum(a, b):
    """Triton's own skips NaN."""
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)''',
    "multiply": "def multiply(a, b):\n    return a * b",
    "both": "def both(a, b):\n    return a & b",
    "either": "def either(a, b):\n    return a | b",
    "differ": "def differ(a, b):\n    return a ^ b",
    "expm1": '''def expm1(x):
    """Near 0 the subtraction would lose digits, so there it is Taylor's series."""
    series = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320))))
    return tl.where(tl.abs(x) < 0.5, x * (1 + x * (1 / 2 + x * (1 / 6 + x * series))), tl.exp(x) - 1)''',
    "log1p": '''def log1p(x):
    """log(1 + x), corrected by what the rounding of the sum has lost."""
    lost = x - ((1 + x) - 1)
    return tl.log(1 + x) + tl.where(tl.abs(lost) > 0, lost / (1 + x), 0.0)''',
    "tanh": """def tanh(x):
    e = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, e, -e) / (e + 2)""",
}


class Text(NamedTuple):
    """An expression, and how tightly its outermost operator binds."""

    code: str
    binding: int = ATOM

    def inside(self, binding: int) -> str:
        return self.code if self.binding >= binding else f"({self.code})"


def type_name(dtype: np.dtype) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def number(x: Value) -> Text:
    """A constant as Python writes it. Beside a tile, Triton gives it the tile's type."""
    if x.dtype.kind in "iub":
        return Text(repr(x.constant.item()), UNARY)
    value = float(x.constant)
    if not math.isfinite(value):
        return Text(f'float("{value}")')
    short = float(str(x.constant)) if x.dtype == FLOAT32 and abs(value) < 1e38 else value
    return Text(repr(short if x.dtype.type(short) == x.constant else value), UNARY)


def typed_number(x: Value) -> Text:
    """Triton takes a number that stands alone for a float32 or an int32."""
    if x.dtype in (BOOL, INT32) or (x.dtype == FLOAT32 and not 0 < abs(x.constant) < 1e-37):
        return number(x)
    return _tensor(x)


def _tensor(x: Value) -> Text:
    return Text(f"tl.full([], {number(x).code}, {type_name(x.dtype)})")


def expression(op: Op, text: Callable[[Value], Text]) -> Text:
    """`text` writes one of the inputs."""
    name, inputs, params = op.name, op.inputs, op.params
    if name in ELEMENTWISE and all(x.constant is not None for x in inputs):
        text = _tensor  # or Python would do the arithmetic, by its own rules
    args = [text(x).code for x in inputs]
    if name in ("load", "store"):
        pointers = args[0] if inputs[1].constant == 0 else f"{args[0]} + {text(inputs[1]).inside(SUM)}"
        mask = [] if inputs[2].constant else [f"mask={args[2]}"]
        if name == "store":
            return _call("tl.store", pointers, args[3], *mask)
        other = number(inputs[3]).code if inputs[3].constant == 0 else args[3]
        return _call("tl.load", pointers, *mask, *[f"other={other}"] * len(mask))
    if name == "barrier":
        return _call("tl.debug_barrier")

    (result,) = op.outputs
    if name == "rem" and result.dtype.kind == "f":  # Triton's `%` loses digits when the quotient is large
        return _call("libdevice.fmod", *args)
    if name in _OPERATORS:
        return _operator(op, text)
    if name in ("neg", "not"):
        return Text(("-" if name == "neg" else "~") + text(inputs[0]).inside(ATOM), UNARY)
    if name in _FUNCTIONS:
        own = _COMBINERS.get(name, name)
        has_helper = own in HELPERS and result.dtype.kind == "f" and (own != name or result.dtype == FLOAT32)
        return _call(own if has_helper else _FUNCTIONS[name], *args)
    if name in ("convert", "bitcast"):
        to = [type_name(result.dtype), *["bitcast=True"] * (name == "bitcast")]
        return (
            _call(f"{text(inputs[0]).inside(ATOM)}.to", *to)
            if result.shape
            else _call("tl.cast", args[0], *to)
        )
    if name == "program_id":
        return _call("tl.program_id", "0")
    if name == "arange":
        return _call("tl.arange", "0", str(result.shape[0]))
    if name == "dot":
        return _call(
            "tl.dot", *args, *[f'input_precision="{params["precision"]}"'] * bool(params["precision"])
        )
    if name in ("reduce", "cumulate"):
        return _combined(op, args[0])
    return _rearranged(op, text(inputs[0]))


def _call(function: str, *args: str) -> Text:
    return Text(f"{function}({', '.join(args)})")


def _operator(op: Op, text: Callable[[Value], Text]) -> Text:
    symbol = _OPERATORS[op.name]
    binding = _BINDING.get(symbol, COMPARISON)
    symbol = (
        "//" if symbol == "/" and op.outputs[0].dtype.kind != "f" else symbol
    )  # rounds towards 0 in Triton
    a, b = op.inputs
    left = number(a) if a.constant is not None and b.constant is None else text(a)
    right = number(b) if b.constant is not None else text(b)
    return Text(f"{left.inside(max(binding, OR))} {symbol} {right.inside(binding + 1)}", binding)


def _combined(op: Op, x: str) -> Text:
    how, axis = op.params["how"], op.params["axis"]
    if op.name == "cumulate":
        reverse = ["reverse=True"] * op.params["reverse"]
        if how in ("add", "mul"):
            return _call("tl.cumsum" if how == "add" else "tl.cumprod", x, f"axis={axis}", *reverse)
        return _call("tl.associative_scan", x, str(axis), _COMBINERS[how], *reverse)
    if how == "add" or (how in ("max", "min") and op.outputs[0].dtype.kind != "f"):
        return _call("tl.sum" if how == "add" else f"tl.{how}", x, f"axis={axis}")
    return _call("tl.reduce", x, str(axis), _COMBINERS[how])


def _rearranged(op: Op, text: Text) -> Text:
    (x,), (result,) = op.inputs, op.outputs
    shape, dtype = str(list(result.shape)), type_name(result.dtype)
    if op.name == "transpose":
        order = op.params["order"]
        return (
            Text(f"{text.inside(ATOM)}.T") if order == (1, 0) else _call("tl.permute", text.code, str(order))
        )
    if op.name == "reshape":
        index = _new_axes(x.shape, result.shape)
        return Text(f"{text.inside(ATOM)}[{index}]") if index else _call("tl.reshape", text.code, shape)
    if x.shape:
        return _call("tl.broadcast_to", text.code, shape)
    if x.constant is None:
        return _call("tl.full", shape, text.code, dtype)
    is_zero = not any(x.constant.tobytes())
    return _call("tl.zeros", shape, dtype) if is_zero else _call("tl.full", shape, number(x).code, dtype)


def _new_axes(old: Sequence[int], new: Sequence[int]) -> str:
    """An index such as `:, None`, if one gives the new shape."""
    remaining, index = list(old), []
    for size in new:
        if remaining and remaining[0] == size:
            index.append(":")
            remaining.pop(0)
        elif size == 1:
            index.append("None")
        else:
            return ""
    return "" if remaining else ", ".join(index)
