"""One launch for one target: `pl.pallas_call`, with what it needs in order to take any operands."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from zoo.backends import derivatives  # noqa: F401  (importing it registers its rules)
from zoo.backends.lowering import ON_CPU, TRITON
from zoo.backends.runner import with_position_at_hand
from zoo.core.operands import is_array, is_float, is_shaped, varying_axes
from zoo.core.target import Target


def launch(
    kernel: Callable[..., None], out_shape: Any, options: dict[str, Any], args: Sequence[Any], target: Target
) -> Any:
    """`pl.pallas_call(kernel, out_shape, **options)(*args)`."""
    options, is_gpu = dict(options), target.platform == "gpu"
    params = options.get("compiler_params")
    if not isinstance(params, pltpu.CompilerParams) and not (is_gpu and hasattr(params, "num_warps")):
        options["compiler_params"] = None
    options["interpret"] = target.interpret or (TRITON if is_gpu else False)
    if target.interpret in ON_CPU:
        grid = _option(options, "grid", ())
        kernel = with_position_at_hand(kernel, len(grid) if isinstance(grid, tuple | list) else 1)

    if target.platform == "tpu":
        if jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            options = _with_int32_indices(options)
        # A TPU cannot load or store float16, so the kernel gets float32. One that insists on float16 keeps
        # it, and then the TPU's compiler says why it refuses.
        if any(is_float(x) and x.dtype == jnp.float16 for x in jax.tree.leaves((args, out_shape))):
            with contextlib.suppress(TypeError, ValueError):
                return _call(kernel, out_shape, options, args, float16_as=jnp.float32)
    return _call(kernel, out_shape, options, args, float16_as=jnp.float16)


def _call(
    kernel: Callable[..., None], out_shape: Any, options: dict[str, Any], args: Sequence[Any], float16_as: Any
) -> Any:
    scalars, varying = _option(options, "num_scalar_prefetch", 0), varying_axes(args)

    def stored(x: Any, block: Sequence[Any]) -> tuple[tuple[int, ...], Any]:
        """The shape and type that the kernel sees. An empty axis grows to one block of padding."""
        tiles = [n if isinstance(n, int) else 1 for n in block] if len(block) == x.ndim else x.shape
        shape = tuple(n or tile for n, tile in zip(x.shape, tiles, strict=True))
        return shape, float16_as if x.dtype == jnp.float16 else x.dtype

    def as_input(x: Any, block: Sequence[Any]) -> Any:
        if not is_array(x) or jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
            return x
        shape, dtype = stored(x, block)
        padding = jnp.nan if is_float(x) else 0
        x = x.astype(dtype) if shape == x.shape else jnp.full_like(x, padding, dtype, shape)
        # Integers from a `custom_vjp` carry a tangent, which would make JAX try to differentiate the kernel.
        return x if jnp.issubdtype(dtype, jnp.inexact) else lax.stop_gradient(x)

    def as_output(x: Any, block: Sequence[Any]) -> Any:
        if not is_shaped(x):
            return x
        shape, dtype = stored(x, block)
        x = ShapeDtypeStruct(x.shape, x.dtype) if is_array(x) else x
        # Under `shard_map`, an output varies along the axes where an input does, unless it says otherwise.
        across_devices = x.manual_axis_type or jax.sharding.ManualAxisType(varying=varying)
        return x.update(shape=shape, dtype=dtype, manual_axis_type=across_devices)

    def restored(y: Any, wanted: Any) -> Any:
        if not is_shaped(wanted):
            return y
        y = y if y.shape == wanted.shape else lax.slice(y, (0,) * y.ndim, wanted.shape)
        return y.astype(jnp.float16) if wanted.dtype == jnp.float16 else y

    tables = jax.tree.map(lambda x: as_input(x, [1] * jnp.ndim(x)), tuple(args[:scalars]))
    inputs = _map_with_blocks(as_input, tuple(args[scalars:]), _option(options, "in_specs"))
    outputs = _map_with_blocks(as_output, out_shape, _option(options, "out_specs"))
    call = pl.pallas_call(kernel, outputs, **options)
    if scalars and varying:
        # Pallas maps over prefetched scalars with a loop of its own, whose types `shard_map` refuses.
        call = jax.custom_batching.sequential_vmap(call)
    results, structure = jax.tree.flatten(call(*tables, *inputs))
    return jax.tree.unflatten(structure, map(restored, results, jax.tree.leaves(out_shape)))


def _option(options: dict[str, Any], name: str, default: Any = None) -> Any:
    """An argument that may stand by itself or in a `grid_spec`."""
    return getattr(options.get("grid_spec"), name, options.get(name, default))


def _map_with_blocks(fn: Callable[[Any, Any], Any], operands: Any, specs: Any) -> Any:
    """`fn(operand, block shape)` for each. If the specs do not match the operands, Pallas will say so."""
    (leaves, structure), specs = jax.tree.flatten(operands), jax.tree.leaves(specs)
    blocks = [getattr(spec, "block_shape", None) or () for spec in specs]
    blocks = blocks if len(blocks) == len(leaves) else [()] * len(leaves)
    return jax.tree.unflatten(structure, map(fn, leaves, blocks))


def _with_int32_indices(options: dict[str, Any]) -> dict[str, Any]:
    """In JAX's 64-bit mode a plain 0 in an index map would be an int64, which a TPU does not have."""

    def narrowed(spec: Any) -> Any:
        def index_map(*args: Any) -> Any:
            return jax.tree.map(lambda i: jnp.int32(i) if isinstance(i, int) else i, spec.index_map(*args))

        return spec.replace(index_map=index_map) if getattr(spec, "index_map", None) else spec

    names = [name for name in ("in_specs", "out_specs") if _option(options, name) is not None]
    specs = {name: jax.tree.map(narrowed, _option(options, name)) for name in names}
    if not options.get("grid_spec"):
        return options | specs
    grid_spec = copy.copy(options["grid_spec"])
    vars(grid_spec).update(specs)
    return options | {"grid_spec": grid_spec}
