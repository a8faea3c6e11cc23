"""A traced `pallas_call`, which is what every back end takes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jax.experimental import pallas as pl
from jax.extend.core import subjaxprs

from zoo.backends import internals


class UnsupportedError(NotImplementedError):
    """The compiler cannot take this kernel. The message says why."""


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """One launch, from the parameters of its `pallas_call` equation.

    Its operands are the traced grid sizes, the prefetched scalars and the inputs. Its body takes refs to the
    prefetched scalars, the inputs' blocks, the outputs' blocks and the scratch.
    """

    params: dict[str, Any]

    @property
    def name(self) -> str:
        return self.params["name"] or self.body.debug_info.func_name

    @property
    def body(self) -> Any:
        """A jaxpr."""
        return self.params["jaxpr"]

    @property
    def mapping(self) -> Any:
        """Pallas's record of the grid and the BlockSpecs."""
        return self.params["grid_mapping"]

    @property
    def aliases(self) -> dict[int, int]:
        """From an output's block mapping to that of the input whose memory it takes over, by number."""
        scalars, inputs = self.mapping.num_index_operands, self.mapping.num_inputs
        return {inputs + new: old - scalars for old, new in self.params["input_output_aliases"]}

    @property
    def triton_params(self) -> Any:
        """The compiler parameters if they are Triton's, which shows that the kernel was written for a GPU."""
        params = self.params["compiler_params"]
        return params if hasattr(params, "num_warps") else None

    @property
    def semantics(self) -> tuple[Any, ...] | None:
        """`dimension_semantics`, with "parallel" for each grid axis that `vmap` has added."""
        declared = getattr(self.params["compiler_params"], "dimension_semantics", None)
        return None if declared is None else ("parallel",) * len(self.mapping.vmapped_dims) + tuple(declared)


def block_shape(mapping: Any) -> tuple[int, ...]:
    """The shape of an operand's block, with 1 for a squeezed axis."""
    return tuple(internals.get_block_size(size) for size in mapping.block_shape)


def margins(mapping: Any) -> list[tuple[int, int]]:
    """How far blocks may hang over the start and the end of each axis of their array."""
    found = []
    shapes = zip(mapping.array_aval.shape, block_shape(mapping), mapping.block_shape, strict=True)
    for size, tile, kind in shapes:
        before, after = kind.padding if isinstance(kind, pl.Element) else (0, 0)
        found.append((before, after + -(before + size + after) % max(tile, 1)))
    return found


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation of a jaxpr, inside its loops and branches too."""
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)
