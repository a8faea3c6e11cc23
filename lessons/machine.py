"""What the learner's machine has: a GPU, and the packages that only some lessons need."""

import importlib.util
import os
import sys

import jax

from zoo.backends.extras import how_to_install
from zoo.cli.lab import DEVICE

_INSTALL = {
    "triton": how_to_install("gpu") if sys.platform == "linux" else "It exists only for Linux.",
    "torch": how_to_install("torch"),
}


def has(*packages: str) -> bool:
    """Whether all these packages are installed. For each that is not, print how to install it."""
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    for name in missing:
        print(f"Skipped, because this needs {name}. {_INSTALL.get(name, f'Run: pip install {name}')}")
    return not missing


def use_device(device: str | None = None) -> None:
    """Run this notebook on the `"cpu"` or the `"gpu"`. Call it before any other use of JAX.

    The default is the CPU, or the GPU in a lab that was started with `zoo lab --gpu`. Where JAX cannot use
    a GPU, this says why and takes the CPU.
    """
    device = device or os.environ.get(DEVICE) or "cpu"
    if device not in ("cpu", "gpu"):
        raise ValueError(f'The device must be "cpu" or "gpu", but got {device!r}.')
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
        return
    # JAX would take most of the card's memory at once, and leave none for a second notebook.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_platforms", "")
    if jax.default_backend() == "gpu":
        # A GPU otherwise rounds the factors of a float32 product to fewer bits than the checks allow.
        jax.config.update("jax_default_matmul_precision", "highest")
        print(f"This lesson runs on your GPU: {jax.devices()[0].device_kind}.")
    else:
        print(
            "JAX is using no GPU, so this lesson runs on the CPU. If cells have already run, restart the "
            "notebook's kernel. Otherwise run `zoo doctor` in a terminal, to see what is missing."
        )
