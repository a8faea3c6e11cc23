"""The kernels of linear attention, which carry a state from one step of the grid to the next.

The grid is batch × key heads × group × tiles of the value's width × chunks of tokens. Only the chunks must
come in order: the state's columns never mix, and each query head of a group walks along by itself.

The backward pass walks the other way and carries the state's gradient. At each chunk it needs the state that
the forward pass had there. Those states are computed again just before, so that a model holds them for one
layer at a time. JAX differentiates the chunk's arithmetic inside the kernel.

Every array here is [batch, key heads, group or 1, rows, columns].
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from zoo.core.call import pallas_call, tiled
from zoo.core.target import Target
from zoo.core.tiles import Axis, load, store
from zoo.ops.transformer.attention.linear_chunk import Tokens, through_chunk
from zoo.templates.reduce import sum_over

_IN_ORDER = pltpu.CompilerParams(dimension_semantics=("parallel",) * 4 + ("arbitrary",))


@dataclasses.dataclass(frozen=True)
class Walk:
    """The tiles of one launch, and the direction in which it visits the chunks."""

    tokens: Axis
    values: Axis
    reverse: bool = False

    @staticmethod
    def of(target: Target, x: Tokens, *, backward: bool = False) -> "Walk":
        # A longer chunk touches the state less often, but the work within it grows with its square, and
        # faster still with a decay for each feature. The backward pass also stores a state for each chunk.
        by_feature = x.log_decay is not None and x.log_decay.shape[-1] > 1
        tokens, values = target.tiles(
            {"tokens": x.k.shape[-2], "values": x.v.shape[-1]},
            cpu=((8 if by_feature else 16) * (2 if backward else 1), 256),
            tpu=(64 if by_feature else 128, 256),
            gpu=(16, 32 if x.k.shape[-1] <= 64 else 16),
            matrix=True,
        )
        return Walk(tokens, values)

    def grid(self, x: Array) -> tuple[int, ...]:
        return (*x.shape[:3], self.values.count, self.tokens.count)

    def chunk(self, step: Any) -> Any:
        return self.tokens.count - 1 - step if self.reverse else step

    def spec(self, x: Any, *, by_token: bool = True, by_value: bool = False) -> pl.BlockSpec:
        """With `by_token` the rows are cut into chunks, and with `by_value` the columns into tiles."""
        rows = self.tokens.tile if by_token else x.shape[-2]
        columns = self.values.tile if by_value else x.shape[-1]

        def index(b: Any, h: Any, member: Any, j: Any, step: Any) -> tuple[Any, ...]:
            member = member if x.shape[2] > 1 else 0  # of the group
            return b, h, member, self.chunk(step) if by_token else 0, j if by_value else 0

        return pl.BlockSpec((None, None, None, rows, columns), index)

    def specs(self, x: Tokens) -> Tokens:
        return jax.tree.map(self.spec, x)._replace(v=self.spec(x.v, by_value=True))

    def state_spec(self, state: Any) -> pl.BlockSpec | None:
        return None if state is None else self.spec(state, by_token=False, by_value=True)

    def history_spec(self, states: Any) -> pl.BlockSpec:
        """For the states at all the chunks: [batch, key heads, chunks, key width, value width]."""
        block = (None, None, None, states.shape[-2], self.values.tile)
        return pl.BlockSpec(block, lambda b, h, _, j, step: (b, h, self.chunk(step), 0, j))

    def without_padding(self, tile: Array, *, by_token: bool = True, by_value: bool = False) -> Array:
        """Tokens that are all zeros leave the state as it is."""
        tile = self.tokens.mask(tile, self.chunk(pl.program_id(4)), 0) if by_token else tile
        return self.values.mask(tile, pl.program_id(3), 1) if by_value else tile

    def load(self, refs: Tokens) -> Tokens:
        x = jax.tree.map(lambda ref: self.without_padding(load(ref)), refs)
        return x._replace(v=self.values.mask(x.v, pl.program_id(3), 1))


def _state_shape(x: Tokens, heads: tuple[int, ...]) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((*heads, x.k.shape[-1], x.v.shape[-1]), jnp.float32)


@tiled
def linear_forward(target: Target, scale: float, x: Tokens, initial: Array | None) -> tuple[Array, Array]:
    """The outputs, and the last state."""
    walk = Walk.of(target, x)

    def linear_attention_kernel(refs: Tokens, initial_ref: Any, out_ref: Any, state_ref: Any) -> None:
        @pl.when(pl.program_id(4) == 0)
        def _() -> None:
            state_ref[...] = jnp.zeros_like(state_ref) if initial_ref is None else load(initial_ref)

        out, state = through_chunk(state_ref[...], walk.load(refs), scale)
        store(out_ref, out)
        state_ref[...] = state

    out, last = ShapeDtypeStruct((*x.q.shape[:-1], x.v.shape[-1]), x.q.dtype), _state_shape(x, x.q.shape[:3])
    out, last = pallas_call(
        linear_attention_kernel,
        [out, last],
        name="linear_attention",
        grid=walk.grid(x.q),
        in_specs=[walk.specs(x), walk.state_spec(initial)],
        out_specs=[walk.spec(out, by_value=True), walk.state_spec(last)],
        compiler_params=_IN_ORDER,
    )(x, initial)
    return out, last[:, :, :1]  # the heads of a group all end with the same


def _states(walk: Walk, x: Tokens, initial: Array | None) -> Array:
    """The state at the start of each chunk."""

    def states_kernel(refs: Tokens, initial_ref: Any, before_ref: Any, state_ref: Any) -> None:
        @pl.when(pl.program_id(4) == 0)
        def _() -> None:
            state_ref[...] = jnp.zeros_like(state_ref) if initial_ref is None else load(initial_ref)

        before_ref[...] = state_ref[...]
        state_ref[...] = through_chunk(state_ref[...], walk.load(refs), 1)[1]

    states = _state_shape(x, (*x.k.shape[:2], walk.tokens.count))
    return pallas_call(
        states_kernel,
        states,
        name="linear_attention_backward_states",
        grid=walk.grid(x.k),
        in_specs=[walk.specs(x), walk.state_spec(initial)],
        out_specs=walk.history_spec(states),
        scratch_shapes=[pltpu.VMEM((x.k.shape[-1], walk.values.tile), jnp.float32)],
        compiler_params=_IN_ORDER,
    )(x, initial)


@tiled
def linear_backward(
    target: Target, scale: float, x: Tokens, initial: Array | None, d_out: Array, d_last: Array
) -> tuple[Tokens, Array | None]:
    """The gradients of the tokens and of the initial state."""
    forward = Walk.of(target, x, backward=True)
    states, walk = _states(forward, x._replace(q=None), initial), dataclasses.replace(forward, reverse=True)

    def backward_kernel(
        refs: Tokens, state_ref: Any, d_out_ref: Any, d_last_ref: Any, d_refs: Tokens, d_state_ref: Any
    ) -> None:
        clean = functools.partial(walk.without_padding, by_value=True)
        is_first_of_group = pl.program_id(2) == 0

        @pl.when(pl.program_id(4) == 0)
        def _() -> None:
            d_state_ref[...] = jnp.where(is_first_of_group, clean(d_last_ref[...], by_token=False), 0)

        state = clean(state_ref[...], by_token=False)
        pull_back = jax.vjp(functools.partial(through_chunk, scale=scale), state, walk.load(refs))[1]
        d_state, gradients = pull_back((clean(load(d_out_ref)), d_state_ref[...]))
        jax.tree.map(store, d_refs, gradients)
        d_state_ref[...] = d_state

    # Programs that share an input each give their part of its gradient, and the parts are added up below.
    def parts(array: Array, count: int) -> ShapeDtypeStruct:
        shape = (count, *x.q.shape[:3], *array.shape[3:])
        return ShapeDtypeStruct(shape, array.dtype if shape == (1, *array.shape) else jnp.float32)

    def part_spec(part: ShapeDtypeStruct, by_value: bool = False) -> pl.BlockSpec:
        spec: Any = walk.spec(ShapeDtypeStruct(part.shape[1:], part.dtype), by_value=by_value)
        return pl.BlockSpec(
            (None, *spec.block_shape), lambda *ids: (0 if by_value else ids[3], *spec.index_map(*ids))
        )

    def total(array: Array, part: Array) -> Array:
        axes = [axis for axis, size in enumerate((1, *array.shape)) if part.shape[axis] != size]
        name = "linear_attention_backward_parts"
        return (sum_over(part, axes, dtype=array.dtype, name=name) if axes else part.astype(array.dtype))[0]

    d_x = jax.tree.map(lambda array: parts(array, walk.values.count), x)._replace(v=parts(x.v, 1))
    d_state = _state_shape(x, x.q.shape[:3])
    d_x, d_state = pallas_call(
        backward_kernel,
        [d_x, d_state],
        name="linear_attention_backward",
        grid=walk.grid(x.q),
        in_specs=[
            walk.specs(x),
            walk.history_spec(states),
            walk.spec(d_out, by_value=True),
            walk.state_spec(d_last),
        ],
        out_specs=[jax.tree.map(part_spec, d_x)._replace(v=part_spec(d_x.v, True)), walk.state_spec(d_state)],
        compiler_params=_IN_ORDER,
    )(x, states, d_out, d_last)
    return jax.tree.map(total, x, d_x), None if initial is None else total(initial, d_state[None])
