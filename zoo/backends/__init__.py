"""The back ends: a traced kernel in, code out.

`native.py`, `runner.py` and `simulator.py` each have a function `run(kernel, *operands)`, which takes a
`Kernel` and gives its outputs. `gpu/` writes a kernel as Triton source. `lowering.py` chooses among them
when JAX compiles.
"""
