"""SiLU, the sigmoid linear unit, also called swish.

    y = x σ(x)        dy/dx = σ(x) (1 + x (1 − σ(x)))

The backward kernel computes σ again from x. That is cheaper than keeping it in memory.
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


def silu_reference(input: Array, inplace: bool = False) -> Array:
    return input * 0.5 * (1 + jnp.tanh(input / 2))


def silu_tile(x: Array) -> Array:
    return x * jax.nn.sigmoid(x)


def silu_slope(x: Array) -> Array:
    sigmoid = jax.nn.sigmoid(x)
    return sigmoid * (1 + x * (1 - sigmoid))


@operator(family="activation", reference=silu_reference, cases=cases.SILU, flops=per_element(5))
@jitted
def silu(input: Float[Array, "*shape"], inplace: bool = False) -> Float[Array, "*shape"]:
    r"""The sigmoid linear unit.

    $$y = \frac{x}{1 + e^{-x}}$$

    Args:
        input: Any shape.
        inplace: Must be false, because a JAX array never changes.

    Examples:
        >>> [round(y, 3) for y in zoo.silu(jnp.array([-1.0, 0.0, 1.0])).tolist()]
        [-0.269, 0.0, 0.731]
    """
    arguments.floats(input=input)
    arguments.not_in_place(inplace)
    return apply_elementwise(silu_tile, input, gradient=lambda dy, x: [dy * silu_slope(x)], name="silu")
