"""Reductions: sum, mean, maximum and log-sum-exp over any axes.

    sum        y = Σ x                                 dx = dy
    mean       y = Σ x / n                             dx = dy / n
    amax       y = max x                               dx = dy / (number of ties) where x = y, else 0
    logsumexp  y = m + log Σ exp(x − m), m = max x     dx = dy softmax(x)

A grid step reduces one tile and joins it to a running total in float32. In bfloat16, a total of 256 would
no longer notice a 1 being added.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.operands import like, reduced_shape
from zoo.core.registry import operator, per_element
from zoo.ops.math.cases import reductions as cases
from zoo.templates.elementwise import map_tiles
from zoo.templates.reduce import MAX, reduce_tiles
from zoo.templates.rows import Row, map_rows

Dims = int | Sequence[int] | None


def chosen_axes(input: Array, dim: Dims, axis: Dims) -> tuple[int, ...]:
    """The axes to reduce, counted from the front. As in PyTorch, naming none means all."""
    dim = arguments.dim_or_axis(dim, axis)
    named = dim if isinstance(dim, tuple | list) else [] if dim is None else [dim]
    axes = [arguments.dimension(n, input.ndim) for n in named]
    if len(set(axes)) < len(axes):
        raise ValueError(f"dim must name each axis at most once, but got {dim} for {input.ndim} axes.")
    return tuple(n for n in range(input.ndim) if n in axes or not axes)


def _reference(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def reference(
        input: Array,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        dtype: Any = None,
        axis: Dims = None,
        keepdims: bool | None = None,
    ) -> Array:
        return reduce(input, axis=chosen_axes(input, dim, axis), keepdims=bool(keepdim or keepdims))

    return reference


sum_reference = _reference(jnp.sum)
mean_reference = _reference(jnp.mean)
amax_reference = _reference(jnp.max)
logsumexp_reference = _reference(jax.nn.logsumexp)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2, 3))
def _sum_over(name: str, shape: tuple[int, ...], axes: tuple[int, ...], divisor: int, x: Array) -> Array:
    return reduce_tiles(lambda x: x, x, axes=axes, finish=lambda s: s / divisor, dtype=x.dtype, name=name)


def _sum_backward(
    name: str, shape: tuple[int, ...], axes: tuple[int, ...], divisor: int, _: None, dy: Array
) -> tuple[Array]:
    dx = ShapeDtypeStruct(shape, dy.dtype)
    return (map_tiles(lambda dy: dy / divisor, dy, outputs=[dx], name=f"{name}_backward")[0],)


_sum_over.defvjp(lambda *args: (_sum_over(*args), None), _sum_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _amax(axes: tuple[int, ...], x: Array) -> Array:
    return reduce_tiles(lambda x: x, x, axes=axes, how=MAX, dtype=x.dtype, name="amax")


def _amax_saving(axes: tuple[int, ...], x: Array) -> tuple[Array, tuple[Array, Array]]:
    y = _amax(axes, x)
    return y, (x, y)


def _amax_backward(axes: tuple[int, ...], saved: tuple[Array, Array], dy: Array) -> tuple[Array]:
    def share(row: Row, x: Array, y: Array, dy: Array) -> Array:
        ties = row.sum((x == y).astype(jnp.float32))
        return jnp.where(jnp.isnan(y), y, jnp.where(x == y, dy / ties, 0))

    return (map_rows(share, *saved, dy, axes=axes, outputs=[like(saved[0])], name="amax_backward")[0],)


_amax.defvjp(_amax_saving, _amax_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _logsumexp(axes: tuple[int, ...], x: Array) -> Array:
    def body(row: Row, x: Array) -> Array:
        top = row.max(x)
        shift = jnp.where(jnp.abs(top) == jnp.inf, 0, top)  # inf − inf would be NaN
        return shift + jnp.log(row.sum(jnp.exp(x - shift)))

    y = ShapeDtypeStruct(reduced_shape(x.shape, axes), x.dtype)
    return map_rows(body, x, axes=axes, outputs=[y], name="logsumexp")[0]


def _logsumexp_backward(axes: tuple[int, ...], x: Array, dy: Array) -> tuple[Array]:
    # exp(x − y) is the same softmax, but a large y has been rounded too coarsely to subtract.
    def body(row: Row, x: Array, dy: Array) -> Array:
        top = row.max(x)
        e = jnp.exp(x - top)
        return e * (dy / jnp.where(top == jnp.inf, 1, row.sum(e)))

    return (map_rows(body, x, dy, axes=axes, outputs=[like(x)], name="logsumexp_backward")[0],)


_logsumexp.defvjp(lambda axes, x: (_logsumexp(axes, x), x), _logsumexp_backward)


def as_floats(input: Array, dtype: Any = None) -> Array:
    """The input, converted to `dtype` if there is one. Either way its type must be one of the zoo's."""
    if dtype is not None:
        arguments.one_of("dtype", jnp.dtype(dtype).name, arguments.FLOAT_TYPES)
        arguments.array("input", input)
        input = input.astype(dtype)
    arguments.floats(input=input)
    return input


@operator(family="maths", reference=sum_reference, cases=cases.SUM, flops=per_element(1))
@jitted
def sum(
    input: Float[Array, "*shape"],
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    axis: Dims = None,
    keepdims: bool | None = None,
) -> Float[Array, "*kept"]:
    r"""Add up the elements along some axes.

    $$y = \sum_i x_i$$

    Args:
        input: Any shape. The sum of no elements is 0.
        dim: An axis or several. `None` or `()` means all.
        keepdim: Keep the reduced axes, with size 1.
        dtype: Convert the input to this type first.
        axis: Another name for `dim`.
        keepdims: Another name for `keepdim`.

    Differences from PyTorch:
        Integers and booleans need a floating-point `dtype`.

    Examples:
        >>> zoo.sum(jnp.arange(6.0).reshape(2, 3), dim=1)
        Array([ 3., 12.], dtype=float32)
    """
    input = as_floats(input, dtype)
    axes = chosen_axes(input, dim, axis)
    y = _sum_over("sum", input.shape, axes, 1, input)
    return y if arguments.keepdim_or_keepdims(keepdim, keepdims) else y.squeeze(axes)


@operator(family="maths", reference=mean_reference, cases=cases.SUM, flops=per_element(1))
@jitted
def mean(
    input: Float[Array, "*shape"],
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    axis: Dims = None,
    keepdims: bool | None = None,
) -> Float[Array, "*kept"]:
    r"""Average the elements along some axes.

    $$y = \frac1n \sum_i x_i$$

    Args:
        input: Any shape. The mean of no elements is NaN.
        dim: An axis or several. `None` or `()` means all.
        keepdim: Keep the reduced axes, with size 1.
        dtype: Convert the input to this type first.
        axis: Another name for `dim`.
        keepdims: Another name for `keepdim`.

    Examples:
        >>> zoo.mean(jnp.arange(8.0).reshape(2, 4), dim=1)
        Array([1.5, 5.5], dtype=float32)
    """
    input = as_floats(input, dtype)
    axes = chosen_axes(input, dim, axis)
    y = _sum_over("mean", input.shape, axes, math.prod(input.shape[n] for n in axes), input)
    return y if arguments.keepdim_or_keepdims(keepdim, keepdims) else y.squeeze(axes)


@operator(family="maths", reference=amax_reference, cases=cases.AMAX, flops=per_element(1))
@jitted
def amax(
    input: Float[Array, "*shape"],
    dim: Dims = None,
    keepdim: bool = False,
    *,
    axis: Dims = None,
    keepdims: bool | None = None,
) -> Float[Array, "*kept"]:
    r"""Find the largest element along some axes.

    $$y = \max_i x_i$$

    Args:
        input: Any shape, but no reduced axis may be empty. A NaN gives NaN. Elements that tie for the
            maximum share its gradient equally.
        dim: An axis or several. `None` or `()` means all.
        keepdim: Keep the reduced axes, with size 1.
        axis: Another name for `dim`.
        keepdims: Another name for `keepdim`.

    Examples:
        >>> jax.grad(zoo.amax)(jnp.array([1.0, 3.0, 3.0]))
        Array([0. , 0.5, 0.5], dtype=float32)
    """
    arguments.floats(input=input)
    axes = chosen_axes(input, dim, axis)
    if any(input.shape[n] == 0 for n in axes):
        raise ValueError(
            f"A maximum needs at least one element, but the axes {axes} of shape {input.shape} hold none. "
            "Pass a dim that is not empty."
        )
    y = _amax(axes, input)
    return y if arguments.keepdim_or_keepdims(keepdim, keepdims) else y.squeeze(axes)


@operator(family="maths", reference=logsumexp_reference, cases=cases.LOGSUMEXP, flops=per_element(4))
@jitted
def logsumexp(
    input: Float[Array, "*shape"],
    dim: Dims = None,
    keepdim: bool = False,
    *,
    axis: Dims = None,
    keepdims: bool | None = None,
) -> Float[Array, "*kept"]:
    r"""Take the logarithm of a sum of exponentials, without overflow.

    $$y = \log \sum_i e^{x_i}$$

    Args:
        input: Any shape. A row that is empty or holds only -inf gives -inf.
        dim: An axis or several. `None` or `()` means all.
        keepdim: Keep the reduced axes, with size 1.
        axis: Another name for `dim`.
        keepdims: Another name for `keepdim`.

    Differences from PyTorch:
        `dim` may be left out.

    Examples:
        >>> print(f"{zoo.logsumexp(jnp.array([1000.0, 1000.0]), dim=0):.2f}")
        1000.69
    """
    arguments.floats(input=input)
    axes = chosen_axes(input, dim, axis)
    y = _logsumexp(axes, input)
    return y if arguments.keepdim_or_keepdims(keepdim, keepdims) else y.squeeze(axes)
