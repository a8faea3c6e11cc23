"""Keep compiled code on disk, so that a second start only has to trace the model."""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import platformdirs

_COMPLAINT = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(.*?)'")


def keep_compiled_code() -> None:
    """Turn on JAX's persistent compilation cache, unless the user has already set it up or turned it off."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    # Beside the tuned tiles of zoo/core/tile_cache.py.
    root = os.environ.get("ZOO_CACHE_DIR") or platformdirs.user_cache_dir("pallas-zoo", appauthor=False)
    folder = Path(root).expanduser() / "compiled"
    if jax.config.values["jax_enable_compilation_cache"]:
        with contextlib.suppress(OSError):  # then every start compiles
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # what lies there gets executed
            jax.config.update("jax_compilation_cache_dir", str(folder))
            warnings.showwarning = functools.partial(_mend_or_show, folder, warnings.showwarning)
            if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
                jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def _mend_or_show(folder: Path, show: Callable[..., None], message: Any, *args: Any, **kwargs: Any) -> None:
    """JAX warns of an entry that it cannot read, and compiles afresh, but never replaces the entry.

    The warning names only the function, so all of that function's entries go. A folder that cannot be
    written to costs time and nothing else, and needs no warning.
    """
    complaint = _COMPLAINT.match(str(message))
    if complaint is None:
        show(message, *args, **kwargs)
    elif complaint[1] == "reading":
        with contextlib.suppress(OSError):
            for entry in folder.iterdir():
                if entry.name.startswith(f"{complaint[2]}-"):
                    entry.unlink(missing_ok=True)
