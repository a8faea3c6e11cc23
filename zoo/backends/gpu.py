"""The GPU back end.

JAX's Triton back end is the only one that compiles a portable kernel body: Mosaic GPU has no `jnp.dot`.
JAX 0.12.2 has removed it. Nothing else in the zoo imports it, so a replacement starts here.
"""

import warnings
from typing import Any

import jax
from jax.interpreters import mlir

# Under a JAX that is too new the zoo must still import, so that `zoo doctor` can say what to do.
_DEFAULT = None
if jax.__version_info__ < (0, 12, 2):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        from jax.experimental.pallas import triton

        _DEFAULT = triton.CompilerParams(num_warps=4, num_stages=2)


def compiler_params(requested: Any = None) -> Any:
    """Triton's parameters. They must be explicit, because JAX 0.10 otherwise picks Mosaic GPU."""
    return requested if isinstance(requested, type(_DEFAULT)) else _DEFAULT


def with_kernels_as_text(program: str) -> str:
    """A lowered program with its Triton kernels written out. Their bytecode suits only one version of JAX."""
    from jaxlib.triton import dialect

    ir: Any = mlir.ir
    calls = []

    def collect(operation: Any) -> Any:
        if operation.name == "stablehlo.custom_call":
            calls.append(operation.attributes)
        return ir.WalkResult.ADVANCE

    with mlir.make_ir_context() as context:
        dialect.register_dialect(context)
        module = ir.Module.parse(program)
        module.operation.walk(collect)
        for call in calls:
            if call["call_target_name"].value == "__gpu$xla.gpu.triton":
                config = {entry.name: entry.attr for entry in call["mhlo.backend_config"]}
                kernel = ir.Module.parse(config["ir"].value_bytes)  # which also verifies it
                config["ir"] = ir.StringAttr.get(kernel.operation.get_asm())
                call["mhlo.backend_config"] = ir.DictAttr.get(config)
        return module.operation.get_asm()
