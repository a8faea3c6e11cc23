"""One launch in figures: its blocks, the bytes that it moves and holds, and its FLOPs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl

from zoo.backends.kernel import Kernel, block_shape
from zoo.backends.lowering import AUTO, NATIVE, ON_CPU, RUNNER, TRITON, TRITON_INTERPRETER, why_not_native
from zoo.core.target import current_target
from zoo.tools.launches.tracing import Found, follow, over_grid


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """One operand of a launch.

    Attributes:
        is_output: Whether the kernel produces it.
        array_shape: The shape of the whole array.
        shape: The shape of its block, with 1 for a squeezed axis.
        dtype: Its type.
        starts: [steps, axes]: where the block begins at each grid step. None if that depends on values
            that only running the function would give.
        transfers: How often the block moves. One that stays where it is between two steps does not.
        ref_name: What the kernel calls it, such as `x_ref` or `refs[2]`.
    """

    is_output: bool
    array_shape: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    starts: np.ndarray | None
    transfers: int
    ref_name: str = ""

    @property
    def bytes(self) -> int:
        """The size of one block."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    """One kernel launch.

    Attributes:
        name: The kernel's name.
        grid: The number of steps along each axis.
        blocks: The inputs, then the outputs.
        bytes_moved: Between memory and the chip, counting a ragged block as whole.
        on_chip_bytes: One block of each operand, and the scratch. Double buffering needs the blocks twice,
            and the kernel's own temporaries come on top.
        flops: Floating-point operations on whole blocks. An exponential or a maximum counts as one.
        repeats: How often a `scan` around the launch runs it. The figures above are for once.
        step_flops: [steps]: how `flops` is spread over the grid steps, in running order.
        backend: What runs it. On a CPU: "native", "runner", "interpreter", "simulator", "Triton's
            interpreter", or "none" if the launch would raise. Otherwise "Mosaic" or "Triton".
        reason: Why that is not "native", on a CPU.
    """

    name: str
    grid: tuple[int, ...]
    blocks: tuple[Block, ...]
    bytes_moved: int
    on_chip_bytes: int
    flops: int
    repeats: int
    step_flops: np.ndarray = dataclasses.field(repr=False)
    backend: str = ""
    reason: str = ""

    def moves(self, block: Block) -> np.ndarray:
        """[steps]: whether an input block is loaded before each step, or an output block stored after it."""
        moves = np.ones(math.prod(self.grid), bool)
        if block.starts is not None:
            changes = (block.starts[1:] != block.starts[:-1]).any(axis=1)
            moves[slice(-1) if block.is_output else slice(1, None)] = changes
        return moves


def _back_end(params: dict[str, Any], platform: str) -> tuple[str, str]:
    """What would run a launch and, on a CPU, why the native back end would not."""
    mark, target = params["interpret"], current_target()
    if mark in ON_CPU and (target.platform == platform or platform != "cpu"):
        mark = (
            target.interpret if target.platform == platform else False
        )  # what it is when it is not traced here
    if mark in (AUTO, NATIVE):
        reason = why_not_native(Kernel(params))
        return ("native", "") if not reason else ("runner" if mark == AUTO else "none", reason)
    if mark and mark != TRITON:
        names = {RUNNER: "runner", True: "interpreter", TRITON_INTERPRETER: "Triton's interpreter"}
        return names.get(mark, "simulator"), "it was asked for"
    if platform == "cpu":
        return "none", "it is not launched with `zoo.pallas_call`"
    return {"tpu": "Mosaic", "gpu": "Triton"}[platform], ""


def describe_launch(found: Found, platform: str) -> Launch:
    backend, reason = _back_end(found.params, platform)
    kernel, mapping, name = found.params["jaxpr"], found.params["grid_mapping"], Kernel(found.params).name
    operands = iter(found.operands)
    sizes = [size if isinstance(size, int) else next(operands) for size in mapping.grid]
    if any(size is None for size in sizes):
        raise ValueError(
            f"The grid of {name} depends on a value that is not known before it runs. Pass real arrays."
        )
    grid = tuple(int(size) for size in sizes)
    scalars = [next(operands) for _ in range(mapping.num_index_operands)]
    terms: list[int] = []

    def at_step(ids: list[Any]) -> Any:
        indices = [follow(m.index_map_jaxpr, [*ids, *scalars], ids)[0] for m in mapping.block_mappings]
        own_ids = [i for axis, i in enumerate(ids) if axis not in mapping.vmapped_dims]
        _, counted = follow(kernel, scalars + [None] * (len(kernel.invars) - len(scalars)), own_ids)
        terms.extend(flops for flops, _ in counted)
        return indices, [often for _, often in counted]

    indices, often = over_grid(at_step, grid)
    refs = (kernel.debug_info.arg_names or [""] * len(kernel.invars))[len(scalars) :]
    blocks = tuple(
        _block(m, index, math.prod(grid), refs[n], is_output=n >= mapping.num_inputs)
        for n, (m, index) in enumerate(zip(mapping.block_mappings, indices, strict=True))
    )
    scratch = sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in mapping.scratch_avals)
    step_flops = np.zeros(math.prod(grid), np.int64)
    for flops, times in zip(terms, jax.device_get(often), strict=True):
        step_flops += flops * times.astype(np.int64)
    return Launch(
        name=name,
        grid=grid,
        blocks=blocks,
        bytes_moved=sum(block.bytes * block.transfers for block in blocks),
        on_chip_bytes=sum(block.bytes for block in blocks) + scratch,
        flops=int(step_flops.sum()),
        repeats=found.repeats,
        step_flops=step_flops,
        backend=backend,
        reason=reason,
    )


def _block(mapping: Any, index: Sequence[Any], steps: int, ref_name: str, *, is_output: bool) -> Block:
    shape, array = block_shape(mapping), mapping.array_aval
    starts, transfers = None, steps
    if all(i is not None for i in index):
        strides = [
            1 if isinstance(entry, pl.Element) else n
            for entry, n in zip(mapping.block_shape, shape, strict=True)
        ]
        before = [entry.padding[0] if isinstance(entry, pl.Element) else 0 for entry in mapping.block_shape]
        starts = np.array(index, np.int64).reshape(len(shape), steps).T * np.array(strides, np.int64)
        starts -= np.array(before, np.int64)
        transfers = min(steps, 1) + int((starts[1:] != starts[:-1]).any(axis=1).sum())
    return Block(is_output, array.shape, shape, np.dtype(array.dtype), starts, transfers, ref_name)
