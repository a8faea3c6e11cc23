"""Everything that the zoo takes from JAX's private modules. When a new JAX breaks the zoo, look here."""

from jax._src.config import _check_vma as check_vma
from jax._src.core import trace_state_clean
from jax._src.interpreters.ad import fallback_linearize_rule, primitive_linearizations
from jax._src.lib import gpu_triton
from jax._src.pallas.core import GridAxis, get_block_size, grid_env
from jax._src.pallas.hlo_interpreter import kernel_to_hlo_jaxpr
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as tpu_interpreter
from jax._src.pallas.pallas_call import _pallas_call_lowering as stock_lowering
from jax._src.pallas.pallas_call import pallas_call_p
from jax._src.pallas.primitives import uninitialized_value
from jax._src.state import AccumEffect, WriteEffect
from jax._src.state.discharge import register_discharge_rule
from jax._src.state.indexing import NDIndexer
from jax._src.state.types import ReshapeTransform
from jax._src.xla_bridge import backends

__all__ = [
    "AccumEffect",
    "GridAxis",
    "NDIndexer",
    "ReshapeTransform",
    "WriteEffect",
    "backends",
    "check_vma",
    "fallback_linearize_rule",
    "get_block_size",
    "gpu_triton",
    "grid_env",
    "kernel_to_hlo_jaxpr",
    "pallas_call_p",
    "primitive_linearizations",
    "register_discharge_rule",
    "stock_lowering",
    "tpu_interpreter",
    "trace_state_clean",
    "uninitialized_value",
]
