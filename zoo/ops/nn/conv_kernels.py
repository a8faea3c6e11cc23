"""The kernels of convolution.

    y[o, p] = Σ W[o, c, t] x[c, p + shift(t)]           over input channels c and taps t
    dx[c, p] = Σ W[o, c, t] dy[o, p − shift(t)]         over output channels o and taps t
    dW[o, c, t] = Σ dy[o, p] x[c, p + shift(t)]         over positions p

For one tap, each is a matrix product with a shifted tile. That is an *implicit* GEMM: the matrix of all
patches, which has every pixel once for each tap, is never built. The first two differ only in the
direction of the sweep and a transposed weight, so they are one kernel.

In a *depthwise* convolution each group has one channel, and those products would be 1 × 1. Its kernels
fill a tile's rows with groups instead, and multiply element by element.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from zoo.core.launch import Ids, Operand, Refs
from zoo.core.target import Target, per_target
from zoo.core.tiles import Axis, dot, load, store, widen
from zoo.templates.window import Window
from zoo.templates.window_batches import mapped_over_images, sum_over_images
from zoo.templates.window_sweep import LONGEST_RUN, POSITION, STEP, Source, Sweep, channel_by_channel


@per_target
def convolve(
    target: Target, window: Window, x: Array, weight: Array, bias: Array | None, *, backward: bool, name: str
) -> Array:
    """Sweep `weight`, [groups, outputs, inputs, taps], over a batch of images.

    Backward, the images have the weight's output channels and the result has its input channels.
    """
    kernel = _depthwise if _is_depthwise(weight.shape) else _dense
    weight = weight.swapaxes(1, 2) if backward else weight
    return kernel(target, window, x, weight=weight, bias=bias, backward=backward, name=name)


@per_target
def weight_gradient(
    target: Target, window: Window, x: Array, dy: Array, shape: tuple[int, ...], *, name: str
) -> Array:
    """The gradient of a weight of this shape, from the images at the window's inputs and outputs."""
    kernel = _depthwise_weight_gradient if _is_depthwise(shape) else _dense_weight_gradient
    launcher = functools.partial(kernel, target, shape=shape, name=name)
    return sum_over_images(target, launcher, window, x, dy, shape=shape).astype(x.dtype)


def _is_depthwise(shape: tuple[int, ...]) -> bool:
    groups, _, inputs, _ = shape
    return groups > 1 and inputs == 1


def _dense_tiles(
    target: Target, window: Window, outputs: int, inputs: int, dtype: Any, backward: bool = False
) -> tuple[Sweep, Axis, Axis]:
    taps = min(math.prod(window.each("taps")), LONGEST_RUN)  # a CPU multiplies by all of them at once
    on_gpu = (64, 128 // dtype.itemsize, 128)
    want_o, want_c, want_p = target.pick(cpu=(256, 576 // taps, 128), tpu=(256, 256, 1024), gpu=on_gpu)
    sweep = Sweep(target, window, backward=backward, want=want_p)
    return sweep, target.split(outputs, want_o, matrix=True), target.split(inputs, want_c, matrix=True)


def _patch(tiles: list[Array]) -> Array:
    """The tiles of a run of taps as one matrix, [channels × taps, positions], so that one product does."""
    return tiles[0] if len(tiles) == 1 else lax.collapse(jnp.stack(tiles, axis=1), 0, 2)


@mapped_over_images
def _dense(
    target: Target, window: Window, x: Array, *, weight: Array, bias: Array | None, backward: bool, name: str
) -> Array:
    groups, outputs, inputs, _ = weight.shape
    sweep, rows, depth = _dense_tiles(target, window, outputs, inputs, x.dtype, backward)
    lines = sweep.to_line(x)
    lines = lines.reshape(groups, inputs, lines.shape[1])
    # [groups, phases, steps, outputs, inputs × run]
    weight = lax.collapse(sweep.in_visiting_order(weight).transpose(0, 3, 4, 1, 2, 5), 4)
    columns = Axis(inputs * sweep.run, depth.tile * sweep.run)

    def step(ids: Ids, refs: Refs, total: Array) -> Array:
        return total + dot(columns.mask(refs.weight[...], ids[2], 1), _patch(refs.x))

    (y,) = sweep.fold(
        lambda: jnp.zeros((rows.tile, sweep.positions.tile), jnp.float32),
        step,
        _add_bias,
        name=name,
        grid=(groups, rows.count, depth.count),
        over=(2, STEP),
        sources={"x": Source(lines, (None, depth.tile), lambda g, o, c, *_: (g, c))},
        inputs={
            "weight": Operand(
                weight, (None, None, None, rows.tile, columns.tile), lambda g, o, c, f, p, t: (g, f, t, o, c)
            ),
            "bias": None
            if bias is None
            else Operand(bias.reshape(groups, outputs, 1), (None, rows.tile, 1), lambda g, o, *_: (g, o, 0)),
        },
        outputs={
            "y": Operand(
                sweep.result(groups, outputs, dtype=x.dtype),
                (None, None, rows.tile, sweep.positions.tile),
                lambda g, o, c, f, p, t: (f, g, o, p),
            )
        },
    )
    return sweep.to_images(y)


def _add_bias(ids: Ids, refs: Refs, total: Array) -> None:
    store(refs.y, total if refs.bias is None else total + load(refs.bias))


def _real_outputs(sweep: Sweep) -> Operand:
    """1 where the line holds an output, and 0 in its gaps."""
    window = sweep.window
    ones = window.for_each_image(jnp.ones(window.each("outputs"), jnp.int32))
    return Operand(window.outputs_to_line(ones), (1, sweep.positions.tile), lambda *ids: (0, ids[POSITION]))


def _without_gaps(sweep: Sweep, ids: Ids, refs: Refs, tile: Array) -> Array:
    """A gap's gradient is 0, but its window holds real pixels, and 0 × NaN would spoil a sum."""
    is_real = sweep.positions.mask(refs.real[...], ids[POSITION], 1) > 0
    return jnp.where(is_real, widen(tile), 0).astype(tile.dtype)


def _dense_weight_gradient(
    target: Target, window: Window, x: Array, dy: Array, shape: tuple[int, ...], name: str
) -> Array:
    groups, outputs, inputs, _ = shape
    sweep, rows, depth = _dense_tiles(target, window, outputs, inputs, x.dtype)
    lines = sweep.to_line(x)
    lines = lines.reshape(groups, inputs, lines.shape[1])
    dy = sweep.window.outputs_to_line(dy).reshape(groups, outputs, sweep.positions.size)
    steps, tile = sweep.taps.shape[1], (depth.tile * sweep.run, rows.tile)

    def step(ids: Ids, refs: Refs, total: Array) -> Array:
        patch = _patch([_without_gaps(sweep, ids, refs, tile) for tile in refs.x])
        return total + dot(patch, sweep.positions.mask(refs.dy[...], ids[POSITION], 1), transpose_b=True)

    result = ShapeDtypeStruct((groups, steps, inputs * sweep.run, outputs), jnp.float32)
    (dw,) = sweep.fold(
        lambda: jnp.zeros(tile, jnp.float32),
        step,
        lambda ids, refs, total: store(refs.dw, total),
        name=name,
        grid=(groups, rows.count, depth.count),
        over=(POSITION,),
        sources={"x": Source(lines, (None, depth.tile), lambda g, o, c, *_: (g, c))},
        inputs={
            "dy": Operand(dy, (None, rows.tile, sweep.positions.tile), lambda g, o, c, f, p, t: (g, o, p)),
            "real": _real_outputs(sweep),
        },
        outputs={"dw": Operand(result, (None, None, *tile), lambda g, o, c, f, p, t: (g, t, c, o))},
    )
    return dw.reshape(groups, steps, inputs, sweep.run, outputs).transpose(0, 4, 2, 1, 3).reshape(shape)


def _groups_as_rows(lines: Array, groups: int) -> Array:
    """[channels, length] to [channels of a group, groups, length]."""
    return lines.reshape(groups, len(lines) // groups, lines.shape[1]).swapaxes(0, 1)


@mapped_over_images
def _depthwise(
    target: Target, window: Window, x: Array, *, weight: Array, bias: Array | None, backward: bool, name: str
) -> Array:
    groups, outputs, inputs, _ = weight.shape
    sweep, rows = channel_by_channel(target, window, groups, backward=backward)
    weight = jnp.moveaxis(
        sweep.in_visiting_order(weight), 0, -2
    )  # [outputs, inputs, phases, steps, groups, run]

    def step(ids: Ids, refs: Refs, total: Array) -> Array:
        columns = jnp.split(load(refs.weight), sweep.run, axis=1) if sweep.run > 1 else [load(refs.weight)]
        return sum((column * widen(tile) for column, tile in zip(columns, refs.x, strict=True)), total)

    (y,) = sweep.fold(
        lambda: jnp.zeros((rows.tile, sweep.positions.tile), jnp.float32),
        step,
        _add_bias,
        name=name,
        grid=(rows.count, outputs, inputs),
        over=(2, STEP),
        sources={
            "x": Source(
                _groups_as_rows(sweep.to_line(x), groups), (None, rows.tile), lambda g, o, c, *_: (c, g)
            )
        },
        inputs={
            "weight": Operand(
                weight, (*[None] * 4, rows.tile, sweep.run), lambda g, o, c, f, p, t: (o, c, f, t, g, 0)
            ),
            "bias": None
            if bias is None
            else Operand(
                _groups_as_rows(bias[:, None], groups), (None, rows.tile, 1), lambda g, o, *_: (o, g, 0)
            ),
        },
        outputs={
            "y": Operand(
                sweep.result(outputs, groups, dtype=x.dtype),
                (None, None, rows.tile, sweep.positions.tile),
                lambda g, o, c, f, p, t: (f, o, g, p),
            )
        },
    )
    return sweep.to_images(y.swapaxes(1, 2))


def _depthwise_weight_gradient(
    target: Target, window: Window, x: Array, dy: Array, shape: tuple[int, ...], name: str
) -> Array:
    groups, outputs, _, _ = shape
    sweep, rows = channel_by_channel(target, window, groups)
    dy = _groups_as_rows(sweep.window.outputs_to_line(dy), groups)

    def step(ids: Ids, refs: Refs, total: Array) -> Array:
        terms = [_without_gaps(sweep, ids, refs, load(refs.dy) * widen(tile)) for tile in refs.x]
        return total + lax.concatenate([term.sum(axis=1, keepdims=True) for term in terms], 1)

    result = ShapeDtypeStruct((outputs, sweep.taps.shape[1], groups, sweep.run), jnp.float32)
    (dw,) = sweep.fold(
        lambda: jnp.zeros((rows.tile, sweep.run), jnp.float32),
        step,
        lambda ids, refs, total: store(refs.dw, total),
        name=name,
        grid=(rows.count, outputs),
        over=(POSITION,),
        sources={"x": Source(sweep.to_line(x), (rows.tile,), lambda g, *_: (g,))},
        inputs={
            "dy": Operand(dy, (None, rows.tile, sweep.positions.tile), lambda g, o, f, p, t: (o, g, p)),
            "real": _real_outputs(sweep),
        },
        outputs={
            "dw": Operand(result, (None, None, rows.tile, sweep.run), lambda g, o, f, p, t: (o, t, g, 0))
        },
    )
    return dw.transpose(2, 0, 1, 3).reshape(shape)
