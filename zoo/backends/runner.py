"""The grid runner: a Pallas kernel as one XLA loop on a CPU.

Pallas's interpreter carries every array through its loop and writes every block back at every step,
so its time grows as steps × array size. This loop reads the inputs where they lie and writes only the
blocks that the kernel stores to, so its time grows with the work.

A TPU copies a block in when its position changes, and copies an output's block back when it moves on. Mostly
that gives the same values as reading and writing the array at every step, which is what this loop does.
Where it would not, the loop holds the block as a TPU does: see `_held_blocks`.
"""

import functools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Literal

from zoo.backends import internals
from zoo.backends.internals import uninitialized_value
from zoo.backends.kernel import Kernel, block_shape, equations, margins
from zoo.backends.rewriting import rewrite

# Primitives that need real hardware. Interpreted, some of them give wrong answers without a word.
_REFUSED = {
    "prng_seed": "pltpu.prng_seed",
    "prng_random_bits": "pltpu.prng_random_bits",
    "get_barrier_semaphore": "pltpu.get_barrier_semaphore",
}


class _State(NamedTuple):
    """What one step hands to the next. The keys are operands' numbers."""

    buffers: dict[int, Array]  # the arrays that change
    scalars: dict[int, Array]  # the prefetched scalars that the kernel stores to
    starts: dict[int, list[Array]]  # where the held blocks came from
    blocks: dict[int, Array]  # the held blocks
    scratch: list[Array]


def updates_in_place(dtype: Any) -> bool:
    """Before JAX 0.12, XLA converts a whole bfloat16 array to float32 and back in order to change a part."""
    return dtype != jnp.bfloat16 or jax.__version_info__ >= (0, 12)


def written_refs(kernel: Any) -> list[bool]:
    """For each of a traced kernel's refs, whether the kernel stores to it."""
    stores = [e for e in kernel.effects if isinstance(e, internals.WriteEffect | internals.AccumEffect)]
    return [any(store.input is ref for store in stores) for ref in kernel.invars]


def with_position_at_hand(kernel: Callable[..., None], rank: int) -> Callable[..., None]:
    """Let a kernel call `pl.program_id` inside a branch or a loop, where `run` could not answer it."""

    def wrapped(*refs: Any, **named_refs: Any) -> None:
        axes: list[Any] = [(pl.program_id(n), pl.num_programs(n)) for n in range(rank)]
        with internals.grid_env([internals.GridAxis(*axis) for axis in axes]):
            return kernel(*refs, **named_refs)

    return functools.update_wrapper(wrapped, getattr(kernel, "func", kernel))


def _unsupported(kernel: Any, grid_mapping: Any) -> Iterator[str]:
    for mapping in grid_mapping.block_mappings:
        for entry in mapping.block_shape:
            if not isinstance(entry, pl.Blocked | pl.Squeezed | pl.Element):
                yield f"pl.{type(entry).__name__} blocks"
    for equation in equations(kernel):
        name = equation.primitive.name
        # `jax.random.key` has a primitive called prng_seed too. That one returns a key, and works.
        if name in _REFUSED and not (name == "prng_seed" and equation.outvars):
            yield _REFUSED[name]
        if name == "dma_start" and equation.params["tree"].unflatten(equation.invars)[-1] is not None:
            yield "pltpu.make_async_remote_copy"


def _in_hbm(mapping: Any) -> bool:
    """Whether the kernel's ref is the array itself, and not a copy of a block."""
    return mapping.block_aval.memory_space in (pl.ANY, pltpu.HBM)


def _held_blocks(launch: Kernel, refs: Sequence[Any], stored: set[int]) -> list[int]:
    """The operands whose blocks must be copies that last until their positions change.

    These are an input that the kernel stores to, and both halves of an aliased pair if it uses both.
    """
    held = {i for i in stored if i < launch.mapping.num_inputs}
    for new, old in launch.aliases.items():
        if old >= 0 and any(x is refs[old] for equation in launch.body.eqns for x in equation.invars):
            held |= {old, new} if new in stored else set()
    return [i for i in sorted(held) if not _in_hbm(launch.mapping.block_mappings[i])]


def _last_start(mapping: Any) -> list[int]:
    """Where the last block starts along each axis of the padded array."""
    axes = zip(mapping.array_aval.shape, margins(mapping), block_shape(mapping), strict=True)
    return [before + size + after - tile for size, (before, after), tile in axes]


def _can_move(mapping: Any) -> bool:
    indices = mapping.index_map_jaxpr.jaxpr.outvars
    return any(
        last > 0 and not isinstance(index, Literal)
        for last, index in zip(_last_start(mapping), indices, strict=True)
    )


def run(launch: Kernel, *args: Array) -> list[Array]:
    """Execute a kernel on its operands."""
    grid_mapping, aliases = launch.mapping, launch.aliases
    for feature in _unsupported(launch.body, grid_mapping):
        raise NotImplementedError(
            f"The grid runner cannot run {feature}, which only an accelerator has. "
            'To simulate a TPU, launch the kernel inside `with zoo.config(target="tpu-interpret"):`.'
        )

    # Operands arrive as: traced grid sizes, prefetched scalars, inputs. Outputs come after the inputs.
    rest = iter(args)
    grid = [size if isinstance(size, int) else jnp.int32(next(rest)) for size in grid_mapping.grid]
    scalars = [next(rest) for _ in range(grid_mapping.num_index_operands)]
    inputs = list(rest)
    mappings = grid_mapping.block_mappings
    steps = math.prod(grid)

    # home[i] is the buffer of operand i. An aliased output lives in its input's buffer, and
    # a negative number is that of a prefetched scalar.
    home = [aliases.get(i, i) for i in range(len(mappings))]
    arrays = dict(enumerate([*scalars, *inputs], -len(scalars)))

    # Padding, fresh outputs and scratch hold NaN, so that a kernel that relies on them shows it.
    padding: dict[int, list[tuple[int, int]]] = {}
    buffers = {}
    for i, mapping in zip(home, mappings, strict=True):
        needed = margins(mapping)
        pairs = zip(padding.get(i, needed), needed, strict=True)
        padding[i] = [(max(a[0], b[0]), max(a[1], b[1])) for a, b in pairs]
    for i, margin in padding.items():
        array = arrays[i] if i in arrays else fresh_output(mappings[i].array_aval, f"{launch.name} {i}")
        buffers[i] = lax.pad(array, uninitialized_value((), array.dtype), [(*pair, 0) for pair in margin])

    # An aliased pair that stays in HBM is one memory, even within a step.
    refs = launch.body.invars[len(scalars) :]
    in_hbm = [i for i, mapping in enumerate(mappings) if _in_hbm(mapping)]
    same = {refs[old]: refs[new] for new, old in aliases.items() if old in in_hbm and new in in_hbm}
    jaxpr = rewrite(launch.body, same)

    # "Discharging" turns a kernel that stores to refs into a pure function from blocks to blocks.
    kernel, constants, scratch_avals = internals.kernel_to_hlo_jaxpr(jaxpr, (), grid_mapping)
    written = written_refs(jaxpr)
    stored = {i for i in range(len(mappings)) if written[len(scalars) + i]}
    held = _held_blocks(launch, refs, stored)
    moving = [i for i in held if _can_move(mappings[i])]
    written_back = [i for i in held if i >= len(inputs)]
    written_through = sorted(stored.difference(held))
    for i in {home[i] for i in written_back + written_through}:
        if not updates_in_place(buffers[i].dtype):
            buffers[i] = _as_type(buffers[i], jnp.uint16)

    def locate(i: int, ids: Sequence[Array], tables: Sequence[Array]) -> list[Array]:
        """Where the block of operand i starts in its buffer."""
        start = [jnp.int32(s) for s in mappings[i].compute_start_indices_interpret(ids, *tables)]
        if i not in held and padding[home[i]] == margins(mappings[i]):
            return start  # `dynamic_slice` clamps it
        axes = zip(start, _last_start(mappings[i]), padding[home[i]], margins(mappings[i]), strict=True)
        return [jnp.clip(s, 0, last) + shared[0] - own[0] for s, last, shared, own in axes]

    def read(memory: dict[int, Array], i: int, start: Sequence[Array]) -> Array:
        return _read(memory[home[i]], start, mappings[i])

    def write(memory: dict[int, Array], i: int, start: Sequence[Array], block: Array) -> None:
        memory[home[i]] = _write(memory[home[i]], start, mappings[i], block)

    def step(number: Array, state: _State) -> _State:
        memory = buffers | state.buffers
        tables = [state.scalars.get(n, scalar) for n, scalar in enumerate(scalars)]
        ids = _unravel(number, grid)
        with _position(ids, grid, grid_mapping):
            starts = [locate(i, ids, tables) for i in range(len(mappings))]

            # Blocks that move on are written back first, and only then are new blocks fetched.
            moved = {i: jnp.any(jnp.stack(starts[i]) != jnp.stack(state.starts[i])) for i in moving}
            for i in sorted({*moving} & {*written_back}):
                left = state.starts[i]
                write(memory, i, left, jnp.where(moved[i], state.blocks[i], read(memory, i, left)))
            blocks = [state.blocks[i] if i in held else read(memory, i, at) for i, at in enumerate(starts)]
            for i in moving:
                blocks[i] = jnp.where(moved[i], read(memory, i, starts[i]), blocks[i])

            results = jax.core.eval_jaxpr(kernel, constants, *tables, *blocks, *state.scratch)
        tables, blocks = results[: len(scalars)], results[len(scalars) :]
        for i in written_through:
            write(memory, i, starts[i], blocks[i])
        return _State(
            buffers={i: memory[i] for i in state.buffers},
            scalars={n: tables[n] for n in state.scalars},
            starts={i: starts[i] for i in held},
            blocks={i: blocks[i] for i in held},
            scratch=blocks[len(mappings) :],
        )

    if not isinstance(steps, int) or steps > 0:
        origin = [jnp.int32(0)] * len(grid)
        with _position(origin, grid, grid_mapping):
            first = {i: locate(i, origin, scalars) for i in held}
        state = _State(
            buffers={home[i]: buffers[home[i]] for i in written_back + written_through},
            scalars={n: scalar for n, scalar in enumerate(scalars) if written[n]},
            starts=first,
            blocks={i: read(buffers, i, first[i]) for i in held},
            scratch=[uninitialized_value(aval.shape, aval.dtype) for aval in scratch_avals],
        )
        if isinstance(steps, int) and steps == 1:  # with no loop, XLA can fuse the kernel with its neighbours
            state = step(jnp.int32(0), state)
        else:
            state = lax.fori_loop(jnp.int32(0), jnp.int32(steps), step, state)
        buffers |= state.buffers
        for i in written_back:
            write(buffers, i, state.starts[i], state.blocks[i])

    def unpadded(i: int) -> Array:
        before = [low for low, _ in padding[home[i]]]
        ends = [low + size for low, size in zip(before, mappings[i].array_aval.shape, strict=True)]
        return _as_type(lax.slice(buffers[home[i]], before, ends), mappings[i].array_aval.dtype)

    return [unpadded(i) for i in range(len(inputs), len(mappings))]


def _position(ids: Sequence[Array], grid: Sequence[Any], grid_mapping: Any) -> AbstractContextManager:
    """The environment that `pl.program_id` reads. The axes that `vmap` added are hidden from it."""
    axes = [internals.GridAxis(index, size) for index, size in zip(ids, grid, strict=True)]
    return internals.grid_env([axis for n, axis in enumerate(axes) if n not in grid_mapping.vmapped_dims])


def fresh_output(aval: Any, label: str) -> Array:
    """An array of NaN, or of the least integer.

    XLA fills one array for all that look alike, and then copies it on a single core. A NaN has spare bits,
    so the label goes there to tell the arrays apart.
    """
    if aval.dtype != jnp.float32:
        return uninitialized_value(aval.shape, aval.dtype)
    bits = np.uint32(0x7FC00000 | zlib.crc32(label.encode()) % 2**22)
    return lax.broadcast(bits.view(np.float32), aval.shape)


def _read(buffer: Array, start: Sequence[Array], mapping: Any) -> Array:
    block = lax.dynamic_slice(buffer, start, block_shape(mapping), allow_negative_indices=False)
    return _as_type(block.reshape(mapping.block_aval.shape), mapping.block_aval.dtype)


def _write(buffer: Array, start: Sequence[Array], mapping: Any, block: Array) -> Array:
    block = _as_type(block.reshape(block_shape(mapping)), buffer.dtype)
    return lax.dynamic_update_slice(buffer, block, start, allow_negative_indices=False)


def _as_type(x: Array, dtype: Any) -> Array:
    """The same bits, read as another type."""
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def _unravel(number: Array, grid: Sequence[Any]) -> list[Array]:
    """The grid position of a step. The last axis moves fastest."""
    ids = []
    for size in reversed(grid):
        ids.append(lax.rem(number, jnp.int32(size)))
        number = lax.div(number, jnp.int32(size))
    return ids[::-1]
