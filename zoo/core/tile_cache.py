"""Tuned tiles: the file that `zoo.tune` keeps them in, and how a launch finds its own.

A launcher (a function under `zoo.tiled`) cuts a few axes into tiles. Its tuned tiles are stored under the
names of those axes. They are looked up while JAX traces the launcher, so a compiled call pays nothing for
them, and a kernel finds them wherever it is launched from.
"""

import dataclasses
import functools
import json
import os
import platform
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from zoo.backends import trial as native_trial
from zoo.backends.cache import cache_folder
from zoo.backends.gpu.launch import has_jax_triton
from zoo.backends.lowering import NATIVE, RUNNER, TRITON
from zoo.core.config import settings
from zoo.core.operands import is_shaped

# Version 1 named no back end: its tiles are for the grid runner, or for JAX's own on an accelerator.
# Versions 1 and 2 named no axis, so their tiles are matched by order, as those of `Target.split` are.
VERSION = 3
PALLAS = "pallas"  # JAX's own back end for a TPU or GPU
_LABELS = ("device", "backend", "jax", "call")

# A tuned tile is at most this many times longer or shorter than its default.
REACH = 8


@dataclasses.dataclass(frozen=True)
class Cut:
    """One axis of a launcher: its size, the tile that it gets untuned, the one that it got, and its name."""

    size: int
    default: int
    tile: int
    name: str | None = None

    @property
    def is_plausible(self) -> bool:
        if any(type(n) is not int for n in (self.size, self.default, self.tile)) or not isinstance(
            self.name, str | None
        ):
            return False
        padded = max(2 * self.size, 16)  # a GPU rounds an axis up to a power of two, and to 16 for a product
        return 0 < self.default / REACH <= self.tile <= min(self.default * REACH, padded)


# From the text of a launcher's call to its cuts.
Tiles = Mapping[str, Sequence[Cut]]


@dataclasses.dataclass(eq=False)
class Trial:
    """Tiles that the tuner wants in place of the stored ones, and the cuts that each launcher then made."""

    wanted: Tiles
    made: dict[str, list[Cut]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Lookup:
    """The tuned tiles for one call of a launcher, and the cuts that it has made so far."""

    wanted: Sequence[Cut]
    made: list[Cut] = dataclasses.field(default_factory=list)

    def tile(self, name: str | None, size: int, default: int) -> int | None:
        """The tuned tile for the next cut. One that was tuned for other code, with other defaults, lapses."""
        for place, cut in enumerate(self.wanted):
            is_this_axis = cut.name == name if cut.name else place == len(self.made)
            if is_this_axis and (cut.size, cut.default) == (size, default) and cut.tile != default:
                return cut.tile
        return None


def lookup_for(target_platform: str, launcher: Callable[..., Any], args: Any, kwargs: Any) -> Lookup | None:
    """None if nothing is tuned."""
    trial = settings().trial
    tiles = trial.wanted if trial else stored(target_platform)
    if not tiles and not trial:
        return None
    call = f"{launcher.__module__}.{launcher.__qualname__}({describe_arguments(args, kwargs)})"
    lookup = Lookup(tiles.get(call, ()))
    if trial:
        trial.made[call] = lookup.made
    return lookup


def describe_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Shapes, types and options, in words that are the same in every process."""
    return ", ".join([*map(_describe, args), *(f"{k}={_describe(v)}" for k, v in sorted(kwargs.items()))])


def _describe(value: Any) -> str:
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    if is_shaped(value):
        return f"{jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)}{list(value.shape)}"
    if isinstance(value, tuple | list | range):
        return f"({describe_arguments(value, {})})"
    if isinstance(value, Mapping):
        return f"({describe_arguments((), {str(k): v for k, v in value.items()})})"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _describe([getattr(value, field.name) for field in dataclasses.fields(value)])
    if isinstance(value, np.dtype) or (isinstance(value, type) and hasattr(value, "dtype")):
        return "dtype"  # of a result, which a forward pass may widen when a backward pass is to follow
    if isinstance(value, np.generic):
        return repr(value.item())
    return getattr(value, "__name__", type(value).__name__)


def tiles_file() -> Path:
    return cache_folder() / "tiles.json"


def device_name(target_platform: str) -> str | None:
    """What tiles for a platform are stored under, or None if this machine has no such device."""
    if target_platform == "cpu":
        return f"cpu ({platform.machine()}, {os.cpu_count()} cores)"
    return jax.devices()[0].device_kind if jax.default_backend() == target_platform else None


def back_end_name(target_platform: str) -> str:
    """What compiles this platform's kernels now. A tile that suits one back end may not suit another."""
    if target_platform != "cpu":
        return TRITON if target_platform == "gpu" and has_jax_triton() else PALLAS
    return RUNNER if settings().target == RUNNER or native_trial.trouble() else NATIVE


def _key(target_platform: str) -> tuple[str | None, str, str]:
    return device_name(target_platform), back_end_name(target_platform), jax.__version__


def stored(target_platform: str) -> Tiles:
    """The tiles that were tuned for this machine's device, this back end and this JAX."""
    path = tiles_file()
    try:
        status = path.stat()
    except OSError:
        return {}
    table = _read_or_warn(path, status.st_ino, status.st_mtime_ns, status.st_size)
    return table.get(_key(target_platform), {}) if table else {}


# From a device, a back end and a version of JAX to their tiles.
Table = dict[tuple[str | None, str, str], dict[str, Sequence[Cut]]]


class NewerFileError(ValueError):
    """The file was written by a later pallas-zoo."""


@functools.cache
def _read_or_warn(path: Path, *_which_contents: int) -> Table:
    try:
        return read(path)
    except (OSError, ValueError) as error:
        warnings.warn(f"{error} The default tiles are used.", stacklevel=1)
        return {}


def read(path: Path) -> Table:
    """Everything in the file. Raises `ValueError` unless all of it makes sense."""
    table: Table = {}
    try:
        contents = json.loads(path.read_bytes())
        version = contents["version"]
        if type(version) is int and version > VERSION:
            raise NewerFileError(
                f"The tuned tiles in {path} have version {version}, but this pallas-zoo reads up to version "
                f"{VERSION}. Upgrade it, or set ZOO_CACHE_DIR to another folder."
            )
        if version not in range(1, VERSION + 1) or not isinstance(contents["entries"], list):
            raise ValueError("it is no list of entries with a version")
        for entry in contents["entries"]:
            if version == 1:
                entry["backend"] = RUNNER if str(entry["device"]).startswith("cpu") else PALLAS
            device, back_end, jax_version, call = labels = [entry[label] for label in _LABELS]
            cuts = [Cut(**cut) for cut in entry["cuts"]]
            if not all(isinstance(label, str) for label in labels) or not all(c.is_plausible for c in cuts):
                raise ValueError("an entry is not one that the tuner could have written")
            table.setdefault((device, back_end, jax_version), {})[call] = cuts
    except FileNotFoundError:
        return {}
    except NewerFileError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"The tuned tiles in {path} are damaged ({type(error).__name__}: {error}). "
            "Delete the file, or tune again to replace it."
        ) from None
    return table


def _as_json(cut: Cut) -> dict[str, Any]:
    return {key: value for key, value in dataclasses.asdict(cut).items() if value is not None}


def store(target_platform: str, tiles: Tiles) -> None:
    """Add tiles to the file. Other processes may be reading it, or adding their own."""
    import filelock

    path = tiles_file()
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock"), timeout=60):
        try:
            table = read(path)
        except NewerFileError:
            raise
        except ValueError:
            table = {}
        if not tiles:
            return
        table.setdefault(_key(target_platform), {}).update(tiles)
        entries = [
            dict(zip(_LABELS, (*key, call), strict=True), cuts=list(map(_as_json, cuts)))
            for key, calls in table.items()
            for call, cuts in calls.items()
        ]
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps({"version": VERSION, "entries": entries}, indent=1), encoding="utf-8")
        draft.replace(path)  # a reader sees the old file or the new one, never a part
