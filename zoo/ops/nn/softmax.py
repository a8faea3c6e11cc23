"""Softmax and its logarithm.

    softmax       y = exp(x − max x) / Σ exp(x − max x)        dx = y (dy − Σ y dy)
    log_softmax   y = x − max x − log Σ exp(x − max x)         dx = dy − softmax(x) Σ dy

Subtracting the row's maximum changes nothing in exact arithmetic, and keeps exp from overflowing.

If a tile can hold whole rows, one kernel reads each row once and writes it once. On a CPU that is up to 2¹⁸
elements, and rows of 4,096 go 8 to a tile. A longer row is read twice. The first kernel is an *online*
softmax: it walks along the row with a running maximum and a running sum, and corrects the sum whenever the
maximum rises. The second kernel normalizes. The backward kernels are bodies on the row template.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Bool, Float

from zoo.core import arguments
from zoo.core.call import pallas_call, tiled
from zoo.core.jit import jitted
from zoo.core.operands import like, reduced_shape
from zoo.core.registry import operator, per_element
from zoo.core.target import Target
from zoo.core.tiles import Axis, Parts, load, store
from zoo.ops.nn.cases import softmax as cases
from zoo.templates.broadcasting import Layout, broadcast_spec, for_each_matrix
from zoo.templates.rows import Row, map_rows


def softmax_reference(
    input: Array,
    dim: int | None = None,
    dtype: Any = None,
    *,
    axis: int | None = None,
    mask: Array | None = None,
) -> Array:
    return jax.nn.softmax(jnp.atleast_1d(input), _chosen_dim(input, dim, axis), where=mask).reshape(
        input.shape
    )


def _scores(x_ref: Any, mask_ref: Any) -> Array:
    """A tile in float32, with -inf wherever a mask hides it."""
    return load(x_ref) if mask_ref is None else jnp.where(load(mask_ref) != 0, load(x_ref), -jnp.inf)


def _store_result(y_ref: Any, mask_ref: Any, shifted: Array, e: Array, total: Array, log: bool) -> None:
    """From x − max x, its exponential, and the row's sum of those."""
    y = shifted - jnp.log(total) if log else e * (1 / total)
    store(y_ref, y if mask_ref is None else jnp.where(load(mask_ref) != 0, y, 0))


@tiled
def _normalize(target: Target, x: Array, mask: Array | None, dim: int, *, log: bool, name: str) -> Array:
    """Softmax, or its logarithm, of a stack of matrices: along their rows if `dim` is 1, or else down."""
    rows, columns = target.tiles(
        {"rows": x.shape[-2], "columns": x.shape[-1]},
        cpu=(1, 2**15),
        tpu=(8, 2**14),
        gpu=(1, 2**12),
        stretch=True,  # shorter rows go several to a tile
        whole=["columns" if dim == 1 else "rows"],  # and a longer one is cut only if the chip cannot hold it
    )
    along, across = (columns, rows) if dim == 1 else (rows, columns)
    tile = (rows.tile, columns.tile)
    tiles = pl.BlockSpec(tile, lambda i, j: (i, j))
    mask_tiles = None if mask is None else broadcast_spec(mask, tile, lambda i, j: (i, j))
    launch = functools.partial(
        pallas_call,
        out_shape=ShapeDtypeStruct(x.shape[-2:], x.dtype),
        name=name,
        grid=(rows.count, columns.count),
        out_specs=tiles,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
    )

    def softmax_kernel(x_ref: Any, mask_ref: Any, y_ref: Any) -> None:
        x = along.mask(_scores(x_ref, mask_ref), index=0, dim=dim, fill=-jnp.inf)  # a GPU pads a row to 2ⁿ
        shifted = x - x.max(axis=dim, keepdims=True)
        e = jnp.exp(shifted)
        _store_result(y_ref, mask_ref, shifted, e, e.sum(axis=dim, keepdims=True), log)

    if along.count == 1:  # `for_each_matrix` adds the stack's axes to the grid
        return for_each_matrix(launch(softmax_kernel, in_specs=[tiles, mask_tiles]), x, mask)

    # A few long rows would keep only a few cores busy, so each row may be split into parts.
    parts = target.parts(
        along.count, programs=math.prod(x.shape[:-2]) * across.count, elements=math.prod(tile)
    )

    def normalize_kernel(x_ref: Any, mask_ref: Any, peaks_ref: Any, totals_ref: Any, y_ref: Any) -> None:
        peak = peaks_ref[...].max(axis=0)  # of all the parts
        total = (totals_ref[...] * jnp.exp(peaks_ref[...] - peak)).sum(axis=0)
        shifted = _scores(x_ref, mask_ref) - peak
        _store_result(y_ref, mask_ref, shifted, jnp.exp(shifted), total, log)

    def long_rows(x: Array, mask: Array | None) -> Array:
        peaks, totals = _online_softmax(x, mask, (rows, columns), dim, parts, f"{name}_statistics")
        all_parts = broadcast_spec(peaks, (parts.count, *tile), lambda i, j: (0, i, j))
        return launch(normalize_kernel, in_specs=[tiles, mask_tiles, all_parts, all_parts])(
            x, mask, peaks, totals
        )

    return for_each_matrix(long_rows, x, mask)


def _online_softmax(
    x: Array, mask: Array | None, axes: tuple[Axis, Axis], dim: int, parts: Parts, name: str
) -> tuple[Array, Array]:
    """For each part of each row of a matrix: its maximum (`peak`), and Σ exp(x − peak) (`total`)."""
    along, across, tile = axes[dim], axes[1 - dim], [axis.tile for axis in axes]

    def online_kernel(x_ref: Any, mask_ref: Any, peak_ref: Any, total_ref: Any) -> None:
        part, step = pl.program_id(1), pl.program_id(2)

        @pl.when(step == 0)
        def _() -> None:
            # The lowest finite number, because a tile of nothing but -inf would lead to -inf − -inf, a NaN.
            peak_ref[...] = jnp.full_like(peak_ref, jnp.finfo(jnp.float32).min)
            total_ref[...] = jnp.zeros_like(total_ref)

        @pl.when(parts.has(part, step))
        def _() -> None:
            x = along.mask(_scores(x_ref, mask_ref), parts.index(part, step), dim, -jnp.inf)
            peak = jnp.maximum(peak_ref[...], x.max(axis=dim, keepdims=True))
            shrink = jnp.exp(peak_ref[...] - peak)
            total_ref[...] = total_ref[...] * shrink + jnp.exp(x - peak).sum(axis=dim, keepdims=True)
            peak_ref[...] = peak

    def tile_index(i: Any, part: Any, step: Any) -> tuple[Any, Any]:
        return (i, parts.index(part, step)) if dim == 1 else (parts.index(part, step), i)

    statistic = ShapeDtypeStruct((parts.count, *reduced_shape(x.shape, [dim])), jnp.float32)
    block = (None, *reduced_shape(tile, [dim]))
    per_row = pl.BlockSpec(block, lambda i, part, step: (part, i, 0) if dim == 1 else (part, 0, i))
    return pallas_call(
        online_kernel,
        [statistic, statistic],
        name=name,
        grid=(across.count, parts.count, parts.steps),
        in_specs=[
            pl.BlockSpec(tile, tile_index),
            None if mask is None else broadcast_spec(mask, tile, tile_index),
        ],
        out_specs=[per_row, per_row],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
    )(x, mask)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _softmax(dim: int, log: bool, x: Array, mask: Array | None) -> Array:
    """Merge the axes before `dim`, and those after it, so that it is one of the last two."""
    if x.size == 0:
        return x
    mask = None if mask is None else lax.broadcast_to_rank(mask, x.ndim)
    if mask is not None and math.prod(mask.shape[dim + 1 :]) > 1:  # those axes merge only if it has them all
        mask = jnp.broadcast_to(mask, mask.shape[: dim + 1] + x.shape[dim + 1 :])
    layout = Layout.of([x] if mask is None else [x, mask], [dim])
    (merged_dim,), name = layout.reduced_in_tile, "log_softmax" if log else "softmax"
    return _normalize(*jax.tree.map(layout.merge, (x, mask)), merged_dim, log=log, name=name).reshape(x.shape)


def _softmax_saving(dim: int, log: bool, x: Array, mask: Array | None) -> tuple[Array, list[Array]]:
    # The backward pass needs the probabilities to float32's precision. If y is not that, it starts from x.
    y = _softmax(dim, log, x, mask)
    return y, [y] if y.dtype == jnp.float32 and not log else jax.tree.leaves([x, mask])


def _softmax_backward(dim: int, log: bool, saved: list[Array], dy: Array) -> tuple[Array, None]:
    def probabilities(row: Row, x: Array, keep: Array | None = None) -> Array:
        x = x if keep is None else jnp.where(keep, x, -jnp.inf)
        e = jnp.exp(x - row.max(x))
        p = e * (1 / row.sum(e))
        return p if keep is None else jnp.where(keep, p, 0)

    def body(row: Row, dy_tile: Array, *tiles: Array) -> Array:
        p = tiles[0] if dy.dtype == jnp.float32 and not log else probabilities(row, *tiles)
        return dy_tile - p * row.sum(dy_tile) if log else p * (dy_tile - row.sum(p * dy_tile))

    name = "log_softmax_backward" if log else "softmax_backward"
    return map_rows(body, dy, *saved, axes=[dim], outputs=[like(dy)], name=name)[0], None


_softmax.defvjp(_softmax_saving, _softmax_backward)


def _input_and_dim(input: Array, dim: int | None, axis: int | None, dtype: Any) -> tuple[Array, int]:
    if dtype is not None:
        input = jnp.asarray(input).astype(dtype)
    arguments.floats(input=input)
    return input, _chosen_dim(input, dim, axis)


def _chosen_dim(input: Array, dim: int | None, axis: int | None) -> int:
    dim = arguments.dim_or_axis(dim, axis)
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1
        if input.ndim > 2:
            arguments.warn(f"No dim was given, so dim={dim} is used, as in PyTorch. Pass dim.")
    return arguments.dimension(dim, input.ndim)


@operator(family="probability", reference=softmax_reference, cases=cases.SOFTMAX, flops=per_element(5))
@jitted
def softmax(
    input: Float[Array, "*shape"],
    dim: int | None = None,
    dtype: Any = None,
    *,
    axis: int | None = None,
    mask: Bool[Array, "*#shape"] | None = None,
) -> Float[Array, "*shape"]:
    r"""Turn scores into probabilities along one axis.

    $$y_i = \frac{e^{x_i}}{\sum_j e^{x_j}}$$

    Args:
        input: Any shape. A row of nothing but -inf gives NaN.
        dim: The axis that sums to 1. Without it PyTorch's old rule applies, which is the last axis only
            for arrays of one or two axes.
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
    return _softmax(dim, False, jnp.atleast_1d(input), mask).reshape(input.shape)


def log_softmax_reference(
    input: Array, dim: int | None = None, dtype: Any = None, *, axis: int | None = None
) -> Array:
    return jax.nn.log_softmax(jnp.atleast_1d(input), _chosen_dim(input, dim, axis)).reshape(input.shape)


@operator(
    family="probability", reference=log_softmax_reference, cases=cases.LOG_SOFTMAX, flops=per_element(5)
)
@jitted
def log_softmax(
    input: Float[Array, "*shape"], dim: int | None = None, dtype: Any = None, *, axis: int | None = None
) -> Float[Array, "*shape"]:
    r"""The logarithm of softmax, which stays finite where the probability itself would round to 0.

    $$y_i = x_i - \log \sum_j e^{x_j}$$

    Args:
        input: Any shape. A row of nothing but -inf gives NaN.
        dim: The axis whose probabilities sum to 1. Without it PyTorch's old rule applies, which is the
            last axis only for arrays of one or two axes.
        dtype: Convert the input to this type first.
        axis: Another name for `dim`.

    Examples:
        >>> zoo.log_softmax(jnp.array([0.0, -200.0]), dim=-1)
        Array([   0., -200.], dtype=float32)
    """
    input, dim = _input_and_dim(input, dim, axis, dtype)
    return _softmax(dim, True, jnp.atleast_1d(input), None).reshape(input.shape)
