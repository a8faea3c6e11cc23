"""How arrays of any rank, which broadcast together, become the matrices that a kernel tiles.

Neighbouring axes are merged wherever every array allows it, which costs nothing. The last two merged axes are
cut into tiles, and each one before them is an axis of the grid. An array that is broadcast along an axis
keeps its one element there, so it is never stretched in memory.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from zoo.core.tiles import load


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which axes are merged.

    Attributes:
        shape: The shape that the arrays broadcast to.
        groups: For each merged axis, the axes that it stands for. There are at least two.
        reduced: The merged axes that are reduced.
    """

    shape: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]
    reduced: tuple[int, ...]

    @staticmethod
    def of(arrays: Sequence[Any], axes: Sequence[int] = ()) -> "Layout":
        """For a kernel that reduces these `axes`."""
        shape = jnp.broadcast_shapes(*(x.shape for x in arrays))
        reduced = {axis % len(shape) for axis in axes} if shape else set()
        shapes = [_with_rank(x.shape, len(shape)) for x in arrays]

        def role(axis: int) -> tuple[bool, ...]:
            return (axis in reduced, *(own[axis] == 1 for own in shapes))

        # An axis of length 1 is left out, unless it is the only one to reduce.
        kept = [axis for axis, size in enumerate(shape) if size != 1 or reduced == {axis}]
        groups = [tuple(group) for _, group in itertools.groupby(kept, role)]
        if len(groups) == 1 and len(groups[0]) > 1:
            groups = _rows_and_columns(groups[0], shape)
        groups = [()] * (2 - len(groups)) + groups
        merged_reduced = tuple(n for n, group in enumerate(groups) if group and group[0] in reduced)
        return Layout(shape, tuple(groups), merged_reduced)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The length of each merged axis."""
        return self._merged(self.shape)

    @property
    def reduced_in_tile(self) -> tuple[int, ...]:
        """Which of a tile's two axes are reduced: 0, 1, both or neither."""
        first = len(self.groups) - 2
        return tuple(axis - first for axis in self.reduced if axis >= first)

    def merge(self, array: Any) -> Any:
        """An input or an output's `jax.ShapeDtypeStruct`, with its axes merged. Booleans become bytes."""
        shape = self._merged(array.shape)
        if isinstance(array, ShapeDtypeStruct):
            return ShapeDtypeStruct(shape, array.dtype)
        return array.reshape(shape).astype(jnp.int8 if array.dtype == jnp.bool_ else array.dtype)

    def _merged(self, shape: Sequence[int]) -> tuple[int, ...]:
        own = _with_rank(shape, len(self.shape))
        return tuple(math.prod(own[axis] for axis in group) for group in self.groups)


def _with_rank(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


def _rows_and_columns(axes: tuple[int, ...], shape: Sequence[int]) -> list[tuple[int, ...]]:
    """Cut a run of axes in two, with enough of them in the columns to fill a vector register."""
    cut = len(axes) - 1
    while cut > 1 and math.prod(shape[axis] for axis in axes[cut:]) < 128:
        cut -= 1
    return [axes[:cut], axes[cut:]]


def load_all(refs: Sequence[Any], arrays: Sequence[Any]) -> list[Array]:
    """The tiles of arrays that went through `Layout.merge`: in 32 bits, or booleans again."""
    return [
        load(ref) != 0 if x.dtype == jnp.bool_ else load(ref) for ref, x in zip(refs, arrays, strict=True)
    ]


def broadcast_spec(array: Any, block: Sequence[int | None], index_map: Callable[..., Any]) -> pl.BlockSpec:
    """`pl.BlockSpec(block, index_map)`, except that along an axis of length 1 every step gets that element.

    The block is for the array's last axes.
    """
    shape = array.shape[-len(block) :]

    def index(*ids: Any) -> tuple[Any, ...]:
        return tuple(0 if size == 1 else i for size, i in zip(shape, index_map(*ids), strict=True))

    return pl.BlockSpec([n and (1 if size == 1 else n) for size, n in zip(shape, block, strict=True)], index)


def for_each_matrix(launch: Callable[..., Any], *arrays: Any) -> Any:
    """Apply a launch that takes matrices to stacks of them, which have one rank and broadcast together.

    This is still one launch: under `jax.vmap`, Pallas puts one more axis at the front of the grid.
    """
    stack = jnp.broadcast_shapes(*(x.shape[:-2] for x in jax.tree.leaves(arrays)))
    if 0 in stack:
        one = jax.eval_shape(launch, *jax.tree.map(lambda x: ShapeDtypeStruct(x.shape[-2:], x.dtype), arrays))
        return jax.tree.map(lambda y: jnp.zeros((*stack, *y.shape), y.dtype), one)

    def shared(x: Array) -> list[int]:
        return [axis for axis, size in enumerate(stack) if x.shape[axis] != size]

    for axis in reversed(range(len(stack))):
        launch = jax.vmap(launch, jax.tree.map(lambda x, axis=axis: None if axis in shared(x) else 0, arrays))
    return launch(*jax.tree.map(lambda x: x.squeeze(shared(x)), arrays))
