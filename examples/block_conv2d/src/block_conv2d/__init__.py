"""Block-wise convolution, channels last.

The image is cut into square blocks, and each is convolved as if it were an image of its own, with zeros around
it. No block needs a pixel of another, so tiles need no halo from their neighbours. Within one block,

    y[r, c] = Σ x[r + i, c + j] W[i, j]        dW[i, j] = Σ x[r + i, c + j]ᵀ dy[r, c]

where x is the block with its border of zeros, and each W[i, j] is a matrix from input to output channels. So
each tap (i, j) is one matrix product. dx is the same convolution of dy, with the taps reversed and transposed.
"""

import functools
import numbers

import jax
import jax.numpy as jnp
import numpy as np
import zoo
from jax.experimental import pallas as pl

from .cases import CASES

__all__ = ["block_conv2d"]


def _to_blocks(images, size):
    """[N, H, W, C] to [blocks, size, size, C]. Zeros fill the blocks that hang over the image's edge."""
    n, height, width, channels = images.shape
    down, across = pl.cdiv(height, size), pl.cdiv(width, size)
    images = _padded(images, (n, down * size, across * size, channels))
    blocks = images.reshape(n, down, size, across, size, channels).swapaxes(2, 3)
    return blocks.reshape(n * down * across, size, size, channels)


def _to_images(blocks, n, height, width):
    _, size, _, channels = blocks.shape
    down, across = pl.cdiv(height, size), pl.cdiv(width, size)
    images = blocks.reshape(n, down, across, size, size, channels).swapaxes(2, 3)
    return images.reshape(n, down * size, across * size, channels)[:, :height, :width]


def _padded(x, shape, before=(0, 0, 0, 0)):
    return jnp.pad(x, [(b, n - b - size) for b, n, size in zip(before, shape, x.shape, strict=True)])


def _reference(input, weight, block_size=8):
    blocks = _to_blocks(input, block_size)
    y = jax.lax.conv_general_dilated(
        blocks, weight, (1, 1), "SAME", dimension_numbers=("NHWC", "OIHW", "NHWC")
    )
    return _to_images(y, *input.shape[:3])


def _pixels(ref, edge, i=0, j=0):
    """The blocks of a tile, shifted by a tap, as a matrix [pixels, channels]. Slicing the ref suits a GPU."""
    return ref[:, i : i + edge, j : j + edge, :].astype(jnp.float32).reshape(-1, ref.shape[-1])


def _forward_kernel(x_ref, w_ref, y_ref):
    total = sum(
        jnp.dot(_pixels(x_ref, y_ref.shape[1], i, j), w_ref[i, j].astype(jnp.float32))
        for i, j in np.ndindex(w_ref.shape[:2])
    )
    y_ref[...] = total.reshape(y_ref.shape).astype(y_ref.dtype)


def _weight_gradient_kernel(x_ref, dy_ref, dw_ref):
    edge = dy_ref.shape[1]
    dy = _pixels(dy_ref, edge)
    for i, j in np.ndindex(dw_ref.shape[:2]):
        dw_ref[i, j] = jax.lax.dot_general(_pixels(x_ref, edge, i, j), dy, (((0,), (0,)), ((), ())))


class _Tiling:
    """The grid is (groups of blocks, tiles of output channels). A tile has all the input channels."""

    def __init__(self, target, x, taps, outputs):
        count, size, _, inputs = x.shape
        # A TPU joins the rows of a block cheaply if they are a multiple of 8 long. A GPU needs 16 pixels.
        self.edge = target.whole(size + -size % target.pick(cpu=1, tpu=8, gpu=4)).tile
        pixels = self.edge**2
        (self.blocks,) = target.tiles(
            {"blocks": count}, cpu=(1024 // pixels,), tpu=(512 // pixels,), gpu=(64 // pixels,)
        )
        self.ins = target.whole(inputs, matrix=True)
        (self.outs,) = target.tiles({"outputs": outputs}, cpu=(128,), tpu=(128,), gpu=(32,), matrix=True)
        self.grid = (self.blocks.count, self.outs.count)

        # Every array is padded with zeros to whole tiles, so that no kernel needs a mask.
        count, outputs = self.blocks.count * self.blocks.tile, self.outs.count * self.outs.tile
        bordered = (self.edge + taps[0] - 1, self.edge + taps[1] - 1, self.ins.tile)
        self.x = _padded(x, (count, *bordered), (0, taps[0] // 2, taps[1] // 2, 0))
        self.x_spec = pl.BlockSpec((self.blocks.tile, *bordered), lambda b, o: (b, 0, 0, 0))
        self.w_shape, self.w_tile = (*taps, self.ins.tile, outputs), (*taps, self.ins.tile, self.outs.tile)
        self.y_shape = (count, self.edge, self.edge, outputs)
        y_tile = (self.blocks.tile, self.edge, self.edge, self.outs.tile)
        self.y_spec = pl.BlockSpec(y_tile, lambda b, o: (b, 0, 0, o))


@zoo.tiled
def _convolve(target, x, w, *, name):
    """Blocks [blocks, size, size, in] with taps [height, width, in, out]."""
    t = _Tiling(target, x, w.shape[:2], w.shape[3])
    y = zoo.pallas_call(
        _forward_kernel,
        jax.ShapeDtypeStruct(t.y_shape, x.dtype),
        grid=t.grid,
        in_specs=[t.x_spec, pl.BlockSpec(t.w_tile, lambda b, o: (0, 0, 0, o))],
        out_specs=t.y_spec,
        name=name,
    )(t.x, _padded(w, t.w_shape))
    return y[: len(x), : x.shape[1], : x.shape[2], : w.shape[3]]


@zoo.tiled
def _weight_gradient(target, x, dy, taps):
    """Each group of blocks writes a sum of its own. Groups that shared one could not run side by side."""
    t = _Tiling(target, x, taps, dy.shape[3])
    sums = zoo.pallas_call(
        _weight_gradient_kernel,
        jax.ShapeDtypeStruct((t.blocks.count, *t.w_shape), jnp.float32),
        grid=t.grid,
        in_specs=[t.x_spec, t.y_spec],
        out_specs=pl.BlockSpec((None, *t.w_tile), lambda b, o: (b, 0, 0, 0, o)),
        name="block_conv2d_backward_weight",
    )(t.x, _padded(dy, t.y_shape))
    return zoo.sum(sums, dim=0)[..., : x.shape[3], : dy.shape[3]].astype(x.dtype)


@jax.custom_vjp
def _forward(x, w):
    return _convolve(x, w, name="block_conv2d")


def _backward(saved, dy):
    x, w = saved
    dx = _convolve(dy, w[::-1, ::-1].swapaxes(2, 3), name="block_conv2d_backward_input")
    return dx, _weight_gradient(x, dy, w.shape[:2])


_forward.defvjp(lambda x, w: (_forward(x, w), (x, w)), _backward)


def _flops(input, weight, block_size=8):
    return 2 * int(np.prod(input.shape[:3])) * weight.size


@zoo.operator(family="convolution", reference=_reference, cases=CASES, flops=_flops)
@functools.partial(jax.jit, static_argnames="block_size")
def block_conv2d(input, weight, block_size=8):
    """Convolve each square block of an image on its own, with zeros beyond the block's edge.

    Args:
        input: [N, H, W, in], in float32, bfloat16 or float16.
        weight: [out, in, height, width], as for `zoo.conv2d`, with an odd height and width.
        block_size: The side of a block. Those at the bottom and right may be cut short by the image's edge.

    Returns:
        [N, H, W, out].
    """
    if input.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16) or weight.dtype != input.dtype:
        raise TypeError(
            "input and weight must both be float32, bfloat16 or float16, "
            f"but got {input.dtype} and {weight.dtype}. Convert them with astype."
        )
    if input.ndim != 4 or weight.ndim != 4 or input.shape[3] != weight.shape[1]:
        raise ValueError(
            "block_conv2d needs input [N, H, W, in] and weight [out, in, height, width], "
            f"but got shapes {input.shape} and {weight.shape}."
        )
    if weight.shape[2] % 2 == 0 or weight.shape[3] % 2 == 0:
        raise ValueError(f"The weight's height and width must be odd, but got {weight.shape[2:]}.")
    if not isinstance(block_size, numbers.Integral) or block_size < 1:
        raise ValueError(f"block_size must be a whole number of at least 1, but got {block_size!r}.")
    size = min(block_size, max(1, *input.shape[1:3]))  # a block larger than the image would be mostly zeros
    return _to_images(_forward(_to_blocks(input, size), weight.transpose(2, 3, 1, 0)), *input.shape[:3])
