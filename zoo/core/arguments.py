"""Checks on operators' arguments. Each message gives the rule, the value and the fix."""

import itertools
import numbers
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.core.operands import is_array

FLOAT_TYPES = ("float32", "bfloat16", "float16")


def not_from_torch(*values: Any) -> None:
    """Refuse PyTorch's tensors and modules. There are none unless the program has imported it."""
    if torch := sys.modules.get("torch"):
        if any(isinstance(getattr(x, "__self__", x), torch.nn.Module) for x in values):
            raise TypeError(
                "This takes JAX code, but got a PyTorch module. "
                "Import zoo.torch, and run the module inside `with zoo.torch.accelerate():`."
            ) from None
        if any(isinstance(x, torch.Tensor) for x in values):
            raise TypeError(
                "This takes JAX or NumPy arrays, but got a PyTorch tensor. "
                "Import zoo.torch, and call zoo.torch.wrap(function) in the place of the function."
            ) from None


def warn(message: str) -> None:
    """Warn at the user's own line, however many of the zoo's and JAX's calls lie in between."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    inner = itertools.takewhile(lambda module: module.partition(".")[0] in ("zoo", "jax"), modules)
    warnings.warn(message, stacklevel=1 + len(list(inner)))


def _dtype(name: str, value: Any) -> np.dtype:
    if not is_array(value):
        not_from_torch(value)
        raise TypeError(
            f"{name} must be a JAX or NumPy array, but got {type(value).__name__}. Use jnp.asarray({name})."
        )
    return jax.dtypes.canonicalize_dtype(value.dtype)


def array(name: str, value: Any) -> None:
    """Require an array of any type."""
    _dtype(name, value)


def floats(**arrays: Any) -> None:
    """Require arrays that share one of the zoo's floating-point types."""
    first_name, first = next(iter(arrays.items()))
    for name, value in arrays.items():
        dtype = _dtype(name, value)
        if dtype.name not in FLOAT_TYPES:
            raise TypeError(
                f"{name} must be float32, bfloat16 or float16, but got {dtype}. "
                f"Use {name}.astype(jnp.float32)."
            )
        if dtype != _dtype(first_name, first):
            raise TypeError(
                f"{first_name} and {name} must have the same type, but got {first.dtype} and {dtype}. "
                f"Use {name}.astype({first_name}.dtype)."
            )


def optional_floats(**arrays: Any) -> None:
    """Require each to be None or an array of any of the zoo's floating-point types."""
    for name, value in arrays.items():
        if value is not None:
            floats(**{name: value})


def integers(name: str, value: Any) -> None:
    if not jnp.issubdtype(dtype := _dtype(name, value), jnp.integer):
        raise TypeError(f"{name} must hold integers, but got {dtype}. Use {name}.astype(jnp.int32).")


def booleans(name: str, value: Any) -> None:
    if (dtype := _dtype(name, value)) != jnp.bool_:
        raise TypeError(f"{name} must hold booleans, but got {dtype}. Use {name} != 0.")


def whole_number(name: str, value: Any, *, least: int | None = None) -> int:
    """Require an integer that is known before the kernel is built."""
    _require_static(name, value, numbers.Integral, "a whole number")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, but got {value}.")
    return int(value)


def number(name: str, value: Any) -> float:
    """Require a number that is known before the kernel is built."""
    _require_static(name, value, numbers.Real, "a number")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """Require a truth value that is known before the kernel is built."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    _require_static(name, value, numbers.Integral, "True or False")
    return bool(value)


def _require_static(name: str, value: Any, kind: type, in_words: str) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be {in_words}, but got an array. Pass a Python value; under jax.jit, "
            "mark it static or close over it."
        )
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} must be {in_words}, but got {value!r}.")


def one_of(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}.")


def dim_or_axis(dim: Any, axis: Any) -> Any:
    """PyTorch says `dim` and JAX says `axis`. Take whichever was given."""
    if dim is not None and axis is not None:
        raise TypeError(f"dim and axis mean the same, but got both dim={dim} and axis={axis}. Pass one.")
    return axis if dim is None else dim


def keepdim_or_keepdims(keepdim: Any, keepdims: Any) -> bool:
    """PyTorch says `keepdim` and JAX says `keepdims`. Take whichever was given."""
    if flag("keepdim", keepdim) and keepdims is not None:
        raise TypeError(
            f"keepdim and keepdims mean the same, but got both {keepdim} and {keepdims}. Pass one."
        )
    return bool(keepdim) if keepdims is None else flag("keepdims", keepdims)


def dimension(dim: Any, ndim: int) -> int:
    """Require the number of one of an array's axes, and count it from the front. A scalar has axis 0."""
    axes = max(ndim, 1)
    if not -axes <= whole_number("dim", dim) < axes:
        raise ValueError(
            f"dim must be from {-axes} to {axes - 1} for an array of {ndim} axes, but got {dim}."
        )
    return int(dim) % axes


def broadcasts_to(name: str, shape: Sequence[int], wanted: Sequence[int]) -> None:
    """Require a shape that NumPy's rules can stretch to `wanted`."""
    pairs = zip(reversed(shape), reversed(wanted), strict=False)
    if len(shape) > len(wanted) or any(n not in (1, m) for n, m in pairs):
        raise ValueError(
            f"{name} must broadcast to {tuple(wanted)}, but has shape {tuple(shape)}. "
            "Counting from the last, each axis must match or be 1."
        )


def between(name: str, ids: Any, least: int, most: int, fix: str, *, ignored: int | None = None) -> None:
    """Require integers in a range. Under `jax.jit` they are not known in time, and pass.

    `fix` may quote the first that is outside as {0}.
    """
    if not isinstance(ids, jax.core.Tracer):
        values = np.asarray(ids)
        outside = values[(values < least) | (values > most)]
        for first in outside[outside != ignored][:1]:
            raise ValueError(f"{name} must be from {least} to {most}, but got {first}. {fix.format(first)}")


def not_built(**used: bool) -> None:
    """Refuse an option that PyTorch has and the zoo does not."""
    for name, is_used in used.items():
        if is_used:
            raise NotImplementedError(f"The option {name} is not built. Leave it at its default.")


def not_in_place(inplace: Any) -> None:
    if flag("inplace", inplace):
        raise NotImplementedError(
            "inplace=True is not built, because a JAX array never changes. Leave it out, and use the result."
        )


def broadcast(*, what: str = "The shapes of", **shapes: Sequence[int]) -> tuple[int, ...]:
    """Require shapes that broadcast together, and give the shape that they broadcast to."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(
            f"{what} {' and '.join(shapes)} must broadcast, "
            f"but got {' and '.join(map(str, shapes.values()))}. "
            "Counting from the last, each axis must match or be 1."
        ) from None


def channels_last(layout: Any, spatial_axes: int) -> bool:
    """Whether an image layout puts the channels last. "NCHW" and "NHWC" serve for any number of axes."""
    axes = {1: "L", 3: "DHW"}.get(spatial_axes, "HW")
    one_of("layout", layout, list(dict.fromkeys([f"NC{axes}", f"N{axes}C", "NCHW", "NHWC"])))
    return layout.endswith("C")
