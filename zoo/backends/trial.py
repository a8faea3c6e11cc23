"""Whether the native back end works on this machine.

Machine code that is wrong for a platform raises no exception: it ends the process. So on a platform where
the zoo's tests have never run it, a child process tries one kernel first. The answer is kept on the disk.
"""

import functools
import hashlib
import os
import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp
import llvmlite
import numpy as np
from jax.experimental import pallas as pl

from zoo.backends import native
from zoo.backends.cache import cached
from zoo.backends.cpu import jit
from zoo.backends.cpu.machine import architecture
from zoo.backends.kernel import Kernel, equations

_TESTED = {("linux", "x86_64")}
_CHILD = "from zoo.backends.trial import try_one_kernel; try_one_kernel()"


@functools.cache
def trouble() -> str:
    """Why kernels cannot be compiled here, or nothing."""
    platform = (sys.platform, architecture())
    if platform in _TESTED:
        return ""
    versions = [jax.__version__, llvmlite.__version__, jit.runtime(architecture())]
    name = "trial_" + hashlib.sha256(repr((platform, sys.executable, versions)).encode()).hexdigest()[:32]
    try:
        return cached(name, _in_a_child).decode()
    except (OSError, subprocess.TimeoutExpired) as error:  # which may pass, and so is not kept
        return f"a trial kernel could not be run on this machine ({error})"


def _in_a_child() -> bytes:
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    env |= {"ZOO_INSTRUCTIONS": "", "ZOO_NUM_THREADS": ""}  # a mistake in these is not the machine's
    child = subprocess.run(
        [sys.executable, "-c", _CHILD], env=env, capture_output=True, text=True, errors="replace", timeout=300
    )
    last_words = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
    return f"a trial kernel failed on this machine ({last_words})".encode() if child.returncode else b""


def try_one_kernel() -> None:
    """It has a ragged edge, a product, inlined maths, a call of the C library, and several threads."""

    def kernel(x_ref: Any, w_ref: Any, out_ref: Any) -> None:
        out_ref[...] = jnp.tanh(x_ref[...] @ w_ref[...]) + jnp.sin(x_ref[...])

    x = np.linspace(-0.2, 0.2, 1000 * 64, dtype=np.float32).reshape(1000, 64)
    rows = pl.BlockSpec((16, 64), lambda i: (i, 0))
    call = pl.pallas_call(kernel, x, grid=(63,), in_specs=[rows, pl.BlockSpec()], out_specs=rows)
    (launch,) = (
        e for e in equations(jax.make_jaxpr(call)(x, x[:64]).jaxpr) if e.primitive.name == "pallas_call"
    )
    (result,) = jax.jit(functools.partial(native.run, Kernel(launch.params)))(x, x[:64])
    np.testing.assert_allclose(result, np.tanh(x @ x[:64]) + np.sin(x), atol=1e-4)
