"""A linear layer whose weight stays quantized in memory.

    y = x Wᵀ + b        dx = dy W        where W = scale · (code − zero)

Generating a token reads every weight once and does little with it, so the time goes into moving bytes.
This kernel moves the small codes, and turns one tile at a time into floats on the chip.

With 8 bits a row's scale is the same all along the sum, so it is applied once, at the end. If x is rounded
to 8 bits too, so is its scale, and the codes are multiplied as integers. With 4 bits the same goes for a tile
of just one group, where  Σ x · scale · (code − zero) = scale · (Σ x · code − zero · Σ x).
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.call import pallas_call, tiled
from zoo.core.jit import jitted
from zoo.core.operands import like
from zoo.core.registry import operator
from zoo.core.target import Target
from zoo.core.tiles import Axis, dot, load, store, widen
from zoo.ops.transformer.quantized import cases
from zoo.ops.transformer.quantized.conversion import (
    dequantize_reference,
    from_int8,
    quantize_reference,
    to_int8,
)
from zoo.ops.transformer.quantized.storage import Quantized, WeightTiles, require_quantized
from zoo.templates.broadcasting import broadcast_spec
from zoo.templates.reduce import sum_like


def quantized_linear_reference(
    input: Array, weight: Quantized, bias: Array | None = None, *, quantize_input: bool = False
) -> Array:
    if quantize_input:
        input = input + lax.stop_gradient(dequantize_reference(quantize_reference(input)) - input)
    return input @ dequantize_reference(weight).T + (0 if bias is None else bias)


def _tiles(
    target: Target, rows: int, weight: Quantized, *, backward: bool = False
) -> tuple[Axis, WeightTiles]:
    # A few rows reuse nothing. A CPU then does best to read long runs, and a GPU needs many short outputs.
    few_on_cpu = (8, 128, 4096) if weight.bits == 8 or backward else (8, 384, 32)
    more_on_cpu = (128, 96, 2048) if rows <= 128 else (512, 256, 256)  # enough tiles for the cores to share
    few_on_gpu = (16, 128, 32) if backward else (16, 32, 128)
    row_tiles, outs, ins = target.tiles(
        {"rows": rows, "outs": weight.shape[0], "ins": weight.shape[1]},
        cpu=more_on_cpu if rows > 8 else few_on_cpu,
        tpu=(512, 512, 512),
        gpu=(64, 64, 64) if rows > 16 else few_on_gpu,
        matrix=True,
    )
    return row_tiles, WeightTiles.of(weight, outs, ins)


def _integer_dot(x: Array, codes: Array) -> Array:
    """A tile's sum is exact in int32. Adding the tiles in float32 lets no length overflow."""
    contract = (((1,), (1,)), ((), ()))
    return lax.dot_general(x, codes, contract, lax.Precision.DEFAULT, jnp.int32).astype(jnp.float32)


@tiled
def _multiply(
    target: Target,
    x: Array,
    weight: Quantized,
    *,
    dtype: Any,
    scales: Any = (),
    bias: Any = None,
    backward: bool = False,
) -> Array:
    """x Wᵀ + bias, or `backward` x W. This is the GEMM template's kernel, with another way to load a tile.

    If x holds int8 codes, `scales` has those of its rows, [rows, 1], and those of the weight's, [1, outs].
    """
    m, w = _tiles(target, len(x), weight, backward=backward)
    n, k = (w.ins, w.outs) if backward else (w.outs, w.ins)
    if weight.bits == 8 and not backward:
        scales = scales or (weight.scales.T,)
    has_one_group = weight.bits == 4 and not backward and k.size > 0 and k.tile == 2 * weight.values.shape[1]

    def product(x: Array, tile: Array) -> Array:
        factors = (factor.astype(target.factor_type(x.dtype)) for factor in (x, tile))
        return dot(*factors, transpose_b=w.transposed == backward)

    def quantized_kernel(
        x_ref: Any, weight_refs: Quantized, scale_refs: Any, bias_ref: Any, *refs: Any
    ) -> None:
        (y_ref, total_ref), s = refs, pl.program_id(2)

        @pl.when(s == 0)
        def _() -> None:
            total_ref[...] = jnp.zeros_like(total_ref)

        x = k.mask(x_ref[...], s, 1)
        if x.dtype == jnp.int8:
            total_ref[...] += _integer_dot(x, weight_refs.values[...])
        elif has_one_group:
            codes = w.codes(weight_refs, less_zero=False).reshape(k.tile, n.tile)
            sums = product(x, codes) - widen(x).sum(axis=1, keepdims=True) * load(weight_refs.zeros)[0]
            total_ref[...] += sums * load(weight_refs.scales)[0]
        else:
            padding = {"out": s} if backward else {"in_": s}
            total_ref[...] += product(x, w.codes(weight_refs) if scales else w.load(weight_refs, **padding))

        @pl.when(s == k.count - 1)
        def _() -> None:
            y = math.prod(map(load, scale_refs), start=total_ref[...])
            store(y_ref, y if bias_ref is None else y + load(bias_ref))

    def by_output(array: Array) -> pl.BlockSpec:
        return broadcast_spec(array, (m.tile, n.tile), lambda i, j, s: (i, j))

    bias = None if bias is None else bias.reshape(1, bias.size)
    return pallas_call(
        quantized_kernel,
        ShapeDtypeStruct((m.size, n.size), dtype),
        name="quantized_linear_backward_input" if backward else "quantized_linear",
        grid=(m.count, n.count, k.count),
        in_specs=[
            pl.BlockSpec((m.tile, k.tile), lambda i, j, s: (i, s)),
            w.specs(lambda i, j, s: (s, j) if backward else (j, s)),
            *jax.tree.map(by_output, (scales, bias)),
        ],
        out_specs=pl.BlockSpec((m.tile, n.tile), lambda i, j, s: (i, j)),
        scratch_shapes=[pltpu.VMEM((m.tile, n.tile), jnp.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
    )(x, weight, scales, bias)


@tiled
def _scale_gradient(target: Target, x: Array, weight: Quantized, dy: Array) -> Array:
    """Σ dW · (code − zero) over the weights that share a scale. JAX drops this kernel if nobody asks."""
    rows, w = _tiles(target, len(x), weight)
    specs = w.specs(lambda o, i, r: (o, i))

    def scales_kernel(x_ref: Any, dy_ref: Any, weight_refs: Quantized, d_scales_ref: Any) -> None:
        i, r = pl.program_id(1), pl.program_id(2)

        # With 8 bits a scale serves a whole row of the weight, so the sum runs over its tiles too.
        @pl.when(r == 0 if w.transposed else (i == 0) & (r == 0))
        def _() -> None:
            d_scales_ref[...] = jnp.zeros_like(d_scales_ref)

        x, dy = rows.mask(w.ins.mask(x_ref[...], i, 1), r, 0), rows.mask(dy_ref[...], r, 0)
        d_weight = dot(x, dy, transpose_a=True) if w.transposed else dot(dy, x, transpose_a=True)
        codes = lax.collapse(w.codes(weight_refs), 1, 3) if w.transposed else w.codes(weight_refs)
        d_scales_ref[...] += (d_weight.reshape(codes.shape) * codes).sum(axis=1, keepdims=True)

    return pallas_call(
        scales_kernel,
        like(weight.scales, jnp.float32),
        name="quantized_linear_backward_scales",
        grid=(w.outs.count, w.ins.count, rows.count),
        in_specs=[
            pl.BlockSpec((rows.tile, w.ins.tile), lambda o, i, r: (r, i)),
            pl.BlockSpec((rows.tile, w.outs.tile), lambda o, i, r: (r, o)),
            specs,
        ],
        out_specs=specs.scales,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel" if w.transposed else "arbitrary", "arbitrary")
        ),
    )(x, dy, weight).astype(weight.scales.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(quantize_input: bool, x: Array, weight: Quantized, bias: Array | None) -> Array:
    if not quantize_input:
        return _multiply(x, weight, bias=bias, dtype=x.dtype)
    rounded = to_int8(x)
    return _multiply(
        rounded.values, weight, scales=(rounded.scales, weight.scales.T), bias=bias, dtype=x.dtype
    )


def _linear_backward(quantize_input: bool, saved: Any, dy: Array) -> tuple[Array, Quantized, Array | None]:
    x, weight, bias = saved
    x = from_int8(to_int8(x), dtype=jnp.float32) if quantize_input else x
    d_weight = Quantized(None, _scale_gradient(x, weight, dy), None, weight.width)
    d_bias = (
        None if bias is None else sum_like(bias, lambda dy: dy, dy, name="quantized_linear_backward_bias")
    )
    return _multiply(dy, weight, dtype=dy.dtype, backward=True), d_weight, d_bias


_linear.defvjp(lambda option, *args: (_linear(option, *args), args), _linear_backward)


def _flops(input: Array, weight: Quantized, *_: Any, **__: Any) -> int:
    return 2 * input.size * weight.shape[0]


@operator(family="quantization", reference=quantized_linear_reference, cases=cases.LINEAR, flops=_flops)
@jitted
def quantized_linear(
    input: Float[Array, "*batch in"],
    weight: Quantized,
    bias: Float[Array, "out"] | None = None,
    *,
    quantize_input: bool = False,
) -> Float[Array, "*batch out"]:
    r"""A fully connected layer with an 8-bit or 4-bit weight, read one tile at a time.

    $$y = x \, \left(s \, (q - z)\right)^\top + b$$

    The input, the bias and the weight's scales have gradients, so adapters can be trained around it.

    Args:
        input: [..., in_features].
        weight: `zoo.quantize` of a matrix [out_features, in_features].
        bias: [out_features], or one value for all.
        quantize_input: Round each row of the input to 8 bits too, and multiply integers with int32 sums.
            It needs an 8-bit weight. The input's gradient passes straight through the rounding.

    Returns:
        [..., out_features], in the input's type.

    Examples:
        >>> weight = zoo.quantize(jnp.array([[127.0, 1.0], [0.0, -254.0]]))
        >>> zoo.quantized_linear(jnp.array([[1.0, 2.0]]), weight)
        Array([[ 129., -508.]], dtype=float32)
    """
    arguments.floats(input=input)
    arguments.optional_floats(bias=bias)
    require_quantized("weight", weight)
    if input.ndim == 0 or len(weight.shape) != 2 or input.shape[-1] != weight.shape[1]:
        raise ValueError(
            "quantized_linear needs input [..., in_features] and weight [out_features, in_features], but got "
            f"shapes {input.shape} and {weight.shape}. Transpose a weight stored as [in, out] first."
        )
    if arguments.flag("quantize_input", quantize_input) and weight.bits != 8:
        raise ValueError(
            "quantize_input needs an 8-bit weight, but got 4 bits. Use zoo.quantize(weight, bits=8)."
        )
    if bias is not None:
        arguments.broadcasts_to("bias", bias.shape, weight.shape[:1])
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    if weight.bits == 4:
        rows = jnp.pad(rows, [(0, 0), (0, -rows.shape[1] % (2 * weight.values.shape[1]))])
    return _linear(bool(quantize_input), rows, weight, bias).reshape(*input.shape[:-1], weight.shape[0])
