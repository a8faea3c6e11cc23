"""How quantized arrays are stored, and how a kernel reads a tile of one.

    x ≈ scale · (code − zero)

With 8 bits, each row has one scale, the codes go from −127 to 127, and zero is 0. Four bits are too few
to waste any, so each small group of a row has a scale and a zero that fit codes 0 to 15 to its own range.

A 4-bit matrix is stored transposed, with the group first. One scale then serves some whole rows of a tile,
and unpacking is a broadcast, which every target can do.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from zoo.core.operands import is_array
from zoo.core.tiles import Axis, load

GROUP_SIZES = (32, 64, 128, 256)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """An array in 8 or 4 bits, from `zoo.quantize`. It is a pytree, so it can stand among a model's weights.

    With 8 bits, element `[..., i]` is `values[..., i] * scales[..., 0]`. With 4 bits, element
    `[o, g * group_size + i]` is `(code - zeros[g, 0, o]) * scales[g, 0, o]`. The code is the low half of
    the byte `values[g, i, o]` in the first half of a group, and the high half of
    `values[g, i - group_size // 2, o]` in the second.

    Attributes:
        values: int8 [..., width], or with 4 bits uint8 [groups, group_size / 2, rows].
        scales: float32 [..., 1], or with 4 bits float32 [groups, 1, rows].
        zeros: None, or with 4 bits uint8 [groups, 1, rows]: the code that stands for 0.
        width: None, or with 4 bits the length of a row, which may end inside the last group.

    Examples:
        >>> weight = zoo.quantize(jnp.array([[127.0, -64.0, 0.0]]))
        >>> weight.bits, weight.shape, weight.values.tolist()
        (8, (1, 3), [[127, -64, 0]])
    """

    values: Any
    scales: Any
    zeros: Any = None
    width: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def bits(self) -> int:
        return 8 if self.zeros is None else 4

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that it stands for."""
        return self.values.shape if self.width is None else (self.values.shape[-1], self.width)


def require_quantized(name: str, x: Any) -> None:
    """Require a `Quantized` whose parts fit together, as those read from a file may not."""
    if not isinstance(x, Quantized):
        raise TypeError(
            f"{name} must be a zoo.Quantized, but got {type(x).__name__}. Use zoo.quantize({name})."
        )
    parts = [part for part in (x.values, x.scales, x.zeros) if part is not None]
    found = [(str(p.dtype), p.shape) if is_array(p) else type(p).__name__ for p in parts]
    shape: Any = getattr(x.values, "shape", ())
    wanted = None
    if x.bits == 8 and x.width is None and shape:
        wanted = [("int8", shape), ("float32", (*shape[:-1], 1))]
    elif x.width is not None and len(shape) == 3 and 2 * shape[1] in GROUP_SIZES:
        each = (-(-x.width // (2 * shape[1])), 1, shape[2])
        wanted = [("uint8", (each[0], *shape[1:])), ("float32", each), ("uint8", each)]
    # Casting all of a model's floats casts the scales too.
    if wanted and len(found) > 1 and found[1][0] in ("bfloat16", "float16"):
        found[1] = ("float32", found[1][1])
    if found != wanted:
        raise ValueError(
            f"The parts of {name} must have the types and shapes that zoo.Quantized lists, but got {found} "
            f"and width {x.width}. Make it with zoo.quantize."
        )


def nibbles(shape: tuple[int, ...]) -> Array:
    """For a tile [groups, 2, group_size / 2, rows], the bit at which each code starts in its byte."""
    return 4 * lax.broadcasted_iota(jnp.int32, shape, 1)


@dataclasses.dataclass(frozen=True)
class WeightTiles:
    """A quantized matrix [outs, ins], cut into tiles. A tile is [outs, ins], or with 4 bits [ins, outs]."""

    weight: Quantized
    outs: Axis
    ins: Axis

    @staticmethod
    def of(weight: Quantized, outs: Axis, ins: Axis) -> "WeightTiles":
        """With 4 bits, a tile holds whole groups, and the inputs go on to the end of the last one."""
        if weight.bits == 8:
            return WeightTiles(weight, outs, ins)
        count, size = len(weight.values), 2 * weight.values.shape[1]
        return WeightTiles(weight, outs, Axis(count * size, pl.cdiv(ins.tile, size) * size))

    @property
    def transposed(self) -> bool:
        return self.weight.bits == 4

    def specs(self, index_map: Callable[..., Any]) -> Quantized:
        """A BlockSpec for each part of the weight. `index_map` gives the tile's index, (outs, ins)."""
        if not self.transposed:
            scales = pl.BlockSpec((self.outs.tile, 1), lambda *ids: (index_map(*ids)[0], 0))
            return Quantized(pl.BlockSpec((self.outs.tile, self.ins.tile), index_map), scales)

        def spec(rows: int) -> pl.BlockSpec:
            block = (self.ins.tile // (2 * half), rows, self.outs.tile)
            return pl.BlockSpec(block, lambda *ids: (index_map(*ids)[1], 0, index_map(*ids)[0]))

        half = self.weight.values.shape[1]
        return Quantized(spec(half), spec(1), spec(1), self.weight.width)

    def codes(self, refs: Quantized, *, less_zero: bool = True) -> Array:
        """code − zero in float32. With 4 bits the shape is [groups, 2, group_size / 2, outs]."""
        if not self.transposed:
            return load(refs.values).astype(jnp.float32)
        groups, half, outs = refs.values.shape
        both = (load(refs.values)[:, None] >> nibbles((groups, 2, half, outs))) & 15
        return (both - load(refs.zeros)[:, None] if less_zero else both).astype(jnp.float32)

    def load(self, refs: Quantized, *, out: Any = None, in_: Any = None) -> Array:
        """The dequantized tile. Given its index along an axis, it has zeros for padding on that axis."""
        if self.transposed:
            tile = (self.codes(refs) * load(refs.scales)[:, None]).reshape(self.ins.tile, self.outs.tile)
        else:
            tile = self.codes(refs) * load(refs.scales)
        tile = tile if out is None else self.outs.mask(tile, out, int(self.transposed))
        return tile if in_ is None else self.ins.mask(tile, in_, 1 - self.transposed)
