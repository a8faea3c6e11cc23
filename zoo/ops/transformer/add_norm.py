"""A residual addition and the normalization after it, in one kernel.

    s = x + r        y = norm(s)        dx = dr = ds + (the norm's gradient for s)

Every block of a transformer ends by adding its result to the residual stream, and the next begins by
normalizing the sum. Done apart, the sum is written and read straight back: five trips through memory.
Here it is normalized while still on the chip, which leaves four.

The norms' formulas are in `zoo.ops.nn.norm`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.operands import like, reduced_shape, vary_together
from zoo.core.registry import operator, per_element
from zoo.ops.nn.norm import FLOAT32_EPS, Norm, Shape, checked_axes, layer_norm_reference, rms_norm_reference
from zoo.ops.transformer.cases import add_norm as cases
from zoo.templates.reduce import sum_like
from zoo.templates.rows import Row, map_rows


def add_layer_norm_reference(input: Array, residual: Array, *args: Any, **kwargs: Any) -> tuple[Array, Array]:
    return layer_norm_reference(input + residual, *args, **kwargs), input + residual


def add_rms_norm_reference(input: Array, residual: Array, *args: Any, **kwargs: Any) -> tuple[Array, Array]:
    return rms_norm_reference(input + residual, *args, **kwargs), input + residual


def _forward(norm: Norm, x: Array, residual: Array, weight: Array, bias: Array) -> Any:
    def body(row: Row, x: Array, residual: Array, weight: Array, bias: Array) -> tuple[Array, ...]:
        return (total := x + residual), *norm.of_rows(row, total, weight, bias)

    statistic = ShapeDtypeStruct(reduced_shape(x.shape, norm.axes), jnp.float32)
    arrays, outputs = (x, residual, weight, bias), [like(residual), like(x), statistic, statistic]
    total, y, mean, variance = map_rows(body, *arrays, axes=norm.axes, outputs=outputs, name=norm.name)
    # A sum rounded to 16 bits is not the one that was normalized, so then the backward pass adds again.
    terms = (total,) if total.dtype == jnp.float32 else (x, residual)
    return (y, total), (weight, bias, mean, variance, *terms)


def _backward(norm: Norm, saved: Any, gradients: tuple[Array, Array]) -> tuple[Array, ...]:
    (weight, bias, *statistics_and_terms), (dy, d_total) = saved, gradients

    def added(dy: Array, mean: Array, variance: Array, *terms: Array) -> tuple[Array, Array, Array, Array]:
        return dy, functools.reduce(jnp.add, terms), mean, variance

    def body(row: Row, d_total: Array, weight: Array, *tiles: Array) -> Array:
        return d_total + norm.input_gradient(row, *added(*tiles), weight)

    name, arrays = f"{norm.name}_backward", (dy, *statistics_and_terms)
    (d_sum,) = map_rows(body, d_total, weight, *arrays, axes=norm.axes, outputs=[like(d_total)], name=name)
    d_weight = sum_like(weight, lambda *xs: norm.weight_terms(*added(*xs)), *arrays, name=f"{name}_weight")
    return d_sum.astype(dy.dtype), d_sum, d_weight, sum_like(bias, lambda dy: dy, dy, name=f"{name}_bias")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(norm: Norm, x: Array, residual: Array, weight: Array, bias: Array) -> tuple[Array, Array]:
    return _forward(norm, x, residual, weight, bias)[0]


_differentiable.defvjp(_forward, _backward)


def _add_norm(
    norm: Norm, input: Array, residual: Array, weight: Array | None, bias: Array | None
) -> tuple[Array, Array]:
    arguments.floats(residual=residual)
    if residual.dtype != jnp.float32:
        arguments.floats(input=input, residual=residual)
    if residual.shape != input.shape:
        raise ValueError(
            f"residual must have the input's shape, {input.shape}, but has shape {residual.shape}. "
            "Use jnp.broadcast_to(residual, input.shape)."
        )
    weight = jnp.ones((), jnp.float32) if weight is None else weight
    bias = jnp.zeros((), jnp.float32) if bias is None else bias
    return _differentiable(norm, *vary_together((input, residual, weight, bias)))


@operator(
    family="transformer", reference=add_layer_norm_reference, cases=cases.ADD_LAYER_NORM, flops=per_element(8)
)
@jitted
def add_layer_norm(
    input: Float[Array, "*shape"],
    residual: Float[Array, "*shape"],
    normalized_shape: Shape,
    weight: Float[Array, "*normalized"] | None = None,
    bias: Float[Array, "*normalized"] | None = None,
    eps: float = 1e-5,
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    r"""Add to the residual stream, and take the layer norm of the sum.

    $$s = x + r, \qquad
    y = \frac{s - \operatorname{mean}(s)}{\sqrt{\operatorname{var}(s) + \epsilon}} \, w + b$$

    Args:
        input: [..., *normalized_shape].
        residual: In the input's shape. It may be float32 beside a 16-bit input, and so may the parameters.
        normalized_shape: The last axes of the input, which together make a row.
        weight: [*normalized_shape].
        bias: [*normalized_shape].
        eps: Added to the variance.

    Returns:
        The normalized sum, in the input's type, and the sum itself, in the residual's.

    Examples:
        >>> y, residual = zoo.add_layer_norm(jnp.array([1.0, 5.0]), jnp.ones(2), (2,), eps=0.0)
        >>> print(y.round(3), residual)
        [-1.  1.] [2. 6.]
    """
    axes = checked_axes(input, normalized_shape, weight=weight, bias=bias)
    return _add_norm(
        Norm("add_layer_norm", axes, arguments.number("eps", eps)), input, residual, weight, bias
    )


@operator(
    family="transformer", reference=add_rms_norm_reference, cases=cases.ADD_RMS_NORM, flops=per_element(5)
)
@jitted
def add_rms_norm(
    input: Float[Array, "*shape"],
    residual: Float[Array, "*shape"],
    normalized_shape: Shape,
    weight: Float[Array, "*normalized"] | None = None,
    eps: float | None = None,
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    r"""Add to the residual stream, and take the RMS norm of the sum.

    $$s = x + r, \qquad y = \frac{s}{\sqrt{\operatorname{mean}(s^2) + \epsilon}} \, w$$

    Args:
        input: [..., *normalized_shape].
        residual: In the input's shape. It may be float32 beside a 16-bit input, and so may `weight`.
        normalized_shape: The last axes of the input, which together make a row.
        weight: [*normalized_shape].
        eps: Added to the mean square. By default float32's machine epsilon, 1.2e-7.

    Returns:
        The normalized sum, in the input's type, and the sum itself, in the residual's.

    Examples:
        >>> y, residual = zoo.add_rms_norm(jnp.array([3.0, -5.0]), jnp.ones(2), (2,))
        >>> print(y.round(3), residual)
        [ 1. -1.] [ 4. -4.]
    """
    axes = checked_axes(input, normalized_shape, weight=weight)
    eps = FLOAT32_EPS if eps is None else arguments.number("eps", eps)
    return _add_norm(Norm("add_rms_norm", axes, eps, centred=False), input, residual, weight, None)
