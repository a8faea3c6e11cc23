"""Run a kernel's Triton source on a CPU, under Triton's interpreter. `worker.py` is the other half."""

import atexit
import functools
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from zoo.backends.extras import require
from zoo.backends.gpu import source
from zoo.backends.gpu.expressions import type_name
from zoo.backends.gpu.routine import Routine
from zoo.backends.recorder import unwritten

_lock = threading.Lock()  # devices launch from several threads


def run(routine: Routine, *args: Array) -> list[Array]:
    """Outputs and workspaces start as NaN, so that a kernel that relies on them shows it."""
    require("gpu", "triton")
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in routine.outputs]
    # A callback's arrays pass through JAX in another thread, where 64-bit mode may be off. Bytes are safe.
    as_bytes = [jax.ShapeDtypeStruct((x.size * x.dtype.itemsize,), np.uint8) for x in shapes]
    call = functools.partial(_launch, routine, *source.kernel(routine))
    results = jax.pure_callback(call, as_bytes, *(x.reshape(-1).view(np.uint8) for x in args))
    return [y.view(x.dtype).reshape(x.shape) for x, y in zip(shapes, results, strict=True)]


@functools.cache
def _worker() -> tuple[Any, Path]:
    folder = tempfile.TemporaryDirectory(prefix="zoo-triton-")
    process = subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TRITON_INTERPRET": "1", "OPENBLAS_NUM_THREADS": "1"},
    )
    atexit.register(folder.cleanup)
    atexit.register(process.wait)
    atexit.register(process.kill)
    return process, Path(folder.name)


def _launch(routine: Routine, text: str, name: str, *args: Any) -> list[np.ndarray]:
    given = dict(zip(routine.inputs, map(np.asarray, args), strict=True))
    with _lock:
        if _worker()[0].poll() is not None:  # Ctrl+C ends it
            _worker.cache_clear()
        process, folder = _worker()
        file = folder / f"{hashlib.sha256(text.encode()).hexdigest()}.py"
        file.write_text(text, encoding="utf-8")
        paths = {x: folder / f"{n}.bytes" for n, x in enumerate(routine.arrays)}
        for x, path in paths.items():
            (given[x] if x in given else np.full(x.shape, unwritten(x.dtype), x.dtype)).tofile(path)
        operands = [(str(path), type_name(x.dtype).removeprefix("tl.")) for x, path in paths.items()]
        request = {"file": str(file), "name": name, "programs": routine.programs, "operands": operands}
        print(json.dumps(request), file=process.stdin, flush=True)
        if error := json.loads(process.stdout.readline() or '"its process ended"'):
            raise RuntimeError(f"Triton's interpreter failed on the kernel `{routine.name}`: {error}")
        return [np.fromfile(paths[x], np.uint8) for x in routine.outputs]
