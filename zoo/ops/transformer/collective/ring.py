"""Devices in a ring, each of which sends only to the next.

XLA runs a transfer and a kernel at the same time if neither needs the other's result. So each step here
sends one block and computes on a block that the device already has.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from zoo.core.operands import like, vary_together
from zoo.templates.elementwise import map_tiles

T = TypeVar("T")
S = TypeVar("S")


@dataclasses.dataclass(frozen=True)
class Ring:
    """The devices along one named axis of `jax.shard_map`."""

    axis_name: Hashable
    size: int

    @classmethod
    def along(cls, axis_name: Any) -> "Ring":
        if not isinstance(axis_name, str):
            raise TypeError(f"axis_name must be the name of one mesh axis, but got {axis_name!r}.")
        try:
            return cls(axis_name, lax.axis_size(axis_name))
        except NameError:
            raise ValueError(
                f"axis_name must name an axis of an enclosing jax.shard_map, but got {axis_name!r}. "
                "Call this operator inside shard_map, with a mesh that has that axis."
            ) from None

    def device(self, steps: Any = 0) -> Array:
        """The number of the device that is `steps` further round the ring than this one."""
        return (lax.axis_index(self.axis_name) + jnp.int32(steps)) % self.size

    def send(self, arrays: T, steps: int = 1) -> T:
        """Send arrays `steps` devices on, and give those that arrive from as far behind."""
        if steps % self.size == 0:
            return arrays
        pairs = [(source, (source + steps) % self.size) for source in range(self.size)]
        return lax.ppermute(arrays, self.axis_name, pairs)

    def varying(self, arrays: T) -> T:
        """Mark arrays as differing round the ring. One that was shared then gets its gradient summed."""
        return vary_together((arrays, self.device()))[0]

    def circulate(self, block: T, visit: Callable[[Array, T, S], S], state: S) -> S:
        """Call `state = visit(source, block, state)` with each device's block, this one's first.

        `source` is the device that the block started from. A block is sent on during its visit.
        """

        def step(number: Array, carry: tuple[T, S]) -> tuple[T, S]:
            block, state = carry
            return self.send(block), visit(self.device(-number), block, state)

        if self.size > 1:
            block, state = lax.fori_loop(0, self.size - 1, step, self.varying((block, state)))
        return visit(self.device(1), block, state)


def add(total: Array, term: Array, *, name: str) -> Array:
    """Add to a partial sum, which is float32 so that it is rounded once and not at every device."""
    return map_tiles(jnp.add, total, term, outputs=[like(total, jnp.float32)], name=name)[0]
