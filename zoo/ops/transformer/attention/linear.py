"""Linear attention, which keeps a matrix of fixed size in the place of all the earlier keys and values.

For each token in turn, with the state S of [key width, value width]:

    S ← exp(log_decay) S
    u = v,  or with the delta rule  u = β (v − Sᵀk)
    S ← S + k uᵀ
    o = scale Sᵀq

The delta rule writes only the difference between v and what the state already holds under k.

That loop reads and writes the whole state for every token. The kernels take a *chunk* of tokens at a time,
which turns the work into matrix products. linear_chunk.py has the arithmetic of one chunk, and
linear_kernels.py the kernels that carry the state from chunk to chunk.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.operands import vary_together
from zoo.core.registry import operator
from zoo.ops.transformer.attention.cases import linear as cases
from zoo.ops.transformer.attention.linear_chunk import Tokens
from zoo.ops.transformer.attention.linear_kernels import linear_backward, linear_forward


def linear_attention_reference(
    query: Array,
    key: Array,
    value: Array,
    *,
    log_decay: Array | None = None,
    beta: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    return_state: bool = False,
) -> Any:
    batch, heads, length, width = key.shape

    def step(state: Array, token: Tokens) -> tuple[Array, Array]:
        q, k, u, g, beta = token
        if g is not None:
            state = state * jnp.exp(jnp.atleast_3d(g))[..., None]
        if beta is not None:
            u = beta[..., None] * (u - jnp.einsum("bhk,bhkv->bhv", k, state))
        state = state + k[..., :, None] * u[..., None, :]
        return state, jnp.einsum("bhgk,bhkv->bhgv", q, state)

    q = query.reshape(batch, heads, query.shape[1] // max(heads, 1), length, width).swapaxes(2, 3)
    tokens = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), Tokens(q, key, value, log_decay, beta))
    state = jnp.zeros((batch, heads, width, value.shape[-1])) if initial_state is None else initial_state
    state, tokens = vary_together((state.astype(jnp.promote_types(key.dtype, jnp.float32)), tokens))
    state, out = lax.scan(step, state, tokens)
    out = jnp.moveaxis(out, 0, 3).reshape(*query.shape[:3], value.shape[-1]) * _scale(scale, width)
    return (out.astype(query.dtype), state) if return_state else out.astype(query.dtype)


def _scale(scale: float | None, width: int) -> float:
    return 1 / math.sqrt(max(width, 1)) if scale is None else arguments.number("scale", scale)


def _flops(query: Array, key: Array, value: Array, **options: Any) -> int:
    """The loop's. Reading the state and writing to it each take 2 for each of its elements, and decay 1."""
    per_key = 2 + (options.get("log_decay") is not None) + 2 * (options.get("beta") is not None)
    return (2 * query.size + per_key * key.size) * value.shape[-1]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(scale: float, x: Tokens, initial: Array | None) -> tuple[Array, Array]:
    return linear_forward(scale, x, initial)


_attend.defvjp(
    lambda scale, *inputs: (_attend(scale, *inputs), inputs),
    lambda scale, inputs, gradients: linear_backward(scale, *inputs, *gradients),
)


def _check_shapes(x: Tokens, initial_state: Array | None) -> None:
    q, k, v = x.q.shape, x.k.shape, x.v.shape
    if {len(q), len(k), len(v)} != {4} or k[:3] != v[:3] or (q[0], *q[2:]) != (k[0], *k[2:]):
        raise ValueError(
            "query, key and value must be [batch, heads, length, width], with one batch and one length. Key "
            f"must have the value's heads and the query's width. But their shapes are {q}, {k} and {v}."
        )
    if q[1] != k[1] and (not k[1] or not q[1] or q[1] % k[1]):
        raise ValueError(
            f"The query's heads must be a multiple of the key's, but got {q[1]} and {k[1]}. If the value "
            "has more heads than the query, repeat the query's and the key's with jnp.repeat."
        )
    wanted = {
        "log_decay": (x.log_decay, [k[:3], k], "[batch, key heads, length], or the key's shape"),
        "beta": (x.beta, [k[:3]], "[batch, key heads, length]"),
        "initial_state": (
            initial_state,
            [(*k[:2], k[3], v[3])],
            "[batch, key heads, key width, value width]",
        ),
    }
    for name, (array, shapes, in_words) in wanted.items():
        if array is not None and array.shape not in shapes:
            raise ValueError(
                f"{name} must be {in_words}: here {' or '.join(map(str, shapes))}. But it has shape "
                f"{array.shape}."
            )


@operator(family="transformer", reference=linear_attention_reference, cases=cases.LINEAR, flops=_flops)
@jitted
def linear_attention(
    query: Float[Array, "batch query_heads length key_width"],
    key: Float[Array, "batch heads length key_width"],
    value: Float[Array, "batch heads length value_width"],
    *,
    log_decay: Float[Array, "batch heads length *key_width"] | None = None,
    beta: Float[Array, "batch heads length"] | None = None,
    scale: float | None = None,
    initial_state: Float[Array, "batch heads key_width value_width"] | None = None,
    return_state: bool = False,
) -> Any:
    r"""Causal attention through a state of fixed size, in time and memory proportional to the length.

    $$S \leftarrow e^{g} S, \qquad u = \beta \, (v - S^\top k), \qquad S \leftarrow S + k u^\top, \qquad
    o = \text{scale} \cdot S^\top q$$

    Those are the steps for each token in turn. Without `beta`, $u = v$.

    | `log_decay` | Without `beta` | With `beta` |
    |---|---|---|
    | none | plain linear attention | DeltaNet |
    | one for each head | RetNet, Mamba-2 | Gated DeltaNet |
    | one for each feature of the key | gated linear attention (GLA) | Kimi Delta Attention |

    Args:
        query: [batch, heads, length, key width]. It may have a multiple of the key's heads: then neighbouring
            heads share one state. That saves no time, because each of them computes the state again.
        key: [batch, key heads, length, key width]. With `beta`, pass `zoo.normalize(key, dim=-1)`, or the
            state can grow without bound.
        value: [batch, key heads, length, value width].
        log_decay: $g$, usually at most 0. [batch, key heads, length], or with the key's width as a last axis.
            However negative it is, nothing overflows: -inf empties the state, as at the start of a document.
        beta: $\beta$, usually from 0 to 1. [batch, key heads, length]. It turns on the delta rule.
        scale: By default 1 / √(key width).
        initial_state: [batch, key heads, key width, value width], by default zeros.
        return_state: Also give the state after the last token, as the next call's `initial_state`. It is
            always float32, so that decoding token by token does not round it at each step.

    Returns:
        [batch, heads, length, value width], or that and the state.

    Padding:
        A token whose key and log decay are 0 leaves the state as it is. Padding must be finite: tokens are
        taken in chunks, so a NaN or an infinity can also reach the outputs just before it.

    Examples:
        >>> ones, values = jnp.ones((1, 1, 3, 1)), jnp.array([1.0, 2.0, 4.0]).reshape(1, 1, 3, 1)
        >>> out, state = zoo.linear_attention(ones, ones, values, return_state=True)
        >>> out.ravel()
        Array([1., 3., 7.], dtype=float32)
        >>> one = ones[:, :, :1]  # a decoding step
        >>> zoo.linear_attention(one, one, 8 * one, initial_state=state).ravel()
        Array([15.], dtype=float32)
    """
    arguments.floats(query=query, key=key, value=value)
    arguments.optional_floats(log_decay=log_decay, beta=beta, initial_state=initial_state)
    x = Tokens(query, key, value, log_decay, beta)
    _check_shapes(x, initial_state)
    batch, heads, length, width = key.shape
    scale, state_shape = _scale(scale, width), (batch, heads, width, value.shape[-1])
    if 0 in (length, *state_shape):
        out = jnp.zeros_like(query, shape=(*query.shape[:3], value.shape[-1]))
        state = jnp.zeros_like(key, shape=state_shape) if initial_state is None else initial_state
    else:  # the kernels take [batch, key heads, query heads for each or 1, rows, columns]
        x = jax.tree.map(lambda a: a.reshape(batch, heads, a.shape[1] // heads, length, -1), x)
        out, state = _attend(scale, *vary_together((x, jax.tree.map(lambda s: s[:, :, None], initial_state))))
        out, state = lax.collapse(out, 1, 3), state.reshape(state_shape)
    return (out, state.astype(jnp.float32)) if arguments.flag("return_state", return_state) else out
