"""What a `pallas_call` becomes when JAX compiles for a CPU.

The zoo marks its launches through the `interpret` argument, and this rule sends the marked ones to the
grid runner or the TPU simulator. Pallas still checks the arguments, traces the kernel and handles `vmap`.
Any other `pallas_call` is lowered as it always was.
"""

from typing import Any

import jax
from jax.interpreters import mlir

from zoo.core import internals
from zoo.core.runner import run_grid
from zoo.core.simulator import TPU_SIMULATOR, simulate

GRID_RUNNER = "grid runner"


def _lower(context: Any, *operands: Any, interpret: Any, **params: Any) -> Any:
    if interpret not in (GRID_RUNNER, TPU_SIMULATOR):
        return internals.stock_lowering(context, *operands, interpret=interpret, **params)
    run: Any = run_grid if interpret == GRID_RUNNER else simulate
    # Under `shard_map`, a type also says how a value varies across devices. Inside a kernel nothing does.
    context.avals_in = [jax.core.ShapedArray(a.shape, a.dtype, sharding=a.sharding) for a in context.avals_in]
    with internals.check_vma(False):
        return mlir.lower_fun(lambda *args: run(*args, **params), multiple_results=True)(context, *operands)


mlir.register_lowering(internals.pallas_call_p, _lower, platform="cpu")
