"""From a traced kernel to a routine, through all the passes."""

import math

from zoo.backends.flatten import flatten
from zoo.backends.gpu.control import ControlWriter
from zoo.backends.gpu.memory import add_barriers
from zoo.backends.gpu.routine import Routine
from zoo.backends.gpu.schedule import schedule
from zoo.backends.gpu.writer import MOST_ELEMENTS
from zoo.backends.kernel import Kernel, UnsupportedError
from zoo.backends.operations import identifier, pruned


def translate(kernel: Kernel) -> Routine:
    """Raises `UnsupportedError` if the kernel needs something that the compiler or a GPU lacks."""
    try:
        return _translate(kernel)
    except UnsupportedError as error:
        raise UnsupportedError(refusal(kernel, str(error))) from None


def refusal(kernel: Kernel, reason: str) -> str:
    return f"The GPU back end cannot compile the kernel `{kernel.name}`, because {reason}."


def _translate(kernel: Kernel) -> Routine:
    program, asked = flatten(kernel), kernel.triton_params
    plan = schedule(program, is_for_gpu=asked is not None)
    writer = ControlWriter(program, plan)
    body = pruned(writer.code.body([], writer.write))
    add_barriers(body)
    for shape in (x.shape for op in body.walk() for x in op.outputs):
        if math.prod(shape) > MOST_ELEMENTS:
            tile = " × ".join(map(str, shape))
            raise UnsupportedError(f"a tile of {tile} has more than Triton's {MOST_ELEMENTS} elements")
    used = set(body.uses)
    workspaces = [array for array in writer.workspaces if array in used]
    outputs = [writer.arrays[block.ref] for block in program.outputs]
    return Routine(identifier(kernel.name), writer.programs, writer.inputs, outputs, workspaces, body, asked)
