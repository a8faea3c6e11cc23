"""ReLU and its relatives: activations that are made of pieces.

    relu         y = x if x > 0, else 0
    leaky_relu   y = x if x > 0, else s x
    elu          y = x if x > 0, else α (eˣ − 1)
    hardswish    y = x if x ≥ 3, 0 if x ≤ −3, and x (x + 3) / 6 between

A kernel cannot branch for each element, so it computes every piece and `where` picks one. Where two pieces
meet at a kink there is no derivative, and the side that a comparison falls on is a convention. These
follow PyTorch's. Every comparison with NaN is false, so the last piece is the one that passes NaN on.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator, per_element
from zoo.ops.nn.cases import activation as cases
from zoo.templates.elementwise import apply_elementwise


def relu_reference(input: Array, inplace: bool = False) -> Array:
    return jnp.where(input <= 0, 0, input)


def relu_tile(x: Array) -> Array:
    return jnp.where(x <= 0, 0, x)


def _relu_backward(dy: Array, x: Array) -> list[Array]:
    return [jnp.where(x <= 0, 0, dy)]


@operator(family="activation", reference=relu_reference, cases=cases.RELU, flops=per_element(1))
@jitted
def relu(input: Float[Array, "*shape"], inplace: bool = False) -> Float[Array, "*shape"]:
    r"""The rectified linear unit.

    $$y = \max(x, 0)$$

    Args:
        input: Any shape. The gradient at 0 is 0.
        inplace: Must be false, because a JAX array never changes.

    Examples:
        >>> zoo.relu(jnp.array([-1.0, 0.0, 2.0]))
        Array([0., 0., 2.], dtype=float32)
    """
    arguments.floats(input=input)
    arguments.not_in_place(inplace)
    return apply_elementwise(relu_tile, input, gradient=_relu_backward, name="relu")


def leaky_relu_reference(input: Array, negative_slope: float = 0.01, inplace: bool = False) -> Array:
    return input * jnp.where(input > 0, 1, negative_slope)


@operator(family="activation", reference=leaky_relu_reference, cases=cases.LEAKY_RELU, flops=per_element(2))
@jitted
def leaky_relu(
    input: Float[Array, "*shape"], negative_slope: float = 0.01, inplace: bool = False
) -> Float[Array, "*shape"]:
    r"""ReLU with a small slope below zero, so that some gradient always flows.

    $$y = \max(x, 0) + s \min(x, 0)$$

    Args:
        input: Any shape.
        negative_slope: The slope $s$ below zero. It is also the gradient at 0.
        inplace: Must be false, because a JAX array never changes.

    Examples:
        >>> zoo.leaky_relu(jnp.array([-4.0, 0.0, 2.0]), 0.25)
        Array([-1.,  0.,  2.], dtype=float32)
    """
    arguments.floats(input=input)
    arguments.not_in_place(inplace)
    slope = arguments.number("negative_slope", negative_slope)
    return apply_elementwise(
        lambda x: jnp.where(x > 0, x, slope * x),
        input,
        gradient=lambda dy, x: [jnp.where(x > 0, dy, slope * dy)],
        name="leaky_relu",
    )


def elu_reference(input: Array, alpha: float = 1.0, inplace: bool = False) -> Array:
    below = jnp.where(input > 0, 0, input)  # an overflow in the unused piece would spoil the gradient
    return jnp.where(input > 0, input, alpha * jnp.expm1(below))


def _exp_minus_one(x: Array) -> Array:
    """eˣ − 1. A TPU has no `expm1`, so near 0, where the subtraction cancels, this is a Taylor series."""
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return jnp.where(jnp.abs(x) < 0.25, series, jnp.exp(x) - 1)


@operator(family="activation", reference=elu_reference, cases=cases.ELU, flops=per_element(4))
@jitted
def elu(input: Float[Array, "*shape"], alpha: float = 1.0, inplace: bool = False) -> Float[Array, "*shape"]:
    r"""The exponential linear unit.

    $$y = \max(x, 0) + \alpha \left(e^{\min(x, 0)} - 1\right)$$

    Args:
        input: Any shape.
        alpha: Far below zero the result tends to `-alpha`. It is also the gradient at 0.
        inplace: Must be false, because a JAX array never changes.

    Examples:
        >>> print(zoo.elu(jnp.array([-1.0, 0.0, 2.0])).round(3))
        [-0.632  0.     2.   ]
    """
    arguments.floats(input=input)
    arguments.not_in_place(inplace)
    alpha = arguments.number("alpha", alpha)
    return apply_elementwise(
        lambda x: jnp.where(x > 0, x, alpha * _exp_minus_one(x)),
        input,
        gradient=lambda dy, x: [jnp.where(x > 0, dy, dy * alpha * jnp.exp(x))],
        name="elu",
    )


def hardswish_reference(input: Array, inplace: bool = False) -> Array:
    return input * jnp.where(input <= -3, 0, jnp.where(input >= 3, 1, (input + 3) / 6))


def _hardswish_tile(x: Array) -> Array:
    return x * jnp.clip((x + 3) * (1 / 6), 0, 1)


def _hardswish_backward(dy: Array, x: Array) -> list[Array]:
    return [jnp.where(x <= -3, 0, jnp.where(x >= 3, dy, dy * (x * (1 / 3) + 0.5)))]


@operator(family="activation", reference=hardswish_reference, cases=cases.HARDSWISH, flops=per_element(5))
@jitted
def hardswish(input: Float[Array, "*shape"], inplace: bool = False) -> Float[Array, "*shape"]:
    r"""SiLU with a straight ramp in place of the sigmoid, which spares the exponential.

    $$y = x \min\left(\max\left(\frac{x + 3}{6}, 0\right), 1\right)$$

    Args:
        input: Any shape. The gradient is 0 at -3, and 1 at 3.
        inplace: Must be false, because a JAX array never changes.

    Examples:
        >>> zoo.hardswish(jnp.array([-1.5, 0.0, 4.0]))
        Array([-0.375,  0.   ,  4.   ], dtype=float32)
    """
    arguments.floats(input=input)
    arguments.not_in_place(inplace)
    return apply_elementwise(_hardswish_tile, input, gradient=_hardswish_backward, name="hardswish")
