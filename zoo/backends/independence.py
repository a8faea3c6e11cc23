"""Which axes of a grid are independent, so that their steps can run side by side.

An axis is independent if each position along it has its own block of every array that is stored to, and no
scratch carries a value from one position to the next. Each question has one of three answers: proved,
disproved, or not known before the kernel runs. `dimension_semantics` settles the third kind only.

The same facts show which outputs and scratch are always stored to before they are read. The others must
start as NaN, so that a kernel that relies on them shows it.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from zoo.backends.footprints import Footprints, Region, Spans, covers, fits, may_overlap, whole
from zoo.backends.operations import Block, Program, Value


@dataclasses.dataclass(frozen=True)
class Obstacle:
    """Why an axis is not independent or, unless `is_proved`, why it might not be."""

    reason: str
    is_proved: bool


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to run a grid. A *task* is one position along the parallel axes, with all the steps that it has.

    Attributes:
        parallel: The independent axes.
        unwritten: The refs of outputs and scratch that may be read, or returned, before they are stored to.
        warnings: One for each axis that is declared parallel and is not.
    """

    parallel: tuple[int, ...]
    unwritten: frozenset[Value]
    warnings: tuple[str, ...]


def plan(program: Program, footprints: Footprints, *, in_place: bool = False) -> Plan:
    """With `in_place`, as on a GPU, a block is never copied, so steps may use different parts of one."""
    parallel, warnings = list[int](), []
    long_axes = [axis for axis, size in enumerate(program.grid) if size.constant not in (0, 1)]
    for axis in long_axes:
        is_outermost = set(parallel) >= set(long_axes[: long_axes.index(axis)])
        obstacles = list(_obstacles(program, footprints, axis, is_outermost=is_outermost, in_place=in_place))
        proved = [obstacle.reason for obstacle in obstacles if obstacle.is_proved]
        if not obstacles or ((program.declared[axis] or axis in program.mapped) and not proved):
            parallel.append(axis)
        elif program.declared[axis] and axis not in program.mapped:
            warnings.append(
                f'Grid axis {axis - len(program.mapped)} of {program.name} is declared "parallel", but '
                f'{proved[0]}. It runs in order here, and would race on a TPU. Declare it "arbitrary".'
            )
    tasks = max(parallel, default=-1) + 1
    unwritten = [ref for ref in program.scratch if _is_carried(footprints, ref, tasks, surely=False)]
    unwritten += [block.ref for block in program.outputs if not _is_filled(program, footprints, block)]
    return Plan(tuple(parallel), frozenset(unwritten), tuple(warnings))


def _obstacles(
    program: Program, footprints: Footprints, axis: int, *, is_outermost: bool, in_place: bool
) -> Iterator[Obstacle]:
    def is_placed(block: Block) -> bool:
        if in_place and any(access.region is None for access in footprints.of[block.ref]):
            return False
        return block.is_fetched and all(start is not None for start in footprints.starts(block))

    def are_own(*blocks: Block) -> bool:
        return _tell_the_position(footprints, axis, [_spans(footprints, block) for block in blocks]) or (
            in_place and _tell_the_position(footprints, axis, list(_windows(footprints, blocks)))
        )

    for ref in program.scalars:
        if ref in program.written:
            yield Obstacle(f"its steps store to the prefetched scalars {ref.name}", True)

    for block in program.inputs + program.outputs:
        source = program.aliases.get(block)
        is_read = source is not None and source.ref in program.touched
        if block.ref in program.written:
            if not are_own(block):
                # A kernel may well divide an array in `pl.ANY` by hand, but not along an axis of `vmap`.
                is_known = is_placed(block) or (axis in program.mapped and not block.is_fetched)
                yield Obstacle(f"its steps share a block of {block.ref.name}", is_known)
            elif source and is_read and not are_own(block, source):
                is_known = is_placed(block) and is_placed(source)
                yield Obstacle(f"its steps read blocks of {source.ref.name} that others store to", is_known)
        if not is_outermost and (is_read or (block in program.inputs and block.ref in program.written)):
            # An input is fetched again only when its block moves, so the order of the steps would show.
            yield Obstacle(
                f"it comes after an axis in order, and {block.ref.name} is changed in place", False
            )

    for ref in program.scratch:
        if ref in program.written and _is_carried(footprints, ref, axis + 1, surely=False):
            is_proved = _is_carried(footprints, ref, axis + 1, surely=True)
            yield Obstacle(f"the scratch {ref.name} carries a value along it", is_proved)


def _spans(footprints: Footprints, block: Block) -> Spans:
    return list(zip(footprints.starts(block), block.shape, strict=True))


def _windows(footprints: Footprints, blocks: Sequence[Block]) -> Iterator[Spans]:
    """Where in its array each load and store of these blocks lies."""
    for block in blocks:
        axes = [axis for axis in range(len(block.shape)) if axis not in block.squeezed]
        for access in footprints.of[block.ref]:
            spans = list(_spans(footprints, block))
            for axis, (offset, length) in zip(axes, access.spans, strict=True):
                corner = spans[axis][0]
                if corner is not None and offset is not None and fits(corner, offset):
                    spans[axis] = corner + offset, length
            yield spans


def _block_numbers(blocks: Sequence[Spans]) -> list[np.ndarray]:
    """For each axis of an array along which blocks are known not to overlap: [blocks, *grid], which it is."""
    numbers = []
    for spans in zip(*blocks, strict=True):
        starts, lengths = zip(*spans, strict=True)
        if all(start is not None for start in starts) and fits(*starts):
            stacked = np.stack(np.broadcast_arrays(*starts))
            distinct, number = np.unique(stacked, return_inverse=True)
            if (np.diff(distinct) >= max(lengths)).all():
                numbers.append(number.reshape(stacked.shape))
    return numbers


def _combined(numbers: Sequence[np.ndarray]) -> np.ndarray:
    """One number for each block, from its numbers along each axis."""
    total: Any = 0
    for number in numbers:
        total = total * (number.max(initial=0) + 1) + number
    return np.asarray(total)


def _tell_the_position(footprints: Footprints, axis: int, blocks: Sequence[Spans]) -> bool:
    """Whether the block alone tells the position along this axis of the grid."""

    def tells(number: np.ndarray) -> bool:
        if number.ndim == 0 or number.shape[1 + axis] == 1:
            return False
        position = np.broadcast_to(footprints.along(axis, number.shape[1 + axis]), number.shape).ravel()
        _, first, which = np.unique(number.ravel(), return_index=True, return_inverse=True)
        return bool((position[first][which] == position).all())

    numbers = _block_numbers(blocks)
    return any(map(tells, numbers)) or (fits(*numbers) and tells(_combined(numbers)))


def _within_a_step(footprints: Footprints, ref: Value, region: Region, *, surely: bool) -> tuple[Any, ...]:
    """The steps that read a region of a ref before they store to it, and the steps that store to it.

    To be sure that a read comes first (`surely`), every store that may reach the region must count against
    it. To be sure that none does, only the stores that must fill the region can count.
    """
    reads_first, stores = ~footprints.always, ~footprints.always
    for access in footprints.of[ref]:
        if not access.is_store:
            reads_first = reads_first | (access.may & ~stores & may_overlap(access.region, region))
        elif surely:
            stores = stores | (access.may & may_overlap(access.region, region))
        else:
            stores = stores | (access.must & covers(access.region, region or whole(ref)))
    return tuple(np.broadcast_arrays(reads_first, stores))


def _is_carried(footprints: Footprints, ref: Value, outer: int, *, surely: bool) -> bool:
    """Whether some position along the first `outer` axes reads scratch that it has not stored to itself."""
    for region in {access.region for access in footprints.of[ref] if not access.is_store}:
        reads_first, stores = _within_a_step(footprints, ref, region, surely=surely)
        shape = (math.prod(stores.shape[:outer]), math.prod(stores.shape[outer:]))
        reads_first, stores = reads_first.reshape(shape), stores.reshape(shape)
        earlier_stores = stores.cumsum(axis=1) - stores  # each row has the steps of one position, in order
        if (reads_first & (earlier_stores == 0)).any():
            return True
    return False


def _is_filled(program: Program, footprints: Footprints, block: Block) -> bool:
    """Whether every block of an output is overwritten, before anything is read from it."""
    numbers = _block_numbers([_spans(footprints, block)])
    reads_first, stores = _within_a_step(footprints, block.ref, whole(block.ref), surely=False)
    starts: list[Any] = footprints.starts(block)
    if len(numbers) < len(starts) or not all(size.constant for size in program.grid):
        return False
    if not fits(stores, *numbers) or any((s % n).any() for s, n in zip(starts, block.shape, strict=True)):
        return False
    number, reads_first, stores = np.broadcast_arrays(_combined(numbers), reads_first, stores)
    touches = reads_first | stores
    _, first_touch = np.unique(number[touches], return_index=True)
    inside = all(((s >= 0) & (s < size)).all() for s, size in zip(starts, block.array_shape, strict=True))
    count = math.prod(-(-size // n) for size, n in zip(block.array_shape, block.shape, strict=True))
    return inside and len(first_touch) == count and not reads_first[touches][first_touch].any()
