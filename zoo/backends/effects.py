"""The rules for JAX's primitives that touch refs, and for calls, branches and loops. See `primitives.py`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from zoo.backends.kernel import UnsupportedError
from zoo.backends.operations import Op, Value, constant
from zoo.backends.recorder import INT32, Recorder, rule, unwritten

# Refs


def _indexed(r: Recorder, ref: Any, transforms: Sequence[Any], *, slides: bool = True) -> Value:
    """The part of a ref that some indexing picks. Without `slides`, it may reach outside."""
    if not isinstance(ref, Value):  # the result of `ref.at[...]`
        ref, transforms = ref.ref, (*ref.transforms, *transforms)
    for transform in transforms:
        if not hasattr(transform, "indices"):
            raise UnsupportedError(f"it applies a {type(transform).__name__} to a ref")
        parts = [
            (i.start, i.size, i.stride) if isinstance(i, pl.Slice) else (i, None, 1)
            for i in transform.indices
        ]
        if any(getattr(start, "shape", ()) or isinstance(size, Value) for start, size, _ in parts):
            raise UnsupportedError("it indexes a ref with an array, or with a slice of traced size")
        starts, sizes, steps = zip(*parts, strict=True) if parts else ((), (), ())
        axes = zip(starts, sizes, ref.shape, strict=True)
        firsts = [_from_the_end(r, s, whole) if slides or size is None else s for s, size, whole in axes]
        ref = r.window(ref, firsts, sizes, steps, slides=slides)
    return ref


def _from_the_end(r: Recorder, start: Value | int, size: int) -> Value | int:
    """As in Python, a negative index counts from the end."""
    if not isinstance(start, Value) or start.constant is not None:
        number = int(start.constant if isinstance(start, Value) else start)
        return number + size * (number < 0)
    start = r.index(start)
    is_negative = r.elementwise("lt", start, constant(0, INT32))
    return r.elementwise("where", is_negative, r.elementwise("add", start, constant(size, INT32)), start)


@rule("get")
def _get(r: Recorder, equation: Any, ref: Value, *index: Value) -> Value:
    return r.load(_indexed(r, ref, equation.params["tree"].unflatten(index)))


@rule("swap", "addupdate")
def _swap(r: Recorder, equation: Any, ref: Value, x: Value, *index: Value) -> list[Value]:
    ref = _indexed(r, ref, equation.params["tree"].unflatten(index))
    old = r.load(ref)
    r.store(ref, x if equation.outvars else r.elementwise("add", old, x))
    return [old] * len(equation.outvars)


def _masked(r: Recorder, ref: Value, mask: Value | None, other: Value | None) -> list[Value]:
    """The inputs of a masked operation."""
    other = constant(unwritten(ref.dtype), ref.dtype) if other is None else r.convert(other, ref.dtype)
    mask = constant(True, bool) if mask is None else r.convert(mask, np.dtype(bool))
    return [ref, r.broadcast(other, ref.shape), r.broadcast(mask, ref.shape)]


@rule("masked_load")
def _masked_load(r: Recorder, equation: Any, *args: Value) -> Value:
    ref, transforms, mask, other = equation.params["args_tree"].unflatten(args)
    ref = _indexed(r, ref, transforms, slides=False)
    return r.op("masked_load", _masked(r, ref, None if other is None else mask, other), ref.shape, ref.dtype)


@rule("masked_swap")
def _masked_swap(r: Recorder, equation: Any, *args: Value) -> Value:
    ref, transforms, x, mask = equation.params["args_tree"].unflatten(args)
    inputs = _masked(r, _indexed(r, ref, transforms, slides=False), mask, x)
    old = r.op("masked_load", inputs, x.shape, x.dtype)
    r.ops.append(Op("masked_store", inputs, []))
    return old


@rule("dma_start")
def _copy(r: Recorder, equation: Any, *args: Value) -> list[Value]:
    source, destination, *_, device = equation.params["tree"].unflatten(args)
    if device is not None or equation.params.get("add"):
        raise UnsupportedError("it copies to another device, or adds as it copies")
    source, destination = _indexed(r, source, ()), _indexed(r, destination, ())
    if (source.shape, source.dtype) != (destination.shape, destination.dtype):
        raise UnsupportedError("it copies between refs that differ in shape or type")
    r.store(destination, r.load(source))
    return []


@rule("dma_wait", "delay", "add_dependency", "debug_barrier_p")
def _nothing(r: Recorder, *_: Any) -> list[Value]:
    return []


@rule("run_scoped")
def _scoped(r: Recorder, equation: Any, *args: Value) -> list[Value]:
    jaxpr = equation.params["jaxpr"]
    refs = [r.ref_for(v.aval, "scoped") for v in jaxpr.invars[len(args) - len(jaxpr.constvars) :]]
    for ref in refs:
        r.allocate(ref, constant(unwritten(ref.dtype), ref.dtype))
    return r.inline(jaxpr, [*args, *refs])


# Calls, branches and loops


@rule("program_id", "num_programs")
def _grid(r: Recorder, equation: Any) -> Value:
    return r.axes[equation.params["axis"]][equation.primitive.name == "num_programs"]


@rule("jit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")
def _call(r: Recorder, equation: Any, *args: Value) -> list[Value]:
    return r.inline(equation.params.get("jaxpr") or equation.params["call_jaxpr"], args)


def _like(values: Sequence[Value], name: str) -> list[Value]:
    return [Value(x.shape, x.dtype, name) for x in values]


@rule("cond")
def _cond(r: Recorder, equation: Any, which: Value, *args: Value) -> list[Value]:
    bodies = [r.body([], functools.partial(r.inline, branch, args)) for branch in equation.params["branches"]]
    r.ops.append(Op("cond", [which], results := _like(bodies[0].outputs, "chosen"), bodies=bodies))
    return results


def _loop(r: Recorder, firsts: Sequence[Value], *parts: Callable[[list[Value]], list[Value]]) -> list[Value]:
    """`parts` are the test and the step, as functions of the carries."""
    carries = _like(firsts, "carry")
    bodies = [r.body(carries, functools.partial(part, carries)) for part in parts]
    r.ops.append(Op("while", list(firsts), results := _like(firsts, "carry"), bodies=bodies))
    return results


@rule("while")
def _while(r: Recorder, equation: Any, *args: Value) -> list[Value]:
    p = equation.params
    a, b = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
    return _loop(
        r,
        args[b:],
        lambda carries: r.inline(p["cond_jaxpr"], [*args[:a], *carries]),
        lambda carries: r.inline(p["body_jaxpr"], [*args[a:b], *carries]),
    )


@rule("scan")
def _scan(r: Recorder, equation: Any, *args: Value) -> list[Value]:
    p, length = equation.params, equation.params["length"]
    if "ft_in" in p:  # from JAX 0.11 on
        fixed, firsts, xs = (list(part) for part in p["ft_in"].update(args).unpack())
    else:
        a, b = p["num_consts"], p["num_consts"] + p["num_carry"]
        fixed, firsts, xs = list(args[:a]), list(args[a:b]), list(args[b:])
    stacks = [r.allocate(r.ref_for(v.aval, "stacked")) for v in equation.outvars[len(firsts) :]]

    def step(carries: list[Value]) -> list[Value]:
        count, *carries = carries
        i = r.elementwise("sub", constant(length - 1, INT32), count) if p["reverse"] else count
        results = r.inline(p["jaxpr"], [*fixed, *carries, *(r.slab(x, 0, i, None) for x in xs)])
        for stack, y in zip(stacks, results[len(carries) :], strict=True):
            r.store(r.slab(stack, 0, i, None), y)
        return [r.elementwise("add", count, constant(1, INT32)), *results[: len(carries)]]

    def test(carries: list[Value]) -> list[Value]:
        return [r.elementwise("lt", carries[0], constant(length, INT32))]

    lasts = _loop(r, [constant(0, INT32), *firsts], test, step)[1:] if length else firsts
    return [*lasts, *map(r.load, stacks)]
