import gc
import importlib.metadata
import importlib.util
import os
import tempfile

# Tests run on the CPU, with several devices for `shard_map`. Their inputs are small, so compiling costs
# more than running, and XLA's slowest optimizations are left out unless ZOO_DEFAULT_XLA_FLAGS is set.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1" + (
    " --xla_cpu_use_fusion_emitters=false" if importlib.metadata.version("jax").startswith("0.10.") else ""
)
if os.environ.get("ZOO_DEFAULT_XLA_FLAGS"):
    del os.environ["XLA_FLAGS"]
os.environ["JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS"] = "0"
# A developer's tuned tiles must not reach a test, nor a test's files the developer's folders.
_folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # Windows cannot delete an open file
os.environ["ZOO_CACHE_DIR"] = os.environ["ZOO_DATA_DIR"] = _folder.name

import contextlib

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

from tests import rotation

# `make test-released` names its file, which runs it all the same.
collect_ignore = ["released/test_notebooks.py"]


def pytest_collection_finish():
    """Tracing makes many small objects, and Python would spend a tenth of its time looking them over."""
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_terminal_summary(terminalreporter):
    """Say how to get this run's cases again. `--quiet` would hide a header."""
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome)]
    if any(report.fspath.endswith(("test_registry.py", "test_operators.py")) for report in reports):
        terminalreporter.line(
            f"Operator cases: ZOO_CASE_STRIDE={rotation.STRIDE} ZOO_CASE_OFFSET={rotation.OFFSET}"
        )


def pytest_runtest_setup(item):
    if item.get_closest_marker("triton") and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed. It has wheels only for Linux.")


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
