"""Dispatch and combine: carry tokens to their experts, and bring the results back.

    dispatch   rows[slot[t, j]] = x[t]                  dx[t] = Σⱼ d_rows[slot[t, j]]
    combine    y[t] = Σⱼ w[t, j] rows[slot[t, j]]       d_rows[slot[t, j]] = w[t, j] dy[t]
                                                        dw[t, j] = dy[t] · rows[slot[t, j]]

Sorting the choices by expert gives each one a *slot*, and puts every expert's rows side by side, as
`ragged_dot` wants them. There is a slot for every choice, so no expert has a capacity to run out of.

Only the small table of choices is sorted. The rows are moved by the embedding's kernels.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jaxtyping import Float, Int

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator
from zoo.ops.nn.embedding import add_rows, gather_rows
from zoo.ops.transformer.moe.cases import layer as cases
from zoo.templates.elementwise import map_tiles
from zoo.templates.reduce import reduce_tiles, sum_like, sum_over


class Dispatch(NamedTuple):
    rows: Float[Array, "rows width"]
    group_sizes: Int[Array, "experts"]
    slots: Int[Array, "*tokens k"]


def moe_dispatch_reference(input: Array, experts: Array, num_experts: int) -> Dispatch:
    order = jnp.argsort(jnp.where(experts < 0, num_experts, experts).ravel(), stable=True)
    rows = jnp.repeat(_as_rows(input), experts.shape[-1], axis=0)[order]
    sizes = (experts.reshape(-1, 1) == jnp.arange(num_experts)).sum(0)
    return Dispatch(rows, sizes, jnp.argsort(order).reshape(experts.shape))


def moe_combine_reference(rows: Array, slots: Array, weights: Array) -> Array:
    return (weights[..., None] * rows[slots]).sum(-2)


def _as_rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _fetch(rows: Array, slots: Array, name: str) -> Array:
    """[k, tokens, width]. With k in front, a sum over it adds whole tiles."""
    return gather_rows(rows, slots.T.ravel(), name=name).reshape(*slots.T.shape, rows.shape[1])


@jax.custom_vjp
def _spread(x: Array, token_of_slot: Array, slots: Array) -> Array:
    return gather_rows(x, token_of_slot, name="moe_dispatch")


def _spread_backward(slots: Array, d_rows: Array) -> tuple[Array, None, None]:
    name = "moe_dispatch_backward"
    copies = _fetch(d_rows, slots, name)
    return sum_over(copies, [0], dtype=d_rows.dtype, name=f"{name}_sum")[0], None, None


_spread.defvjp(lambda *args: (_spread(*args), args[-1]), _spread_backward)


@jitted
def _dispatch(input: Array, experts: Array, num_experts: int) -> Dispatch:
    choices = experts.ravel().astype(jnp.int32)
    number = jnp.arange(choices.size, dtype=jnp.int32)
    in_order, order = lax.sort_key_val(jnp.where(choices < 0, num_experts, choices), number)
    slots = lax.sort_key_val(order, number)[1].reshape(experts.shape)
    edges = jnp.searchsorted(in_order, jnp.arange(num_experts + 1, dtype=jnp.int32)).astype(jnp.int32)
    return Dispatch(
        _spread(_as_rows(input), order // experts.shape[-1], _as_rows(slots)), jnp.diff(edges), slots
    )


@operator(
    family="mixture of experts",
    reference=moe_dispatch_reference,
    cases=cases.DISPATCH,
    flops=lambda *_, **__: 0,
)
def moe_dispatch(
    input: Float[Array, "*tokens width"], experts: Int[Array, "*tokens k"], num_experts: int
) -> Dispatch:
    r"""Copy each token once for each of its experts, with the copies grouped by expert.

    $$\mathrm{rows}_{\,\mathrm{slot}_{tj}} = x_t$$

    Args:
        input: [..., width].
        experts: [..., k], as `zoo.moe_route` gives them. -1 means no expert, as for padding: that copy
            goes past the last group, where `zoo.ragged_dot` gives zeros. Under `jax.jit`, so does one for
            any other number that is not an expert's.
        num_experts: How many experts there are.

    Returns:
        A named tuple. `rows`, [tokens × k, width], and `group_sizes`, [num_experts], are for
        `zoo.ragged_dot`. Within a group the tokens keep their order. `slots`, [..., k], says which row
        each choice became, for `zoo.moe_combine`.

    Examples:
        >>> x = jnp.array([[10.0], [20.0], [30.0]])
        >>> rows, group_sizes, slots = zoo.moe_dispatch(x, jnp.array([[2], [0], [2]]), 3)
        >>> print(rows[:, 0], group_sizes, slots[:, 0])
        [20. 10. 30.] [1 0 2] [1 0 2]
    """
    arguments.floats(input=input)
    arguments.integers("experts", experts)
    num_experts = arguments.whole_number("num_experts", num_experts, least=1)
    if 0 in (input.ndim, experts.ndim) or experts.shape[:-1] != input.shape[:-1]:
        raise ValueError(
            f"moe_dispatch needs input [..., width] and experts [..., k], but got shapes {input.shape} and "
            f"{experts.shape}. For one expert a token, pass experts[..., None]."
        )
    arguments.between("experts", experts, -1, num_experts - 1, "Check num_experts.")
    return _dispatch(input, experts, num_experts)


@jax.custom_vjp
def _mix(rows: Array, slots: Array, weights: Array) -> Array:
    results, w = _fetch(rows, slots, "moe_combine_fetch"), weights.T[:, :, None]
    return reduce_tiles(jnp.multiply, results, w, axes=[0], dtype=rows.dtype, name="moe_combine")[0]


def _mix_backward(saved: Any, dy: Array) -> tuple[Array, None, Array]:
    rows, slots, weights = saved
    name, w = "moe_combine_backward", weights.T[:, :, None]
    results = _fetch(rows, slots, f"{name}_fetch")
    d_weights = sum_like(w, jnp.multiply, results, dy, name=f"{name}_weights")
    parts = ShapeDtypeStruct(results.shape, rows.dtype)
    (d_results,) = map_tiles(jnp.multiply, w, dy, outputs=[parts], name=name)
    d_rows = add_rows(_as_rows(d_results), slots.T.ravel(), rows=len(rows), name=f"{name}_rows")
    return d_rows, None, d_weights[:, :, 0].T


_mix.defvjp(lambda *args: (_mix(*args), args), _mix_backward)


@jitted
def _combine(rows: Array, slots: Array, weights: Array) -> Array:
    y = _mix(rows, _as_rows(slots).astype(jnp.int32), _as_rows(weights))
    return y.reshape(*slots.shape[:-1], rows.shape[1])


@operator(
    family="mixture of experts",
    reference=moe_combine_reference,
    cases=cases.COMBINE,
    flops=lambda rows, slots, weights: 2 * slots.size * rows.shape[1],
)
def moe_combine(
    rows: Float[Array, "rows width"], slots: Int[Array, "*tokens k"], weights: Float[Array, "*tokens k"]
) -> Float[Array, "*tokens width"]:
    r"""Give each token the weighted sum of its experts' results.

    $$y_t = \sum_j w_{tj} \, \mathrm{rows}_{\,\mathrm{slot}_{tj}}$$

    Args:
        rows: [rows, width]: the experts' results.
        slots: [..., k], as `zoo.moe_dispatch` gives them, or any other row numbers. Under `jax.jit` they
            are not known in time to refuse one that is not a row. Such a slot gives NaN.
        weights: [..., k], as `zoo.moe_route` gives them. They may be float32 beside 16-bit rows.

    Returns:
        [..., width].

    Examples:
        >>> zoo.moe_combine(jnp.array([[10.0], [20.0]]), jnp.array([[1, 0]]), jnp.array([[0.75, 0.25]]))
        Array([[17.5]], dtype=float32)
    """
    arguments.floats(rows=rows)
    arguments.floats(weights=weights)
    arguments.integers("slots", slots)
    if rows.ndim != 2 or slots.ndim == 0 or weights.shape != slots.shape:
        raise ValueError(
            "moe_combine needs rows [rows, width], and slots and weights that are both [..., k], but got "
            f"shapes {rows.shape}, {slots.shape} and {weights.shape}."
        )
    arguments.between("slots", slots, 0, len(rows) - 1, "Pass the slots that zoo.moe_dispatch gave.")
    return _combine(rows, slots, weights)
