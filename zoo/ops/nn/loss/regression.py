"""Losses of the error e = x − t between each element and its target.

    mse_loss         e²
    l1_loss          |e|
    smooth_l1_loss   e² / 2β  where |e| < β,  and elsewhere  |e| − β / 2

Each is only a function of the error's tile. terms.py makes the kernels.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator, per_element
from zoo.ops.nn.loss.cases import regression as cases
from zoo.ops.nn.loss.terms import check_reduction, reduce_terms, reduced_reference, weighted_mean


def mse_loss_reference(
    input: Array,
    target: Array,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    weight: Array | None = None,
) -> Array:
    return reduced_reference((input - target) ** 2, reduction, weight)


def l1_loss_reference(
    input: Array,
    target: Array,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    weight: Array | None = None,
) -> Array:
    return reduced_reference(jnp.where(input == target, 0, jnp.abs(input - target)), reduction, weight)


def smooth_l1_loss_reference(
    input: Array,
    target: Array,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Array:
    error = l1_loss_reference(input, target, reduction="none")
    near = jnp.where(error < beta, error, beta)
    return reduced_reference(error - near + (near**2 / (2 * beta) if beta else 0), reduction)


def _magnitude(error: Array) -> Array:
    """|e|, with a slope of 0 at 0. JAX gives `jnp.abs` a slope of 1 there."""
    return error * jnp.sign(error)


def _loss(
    name: str,
    of_error: Callable[[Array], Array],
    x: Array,
    target: Array,
    weight: Array | None,
    reduction: str,
) -> Array:
    arguments.floats(input=x)
    arguments.array("target", target)
    arguments.optional_floats(target=None if target.dtype.kind in "iub" else target, weight=weight)
    shape = arguments.broadcast(input=x.shape, target=target.shape)
    if target.shape != x.shape:
        arguments.warn(
            f"{name} broadcasts an input of shape {x.shape} and a target of {target.shape} to {shape}. "
            "That is seldom meant: give them one shape."
        )
    if weight is None:
        dtype = jnp.promote_types(x.dtype, target.dtype)
        return reduce_terms(name, lambda x, t: of_error(x - t), x, target, reduction=reduction, dtype=dtype)
    if weight.shape != x.shape:
        raise ValueError(f"weight must have the input's shape, {x.shape}, but has shape {weight.shape}.")

    def term(x: Array, t: Array, w: Array) -> Array:
        return w * of_error(x - t)

    dtype = jnp.result_type(x.dtype, target.dtype, weight.dtype)
    if reduction != "mean":
        return reduce_terms(name, term, x, target, weight, reduction=reduction, dtype=dtype)
    total_weight = reduce_terms(f"{name}_weights", lambda w: w, weight, reduction="sum", dtype=jnp.float32)
    return weighted_mean(name, term, x, target, weight, total_weight=total_weight, dtype=dtype)


@operator(family="loss", reference=mse_loss_reference, cases=cases.WEIGHTED, flops=per_element(3))
@jitted
def mse_loss(
    input: Float[Array, "*shape"],
    target: Float[Array, "*shape"],
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    weight: Float[Array, "*shape"] | None = None,
) -> Float[Array, ""] | Float[Array, "*shape"]:
    r"""The mean squared error.

    $$\ell = w \, (x - t)^2$$

    Args:
        input: Any shape.
        target: The input's shape. Another that broadcasts with it gets a warning, because [n] against
            [n, 1] compares every pair.
        size_average: Not built: PyTorch has replaced it with `reduction`.
        reduce: Not built: PyTorch has replaced it with `reduction`.
        reduction: `"none"`, `"sum"` or `"mean"`.
        weight: The input's shape. With it, the mean divides by the sum of the weights.

    Returns:
        A scalar, or with `reduction="none"` every term, in the widest of the arrays' types.

    Examples:
        >>> zoo.mse_loss(jnp.array([1.0, 4.0]), jnp.ones(2))
        Array(4.5, dtype=float32)
    """
    check_reduction(size_average, reduce, reduction)
    return _loss("mse_loss", jnp.square, input, target, weight, reduction)


@operator(family="loss", reference=l1_loss_reference, cases=cases.WEIGHTED, flops=per_element(3))
@jitted
def l1_loss(
    input: Float[Array, "*shape"],
    target: Float[Array, "*shape"],
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    weight: Float[Array, "*shape"] | None = None,
) -> Float[Array, ""] | Float[Array, "*shape"]:
    r"""The mean absolute error. Where an element equals its target, its gradient is 0.

    $$\ell = w \, |x - t|$$

    Args:
        input: Any shape.
        target: The input's shape. Another that broadcasts with it gets a warning, because [n] against
            [n, 1] compares every pair.
        size_average: Not built: PyTorch has replaced it with `reduction`.
        reduce: Not built: PyTorch has replaced it with `reduction`.
        reduction: `"none"`, `"sum"` or `"mean"`.
        weight: The input's shape. With it, the mean divides by the sum of the weights.

    Returns:
        A scalar, or with `reduction="none"` every term, in the widest of the arrays' types.

    Differences from PyTorch:
        The gradient of an element that is NaN is NaN, and not 0.

    Examples:
        >>> zoo.l1_loss(jnp.array([1.0, 4.0]), jnp.ones(2))
        Array(1.5, dtype=float32)
    """
    check_reduction(size_average, reduce, reduction)
    return _loss("l1_loss", _magnitude, input, target, weight, reduction)


@operator(family="loss", reference=smooth_l1_loss_reference, cases=cases.SMOOTH, flops=per_element(6))
@jitted
def smooth_l1_loss(
    input: Float[Array, "*shape"],
    target: Float[Array, "*shape"],
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Float[Array, ""] | Float[Array, "*shape"]:
    r"""The absolute error, with its corner at 0 rounded off into a parabola.

    $$\ell = \begin{cases} (x - t)^2 / (2 \beta) & \text{if } |x - t| < \beta \\
    |x - t| - \beta / 2 & \text{otherwise} \end{cases}$$

    Args:
        input: Any shape.
        target: The input's shape. Another that broadcasts with it gets a warning, because [n] against
            [n, 1] compares every pair.
        size_average: Not built: PyTorch has replaced it with `reduction`.
        reduce: Not built: PyTorch has replaced it with `reduction`.
        reduction: `"none"`, `"sum"` or `"mean"`.
        beta: How far the parabola reaches. With 0 this is `l1_loss`.

    Returns:
        A scalar, or with `reduction="none"` every term, in the widest of the arrays' types.

    Examples:
        >>> zoo.smooth_l1_loss(jnp.array([0.5, 4.0]), jnp.zeros(2), reduction="none")
        Array([0.125, 3.5  ], dtype=float32)
    """
    check_reduction(size_average, reduce, reduction)
    if not (beta := arguments.number("beta", beta)) >= 0:
        raise ValueError(f"beta must be at least 0, but got {beta}.")

    def smooth(error: Array) -> Array:
        is_near = jnp.abs(error) < beta
        near = jnp.where(is_near, error, 0)  # or an infinite error would give the gradient 0 × inf
        return jnp.where(is_near, near * near * (0.5 / beta), _magnitude(error) - beta / 2)

    return _loss("smooth_l1_loss", smooth if beta else _magnitude, input, target, None, reduction)
