"""Two libraries' threads on one set of cores.

PyTorch computes with OpenMP, whose threads do not sleep after their work. They spin for some milliseconds in
case more follows, and would take the cores from XLA's threads. So the zoo's kernels run on those very
threads. Where XLA goes to work with its own, OpenMP's are told to stop spinning.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import jax
import torch

from zoo.backends.cpu.jit import team

# A name is also looked up in the libraries that PyTorch's module links to, except on Windows.
_library = ctypes.CDLL(torch._C.__file__)
if _can_lend := hasattr(_library, "GOMP_parallel"):
    for _name in ("GOMP_parallel", "fegetenv", "fesetenv"):
        setattr(team, _name, ctypes.cast(_library[_name], ctypes.c_void_p))
    _library.fegetenv(team.settings)
_pause = getattr(_library, "omp_pause_resource_all", None)
_SOFT = 1  # omp_pause_soft


def run(program: Callable[..., Any], *args: Any) -> Any:
    """Call a compiled program, and wait until it no longer reads its arguments."""
    team.lender = threading.get_ident() if _can_lend else 0
    try:
        result = program(*args)
    finally:
        team.lender = 0
    # XLA runs a program in this thread if all its arithmetic is in kernels, and otherwise returns at once.
    if not all(x.is_ready() for x in jax.tree.leaves(result)):
        if _pause:
            _pause(_SOFT)
        jax.block_until_ready(result)
    return result
