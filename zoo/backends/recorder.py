"""The recorder, with which the rules in `primitives.py` and `effects.py` write operations."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from zoo.backends.kernel import UnsupportedError
from zoo.backends.operations import COMPARISONS, Body, Op, Value, constant, new_ref

BOOL, INT32, INT64, FLOAT32 = map(np.dtype, (bool, np.int32, np.int64, np.float32))
HALF_TYPES = (np.dtype(jnp.bfloat16), np.dtype(np.float16))
_INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_TYPES = {"bool", "bfloat16", "float16", "float32", "float64", *_INTEGERS}

# Given the recorder, an equation's inputs and its parameters, a rule gives the result or a list of results.
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, fn))
        return fn

    return register


def checked_type(dtype: Any) -> np.dtype:
    if dtype.name not in _TYPES:
        raise UnsupportedError(f"it uses the type {dtype.name}")
    return np.dtype(dtype)


def widened(dtype: np.dtype) -> np.dtype:
    """The type in which arithmetic is done. A 16-bit float is for storage: each result is rounded to it."""
    return FLOAT32 if dtype in HALF_TYPES else dtype


def unwritten(dtype: np.dtype) -> Any:
    """What memory holds until the kernel stores to it: NaN or the least integer, as when interpreted."""
    if dtype in (BOOL, np.int16):  # the interpreter's semaphores are int16, and start at 0
        return 0
    return np.nan if jnp.issubdtype(dtype, jnp.floating) else np.iinfo(dtype).min


class Recorder:
    """Collects operations. `axes` has the position along each axis of the grid, and its size."""

    def __init__(self, axes: Sequence[tuple[Value, Value]]) -> None:
        self.axes = axes
        self.ops: list[Op] = []

    def inline(self, jaxpr: Any, args: Sequence[Value]) -> list[Value]:
        """Record a jaxpr, applied to `args`."""
        inner = getattr(jaxpr, "jaxpr", jaxpr)
        names = [*inner.constvars, *inner.invars]  # `run_scoped` passes its constants as arguments
        pairs = zip(names[: len(names) - len(args)], getattr(jaxpr, "consts", ()), strict=False)
        constants = [_scalar(number, name.aval) for name, number in pairs]
        values = dict(zip(names, [*constants, *args], strict=True))

        def read(atom: Any) -> Value:
            return _scalar(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        for equation in inner.eqns:
            name = equation.primitive.name
            if name not in RULES:
                raise UnsupportedError(f"it uses {name}")
            results = RULES[name](self, equation, *map(read, equation.invars))
            results = [results] if isinstance(results, Value) else results
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in inner.outvars]

    def trace(self, fn: Callable[..., Any], *args: Value) -> list[Value]:
        """Record a JAX function, applied to `args`."""
        return self.inline(jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args)), args)

    def body(self, inputs: list[Value], record: Callable[[], list[Value]]) -> Body:
        """What `record` records, as the body of a loop or a branch."""
        outer, self.ops = self.ops, []
        outputs = record()
        ops, self.ops = self.ops, outer
        return Body(inputs, ops, outputs)

    def op(
        self, name: str, inputs: Sequence[Value], shape: Sequence[int], dtype: Any, **params: Any
    ) -> Value:
        result = Value(tuple(shape), checked_type(dtype), params.get("how", name))
        self.ops.append(Op(name, list(inputs), [result], params))
        return result

    def elementwise(self, name: str, *args: Value) -> Value:
        dtype = args[-1].dtype
        if name != "where":
            args = tuple(self.convert(x, widened(x.dtype)) for x in args)
        shape = np.broadcast_shapes(*(x.shape for x in args))
        if name in COMPARISONS:
            return self.op(name, args, shape, BOOL)
        return self.convert(self.op(name, args, shape, args[-1].dtype), dtype)

    def convert(self, x: Value, dtype: Any) -> Value:
        if x.dtype == dtype:
            return x
        if FLOAT32 not in (x.dtype, dtype) and (x.dtype in HALF_TYPES or dtype in HALF_TYPES):
            x = self.convert(x, FLOAT32)
        return self.op("convert", [x], x.shape, dtype)

    def index(self, x: Value) -> Value:
        """As an int32. One that is too large for that stays very large, and does not wrap round."""
        if x.constant is not None:
            return constant(np.clip(int(x.constant), -(2**31), 2**31 - 1), INT32)
        if not np.can_cast(x.dtype, INT32):
            x = self.elementwise("min", x, constant(2**31 - 1, x.dtype))
            x = self.elementwise("max", x, constant(-(2**31) * (x.dtype.kind == "i"), x.dtype))
        return self.convert(x, INT32)

    def broadcast(self, x: Value, shape: Sequence[int], axes: Sequence[int] | None = None) -> Value:
        """Axis n of `x` becomes axis `axes[n]`. By default the last axes line up, as in NumPy."""
        axes = range(len(shape) - len(x.shape), len(shape)) if axes is None else axes
        return x if x.shape == tuple(shape) else self.op("broadcast", [x], shape, x.dtype, axes=tuple(axes))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.shape == tuple(shape) else self.op("reshape", [x], shape, x.dtype)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        return self.op("transpose", [x], [x.shape[axis] for axis in order], x.dtype, order=tuple(order))

    def window(
        self,
        x: Value,
        starts: Sequence[Value | int],
        sizes: Sequence[int | None],
        steps: Sequence[int] | None = None,
        *,
        slides: bool = True,
    ) -> Value:
        """A slice of a tile or a ref. An axis whose size is None is indexed, and so disappears.

        A window that would reach outside `x` slides back inside, unless `slides` is false.
        """
        steps = steps or [1] * len(sizes)
        firsts = [self.index(s) if isinstance(s, Value) else constant(s, INT32) for s in starts]
        if tuple(sizes) == x.shape and all(s.constant == 0 for s in firsts) and set(steps) <= {1}:
            return x
        for size, step, whole in zip(sizes, steps, x.shape, strict=True):
            if whole >= 2**31:
                raise UnsupportedError("it slices an axis of 2³¹ elements or more")
            if slides and size != 0 and abs(step) * ((size or 1) - 1) >= whole:
                raise UnsupportedError("it takes a slice that is longer than its ref")
        shape = [size for size in sizes if size is not None]
        result = self.op("window", [x, *firsts], shape, x.dtype, sizes=sizes, steps=steps, slides=slides)
        result.root = x.root
        return result

    def slab(self, x: Value, axis: int, start: Value | int, size: int | None) -> Value:
        """A window along one axis."""
        starts = [start if n == axis else 0 for n in range(len(x.shape))]
        return self.window(x, starts, [size if n == axis else whole for n, whole in enumerate(x.shape)])

    def ref_for(self, aval: Any, name: str) -> Value:
        """Copies are done as soon as they start, so their semaphores need no room."""
        is_semaphore = "sem" in aval.dtype.name
        return (
            new_ref((0,), INT32, name)
            if is_semaphore
            else new_ref(aval.shape, checked_type(aval.dtype), name)
        )

    def allocate(self, ref: Value, fill: Value | None = None) -> Value:
        self.ops.append(Op("allocate", [], [ref]))
        if fill is not None:
            self.store(ref, self.broadcast(fill, ref.shape))
        return ref

    def load(self, ref: Value) -> Value:
        result = self.op("load", [ref], ref.shape, ref.dtype)
        result.name = f"old_{(ref.root or ref).name}"
        return result

    def store(self, ref: Value, x: Value) -> None:
        self.ops.append(Op("store", [ref, x], []))


def _scalar(number: Any, aval: Any) -> Value:
    if aval.shape:
        raise UnsupportedError("it holds a constant array")
    return constant(number, checked_type(aval.dtype))
