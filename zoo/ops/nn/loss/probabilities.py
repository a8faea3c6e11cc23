"""Losses between each element, as a logarithm or a logit, and a target probability t.

    kl_div                              t (log t − x)
    binary_cross_entropy_with_logits    p t softplus(−x) + (1 − t) softplus(x)

softplus(−x) = −log σ(x). It is computed as max(−x, 0) + log(1 + exp(−|x|)), which cannot overflow.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator, per_element
from zoo.ops.nn.loss.cases import probabilities as cases
from zoo.ops.nn.loss.terms import check_reduction, reduce_terms, reduced_reference


def kl_div_reference(
    input: Array,
    target: Array,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Array:
    if log_target:
        terms = jnp.exp(target) * (target - input)
    else:
        terms = jax.scipy.special.xlogy(target, target) - target * input
    batch = len(input) if reduction == "batchmean" and input.ndim else 1
    return reduced_reference(terms, reduction) / batch


@operator(family="loss", reference=kl_div_reference, cases=cases.KL_DIV, flops=per_element(4))
@jitted
def kl_div(
    input: Float[Array, "*shape"],
    target: Float[Array, "*shape"],
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Float[Array, ""] | Float[Array, "*shape"]:
    r"""The Kullback-Leibler divergence of the input's distribution from the target's.

    $$\ell = t \, (\log t - x)$$

    Args:
        input: Logarithms of probabilities, as from `log_softmax`.
        target: Probabilities, in a shape that broadcasts with the input's. As in PyTorch, a 0 adds nothing
            unless its input is -inf, and the target's gradient there is NaN.
        size_average: Not built: PyTorch has replaced it with `reduction`.
        reduce: Not built: PyTorch has replaced it with `reduction`.
        reduction: `"none"`, `"sum"`, `"mean"` or `"batchmean"`. The last divides by the length of the input's
            first axis, and is the divergence as textbooks define it. `"mean"` divides by every element.
        log_target: Whether the target holds logarithms too.

    Returns:
        A scalar, or with `reduction="none"` every term, in the widest of the arrays' types.

    Differences from PyTorch:
        `reduction="mean"` gives no warning.

    Examples:
        >>> half, sure = jnp.log(jnp.array([[0.5, 0.5]])), jnp.array([[1.0, 0.0]])
        >>> print(f"{zoo.kl_div(half, sure, reduction='batchmean'):.4f}")  # log 2
        0.6931
    """
    check_reduction(size_average, reduce, reduction, "batchmean")
    arguments.floats(input=input)
    arguments.floats(target=target)
    arguments.broadcast(input=input.shape, target=target.shape)
    log_target = arguments.flag("log_target", log_target)

    def term(x: Array, t: Array) -> Array:
        return jnp.exp(t) * (t - x) if log_target else jnp.where(t == 0, 0, t * jnp.log(t)) - t * x

    count = math.prod(input.shape[:1]) if reduction == "batchmean" else None
    dtype = jnp.promote_types(input.dtype, target.dtype)
    return reduce_terms("kl_div", term, input, target, reduction=reduction, dtype=dtype, count=count)


def binary_cross_entropy_with_logits_reference(
    input: Array,
    target: Array,
    weight: Array | None = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    pos_weight: Array | None = None,
) -> Array:
    positive = target * (1 if pos_weight is None else pos_weight)
    terms = -positive * jax.nn.log_sigmoid(input) - (1 - target) * jax.nn.log_sigmoid(-input)
    return reduced_reference(terms * (1 if weight is None else weight), reduction)


def _binary_term(x: Array, t: Array, weight: Array, pos_weight: Array) -> Array:
    # One comparison splits x into its two signs. Were `max` and `abs` to decide, they would differ at 0.
    above, below = jnp.where(x > 0, x, 0), jnp.where(x > 0, 0, -x)
    tail = jnp.log1p(jnp.exp(-(above + below)))
    return weight * (pos_weight * t * (below + tail) + (1 - t) * (above + tail))


@operator(
    family="loss",
    reference=binary_cross_entropy_with_logits_reference,
    cases=cases.BINARY,
    flops=per_element(12),
)
@jitted
def binary_cross_entropy_with_logits(
    input: Float[Array, "*shape"],
    target: Float[Array, "*shape"],
    weight: Float[Array, "*#shape"] | None = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    pos_weight: Float[Array, "*#shape"] | None = None,
) -> Float[Array, ""] | Float[Array, "*shape"]:
    r"""The loss of many yes-or-no answers, each from a logit of its own.

    $$\ell = -w \left( p \, t \log \sigma(x) + (1 - t) \log \sigma(-x) \right)$$

    Args:
        input: Logits, in any shape.
        target: The probability of yes, in the input's shape.
        weight: $w$, which broadcasts to the input.
        size_average: Not built: PyTorch has replaced it with `reduction`.
        reduce: Not built: PyTorch has replaced it with `reduction`.
        reduction: `"none"`, `"sum"` or `"mean"`. The mean divides by the number of elements.
        pos_weight: $p$, the weight of a yes. It broadcasts to the input: usually there is one for each class.

    Returns:
        A scalar, or with `reduction="none"` every term, in the wider of the input's and the target's types.

    Differences from PyTorch:
        Both weights get gradients. A target in a narrower type does not narrow the result.

    Examples:
        >>> print(f"{zoo.binary_cross_entropy_with_logits(jnp.zeros(3), jnp.ones(3)):.4f}")  # log 2
        0.6931
    """
    check_reduction(size_average, reduce, reduction)
    arguments.floats(input=input)
    arguments.floats(target=target)
    if target.shape != input.shape:
        raise ValueError(f"target must have the input's shape, {input.shape}, but has shape {target.shape}.")
    one = jnp.ones((), jnp.float32)
    weights = {
        "weight": one if weight is None else weight,
        "pos_weight": one if pos_weight is None else pos_weight,
    }
    for name, array in weights.items():
        arguments.floats(**{name: array})
        arguments.broadcasts_to(name, array.shape, input.shape)
    name, dtype = "binary_cross_entropy_with_logits", jnp.promote_types(input.dtype, target.dtype)
    return reduce_terms(
        name, _binary_term, input, target, *weights.values(), reduction=reduction, dtype=dtype
    )
