"""Write a training state to a folder, and read it back only if it is undamaged.

orbax writes the arrays. Beside them, checksums.json has the SHA-256 of each of its files. A checkpoint from
version 1 of the run's format has none, and is read unchecked.
"""

import hashlib
import json
from pathlib import Path
from typing import Any, TypeVar

import orbax.checkpoint as ocp

CHECKSUMS = "checksums.json"
State = TypeVar("State")


def save(folder: Path, state: Any) -> None:
    """Every host calls this, and writes its own part."""
    _checkpointer().save(folder, state)


def seal(folder: Path) -> None:
    """Add the checksums, once all hosts have written."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    text = json.dumps({name: _checksum(folder / name) for name in names}, indent=1)
    (folder / CHECKSUMS).write_text(text + "\n", encoding="utf-8")


def is_sealed(folder: Path) -> bool:
    return (folder / CHECKSUMS).exists()


def damage(folder: Path) -> str | None:
    """What has happened to the files since they were sealed, if anything."""
    if not is_sealed(folder):
        return None
    try:
        checksums = json.loads((folder / CHECKSUMS).read_bytes()).items()
    except (ValueError, AttributeError):
        return f"{CHECKSUMS} is unreadable"
    for name, checksum in checksums:
        if not (folder / name).is_file():
            return f"{name} is missing"
        if _checksum(folder / name) != checksum:
            return f"{name} does not match its checksum"
    return None


def restore(folder: Path, like: State) -> State:
    """The saved state, split among the devices as `like` is."""
    return _checkpointer().restore(folder, args=ocp.args.StandardRestore(like))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checkpointer() -> ocp.Checkpointer:
    return ocp.Checkpointer(ocp.StandardCheckpointHandler())
