"""Questions about the arrays that an operator or a kernel is given."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def is_shaped(value: Any) -> bool:
    """Whether this is an array, or a `jax.ShapeDtypeStruct` that stands for one."""
    return is_array(value) or isinstance(value, jax.ShapeDtypeStruct)


def is_float(value: Any) -> bool:
    return is_shaped(value) and jax.dtypes.issubdtype(value.dtype, np.floating)


def like(array: Any, dtype: Any = None) -> jax.ShapeDtypeStruct:
    """An output with the shape of `array`, and its type unless another is given."""
    return jax.ShapeDtypeStruct(array.shape, array.dtype if dtype is None else dtype)


def reduced_shape(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    """`shape` with 1 on each of `axes`."""
    return tuple(1 if axis in axes or axis - len(shape) in axes else n for axis, n in enumerate(shape))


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
