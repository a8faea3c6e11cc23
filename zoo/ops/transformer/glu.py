"""SwiGLU and GeGLU, the gated activations of a transformer's feed-forward layer.

    y = f(gate) up        d_gate = dy up f′(gate)        d_up = dy f(gate)

f is SiLU or GELU. Done apart, the activation and the product would write f(gate) to memory, read it back,
and keep it for the backward pass. Here it exists only in a tile, and the backward kernel computes it again.
"""

from collections.abc import Callable

from jax import Array
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator, per_element
from zoo.ops.nn.gelu import gelu_reference, gelu_slope, gelu_tile
from zoo.ops.nn.silu import silu_reference, silu_slope, silu_tile
from zoo.ops.transformer.cases import glu as cases
from zoo.templates.elementwise import apply_elementwise

Tile = Callable[[Array], Array]


def swiglu_reference(gate: Array, up: Array) -> Array:
    return silu_reference(gate) * up


def geglu_reference(gate: Array, up: Array, approximate: str = "none") -> Array:
    return gelu_reference(gate, approximate) * up


def _gated(f: Tile, slope: Tile, gate: Array, up: Array, name: str) -> Array:
    arguments.floats(gate=gate, up=up)
    arguments.broadcast(gate=gate.shape, up=up.shape)
    return apply_elementwise(
        lambda gate, up: f(gate) * up,
        gate,
        up,
        gradient=lambda dy, gate, up: [dy * up * slope(gate), dy * f(gate)],
        name=name,
    )


@operator(family="transformer", reference=swiglu_reference, cases=cases.SWIGLU, flops=per_element(6))
@jitted
def swiglu(gate: Float[Array, "*#shape"], up: Float[Array, "*#shape"]) -> Float[Array, "*shape"]:
    r"""Multiply one array by the SiLU of another, as Llama's feed-forward layer does.

    $$y = \operatorname{silu}(g) \, u$$

    Args:
        gate: Any shape. If one projection made both arrays, pass `*jnp.split(x, 2, axis=-1)`.
        up: Broadcasts with `gate`.

    Examples:
        >>> [round(y, 3) for y in zoo.swiglu(jnp.array([0.0, 1.0]), jnp.array([5.0, 10.0])).tolist()]
        [0.0, 7.311]
    """
    return _gated(silu_tile, silu_slope, gate, up, "swiglu")


@operator(family="transformer", reference=geglu_reference, cases=cases.GEGLU, flops=per_element(19))
@jitted
def geglu(
    gate: Float[Array, "*#shape"], up: Float[Array, "*#shape"], approximate: str = "none"
) -> Float[Array, "*shape"]:
    r"""Multiply one array by the GELU of another, as Gemma's feed-forward layer does.

    $$y = \operatorname{gelu}(g) \, u$$

    Args:
        gate: Any shape. If one projection made both arrays, pass `*jnp.split(x, 2, axis=-1)`.
        up: Broadcasts with `gate`.
        approximate: `"none"` for the exact form of GELU, or `"tanh"`, which Gemma uses.

    Examples:
        >>> [round(y, 3) for y in zoo.geglu(jnp.array([0.0, 1.0]), jnp.array([5.0, 10.0])).tolist()]
        [0.0, 8.413]
    """
    arguments.one_of("approximate", approximate, ("none", "tanh"))
    return _gated(
        lambda x: gelu_tile(x, approximate), lambda x: gelu_slope(x, approximate), gate, up, "geglu"
    )
