"""The fold template: a reduction written once, as `init`, `step` and `finish`.

For every output tile it computes

    carry = init()
    for each tile along the reduced axes:
        carry = step(ids, refs, carry)
    finish(ids, refs, carry)

The inner loop becomes the last axes of the grid, with the carry in scratch memory, so that only one tile of
each input is on the chip at a time.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from zoo.core.launch import Ids, Operands, Refs, launch_blocks
from zoo.core.target import Target


def fold(
    target: Target,
    init: Callable[[], Any],
    step: Callable[[Ids, Refs, Any], Any],
    finish: Callable[[Ids, Refs, Any], None] | None,
    *,
    name: str,
    grid: Sequence[int],
    over: Sequence[int],
    inputs: Operands,
    outputs: Operands,
    scalars: Mapping[str, Array] | None = None,
    span: Callable[..., tuple[Any, Any]] | None = None,
) -> list[Array]:
    """Reduce over some axes of a grid, and return the outputs.

    The arguments that are not listed are those of `zoo.core.launch.launch`.

    Args:
        init: Gives the first carry: a pytree of 32-bit arrays with at least two sides each.
        step: Gives the next carry from the tiles at one grid position.
        finish: Stores the outputs. It may read the inputs whose tiles do not move along the reduced axes.
            It is None for a scan, whose `step` stores a new output tile each time.
        over: The reduced axes of the grid, outermost first.
        span: From the arguments of an index map, the tiles `start, stop` to visit along the last reduced
            axis. The others are skipped: neither fetched nor computed.
    """
    over = [axis % len(grid) for axis in over]
    kept = [axis for axis in range(len(grid)) if axis not in over]
    loops = _Loops(init, step, finish or (lambda *_: None), span, grid, kept, over, list(scalars or {}))
    return _as_grid_axes(target, loops, inputs, outputs, name=name, scalars=scalars or {})


@dataclasses.dataclass(frozen=True)
class _Loops:
    init: Callable[[], Any]
    step: Callable[[Ids, Refs, Any], Any]
    finish: Callable[[Ids, Refs, Any], None]
    span: Callable[..., tuple[Any, Any]] | None
    grid: Sequence[int]
    kept: list[int]
    over: list[int]
    scalar_names: list[str]

    def position(self, ids: Sequence[Any]) -> Ids:
        """From loop order (kept axes, then reduced ones, 0 if absent) to the order of the caller's grid."""
        by_axis = dict(zip(self.kept + self.over, ids, strict=False))
        return tuple(by_axis.get(axis, jnp.int32(0)) for axis in range(len(self.grid)))

    def bounds(self, position: Ids, scalar_refs: Sequence[Any]) -> tuple[Array, Array]:
        """The span, kept inside the grid."""
        assert self.span is not None
        start, stop = self.span(*position, *scalar_refs)
        return jnp.int32(jnp.maximum(start, 0)), jnp.int32(jnp.minimum(stop, self.grid[self.over[-1]]))

    def scalar_refs(self, refs: Refs) -> list[Any]:
        return [getattr(refs, name) for name in self.scalar_names]


def _as_grid_axes(target: Target, loops: _Loops, inputs: Operands, outputs: Operands, **launch: Any) -> Any:
    carry_shapes, carry_structure = jax.tree.flatten(jax.eval_shape(lambda: loops.init()))
    rank = len(loops.grid)

    def body(ids: Ids, refs: Refs, *carry_refs: Any) -> None:
        position = loops.position(ids)

        def read() -> Any:
            return jax.tree.unflatten(carry_structure, [ref[...] for ref in carry_refs])

        def write(carry: Any) -> None:
            for ref, value in zip(carry_refs, jax.tree.leaves(carry), strict=True):
                ref[...] = value

        is_first = _all([position[axis] == 0 for axis in loops.over])
        is_last = _all([position[axis] == loops.grid[axis] - 1 for axis in loops.over])
        is_visited: Any = True
        if loops.span:
            start, stop = loops.bounds(position, loops.scalar_refs(refs))
            is_visited = (start <= ids[-1]) & (ids[-1] < stop)

        pl.when(is_first)(lambda: write(loops.init()))
        pl.when(is_visited)(lambda: write(loops.step(position, refs, read())))
        pl.when(is_last)(lambda: loops.finish(position, refs, read()))

    def index_in_loop_order(index: Callable[..., Any], *where: Any) -> Any:
        ids, scalar_refs = where[:rank], where[rank:]
        if loops.span:
            # A skipped step names the same tile as its neighbour, and a tile that stays is not fetched again.
            start, stop = loops.bounds(loops.position(ids), scalar_refs)
            ids = (*ids[:-1], jnp.maximum(jnp.minimum(jnp.maximum(ids[-1], start), stop - 1), 0))
        return index(*loops.position(ids), *scalar_refs)

    def reordered(operands: Operands) -> Operands:
        return {
            name: o and dataclasses.replace(o, index=functools.partial(index_in_loop_order, o.index))
            for name, o in operands.items()
        }

    return launch_blocks(
        target,
        body,
        grid=[loops.grid[axis] for axis in loops.kept + loops.over],
        inputs=reordered(inputs),
        outputs=reordered(outputs),
        scratch=carry_shapes,
        sequential=len(loops.over),
        **launch,
    )


def _all(conditions: Sequence[Any]) -> Any:
    return functools.reduce(jnp.logical_and, conditions) if conditions else True
