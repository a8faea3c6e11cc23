"""Copy the lessons into a folder and open them in JupyterLab: the work behind `zoo lab`."""

import contextlib
import dataclasses
import hashlib
import importlib.resources
import itertools
import json
import os
import sys
import sysconfig
import tempfile
from pathlib import Path

from zoo.backends.extras import require

# The hash of each file as it was last handed out. A file that still has it holds none of the learner's work.
MANIFEST = ".zoo-lessons.json"
_MANIFEST_VERSION = 1

# The environment variable that tells `lessons.use_device` where to run.
DEVICE = "ZOO_LESSON_DEVICE"

# JAX warns of a deadlock at every fork. A cell's `!` forks only to start another program, which is safe.
_SHELL_WARNING = "ignore:os.fork() was called:RuntimeWarning:pty"

# Checks and solutions stay in the package, so an upgrade mends them without touching a notebook.
_COPIED = ("README.md", "[0-9]*/*.ipynb", "[0-9]*/pictures/*.svg")


@dataclasses.dataclass(frozen=True)
class Copied:
    """What became of each file, by its path inside the folder. Files that were up to date are not listed."""

    added: list[str]
    updated: list[str]
    kept: list[str]
    # For a kept file that has a newer version, where that now lies.
    beside: dict[str, str] = dataclasses.field(default_factory=dict)


def originals() -> Path:
    """The folder of the lessons that came with the package."""
    return Path(str(importlib.resources.files("lessons"))).resolve()


def _shipped() -> list[str]:
    source = originals()
    return sorted(path.relative_to(source).as_posix() for pattern in _COPIED for path in source.glob(pattern))


def copy_lessons(folder: Path) -> Copied:
    """Bring the folder's lessons up to date, and leave alone every file that the learner changed.

    The newer version of such a file is put beside it, once, so that the learner may delete it.
    """
    source = originals()
    if folder.resolve().is_relative_to(source):
        raise ValueError(f"{folder} is where the originals are kept. Name another folder for your copy.")
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"The lessons need a folder, but {folder} is a file. Name another folder.")
    hashes = _read_manifest(folder / MANIFEST)
    copied = Copied([], [], [])
    try:
        for name in _shipped():
            path, original = folder / name, (source / name).read_bytes()
            if name.endswith(".ipynb"):
                original = _without_outputs(original)
            if not os.path.lexists(path):
                _write(path, original)
                copied.added.append(name)
            elif path.is_file() and path.read_bytes() == original:
                pass
            elif _is_free(path, {hashes.get(name)}):
                _write(path, original)
                copied.updated.append(name)
            else:
                copied.kept.append(name)
                if hashes.get(name) != _hash(original):
                    copied.beside[name] = _write_beside(folder, name, original, hashes)
            hashes[name] = _hash(original)
        _write(
            folder / MANIFEST, json.dumps({"version": _MANIFEST_VERSION, "files": hashes}, indent=1).encode()
        )
    except OSError as error:
        raise OSError(
            f"Cannot copy the lessons into {folder}: {error.strerror} ({error.filename}). "
            "Name a folder that you can write to."
        ) from error
    return copied


def _without_outputs(content: bytes) -> bytes:
    """A notebook that has not been run. Outputs would give away predictions, and show another machine's."""
    notebook = json.loads(content)
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
            cell["metadata"].pop("alt", None)  # the descriptions of its plots
    return (json.dumps(notebook, indent=1, ensure_ascii=False) + "\n").encode()


def _write_beside(folder: Path, name: str, original: bytes, hashes: dict[str, str]) -> str:
    """Write under the first name that holds nothing of the learner's, and give that name."""
    stem, suffix = name.rsplit(".", 1)
    names = (f"{stem}-new{'' if n == 1 else f'-{n}'}.{suffix}" for n in itertools.count(1))
    other = next(x for x in names if _is_free(folder / x, {hashes.get(x), _hash(original)}))
    _write(folder / other, original)
    hashes[other] = _hash(original)
    return other


def _is_free(path: Path, ours: set[str | None]) -> bool:
    """Whether nothing is there, or a plain file with one of our hashes."""
    if not os.path.lexists(path):
        return True
    return path.is_file() and not path.is_symlink() and _hash(path.read_bytes()) in ours


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_manifest(path: Path) -> dict[str, str]:
    """Without a readable manifest no file counts as untouched, so none is overwritten."""
    try:
        manifest = json.loads(path.read_bytes())
        return dict(manifest["files"]) if manifest["version"] == _MANIFEST_VERSION else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _write(path: Path, content: bytes) -> None:
    """Write all or nothing. Half a notebook would pass for the learner's work and be kept for good."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        draft.replace(path)


def open_lab(folder: Path, *, browser: bool = True, port: int | None = None, gpu: bool = False) -> int:
    """Copy the lessons and serve them with JupyterLab, in this process, until it is stopped.

    Args:
        folder: Where the learner's copy lives.
        browser: Whether to open lesson 1 in a browser. The address is printed either way.
        port: By default the first free one from 8888.
        gpu: Whether the lessons that can use a GPU do so.

    Returns:
        The exit status.
    """
    require("lessons", "jupyterlab", "ipykernel", "matplotlib")
    copied = copy_lessons(folder)
    print(f"The lessons are in {folder}: {len(copied.added)} files added, {len(copied.updated)} updated.")
    for name in copied.kept:
        advice = "For a fresh copy, rename it and run this again."
        if name in copied.beside:
            advice = f"A newer one is beside it: {Path(copied.beside[name]).name}"
        print(f"Kept your version of {name}. {advice}")
    print("Starting JupyterLab. Press Ctrl-C twice to stop it.", flush=True)

    first_lesson = next(name for name in _shipped() if name.endswith(".ipynb"))
    options = [
        "--ServerApp.ip=127.0.0.1",
        "--ServerApp.allow_root=True",  # in a container there is often no other user
        f"--ServerApp.root_dir={folder.resolve()}",
        f"--ServerApp.open_browser={browser}",
        f"--LabApp.default_url=/lab/tree/{first_lesson}",
        "--ServerApp.jpserver_extensions=jupyter_server_terminals=True",
    ]
    if port is not None:
        options += [f"--ServerApp.port={port}", "--ServerApp.port_retries=0"]
    if gpu:
        os.environ[DEVICE] = "gpu"
    with contextlib.chdir(folder):  # where a terminal starts
        return _serve(options)


def _serve(options: list[str]) -> int:
    from jupyterlab.commands import get_user_settings_dir, get_workspaces_dir
    from jupyterlab.labapp import LabApp

    with tempfile.TemporaryDirectory() as data:
        # A "python3" kernel that the user installed earlier may belong to a Python without the zoo.
        command = [
            sys.executable,
            "-W",
            _SHELL_WARNING,
            "-m",
            "ipykernel_launcher",
            "-f",
            "{connection_file}",
        ]
        kernel = {"argv": command, "display_name": "Python 3 (pallas-zoo)", "language": "python"}
        _write(Path(data, "kernels", "python3", "kernel.json"), json.dumps(kernel).encode())
        # Whoever reaches the server can run code. So it reads no configuration that could switch the token
        # off, and makes a random one. The user's theme and open tabs still apply.
        os.environ.update(
            JUPYTERLAB_SETTINGS_DIR=get_user_settings_dir(),
            JUPYTERLAB_WORKSPACES_DIR=get_workspaces_dir(),
            JUPYTER_NO_CONFIG="1",
            JUPYTER_PATH=data,
        )
        for name in ("JUPYTER_TOKEN", "JUPYTER_TOKEN_FILE"):
            os.environ.pop(name, None)
        # In a terminal or after `!`, `zoo` and `python` come from the lab's environment, activated or not.
        # A shell's start-up files could put another Python first, so the terminal reads none.
        os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        os.environ["PS1"] = r"\W \$ "
        shell = ["powershell.exe", "-NoProfile"] if os.name == "nt" else ["bash", "--norc"]
        try:
            LabApp.launch_instance([*options, f"--ServerApp.terminado_settings={ {'shell_command': shell} }"])
        except SystemExit as stop:
            return 1 if stop.code else 0
    return 0
