"""Lesson 12: ragged edges and masks."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from lessons.checks import computes_at_most, holds_at_most, is_own_kernel, matches, moves_at_most, stand_ins
from lessons.exercises.trials import agrees, finishes_each_tile, given, normal
from lessons.grading import Exercise, Wrong
from zoo.backends.kernel import equations


def triangle_kernel(x_ref, out_ref):
    row = pl.program_id(0) * 64 + lax.broadcasted_iota(jnp.int32, x_ref.shape, 0)
    column = pl.program_id(1) * 128 + lax.broadcasted_iota(jnp.int32, x_ref.shape, 1)
    out_ref[...] = jnp.where(row >= column, x_ref[...], 0)


def _launch_triangle(kernel):
    def triangle(x):
        spec = pl.BlockSpec((64, 128), lambda i, j: (i, j))
        grid = (pl.cdiv(x.shape[0], 64), pl.cdiv(x.shape[1], 128))
        out_shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return zoo.pallas_call(kernel, out_shape, grid=grid, in_specs=[spec], out_specs=spec)(x)

    return triangle


def _junk_above_the_diagonal():
    return [np.where(np.tri(150, 300, dtype=bool), normal((150, 300))[0], np.float32("nan"))]


def _selects(shapes):
    """The values cannot always show a mask that multiplies: under the grid runner, XLA makes it select."""

    def check(answer):
        found = list(equations(jax.make_jaxpr(answer)(*stand_ins(shapes)).jaxpr))
        masks = set()  # booleans, and the zeros and ones that are made of them
        for equation in found:
            name, result = equation.primitive.name, equation.outvars[:1]
            takes_a_mask = any(id(x) in masks for x in equation.invars)
            if name == "mul" and takes_a_mask and not any(map(_selects_floats, found)):
                raise Wrong(_MULTIPLIES)
            is_copy = name in ("convert_element_type", "broadcast_in_dim") and takes_a_mask
            masks.update(id(x) for x in result if is_copy or x.aval.dtype == bool)
        return "does not mask by multiplying"

    return check


def _selects_floats(equation):
    return equation.primitive.name == "select_n" and equation.outvars[0].aval.dtype == jnp.float32


def row_max(x):
    rows, columns = x.shape

    def kernel(x_ref, out_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            out_ref[...] = jnp.full_like(out_ref, -jnp.inf)

        column = pl.program_id(1) * 128 + lax.broadcasted_iota(jnp.int32, x_ref.shape, 1)
        tile = jnp.where(column < columns, x_ref[...], -jnp.inf)
        out_ref[...] = jnp.maximum(out_ref[...], tile.max(axis=1, keepdims=True))

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((rows, 1), x.dtype),
        grid=(pl.cdiv(rows, 8), pl.cdiv(columns, 128)),
        in_specs=[pl.BlockSpec((8, 128), lambda i, j: (i, j))],
        out_specs=pl.BlockSpec((8, 1), lambda i, j: (i, 0)),
    )(x)


def _largest(x):
    return x.max(axis=1, keepdims=True)


def x_index_from(d, t, starts_ref):
    return d, jnp.maximum(t, starts_ref[d] // 256), 0


def _launch_with_index(x_index):
    def kernel(starts_ref, x_ref, out_ref):
        first, start = starts_ref[pl.program_id(0)], pl.program_id(1) * 256

        @pl.when(start == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        @pl.when(start + 256 > first)
        def _():
            token = start + lax.broadcasted_iota(jnp.int32, x_ref.shape, 0)
            out_ref[...] += jnp.where(token >= first, x_ref[...], 0).sum(axis=0, keepdims=True)

    def index(*args):
        tile = x_index(*args)
        if not isinstance(tile, tuple | list) or len(tile) != 3:
            raise Wrong("The input has three axes, so its index map must return three numbers.")
        return tuple(tile)

    def sum_documents(batch, starts):
        documents, tokens, width = batch.shape
        grid_spec = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(documents, tokens // 256),
            in_specs=[pl.BlockSpec((None, 256, width), index)],
            out_specs=pl.BlockSpec((None, 1, width), lambda d, t, starts_ref: (d, 0, 0)),
        )
        out_shape = jax.ShapeDtypeStruct((documents, 1, width), batch.dtype)
        return zoo.pallas_call(kernel, out_shape, grid_spec=grid_spec)(starts, batch)

    return sum_documents


def _sum_from(batch, starts):
    real = jnp.arange(batch.shape[1])[:, None] >= starts[:, None, None]
    return jnp.where(real, batch, 0).sum(axis=1, keepdims=True)


def mean_squared_error(x, y):
    rows, columns = x.shape

    def kernel(x_ref, y_ref, out_ref):
        i, j = pl.program_id(0), pl.program_id(1)

        @pl.when((i == 0) & (j == 0))
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        row = i * 128 + lax.broadcasted_iota(jnp.int32, x_ref.shape, 0)
        column = j * 256 + lax.broadcasted_iota(jnp.int32, x_ref.shape, 1)
        squares = jnp.where((row < rows) & (column < columns), (x_ref[...] - y_ref[...]) ** 2, 0)
        out_ref[...] += squares.sum(keepdims=True) / (rows * columns)

    spec = pl.BlockSpec((128, 256), lambda i, j: (i, j))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((1, 1), x.dtype),
        grid=(pl.cdiv(rows, 128), pl.cdiv(columns, 256)),
        in_specs=[spec, spec],
        out_specs=pl.BlockSpec((1, 1), lambda i, j: (0, 0)),
    )(x, y)


def _loss(x, y):
    return ((x - y) ** 2).mean(keepdims=True)


def packed_means(x, offsets):
    (tokens, width), documents = x.shape, len(offsets) - 1

    def kernel(offsets_ref, x_ref, out_ref):
        d, start = pl.program_id(0), pl.program_id(1) * 128
        begin, end = offsets_ref[d], offsets_ref[d + 1]

        @pl.when(start == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        @pl.when((start < end) & (begin < start + 128))
        def _():
            token = start + lax.broadcasted_iota(jnp.int32, x_ref.shape, 0)
            tile = jnp.where((begin <= token) & (token < end), x_ref[...], 0)
            out_ref[...] += tile.sum(axis=0, keepdims=True) / jnp.maximum(end - begin, 1)

    def x_index(d, t, offsets_ref):
        first, last = offsets_ref[d] // 128, jnp.maximum(offsets_ref[d + 1] - 1, 0) // 128
        return jnp.minimum(jnp.maximum(t, first), last), 0

    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(documents, pl.cdiv(tokens, 128)),
        in_specs=[pl.BlockSpec((128, width), x_index)],
        out_specs=pl.BlockSpec((None, 1, width), lambda d, t, offsets_ref: (d, 0, 0)),
    )
    out_shape = jax.ShapeDtypeStruct((documents, 1, width), x.dtype)
    return zoo.pallas_call(kernel, out_shape, grid_spec=grid_spec)(offsets, x)


def _document_means(x, offsets):
    token = jnp.arange(len(x))[:, None]
    is_own = (offsets[:-1, None, None] <= token) & (token < offsets[1:, None, None])
    return jnp.where(is_own, x, 0).sum(axis=1, keepdims=True) / is_own.sum(axis=1, keepdims=True).clip(1)


def _packed(offsets, advice, spoiled=None):
    """A trial of exercise 12.5, with NaN in the token `spoiled`."""

    def make():
        (x,) = normal((offsets[-1], 128))
        if spoiled is not None:
            x[spoiled] = np.nan
        return x + 1, np.array(offsets, np.int32)

    what = f"offsets {offsets}" + ("" if spoiled is None else f" and NaN in token {spoiled}")
    return agrees(_document_means, what, make, advice)


_PACKED, _OFFSETS = [(16_384, 256)], (16 * np.arange(33) ** 2).astype(np.int32)
_BATCH, _STARTS = (5, 1024, 128), np.array([0, 255, 256, 700, 1023], np.int32)
_USEFUL_TILES = int((4 - _STARTS // 256).sum())
_LARGE = [(4000, 4000)] * 2
_MULTIPLIES = "Do not mask by multiplying: 0 times NaN is NaN. Select with `jnp.where(mask, values, 0)`."

EXERCISES = {
    "12.1": Exercise(
        solution=[triangle_kernel],
        why="Both positions count from the corner of the whole matrix, not of the tile. The ragged edge "
        "needs no mask, because nothing is combined. This is the causal mask of attention, which fills "
        "with `-inf` where this fills with 0.",
        complete=_launch_triangle,
        checks=[
            matches(jnp.tril, [(256, 256)], [(150, 300)]),
            _selects([(256, 256)]),
            agrees(jnp.tril, "NaN above the diagonal", _junk_above_the_diagonal, _MULTIPLIES),
        ],
    ),
    "12.2": Exercise(
        solution=[row_max],
        why="The padding and the accumulator's first value both take part in the maximum, so both must be "
        "its identity, `-inf`. Any finite stand-in fails on a row that lies below it.",
        checks=[
            is_own_kernel([(20, 300)]),
            agrees(
                _largest,
                "20 rows of 300 ordinary numbers",
                lambda: normal((20, 300)),
                "The kernel was right for these. Keep its grid, its `where` and its running maximum, and "
                "change only two values.",
            ),
            agrees(
                _largest,
                "negative rows of 256, which have no padding",
                lambda: [normal((20, 256))[0] - 10],
                "The running maximum's starting value takes part too. It must lose to every element.",
            ),
            agrees(
                _largest,
                "negative rows of 300",
                lambda: [normal((20, 300))[0] - 10],
                "The starting value is mended. But the padding's fill takes part in the maximum too.",
            ),
            agrees(
                _largest,
                "rows near -1e35",
                lambda: [1e34 * (normal((20, 300))[0] - 10)],
                "The padding and the starting value must both lose to every element, however low.",
            ),
            holds_at_most(1_000_000, [(4096, 100_000)]),
        ],
    ),
    "12.3": Exercise(
        solution=[x_index_from],
        why="The steps over junk name the first useful tile. It is fetched once, a little early, and is "
        "still there when the body wants it.",
        complete=_launch_with_index,
        checks=[
            agrees(
                _sum_from,
                f"starts {_STARTS.tolist()}",
                lambda: [*normal(_BATCH), _STARTS],
                "A step whose tile has a real token must get tile t itself.",
            ),
            given(
                moves_at_most(
                    (_USEFUL_TILES * 256 + 5) * 128 * 4,
                    [_BATCH],
                    f"Only {_USEFUL_TILES} of the 20 tiles have a real token. Clamp t from below.",
                ),
                _STARTS,
            ),
        ],
    ),
    "12.4": Exercise(
        solution=[mean_squared_error],
        why="Both axes are summed, so both are masked, and both axes of the grid share the accumulator. "
        "One `where` after the subtraction covers the padding of both inputs. The divisor is the true "
        "number of elements.",
        checks=[
            is_own_kernel(_LARGE),
            agrees(
                _loss,
                "two matrices of 512 × 1024",
                lambda: normal((512, 1024), (512, 1024)),
                "Zero the total in the very first step alone, add to it in every step, and divide by the "
                "number of all elements.",
            ),
            _selects([(301, 703)] * 2),
            agrees(
                _loss,
                "two matrices of 512 × 703",
                lambda: normal((512, 703), (512, 703)),
                "The columns are ragged. Round the grid up, select the squares of columns 0 to 702 with "
                "`jnp.where`, and count only real elements.",
            ),
            agrees(
                _loss,
                "two matrices of 301 × 703",
                lambda: normal((301, 703), (301, 703)),
                "The rows are ragged too, and they are summed too. Treat them as you did the columns.",
            ),
            holds_at_most(1_000_000, _LARGE),
            moves_at_most(140_000_000, _LARGE, "Read each matrix once, in one launch."),
        ],
    ),
    "12.5": Exercise(
        solution=[packed_means],
        why="A document has two edges, so the mask, the `pl.when` and the clamp each have two sides. The "
        "clamp to `last` comes second, which keeps an empty document at the very end inside the array. The "
        "array's own ragged edge needs no mask of its own, because no document reaches past it. A tile "
        "that two documents share stays put between them, so `x` travels just once.",
        checks=[
            given(is_own_kernel(_PACKED), _OFFSETS),
            _packed(
                [0, 1024, 1536, 2048],
                "These documents end where tiles do. Zero each total in its first step, add only its own "
                "document's tiles, and divide by that document's length.",
            ),
            given(_selects(_PACKED), _OFFSETS),
            _packed(
                [0, 700, 703, 704, 1290, 2048],
                "Documents begin and end inside tiles. A token is document d's if `offsets[d] <= token < "
                "offsets[d + 1]`, and a tile is needed if any of its tokens is.",
            ),
            _packed([0, 700, 1301], "The last tile hangs over the end of x. Round the grid up."),
            _packed(
                [0, 0, 700, 700, 2048, 2048],
                "An empty document must give zeros, not 0 / 0. Its steps must still name a tile inside x.",
            ),
            _packed([0, 700, 703, 704, 1290, 2048], _MULTIPLIES, spoiled=701),
            given(finishes_each_tile(_PACKED), _OFFSETS),
            given(holds_at_most(1_000_000, _PACKED), _OFFSETS),
            given(
                computes_at_most(
                    20_000_000, _PACKED, "Skip the tiles before a document, and those after it."
                ),
                _OFFSETS,
            ),
            given(
                moves_at_most(35_000_000, _PACKED, "Clamp the index map on both sides of the document."),
                _OFFSETS,
            ),
        ],
    ),
}
