"""Max pooling in one, two and three dimensions.

    y[p] = max x[p + shift(t)]        dx[q] = Σ dy[p], over the windows p whose winner is q

The taps slide over a second image too, which numbers the pixels. That gives each winner's index, and tells
padding (−1) from a pixel that is −∞. Backward, each pixel visits the windows that hold it, and takes the
gradient of those that name it as their winner.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from zoo.core import arguments
from zoo.core.cases import Cases
from zoo.core.jit import jitted
from zoo.core.registry import F, operator
from zoo.ops.nn.cases import max_pool as cases
from zoo.templates.windows.arguments import Sizes, from_batch, pooling_flops, pooling_window, to_batch
from zoo.templates.windows.geometry import Window, patches
from zoo.templates.windows.pooling import pool_windows


def _pixel_numbers(window: Window) -> Array:
    sizes = [slide.inputs for slide in window]
    return jnp.arange(math.prod(sizes), dtype=jnp.int32).reshape(1, 1, *sizes)


def max_pool_reference(
    n: int,
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: str = "NCHW",
) -> Any:
    x = to_batch(input, n, layout)
    window = pooling_window(x, kernel_size, stride, padding, dilation, ceil_mode)
    values, numbers = patches(x, window, -jnp.inf), patches(_pixel_numbers(window), window, -1)
    first_largest = jnp.argmax((values == values.max(-1, keepdims=True)) & (numbers >= 0), -1)
    last_nan = jnp.where(jnp.isnan(values), jnp.arange(values.shape[-1]), -1).max(-1)
    winner = jnp.where(last_nan >= 0, last_nan, first_largest)[..., None]
    y, indices = (
        from_batch(jnp.take_along_axis(a, winner, -1)[..., 0], input, layout) for a in (values, numbers)
    )
    return (y, indices) if return_indices else y


def _largest(window: Window, x: Array, *, indices: bool) -> list[Array]:
    """Each window's largest element, and then its index if that is wanted."""

    def step(totals: list[Array], _: None, value: Array, number: Any = None) -> list[Array]:
        best, *winner = totals
        wins = (value > best) | (value != value)  # a tie stays with the first, and NaN beats everything
        return [jnp.where(wins, value, best), *(jnp.where(wins | (old < 0), number, old) for old in winner)]

    count = 2 if indices else 1
    return pool_windows(
        step,
        window,
        [(x, -jnp.inf), (_pixel_numbers(window), -1)][:count],
        init=(np.float32(-np.inf), np.int32(-1))[:count],
        dtypes=(x.dtype, jnp.int32)[:count],
        name="max_pool",
    )


def _to_winners(window: Window, dy: Array, indices: Array) -> Array:
    return pool_windows(
        lambda totals, number, dy, winner: [totals[0] + jnp.where(winner == number, dy, 0)],
        window,
        [(dy, 0), (indices, -1)],
        init=[np.float32(0)],
        dtypes=[dy.dtype],
        backward=True,
        per_pixel=_pixel_numbers(window),
        name="max_pool_backward",
    )[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _pool(window: Window, return_indices: bool, x: Array) -> list[Array]:
    return _largest(window, x, indices=return_indices)


def _pool_forward(window: Window, return_indices: bool, x: Array) -> tuple[list[Array], Array]:
    y, indices = _largest(window, x, indices=True)
    return [y, indices] if return_indices else [y], indices


_pool.defvjp(_pool_forward, lambda window, _, indices, dys: (_to_winners(window, dys[0], indices),))


def _max_pool(n: int, input: Array, path: tuple[Any, ...], return_indices: bool, layout: str) -> Any:
    arguments.floats(input=input)
    return_indices = arguments.flag("return_indices", return_indices)
    x = to_batch(input, n, layout)
    window = pooling_window(x, *path)
    results = tuple(from_batch(y, input, layout) for y in _pool(window, return_indices, x))
    return results if return_indices else results[0]


def _declare(n: int, cases: Cases) -> Callable[[F], F]:
    reference = functools.partial(max_pool_reference, n)
    return operator(family="pooling", reference=reference, cases=cases, flops=pooling_flops(n, reference))


@_declare(1, cases.MAX_POOL1D)
@jitted
def max_pool1d(
    input: Float[Array, "*batch channels length"],
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: str = "NCL",
) -> Float[Array, "*batch channels out_length"] | tuple[Array, Int[Array, "..."]]:
    r"""The largest element of each window of a sequence.

    $$y_{i} = \max_{u} x_{si + du - p}$$

    A window that holds NaN gives NaN. On a tie, the first element gets the index and the gradient.

    Args:
        input: [batch, channels, length]. The batch axis may be left out.
        kernel_size: The window's size.
        stride: $s$, the step between windows. By default `kernel_size`.
        padding: $p$, the elements of $-\infty$ at each end. At most half of `kernel_size`.
        dilation: $d$, the step between a window's taps.
        ceil_mode: Keep a last window that hangs over the end.
        return_indices: Also give each winner's index in its channel's flattened [length].
        layout: `"NLC"` if the input and the results have their channels last.

    Returns:
        The maxima, or with `return_indices` the maxima and the indices.

    Differences from PyTorch:
        Indices are int32. A dilated window that holds only padding has the index -1.

    Examples:
        >>> zoo.max_pool1d(jnp.array([[1.0, 5.0, 2.0, 2.0]]), 2, return_indices=True)
        (Array([[5., 2.]], dtype=float32), Array([[1, 2]], dtype=int32))
    """
    return _max_pool(1, input, (kernel_size, stride, padding, dilation, ceil_mode), return_indices, layout)


@_declare(2, cases.MAX_POOL2D)
@jitted
def max_pool2d(
    input: Float[Array, "*batch channels height width"],
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: str = "NCHW",
) -> Float[Array, "*batch channels out_height out_width"] | tuple[Array, Int[Array, "..."]]:
    r"""The largest element of each window of an image.

    $$y_{i,j} = \max_{u,v} x_{si + du - p,\; sj + dv - p}$$

    A window that holds NaN gives NaN. On a tie, the first element gets the index and the gradient.

    Args:
        input: [batch, channels, height, width]. The batch axis may be left out.
        kernel_size: The window's size. One number, or one for each axis; so are the other sizes.
        stride: $s$, the step between windows. By default `kernel_size`.
        padding: $p$, the elements of $-\infty$ at each end. At most half of `kernel_size`.
        dilation: $d$, the step between a window's taps.
        ceil_mode: Keep a last window that hangs over the end.
        return_indices: Also give each winner's index in its channel's flattened [height, width].
        layout: `"NHWC"` if the input and the results have their channels last.

    Returns:
        The maxima, or with `return_indices` the maxima and the indices.

    Differences from PyTorch:
        Indices are int32. A dilated window that holds only padding has the index -1.

    Examples:
        >>> zoo.max_pool2d(jnp.arange(16.0).reshape(1, 4, 4), 2)
        Array([[[ 5.,  7.],
                [13., 15.]]], dtype=float32)
    """
    return _max_pool(2, input, (kernel_size, stride, padding, dilation, ceil_mode), return_indices, layout)


@_declare(3, cases.MAX_POOL3D)
@jitted
def max_pool3d(
    input: Float[Array, "*batch channels depth height width"],
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: str = "NCDHW",
) -> Float[Array, "*batch channels out_depth out_height out_width"] | tuple[Array, Int[Array, "..."]]:
    r"""The largest element of each window of a volume.

    $$y_{i,j,k} = \max_{u,v,w} x_{si + du - p,\; sj + dv - p,\; sk + dw - p}$$

    A window that holds NaN gives NaN. On a tie, the first element gets the index and the gradient.

    Args:
        input: [batch, channels, depth, height, width]. The batch axis may be left out.
        kernel_size: The window's size. One number, or one for each axis; so are the other sizes.
        stride: $s$, the step between windows. By default `kernel_size`.
        padding: $p$, the elements of $-\infty$ at each end. At most half of `kernel_size`.
        dilation: $d$, the step between a window's taps.
        ceil_mode: Keep a last window that hangs over the end.
        return_indices: Also give each winner's index in its channel's flattened [depth, height, width].
        layout: `"NDHWC"` if the input and the results have their channels last.

    Returns:
        The maxima, or with `return_indices` the maxima and the indices.

    Differences from PyTorch:
        Indices are int32. A dilated window that holds only padding has the index -1.

    Examples:
        >>> zoo.max_pool3d(jnp.arange(16.0).reshape(1, 2, 2, 4), 2)
        Array([[[[13., 15.]]]], dtype=float32)
    """
    return _max_pool(3, input, (kernel_size, stride, padding, dilation, ceil_mode), return_indices, layout)
