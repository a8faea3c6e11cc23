"""Lesson 30: your own operator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

import zoo
from lessons.checks import holds_at_most, is_own_kernel, moves_at_most, stand_ins, traced
from lessons.exercises.predictions import computes
from lessons.exercises.trials import agrees, given, normal
from lessons.grading import Challenge, Exercise, Wrong


def needed(share, goal):
    time_left = 1 / goal - (1 - share)
    time_per_rank = share * (2 * 3 * 32) / (9 * 32 * 32)
    rank = int(time_left / time_per_rank)
    return rank if rank >= 1 else None


def layer_kernel(flat_ref, tall_ref, wide_ref, out_ref, *, width):
    length = out_ref.shape[1]
    rows = jnp.concatenate([flat_ref[:, t * width : t * width + length + 2] for t in range(3)])
    middle = tall_ref[...] @ jnp.maximum(rows, 0)
    out = wide_ref[...] @ jnp.concatenate([middle[:, t : t + length] for t in range(3)])
    centre = width + 1
    out_ref[...] = flat_ref[:, centre : centre + length] + out


def _launch_layer(kernel):
    def layer(x, tall, wide):
        images, channels, height, width = x.shape
        size, tile, halo = images * height * width, 128, 128
        flat = jnp.pad(x.swapaxes(0, 1).reshape(channels, size), [(0, 0), (0, -size % tile + halo)])
        weights = [w.swapaxes(0, 1).reshape(w.shape[1], -1) for w in (tall, wide)]
        out = zoo.pallas_call(
            functools.partial(kernel, width=width),
            jax.ShapeDtypeStruct((channels, size), x.dtype),
            grid=(pl.cdiv(size, tile),),
            in_specs=[
                pl.BlockSpec((pl.Element(channels), pl.Element(tile + halo)), lambda i: (0, i * tile)),
                *(pl.BlockSpec(w.shape, lambda i: (0, 0)) for w in weights),
            ],
            out_specs=pl.BlockSpec((channels, tile), lambda i: (0, i)),
        )(flat, *weights)
        return out.reshape(channels, images, height, width).swapaxes(0, 1)[:, :, :-2, :-2]

    return layer


def _layer(x, tall, wide):
    weight = jnp.einsum("rmi,com->oirc", tall, wide)
    return x[:, :, 1:-1, 1:-1] + lax.conv(jax.nn.relu(x), weight, (1, 1), "VALID")


def taps_gradient(d_out, flat, distance):
    (outputs, places), inputs = d_out.shape, len(flat)
    tile, halo = 2048, pl.cdiv(2 * distance, 128) * 128

    def kernel(d_out_ref, flat_ref, out_ref):
        @pl.when(pl.program_id(0) == 0)
        def _():
            out_ref[...] = jnp.zeros(out_ref.shape, out_ref.dtype)

        for t in range(3):
            out_ref[t] += d_out_ref[...] @ flat_ref[:, t * distance : t * distance + tile].T

    more = -places % tile
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((3, outputs, inputs), flat.dtype),
        grid=(pl.cdiv(places, tile),),
        in_specs=[
            pl.BlockSpec((outputs, tile), lambda i: (0, i)),
            pl.BlockSpec((pl.Element(inputs), pl.Element(tile + halo)), lambda i: (0, i * tile)),
        ],
        out_specs=pl.BlockSpec((3, outputs, inputs), lambda i: (0, 0, 0)),
    )(jnp.pad(d_out, [(0, 0), (0, more)]), jnp.pad(flat, [(0, 0), (0, more + halo)]))


def _taps_gradient(d_out, flat, distance):
    padded = jnp.pad(flat, [(0, 0), (0, 2 * distance)])
    return jnp.stack([d_out @ padded[:, t * distance :][:, : flat.shape[1]].T for t in range(3)])


def _sums_taps(places, distance, advice):
    check = agrees(
        functools.partial(_taps_gradient, distance=distance),
        f"{places:,} places and a distance of {distance}",
        lambda: normal((3, places), (5, places)),
        advice,
    )
    return given(check, distance)


def _slow_layer(x, tall, wide):
    images, channels, height, width = x.shape
    size, tile, halo = images * height * width, 1024, 2 * width + 2

    def kernel(flat_ref, tall_ref, wide_ref, out_ref):
        stacked = jnp.concatenate([flat_ref[:, t * width : t * width + tile + 2] for t in range(3)])
        middle = tall_ref[...] @ stacked
        out_ref[...] = wide_ref[...] @ jnp.concatenate([middle[:, t : t + tile] for t in range(3)])

    weights = [w.swapaxes(0, 1).reshape(w.shape[1], -1) for w in (tall, wide)]
    flat = jnp.maximum(x, 0).swapaxes(0, 1).reshape(channels, size)
    out = zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((channels, size), x.dtype),
        grid=(pl.cdiv(size, tile),),
        in_specs=[
            pl.BlockSpec((pl.Element(channels), pl.Element(tile + halo)), lambda i: (0, i * tile)),
            *(pl.BlockSpec(w.shape, lambda i: (0, 0)) for w in weights),
        ],
        out_specs=pl.BlockSpec((channels, tile), lambda i: (0, i)),
    )(jnp.pad(flat, [(0, 0), (0, -size % tile + halo)]), *weights)
    out = out.reshape(channels, images, height, width).swapaxes(0, 1)
    return x[:, :, 1:-1, 1:-1] + out[:, :, :-2, :-2]


def fused_layer(x, tall, wide):
    images, channels, height, width = x.shape
    rows = 4

    def kernel(x_ref, tall_ref, wide_ref, out_ref):
        @pl.loop(0, rows)
        def _(r):
            stacked = jnp.concatenate([x_ref[:, r + t, :] for t in range(3)])
            middle = tall_ref[...] @ jnp.maximum(stacked, 0)
            out = wide_ref[...] @ jnp.concatenate([middle[:, t : t + width - 2] for t in range(3)])
            out_ref[:, r, :] = x_ref[:, r + 1, 1:-1] + out

    strips = pl.cdiv(height - 2, rows)
    beyond = strips * rows + 2 - height  # how far the last strip hangs over the image's edge
    with_halo = (None, pl.Element(channels), pl.Element(rows + 2, (0, beyond)), pl.Element(width))
    weights = [w.swapaxes(0, 1).reshape(w.shape[1], -1) for w in (tall, wide)]
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((images, channels, height - 2, width - 2), x.dtype),
        grid=(images, strips),
        in_specs=[
            pl.BlockSpec(with_halo, lambda n, i: (n, 0, i * rows, 0)),
            *(pl.BlockSpec(w.shape, lambda n, i: (0, 0)) for w in weights),
        ],
        out_specs=pl.BlockSpec((None, channels, rows, width - 2), lambda n, i: (n, 0, i, 0)),
    )(x, *weights)


def _zoo_layer(x, tall, wide):
    middle = zoo.conv2d(zoo.relu(x), tall.transpose(1, 2, 0)[:, :, :, None])
    return x[:, :, 1:-1, 1:-1] + zoo.conv2d(middle, wide.transpose(1, 2, 0)[:, :, None, :])


def input_gradient(x, tall, wide, dy):
    images, channels, height, width = x.shape
    tile = 8

    def kernel(x_ref, tall_ref, wide_ref, dy_ref, dx_ref):
        # With a border of two, dy[:, r + 2, c + 2] belongs to the window that starts at r, c.
        dy = dy_ref[...]
        d_middle = sum(jnp.tensordot(wide_ref[t].T, dy[:, :, 2 - t : 2 - t + width], 1) for t in range(3))
        d_relu = sum(jnp.tensordot(tall_ref[t].T, d_middle[:, 2 - t : 2 - t + tile], 1) for t in range(3))
        dx_ref[...] = jnp.where(x_ref[...] > 0, d_relu, 0) + dy[:, 1:-1, 1:-1]

    strip = pl.BlockSpec((None, channels, tile, width), lambda n, i: (n, 0, i, 0))
    with_halo = (None, pl.Element(channels), pl.Element(tile + 2), pl.Element(width + 2))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(images, pl.cdiv(height, tile)),
        in_specs=[
            strip,
            *(pl.BlockSpec(w.shape, lambda n, i: (0, 0, 0)) for w in (tall, wide)),
            pl.BlockSpec(with_halo, lambda n, i: (n, 0, i * tile, 0)),
        ],
        out_specs=strip,
    )(x, tall, wide, jnp.pad(dy, [(0, 0), (0, 0), (2, 2 + -height % tile), (2, 2)]))


def _input_gradient(x, tall, wide, dy):
    return jax.vjp(_layer, x, tall, wide)[1](dy)[0]


def _shapes(images, channels, height, width, rank):
    """Of x, tall, wide and dy."""
    weights = [(3, rank, channels), (3, channels, rank)]
    return [(images, channels, height, width), *weights, (images, channels, height - 2, width - 2)]


def _trial(count, what, advice, sizes=(1, 3, 6, 12, 2), strength=1, change=np.asarray):
    """Of the layer, which has 3 arguments, or of its gradient, which has 4."""

    def make():
        x, tall, wide, dy = normal(*_shapes(*sizes))
        return [change(x), tall, strength * wide, dy][:count]

    return agrees(_layer if count == 3 else _input_gradient, what, make, advice)


def _traced(answer, shapes):
    """The answer's launches, and its operations outside them."""
    every = traced(answer, shapes)
    launches = [op for op in every if op.primitive.name == "pallas_call"]
    return launches, [op for op in every if op not in launches]


def _is_one_safe_kernel(shapes, answer):
    """A CPU may quietly move a `pl.Element` tile that hangs further over an edge than it declares."""
    if len(launches := _traced(answer, shapes)[0]) != 1:
        raise Wrong(f"Your answer launches {len(launches)} kernels. Do the work in one, which is your own.")
    blocks = zoo.explain(answer, *stand_ins(shapes)).launches[0].blocks
    for spec, block in zip(launches[0].params["grid_mapping"].block_mappings, blocks, strict=False):
        for axis, entry in enumerate(spec.block_shape if block.starts is not None else ()):
            beyond = block.starts[:, axis].max() + block.shape[axis] - block.array_shape[axis]
            if isinstance(entry, pl.Element) and beyond > entry.padding[1]:
                raise Wrong(
                    f"A tile hangs {beyond} over the end of axis {axis}, in shape {block.array_shape}.\n"
                    "Declare how far it hangs over, with `pl.Element(size, (0, beyond))`, or keep it inside."
                )
    return "launches one kernel, and declares any tile that hangs over an edge"


def _nothing_outside(what, free, shapes, advice, answer):
    """The weights are small, and may be rearranged. On images, only the operations in `free` are allowed."""
    large = [op for op in _traced(answer, shapes)[1] if any(x.aval.size > 100_000 for x in op.outvars)]
    if found := [op.primitive.name for op in large if op.primitive.name not in free]:
        raise Wrong(f"Outside your kernel, your answer {what} whole images: {', '.join(found)}.\n{advice}")
    return f"never {what} whole images outside your kernel"


_FLAT_ARRAYS, _TIMED = [(32, 100_000)] * 2, _shapes(4, 32, 134, 134, 8)
_RAGGED, _SMALLEST = (2, 5, 39, 13, 2), (1, 1, 3, 3, 1)
_VIEWS = {"reshape", "squeeze"}
_COPIES = _VIEWS | {"broadcast_in_dim", "concatenate", "copy", "gather", "pad", "rev", "slice", "transpose"}
_MOVE_IT = "Move that arithmetic inside, where the pixels are already on the chip."
_IN_PLACE = "Hand `x` to the launch as it is, and let the kernel's output be the result, with no more to do."
_forward, _backward = functools.partial(_trial, 3), functools.partial(_trial, 4)

EXERCISES = {
    "30.1": Exercise(
        solution=[needed],
        why="Each unit of rank costs a 48th of the full convolution, and the rest of the model takes as long "
        "as ever. Thin layers run further below the roof than full ones, so this is the most that you can "
        "hope for. If that rank lies below the knee of the curve, write no kernel.",
        checks=[
            computes(
                needed,
                ((1.0, 5), "A rank of 8 costs a sixth of the FLOPs. Round down, to stay within the time."),
                ((0.8, 2.2), "The rest of the model takes as long as before."),
                ((0.9, 3), "The rest of the model takes as long as before."),
                ((0.3, 2), "Even if the convolutions took no time, the rest would take too long."),
                ((0.8, 4.8), "Some time is left, but not enough for a rank of 1."),
            )
        ],
    ),
    "30.2": Exercise(
        solution=[layer_kernel],
        why="Three passes over the 32 channels have become one, and the addition needs no new fetch, since "
        "the middle of the window is already on the chip. To train with it, the backward pass must apply "
        "the ReLU's mask, and add the gradient that comes along the shortcut.",
        complete=_launch_layer,
        checks=[
            _forward(
                "weights of zero, which leave only the addition",
                "Add the input from before the ReLU, one row down and one place to the right.",
                strength=0,
            ),
            _forward("a small image", "The ReLU comes before the tall pass, whose taps are `width` apart."),
            _forward("two wider images", "Take the sizes from `width` and from the refs.", (2, 5, 6, 50, 3)),
        ],
    ),
    "30.3": Exercise(
        solution=[taps_gradient],
        why="Forward, the places are independent. Here they are what is summed, so the output stays on the "
        "chip while both arrays pass by once. The zeros add nothing to a sum, so they need no mask.",
        checks=[
            given(is_own_kernel(_FLAT_ARRAYS), 134),
            _sums_taps(100, 1, "Zero the output at the first step, and pad both arrays with zeros."),
            _sums_taps(4096, 134, "Every step adds to the output. A tile's halo is 2 × distance long."),
            _sums_taps(5003, 1, "The last of several tiles is ragged. Round the grid up."),
            given(holds_at_most(2_000_000, _FLAT_ARRAYS), 134),
            given(moves_at_most(30_000_000, _FLAT_ARRAYS, "Longer tiles have less halo."), 134),
        ],
    ),
    "30.4": Exercise(
        solution=[fused_layer],
        why="The arithmetic is what it was. The gain is in the passes over the images that have gone: the "
        "BlockSpecs read the input where it lies, and write the result where it belongs. What the last strip "
        "reads beyond the edge reaches only rows that are dropped, so it needs no mask. Strips of one row "
        "pass too, and on a CPU are about as fast, because their halo is still in the cache.",
        checks=[
            functools.partial(_is_one_safe_kernel, _shapes(*_RAGGED)[:3]),
            _forward("weights of zero", "Add x itself, one row down and one column right.", strength=0),
            _forward("a small image", "The ReLU comes first. Then tall looks down, and wide to the right."),
            _forward("taller images", "An Element axis counts in elements, not tiles.", (2, 3, 50, 9, 2)),
            _forward("images of 39 × 13", "The last tile is ragged. Round the grid up.", _RAGGED),
            _forward("one output pixel", "An image may be smaller than a tile.", _SMALLEST),
        ],
        challenge=Challenge(
            start=_slow_layer,
            peer=_zoo_layer,
            arguments=lambda: normal(*_TIMED[:3]),
            flops=4 * 132 * 132 * 12 * 32 * 8,
            budgets=[
                functools.partial(_nothing_outside, "computes or copies", _VIEWS, _TIMED[:3], _IN_PLACE),
                holds_at_most(2_000_000, _TIMED[:3]),
            ],
        ),
    ),
    "30.5": Exercise(
        solution=[input_gradient],
        why="A pixel of `x` reaches the output by two paths, so its gradient is a sum of two terms, and the "
        "ReLU lies on only one of them. With a border of zeros round `dy`, every pixel can look back at "
        "three rows and three columns, and the edges need no special case.",
        checks=[
            functools.partial(_is_one_safe_kernel, _shapes(*_RAGGED)),
            functools.partial(_nothing_outside, "computes", _COPIES, _TIMED, _MOVE_IT),
            _backward("weights of zero", "By the shortcut, any x[r, c] gets dy[r - 1, c - 1].", strength=0),
            _backward("positive pixels", "Go through wide.T, then tall.T, and look back.", change=np.abs),
            _backward("pixels of both signs", "Where x is negative, only the shortcut has a gradient."),
            _backward("many zeros", "At exactly 0, a ReLU's gradient is 0.", change=np.round),
            _backward("images of 39 × 13", "Check the index maps, and round the grid up.", _RAGGED),
            _backward("one output pixel", "An image may be smaller than a tile.", _SMALLEST),
            holds_at_most(2_000_000, _TIMED),
        ],
    ),
}
