"""Scale vectors to a length of 1, and compare their directions.

    normalize           y = x / max(‖x‖, ε)        where ‖x‖ = (Σ |x|ᵖ)^(1/p)
    cosine_similarity   y = Σ a b / (max(‖a‖, ε) max(‖b‖, ε))

Both are bodies for the row template, which JAX differentiates inside the backward kernel.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.operands import like, reduced_shape
from zoo.core.registry import operator, per_element
from zoo.ops.math.reductions import Dims, chosen_axes
from zoo.ops.nn.cases import normalize as cases
from zoo.templates.rows import Row, apply_rows


def _length_reference(x: Array, p: Any, axes: Any) -> Array:
    """Zeros get no gradient, as in PyTorch."""
    is_zero = jnp.abs(x).sum(axes, keepdims=True) == 0
    x = jnp.where(x == 0, lax.stop_gradient(x), x)
    return jnp.where(is_zero, 0, jnp.linalg.vector_norm(x + is_zero, ord=p, axis=axes, keepdims=True))


def normalize_reference(
    input: Array, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12, out: None = None, *, axis: Dims = None
) -> Array:
    length = _length_reference(input, p, chosen_axes(input, _dim(dim, axis), None))
    return input / jnp.where(length < eps, eps, length)


def cosine_similarity_reference(
    x1: Array, x2: Array, dim: int = 1, eps: float = 1e-8, *, axis: int | None = None
) -> Array:
    a, b = jnp.broadcast_arrays(x1, x2)
    axes = chosen_axes(a, _dim(dim, axis), None)
    a_length, b_length = (_at_least(_length_reference(x, 2, axes), eps) for x in (a, b))
    return (a / a_length * b / b_length).sum(axes)


def _dim(dim: Any, axis: Any) -> Any:
    """Whichever was given. A `dim` of 1 is the default."""
    return dim if axis is None else arguments.dim_or_axis(None if dim == 1 else dim, axis)


def _at_least(length: Array, eps: float) -> Array:
    """max(length, ε), but with the gradient of the length even below ε. PyTorch's similarity does so."""
    return length + lax.stop_gradient(jnp.maximum(eps - length, 0))


def _power(x: Array, p: float) -> Array:
    """xᵖ for x ≥ 0. At 0 the slope is taken as 0, where the true one may be infinite."""
    functions: dict[float, Callable[[Array], Array]] = {0.5: jnp.sqrt, 1: jnp.positive}
    function = functions.get(p, lambda x: jnp.exp(p * jnp.log(x)))
    return jnp.where(x == 0, 0 if p > 0 else jnp.inf, function(jnp.where(x == 0, 1, x)))


def _length(row: Row, x: Array, p: float) -> Array:
    if p == 2:
        return _power(row.sum(x * x), 0.5)
    if p == 0:
        return row.sum(x != 0)
    magnitude = x * jnp.sign(x)  # whose slope at 0 is 0
    if math.isinf(p):
        # The mean of the ties, which share the gradient. `row.max` would count near ties too.
        is_tie = magnitude == (row.max if p > 0 else row.min)(lax.stop_gradient(magnitude))
        return row.sum(jnp.where(is_tie, magnitude, 0)) / row.sum(is_tie)
    return _power(row.sum(_power(magnitude, p)), 1 / p)


@operator(family="normalization", reference=normalize_reference, cases=cases.NORMALIZE, flops=per_element(3))
@jitted
def normalize(
    input: Float[Array, "*shape"],
    p: float = 2.0,
    dim: Dims = 1,
    eps: float = 1e-12,
    out: None = None,
    *,
    axis: Dims = None,
) -> Float[Array, "*shape"]:
    r"""Scale each vector along an axis to a length of 1.

    $$y = \frac{x}{\max(\Vert x \Vert_p, \epsilon)}$$

    Args:
        input: Any shape.
        p: Which norm measures the length. It may be 0, negative or infinite, as in PyTorch.
        dim: An axis or several. `None` or `()` means all.
        eps: The least that a vector is divided by, so that zeros stay zeros.
        out: Not built, because a JAX array never changes.
        axis: Another name for `dim`.

    Examples:
        >>> zoo.normalize(jnp.array([[3.0, 4.0], [0.0, 0.0]]))
        Array([[0.6, 0.8],
               [0. , 0. ]], dtype=float32)
    """
    arguments.floats(input=input)
    arguments.not_built(out=out is not None)
    p, eps = arguments.number("p", p), arguments.number("eps", eps)

    def body(row: Row, x: Array) -> Array:
        length = _length(row, x, p)
        return x / jnp.where(length < eps, eps, length)

    axes = chosen_axes(input, _dim(dim, axis), None)
    return apply_rows(body, input, axes=axes, outputs=like(input), name="normalize")


def _similarity_flops(x1: Array, x2: Array, *_: Any, **__: Any) -> int:
    return 6 * math.prod(jnp.broadcast_shapes(x1.shape, x2.shape))


@operator(
    family="normalization",
    reference=cosine_similarity_reference,
    cases=cases.COSINE_SIMILARITY,
    flops=_similarity_flops,
)
@jitted
def cosine_similarity(
    x1: Float[Array, "*#shape"],
    x2: Float[Array, "*#shape"],
    dim: int = 1,
    eps: float = 1e-8,
    *,
    axis: int | None = None,
) -> Float[Array, "*kept"]:
    r"""The cosine of the angle between two vectors, for each pair along an axis.

    $$y = \frac{x_1 \cdot x_2}{\max(\Vert x_1 \Vert, \epsilon) \max(\Vert x_2 \Vert, \epsilon)}$$

    Args:
        x1: Any shape.
        x2: A shape that broadcasts with the first. To compare every row with every other, `normalize` both
            and use `matmul`, which is far faster.
        dim: The axis of their common shape along which the vectors lie.
        eps: The least that a length counts as. So a vector of zeros has a similarity of 0.
        axis: Another name for `dim`.

    Returns:
        The common shape without `dim`, in the wider of the two types.

    Examples:
        >>> zoo.cosine_similarity(jnp.array([[2.0, 0.0], [0.0, 5.0]]), jnp.array([-1.0, 0.0]))
        Array([-1.,  0.], dtype=float32)
    """
    arguments.floats(x1=x1)
    arguments.floats(x2=x2)
    shape = arguments.broadcast(x1=x1.shape, x2=x2.shape)
    dim = arguments.dimension(_dim(dim, axis), len(shape))
    axes = [dim] if shape else []
    if not (eps := arguments.number("eps", eps)) >= 0:
        raise ValueError(f"eps must be at least 0, but got {eps}.")

    def body(row: Row, a: Array, b: Array) -> Array:
        return row.sum(a * b) / _at_least(_length(row, a, 2), eps) / _at_least(_length(row, b, 2), eps)

    output = ShapeDtypeStruct(reduced_shape(shape, axes), jnp.promote_types(x1.dtype, x2.dtype))
    return apply_rows(body, x1, x2, axes=axes, outputs=output, name="cosine_similarity").squeeze(axes)
