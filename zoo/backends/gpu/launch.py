"""Launch a kernel on a GPU: through jax-triton, or else through JAX's own Triton lowering if it has one."""

import functools
import hashlib
import importlib.util
import linecache
import warnings
from typing import Any

import jax
from jax import Array

from zoo.backends import internals, native
from zoo.backends.extras import MissingExtraError, require
from zoo.backends.gpu import fallback, resources, source
from zoo.backends.gpu.routine import Routine
from zoo.backends.kernel import Kernel


def has_jax_triton() -> bool:
    """It also needs a library that comes with JAX's CUDA or ROCm plug-in."""
    has_library = hasattr(internals.gpu_triton, "TritonKernel")
    return has_library and importlib.util.find_spec("jax_triton") is not None


def is_left_to_jax(kernel: Kernel) -> bool:
    """Whether it needs what only JAX's own lowering has, such as atomics, and nothing that that one lacks."""
    mapping = kernel.mapping
    needs_us = (
        mapping.num_scratch_operands or mapping.num_index_operands or "arbitrary" in (kernel.semantics or ())
    )
    return fallback.IS_AVAILABLE and not needs_us and bool(native.refusal(kernel))


def run(routine: Routine, *args: Array) -> list[Array]:
    """Execute a routine on the operands of its `pallas_call`."""
    capability = _capability()
    resources.require_room(routine, capability)
    options = {"num_warps": resources.warps(routine), "num_stages": resources.stages(routine, capability)}
    if not has_jax_triton():
        if fallback.IS_AVAILABLE:
            return fallback.run(routine, *args, compiler_params=fallback.params(**options))
        require("gpu", "jax_triton")
        fix = f'Run: pip install "jax[cuda13]=={jax.__version__}"'
        raise MissingExtraError(f"JAX's CUDA plug-in is missing. {fix}")

    import jax_triton

    from zoo.backends.gpu import build

    kernel, wishes = _load(*source.kernel(routine)), resources.wishes(routine, capability)
    if capability and len(wishes["stages"]) > 1:
        options["num_stages"] = build.fitted(kernel, **wishes).metadata.num_stages
    # jax-triton gives the kernel's last arguments the buffers of the first results, even of aliased ones.
    results = sorted(routine.results, key=lambda x: x in routine.inputs)
    with warnings.catch_warnings():  # what replaces this argument cannot be used inside a lowering rule
        warnings.filterwarnings("ignore", "input_output_aliases is deprecated")
        arrays = jax_triton.triton_call(
            *args,
            kernel=kernel,
            out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
            grid=routine.programs,
            name=routine.name,
            input_output_aliases=routine.aliases(results),
            compute_capability=capability,
            backend_options=build.OPTIONS,
            **options,
        )
    return [arrays[results.index(x)] for x in routine.outputs]


def _capability() -> int:
    """That of this machine's GPU: 86 for sm_86, and 0 for one of AMD's. Without any, an H100's."""
    try:
        major, _, minor = str(jax.local_devices(backend="gpu")[0].compute_capability).partition(".")
    except RuntimeError:
        return 90
    return int(major + minor) if major.isdigit() else 0


@functools.lru_cache(maxsize=1024)
def _load(text: str, name: str) -> Any:
    """The kernel that some source defines. Triton reads it back through `linecache`."""
    file = f"<zoo kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    scope: dict[str, Any] = {"__name__": "zoo_kernel"}
    exec(compile(text, file, "exec"), scope)
    return scope[name]
