"""The staircase template: a fold in which each output tile needs only a short run of partners.

Cut the same rows in two ways, into tiles and into groups, and mark the pairs that share a row:

              group 0   group 1   group 2
    tile 0       ■
    tile 1       ■         ■         ■
    tile 2                           ■

The marks form a staircase, so there are fewer than tiles + groups of them, and not tiles × groups. One
side is the *owners*, which have the outputs, and the other side is their *partners*.

On a CPU or GPU each owner visits only its own run. A TPU's grid is a rectangle, in which even a skipped
step takes time. So there the marks are listed in order, and one grid axis walks down the list.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from zoo.core.launch import Ids, Operands, Refs
from zoo.core.target import Target
from zoo.templates.fold import fold


def fold_staircase(
    target: Target,
    step: Callable[[Ids, Refs, Array], Array],
    *,
    name: str,
    grid: Sequence[int],
    runs: tuple[Array, Array],
    inputs: Operands,
    output: Any,
    scalars: Mapping[str, Array],
) -> Array:
    """Sum over the last two axes of the grid (owners, ..., partners, depth), on the staircase alone.

    Args:
        step: From a grid position, its tiles and the float32 total so far, the next total.
        runs: For each owner, its first partner and the one after its last. An owner may share its first
            partner with earlier owners, but no other. An owner with an empty run gets zeros.
        output: The `Operand` that receives each finished total.
        scalars: As in `launch`. Index maps get them as one argument, with an attribute for each.
    """
    owners, *kept, partners, depth = grid
    tables = {**scalars, "first": runs[0], "stop": runs[1]}
    tile = tuple(side for side in output.block if side is not None)

    def init() -> Array:
        return jnp.zeros(tile, jnp.float32)

    def finish(ids: Ids, refs: Refs, total: Array) -> None:
        refs.out[...] = total.astype(refs.out.dtype)

    def launch(position: Callable[[Ids, Refs], Ids], span: Any, body: Any, end: Any, grid: Any) -> Array:
        """`position` turns a place in the grid that is launched into one in the caller's grid."""

        def split(where: Sequence[Any]) -> tuple[Ids, Refs]:
            return tuple(where[: len(grid)]), Refs(**dict(zip(tables, where[len(grid) :], strict=True)))

        def index(own: Callable[..., Any], *where: Any) -> Any:
            ids, refs = split(where)
            return own(*position(ids, refs), refs)

        def moved(operand: Any) -> Any:
            return dataclasses.replace(operand, index=functools.partial(index, operand.index))

        return fold(
            target,
            init,
            lambda ids, refs, total: body(position(ids, refs), refs, total),
            end,
            name=name,
            grid=grid,
            over=[-1],
            span=lambda *where: span(*split(where)),
            scalars=tables,
            inputs={key: moved(operand) for key, operand in inputs.items()},
            outputs={"out": moved(output)},
        )[0]

    def unflatten(number: Array) -> tuple[Array, Array]:
        return lax.div(number, jnp.int32(depth)), lax.rem(number, jnp.int32(depth))

    if target.platform != "tpu":
        return launch(
            lambda ids, refs: (*ids[:-1], *unflatten(ids[-1])),
            lambda ids, refs: (refs.first[ids[0]] * depth, refs.stop[ids[0]] * depth),
            step,
            finish,
            (owners, *kept, partners * depth),
        )

    def on_list(ids: Ids, refs: Refs) -> Ids:
        mark, d = unflatten(ids[-1])
        return refs.owner[mark], *ids[:-1], refs.partner[mark], d

    def walk(ids: Ids, refs: Refs, total: Array) -> Array:
        owner, *_, partner, d = ids
        first, stop = refs.first[owner], refs.stop[owner]
        total = lax.cond(first < stop, lambda: step(ids, refs, total), lambda: total)
        is_done = (first >= stop) | ((partner == stop - 1) & (d == depth - 1))
        pl.when(is_done)(lambda: finish(ids, refs, total))
        return jnp.where(is_done, 0, total)

    tables |= _list_marks(*runs, partners)
    return launch(
        on_list,
        lambda ids, refs: (0, refs.marks[0] * depth),
        walk,
        None,
        (*kept, (owners + partners) * depth),
    )


def _list_marks(first: Array, stop: Array, partners: int) -> dict[str, Array]:
    """The owner and partner of each mark. An owner with no partner is listed once, to store its zeros."""
    lengths = jnp.maximum(stop - first, 1)
    ends = jnp.cumsum(lengths, dtype=jnp.int32)
    mark = jnp.arange(len(first) + partners, dtype=jnp.int32)
    owner = jnp.minimum(jnp.searchsorted(ends, mark, side="right"), len(first) - 1).astype(jnp.int32)
    partner = jnp.minimum(mark + (first + lengths - ends)[owner], partners - 1)
    return {"owner": owner, "partner": partner, "marks": ends[-1:]}
