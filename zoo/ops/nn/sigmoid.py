"""The sigmoid and the smooth activations that are built from it.

    sigmoid    y = σ(x) = 1 / (1 + e⁻ˣ)        dy/dx = σ(x) σ(−x)
    tanh       y = 2 σ(2x) − 1                 dy/dx = 4 σ(2x) σ(−2x)
    softplus   y = log(1 + eˣ)                 dy/dx = σ(x)
    mish       y = x t, t = tanh(softplus x)   dy/dx = t + x σ(x) (1 − t²)

The textbook forms fail far from zero. In float32, eˣ overflows above 88, and σ(x) rounds to 1 above 17, so
that σ (1 − σ) is 0. The kernels work with e^−|x| instead, which lies between 0 and 1, and subtract nothing.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator, per_element
from zoo.ops.nn.cases import activation as cases
from zoo.templates.elementwise import apply_elementwise


def sigmoid_reference(input: Array) -> Array:
    return jax.nn.sigmoid(input)


def _sigmoid_slope(x: Array) -> Array:
    e = jnp.exp(-jnp.abs(x))
    return e / ((1 + e) * (1 + e))


@operator(family="activation", reference=sigmoid_reference, cases=cases.SIGMOID, flops=per_element(4))
@jitted
def sigmoid(input: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    r"""The logistic function, which squeezes any number between 0 and 1.

    $$y = \frac{1}{1 + e^{-x}}$$

    Args:
        input: Any shape.

    Examples:
        >>> print(zoo.sigmoid(jnp.array([-jnp.inf, 0.0, jnp.inf])))
        [0.  0.5 1. ]
    """
    arguments.floats(input=input)
    return apply_elementwise(
        jax.nn.sigmoid, input, gradient=lambda dy, x: [dy * _sigmoid_slope(x)], name="sigmoid"
    )


def tanh_reference(input: Array) -> Array:
    return jnp.tanh(input)


@operator(family="activation", reference=tanh_reference, cases=cases.TANH, flops=per_element(1))
@jitted
def tanh(input: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    r"""The hyperbolic tangent, which squeezes any number between -1 and 1.

    $$y = \frac{e^x - e^{-x}}{e^x + e^{-x}}$$

    Args:
        input: Any shape.

    Examples:
        >>> print(zoo.tanh(jnp.array([-20.0, 0.0, 20.0])))
        [-1.  0.  1.]
    """
    arguments.floats(input=input)
    return apply_elementwise(
        jnp.tanh, input, gradient=lambda dy, x: [dy * 4 * _sigmoid_slope(2 * x)], name="tanh"
    )


def softplus_reference(input: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    return jnp.where(beta * input > threshold, input, jnp.logaddexp(beta * input, 0) / beta)


def _log_one_plus_exp(x: Array) -> Array:
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


@operator(family="activation", reference=softplus_reference, cases=cases.SOFTPLUS, flops=per_element(8))
@jitted
def softplus(
    input: Float[Array, "*shape"], beta: float = 1.0, threshold: float = 20.0
) -> Float[Array, "*shape"]:
    r"""A smooth ReLU.

    $$y = \frac{1}{\beta} \log\left(1 + e^{\beta x}\right)$$

    Args:
        input: Any shape.
        beta: The larger it is, the sharper the bend.
        threshold: Where $\beta x$ is above this, the result is $x$ itself.

    Examples:
        >>> print(f"{zoo.softplus(jnp.array(0.0)):.4f} {zoo.softplus(jnp.array(-50.0)):.3e}")
        0.6931 1.929e-22
    """
    arguments.floats(input=input)
    beta, threshold = arguments.number("beta", beta), arguments.number("threshold", threshold)
    return apply_elementwise(
        lambda x: jnp.where(beta * x > threshold, x, _log_one_plus_exp(beta * x) / beta),
        input,
        gradient=lambda dy, x: [jnp.where(beta * x > threshold, dy, dy * jax.nn.sigmoid(beta * x))],
        name="softplus",
    )


def mish_reference(input: Array, inplace: bool = False) -> Array:
    return input * jnp.tanh(jnp.logaddexp(input, 0))


def _mish_gate(x: Array) -> tuple[Array, Array]:
    """t = tanh(softplus x), and 1 − t, from one exponential.

    Written out, t is n / (n + 2) with n = eˣ (eˣ + 2). Above zero, both n and 2 are divided by e²ˣ.
    """
    e = jnp.exp(-jnp.abs(x))
    n = jnp.where(x > 0, 1 + 2 * e, e * (e + 2))
    two = jnp.where(x > 0, 2 * e * e, 2)
    return n / (n + two), two / (n + two)


def _mish_backward(dy: Array, x: Array) -> list[Array]:
    t, one_minus_t = _mish_gate(x)
    return [dy * (t + x * jax.nn.sigmoid(x) * one_minus_t * (1 + t))]


@operator(family="activation", reference=mish_reference, cases=cases.MISH, flops=per_element(10))
@jitted
def mish(input: Float[Array, "*shape"], inplace: bool = False) -> Float[Array, "*shape"]:
    r"""A smooth ReLU that dips a little below zero, as SiLU does.

    $$y = x \tanh\left(\log\left(1 + e^x\right)\right)$$

    Args:
        input: Any shape.
        inplace: Must be false, because a JAX array never changes.

    Examples:
        >>> print(f"{zoo.mish(jnp.array(-1.0)):.4f} {zoo.mish(jnp.array(1.0)):.4f}")
        -0.3034 0.8651
    """
    arguments.floats(input=input)
    arguments.not_in_place(inplace)
    return apply_elementwise(lambda x: x * _mish_gate(x)[0], input, gradient=_mish_backward, name="mish")
