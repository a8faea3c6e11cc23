import gc
import importlib.metadata
import os
import tempfile

# Tests run on the CPU, with several devices for `shard_map`. Their inputs are small, so compiling costs
# more than running, and XLA's slowest optimizations are left out.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1" + (
    " --xla_cpu_use_fusion_emitters=false" if importlib.metadata.version("jax").startswith("0.10.") else ""
)
os.environ["JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS"] = "0"
# A developer's tuned tiles must not reach a test, nor a test's files the developer's folders.
_folder = tempfile.TemporaryDirectory()
os.environ["ZOO_CACHE_DIR"] = os.environ["ZOO_DATA_DIR"] = _folder.name

import contextlib

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

# `make test-released` names its file, which runs it all the same.
collect_ignore = ["released"]


def pytest_collection_finish():
    """Tracing makes many small objects, and Python would spend a tenth of its time looking them over."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture
def simulator():
    """Clean up after the TPU interpreter, which keeps the state of a kernel that failed."""
    yield
    with contextlib.suppress(Exception):
        jax.effects_barrier()
    pltpu.reset_tpu_interpret_mode_state()


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """Each compiled program holds memory maps, and a process may have only so many."""
    yield
    jax.clear_caches()
