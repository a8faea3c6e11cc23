"""What a `pallas_call` becomes when JAX compiles for a CPU.

The zoo marks its launches through the `interpret` argument, and this rule sends the marked ones to a back
end. Pallas still checks the arguments, traces the kernel and handles `vmap`. Any other `pallas_call` is
lowered as it always was.
"""

import functools
from typing import Any

import jax
from jax.interpreters import mlir

from zoo.backends import internals, native, runner, simulator
from zoo.backends.kernel import Kernel, UnsupportedError

# The marks. AUTO is NATIVE where the compiler can take the kernel, and otherwise RUNNER.
AUTO, NATIVE, RUNNER = ON_CPU = "auto", "native", "runner"
SIMULATOR = simulator.PARAMS


def _run(mark: Any, kernel: Kernel, *args: Any) -> Any:
    if mark == SIMULATOR:
        return simulator.run(kernel, *args)
    if mark != RUNNER:
        try:
            return native.run(kernel, *args)
        except UnsupportedError as error:
            if mark == NATIVE:
                raise NotImplementedError(
                    f"The native back end cannot compile the kernel `{kernel.name}`, because {error}. "
                    'Under target="auto" it goes to the grid runner.'
                ) from None
    return runner.run(kernel, *args)


def _lower(context: Any, *operands: Any, interpret: Any, **params: Any) -> Any:
    if interpret not in (*ON_CPU, SIMULATOR):
        return internals.stock_lowering(context, *operands, interpret=interpret, **params)
    if interpret != SIMULATOR and context.module_context.lowering_parameters.for_export:
        interpret = RUNNER  # an exported program must run where our machine code is not loaded
    run = functools.partial(_run, interpret, Kernel(params))
    # Under `shard_map`, a type also says how a value varies across devices. Inside a kernel nothing does.
    context.avals_in = [jax.core.ShapedArray(a.shape, a.dtype, sharding=a.sharding) for a in context.avals_in]
    with internals.check_vma(False):
        return mlir.lower_fun(lambda *args: run(*args), multiple_results=True)(context, *operands)


mlir.register_lowering(internals.pallas_call_p, _lower, platform="cpu")
