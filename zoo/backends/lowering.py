"""What a `pallas_call` becomes when JAX compiles for a CPU or a GPU.

The zoo marks its launches through the `interpret` argument, and this rule sends the marked ones to a back
end. Pallas still checks the arguments, traces the kernel and handles `vmap`. Any other `pallas_call` is
lowered as it always was.
"""

import functools
from typing import Any

import jax
from jax.interpreters import mlir

from zoo.backends import internals, native, runner, simulator, trial
from zoo.backends.gpu import fallback, interpreter, launch
from zoo.backends.gpu.translate import refusal, translate
from zoo.backends.kernel import Kernel, UnsupportedError

# The marks. AUTO is NATIVE where the compiler can take the kernel, and otherwise RUNNER.
AUTO, NATIVE, RUNNER = ON_CPU = "auto", "native", "runner"
SIMULATOR = simulator.PARAMS
TRITON, TRITON_INTERPRETER = "triton", "gpu-interpret"
MARKS = (*ON_CPU, SIMULATOR, TRITON, TRITON_INTERPRETER)


def why_not_native(kernel: Kernel) -> str:
    """A clause that follows "because", or nothing if the native back end can take the kernel here."""
    return trial.trouble() or native.refusal(kernel)


def _back_end(kernel: Kernel, mark: Any, *, for_export: bool) -> Any:
    if mark == SIMULATOR:
        return simulator
    if mark == RUNNER or for_export:  # an exported program must run where our machine code is not loaded
        return runner
    reason = why_not_native(kernel)
    if reason and mark == NATIVE:
        raise NotImplementedError(
            f"The native back end cannot compile the kernel `{kernel.name}`, because {reason}. "
            'Under target="auto" it goes to the grid runner.'
        )
    return runner if reason else native


def _lower(platform: str, context: Any, *operands: Any, interpret: Any, **params: Any) -> Any:
    kernel = Kernel(params)
    if interpret == TRITON and platform == "cpu":
        interpret = False  # which Pallas refuses
    elif interpret == TRITON and launch.is_left_to_jax(kernel):
        params["compiler_params"] = kernel.triton_params or fallback.params(num_stages=2)
        try:
            return internals.stock_lowering(context, *operands, interpret=False, **params)
        except (NotImplementedError, ValueError) as error:
            ours = refusal(kernel, native.refusal(kernel))
            raise UnsupportedError(f"{ours} JAX's own Triton lowering refuses it too: {error}") from error

    if interpret in (TRITON, TRITON_INTERPRETER):
        run = functools.partial((launch if interpret == TRITON else interpreter).run, translate(kernel))
    elif interpret in MARKS and platform == "cpu":
        for_export = context.module_context.lowering_parameters.for_export
        run = functools.partial(_back_end(kernel, interpret, for_export=for_export).run, kernel)
    else:
        return internals.stock_lowering(context, *operands, interpret=interpret, **params)
    # Under `shard_map`, a type also says how a value varies across devices. Inside a kernel nothing does.
    context.avals_in = [jax.core.ShapedArray(a.shape, a.dtype, sharding=a.sharding) for a in context.avals_in]
    with internals.check_vma(False):
        return mlir.lower_fun(lambda *args: run(*args), multiple_results=True)(context, *operands)


for _platform in ("cpu", "cuda", "rocm"):
    mlir.register_lowering(internals.pallas_call_p, functools.partial(_lower, _platform), platform=_platform)
