"""The process in which Triton's interpreter runs. `interpreter.py` starts it as a script.

Triton decides on import whether it interprets, and then patches itself for good, so it cannot share a process
with a Triton that compiles. Each line of input is a launch in JSON, and each line of output is its error.
"""

import functools
import json
import math
import random
import runpy
import signal
import sys
import types
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

builder = interpreter.interpreter_builder
arrays: list[np.ndarray] = []  # of the launch in hand
order: list[int] = []  # of its programs


def tensor(data: np.ndarray, dtype: Any, shape: tuple[int, ...]) -> Any:
    return tl.tensor(
        interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(shape)) if shape else dtype
    )


def wrapping(owner: Any, name: str) -> Any:
    """Replace a function with one that takes the original as its first argument."""
    return lambda new: setattr(owner, name, functools.partial(new, getattr(owner, name)))


# Programs run in a shuffled order, and may touch nothing but their arrays.


@wrapping(builder, "set_grid_idx")
def _shuffled(original: Any, x: int, y: int, z: int) -> None:
    original(order[x], y, z)


def _checked(pointers: Any, mask: Any) -> None:
    used = pointers.data[mask.data.astype(bool)]
    if used.size and not any(
        x.ctypes.data <= used.min() and used.max() < x.ctypes.data + x.nbytes for x in arrays
    ):
        raise IndexError("a load or a store reaches outside its array")


@wrapping(builder, "create_masked_load")
def _load(original: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
    _checked(pointers, mask)
    return original(pointers, mask, *rest)


@wrapping(builder, "create_masked_store")
def _store(original: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
    _checked(pointers, mask)
    return original(pointers, value, mask, *rest)


# The interpreter keeps a bfloat16 as 16 bits. It multiplies those as integers, and rounds towards 0.


def _widened(x: Any) -> Any:
    if x.dtype != tl.bfloat16:
        return x
    return interpreter.TensorHandle(x.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)


def _bfloat(data: Any) -> Any:
    return interpreter.TensorHandle(np.asarray(data).astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)


@wrapping(builder, "cast_impl")
def _cast(original: Any, x: Any, to: Any) -> Any:
    return _bfloat(x.data) if (x.dtype, to.scalar) == (tl.float32, tl.bfloat16) else original(_widened(x), to)


@wrapping(builder, "create_dot")
def _dot(original: Any, a: Any, b: Any, *rest: Any) -> Any:
    return original(_widened(a), _widened(b), *rest)


builder.get_bf16 = lambda number: _bfloat([number])


# It gives a comparison the type of its operands, and then spreads a scalar one over a tile as floats.


@wrapping(builder, "binary_op")
def _binary(original: Any, *args: Any) -> Any:
    result = original(*args)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


# It cannot call NVIDIA's libdevice.


def _elementwise(fn: Any, *args: Any) -> Any:
    tiles = [interpreter.interpreter_semantic.to_tensor(x) for x in args]
    tiles = tl.broadcast(*tiles) if len(tiles) == 2 else tiles
    data = np.asarray(fn(*(x.handle.data for x in tiles))).astype(tiles[0].handle.data.dtype)
    return tensor(data, tiles[0].dtype, tuple(int(size) for size in tiles[0].shape))


def _unsigned(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


_SAME_IN_NUMPY = ["expm1", "log1p", "pow", "cbrt", "rint", "fmod", "tan", "asin", "acos", "atan", "atan2"]
_SAME_IN_NUMPY += ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"]
_NUMPY = {name: getattr(np, name) for name in _SAME_IN_NUMPY}
_NUMPY |= {"erfc": np.vectorize(math.erfc), "popc": lambda x: np.bitwise_count(_unsigned(x))}
_NUMPY["clz"] = lambda x: 8 * x.itemsize - np.vectorize(lambda n: int(n).bit_length())(_unsigned(x))
for _name, _fn in _NUMPY.items():
    setattr(libdevice, _name, functools.partial(_elementwise, _fn))


# The rest is for speed.


def _reduce_by_halves(self: Any, inputs: Any) -> Any:
    """The interpreter's own calls the combining function for each element."""
    (x,) = inputs
    data, dtype = np.moveaxis(x.handle.data, self.axis, 0), x.dtype
    while len(data) > 1:
        data = self.combine_fn.fn(
            *(tensor(half, dtype, half.shape) for half in np.split(data, 2))
        ).handle.data
    return [self.to_tensor(data[0], dtype)]


interpreter.ReduceOps.generic_reduce = _reduce_by_halves
builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
_patched: set[str] = set()


@wrapping(interpreter, "_patch_lang")
def _patch_once(original: Any, fn: Any) -> Any:
    """The interpreter patches Triton anew at each call of a function, which takes milliseconds."""
    if fn.__module__ not in _patched:
        _patched.add(fn.__module__)
        original(fn)
    return types.SimpleNamespace(restore=lambda: None)


def _counted(*bounds: Any) -> Any:
    """A loop's counter is an int32 on a GPU, and would be a Python integer here."""
    return (tensor(np.array([n], np.int32), tl.int32, ()) for n in range(*bounds))


@functools.lru_cache(maxsize=256)
def _kernel(file: str, name: str) -> Any:
    kernel = runpy.run_path(file)[name]
    kernel.fn.__globals__["range"] = _counted
    return kernel


def launch(file: str, name: str, programs: int, operands: list[tuple[str, str]]) -> None:
    """Each operand is a file of bytes, which is changed in place, and the name of its type in Triton."""
    arrays[:] = [np.memmap(path, np.uint8, "r+") for path, _ in operands]
    order[:] = random.Random(programs).sample(range(programs), programs)
    pointers = [
        tensor(np.array([x.ctypes.data], np.uint64), tl.pointer_type(getattr(tl, dtype)), ())
        for x, (_, dtype) in zip(arrays, operands, strict=True)
    ]
    try:
        with np.errstate(all="ignore"):  # lanes that are masked hold anything
            _kernel(file, name)[(programs,)](*pointers)
    finally:
        arrays.clear()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # an interrupt ends it without a traceback
    for line in sys.stdin:
        try:
            launch(**json.loads(line))
            print(json.dumps(None), flush=True)
        except Exception as error:
            print(json.dumps(f"{type(error).__name__}: {error}"), flush=True)
