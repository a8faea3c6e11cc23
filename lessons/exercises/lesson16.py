"""Lesson 16: convolution and pooling."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

import zoo
from lessons.checks import computes_at_most, holds_at_most, is_own_kernel, moves_at_most, stand_ins
from lessons.exercises.trials import agrees, given, normal
from lessons.grading import Exercise, Wrong
from lessons.speed import Challenge
from zoo.tools.tables import shape_text


def blur_kernel(x_ref, out_ref):
    height, width = out_ref.shape
    out_ref[...] = sum(x_ref[r : r + height, c : c + width] for r in range(3) for c in range(3)) / 9


def _launch_blur(kernel):
    def blur(image, tile):
        (height, width), (rows, columns) = image.shape, tile
        with_halo = (pl.Element(rows + 2), pl.Element(columns + 2))
        return zoo.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(image.shape, image.dtype),
            grid=(pl.cdiv(height, rows), pl.cdiv(width, columns)),
            in_specs=[pl.BlockSpec(with_halo, lambda i, j: (i * rows, j * columns))],
            out_specs=pl.BlockSpec(tile, lambda i, j: (i, j)),
        )(jnp.pad(image, [(1, 1 + -height % rows), (1, 1 + -width % columns)]))

    return blur


def _blurs_in(tile, advice):
    check = agrees(
        lambda image: lax.reduce_window(image, 0.0, lax.add, (3, 3), (1, 1), "SAME") / 9,
        f"an image of 37 × 50, in tiles of {tile[0]} × {tile[1]}",
        lambda: normal((37, 50)),
        advice,
    )
    return given(check, tile)


def look_back(x, w):
    def kernel(x_ref, w_ref, out_ref):
        out_ref[...] = sum(x_ref[5 + tap : 69 + tap, :] * w_ref[tap : tap + 1, :] for tap in range(4))

    tokens, channels = x.shape
    bordered = jnp.pad(x, [(8, -tokens % 64), (0, 0)])
    x_spec = pl.BlockSpec((pl.Element(72), pl.Element(channels)), lambda i: (i * 64, 0))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(pl.cdiv(tokens, 64),),
        in_specs=[x_spec, pl.BlockSpec(w.shape, lambda i: (0, 0))],
        out_specs=pl.BlockSpec((64, channels), lambda i: (i, 0)),
    )(bordered, w)


def _look_back(x, w):
    return sum(jnp.pad(x, [(3 - tap, 0), (0, 0)])[: len(x)] * w[tap] for tap in range(4))


def max_pool_3x3(x):
    height, width, channels = x.shape

    def kernel(x_ref, out_ref):
        tallest = jnp.maximum(jnp.maximum(x_ref[0:8], x_ref[1:9]), x_ref[2:10])
        out_ref[...] = jnp.maximum(jnp.maximum(tallest[:, :-2], tallest[:, 1:-1]), tallest[:, 2:])

    bordered = jnp.pad(x, [(1, 1 + -height % 8), (1, 1), (0, 0)], constant_values=-jnp.inf)
    strip = (pl.Element(10), pl.Element(width + 2), pl.Element(channels))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(pl.cdiv(height, 8),),
        in_specs=[pl.BlockSpec(strip, lambda i: (i * 8, 0, 0))],
        out_specs=pl.BlockSpec((8, width, channels), lambda i: (i, 0, 0)),
    )(bordered)


def _max_pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (3, 3, 1), (1, 1, 1), "SAME")


def depthwise(x, w):
    height, width, channels = x.shape
    rows = 16

    def kernel(x_ref, w_ref, out_ref):
        out_ref[...] = sum(
            x_ref[r : r + rows, c : c + width, :] * w_ref[r, c] for r in range(3) for c in range(3)
        )

    bordered = jnp.pad(x, [(1, 1 + -height % rows), (1, 1), (0, 0)])
    strip = (pl.Element(rows + 2), pl.Element(width + 2), pl.Element(channels))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(pl.cdiv(height, rows),),
        in_specs=[
            pl.BlockSpec(strip, lambda i: (i * rows, 0, 0)),
            pl.BlockSpec(w.shape, lambda i: (0, 0, 0)),
        ],
        out_specs=pl.BlockSpec((rows, width, channels), lambda i: (i, 0, 0)),
    )(bordered, w)


def _depthwise(x, w):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x[None], w[:, :, None], (1, 1), "SAME", dimension_numbers=layout, feature_group_count=x.shape[2]
    )[0]


def _halos_stay_inside(*shapes):
    """A CPU may quietly move a pl.Element tile that overhangs its array."""

    def check(answer):
        for launch in zoo.explain(answer, *stand_ins(shapes)).launches:
            for block in launch.blocks:
                if block.starts is None or not (block.starts % block.shape).any():
                    continue  # an ordinary tile, which may be ragged
                if (block.starts + block.shape > block.array_shape).any():
                    raise Wrong(
                        f"With an image of {shape_text(shapes[0])}, a tile hangs over the end of the "
                        "bordered image.\nMake the border deep enough for the last strip or tile."
                    )
        return "keeps every input tile inside the bordered image"

    return check


def _slow_wide_pool(image):
    height, width = image.shape
    rows, columns = 8, 8

    def kernel(x_ref, out_ref):
        best = jnp.full(out_ref.shape, -jnp.inf)
        for r in range(9):
            for c in range(9):
                best = jnp.maximum(best, x_ref[r : r + rows, c : c + columns])
        out_ref[...] = best

    border = [(4, 4 + -height % rows), (4, 4 + -width % columns)]
    with_halo = (pl.Element(rows + 8), pl.Element(columns + 8))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(image.shape, image.dtype),
        grid=(pl.cdiv(height, rows), pl.cdiv(width, columns)),
        in_specs=[pl.BlockSpec(with_halo, lambda i, j: (i * rows, j * columns))],
        out_specs=pl.BlockSpec((rows, columns), lambda i, j: (i, j)),
    )(jnp.pad(image, border, constant_values=-jnp.inf))


def wide_pool(image):
    height, width = image.shape
    rows, columns = 64, 256

    def kernel(x_ref, out_ref):
        tallest = x_ref[:rows, :]  # as wide as the input tile: the second pass needs the halo's columns
        for r in range(1, 9):
            tallest = jnp.maximum(tallest, x_ref[r : r + rows, :])
        best = tallest[:, :columns]
        for c in range(1, 9):
            best = jnp.maximum(best, tallest[:, c : c + columns])
        out_ref[...] = best

    border = [(4, 4 + -height % rows), (4, 4 + -width % columns)]
    with_halo = (pl.Element(rows + 8), pl.Element(columns + 8))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(image.shape, image.dtype),
        grid=(pl.cdiv(height, rows), pl.cdiv(width, columns)),
        in_specs=[pl.BlockSpec(with_halo, lambda i, j: (i * rows, j * columns))],
        out_specs=pl.BlockSpec((rows, columns), lambda i, j: (i, j)),
    )(jnp.pad(image, border, constant_values=-jnp.inf))


def _wide_pool(image):
    return lax.reduce_window(image, -jnp.inf, lax.max, (9, 9), (1, 1), "SAME")


def _zoo_wide_pool(image):
    tallest = zoo.max_pool2d(image[None, None], (9, 1), stride=1, padding=(4, 0))
    return zoo.max_pool2d(tallest, (1, 9), stride=1, padding=(0, 4))[0, 0]


_TOKENS, _LAYER = [(1024, 128), (4, 128)], [(112, 112, 128), (3, 3, 128)]
_PHOTO = [(2048, 2048)]
_ROUND_UP = "The last pixels have no step. Round the grid up with pl.cdiv."

EXERCISES = {
    "16.1": Exercise(
        solution=[blur_kernel],
        why="An average pool is a convolution whose weights are all equal. The input's tile is two longer "
        "than the output's each way, so the nine shifts fit exactly.",
        complete=_launch_blur,
        checks=[
            _blurs_in((16, 16), "Add nine slices, each the size of the output's tile, and divide by 9."),
            _blurs_in((8, 32), "This tile is not square. Take both its lengths from out_ref.shape."),
        ],
    ),
    "16.2": Exercise(
        solution=[look_back],
        why="A tile is 72 rows long and moves on by 64, so its first 8 rows are a halo: the end of the tile "
        "before, or the zeros. A window that only looks back needs no halo after it.",
        checks=[
            is_own_kernel(_TOKENS),
            agrees(
                _look_back,
                "64 tokens, which are one tile",
                lambda: normal((64, 128), (4, 128)),
                "The first tile starts at row 0 of bordered, and must hold every row that the body reads.",
            ),
            agrees(
                _look_back,
                "300 tokens",
                lambda: normal((300, 128), (4, 128)),
                "Each tile must start 64 rows after the last. With pl.Element, the index map counts in rows.",
            ),
            moves_at_most(4 * 128 * (16 * (72 + 64) + 4), _TOKENS, "The body never reads beyond row 71."),
        ],
    ),
    "16.3": Exercise(
        solution=[max_pool_3x3],
        why="With `pl.Element` the index map counts in rows, so strip `i` starts at `i * 8`. And the border "
        "must be the identity of a maximum. Note the body, too: a maximum down the rows and then one across "
        "takes four comparisons for each pixel, where nine taps would take eight.",
        checks=[
            is_own_kernel([(20, 12, 4)]),
            agrees(
                _max_pool,
                "an image of positive pixels",
                lambda: [abs(normal((24, 12, 4))[0])],
                "With pl.Element, the index map counts in rows, and not in strips.",
            ),
            agrees(
                _max_pool,
                "an image of large negative pixels",
                lambda: [-1e20 * abs(normal((24, 12, 4))[0])],
                "The border must lose to every pixel.",
            ),
            agrees(_max_pool, "an image of 20 rows", lambda: normal((20, 12, 4)), _ROUND_UP),
            holds_at_most(2_000_000, _LAYER[:1]),
        ],
    ),
    "16.4": Exercise(
        solution=[depthwise],
        why="Strips of 16 fetch 18 rows for every 16, and strips of 14 fit the budget too. With 18 FLOPs for "
        "each 8 bytes this layer is memory-bound, so unlike the lesson's convolution it pays for its halo "
        "in time.",
        checks=[
            is_own_kernel(_LAYER),
            _halos_stay_inside((37, 9, 5), (3, 3, 5)),
            agrees(
                _depthwise,
                "an image of 112 × 9 × 5",
                lambda: normal((112, 9, 5), (3, 3, 5)),
                "Tap (r, c) is shifted r down and c across. The border is one pixel of zeros, and the index "
                "map counts in rows.",
            ),
            agrees(_depthwise, "an image of 33 × 9 × 5", lambda: normal((33, 9, 5), (3, 3, 5)), _ROUND_UP),
            holds_at_most(2_000_000, _LAYER),
            moves_at_most(
                14_000_000, _LAYER, "Taller strips have less halo. Their height should divide 112."
            ),
        ],
    ),
    "16.5": Exercise(
        solution=[wide_pool],
        why="The largest pixel of a square is the largest of its columns' largest, and neighbouring windows "
        "share eight of their nine columns. So a pass down and a pass across take 16 comparisons, where the "
        "taps took 81. A window that splits like this is called **separable**. The larger tile cuts the "
        "input's traffic from four times the image to 1.16 times. You can go further: the largest of nine "
        "is the largest of three maxima of three, which takes 4 comparisons a pass. The zoo's bar is two "
        "calls of `zoo.max_pool2d`, one for each pass.",
        checks=[
            is_own_kernel(_PHOTO),
            _halos_stay_inside((301, 530)),
            agrees(
                _wide_pool,
                "an image of 256 × 512 positive pixels",
                lambda: [abs(normal((256, 512))[0])],
                "A window reaches 4 pixels each way. Does each output see all 9 rows and all 9 columns?",
            ),
            agrees(
                _wide_pool,
                "an image of large negative pixels",
                lambda: [-1e20 * abs(normal((256, 512))[0])],
                "The border, and any value that a maximum starts from, must lose to every pixel.",
            ),
            agrees(_wide_pool, "an image of 301 × 530", lambda: normal((301, 530)), _ROUND_UP),
        ],
        challenge=Challenge(
            start=_slow_wide_pool,
            peer=_zoo_wide_pool,
            arguments=lambda: normal(*_PHOTO),
            flops=8 * 2048 * 2048,
            budgets=[
                # Bytes first: a large halo adds comparisons too, even to a separable window.
                moves_at_most(
                    45_000_000, _PHOTO, "Use one launch, with tiles of which the halo is a small share."
                ),
                computes_at_most(
                    110_000_000, _PHOTO, "Neighbouring windows repeat most of each other's comparisons."
                ),
                holds_at_most(1_000_000, _PHOTO),
            ],
        ),
    ),
}
