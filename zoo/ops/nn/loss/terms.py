"""From a loss's term, which is a function of tiles, to the loss.

The template sums the terms without writing them to memory, and JAX differentiates the term inside the
backward kernel. So a term must be written in a form whose derivative is right at its corners too.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from zoo.core import arguments
from zoo.templates.elementwise import apply_elementwise, sum_elementwise


def reduced_reference(terms: Array, reduction: str, weight: Array | None = None) -> Array:
    terms = terms if weight is None else terms * weight
    if reduction == "mean":
        return terms.sum() / (terms.size if weight is None else weight.sum())
    return terms if reduction == "none" else terms.sum()


def reduce_terms(
    name: str,
    term: Callable[..., Array],
    *arrays: Array,
    reduction: str,
    dtype: Any,
    count: int | None = None,
) -> Array:
    """`term(*arrays)`, or its sum, or its mean. The mean divides by `count`, or by the number of terms."""
    if reduction == "none":
        return apply_elementwise(term, *arrays, name=name, dtypes=dtype)
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays))
    divisor = 1 if reduction == "sum" else math.prod(shape) if count is None else count
    total = sum_elementwise(term, *arrays, axes=range(len(shape)), divisor=divisor, dtype=dtype, name=name)
    return total.reshape(())


def weighted_mean(
    name: str, term: Callable[..., Array], *arrays: Array, total_weight: Array, dtype: Any
) -> Array:
    """The sum of the terms, divided by the sum of their weights."""
    total = reduce_terms(name, term, *arrays, reduction="sum", dtype=jnp.float32)
    return apply_elementwise(jnp.divide, total, total_weight, name=f"{name}_mean", dtypes=dtype)


def check_reduction(size_average: None, reduce: None, reduction: str, *more: str) -> None:
    arguments.not_built(size_average=size_average is not None, reduce=reduce is not None)
    arguments.one_of("reduction", reduction, ("none", "sum", "mean", *more))
