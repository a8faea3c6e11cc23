"""A linear layer whose weight stays quantized in memory.

    y = x Wᵀ + b        dx = dy W        where W = scale · (code − zero)

Generating a token reads every weight once and does little with it, so the time goes into moving bytes.
This kernel moves the small codes, and turns one tile at a time into floats on the chip.

If x is rounded to 8 bits too, nothing needs dequantizing: a row's scale is the same all along the sum,
so the codes are multiplied as integers, and the two scales are applied at the end.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.compiled import compiled
from zoo.core.launch import Ids, Operand, Refs
from zoo.core.registry import operator
from zoo.core.target import Target, per_target
from zoo.core.tiles import Axis, dot, load, store, widen
from zoo.ops.transformer.cases import quantization as cases
from zoo.ops.transformer.quantize import dequantize_reference, from_int8, quantize_reference, to_int8
from zoo.ops.transformer.quantized import Quantized, WeightTiles, require_quantized
from zoo.templates.fold import fold
from zoo.templates.reduce import sum_like
from zoo.templates.sheet import like

ROW, OUT, IN = range(3)  # the grid of every kernel here
_FEW_ROWS = 8


def quantized_linear_reference(
    input: Array, weight: Quantized, bias: Array | None = None, *, quantize_input: bool = False
) -> Array:
    if quantize_input:
        input = input + lax.stop_gradient(dequantize_reference(quantize_reference(input)) - input)
    return input @ dequantize_reference(weight).T + (0 if bias is None else bias)


def _tiles(target: Target, rows: int, weight: Quantized) -> tuple[Axis, WeightTiles]:
    on_cpu = (
        (512, 256, 256) if rows > _FEW_ROWS else (8, 128, 4096)
    )  # a few rows reuse nothing, so read long runs
    want_rows, *want = target.pick(cpu=on_cpu, tpu=(512, 512, 512), gpu=(64, 64, 64))
    return target.split(rows, want_rows, matrix=True), WeightTiles(target, weight, *want)


def _by_row(array: Any, rows: Axis, cols: int, axis: int) -> Operand:
    return Operand(array, (rows.tile, cols), lambda *ids: (ids[ROW], ids[axis]))


def _integer_dot(x: Array, codes: Array) -> Array:
    """A tile's sum is exact in int32. Adding the tiles in float32 lets no length overflow."""
    contract = (((1,), (1,)), ((), ()))
    return lax.dot_general(x, codes, contract, lax.Precision.DEFAULT, jnp.int32).astype(jnp.float32)


def _dot_by_groups(x: Array, refs: Refs, groups: Axis, index: Array) -> Array:
    """A few rows times 4-bit codes, with one product for each half of each group.

    On a CPU, storing the dequantized tile would take longer than using it. This way nothing is stored.
    """
    codes, zeros = load(refs.values), load(refs.zeros)
    halves = widen(x).reshape(len(x), groups.tile, 2, -1)
    low, high = (
        jnp.einsum("rgk,gko->gro", halves[:, :, n], (part - zeros).astype(jnp.float32))
        for n, part in enumerate([codes & 15, codes >> 4])
    )
    return groups.mask((low + high) * load(refs.scales), index, 0).sum(axis=0)


@per_target
def _forward(target: Target, x: Array, x_scales: Any, weight: Quantized, bias: Any, *, dtype: Any) -> Array:
    """With `x_scales`, x holds int8 codes."""
    rows, w = _tiles(target, len(x), weight)
    inputs = {"x": _by_row(x, rows, w.ins.tile, IN), **w.operands(OUT, IN)}

    def per_output(array: Array) -> Operand:
        return Operand(array.reshape(1, w.outs.size), (1, w.outs.tile), lambda *ids: (0, ids[OUT]))

    if x_scales is not None:
        inputs["x_scales"] = Operand(x_scales, (rows.tile, 1), lambda *ids: (ids[ROW], 0))
        inputs["scales"] = per_output(weight.scales)
    if bias is not None:
        inputs["bias"] = per_output(jnp.broadcast_to(bias, w.outs.size))

    def step(ids: Ids, refs: Refs, total: Array) -> Array:
        x = w.ins.mask(refs.x[...], ids[IN], 1)
        if x_scales is not None:
            return total + _integer_dot(x, refs.values[...])
        if weight.bits == 4 and rows.size <= _FEW_ROWS and target.platform == "cpu":
            return total + _dot_by_groups(x, refs, w.groups, ids[IN])
        return total + dot(x, w.load(refs, ids[OUT:]).astype(x.dtype), transpose_b=not w.transposed)

    def finish(ids: Ids, refs: Refs, total: Array) -> None:
        if x_scales is not None:
            total = total * load(refs.x_scales) * load(refs.scales)
        store(refs.y, total if bias is None else total + load(refs.bias))

    return fold(
        target,
        lambda: jnp.zeros((rows.tile, w.outs.tile), jnp.float32),
        step,
        finish,
        name="quantized_linear",
        grid=(rows.count, w.outs.count, w.ins.count),
        over=[IN],
        inputs=inputs,
        outputs={"y": _by_row(ShapeDtypeStruct((rows.size, w.outs.size), dtype), rows, w.outs.tile, OUT)},
    )[0]


@per_target
def _input_gradient(target: Target, weight: Quantized, dy: Array) -> Array:
    rows, w = _tiles(target, len(dy), weight)

    def step(ids: Ids, refs: Refs, total: Array) -> Array:
        dy = w.outs.mask(refs.dy[...], ids[OUT], 1)
        return total + dot(dy, w.load(refs, ids[OUT:]).astype(dy.dtype), transpose_b=w.transposed)

    return fold(
        target,
        lambda: jnp.zeros((rows.tile, w.ins.tile), jnp.float32),
        step,
        lambda ids, refs, total: store(refs.dx, total),
        name="quantized_linear_backward_input",
        grid=(rows.count, w.outs.count, w.ins.count),
        over=[OUT],
        inputs={"dy": _by_row(dy, rows, w.outs.tile, OUT), **w.operands(OUT, IN)},
        outputs={"dx": _by_row(ShapeDtypeStruct((rows.size, w.ins.size), dy.dtype), rows, w.ins.tile, IN)},
    )[0]


@per_target
def _scale_gradient(target: Target, x: Array, weight: Quantized, dy: Array) -> Array:
    """Σ dW · (code − zero) over the weights that share a scale. JAX drops this kernel if nobody asks."""
    rows, w = _tiles(target, len(x), weight)
    output = w.per_scale(like(weight.scales), OUT, IN)

    def step(ids: Ids, refs: Refs, total: Array) -> Array:
        x = rows.mask(w.ins.mask(refs.x[...], ids[IN], 1), ids[ROW], 0)
        dy, codes = rows.mask(refs.dy[...], ids[ROW], 0), w.codes(refs)
        d_weight = dot(x, dy, transpose_a=True) if w.transposed else dot(dy, x, transpose_a=True)
        return total + (d_weight.reshape(codes.shape) * codes).sum(axis=1, keepdims=True)

    return fold(
        target,
        lambda: jnp.zeros(output.block, jnp.float32),
        step,
        lambda ids, refs, total: store(refs.d_scales, total),
        name="quantized_linear_backward_scales",
        grid=(rows.count, w.outs.count, w.ins.count),
        over=[ROW] if w.transposed else [ROW, IN],
        inputs={
            "x": _by_row(x, rows, w.ins.tile, IN),
            "dy": _by_row(dy, rows, w.outs.tile, OUT),
            **w.operands(OUT, IN),
        },
        outputs={"d_scales": output},
    )[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(quantize_input: bool, x: Array, weight: Quantized, bias: Array | None) -> Array:
    if not quantize_input:
        return _forward(x, None, weight, bias, dtype=x.dtype)
    rounded = to_int8(x)
    return _forward(rounded.values, rounded.scales, weight, bias, dtype=x.dtype)


def _linear_backward(quantize_input: bool, saved: Any, dy: Array) -> tuple[Array, Quantized, Array | None]:
    x, weight, bias = saved
    x = from_int8(to_int8(x), dtype=jnp.float32) if quantize_input else x
    d_weight = Quantized(None, _scale_gradient(x, weight, dy), None, weight.width)
    d_bias = (
        None if bias is None else sum_like(bias, lambda dy: dy, dy, name="quantized_linear_backward_bias")
    )
    return _input_gradient(weight, dy), d_weight, d_bias


_linear.defvjp(lambda option, *args: (_linear(option, *args), args), _linear_backward)


def _flops(input: Array, weight: Quantized, *_: Any, **__: Any) -> int:
    return 2 * input.size * weight.shape[0]


@operator(family="quantization", reference=quantized_linear_reference, cases=cases.LINEAR, flops=_flops)
@compiled
def quantized_linear(
    input: Float[Array, "*batch in"],
    weight: Quantized,
    bias: Float[Array, "out"] | None = None,
    *,
    quantize_input: bool = False,
) -> Float[Array, "*batch out"]:
    r"""A fully connected layer with an 8-bit or 4-bit weight, read one tile at a time.

    $$y = x \, \big(s \, (q - z)\big)^\top + b$$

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
