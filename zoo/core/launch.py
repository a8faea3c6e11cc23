"""The launcher: one kernel body on a TPU, a GPU or a CPU.

A body is a function `body(ids, refs)`. `ids` is its position in the grid, and `refs` has one attribute
for each operand: a ref to that operand's tile. The launcher absorbs what differs between targets.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from zoo.core.call import call_on
from zoo.core.compiled import is_float, varying_axes
from zoo.core.target import Target

Ids = tuple[Any, ...]
Refs = SimpleNamespace


@dataclasses.dataclass(frozen=True)
class Operand:
    """An array and its tiling, in the terms of a `pl.BlockSpec`.

    Attributes:
        array: The input, or a `jax.ShapeDtypeStruct` for an output.
        block: The shape of a tile. `None` is a side of one element that the body does not see.
            `pl.Element(n)` is a side whose index counts elements, so that tiles can overlap; such tiles
            must lie inside the array.
        index: From the grid position, followed by a ref for each scalar table, to the tile's index.
    """

    array: Any
    block: Sequence[Any]
    index: Callable[..., Sequence[Any]]


Operands = Mapping[str, Operand | None]


def launch(
    target: Target,
    body: Callable[[Ids, Refs], None],
    *,
    name: str,
    grid: Sequence[int],
    inputs: Operands,
    outputs: Operands,
    scalars: Mapping[str, Array] | None = None,
    aliases: Mapping[str, str] | None = None,
) -> list[Array]:
    """Run `body` at every position of the grid, in any order, and return the outputs.

    Args:
        target: From `per_target`.
        body: Reads `refs.NAME[...]` for inputs and stores to it for outputs.
        name: What profiles and `zoo.explain` call this kernel.
        grid: The number of tiles along each axis.
        inputs: By name. An optional input that is `None` is `None` in `refs` too.
        outputs: By name. Each tile must belong to one grid position.
        scalars: Small int32 vectors that the index maps and the body read one element at a time.
        aliases: From an output's name to the input whose memory it takes over. Tiles that no position
            visits keep their values. A TPU or a CPU then runs the grid in order, so that consecutive
            positions can work on one output tile.
    """
    common: dict[str, Any] = {"name": name, "inputs": inputs, "outputs": outputs, "scalars": scalars or {}}
    if aliases:
        ins = [*common["scalars"], *(key for key, operand in inputs.items() if operand)]
        outs = [key for key, operand in outputs.items() if operand]
        common["input_output_aliases"] = {ins.index(old): outs.index(new) for new, old in aliases.items()}
    sequential = len(grid) if aliases and target.platform != "gpu" else 0
    return launch_blocks(target, body, grid=grid, sequential=sequential, **common)


def launch_blocks(
    target: Target,
    body: Callable[..., None],
    *,
    name: str,
    grid: Sequence[int],
    inputs: Operands,
    outputs: Operands,
    scalars: Mapping[str, Array],
    scratch: Sequence[ShapeDtypeStruct] = (),
    sequential: int = 0,
    **options: Any,
) -> list[Array]:
    """Launch `body(ids, refs, *scratch)` with BlockSpecs. The last `sequential` grid axes run in order."""

    def kernel(scalar_refs: Any, in_refs: Any, out_refs: Any, scratch_refs: Any) -> None:
        refs = (
            _named(inputs, in_refs) | _named(outputs, out_refs) | dict(zip(scalars, scalar_refs, strict=True))
        )
        body(_grid_position(grid), Refs(**refs), *scratch_refs)

    def specs(operands: Operands) -> list[pl.BlockSpec]:
        return [pl.BlockSpec(tuple(o.block), _as_int32(o.index)) for o in _present(operands)]

    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=len(scalars),
        grid=tuple(grid),
        in_specs=specs(inputs),
        out_specs=specs(outputs),
        scratch_shapes=[pltpu.VMEM(s.shape, s.dtype) for s in scratch],
    )
    semantics: Any = ("parallel",) * (len(grid) - sequential) + ("arbitrary",) * sequential
    params = pltpu.CompilerParams(dimension_semantics=semantics)
    return _run(
        target,
        kernel,
        inputs,
        outputs,
        scalars,
        name=name,
        grid_spec=grid_spec,
        compiler_params=params,
        **options,
    )


def _run(
    target: Target,
    kernel: Callable[..., None],
    inputs: Operands,
    outputs: Operands,
    scalars: Mapping[str, Array],
    **options: Any,
) -> list[Array]:
    """Store the operands as the target needs them, call the kernel, and restore the outputs."""
    ins, outs = _present(inputs), _present(outputs)

    def stored(operand: Operand) -> tuple[tuple[int, ...], Any]:
        shape, dtype = operand.array.shape, operand.array.dtype
        tiles = [side if isinstance(side, int) else 1 for side in operand.block]
        shape = tuple(n or t for n, t in zip(shape, tiles, strict=True))  # an empty array must hold one tile
        no_float16 = target.platform == "tpu" and dtype == jnp.float16  # a TPU cannot load or store it
        return shape, jnp.float32 if no_float16 else dtype

    def prepare(operand: Operand) -> Array:
        shape, dtype = stored(operand)
        widths = [(0, padded - n) for padded, n in zip(shape, operand.array.shape, strict=True)]
        fill = jnp.nan if jnp.issubdtype(dtype, jnp.floating) else 0
        array = operand.array.astype(dtype)
        return array if shape == array.shape else jnp.pad(array, widths, constant_values=fill)

    def flat_kernel(*refs: Any) -> None:
        a, b, c = len(scalars), len(scalars) + len(ins), len(scalars) + len(ins) + len(outs)
        kernel(refs[:a], refs[a:b], refs[b:c], refs[c:])

    # The operands' names, for `zoo.source` and for error messages.
    names = [*scalars, *(key for key, operand in [*inputs.items(), *outputs.items()] if operand)]
    names += [f"carry{n}" for n in range(len(getattr(options.get("grid_spec"), "scratch_shapes", ())))]
    parameters = [inspect.Parameter(f"{name}_ref", inspect.Parameter.POSITIONAL_ONLY) for name in names]
    flat_kernel.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]

    arrays = [table if table.size else jnp.zeros(1, table.dtype) for table in scalars.values()]
    arrays += map(prepare, ins)
    # Integers from a `custom_vjp` carry a tangent, which would make JAX try to differentiate the kernel.
    arrays = [x if is_float(x) else jax.lax.stop_gradient(x) for x in arrays]
    varying = jax.sharding.ManualAxisType(varying=varying_axes(arrays))  # for `shard_map`
    out_shape = [ShapeDtypeStruct(*stored(o), manual_axis_type=varying) for o in outs]
    call = call_on(target, flat_kernel, out_shape, **options)
    if scalars and varying.varying:
        # Pallas maps over prefetched scalars with a loop of its own, whose types `shard_map` refuses.
        call = jax.custom_batching.sequential_vmap(call)
    results = call(*arrays)
    return [
        jax.lax.slice(result, (0,) * result.ndim, o.array.shape).astype(o.array.dtype)
        for result, o in zip(results, outs, strict=True)
    ]


def _present(operands: Operands) -> list[Operand]:
    return [operand for operand in operands.values() if operand is not None]


def _named(operands: Operands, refs: Sequence[Any]) -> dict[str, Any]:
    remaining = iter(refs)
    return {name: operand and next(remaining) for name, operand in operands.items()}


def _grid_position(grid: Sequence[int]) -> Ids:
    return tuple(pl.program_id(axis) for axis in range(len(grid)))


def _as_int32(index: Callable[..., Sequence[Any]]) -> Callable[..., Ids]:
    """An index map that gives int32 even when JAX's 64-bit mode would widen a plain 0."""
    return lambda *where: tuple(jnp.int32(i) for i in index(*where))
