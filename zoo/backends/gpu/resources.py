"""How many warps a program gets, and how many steps of its loop are in flight at once.

A *warp* is 32 threads. With several *stages*, Triton copies the tiles of later steps into shared memory
while the matrix units work on this one. The rules give the settings that were fastest on an H100: 8 warps for
an accumulator of 128 × 128 or more, 4 for a smaller one, and 3 stages for matmul, attention and convolution.
"""

import collections
import math
from collections.abc import Iterator
from typing import Any

from zoo.backends.gpu.expressions import type_name
from zoo.backends.gpu.routine import Routine
from zoo.backends.operations import Body, Op, Value

# The most that one program may have, by compute capability.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
SMALLEST_CARD = 86


def shared_memory(capability: int) -> int:
    return SHARED_MEMORY.get(capability, SHARED_MEMORY[SMALLEST_CARD])


def warps(routine: Routine) -> int:
    """Eight for large tiles. What a loop carries stays in registers throughout, so it counts double."""
    sizes = [math.prod(x.shape) * (1 + bool(op.bodies)) for op in routine.body.walk() for x in op.outputs]
    return getattr(routine.asked, "num_warps", None) or (8 if max(sizes, default=0) > 128 * 128 else 4)


def stages(routine: Routine, capability: int) -> int:
    """Three, or as many as are likely to fit."""
    if asked := getattr(routine.asked, "num_stages", None):
        return asked
    needs, room = list(_needs(routine.body)), shared_memory(capability)
    for count in (3, 2):
        # An older card holds this step's tiles in registers.
        buffers = count if capability >= 90 else count - 1
        if all(buffers * streamed + fixed <= room for streamed, fixed in needs):
            return count
    return 1


def wishes(routine: Routine, capability: int) -> dict[str, Any]:
    """The arguments of `build.fitted`. Only Triton can tell what really fits, so it may take fewer stages."""
    most = stages(routine, capability)
    is_free = any(_needs(routine.body)) and not getattr(routine.asked, "num_stages", None)
    return {
        "types": [type_name(x.dtype).removeprefix("tl.") for x in routine.arrays],
        "capability": capability,
        "room": shared_memory(capability),
        "warps": warps(routine),
        "stages": list(range(most, 0, -1)) if is_free else [most],
    }


def require_room(routine: Routine, capability: int) -> None:
    """Refuse at once what cannot fit even with one stage. Triton could take many minutes to find that out."""
    factors = [op.inputs[1] for op in routine.body.walk() if op.name == "dot"]
    largest = max(factors, key=_bytes, default=None)
    if largest and capability in SHARED_MEMORY and _bytes(largest) > SHARED_MEMORY[capability]:
        raise ValueError(overflow(routine, _bytes(largest), capability))


def overflow(routine: Routine, needed: int, capability: int) -> str:
    ops = list(routine.body.walk())
    factors = [x for op in ops if op.name == "dot" for x in op.inputs]
    tile = max(factors or [x for op in ops for x in op.outputs], key=_bytes)
    return (
        f"The kernel `{routine.name}` does not fit in a GPU's shared memory: it needs at least {needed} "
        f"bytes, and sm_{capability} has {shared_memory(capability)}. Its largest tile is "
        f"{' × '.join(map(str, tile.shape))} of {tile.dtype}. Use smaller tiles."
    )


def _bytes(x: Value) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


def _needs(body: Body) -> Iterator[tuple[int, int]]:
    """For each loop with products: the bytes that a step loads, and those of its other factors."""
    for loop in (op for op in body.walk() if op.name == "for"):
        ops: list[Op] = loop.bodies[0].ops
        loads = {op.outputs[0] for op in ops if op.name == "load"}
        turned = {op.outputs[0]: op.inputs[0] for op in ops if op.name == "transpose"}
        factors = collections.Counter(turned.get(x, x) for op in ops if op.name == "dot" for x in op.inputs)
        # A float32 tile that is a factor of two products may be kept in two layouts.
        kept = [x for x, uses in factors.items() if x not in loads or (uses > 1 and x.dtype.itemsize == 4)]
        if factors:
            yield sum(map(_bytes, loads)), sum(map(_bytes, kept))
