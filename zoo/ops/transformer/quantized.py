"""How quantized arrays are stored, and how a kernel reads a tile of one.

    x ≈ scale · (code − zero)

With 8 bits, each row has one scale, the codes go from −127 to 127, and zero is 0. Four bits are too few
to waste any, so each small group of a row has a scale and a zero that fit codes 0 to 15 to its own range.

A 4-bit matrix is stored transposed, with the group first. One scale then serves some whole rows of a tile,
and unpacking is a broadcast, which every target can do.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from zoo.core.compiled import is_array
from zoo.core.launch import Ids, Operand, Refs
from zoo.core.target import Target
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


class WeightTiles:
    """The tiling of a quantized matrix [outs, ins]. A tile is [outs, ins], or with 4 bits [ins, outs]."""

    def __init__(self, target: Target, weight: Quantized, want_outs: int, want_ins: int) -> None:
        self.weight, self.transposed = weight, weight.bits == 4
        self.outs = target.split(weight.shape[0], want_outs, matrix=True, vectors=True)
        if self.transposed:
            count, size = len(weight.values), 2 * weight.values.shape[1]
            self.groups = target.split(count, min(want_ins, target.max_tile or want_ins) // size)
            self.ins = Axis(count * size, self.groups.tile * size)
        else:
            self.ins = target.split(weight.shape[1], want_ins, matrix=True)

    def per_scale(self, array: Any, out: int, in_: int) -> Operand:
        """Tile an array that is shaped like the scales. `out` and `in_` are the grid's axes."""
        if self.transposed:
            return Operand(array, (self.groups.tile, 1, self.outs.tile), lambda *ids: (ids[in_], 0, ids[out]))
        return Operand(array, (self.outs.tile, 1), lambda *ids: (ids[out], 0))

    def operands(self, out: int, in_: int) -> dict[str, Operand]:
        values, scales = self.weight.values, self.per_scale(self.weight.scales, out, in_)
        if self.transposed:
            return {
                "values": Operand(values, (self.groups.tile, values.shape[1], self.outs.tile), scales.index),
                "scales": scales,
                "zeros": self.per_scale(self.weight.zeros, out, in_),
            }
        block = (self.outs.tile, self.ins.tile)
        return {"values": Operand(values, block, lambda *ids: (ids[out], ids[in_])), "scales": scales}

    def codes(self, refs: Refs) -> Array:
        """code − zero in float32, in a shape that the tile of scales broadcasts to."""
        values = load(refs.values)
        if self.transposed:
            groups, half, outs = values.shape
            both = (values[:, None] >> nibbles((groups, 2, half, outs))) & 15
            values = both.reshape(groups, 2 * half, outs) - load(refs.zeros)
        return values.astype(jnp.float32)

    def load(self, refs: Refs, ids: Ids) -> Array:
        """The dequantized tile at `ids`, which is (out, in), with zeros for padding."""
        tile = self.codes(refs) * load(refs.scales)
        if self.transposed:
            tile = tile.reshape(self.ins.tile, self.outs.tile)
        out_dim = int(self.transposed)
        return self.ins.mask(self.outs.mask(tile, ids[0], out_dim), ids[1], 1 - out_dim)
