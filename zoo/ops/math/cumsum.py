"""Cumulative sum.

    y[i] = x[0] + … + x[i]        dx[i] = dy[i] + … + dy[n − 1]

Inside a tile, the running sums are a product with a triangle of ones, which every target does quickly.
The tiles of a row are visited in order, and a float32 accumulator holds the total of those before. The
gradient is the same scan from the other end.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.call import pallas_call, tiled
from zoo.core.jit import jitted
from zoo.core.operands import like, reduced_shape
from zoo.core.registry import operator, per_element
from zoo.core.target import Target
from zoo.core.tiles import dot, load, store
from zoo.ops.math.cases import cumsum as cases
from zoo.ops.math.reductions import as_floats


def cumsum_reference(
    input: Array, dim: int | None = None, *, dtype: Any = None, axis: int | None = None
) -> Array:
    return jnp.cumsum(jnp.atleast_1d(input), axis=axis if dim is None else dim).reshape(input.shape)


def _scan_tile(x: Array, dim: int, reverse: bool) -> Array:
    """The running sums along one axis of a tile."""

    def turn(shape: tuple[int, ...], along: int) -> Array:
        """When the scan reaches each element."""
        position = lax.broadcasted_iota(jnp.int32, shape, along)
        return -position if reverse else position

    square = (x.shape[dim],) * 2
    triangle = (turn(square, 1 - dim) <= turn(square, dim)).astype(jnp.float32)
    # The triangle's zeros would carry an infinity or a NaN to the elements before it, as 0 × inf is NaN.
    finite = jnp.where(jnp.abs(x) < jnp.inf, x, 0)
    with jax.default_matmul_precision("highest"):  # this is a sum, so no bit of it may be rounded away
        sums = dot(finite, triangle) if dim == 1 else dot(triangle, finite)

    # So infinities are added afterwards, from the first of each sign on. A NaN counts as one of each.
    now = turn(x.shape, dim)
    for infinity in (jnp.inf, -jnp.inf):
        first = jnp.where((x == infinity) | jnp.isnan(x), now, x.shape[dim]).min(axis=dim, keepdims=True)
        sums = jnp.where(now >= first, sums + infinity, sums)
    return sums


@tiled
def _scan(target: Target, x: Array, axis: int, reverse: bool) -> Array:
    before, length, after = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    # A stack of matrices. The scan runs along their rows if the axis is the last, or else down columns.
    dim = 1 if after == 1 else 0
    stack = x.reshape((1, before, length) if dim == 1 else (before, length, after))
    along, across = target.tiles(
        {"along": length, "across": stack.shape[2 - dim]},
        cpu=(64, 512),
        tpu=(256, 256),
        gpu=(32, 32),
        matrix=True,
    )
    tile = (across.tile, along.tile) if dim == 1 else (along.tile, across.tile)

    def visited(t: Array) -> Array:
        return along.count - 1 - t if reverse else t

    def cumsum_kernel(x_ref: Any, y_ref: Any, total_ref: Any) -> None:
        t = pl.program_id(2)

        @pl.when(t == 0)
        def _() -> None:
            total_ref[...] = jnp.zeros_like(total_ref)

        x = along.mask(load(x_ref), visited(t), dim)
        store(y_ref, total_ref[...] + _scan_tile(x, dim, reverse))
        total_ref[...] += x.sum(axis=dim, keepdims=True)

    tiles = pl.BlockSpec(
        (None, *tile), lambda s, a, t: (s, a, visited(t)) if dim == 1 else (s, visited(t), a)
    )
    return pallas_call(
        cumsum_kernel,
        like(stack),
        name="cumsum_backward" if reverse else "cumsum",
        grid=(len(stack), across.count, along.count),
        in_specs=[tiles],
        out_specs=tiles,
        scratch_shapes=[pltpu.VMEM(reduced_shape(tile, [dim]), jnp.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
    )(stack).reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _cumsum(axis: int, reverse: bool, x: Array) -> Array:
    return _scan(x, axis, reverse)


_cumsum.defvjp(
    lambda *args: (_cumsum(*args), None), lambda axis, reverse, _, dy: (_cumsum(axis, not reverse, dy),)
)


@operator(family="maths", reference=cumsum_reference, cases=cases.CUMSUM, flops=per_element(1))
@jitted
def cumsum(
    input: Float[Array, "*shape"], dim: int | None = None, *, dtype: Any = None, axis: int | None = None
) -> Float[Array, "*shape"]:
    r"""Give the running sums along one axis.

    $$y_i = \sum_{j \le i} x_j$$

    Args:
        input: Any shape. An infinity or a NaN affects only the sums from its own place on.
        dim: The axis to sum along. Either this or `axis` is needed.
        dtype: Convert the input to this type first.
        axis: Another name for `dim`.

    Differences from PyTorch:
        Integers and booleans need a floating-point `dtype`.

    Examples:
        >>> zoo.cumsum(jnp.array([1.0, 2.0, 3.0]), dim=0)
        Array([1., 3., 6.], dtype=float32)
    """
    input = as_floats(input, dtype)
    dim = arguments.dim_or_axis(dim, axis)
    if dim is None:
        raise TypeError("cumsum needs the axis to sum along, but got no dim. For the last axis, pass dim=-1.")
    dim = arguments.dimension(dim, input.ndim)
    return input if input.size <= 1 else _cumsum(dim, False, input)
