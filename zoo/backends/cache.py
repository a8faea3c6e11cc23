"""The folder for what the zoo can make again, and entries in it that notice when they are damaged."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def cache_folder() -> Path:
    import platformdirs

    folder = os.environ.get("ZOO_CACHE_DIR") or platformdirs.user_cache_dir("pallas-zoo", appauthor=False)
    return Path(folder).expanduser()


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, from the disk if it is there and whole. A folder that is unusable only costs time.

    An entry is a checksum of its name and its contents, followed by the contents.
    """

    def checksum(contents: bytes) -> bytes:
        return hashlib.sha256(name.encode() + contents).digest()

    path = cache_folder() / "kernels" / name
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == checksum(entry[32:]):
            return entry[32:]
    contents = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that this user will run
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            (draft := Path(drafts, name)).write_bytes(checksum(contents) + contents)
            draft.replace(path)  # another process sees all of it or none
    return contents
