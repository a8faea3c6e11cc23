"""Run a notebook as a learner's Jupyter would."""

import os

import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbconvert.filters import strip_ansi


def learner_environment(folder):
    """JAX's default settings in place of the suite's, and folders that hold nobody's progress or tiles."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    folders = {name: str(folder / name.lower()) for name in ("ZOO_CACHE_DIR", "ZOO_DATA_DIR", "IPYTHONDIR")}
    return kept | folders | {"JAX_PLATFORMS": "cpu"}


def printed(*cells):
    """The text in these cells' outputs."""
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return "".join(x.get("text") or x.get("data", {}).get("text/plain", "") for x in outputs)


def execute(notebook, name, folder):
    """Run every cell, in this folder, and leave the outputs in the notebook. An error fails the test."""
    started = []
    client = NotebookClient(
        notebook,
        # With no folders to search, the kernel is this Python, and not one that the user has registered.
        km=AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[])),
        timeout=300,
        on_cell_execute=lambda cell, cell_index: started.append(cell),
    )
    try:
        client.execute(cwd=folder, env=learner_environment(folder), cleanup_kc=True)
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        message = f"{name}, code cell {len(started)}: {strip_ansi(str(error))}"
        raise pytest.fail.Exception(message, pytrace=False) from None
