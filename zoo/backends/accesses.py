"""Masked loads and stores, and atomics, for the grid runner.

JAX "discharges" a kernel: it turns each ref into an array, and each store into a new array. Its rules for
these three primitives mishandle views, strides and edges. `REPLACEMENTS` has a primitive with a better rule
for each. The runner swaps them into its own copy of a kernel, so Pallas's interpreter stays as it is.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.extend.core import Primitive

from zoo.backends import internals
from zoo.backends.internals import uninitialized_value

_ATOMICS: dict[str, Callable[[Array, Array], Array]] = {
    "xchg": lambda old, new: new,
    "add": jnp.add,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
}


def _positions(array: Array, views: Sequence[Any], shape: tuple[int, ...]) -> Array:
    """Where each element of a view lies in the flattened array. Outside the array, that is `array.size`."""
    shapes = [array.shape]
    for view in views:
        shapes.append(view.transform_type(jax.core.ShapedArray(shapes[-1], array.dtype)).shape)

    # Start from the coordinates in the last view, and follow them back to the array.
    coordinates = [lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(len(shape))]
    inside = jnp.ones(shape, bool)
    for n, view in reversed(list(enumerate(views))):
        if isinstance(view, internals.NDIndexer):
            coordinates = _before_indexing(view, coordinates)
        elif isinstance(view, internals.ReshapeTransform):
            flat, inside = _flatten(coordinates, shapes[n + 1], inside)
            coordinates = list(jnp.unravel_index(flat, shapes[n]))
        else:
            raise NotImplementedError(
                f"The grid runner cannot run a masked or atomic access through a {type(view).__name__}."
            )
    flat, inside = _flatten(coordinates, array.shape, inside)
    return jnp.where(inside, flat, array.size)


def _before_indexing(indexer: Any, coordinates: list[Array]) -> list[Array]:
    """From coordinates in `ref[indexer]` to those in `ref`."""
    # As in NumPy, the axes of integer arrays take the place of those indices if they are adjacent.
    # Otherwise they come first.
    axes = [n for n, index in enumerate(indexer.indices) if not isinstance(index, pl.Slice)]
    first = axes[0] if axes and axes[-1] - axes[0] < len(axes) else 0
    last = first + len(indexer.int_indexer_shape)
    in_slices = iter(coordinates[:first] + coordinates[last:])
    found = []
    for index, size in zip(indexer.indices, indexer.shape, strict=True):
        if isinstance(index, pl.Slice):
            found.append(jnp.int32(index.start) + index.stride * next(in_slices))
        else:
            chosen = jnp.broadcast_to(jnp.int32(index), indexer.int_indexer_shape)[*coordinates[first:last]]
            found.append(jnp.where(chosen < 0, chosen + size, chosen))
    return found


def _flatten(coordinates: list[Array], shape: tuple[int, ...], inside: Array) -> tuple[Array, Array]:
    flat = jnp.zeros(inside.shape, jnp.int32)
    for coordinate, size in zip(coordinates, shape, strict=True):
        flat = flat * size + coordinate
        inside &= (coordinate >= 0) & (coordinate < size)
    return flat, inside


def _gather(array: Array, positions: Array) -> Array:
    found = array.ravel().at[positions].get(mode="clip")
    return jnp.where(positions < array.size, found, uninitialized_value((), array.dtype))


def _scatter(array: Array, positions: Array, values: Array) -> Array:
    return array.ravel().at[positions].set(values, mode="drop").reshape(array.shape)


def _load(shape: Any, array: Array, views: Any, mask: Any, other: Any, **_: Any) -> tuple[None, Array]:
    values = _gather(array, _positions(array, views, shape))
    if mask is None or other is None:
        return None, values
    return None, jnp.where(mask, values, jnp.asarray(other).astype(array.dtype))


def _swap(shape: Any, array: Array, views: Any, values: Any, mask: Any, **_: Any) -> tuple[Array, Array]:
    mask, positions = True if mask is None else mask, _positions(array, views, shape)
    old = jnp.where(mask, _gather(array, positions), values)
    return _scatter(array, jnp.where(mask, positions, array.size), values), old


def _atomic(
    shape: Any, array: Array, views: Any, values: Any, mask: Any, *, atomic_type: Any, **_: Any
) -> tuple[Array, Array]:
    def update(array: Array, lanes: tuple[Array, Array]) -> tuple[Array, Array]:
        old = _gather(array, lanes[0])
        return _scatter(array, lanes[0], _ATOMICS[atomic_type.value](old, lanes[1])), old

    positions = jnp.where(True if mask is None else mask, _positions(array, views, shape), array.size)
    if all(math.prod(getattr(view, "int_indexer_shape", ())) == 1 for view in views):
        return update(array, (positions, values))
    # An array of indices may name an element twice, so the lanes take turns.
    array, old = lax.scan(update, array, (positions.ravel(), jnp.ravel(values)))
    return array, old.reshape(shape)


def _replacement(name: str, rule: Callable[..., tuple[Array | None, Array]]) -> Primitive:
    """A primitive with the operands and the type of `original`, which `rule` discharges."""
    primitive = Primitive(name)

    @primitive.def_effectful_abstract_eval
    def _(*avals: Any, original: Primitive, result_shape: Any, **params: Any) -> Any:
        return original.abstract_eval(*avals, **params)

    @internals.register_discharge_rule(primitive)
    def _(*args: Any, args_tree: Any, result_shape: Any, **params: Any) -> Any:
        operands = args[-args_tree.num_leaves :]  # what comes before them depends on the version of JAX
        array, *others = args_tree.unflatten(operands)
        changed, result = rule(result_shape, jnp.asarray(array), *others, **params)
        return [changed, *[None] * (len(operands) - 1)], result

    return primitive


REPLACEMENTS = {
    "masked_load": _replacement("runner_load", _load),
    "masked_swap": _replacement("runner_swap", _swap),
    "atomic_rmw": _replacement("runner_atomic", _atomic),
}
