"""What an operator launches for its first benchmark, and which of the zoo's functions make each launch."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import jax

import zoo
from zoo.backends.kernel import Kernel, equations
from zoo.core.registry import find
from zoo.core.target import emulated
from zoo.tools.explain import Explanation
from zoo.tools.launches.costs import Launch
from zoo.tools.launches.tracing import inner_jaxprs

ROOT = Path(zoo.__file__).parent.parent
OPS, TEMPLATES = ROOT / "zoo" / "ops", ROOT / "zoo" / "templates"


@dataclasses.dataclass(frozen=True)
class Traced:
    """One launch.

    Attributes:
        kernel: Its body, grid and BlockSpecs.
        callers: The functions of operators and templates that led to it, the outermost first.
    """

    kernel: Kernel
    callers: tuple[CodeType, ...]

    @property
    def file(self) -> Path:
        """Where the kernel's function stands."""
        return Path(self.kernel.body.debug_info.func_filename)

    @property
    def line(self) -> int:
        return self.kernel.body.debug_info.func_lineno

    @property
    def callees(self) -> list[CodeType]:
        """The functions of operators and templates that ran in the kernel, by their first call."""
        return list(dict.fromkeys(code for eqn in equations(self.kernel.body) for code in _stack(eqn)))


@functools.cache
def explanation_of(name: str) -> Explanation:
    """The forward pass in figures, with a TPU's tiles."""
    op = find(name)
    case = op.cases.benchmarks[0]
    # Where integers such as ids choose the tiles, it takes real ones to draw them.
    has_integers = any(x.dtype.kind == "i" for x in case.shapes())
    looks_up = has_integers and any(
        traced.kernel.mapping.num_index_operands for traced in launches_of(name, "tpu")
    )
    return zoo.explain(case.bind(op.fn), *(case.arrays() if looks_up else case.shapes()), platform="tpu")


@functools.cache
def launches_of(name: str, platform: str) -> list[Traced]:
    """The launches of the forward pass, in order."""
    op = find(name)
    case = op.cases.benchmarks[0]
    with emulated(platform).pinned():
        return list(_walk(jax.make_jaxpr(case.bind(op.fn))(*case.shapes()), ()))


def main_launch(name: str) -> tuple[Traced, Launch]:
    """The launch with the operator's name, or else one that no template makes. Of several, the heaviest."""
    return max(
        zip(launches_of(name, "tpu"), explanation_of(name).launches, strict=True),
        key=lambda pair: (pair[1].name == name, pair[0].file.is_relative_to(OPS), pair[1].bytes_moved),
    )


def _walk(jaxpr: Any, callers: tuple[CodeType, ...]) -> Iterator[Traced]:
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield Traced(Kernel(equation.params), (*callers, *_stack(equation)))
        else:
            for inner in inner_jaxprs(equation):
                yield from _walk(inner, (*callers, *_stack(equation)))


def _stack(equation: Any) -> list[CodeType]:
    """JAX keeps the Python stack of each equation, back to where the tracing of its jaxpr began."""
    traceback = equation.source_info.traceback
    codes = reversed(traceback.raw_frames()[0]) if traceback else ()
    return [code for code in codes if code.co_filename.startswith((str(OPS), str(TEMPLATES)))]
