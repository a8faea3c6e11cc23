"""A routine as a Pallas kernel again, for JAX's own Triton lowering, which JAX 0.12.2 has removed.

That lowering refuses scratch, scalar prefetch and lengths that are no power of two, and runs every step of a
grid at once. A routine has none of those troubles, so a GPU works without the `gpu` extra on an older JAX.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from zoo.backends.extras import how_to_install
from zoo.backends.gpu.routine import Routine
from zoo.backends.kernel import UnsupportedError
from zoo.backends.operations import ELEMENTWISE, Body, Op, Value

IS_AVAILABLE = jax.__version_info__ < (0, 12, 2)

_RENAMED = {name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")}
_PRECISIONS: dict[str, Any] = {"ieee": "highest", "tf32x3": "TF32_TF32_F32_X3"}


@functools.cache
def _triton() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        from jax.experimental.pallas import triton  # type: ignore[attr-defined, unused-ignore]

    return triton


def params(**options: Any) -> Any:
    return _triton().CompilerParams(**options)


def run(routine: Routine, *args: Array, **options: Any) -> list[Array]:
    """Offsets count through a whole array, so the kernel gets each one flat."""

    def kernel(*refs: Any) -> None:
        arrays = dict(zip([*routine.inputs, *routine.results], refs, strict=True))
        _run(routine.body, arrays | {None: pl.program_id(0)})

    kernel.__name__ = routine.name
    flat = [jax.ShapeDtypeStruct((math.prod(x.shape),), x.dtype) for x in routine.results]
    call = pl.pallas_call(
        kernel,
        flat,
        grid=(routine.programs,),
        input_output_aliases=routine.aliases(routine.results),
        **options,
    )
    is_wide = any(x.dtype.itemsize == 8 for op in routine.body.walk() for x in op.outputs)
    with jax.enable_x64(True) if is_wide else contextlib.nullcontext():
        results = call(*(x.reshape(-1) for x in args))
    return [y.reshape(x.shape) for x, y in zip(routine.outputs, results, strict=False)]


def _run(body: Body, outer: dict[Any, Any], *inputs: Any) -> list[Any]:
    """`outer` has the values that are known already, and under None the program's number."""
    values = outer | dict(zip(body.inputs, inputs, strict=True))

    def read(x: Value) -> Any:
        return values[x] if x.constant is None else jnp.asarray(x.constant, x.dtype)

    for op in body.ops:
        args, inner = [read(x) for x in op.inputs], [functools.partial(_run, b, values) for b in op.bodies]
        if inner:
            results = _control(op.name, args, *inner)
        else:
            results = [values[None] if op.name == "program_id" else _apply(op, *args)]
        values.update(zip(op.outputs, results, strict=False))
    return [read(x) for x in body.outputs]


def _control(name: str, args: list[Any], *bodies: Callable[..., list[Any]]) -> list[Any]:
    if name == "cond":
        return lax.cond(args[0], bodies[1], bodies[0])
    if name == "for":
        return lax.fori_loop(args[0], args[1], lambda i, carries: bodies[0](i, *carries), args[2:])
    return lax.while_loop(lambda carries: carries[0], lambda carries: bodies[0](*carries), args)


def _apply(op: Op, *args: Any) -> Any:
    name, params = op.name, op.params
    if name == "barrier":
        return _triton().debug_barrier()
    if name in ("load", "store"):
        ref, offsets, inside, x = args[0], *jnp.broadcast_arrays(*args[1:])
        mask = None if op.inputs[2].constant else inside
        if name == "store":
            return _triton().store(ref.at[offsets], x, mask=mask)
        return _triton().load(ref.at[offsets], mask=mask, other=None if mask is None else x)

    shape, dtype = op.outputs[0].shape, op.outputs[0].dtype
    if name in ELEMENTWISE:
        return _elementwise(name, dtype, *jnp.broadcast_arrays(*args))
    if name == "dot" and len(shape) == 2:
        precision = _PRECISIONS.get(params["precision"], lax.Precision.DEFAULT)
        return lax.dot(*args, precision=precision, preferred_element_type=dtype)
    if name == "reduce" and params["how"] in ("add", "max", "min"):
        (x,), axes = args, (params["axis"],)
        result = getattr(lax, f"reduce_{params['how'].replace('add', 'sum')}")(x, axes)
        if params["how"] == "add" or dtype.kind != "f":
            return result
        return jnp.where(lax.reduce_max((x != x).astype(jnp.int32), axes) > 0, dtype.type("nan"), result)
    if name == "cumulate" and params["how"] == "add":
        return lax.cumsum(args[0], params["axis"], params["reverse"])
    if name == "arange":
        return lax.iota(dtype, shape[0])
    if name == "transpose":
        return lax.transpose(args[0], params["order"])
    if name in ("reshape", "broadcast"):
        return jnp.reshape(args[0], shape) if name == "reshape" else jnp.broadcast_to(args[0], shape)
    what = "a batch of products" if name == "dot" else f"this reduction by {params['how']}"
    raise UnsupportedError(f"JAX's own Triton lowering lacks {what}. {how_to_install('gpu')}")


def _elementwise(name: str, dtype: Any, *args: Array) -> Array:
    if name == "convert":
        return lax.convert_element_type(args[0], dtype)
    if name == "bitcast":
        return lax.bitcast_convert_type(args[0], dtype)
    if name == "where":
        return lax.select(*args)
    if name in ("max", "min") and dtype.kind == "f":  # these would skip NaN
        a, b = args
        return lax.select((a > b if name == "max" else a < b) | (a != a), a, b)
    return getattr(lax, _RENAMED.get(name, name))(*args).astype(dtype)
