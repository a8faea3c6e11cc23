"""The linear layer.

    y = x Wᵀ + b        dx = dy W        dW = dyᵀ x        db = Σ dy

The bias is added in the GEMM template's epilogue, so the product goes to memory once and not twice.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator
from zoo.ops.nn.cases import linear as cases
from zoo.templates.gemm import multiply_tiles
from zoo.templates.reduce import sum_like


def linear_reference(
    input: Array, weight: Array, bias: Array | None = None, *, promote: bool = False
) -> Array:
    return input @ weight.T + (0 if bias is None else bias)


@jax.custom_vjp
def _linear(x: Array, weight: Array, bias: Array | None) -> Array:
    if bias is None:
        return multiply_tiles(x, weight, transpose_b=True, name="linear")
    return multiply_tiles(x, weight, bias, transpose_b=True, epilogue=jnp.add, name="linear")


def _linear_backward(
    saved: tuple[Array, Array, Array | None], dy: Array
) -> tuple[Array, Array, Array | None]:
    x, weight, bias = saved
    dx = multiply_tiles(dy, weight, name="linear_backward_input")
    d_weight = multiply_tiles(dy, x, transpose_a=True, dtype=weight.dtype, name="linear_backward_weight")
    d_bias = None if bias is None else sum_like(bias, lambda dy: dy, dy, name="linear_backward_bias")
    return dx, d_weight, d_bias


_linear.defvjp(lambda *args: (_linear(*args), args), _linear_backward)


def _flops(input: Array, weight: Array, bias: Array | None = None, **_: bool) -> int:
    return 2 * math.prod(input.shape[:-1]) * weight.size


@operator(family="matrix", reference=linear_reference, cases=cases.LINEAR, flops=_flops)
@jitted
def linear(
    input: Float[Array, "*batch in"],
    weight: Float[Array, "out in"],
    bias: Float[Array, "out"] | None = None,
    *,
    promote: bool = False,
) -> Float[Array, "*batch out"]:
    r"""A fully connected layer.

    $$y = x W^\top + b$$

    Args:
        input: [..., in_features].
        weight: [out_features, in_features], or [in_features] for one output without an axis of its own.
        bias: [out_features], or one value for all.
        promote: Take a 16-bit weight with a float32 input. The weight is widened as it is read, which is
            faster than `weight.astype(jnp.float32)` and needs no copy.

    Returns:
        [..., out_features].

    Examples:
        >>> zoo.linear(jnp.ones((1, 3)), jnp.ones((2, 3)), jnp.array([10.0, 20.0]))
        Array([[13., 23.]], dtype=float32)
    """
    arguments.floats(input=input)
    if arguments.flag("promote", promote) and input.dtype == jnp.float32:
        arguments.floats(weight=weight)
    else:
        arguments.floats(input=input, weight=weight)
    arguments.optional_floats(bias=bias)
    if input.ndim == 0 or weight.ndim not in (1, 2) or input.shape[-1] != weight.shape[-1]:
        raise ValueError(
            "linear needs input [..., in_features] and weight [out_features, in_features], but got shapes "
            f"{input.shape} and {weight.shape}. For a weight stored as [in, out], use zoo.matmul."
        )
    if bias is not None:
        arguments.broadcasts_to("bias", bias.shape, weight.shape[:-1])
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    return _linear(rows, jnp.atleast_2d(weight), bias).reshape(input.shape[:-1] + weight.shape[:-1])
