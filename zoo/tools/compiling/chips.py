"""Compile operators for accelerators that this machine does not have.

Run as a module, this is the worker for TPUs, which `zoo compile` starts in the compilers' own environment.
"""

import contextlib
import dataclasses
import functools
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_compile_options
from jax.interpreters import mlir
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxlib.xla_client import DeviceList

from zoo.core.arguments import FLOAT_TYPES
from zoo.core.cases import DEVICE_AXIS, Case
from zoo.core.operands import is_float
from zoo.core.registry import Operator, find
from zoo.core.target import Target
from zoo.tools.verify import of_floats

# Without these, libtpu asks a cloud metadata server about the machine and reports its uptime.
OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "NO_GCE_CHECK": "true",
    "TPU_LOG_DIR": "disabled",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


@dataclasses.dataclass(frozen=True)
class Chip:
    """A TPU has a `topology`, and a GPU a compute `capability`: 90 for sm_90."""

    title: str
    platform: str
    device_kind: str
    topology: str = ""
    capability: int = 0


CHIPS = {
    "v5e": Chip("TPU v5e", "tpu", "TPU v5 lite", "v5e:2x2"),
    "v6e": Chip("TPU v6e", "tpu", "TPU v6 lite", "v6e:2x2"),
    "h100": Chip("NVIDIA H100", "cuda", "NVIDIA H100", capability=90),
    "a100": Chip("NVIDIA A100", "cuda", "NVIDIA A100", capability=80),
    "a10": Chip("NVIDIA A10", "cuda", "NVIDIA A10", capability=86),
    "l4": Chip("NVIDIA L4", "cuda", "NVIDIA L4", capability=89),
}
DEFAULT_CHIPS = ("v5e", "v6e", "h100")

_KERNEL_CALL = {"tpu": "tpu_custom_call", "cuda": "triton"}

# The seconds that one build may take. A GPU's compiler can spend hours on a tile that is far too large.
PATIENCE = 300


def realistic_cases(op: Operator) -> list[Case]:
    """What `zoo compile` builds: the first benchmark in every type, then the others and the large cases."""
    first, *others = op.cases.benchmarks
    return [*(first.using(dtype=dtype) for dtype in FLOAT_TYPES), *others, *op.cases.large]


def with_backward(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function of arrays that runs `fn`, then its backward pass."""

    def call(*arrays: Any) -> Any:
        of_float_arrays, floats = of_floats(fn, arrays)
        result, pull_back = jax.vjp(of_float_arrays, *floats.values())
        no_gradient = functools.partial(np.zeros, dtype=jax.dtypes.float0)
        seeds = jax.tree.map(lambda x: x if is_float(x) else no_gradient(x.shape), result)
        return result, [x for x in pull_back(seeds) if is_float(x)]

    return call


def lower(op: Operator, case: Case, chip: Chip, devices: Sequence[Any] = ()) -> Any:
    """Translate a case, forward and backward, into a chip's kernel language. For a TPU this needs only JAX.

    To compile the result, give the devices of the chip's topology. A collective operator is spread over
    as many of them as its case says.
    """
    return lower_function(op.fn, case, chip, devices)


@contextlib.contextmanager
def traced(fn: Callable[..., Any], case: Case, chip: Chip, devices: Sequence[Any] = ()) -> Iterator[Any]:
    """A call, traced. Inside the block it can be lowered for the chip."""
    mesh: Any
    count = case.devices or 1
    if devices:
        mesh = Mesh(np.array(devices[:count]), (DEVICE_AXIS,))
        abstract = mesh.abstract_mesh
    else:
        device = AbstractDevice(chip.device_kind, 1, chip.platform)
        mesh = abstract = AbstractMesh((count,), (DEVICE_AXIS,), (AxisType.Auto,), abstract_device=device)
    sharding = NamedSharding(mesh, PartitionSpec(DEVICE_AXIS) if case.devices else PartitionSpec())
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in case.shapes()]
    call = case.bind(fn, abstract)
    with jax.sharding.use_abstract_mesh(abstract):
        yield jax.jit(with_backward(call) if case.grad else call).trace(*shapes)


def lower_function(fn: Callable[..., Any], case: Case, chip: Chip, devices: Sequence[Any] = ()) -> Any:
    """`lower` for any function."""
    with traced(fn, case, chip, devices) as call:
        lowered = call.lower(lowering_platforms=(chip.platform,))
    text = lowered.as_text()
    if "@mosaic_gpu" in text:
        raise NotImplementedError("The kernel goes to Mosaic GPU, which zoo compile cannot build.")
    if _KERNEL_CALL[chip.platform] not in text:
        raise AssertionError(f"It launches no kernel on {chip.title}.")
    return lowered


@functools.cache
def _devices(name: str) -> list[Any]:
    from jax.experimental import topologies

    if any(os.environ.get(variable) != value for variable, value in OFFLINE.items()):
        raise RuntimeError(
            "The compilers must not be loaded without their offline settings. Use `zoo compile`."
        )
    return topologies.get_topology_desc(CHIPS[name].topology, "tpu").devices


def _compile_module(text: str, devices: Sequence[Any]) -> None:
    """Compile what another process has lowered."""
    options = get_compile_options(1, len(devices), np.array([[device.id for device in devices]]))
    options.executable_build_options.use_spmd_partitioning = len(devices) > 1
    with mlir.make_ir_context():
        devices[0].client.compile(mlir.ir.Module.parse(text), DeviceList(tuple(devices)), options)


def _work(jobs: list[dict[str, Any]]) -> None:
    """Compile each job for its `chip`, and print how that went as a line of JSON.

    A job names one of the zoo's operators and the `number` and `dtype` of a realistic case. Or it brings
    a `module` for some `devices`, already lowered, so that a user's code need not be installed here.
    """
    for job in jobs:
        stage, error, start = "compiler", None, time.perf_counter()
        devices = _devices(job["chip"])
        signal.alarm(PATIENCE)  # it ends this process, even in the middle of a compiler
        try:
            if "module" in job:
                _compile_module(job["module"], devices[: job["devices"]])
            else:
                stage, op = "lowering", find(job["operator"])
                case, chip = realistic_cases(op)[job["number"]].using(dtype=job["dtype"]), CHIPS[job["chip"]]
                with Target("tpu").pinned():  # one trace, and not three
                    lowered = lower(op, case, chip, devices)
                stage = "compiler"
                lowered.compile()
        except Exception as failure:
            error = f"{type(failure).__name__}: {failure}"
        seconds = round(time.perf_counter() - start, 2)
        print(json.dumps({"error": error, "stage": stage, "seconds": seconds}), flush=True)


if __name__ == "__main__":
    _work(json.load(sys.stdin))
