"""GELU, the Gaussian error linear unit.

    y = x Φ(x)        dy/dx = Φ(x) + x φ(x)

Φ is the normal distribution function and φ is its density. One element in and one element out: the
elementwise template does the tiling, and this file supplies the formula and its derivative.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator, per_element
from zoo.ops.nn.cases import activation as cases
from zoo.templates.elementwise import apply_elementwise

_CUBIC = 0.044715
_SQRT_2_OVER_PI = math.sqrt(2 / math.pi)


def gelu_reference(input: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return 0.5 * input * (1 + jnp.tanh(_SQRT_2_OVER_PI * (input + _CUBIC * input**3)))
    return 0.5 * input * jax.lax.erfc(-input / math.sqrt(2))


def _normal_cdf(x: Array) -> Array:
    """Φ(x). JAX's Triton lowering has no erf, so this is Abramowitz and Stegun's formula 7.1.26."""
    t = 1 / (1 + 0.3275911 / math.sqrt(2) * jnp.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    tail = 0.5 * series * jnp.exp(-0.5 * x * x)
    return jnp.where(x < 0, tail, 1 - tail)


def _tanh_cdf(x: Array) -> Array:
    """The tanh form's stand-in for Φ(x), through (1 + tanh u) / 2 = sigmoid(2u)."""
    return jax.nn.sigmoid(2 * _SQRT_2_OVER_PI * (x + _CUBIC * x * x * x))


def gelu_tile(x: Array, approximate: str = "none") -> Array:
    return x * (_tanh_cdf(x) if approximate == "tanh" else _normal_cdf(x))


def gelu_slope(x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        cdf = _tanh_cdf(x)
        return cdf + x * cdf * (1 - cdf) * 2 * _SQRT_2_OVER_PI * (1 + 3 * _CUBIC * x * x)
    return _normal_cdf(x) + x * jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


@operator(family="activation", reference=gelu_reference, cases=cases.GELU, flops=per_element(18))
@jitted
def gelu(input: Float[Array, "*shape"], approximate: str = "none") -> Float[Array, "*shape"]:
    r"""The Gaussian error linear unit.

    $$y = x \, \Phi(x), \qquad
    \Phi(x) \approx \frac{1 + \tanh\left(\sqrt{2/\pi} \, (x + 0.044715 \, x^3)\right)}{2}$$

    $\Phi$ is the normal distribution function.

    Args:
        input: Any shape.
        approximate: `"none"` for the exact form, or `"tanh"`. `jax.nn.gelu` defaults to the other one.

    Examples:
        >>> print(f"{zoo.gelu(jnp.array(-3.0)):.6f} {zoo.gelu(jnp.array(-3.0), approximate='tanh'):.6f}")
        -0.004050 -0.003637
    """
    arguments.floats(input=input)
    arguments.one_of("approximate", approximate, ("none", "tanh"))
    return apply_elementwise(
        lambda x: gelu_tile(x, approximate),
        input,
        gradient=lambda dy, x: [dy * gelu_slope(x, approximate)],
        name="gelu",
    )
