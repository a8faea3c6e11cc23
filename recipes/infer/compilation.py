"""Keep compiled code on disk, so that a second start only has to trace the model."""

import contextlib
import os
from pathlib import Path

import jax
import platformdirs


def keep_compiled_code() -> None:
    """Turn on JAX's persistent compilation cache, unless the user has already set it up or turned it off."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    # Beside the tuned tiles of zoo/core/tuned.py.
    root = os.environ.get("ZOO_CACHE_DIR") or platformdirs.user_cache_dir("pallas-zoo", appauthor=False)
    folder = Path(root).expanduser() / "compiled"
    if jax.config.values["jax_enable_compilation_cache"]:
        with contextlib.suppress(OSError):  # then every start compiles
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # what lies there gets executed
            jax.config.update("jax_compilation_cache_dir", str(folder))
            if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
                jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
