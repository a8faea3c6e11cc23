"""The instruction sets that the compiler writes for, and which of them this CPU has."""

import dataclasses
import functools
import os
import platform


@dataclasses.dataclass(frozen=True)
class Machine:
    """One instruction set.

    Attributes:
        architecture: How LLVM's name for the platform begins.
        cpu: LLVM's name for a CPU that has these instructions and no others.
        needs: The features that a real CPU must report.
        lanes: How many float32 a register holds.
        block: The rows and the vectors across of a product's sums. With one row of the right factor and an
            element of the left, they just fill the registers.
        has_float16: Whether it can convert between float16 and float32.
    """

    name: str
    architecture: str
    cpu: str
    needs: tuple[str, ...]
    lanes: int
    block: tuple[int, int]
    has_float16: bool = True


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# The best comes first.
MACHINES = {
    "avx512": Machine("AVX-512", "x86_64", "x86-64-v4", _AVX512, lanes=16, block=(6, 4)),
    "avx2": Machine("AVX2", "x86_64", "x86-64-v3", _AVX2, lanes=8, block=(6, 2)),
    "sse2": Machine("SSE2", "x86_64", "x86-64", (), lanes=4, block=(2, 4), has_float16=False),
    "neon": Machine("NEON", "aarch64", "generic", (), lanes=4, block=(5, 4)),
}


def architecture() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@functools.cache
def available() -> list[str]:
    """The keys of the instruction sets that this CPU can run."""
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features() if architecture() == "x86_64" else {}
    return [
        key
        for key, machine in MACHINES.items()
        if machine.architecture == architecture() and all(map(features.get, machine.needs))
    ]


def host() -> Machine:
    """The best of them, or the one that `ZOO_INSTRUCTIONS` names."""
    key = os.environ.get("ZOO_INSTRUCTIONS") or available()[0]
    if key not in available():
        raise ValueError(
            f"ZOO_INSTRUCTIONS must be one of {', '.join(available())} on this CPU, but is {key!r}."
        )
    return MACHINES[key]


def threads() -> int:
    """The most threads that work on a launch: one a core, or `ZOO_NUM_THREADS`."""
    if asked := os.environ.get("ZOO_NUM_THREADS"):
        if not asked.isdecimal() or not 1 <= int(asked) <= 4096:
            raise ValueError(f"ZOO_NUM_THREADS must be a whole number from 1 to 4096, but is {asked!r}.")
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
