"""Softmax and its logarithm.

    softmax       y = exp(x − max x) / Σ exp(x − max x)        dx = y (dy − Σ y dy)
    log_softmax   y = x − max x − log Σ exp(x − max x)         dx = dy − softmax(x) Σ dy

Subtracting the row's maximum changes nothing in exact arithmetic, and keeps exp from overflowing. The
row template reads each row once and writes it once, where separate operators would make five trips.
"""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from zoo.core import arguments
from zoo.core.compiled import compiled
from zoo.core.registry import operator, per_element
from zoo.ops.nn.cases import softmax as cases
from zoo.templates.rows import Row, map_rows
from zoo.templates.sheet import like


def softmax_reference(
    input: Array,
    dim: int | None = None,
    dtype: Any = None,
    *,
    axis: int | None = None,
    mask: Array | None = None,
) -> Array:
    return jax.nn.softmax(jnp.atleast_1d(input), _side(input, dim, axis), where=mask).reshape(input.shape)


def _forward(row: Row, x: Array, keep: Array | None = None) -> Array:
    if keep is not None:
        x = jnp.where(keep, x, -jnp.inf)
    e = jnp.exp(x - row.max(x))
    y = e * (1 / row.sum(e))
    return y if keep is None else jnp.where(keep, y, 0)


def _backward(row: Row, y: Array, dy: Array) -> Array:
    return y * (dy - row.sum(y * dy))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _softmax(dim: int, x: Array, mask: Array | None) -> Array:
    arrays = [x] if mask is None else [x, mask]
    return map_rows(_forward, *arrays, axes=[dim], outputs=[like(x)], name="softmax")[0]


def _softmax_saving(dim: int, x: Array, mask: Array | None) -> tuple[Array, list[Array]]:
    y = _softmax(dim, x, mask)
    return y, [y] if y.dtype == jnp.float32 else [x] if mask is None else [x, mask]


def _softmax_backward(dim: int, saved: list[Array], dy: Array) -> tuple[Array, None]:
    def body(row: Row, dy_tile: Array, *tiles: Array) -> Array:
        # A 16-bit y is too coarse for the subtraction, so then it is computed again from x.
        return _backward(row, tiles[0] if dy.dtype == jnp.float32 else _forward(row, *tiles), dy_tile)

    return map_rows(body, dy, *saved, axes=[dim], outputs=[like(dy)], name="softmax_backward")[0], None


_softmax.defvjp(_softmax_saving, _softmax_backward)


def _input_and_dim(input: Array, dim: int | None, axis: int | None, dtype: Any) -> tuple[Array, int]:
    if dtype is not None:
        input = jnp.asarray(input).astype(dtype)
    arguments.floats(input=input)
    return input, _side(input, dim, axis)


def _side(input: Array, dim: int | None, axis: int | None) -> int:
    dim = arguments.dim_or_axis(dim, axis)
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1
        if input.ndim > 2:
            warnings.warn(f"No dim was given, so dim={dim} is used, as in PyTorch. Pass dim.", stacklevel=2)
    return arguments.dimension(dim, input.ndim)


@operator(family="probability", reference=softmax_reference, cases=cases.SOFTMAX, flops=per_element(5))
@compiled
def softmax(
    input: Float[Array, "*shape"],
    dim: int | None = None,
    dtype: Any = None,
    *,
    axis: int | None = None,
    mask: Bool[Array, "*#shape"] | None = None,
) -> Float[Array, "*shape"]:
    r"""Turn scores into probabilities along one side.

    $$y_i = \frac{e^{x_i}}{\sum_j e^{x_j}}$$

    Args:
        input: Any shape. A row of nothing but -inf gives NaN.
        dim: The side that sums to 1. Without it PyTorch's old rule applies, which is the last side only
            for arrays of one or two sides.
        dtype: Convert the input to this type first.
        axis: Another name for `dim`.
        mask: Booleans that broadcast to the input. Where one is false the result is 0, also in a row
            where all are.

    Differences from PyTorch:
        `mask` is an addition.

    Examples:
        >>> zoo.softmax(jnp.zeros((1, 4)), dim=-1)
        Array([[0.25, 0.25, 0.25, 0.25]], dtype=float32)
    """
    input, dim = _input_and_dim(input, dim, axis, dtype)
    if mask is not None:
        arguments.booleans("mask", mask)
        arguments.broadcasts_to("mask", mask.shape, input.shape)
    return _softmax(dim, input, mask)


def log_softmax_reference(
    input: Array, dim: int | None = None, dtype: Any = None, *, axis: int | None = None
) -> Array:
    return jax.nn.log_softmax(jnp.atleast_1d(input), _side(input, dim, axis)).reshape(input.shape)


def _log_forward(row: Row, x: Array) -> Array:
    x = x - row.max(x)
    return x - jnp.log(row.sum(jnp.exp(x)))


def _log_backward(row: Row, x: Array, dy: Array) -> Array:
    # exp(y) is the softmax too, but it would magnify the rounding of a 16-bit y.
    return dy - _forward(row, x) * row.sum(dy)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _log_softmax(dim: int, x: Array) -> Array:
    return map_rows(_log_forward, x, axes=[dim], outputs=[like(x)], name="log_softmax")[0]


def _log_softmax_backward(dim: int, x: Array, dy: Array) -> tuple[Array]:
    return (map_rows(_log_backward, x, dy, axes=[dim], outputs=[like(x)], name="log_softmax_backward")[0],)


_log_softmax.defvjp(lambda dim, x: (_log_softmax(dim, x), x), _log_softmax_backward)


@operator(
    family="probability", reference=log_softmax_reference, cases=cases.LOG_SOFTMAX, flops=per_element(5)
)
@compiled
def log_softmax(
    input: Float[Array, "*shape"], dim: int | None = None, dtype: Any = None, *, axis: int | None = None
) -> Float[Array, "*shape"]:
    r"""The logarithm of softmax, which stays finite where the probability itself would round to 0.

    $$y_i = x_i - \log \sum_j e^{x_j}$$

    Args:
        input: Any shape. A row of nothing but -inf gives NaN.
        dim: The side whose probabilities sum to 1. Without it PyTorch's old rule applies, which is the
            last side only for arrays of one or two sides.
        dtype: Convert the input to this type first.
        axis: Another name for `dim`.

    Examples:
        >>> zoo.log_softmax(jnp.array([0.0, -200.0]), dim=-1)
        Array([   0., -200.], dtype=float32)
    """
    input, dim = _input_and_dim(input, dim, axis, dtype)
    return _log_softmax(dim, input)
