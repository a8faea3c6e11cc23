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
from jax import Array
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.cases import Cases
from zoo.core.compiled import compiled
from zoo.core.launch import Ids, Refs
from zoo.core.registry import F, operator
from zoo.core.target import Target, per_target
from zoo.core.tiles import store, widen
from zoo.ops.nn.cases import avg_pool as cases
from zoo.templates.window import Side, Window, patches
from zoo.templates.window_arguments import Sizes, from_batch, pooling_flops, pooling_sides, to_batch
from zoo.templates.window_batches import mapped_over_images
from zoo.templates.window_sweep import Source, channel_by_channel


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
    sides = pooling_sides(x, kernel_size, stride, padding, 1, ceil_mode)
    counted = jnp.pad(
        jnp.ones((1, 1, *x.shape[2:]), x.dtype),
        [(0, 0), (0, 0), *((side.padding, side.padding) for side in sides)],
        constant_values=int(count_include_pad),
    )
    counts = patches(counted, pooling_sides(counted, kernel_size, stride, 0, 1, ceil_mode)).sum(-1)
    counts = counts[(..., *(slice(side.outputs) for side in sides))]
    return from_batch(patches(x, sides).sum(-1) / (divisor_override or counts), input, layout)


def _divisors(window: Window, count_include_pad: bool, divisor_override: int | None) -> Array:
    """Each window's divisor, as a batch of images with one channel."""

    def along(side: Side) -> Array:
        margin = side.padding if count_include_pad else 0
        start = jnp.arange(side.outputs, dtype=jnp.int32) * side.stride - side.padding
        return jnp.minimum(start + side.taps, side.inputs + margin) - jnp.maximum(start, -margin)

    if divisor_override:
        return window.for_each_image(jnp.full(window.each("outputs"), divisor_override, jnp.float32))
    counts = functools.reduce(jnp.multiply, jnp.ix_(*map(along, window.sides)))
    return window.for_each_image(counts.astype(jnp.float32))


@per_target
@mapped_over_images
def _average(target: Target, window: Window, x: Array, divisors: Array) -> Array:
    sweep, rows = channel_by_channel(target, window, x.shape[1])
    (y,) = sweep.fold(
        lambda: jnp.zeros((rows.tile, sweep.positions.tile), jnp.float32),
        lambda ids, refs, total: sum(map(widen, refs.x), total),
        lambda ids, refs, total: store(refs.y, total / refs.divisor[...]),
        name="avg_pool",
        grid=(rows.count,),
        sources={"x": Source(sweep.to_line(x), (rows.tile,), lambda c, *_: (c,))},
        inputs={"divisor": sweep.tiles(sweep.window.outputs_to_line(divisors, 1)[None], 1)},
        outputs={"y": sweep.tiles(sweep.result(rows.size, dtype=x.dtype), rows.tile)},
    )
    return sweep.to_images(y)


@per_target
@mapped_over_images
def _share_out(target: Target, window: Window, dy: Array, divisors: Array) -> Array:
    sweep, rows = channel_by_channel(target, window, dy.shape[1], backward=True)

    def step(ids: Ids, refs: Refs, total: Array) -> Array:
        return sum((widen(gradient) / n for gradient, n in zip(refs.dy, refs.divisor, strict=True)), total)

    (dx,) = sweep.fold(
        lambda: jnp.zeros((rows.tile, sweep.positions.tile), jnp.float32),
        step,
        lambda ids, refs, total: store(refs.dx, total),
        name="avg_pool_backward",
        grid=(rows.count,),
        sources={
            "dy": Source(sweep.to_line(dy), (rows.tile,), lambda c, *_: (c,)),
            "divisor": Source(sweep.to_line(divisors, 1), (1,), lambda *_: (0,), 1),
        },
        inputs={},
        outputs={"dx": sweep.tiles(sweep.result(rows.size, dtype=dy.dtype), rows.tile)},
    )
    return sweep.to_images(dx)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _pool(window: Window, counting: tuple[bool, int | None], x: Array) -> Array:
    return _average(window, x, _divisors(window, *counting))


_pool.defvjp(
    lambda *args: (_pool(*args), None),
    lambda window, counting, _, dy: (_share_out(window, dy, _divisors(window, *counting)),),
)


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
    window = Window(len(x), pooling_sides(x, *path))
    counting = arguments.flag("count_include_pad", count_include_pad), divisor_override
    return from_batch(_pool(window, counting, x), input, layout)


def _declare(n: int, cases: Cases) -> Callable[[F], F]:
    reference = functools.partial(avg_pool_reference, n)
    return operator(family="pooling", reference=reference, cases=cases, flops=pooling_flops(n, reference))


@_declare(1, cases.AVG_POOL1D)
@compiled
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
        input: [batch, channels, length]. The batch side may be left out.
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
@compiled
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
        input: [batch, channels, height, width]. The batch side may be left out.
        kernel_size: The window's size. One number, or one for each side; so are the other sizes.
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
@compiled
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
        input: [batch, channels, depth, height, width]. The batch side may be left out.
        kernel_size: The window's size. One number, or one for each side; so are the other sizes.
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
