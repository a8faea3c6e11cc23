"""`zoo doctor`: versions, devices and the target in use, and how to mend what does not fit."""

import dataclasses
import importlib.metadata
import os
import platform
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from zoo.backends import trial
from zoo.backends.cache import cache_folder
from zoo.backends.cpu import machine
from zoo.backends.extras import how_to_install
from zoo.backends.gpu import fallback, launch
from zoo.core import tile_cache
from zoo.core.target import current_target
from zoo.ops.nn.silu import silu, silu_reference
from zoo.tools import plugins
from zoo.tools.check import check
from zoo.tools.compiling.compile import HOW_TO_INSTALL, find_compilers
from zoo.tools.tables import Tabular

_TARGETS = {"cpu": "cpu", "tpu": "tpu, through Mosaic", "gpu": "gpu, through Triton"}
_EXTRAS = ("lessons", "recipes")


@dataclasses.dataclass(frozen=True)
class Finding:
    """One fact about this installation. `status` is "ok", "note" or "problem"; the last two have a `fix`."""

    subject: str
    found: str
    status: str = "ok"
    fix: str = ""


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis(Tabular):
    findings: tuple[Finding, ...]

    @property
    def healthy(self) -> bool:
        return all(finding.status != "problem" for finding in self.findings)

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        rows = [[f.subject, f.status, f"{f.found}\n{f.fix}".strip()] for f in self.findings]
        return ["", "status", "found"], rows


def diagnose() -> Diagnosis:
    """Look at this installation, and run one small kernel on it."""
    installed: dict[str, str] = {
        canonicalize_name(d.name): d.version for d in importlib.metadata.distributions() if d.name
    }
    return Diagnosis((*version_findings(installed), *_device_findings(), *_tool_findings()))


def version_findings(installed: Mapping[str, str]) -> Iterator[Finding]:
    """What follows from the installed packages' versions alone."""
    yield Finding("Python", platform.python_version())
    if "pallas-zoo" not in installed:  # it was imported from a clone
        yield Finding("pallas-zoo", "not installed", "problem", "In its folder, run: pip install .")
        return
    yield Finding("pallas-zoo", installed["pallas-zoo"])
    requirements = [Requirement(text) for text in importlib.metadata.requires("pallas-zoo") or ()]
    (supported,) = (r for r in requirements if r.name == "jax")
    version = installed["jax"]
    if supported.specifier.contains(version, prereleases=True):
        yield Finding("jax", version)
    else:
        yield Finding("jax", version, "problem", f'The zoo needs {supported}. Run: pip install "{supported}"')

    for name, found in installed.items():
        if name == "jaxlib" or name.startswith(("jax-cuda", "jax-rocm")):
            fix = f'It must match jax. Run: pip install "{name}=={version}"'
            yield Finding(name, found) if found == version else Finding(name, found, "problem", fix)

    for extra in _EXTRAS:
        needed = [r for r in requirements if r.marker and r.marker.evaluate({"extra": extra})]
        if all(canonicalize_name(r.name) in installed for r in needed):
            yield Finding(f"{extra} extra", "installed")
        else:
            yield Finding(f"{extra} extra", "not installed", "note", how_to_install(extra))


def _tool_findings() -> Iterator[Finding]:
    """What goes wrong here is only a note: the zoo's own operators work all the same."""
    if python := find_compilers(None):
        yield Finding("compilers", str(python.parents[1]))
    else:
        yield Finding(
            "compilers", "not installed, so `zoo compile` only lowers for a TPU", "note", HOW_TO_INSTALL
        )
    path = tile_cache.tiles_file()
    try:
        count = sum(map(len, tile_cache.read(path).values()))
        yield Finding("tuned tiles", f"{count} in {path}" if count else "none")
    except (OSError, ValueError) as error:
        yield Finding("tuned tiles", "not in use", "note", str(error))
    for name, trouble in plugins.attempts():
        yield Finding(f"plug-in {name}", *(("did not load", "note", trouble) if trouble else ("loaded",)))


def _cpu_findings() -> Iterator[Finding]:
    if trouble := trial.trouble():
        fix = f"It is slower, and is used because {trouble}. To retry, delete {cache_folder() / 'kernels'}."
        yield Finding("CPU back end", "the grid runner", "note", fix)
        return
    yield Finding("CPU back end", "native")
    for subject, find in [("instructions", lambda: machine.host().name), ("threads", machine.threads)]:
        try:
            yield Finding(subject, str(find()))
        except ValueError as error:
            yield Finding(subject, "not known", "problem", str(error))


def gpu_finding() -> Finding:
    if launch.has_jax_triton():
        return Finding("GPU back end", "Triton source, launched by jax-triton")
    fix = f"{how_to_install('gpu')} (Python 3.12 or later)"
    if fallback.IS_AVAILABLE:
        return Finding("GPU back end", "JAX's own Triton lowering, which JAX 0.12.2 has removed", "note", fix)
    return Finding("GPU back end", "none", "problem", fix)


def _device_findings() -> Iterator[Finding]:
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts when it skips every platform that was named
        fix = f"JAX_PLATFORMS is {os.environ.get('JAX_PLATFORMS')!r}. Unset it, or set it to cpu."
        yield Finding("devices", str(error) or "JAX found none", "problem", fix)
        return
    kinds = f"{len(devices)} × {devices[0].device_kind}"
    if devices[0].platform == "cpu" and sys.platform == "linux" and shutil.which("nvidia-smi"):
        fix = f'To use this machine\'s NVIDIA GPU, run: pip install "jax[cuda13]=={jax.__version__}"'
        yield Finding("devices", kinds, "note", fix)
    else:
        yield Finding("devices", kinds)
    yield Finding("target", _TARGETS[current_target().platform])
    if devices[0].platform == "gpu":
        yield gpu_finding()
    yield from _cpu_findings()
    try:
        check(silu, silu_reference, jnp.linspace(-3, 3, 300))
    except Exception as error:
        fix = "Mend the problems above. To work on the CPU meanwhile, set JAX_PLATFORMS=cpu."
        yield Finding("test kernel", f"{type(error).__name__}: {error}", "problem", fix)
    else:
        yield Finding("test kernel", "ran, and matches its reference")
