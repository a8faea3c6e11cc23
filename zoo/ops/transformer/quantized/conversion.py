"""Quantizing and dequantizing.

    8 bits    scale = max |x| / 127        code = round(x / scale)
    4 bits    scale = (high − low) / 15    zero = round(−low / scale)    code = round(x / scale) + zero

The range from low to high is stretched to include 0, so that 0 has a code and comes back exactly.
storage.py says how the codes are stored.

A row may be longer than a tile, so 8 bits take two kernels: one finds the scales and one rounds. A 4-bit
group always fits in a tile.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.call import pallas_call, tiled
from zoo.core.jit import jitted
from zoo.core.operands import like
from zoo.core.registry import operator, per_element
from zoo.core.target import Target
from zoo.core.tiles import load, store
from zoo.ops.transformer.inference import without_gradient
from zoo.ops.transformer.quantized import cases
from zoo.ops.transformer.quantized.storage import (
    GROUP_SIZES,
    Quantized,
    WeightTiles,
    nibbles,
    require_quantized,
)
from zoo.templates.elementwise import map_tiles
from zoo.templates.reduce import MAX, reduce_tiles


def _in_groups(matrix: Array, size: int) -> Array:
    """From [rows, width] to [groups, size, rows]. Zeros fill the last group, and do not change its range."""
    rows, width = matrix.shape
    return jnp.pad(matrix, [(0, 0), (0, -width % size)]).T.reshape(-(-width // size), size, rows)


def quantize_reference(input: Array, bits: int = 8, group_size: int | None = None) -> Quantized:
    if bits == 8:
        scales = jnp.abs(input).max(axis=-1, keepdims=True, initial=0) / 127
        return Quantized(jnp.round(input / jnp.where(scales == 0, 1, scales)).astype(jnp.int8), scales)
    x = _in_groups(input, group_size or 32)
    low, high = x.min(axis=1, keepdims=True, initial=0), x.max(axis=1, keepdims=True, initial=0)
    scales = (high - low) / 15
    divisor = jnp.where(scales == 0, 1, scales)
    zeros = jnp.round(-low / divisor)
    first, second = jnp.split(jnp.clip(jnp.round(x / divisor) + zeros, 0, 15), 2, axis=1)
    return Quantized((first + 16 * second).astype(jnp.uint8), scales, zeros.astype(jnp.uint8), input.shape[1])


def dequantize_reference(input: Quantized, dtype: Any = None) -> Array:
    if input.bits == 8:
        return input.values * input.scales
    codes = jnp.concatenate([input.values % 16, input.values // 16], axis=1).astype(jnp.int32)
    x = (codes - input.zeros) * input.scales
    return x.reshape(math.prod(x.shape[:2]), x.shape[2]).T[:, : input.width]


def _steps(x: Array, scale: Array) -> Array:
    """x / scale to the nearest whole number, a tie to the even one. JAX's Triton lowering has no round."""
    steps = jnp.where((scale > 0) & (scale < jnp.inf), x / scale, 0)
    below = jnp.floor(steps)
    is_odd = below != 2 * jnp.floor(below / 2)
    return jnp.where((steps - below > 0.5) | ((steps - below == 0.5) & is_odd), below + 1, below)


def _nan_as_inf(x: Array) -> Array:
    """An infinite scale keeps a NaN in sight, because 0 × inf is NaN."""
    return jnp.where(jnp.isnan(x), jnp.inf, x)


def to_int8(x: Array) -> Quantized:
    """Each row of `x` in 8 bits."""
    if x.size == 0:
        return Quantized(jnp.zeros(x.shape, jnp.int8), jnp.zeros((*x.shape[:-1], 1), jnp.float32))
    scales = reduce_tiles(
        lambda x: jnp.abs(_nan_as_inf(x)),
        x,
        axes=[-1],
        how=MAX,
        finish=lambda peak: peak / 127,
        name="quantize_scales",
    )
    (values,) = map_tiles(
        lambda *tiles: _steps(*tiles).astype(jnp.int32),
        x,
        scales,
        outputs=[like(x, jnp.int8)],
        name="quantize_int8",
    )
    return Quantized(values, scales)


@tiled
def _to_int4(target: Target, matrix: Array, *, size: int) -> Quantized:
    x = _in_groups(matrix, size)
    count, _, rows = x.shape
    each = (count, 1, rows)
    result = Quantized(
        ShapeDtypeStruct((count, size // 2, rows), jnp.uint8),
        ShapeDtypeStruct(each, jnp.float32),
        ShapeDtypeStruct(each, jnp.uint8),
        matrix.shape[1],
    )
    tiles = _tiles(target, result)

    def quantize_kernel(x_ref: Any, out_refs: Quantized) -> None:
        x = _nan_as_inf(load(x_ref))
        low = jnp.minimum(x.min(axis=1, keepdims=True), 0)
        high = jnp.maximum(x.max(axis=1, keepdims=True), 0)
        scale = (high / 2 - low / 2) / 7.5  # high − low could overflow
        zero = _steps(-low, scale)
        codes = jnp.clip(_steps(x, scale) + zero, 0, 15).astype(jnp.int32)
        halves = codes.reshape(len(x), 2, size // 2, tiles.outs.tile)
        store(out_refs.values, (halves << nibbles(halves.shape)).sum(axis=1, dtype=jnp.int32))
        store(out_refs.scales, scale)
        store(out_refs.zeros, zero.astype(jnp.int32))

    return pallas_call(
        quantize_kernel,
        result,
        name="quantize_int4",
        grid=(tiles.outs.count, tiles.ins.count),
        in_specs=[pl.BlockSpec((tiles.ins.tile // size, size, tiles.outs.tile), lambda o, i: (i, 0, o))],
        out_specs=tiles.specs(lambda o, i: (o, i)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
    )(x)


def _tiles(target: Target, weight: Quantized) -> WeightTiles:
    sizes = {"outs": weight.shape[0], "ins": weight.shape[1]}
    return WeightTiles.of(weight, *target.tiles(sizes, cpu=(512, 256), tpu=(512, 256), gpu=(64, 64)))


@tiled
def _from_int4(target: Target, weight: Quantized, *, dtype: Any) -> Array:
    tiles = _tiles(target, weight)

    def dequantize_kernel(weight_refs: Quantized, out_ref: Any) -> None:
        store(out_ref, tiles.load(weight_refs))

    transposed = pallas_call(
        dequantize_kernel,
        ShapeDtypeStruct((tiles.ins.size, tiles.outs.size), dtype),
        name="dequantize_int4",
        grid=(tiles.outs.count, tiles.ins.count),
        in_specs=[tiles.specs(lambda o, i: (o, i))],
        out_specs=pl.BlockSpec((tiles.ins.tile, tiles.outs.tile), lambda o, i: (i, o)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
    )(weight)
    return transposed[: weight.width].T


def from_int8(x: Quantized, *, dtype: Any) -> Array:
    """The numbers that 8-bit codes stand for."""
    return map_tiles(
        jnp.multiply, x.values, x.scales, outputs=[like(x.values, dtype)], name="dequantize_int8"
    )[0]


@operator(family="quantization", reference=quantize_reference, cases=cases.QUANTIZE, flops=per_element(4))
@jitted
def quantize(input: Float[Array, "*rows width"], bits: int = 8, group_size: int | None = None) -> Quantized:
    r"""Round an array to 8 or 4 bits.

    $$x \approx s \, (q - z)$$

    With 8 bits each row gets a scale, and z is 0. With 4 bits each group of a row gets a scale and a
    zero point. An element comes back within half a scale, and zeros come back exactly. A row or group that
    holds NaN or infinity comes back as NaN. There is no gradient: `jax.grad` raises.

    Args:
        input: [..., width], such as a weight [out_features, in_features] or a pool of KV pages.
            With 4 bits it must be a matrix.
        bits: 8 or 4.
        group_size: With 4 bits, how many neighbours in a row share a scale: 32 (the default), 64, 128 or
            256. It need not divide the width.

    Returns:
        A `zoo.Quantized`, with float32 scales.

    Examples:
        >>> zoo.quantize(jnp.array([[254.0, -100.0, 0.5]])).values
        Array([[127, -50,   0]], dtype=int8)
    """
    arguments.floats(input=input)
    if arguments.whole_number("bits", bits) not in (8, 4):
        raise ValueError(f"bits must be 8 or 4, but got {bits}.")
    if input.ndim == 0 or (bits == 4 and input.ndim != 2):
        raise ValueError(
            f"input must be [..., width], and with bits=4 a matrix, but has shape {input.shape}. "
            "Reshape it, or use jax.vmap."
        )
    if bits == 8 and group_size is not None:
        raise ValueError(f"With bits=8 a row has one scale, but got group_size={group_size}. Leave it out.")
    size = 32 if group_size is None else arguments.whole_number("group_size", group_size)
    if size not in GROUP_SIZES:
        raise ValueError(f"group_size must be one of {GROUP_SIZES}, but got {size}.")
    kernel: Any = to_int8 if bits == 8 else functools.partial(_to_int4, size=size)
    return without_gradient("quantize", "Pass it jax.lax.stop_gradient(input).", kernel, input)


@operator(
    family="quantization",
    reference=dequantize_reference,
    cases=cases.DEQUANTIZE,
    flops=lambda input, *_, **__: math.prod(input.shape),
)
@jitted
def dequantize(input: Quantized, dtype: Any = None) -> Float[Array, "*rows width"]:
    r"""The numbers that a quantized array stands for.

    $$x = s \, (q - z)$$

    To multiply by a quantized weight, use `zoo.quantized_linear`, which never holds all of them. There is
    no gradient: `jax.grad` with respect to the scales raises.

    Args:
        input: From `zoo.quantize`.
        dtype: float32, bfloat16 or float16. By default the type of the scales.

    Returns:
        An array of the shape that was quantized.

    Examples:
        >>> zoo.dequantize(zoo.quantize(jnp.array([[-4.0, 0.0, 6.5, 26.0]]), bits=4))
        Array([[-4.,  0.,  6., 26.]], dtype=float32)
    """
    require_quantized("input", input)
    dtype = jnp.dtype(input.scales.dtype if dtype is None else dtype)
    arguments.one_of("dtype", dtype.name, arguments.FLOAT_TYPES)
    kernel = functools.partial(from_int8 if input.bits == 8 else _from_int4, dtype=dtype)
    return without_gradient("dequantize", "Use zoo.quantized_linear, which has one.", kernel, input)
