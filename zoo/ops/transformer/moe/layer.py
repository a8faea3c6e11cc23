"""A dropless mixture-of-experts layer, as in Mixtral.

    y[t] = Σⱼ w[t, j] expert(x[t]; e[t, j])        expert(x; e) = (silu(x G[e]) · x U[e]) D[e]

Each token goes through k of the E experts, so the layer has E times the weights of a feed-forward layer
for k times the work. Layers with fixed shapes give each expert a capacity, and drop the tokens that do
not fit. With `ragged_dot` an expert takes as many as come.

The layer is a few lines of other operators. For another kind of expert, copy them, with `zoo.ragged_dot`
for `multiply_groups`.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator
from zoo.ops.math.matmul import matmul
from zoo.ops.transformer.glu import swiglu
from zoo.ops.transformer.moe.cases import layer as cases
from zoo.ops.transformer.moe.dispatch import moe_combine, moe_dispatch
from zoo.ops.transformer.moe.ragged_dot import multiply_groups
from zoo.ops.transformer.moe.route import moe_route, moe_route_reference


def moe_reference(
    input: Array, router: Array, gate: Array, up: Array, down: Array, k: int, *, normalize: bool = True
) -> tuple[Array, Array]:
    """Every token goes through every expert, and most of the results get a weight of 0."""
    weights, experts, balance_loss = moe_route_reference(input @ router, k, normalize=normalize)
    mix = (weights[..., None] * (experts[..., None] == jnp.arange(len(gate)))).sum(-2)
    gated, raised = (jnp.einsum("...d,edh->...eh", input, w) for w in (gate, up))
    return jnp.einsum("...eh,ehd->...d", mix[..., None] * jax.nn.silu(gated) * raised, down), balance_loss


def _flops(input: Array, router: Array, gate: Array, up: Array, down: Array, k: int, **_: bool) -> int:
    return 2 * input.size * (router.shape[1] + 3 * k * gate.shape[2])


def _check_shapes(input: Array, router: Array, **experts: Array) -> None:
    if input.ndim == 0 or router.ndim != 2 or len(router) != input.shape[-1]:
        raise ValueError(
            f"moe needs input [..., width] and router [width, experts], but got shapes {input.shape} and "
            f"{router.shape}. For a router stored as [experts, width], pass router.T."
        )
    (width, count), hidden = router.shape, math.prod(experts["gate"].shape[2:])
    for name, weight in experts.items():
        names, shape = (
            ("hidden, width", (hidden, width)) if name == "down" else ("width, hidden", (width, hidden))
        )
        if weight.shape != (count, *shape):
            raise ValueError(
                f"{name} must be [experts, {names}], here {(count, *shape)}, but has shape {weight.shape}. "
                f"For weights stored as [experts, out, in], pass {name}.swapaxes(1, 2)."
            )


@operator(family="mixture of experts", reference=moe_reference, cases=cases.MOE, flops=_flops)
@jitted
def moe(
    input: Float[Array, "*tokens width"],
    router: Float[Array, "width experts"],
    gate: Float[Array, "experts width hidden"],
    up: Float[Array, "experts width hidden"],
    down: Float[Array, "experts hidden width"],
    k: int,
    *,
    normalize: bool = True,
) -> tuple[Float[Array, "*tokens width"], Float[Array, ""]]:
    r"""Send each token through the k best of many SwiGLU feed-forward layers, and drop none.

    $$y = \sum_{j \le k} w_j \left(\operatorname{silu}(x G_{e_j}) \odot x U_{e_j}\right) D_{e_j}$$

    Args:
        input: [..., width]. Whatever its type, the values between the steps are float32: rounded logits
            would make ties among the experts, and the other roundings would add up. The experts' weights
            are read in their own type.
        router: [width, experts]. It may be float32 beside a 16-bit input.
        gate: [experts, width, hidden].
        up: [experts, width, hidden].
        down: [experts, hidden, width].
        k: How many experts each token goes to.
        normalize: Whether a token's k weights add up to 1. See `zoo.moe_route`.

    Returns:
        The output, [..., width], and the balance loss of `zoo.moe_route`.

    Examples:
        >>> ones = jnp.ones((4, 2, 2))
        >>> y, balance_loss = zoo.moe(jnp.full((1, 2), 16.0), jnp.zeros((2, 4)), ones, ones, ones, k=2)
        >>> print(y.round(), balance_loss)
        [[2048. 2048.]] 1.0
    """
    arguments.floats(input=input, gate=gate, up=up, down=down)
    arguments.floats(router=router)
    _check_shapes(input, router, gate=gate, up=up, down=down)

    x = input.astype(jnp.float32)
    weights, experts, balance_loss = moe_route(matmul(x, router.astype(jnp.float32)), k, normalize=normalize)
    rows, group_sizes, slots = moe_dispatch(x, experts, len(gate))
    hidden = swiglu(multiply_groups(rows, gate, group_sizes), multiply_groups(rows, up, group_sizes))
    output = moe_combine(multiply_groups(hidden, down, group_sizes), slots, weights)
    return output.astype(input.dtype), balance_loss.astype(input.dtype)
