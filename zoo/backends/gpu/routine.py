"""A routine: one program of a launch, in operations that Triton has.

Each length of each tile is a power of two, and there are no refs, only arrays and offsets into them.

| operation | inputs | what it does |
|---|---|---|
| the elementwise ones, `broadcast`, `reshape`, `transpose`, `dot` | tiles | as before |
| `reduce`, `cumulate` | a tile | as before, along one axis |
| `program_id`, `arange` | | as in Triton |
| `load`, `store` | an array, offsets, a mask, a tile | the tile is stored, or stands in for what is masked |
| `barrier` | | waits for all threads of the program |
| `cond` | a boolean | runs the second body if it is true, and else the first |
| `for` | a start, a stop, the first carries | its body takes the counter and the carries |
| `while` | the first carries | runs its body for as long as the first carry is true |
"""

import dataclasses
from typing import Any

from zoo.backends.operations import Body, Value


@dataclasses.dataclass(frozen=True)
class Routine:
    """One launch.

    Attributes:
        inputs: An array for each operand of the `pallas_call`.
        outputs: An array for each of its results. One that is aliased is among the inputs too.
        workspaces: Arrays that the programs need while they run.
        asked: The kernel's compiler parameters, if they are Triton's.
    """

    name: str
    programs: int
    inputs: list[Value]
    outputs: list[Value]
    workspaces: list[Value]
    body: Body
    asked: Any

    @property
    def arrays(self) -> list[Value]:
        """The arguments of the Triton kernel."""
        return list(dict.fromkeys([*self.inputs, *self.results]))

    @property
    def results(self) -> list[Value]:
        """The arrays that it may store to."""
        return [*self.outputs, *self.workspaces]

    def aliases(self, results: list[Value]) -> dict[int, int]:
        """From the number of an input to the place in `results` of the one that takes over its memory."""
        return {self.inputs.index(x): n for n, x in enumerate(results) if x in self.inputs}
