"""The native back end: our own compiler, from a Pallas kernel to vector code on every core of this CPU.

| pass | gives |
|---|---|
| `flatten.py` | a few kinds of operation on whole tiles |
| `independence.py` | the axes of the grid that can run side by side |
| `cpu/launch.py`, `cpu/body.py` | loops over vectors, which `cpu/listing.py` prints |
| `cpu/llvm.py` | LLVM's assembly language |
| `cpu/jit.py` | machine code, which XLA calls |
"""

import warnings

import jax
from jax import Array

from zoo.backends import independence
from zoo.backends.cpu import jit, llvm
from zoo.backends.cpu.launch import loop_nest
from zoo.backends.cpu.loops import Nest
from zoo.backends.cpu.machine import Machine, host
from zoo.backends.flatten import flatten
from zoo.backends.kernel import Kernel
from zoo.backends.runner import fresh_output


def loops(kernel: Kernel, machine: Machine) -> Nest:
    """Raises `UnsupportedError` if the kernel needs something that the compiler lacks."""
    program = flatten(kernel)
    plan = independence.plan(program)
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
