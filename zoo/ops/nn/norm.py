"""Layer normalization and RMS normalization.

    x̂ = (x − mean x) / √(var x + ε)        y = x̂ w + b

With g = dy w, and every mean taken along the row:

    dx = (g − mean g − x̂ mean(g x̂)) / √(var x + ε)        dw = Σ dy x̂        db = Σ dy

RMS normalization is the same without the centring: leave out "− mean x" and "− mean g".

The variance is the mean of (x − mean x)². The shortcut mean(x²) − (mean x)² would save a reduction, but
for values near 40,000 the two terms agree in every digit that float32 has.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.operands import like, reduced_shape, vary_together
from zoo.core.registry import operator, per_element
from zoo.ops.nn.cases import norm as cases
from zoo.templates.reduce import sum_like
from zoo.templates.rows import Row, map_rows

Shape = int | Sequence[int]

FLOAT32_EPS = float(jnp.finfo(jnp.float32).eps)


def _last_axes(normalized_shape: Shape) -> tuple[int, ...]:
    return tuple(range(-len(normalized_shape) if isinstance(normalized_shape, Sequence) else -1, 0))


def layer_norm_reference(
    input: Array,
    normalized_shape: Shape,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    axes = _last_axes(normalized_shape)
    y = (input - input.mean(axes, keepdims=True)) / jnp.sqrt(input.var(axes, keepdims=True) + eps)
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def rms_norm_reference(
    input: Array, normalized_shape: Shape, weight: Array | None = None, eps: float | None = None
) -> Array:
    mean_square = (input**2).mean(_last_axes(normalized_shape), keepdims=True)
    return (
        input
        / jnp.sqrt(mean_square + (FLOAT32_EPS if eps is None else eps))
        * (1 if weight is None else weight)
    )


@dataclasses.dataclass(frozen=True)
class Norm:
    """What tells one normalization from another."""

    name: str
    axes: tuple[int, ...]
    eps: float
    centred: bool = True

    def of_rows(self, row: Row, x: Array, weight: Array, bias: Array) -> tuple[Array, Array, Array]:
        """For the row template: y, and each row's mean and variance."""
        mean = row.mean(x) if self.centred else jnp.zeros((1, 1), jnp.float32)
        x = x - mean
        variance = row.mean(x * x)
        return x * lax.rsqrt(variance + self.eps) * weight + bias, mean, variance

    def input_gradient(
        self, row: Row, dy: Array, x: Array, mean: Array, variance: Array, weight: Array
    ) -> Array:
        scale = lax.rsqrt(variance + self.eps)
        x_hat, g = (x - mean) * scale, dy * weight
        return (g - (row.mean(g) if self.centred else 0) - x_hat * row.mean(g * x_hat)) * scale

    def weight_terms(self, dy: Array, x: Array, mean: Array, variance: Array) -> Array:
        return dy * (x - mean) * lax.rsqrt(variance + self.eps)


def normalize(norm: Norm, x: Array, weight: Array | None, bias: Array | None) -> tuple[Array, Array, Array]:
    """The normalized array, and each row's mean and variance, through which no gradient flows.

    `weight` and `bias` broadcast to `x`.
    """
    weight = jnp.ones((), jnp.float32) if weight is None else weight
    bias = jnp.zeros((), jnp.float32) if bias is None else bias
    return _normalize(norm, *vary_together((x, weight, bias)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize(norm: Norm, x: Array, weight: Array, bias: Array) -> tuple[Array, Array, Array]:

    statistic = ShapeDtypeStruct(reduced_shape(x.shape, norm.axes), jnp.float32)
    outputs = [like(x), statistic, statistic]
    y, mean, variance = map_rows(
        norm.of_rows, x, weight, bias, axes=norm.axes, outputs=outputs, name=norm.name
    )
    return y, mean, variance


def _normalize_saving(norm: Norm, x: Array, weight: Array, bias: Array) -> Any:
    y, mean, variance = _normalize(norm, x, weight, bias)
    return (y, mean, variance), (x, weight, bias, mean, variance)


def _normalize_backward(norm: Norm, saved: Any, gradients: Any) -> tuple[Array, Array, Array]:
    x, weight, bias, mean, variance = saved
    dy = gradients[0]

    def with_row_sums(row: Row, dy: Array, x: Array, mean: Array, variance: Array, weight: Array) -> Any:
        scale = lax.rsqrt(variance + norm.eps)
        x_hat = (x - mean) * scale
        d_weight, d_bias = row.sum(dy * x_hat), row.sum(dy)
        return (dy - (d_bias + x_hat * d_weight) / row.size) * (scale * weight), d_weight, d_bias

    name, arrays = f"{norm.name}_backward", (dy, x, mean, variance)
    if norm.centred and jnp.broadcast_shapes(mean.shape, weight.shape, bias.shape) == mean.shape:
        # With one weight for a whole row, as in batch normalization, the two sums that dx needs are also
        # the row's parts of dw and db. That spares two trips through the array.
        outputs = [like(x), like(mean), like(mean)]
        dx, dw, db = map_rows(with_row_sums, *arrays, weight, axes=norm.axes, outputs=outputs, name=name)
        d_weight = sum_like(weight, lambda dw: dw, dw, name=f"{name}_weight")
        return dx, d_weight, sum_like(bias, lambda db: db, db, name=f"{name}_bias")
    (dx,) = map_rows(norm.input_gradient, *arrays, weight, axes=norm.axes, outputs=[like(x)], name=name)
    d_weight = sum_like(weight, norm.weight_terms, *arrays, name=f"{name}_weight")
    return dx, d_weight, sum_like(bias, lambda dy: dy, dy, name=f"{name}_bias")


_normalize.defvjp(_normalize_saving, _normalize_backward)


def checked_axes(input: Array, normalized_shape: Shape, **parameters: Array | None) -> tuple[int, ...]:
    arguments.floats(input=input)
    arguments.optional_floats(**parameters)
    sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
    shape = tuple(arguments.whole_number("normalized_shape", size) for size in sizes)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ValueError(
            f"normalized_shape must be the last axes of the input, but got {shape} for an input of shape "
            f"{input.shape}. To normalize the last axis, pass input.shape[-1:]."
        )
    for name, parameter in parameters.items():
        if parameter is not None and parameter.shape != shape:
            raise ValueError(f"{name} must have normalized_shape, {shape}, but has shape {parameter.shape}.")
    return _last_axes(shape)


@operator(
    family="normalization", reference=layer_norm_reference, cases=cases.LAYER_NORM, flops=per_element(7)
)
@jitted
def layer_norm(
    input: Float[Array, "*shape"],
    normalized_shape: Shape,
    weight: Float[Array, "*normalized"] | None = None,
    bias: Float[Array, "*normalized"] | None = None,
    eps: float = 1e-5,
) -> Float[Array, "*shape"]:
    r"""Give each row mean 0 and variance 1, then scale and shift it.

    $$y = \frac{x - \operatorname{mean}(x)}{\sqrt{\operatorname{var}(x) + \epsilon}} \, w + b$$

    Args:
        input: [..., *normalized_shape].
        normalized_shape: The last axes of the input, which together make a row.
        weight: [*normalized_shape]. It may be float32 beside a 16-bit input, and so may `bias`.
        bias: [*normalized_shape].
        eps: Added to the variance.

    Examples:
        >>> y = zoo.layer_norm(jnp.array([40000.0, 40001.0, 40002.0, 40003.0]), (4,))
        >>> print(*(f"{value:.2f}" for value in y))
        -1.34 -0.45 0.45 1.34
    """
    axes = checked_axes(input, normalized_shape, weight=weight, bias=bias)
    return normalize(Norm("layer_norm", axes, arguments.number("eps", eps)), input, weight, bias)[0]


@operator(family="normalization", reference=rms_norm_reference, cases=cases.RMS_NORM, flops=per_element(4))
@jitted
def rms_norm(
    input: Float[Array, "*shape"],
    normalized_shape: Shape,
    weight: Float[Array, "*normalized"] | None = None,
    eps: float | None = None,
) -> Float[Array, "*shape"]:
    r"""Divide each row by its root mean square, then scale it.

    $$y = \frac{x}{\sqrt{\operatorname{mean}(x^2) + \epsilon}} \, w$$

    Args:
        input: [..., *normalized_shape].
        normalized_shape: The last axes of the input, which together make a row.
        weight: [*normalized_shape]. It may be float32 beside a 16-bit input.
        eps: Added to the mean square. By default float32's machine epsilon, 1.2e-7.

    Examples:
        >>> zoo.rms_norm(jnp.array([4.0, -4.0]), (2,), eps=0.0)
        Array([ 1., -1.], dtype=float32)
    """
    axes = checked_axes(input, normalized_shape, weight=weight)
    eps = FLOAT32_EPS if eps is None else arguments.number("eps", eps)
    return normalize(Norm("rms_norm", axes, eps, centred=False), input, weight, None)[0]
