"""What an operator launches for its first benchmark, and where the code of each launch stands."""

import functools
from pathlib import Path

import zoo
from zoo.core.registry import find
from zoo.tools.launches.costs import Launch, describe_launch
from zoo.tools.launches.tracing import Found, launches_in

ROOT = Path(zoo.__file__).parent.parent


@functools.cache
def launches_of(name: str) -> list[tuple[Found, Launch]]:
    """The forward pass with a TPU's tiles: each launch as it was traced, and in figures."""
    op = find(name)
    case = op.cases.benchmarks[0]
    traced = launches_in(case.bind(op.fn), case.shapes(), "tpu")
    return [(found, describe_launch(found, "tpu")) for found in traced]


def main_launch(name: str) -> tuple[Found, Launch]:
    """The launch that moves the most bytes."""
    return max(launches_of(name), key=lambda pair: pair[1].bytes_moved)


def kernel_file(found: Found) -> Path:
    return Path(found.params["jaxpr"].debug_info.func_filename)
