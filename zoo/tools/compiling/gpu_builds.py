"""The GPU's part of `zoo.compile`: a function's kernels as Triton source, and what Triton made of them."""

import dataclasses
import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from zoo.backends import gpu
from zoo.backends.gpu import launch, resources, source
from zoo.backends.gpu.routine import Routine
from zoo.backends.gpu.translate import translate
from zoo.backends.kernel import Kernel, equations
from zoo.backends.lowering import TRITON
from zoo.core.cases import Case
from zoo.core.target import Target
from zoo.tools.compiling.chips import Chip, lower_function, traced
from zoo.tools.tables import metric

SCRIPT = Path(gpu.__file__).with_name("build.py")


@dataclasses.dataclass(frozen=True)
class GpuKernel:
    """One launch on a GPU. The last four are None unless Triton's compiler has run.

    Attributes:
        programs: How many run side by side.
        warps: The size of a program, in groups of 32 threads.
        stages: How many steps of a loop may be in flight at once.
        shared_memory: The bytes that one program takes.
        spills: The bytes that each thread keeps in slow memory, for want of registers.
        matrix_instructions: "wgmma" or "mma" if a product runs on the tensor cores, and otherwise empty.
        is_pipelined: Whether a loop fetches the tiles of later steps while it computes.
    """

    name: str
    programs: int
    warps: int
    stages: int
    shared_memory: int | None = None
    spills: int | None = None
    matrix_instructions: str | None = None
    is_pipelined: bool | None = None

    @property
    def summary(self) -> str:
        facts = [f"{self.programs} program{'s' * (self.programs != 1)} of {self.warps} warps"]
        if self.shared_memory is not None:
            facts += [
                f"{metric(self.shared_memory, 'B')} of shared memory",
                f"spills {metric(self.spills, 'B')}" if self.spills else "no spills",
                self.matrix_instructions or "no matrix instructions",
                f"loads pipelined in {self.stages} stages" if self.is_pipelined else "loads not pipelined",
            ]
        return f"{self.name}: {', '.join(facts)}"


def routines(fn: Callable[..., Any], case: Case, chip: Chip) -> list[Routine]:
    """What a call launches through the zoo's back end. Any other kernel is only lowered, by JAX."""
    with Target("gpu").pinned():
        with traced(fn, case, chip) as call:
            kernels = [
                Kernel(e.params) for e in equations(call.jaxpr.jaxpr) if e.primitive.name == "pallas_call"
            ]
        ours = [k for k in kernels if k.params["interpret"] == TRITON and not launch.is_left_to_jax(k)]
        if not ours or any(k.params["interpret"] in (False, TRITON) and k not in ours for k in kernels):
            lower_function(fn, case, chip)
    return list({source.kernel(routine): routine for routine in map(translate, ours)}.values())


def described(routine: Routine, chip: Chip) -> GpuKernel:
    warps, stages = resources.warps(routine), resources.stages(routine, chip.capability)
    return GpuKernel(routine.name, routine.programs, warps, stages)


def request(found: Sequence[Routine], chip: Chip) -> dict[str, Any]:
    """A job for `SCRIPT`."""
    kernels = []
    for routine in found:
        resources.require_room(routine, chip.capability)
        text, name = source.kernel(routine)
        kernels.append({"text": text, "name": name, **resources.wishes(routine, chip.capability)})
    return {"kernels": kernels}


def outcome(found: Sequence[Routine], chip: Chip, answer: dict[str, Any]) -> dict[str, Any]:
    """The fields of a build, from the answer of `SCRIPT`. Triton notices an overflow only at the launch."""
    error, kernels = answer["error"], []
    for routine, facts in zip(found, answer.get("kernels") or [{}] * len(found), strict=True):
        kernels.append(dataclasses.replace(described(routine, chip), **facts))
        if facts.get("shared_memory", 0) > resources.shared_memory(chip.capability):
            error = resources.overflow(routine, facts["shared_memory"], chip.capability)
    return answer | {"error": error, "kernels": tuple(kernels)}


def find_triton(compilers: Path | None) -> Path | None:
    """A Python that has Triton: that of the compilers' environment, or else this one."""
    if compilers and any(compilers.parents[1].glob("lib/python*/site-packages/triton")):
        return compilers
    return Path(sys.executable) if importlib.util.find_spec("triton") else None
