"""Top-k routing: choose each token's experts, and measure how evenly they were chosen.

    p = softmax(logits)        experts = the k largest        balance = E Σ f[e] mean p[e]

Of E experts, f[e] is the share of all choices that went to e. The balance loss is that of Fedus, Zoph and
Shazeer's Switch Transformer. A count has no gradient, so f only says where to push: the busier an expert
is, the more its probability p is lowered.

Every step is a kernel that has its own backward kernel, so this file needs to write none.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator, per_element
from zoo.ops.math import reductions
from zoo.ops.math.topk import topk
from zoo.ops.nn.softmax import softmax
from zoo.ops.transformer.moe.cases import layer as cases
from zoo.templates.elementwise import apply_elementwise
from zoo.templates.reduce import reduce_tiles


class Routing(NamedTuple):
    weights: Float[Array, "*tokens k"]
    experts: Int[Array, "*tokens k"]
    balance_loss: Float[Array, ""]


def moe_route_reference(logits: Array, k: int, *, normalize: bool = True) -> Routing:
    count = logits.shape[-1]
    p = jax.nn.softmax(logits)
    experts = jnp.argsort(logits, descending=True, stable=True)[..., :k]
    weights = jnp.take_along_axis(p, experts, axis=-1)
    share = jnp.bincount(experts.ravel(), length=count) / max(experts.size, 1)
    balance = count * (share * p).sum() / max(p.size // count, 1)
    return Routing(weights / weights.sum(-1, keepdims=True) if normalize else weights, experts, balance)


def _among_all(best: Array, logits: Array) -> Array:
    """The probabilities of the best logits. Taking the top one off first keeps large logits accurate."""
    top = lax.stop_gradient(best[:, :1])
    shifted = apply_elementwise(jnp.subtract, logits, top, name="moe_route_shift")
    log_sum = reductions.logsumexp(shifted, dim=-1, keepdim=True)
    return apply_elementwise(lambda x, top, s: jnp.exp(x - top - s), best, top, log_sum, name="moe_route")


def _balance_loss(logits: Array, experts: Array) -> Array:
    tokens, count = logits.shape
    # `pressure` is E f, and holds the 1 / tokens of the mean too.
    pressure = reduce_tiles(
        lambda chosen, expert: (chosen == expert).astype(jnp.float32),
        experts.reshape(1, -1),
        jnp.arange(count, dtype=jnp.int32)[:, None],
        axes=[1],
        finish=lambda times: times * (count / max(experts.size * tokens, 1)),
        name="moe_route_count",
    )
    p = softmax(logits, dim=-1)
    return reductions.sum(apply_elementwise(jnp.multiply, p, pressure.T, name="moe_route_balance"))


@operator(family="mixture of experts", reference=moe_route_reference, cases=cases.ROUTE, flops=per_element(8))
@jitted
def moe_route(logits: Float[Array, "*tokens experts"], k: int, *, normalize: bool = True) -> Routing:
    r"""Choose the k best experts for each token, with their weights and the balance loss.

    $$p = \operatorname{softmax}(x), \qquad w_j = \frac{p_{e_j}}{\sum_{i \le k} p_{e_i}}, \qquad
    \ell = E \sum_{e \le E} f_e \operatorname{mean}(p_e)$$

    Args:
        logits: [..., experts]. Of equal logits the first is chosen, and one of -inf gets no weight.
        k: How many experts each token goes to.
        normalize: Whether a token's k weights add up to 1, as in Mixtral. If not they are the softmax
            over all experts. With `k=1` turn it off: a weight that is always 1 cannot teach the router.

    Returns:
        A named tuple: `weights` and `experts`, both [..., k] with the best first, and the scalar
        `balance_loss`. In it $f_e$ is the share of all choices that went to expert $e$. It is 1 when the
        experts are used evenly, and 0 for no tokens. Add it to the training loss, times about 0.01.

    Examples:
        >>> weights, experts, balance_loss = zoo.moe_route(jnp.array([[0.0, 5.0, 1.0, 5.0]]), 2)
        >>> print(weights, experts, f"{balance_loss:.2f}")
        [[0.5 0.5]] [[1 3]] 1.98
    """
    arguments.floats(logits=logits)
    if logits.ndim == 0:
        raise ValueError("logits must be [..., experts], but got a scalar.")
    *tokens, count = logits.shape
    if arguments.whole_number("k", k, least=1) > count:
        raise ValueError(f"k must be at most the number of experts, {count}, but got {k}.")
    x = logits.reshape(-1, count).astype(jnp.float32)
    best, experts = topk(x, k)
    weights = softmax(best, dim=-1) if arguments.flag("normalize", normalize) else _among_all(best, x)
    balance = _balance_loss(x, experts).astype(logits.dtype)
    return Routing(weights.reshape(*tokens, k).astype(logits.dtype), experts.reshape(*tokens, k), balance)
