"""The grid runner: a Pallas kernel as one XLA loop on a CPU.

Pallas's interpreter carries every array through its loop and writes every block back at every step,
so its time grows as steps × array size. This loop reads the inputs where they lie and writes only the
blocks that the kernel stores to, so its time grows with the work.
"""

import functools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from zoo.backends import internals
from zoo.backends.internals import uninitialized_value
from zoo.backends.kernel import Kernel, block_shape, equations, margins

# Primitives that need real hardware. Interpreted, some of them give wrong answers without a word.
_REFUSED = {
    "prng_seed": "pltpu.prng_seed",
    "prng_random_bits": "pltpu.prng_random_bits",
    "get_barrier_semaphore": "pltpu.get_barrier_semaphore",
}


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
        for side in mapping.block_shape:
            if not isinstance(side, pl.Blocked | pl.Squeezed | pl.Element):
                yield f"pl.{type(side).__name__} blocks"
    for equation in equations(kernel):
        name = equation.primitive.name
        # `jax.random.key` has a primitive called prng_seed too. That one returns a key, and works.
        if name in _REFUSED and not (name == "prng_seed" and equation.outvars):
            yield _REFUSED[name]
        if name == "dma_start" and equation.params["tree"].unflatten(equation.invars)[-1] is not None:
            yield "pltpu.make_async_remote_copy"


def run(launch: Kernel, *args: Array) -> list[Array]:
    """Execute a kernel on its operands."""
    jaxpr, grid_mapping, name = launch.body, launch.mapping, launch.name
    for feature in _unsupported(jaxpr, grid_mapping):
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
    outputs = range(len(inputs), len(mappings))

    # home[i] is the buffer of operand i. An aliased output lives in its input's buffer.
    home = [launch.aliases.get(i, i) for i in range(len(mappings))]

    # Padding, fresh outputs and scratch hold NaN, so that a kernel that relies on them shows it.
    padding: dict[int, list[tuple[int, int]]] = {}
    for i, mapping in zip(home, mappings, strict=True):
        needed = margins(mapping)
        padding[i] = [max(pair) for pair in zip(padding.get(i, needed), needed, strict=True)]
    buffers = {}
    for i, margin in padding.items():
        aval = mappings[i].array_aval
        array = inputs[i] if i < len(inputs) else fresh_output(aval, f"{name} {i}")
        buffers[i] = lax.pad(array, uninitialized_value((), aval.dtype), [(*pair, 0) for pair in margin])

    # "Discharging" turns a kernel that stores to refs into a pure function from blocks to blocks.
    kernel, constants, scratch_avals = internals.kernel_to_hlo_jaxpr(jaxpr, (), grid_mapping)
    stored = [i for i, is_stored in enumerate(written_refs(jaxpr)[len(scalars) :][: len(home)]) if is_stored]
    for i in {home[i] for i in stored}:
        if not updates_in_place(buffers[i].dtype):
            buffers[i] = _as_type(buffers[i], jnp.uint16)

    def step(number: Array, carry: Any) -> Any:
        changed, scratch = carry
        current = buffers | changed
        ids = _unravel(number, grid)
        axes = [internals.GridAxis(index, size) for index, size in zip(ids, grid, strict=True)]
        # `pl.program_id` reads this environment. The axes that `vmap` added are hidden from it.
        with internals.grid_env([axis for n, axis in enumerate(axes) if n not in grid_mapping.vmapped_dims]):
            starts = [
                [jnp.int32(s) for s in m.compute_start_indices_interpret(ids, *scalars)] for m in mappings
            ]
            blocks = [_read(current[i], start, m) for i, start, m in zip(home, starts, mappings, strict=True)]
            results = jax.core.eval_jaxpr(kernel, constants, *scalars, *blocks, *scratch)[len(scalars) :]
        for i in stored:
            current[home[i]] = _write(current[home[i]], starts[i], mappings[i], results[i])
        return {i: current[i] for i in changed}, results[len(mappings) :]

    carry = (
        {home[i]: buffers[home[i]] for i in stored},
        [uninitialized_value(aval.shape, aval.dtype) for aval in scratch_avals],
    )
    steps = math.prod(grid)
    if isinstance(steps, int) and steps == 1:  # without a loop, XLA can fuse the kernel with its neighbours
        carry = step(jnp.int32(0), carry)
    elif not isinstance(steps, int) or steps > 0:
        carry = lax.fori_loop(jnp.int32(0), jnp.int32(steps), step, carry)
    buffers |= carry[0]

    def unpadded(i: int) -> Array:
        before = [low for low, _ in padding[home[i]]]
        ends = [low + size for low, size in zip(before, mappings[i].array_aval.shape, strict=True)]
        return _as_type(lax.slice(buffers[home[i]], before, ends), mappings[i].array_aval.dtype)

    return [unpadded(i) for i in outputs]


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
