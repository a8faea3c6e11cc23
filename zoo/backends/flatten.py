"""The first pass: from a kernel's jaxpr to the few operations of `operations.py`.

Calls are inlined, each primitive is rewritten by its rule in `primitives.py` or `effects.py`, and whatever
has no effect on an output is dropped. This is the only pass that may refuse a kernel.
"""

from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from zoo.backends import effects, primitives  # noqa: F401  (importing them registers their rules)
from zoo.backends.kernel import Kernel, UnsupportedError, block_shape, margins
from zoo.backends.operations import Block, Body, Program, Value, constant, identifier, pruned
from zoo.backends.recorder import INT32, INT64, Recorder, checked_type


def flatten(kernel: Kernel) -> Program:
    """Raises `UnsupportedError` if the kernel needs something that the compiler lacks."""
    mapping, jaxpr = kernel.mapping, kernel.body
    grid = [constant(n, INT32) if isinstance(n, int) else Value((), INT32, "size") for n in mapping.grid]
    ids = [Value((), INT32, "id") for _ in grid]
    # `pl.program_id` does not count the axes that `vmap` has added.
    axes = [pair for n, pair in enumerate(zip(ids, grid, strict=True)) if n not in mapping.vmapped_dims]
    recorder = Recorder(axes)

    names = jaxpr.debug_info.arg_names or ()
    names = names if len(names) == len(jaxpr.invars) else ["ref"] * len(jaxpr.invars)
    refs = [recorder.ref_for(v.aval, identifier(name)) for v, name in zip(jaxpr.invars, names, strict=True)]
    scalars, rest = refs[: mapping.num_index_operands], refs[mapping.num_index_operands :]
    blocks = [
        _block(recorder, m, ref, ids + scalars) for m, ref in zip(mapping.block_mappings, rest, strict=False)
    ]
    if any(old < 0 for old in kernel.aliases.values()):
        raise UnsupportedError("an output is aliased to a prefetched scalar")

    semantics = kernel.semantics or ()
    return Program(
        name=kernel.name,
        grid=grid,
        ids=ids,
        scalars=scalars,
        inputs=blocks[: mapping.num_inputs],
        outputs=blocks[mapping.num_inputs :],
        scratch=rest[len(blocks) :],
        aliases={blocks[new]: blocks[old] for new, old in kernel.aliases.items()},
        declared=[
            n < len(semantics) and semantics[n] in ("parallel", pltpu.PARALLEL) for n in range(len(grid))
        ],
        mapped=tuple(mapping.vmapped_dims),
        body=pruned(recorder.body([], lambda: recorder.inline(jaxpr, refs))),
    )


def flatten_function(fn: Any, dtype: np.dtype) -> Body:
    """The operations of a JAX function of one scalar."""
    recorder, x = Recorder([]), Value((), dtype)
    jaxpr = jax.make_jaxpr(fn)(jax.ShapeDtypeStruct((), dtype))
    return pruned(recorder.body([x], lambda: recorder.inline(jaxpr, [x])))


def _block(recorder: Recorder, mapping: Any, ref: Value, position: list[Value]) -> Block:
    kinds, shape, array = mapping.block_shape, block_shape(mapping), mapping.array_aval
    for kind in kinds:
        if not isinstance(kind, pl.Blocked | pl.Squeezed | pl.Element):
            raise UnsupportedError(f"it uses pl.{type(kind).__name__} blocks")
    if 0 in shape or 0 in array.shape:
        raise UnsupportedError("one of its arrays is empty")
    if checked_type(array.dtype) != ref.dtype or getattr(mapping, "transforms", False):
        raise UnsupportedError("one of its BlockSpecs transforms its block")

    def starts() -> list[Value]:
        dtype = INT32 if max(array.shape, default=0) < 2**31 else INT64
        indices = [recorder.convert(i, dtype) for i in recorder.inline(mapping.index_map_jaxpr, position)]
        return [
            recorder.elementwise("mul", i, constant(size, dtype)) if isinstance(kind, pl.Blocked) else i
            for i, kind, size in zip(indices, kinds, shape, strict=True)
        ]

    squeezed = tuple(axis for axis, kind in enumerate(kinds) if isinstance(kind, pl.Squeezed))
    is_fetched = str(mapping.block_aval.memory_space).lower() not in ("any", "hbm")
    index_map = pruned(recorder.body([], starts))
    return Block(ref, array.shape, shape, squeezed, margins(mapping), index_map, is_fetched)
