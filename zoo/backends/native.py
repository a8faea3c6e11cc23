"""The native back end: our own compiler, from a Pallas kernel to vector code on every core of this CPU.

| pass | gives |
|---|---|
| `flatten.py` | a few kinds of operation on whole tiles |
| `independence.py` | the axes of the grid that can run side by side |
| `cpu/forwarding.py` | the operations, less any accumulator that sees only one step |
| `cpu/launch.py`, `cpu/body.py` | loops over vectors, which `cpu/listing.py` prints |
| `cpu/llvm.py` | LLVM's assembly language |
| `cpu/jit.py` | machine code, which XLA calls |
"""

import functools
import warnings

import jax
from jax import Array

from zoo.backends import independence
from zoo.backends.cpu import jit, llvm
from zoo.backends.cpu.launch import loop_nest
from zoo.backends.cpu.listing import listing
from zoo.backends.cpu.loops import Nest
from zoo.backends.cpu.machine import Machine, host
from zoo.backends.flatten import flatten
from zoo.backends.footprints import Footprints
from zoo.backends.kernel import Kernel, UnsupportedError
from zoo.backends.runner import fresh_output

# `refusal` and then `loops` want the same kernel.
_flattened = functools.lru_cache(maxsize=1)(flatten)


def refusal(kernel: Kernel) -> str:
    """What the kernel needs and the compiler lacks, or nothing."""
    try:
        _flattened(kernel)
    except UnsupportedError as error:
        return str(error)
    return ""


def source(kernel: Kernel, language: str) -> str:
    """The result of a pass: "loops", "llvm" or "assembly"."""
    machine = host()
    nest = loops(kernel, machine)
    if language == "loops":
        return listing(nest)
    text = llvm.module(nest, machine)
    return f"; {nest.name}\n{text}" if language == "llvm" else f"# {nest.name}\n{jit.assembly(text, machine)}"


def loops(kernel: Kernel, machine: Machine) -> Nest:
    program = _flattened(kernel)
    plan = independence.plan(program, Footprints(program))
    for message in plan.warnings:
        warnings.warn(message, stacklevel=1)
    return loop_nest(program, plan, machine)


def run(kernel: Kernel, *args: Array) -> list[Array]:
    """Execute a kernel on its operands."""
    machine = host()
    nest = loops(kernel, machine)
    name = jit.load(llvm.module(nest, machine), machine)

    given = [x.astype(array.dtype) for x, array in zip(args, nest.operands, strict=False)]
    blank = [fresh_output(array, f"{kernel.name} {array.name}") for array in nest.operands[len(args) :]]
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in nest.results]
    in_place = {
        nest.operands.index(array): n for n, array in enumerate(nest.results) if array in nest.operands
    }
    results = jax.ffi.ffi_call(name, shapes, input_output_aliases=in_place)(*given, *blank)
    return list(results[: kernel.mapping.num_outputs])
