"""Turn the shapes and options of a command line into a `Case`."""

import ast
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zoo.core import arguments
from zoo.core.cases import Case, Input, booleans, normal, shaped_like
from zoo.core.tile_cache import describe_arguments

_SHAPE = re.compile(r"(?:(?P<name>\w+)=)?(?P<shape>[0-9]{1,9}(?:[x×,][0-9]{1,9})*)(?::(?P<dtype>\w+))?")
_TYPES = (*arguments.FLOAT_TYPES, "int32", "uint32", "int8", "uint8", "bool")


def parse_case(shapes: Sequence[str], options: Sequence[str], dtype: str | None) -> Case:
    """One call. A shape is `[NAME=]8x128[:TYPE]`, and an option is `NAME=VALUE`.

    Floating-point arrays hold noise and take `dtype` unless they name a type. Integer arrays hold zeros.
    """
    dtype = "float32" if dtype is None else dtype
    arguments.one_of("--dtype", dtype, arguments.FLOAT_TYPES)
    given = [*(_array(text, dtype) for text in shapes), *map(_option, options)]
    names = [name for name, _ in given if name]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"{', '.join(sorted(repeated))} is given more than once.")
    args, kwargs = [x for name, x in given if not name], {name: x for name, x in given if name}
    label = describe_arguments(*jax.tree.map(_shape_of, (args, kwargs)))
    return Case(label, *args, **kwargs).using(dtype=dtype)


def _shape_of(value: Any) -> Any:
    return jax.ShapeDtypeStruct(value.shape, value.dtype) if isinstance(value, Input) else value


def _array(text: str, default_type: str) -> tuple[str | None, Input]:
    match = _SHAPE.fullmatch(re.sub(r"\s", "", text))
    if not match:
        raise ValueError(f"--shape must look like 512x768, 512:int32 or bias=768, but got {text!r}.")
    shape, dtype = tuple(map(int, re.findall("[0-9]+", match["shape"]))), match["dtype"] or default_type
    arguments.one_of("The type in --shape", dtype, _TYPES)
    if dtype in arguments.FLOAT_TYPES:
        return match["name"], Input(shape, normal(*shape).draw, dtype)
    if dtype == "bool":
        return match["name"], booleans(*shape)
    return match["name"], shaped_like(jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)))


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise ValueError(f"--option must look like dim=-1 or is_causal=True, but got {text!r}.")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value  # a word, such as NHWC
