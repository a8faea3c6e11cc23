"""`jax.jit` for functions whose arguments mix arrays and options."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from zoo.core.target import current_target, is_sure_to_run_on_cpu

P = ParamSpec("P")
T = TypeVar("T")


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def is_float(value: Any) -> bool:
    """Whether this is an array, or the shape of one, with a floating-point type."""
    has_shape = is_array(value) or isinstance(value, jax.ShapeDtypeStruct)
    return has_shape and jax.dtypes.issubdtype(value.dtype, np.floating)


def over_leaves(
    chosen: Callable[[Any], bool], fn: Callable[..., T], args: Any, kwargs: Any = None
) -> tuple[Callable[..., T], dict[int, Any]]:
    """`fn` as a function of only the chosen leaves of its arguments, and those leaves by position."""
    leaves, structure = jax.tree.flatten((tuple(args), kwargs or {}))
    picked = {n: leaf for n, leaf in enumerate(leaves) if chosen(leaf)}

    def call(*values: Any) -> T:
        given = dict(zip(picked, values, strict=True))
        args, kwargs = jax.tree.unflatten(structure, [given.get(n, leaf) for n, leaf in enumerate(leaves)])
        return fn(*args, **kwargs)

    return call, picked


def varying_axes(arrays: Any) -> frozenset:
    """The `shard_map` axes along which any of the arrays differs from device to device."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(arrays)))


def vary_together(arrays: T) -> T:
    """Under `shard_map`, mark every array of a pytree as varying along the axes where any of them does.

    A weight that all devices share meets data that differs among them. Marking it makes JAX sum its
    gradient over the devices. All the floating-point arguments of a `custom_vjp` need this.
    """
    axes = varying_axes(arrays)
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - varying_axes(x)), to="varying"), arrays)


def compiled(fn: Callable[P, T]) -> Callable[P, T]:
    """Compile `fn` once for each combination of array shapes and option values.

    Arrays are traced, and everything else reaches `fn` as it was given. So `fn` can check its arguments
    in plain Python, before any kernel runs, and a repeated call pays nothing for the checks.
    """

    def traced(arrays: list[Any], structure: Any, options: tuple[tuple[type, Any], ...], on_cpu: bool) -> T:
        pairs = zip(vary_together(arrays), options, strict=True)
        leaves = [option if x is None else x for x, (_, option) in pairs]
        args, kwargs = structure.unflatten(leaves)
        with current_target().pinned() if on_cpu else contextlib.nullcontext():  # spares two traces of three
            return fn(*args, **kwargs)

    traced.__name__ = traced.__qualname__ = fn.__name__  # the name in jaxprs and profiles
    jitted = jax.jit(traced, static_argnums=(1, 2, 3))

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = [x if is_array(x) else None for x in leaves]
        # The type is part of the key because 1, 1.0 and True are equal.
        options = tuple((type(None), None) if is_array(x) else (type(x), x) for x in leaves)
        return jitted(arrays, structure, options, is_sure_to_run_on_cpu())

    return call
