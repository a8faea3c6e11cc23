"""Average pooling in one, two and three dimensions.

    y[p] = Σ x[p + shift(t)] / n[p]        dx[q] = Σ dy[q − shift(t)] / n[q − shift(t)]

The divisor n is smaller where a window hangs over an edge. It depends on shapes alone, so it is a table
that all channels share. Forward, a finished sum is divided. Backward, each term has a divisor of its own,
so the taps slide over the table too.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.cases import Cases
from zoo.core.jit import jitted
from zoo.core.registry import F, operator
from zoo.ops.nn.cases import avg_pool as cases
from zoo.templates.windows.arguments import Sizes, from_batch, pooling_flops, pooling_window, to_batch
from zoo.templates.windows.geometry import Slide, Window, patches
from zoo.templates.windows.pooling import pool_windows


def avg_pool_reference(
    n: int,
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    layout: str = "NCHW",
) -> Array:
    x = to_batch(input, n, layout)
    window = pooling_window(x, kernel_size, stride, padding, 1, ceil_mode)
    counted = jnp.pad(
        jnp.ones((1, 1, *x.shape[2:]), x.dtype),
        [(0, 0), (0, 0), *((slide.padding, slide.padding) for slide in window)],
        constant_values=int(count_include_pad),
    )
    counts = patches(counted, pooling_window(counted, kernel_size, stride, 0, 1, ceil_mode)).sum(-1)
    counts = counts[(..., *(slice(slide.outputs) for slide in window))]
    return from_batch(patches(x, window).sum(-1) / (divisor_override or counts), input, layout)


def _divisors(window: Window, count_include_pad: bool, divisor_override: int | None) -> Array:
    """Each window's divisor, as one image with one channel."""

    def along(slide: Slide) -> Array:
        margin = slide.padding if count_include_pad else 0
        start = jnp.arange(slide.outputs, dtype=jnp.int32) * slide.stride - slide.padding
        return jnp.minimum(start + slide.taps, slide.inputs + margin) - jnp.maximum(start, -margin)

    counts = functools.reduce(jnp.multiply, jnp.ix_(*map(along, window))).astype(jnp.float32)[None, None]
    return jnp.full_like(counts, divisor_override) if divisor_override else counts


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _pool(window: Window, counting: tuple[bool, int | None], x: Array) -> Array:
    return pool_windows(
        lambda totals, divisor, x: [totals[0] + x],
        window,
        [(x, 0)],
        init=[np.float32(0)],
        dtypes=[x.dtype],
        per_pixel=_divisors(window, *counting),
        finish=lambda totals, divisor: [totals[0] / divisor],
        name="avg_pool",
    )[0]


def _pool_backward(window: Window, counting: tuple[bool, int | None], _: None, dy: Array) -> tuple[Array]:
    (dx,) = pool_windows(
        lambda totals, _, dy, divisor: [totals[0] + dy / divisor],
        window,
        [(dy, 0), (_divisors(window, *counting), 1)],
        init=[np.float32(0)],
        dtypes=[dy.dtype],
        backward=True,
        name="avg_pool_backward",
    )
    return (dx,)


_pool.defvjp(lambda *args: (_pool(*args), None), _pool_backward)


def _avg_pool(
    n: int,
    input: Array,
    path: tuple[Any, ...],
    count_include_pad: bool,
    divisor_override: int | None,
    layout: str,
) -> Array:
    arguments.floats(input=input)
    if divisor_override is not None and arguments.whole_number("divisor_override", divisor_override) == 0:
        raise ValueError("divisor_override must not be 0. Pass None to divide by each window's size.")
    x = to_batch(input, n, layout)
    window = pooling_window(x, *path)
    counting = arguments.flag("count_include_pad", count_include_pad), divisor_override
    return from_batch(_pool(window, counting, x), input, layout)


def _declare(n: int, cases: Cases) -> Callable[[F], F]:
    reference = functools.partial(avg_pool_reference, n)
    return operator(family="pooling", reference=reference, cases=cases, flops=pooling_flops(n, reference))


@_declare(1, cases.AVG_POOL1D)
@jitted
def avg_pool1d(
    input: Float[Array, "*batch channels length"],
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    layout: str = "NCL",
) -> Float[Array, "*batch channels out_length"]:
    r"""The mean of each window of a sequence.

    $$y_{i} = \frac{1}{n} \sum_{u} x_{si + u - p}$$

    Args:
        input: [batch, channels, length]. The batch axis may be left out.
        kernel_size: The window's size.
        stride: $s$, the step between windows. By default `kernel_size`.
        padding: $p$, the zeros at each end. At most half of `kernel_size`.
        ceil_mode: Keep a last window that hangs over the end. What hangs beyond the padding never counts.
        count_include_pad: Whether the padding counts in $n$, the window's number of elements.
        layout: `"NLC"` if the input and the result have their channels last.

    Returns:
        The means, in the input's layout.

    Examples:
        >>> zoo.avg_pool1d(jnp.array([[1.0, 3.0, 5.0, 7.0, 9.0]]), 2, ceil_mode=True)
        Array([[2., 6., 9.]], dtype=float32)
    """
    path = (kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(1, input, path, count_include_pad, None, layout)


@_declare(2, cases.AVG_POOL2D)
@jitted
def avg_pool2d(
    input: Float[Array, "*batch channels height width"],
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    layout: str = "NCHW",
) -> Float[Array, "*batch channels out_height out_width"]:
    r"""The mean of each window of an image.

    $$y_{i,j} = \frac{1}{n} \sum_{u,v} x_{si + u - p,\; sj + v - p}$$

    Args:
        input: [batch, channels, height, width]. The batch axis may be left out.
        kernel_size: The window's size. One number, or one for each axis; so are the other sizes.
        stride: $s$, the step between windows. By default `kernel_size`.
        padding: $p$, the zeros at each end. At most half of `kernel_size`.
        ceil_mode: Keep a last window that hangs over the end. What hangs beyond the padding never counts.
        count_include_pad: Whether the padding counts in $n$, the window's number of elements.
        divisor_override: Use this for $n$ in every window.
        layout: `"NHWC"` if the input and the result have their channels last.

    Returns:
        The means, in the input's layout.

    Examples:
        >>> zoo.avg_pool2d(jnp.arange(16.0).reshape(1, 4, 4), 2)
        Array([[[ 2.5,  4.5],
                [10.5, 12.5]]], dtype=float32)
    """
    path = (kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(2, input, path, count_include_pad, divisor_override, layout)


@_declare(3, cases.AVG_POOL3D)
@jitted
def avg_pool3d(
    input: Float[Array, "*batch channels depth height width"],
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    layout: str = "NCDHW",
) -> Float[Array, "*batch channels out_depth out_height out_width"]:
    r"""The mean of each window of a volume.

    $$y_{i,j,k} = \frac{1}{n} \sum_{u,v,w} x_{si + u - p,\; sj + v - p,\; sk + w - p}$$

    Args:
        input: [batch, channels, depth, height, width]. The batch axis may be left out.
        kernel_size: The window's size. One number, or one for each axis; so are the other sizes.
        stride: $s$, the step between windows. By default `kernel_size`.
        padding: $p$, the zeros at each end. At most half of `kernel_size`.
        ceil_mode: Keep a last window that hangs over the end. What hangs beyond the padding never counts.
        count_include_pad: Whether the padding counts in $n$, the window's number of elements.
        divisor_override: Use this for $n$ in every window.
        layout: `"NDHWC"` if the input and the result have their channels last.

    Returns:
        The means, in the input's layout.

    Differences from PyTorch:
        The window may be larger than the input if it fits with the padding, as in one and two dimensions.

    Examples:
        >>> zoo.avg_pool3d(jnp.arange(16.0).reshape(1, 2, 2, 4), 2)
        Array([[[[6.5, 8.5]]]], dtype=float32)
    """
    path = (kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(3, input, path, count_include_pad, divisor_override, layout)
