"""The negative log likelihood: minus the log probability of each row's target class t.

    loss = −w[t] x[t]

A tile cannot be indexed by an array on every target. So the kernel compares each class's number with the
target, and sums along the classes.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator, per_element
from zoo.ops.nn.cross_entropy import by_class, check_class_target, class_count, without_classes
from zoo.ops.nn.loss.cases import nll as cases
from zoo.ops.nn.loss.terms import check_reduction, reduce_terms, reduced_reference, weighted_mean
from zoo.templates.elementwise import sum_elementwise


def nll_loss_reference(
    input: Array,
    target: Array,
    weight: Array | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
) -> Array:
    x = jnp.moveaxis(input, min(1, input.ndim - 1), -1)
    ignored = target.reshape(x.shape[:-1]) == ignore_index
    classes = jnp.where(ignored, 0, target.reshape(x.shape[:-1]))
    chosen = jnp.take_along_axis(x, classes[..., None], axis=-1)[..., 0]
    weights = jnp.ones_like(chosen) if weight is None else lax.stop_gradient(weight)[classes]
    return reduced_reference(jnp.where(ignored, 0, -chosen), reduction, jnp.where(ignored, 0, weights))


@jitted
def _nll_loss(input: Array, target: Array, weight: Array | None, ignore_index: int, reduction: str) -> Array:
    x, labels, index, w = by_class(input, target, weight)
    w = lax.stop_gradient(w)

    def at_target(value: Array, labels: Array, index: Array) -> Array:
        """`value` where the class number `index` is the row's target. A target that is no class gives NaN."""
        is_ignored, is_class = labels == ignore_index, (labels >= 0) & (labels < x.shape[1])
        elsewhere = jnp.where(is_ignored | is_class, 0, jnp.nan).astype(jnp.float32)
        return jnp.where(jnp.where(is_ignored, -1, labels) == index, value, elsewhere)

    def term(x: Array, labels: Array, index: Array, w: Array) -> Array:
        return at_target(-w * x, labels, index)

    if reduction == "none":
        losses = sum_elementwise(term, x, labels, index, w, axes=[1], dtype=x.dtype, name="nll_loss")
        return losses.reshape(without_classes(input.shape))
    if reduction == "sum":
        return reduce_terms("nll_loss", term, x, labels, index, w, reduction="sum", dtype=x.dtype)
    # Without weights every class counts as 1, so each row is compared with its own target alone.
    arrays = (w, labels, jnp.maximum(labels, 0) if weight is None else index)
    total_weight = reduce_terms("nll_loss_weights", at_target, *arrays, reduction="sum", dtype=jnp.float32)
    return weighted_mean("nll_loss", term, x, labels, index, w, total_weight=total_weight, dtype=x.dtype)


@operator(family="loss", reference=nll_loss_reference, cases=cases.NLL_LOSS, flops=per_element(2))
def nll_loss(
    input: Float[Array, "batch classes *more"],
    target: Int[Array, "batch *more"],
    weight: Float[Array, "classes"] | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
) -> Float[Array, ""] | Float[Array, "batch *more"]:
    r"""The loss of a classifier that gives log probabilities. From logits, `cross_entropy` is faster.

    $$\ell = -w_t \, x_t$$

    Args:
        input: Log probabilities, [batch, classes, ...] or [classes].
        target: Class indices, in the input's shape without the classes.
        weight: [classes]. It gets no gradient.
        size_average: Not built: PyTorch has replaced it with `reduction`.
        ignore_index: A target with this index adds no loss and no gradient, and does not count in the mean.
        reduce: Not built: PyTorch has replaced it with `reduction`.
        reduction: `"none"`, `"sum"` or `"mean"`. The mean divides by the sum of the targets' weights. If
            every target is ignored it is NaN, and its gradient is 0.

    Returns:
        A scalar, or with `reduction="none"` the input's shape without the classes.

    Differences from PyTorch:
        Under `jax.jit` the targets are not known in time to refuse one that is not a class. Such a target
        gives NaN. The forward pass reads the whole input, where PyTorch's reads one element of each row.

    Examples:
        >>> zoo.nll_loss(jnp.array([[-1.0, -2.0], [-3.0, -4.0]]), jnp.array([1, 0]))
        Array(2.5, dtype=float32)
    """
    check_reduction(size_average, reduce, reduction)
    class_count(input, weight)
    check_class_target(input, target, ignore_index := arguments.whole_number("ignore_index", ignore_index))
    return _nll_loss(input, target, weight, ignore_index, reduction)
