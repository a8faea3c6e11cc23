"""Lesson 13: softmax and norms."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

import zoo
from lessons.checks import holds_at_most, is_own_kernel, moves_at_most
from lessons.exercises.trials import agrees, normal
from lessons.grading import Exercise
from lessons.speed import Challenge


def _launch_rows(kernel):
    def launch(x, *shared):
        rows, columns = x.shape
        spec = pl.BlockSpec((64, columns), lambda i: (i, 0))
        return zoo.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            grid=(pl.cdiv(rows, 64),),
            in_specs=[spec] + [pl.BlockSpec((1, columns), lambda i: (0, 0))] * len(shared),
            out_specs=spec,
        )(x, *shared)

    return launch


def rms_norm_kernel(x_ref, w_ref, out_ref):
    x = x_ref[...].astype(jnp.float32)
    y = x * lax.rsqrt((x * x).mean(axis=1, keepdims=True) + 1e-6)
    out_ref[...] = (y * w_ref[...]).astype(out_ref.dtype)


def _rms_norm(x, w):
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return (wide / jnp.sqrt((wide**2).mean(axis=1, keepdims=True) + 1e-6) * w).astype(x.dtype)


def _rows_down_to_zero():
    x, w = normal((100, 300), (1, 300))
    return x * np.float32([*np.logspace(0, -4, 99), 0])[:, None], w


def _large_activations():
    x, w = normal((100, 300), (1, 300))
    return (300 * x).astype(np.float16), w.astype(np.float16)


def safe_softmax_kernel(x_ref, out_ref):
    x = x_ref[...]
    top = x.max(axis=1, keepdims=True)
    e = jnp.exp(x - jnp.where(top == -jnp.inf, 0, top))
    total = e.sum(axis=1, keepdims=True)
    out_ref[...] = e / jnp.where(total == 0, 1, total)


def _softmax_or_zeros(x):
    return jax.nn.softmax(x, where=x > -jnp.inf)


def _hidden_scores(offset):
    """Row r has its first r scores showing, so row 0 has none."""
    (x,) = normal((100, 300))
    return [np.where(np.tri(100, 300, -1, bool), x + offset, -np.inf)]


def add_norm(x, residual):
    def kernel(x_ref, residual_ref, total_ref, y_ref):
        total = x_ref[...] + residual_ref[...]
        centred = total - total.mean(axis=1, keepdims=True)
        variance = (centred * centred).mean(axis=1, keepdims=True)
        total_ref[...] = total
        y_ref[...] = centred * lax.rsqrt(variance + 1e-5)

    rows, columns = x.shape
    spec = pl.BlockSpec((64, columns), lambda i: (i, 0))
    like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return zoo.pallas_call(
        kernel, [like_x, like_x], grid=(pl.cdiv(rows, 64),), in_specs=[spec, spec], out_specs=[spec, spec]
    )(x, residual)


def _add_norm(x, residual):
    total = x + residual
    return total, (total - total.mean(1, keepdims=True)) / jnp.sqrt(total.var(1, keepdims=True) + 1e-5)


def _far_from_zero():
    """Whole numbers, 256 to a row, so that float32 holds each row's mean exactly."""
    x, residual = np.round(normal((16, 256), (16, 256)))
    return x, residual + 10_000


def log_sum_exp(x):
    rows, columns = x.shape

    def masked(tile, fill):
        column = pl.program_id(1) * 2048 + lax.broadcasted_iota(jnp.int32, tile.shape, 1)
        return jnp.where(column < columns, tile, fill)

    def max_kernel(x_ref, top_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            top_ref[...] = jnp.full_like(top_ref, -jnp.inf)

        top_ref[...] = jnp.maximum(top_ref[...], masked(x_ref[...], -jnp.inf).max(axis=1, keepdims=True))

    def sum_kernel(x_ref, top_ref, out_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        out_ref[...] += masked(jnp.exp(x_ref[...] - top_ref[...]), 0).sum(axis=1, keepdims=True)

        @pl.when(pl.program_id(1) == pl.num_programs(1) - 1)
        def _():
            out_ref[...] = top_ref[...] + jnp.log(out_ref[...])

    grid = (pl.cdiv(rows, 8), pl.cdiv(columns, 2048))
    tiles, per_row = pl.BlockSpec((8, 2048), lambda i, j: (i, j)), pl.BlockSpec((8, 1), lambda i, j: (i, 0))
    out_shape = jax.ShapeDtypeStruct((rows, 1), x.dtype)
    top = zoo.pallas_call(max_kernel, out_shape, grid=grid, in_specs=[tiles], out_specs=per_row)(x)
    return zoo.pallas_call(sum_kernel, out_shape, grid=grid, in_specs=[tiles, per_row], out_specs=per_row)(
        x, top
    )


def _log_sum_exp(x):
    return jax.nn.logsumexp(x, axis=1, keepdims=True)


def _scores(what, advice, shape=(8, 65_536), offset=lambda column: 0):
    """A trial on random scores, each raised by `offset` of its column."""
    return agrees(
        _log_sum_exp, what, lambda: [normal(shape)[0] + np.float32(offset(np.arange(shape[1])))], advice
    )


def _slow_cosine(a, b):
    rows, columns = a.shape

    def add_up(tile, out_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        column = pl.program_id(1) * 2048 + lax.broadcasted_iota(jnp.int32, tile.shape, 1)
        out_ref[...] += jnp.where(column < columns, tile, 0).sum(axis=1, keepdims=True)

    def squares_kernel(x_ref, out_ref):
        add_up(x_ref[...] ** 2, out_ref)

    def divide_kernel(x_ref, squares_ref, out_ref):
        out_ref[...] = x_ref[...] / jnp.sqrt(squares_ref[...])

    def dot_kernel(a_ref, b_ref, out_ref):
        add_up(a_ref[...] * b_ref[...], out_ref)

    grid = (pl.cdiv(rows, 8), pl.cdiv(columns, 2048))
    tiles, per_row = pl.BlockSpec((8, 2048), lambda i, j: (i, j)), pl.BlockSpec((8, 1), lambda i, j: (i, 0))
    statistic, like_a = jax.ShapeDtypeStruct((rows, 1), a.dtype), jax.ShapeDtypeStruct(a.shape, a.dtype)
    squares = zoo.pallas_call(squares_kernel, statistic, grid=grid, in_specs=[tiles], out_specs=per_row)
    divide = zoo.pallas_call(divide_kernel, like_a, grid=grid, in_specs=[tiles, per_row], out_specs=tiles)
    dot = zoo.pallas_call(dot_kernel, statistic, grid=grid, in_specs=[tiles, tiles], out_specs=per_row)
    return dot(divide(a, squares(a)), divide(b, squares(b)))


def cosine(a, b):
    rows, columns = a.shape

    def add_up(tile, out_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        column = pl.program_id(1) * 2048 + lax.broadcasted_iota(jnp.int32, tile.shape, 1)
        out_ref[...] += jnp.where(column < columns, tile, 0).sum(axis=1, keepdims=True)

    def kernel(a_ref, b_ref, dot_ref, a_squares_ref, b_squares_ref):
        add_up(a_ref[...] * b_ref[...], dot_ref)
        add_up(a_ref[...] ** 2, a_squares_ref)
        add_up(b_ref[...] ** 2, b_squares_ref)

        @pl.when(pl.program_id(1) == pl.num_programs(1) - 1)
        def _():
            dot_ref[...] = dot_ref[...] / (jnp.sqrt(a_squares_ref[...]) * jnp.sqrt(b_squares_ref[...]))

    grid = (pl.cdiv(rows, 8), pl.cdiv(columns, 2048))
    tiles, per_row = pl.BlockSpec((8, 2048), lambda i, j: (i, j)), pl.BlockSpec((8, 1), lambda i, j: (i, 0))
    statistic = jax.ShapeDtypeStruct((rows, 1), a.dtype)
    launch = zoo.pallas_call(
        kernel, [statistic] * 3, grid=grid, in_specs=[tiles] * 2, out_specs=[per_row] * 3
    )
    return launch(a, b)[0]


def _cosine(a, b):
    return (a * b).sum(axis=1, keepdims=True) / jnp.sqrt((a**2).sum(1) * (b**2).sum(1))[:, None]


def _alike(what, advice, shape=(8, 65_536), first=0):
    """A trial on rows that are zero before the column `first`, and grow more alike towards their ends."""

    def make():
        a, noise = normal(shape, shape)
        a[:, :first] = noise[:, :first] = 0
        return a, a * np.linspace(0, 3, shape[1], dtype=np.float32) + noise

    return agrees(_cosine, what, make, advice)


_SHORT, _LONG = [(4096, 1024)] * 2, [(16, 1_000_000)]
_PAIRS = [(32, 250_000)] * 2
_ROUND_UP = "Every row needs a step, so round the grid up with pl.cdiv."
_WIDEN = "Widen the tile to float32 before you square it, and round only the result."

EXERCISES = {
    "13.1": Exercise(
        solution=[rms_norm_kernel],
        why="With no mean to subtract there is one reduction, of terms that are all positive, so nothing "
        "can cancel. The small constant goes inside the root, where it saves a row of zeros.",
        complete=_launch_rows,
        checks=[
            agrees(
                _rms_norm,
                "ordinary rows",
                lambda: normal((100, 300), (1, 300)),
                "Divide by the root of each row's mean square, and multiply by w. Subtract no mean.",
            ),
            agrees(
                _rms_norm,
                "rows that shrink from ordinary to all zeros",
                _rows_down_to_zero,
                "For rows near zero, add 1e-6 before the square root.",
            ),
            agrees(
                _rms_norm,
                "bfloat16 arrays",
                lambda: [x.astype(jnp.bfloat16) for x in normal((100, 300), (1, 300))],
                _WIDEN,
            ),
            agrees(_rms_norm, "float16 activations of a few hundred", _large_activations, _WIDEN),
        ],
    ),
    "13.2": Exercise(
        solution=[safe_softmax_kernel],
        why="An empty row makes NaN twice: its shift is `-inf` minus `-inf`, and its division is 0 by 0. Any "
        "other row has a finite maximum and a total of at least 1, so neither `where` touches it. Hiding "
        "keys with a large finite number is no cure, since an empty row would then weigh them all equally.",
        complete=_launch_rows,
        checks=[
            agrees(
                _softmax_or_zeros,
                "scores near 200, and none hidden",
                lambda: [normal((100, 300))[0] + 200],
                "An ordinary row must stay as it was: subtract its maximum, and divide by its sum.",
            ),
            agrees(
                _softmax_or_zeros,
                "some scores hidden in each row, and all of them in row 0",
                lambda: _hidden_scores(0),
                "A row of -inf must give zeros. Both its shift and its division can make NaN.",
            ),
            agrees(
                _softmax_or_zeros,
                "scores near -1e12",
                lambda: _hidden_scores(-1e12),
                "Low scores are still scores. Only a maximum of exactly -inf means an empty row.",
            ),
        ],
    ),
    "13.3": Exercise(
        solution=[add_norm],
        why="Two arrays come in and two go out. As separate kernels, the addition and the norm would make "
        "five trips, because the norm would read `total` back.",
        checks=[
            is_own_kernel(_SHORT),
            agrees(
                _add_norm,
                "two matrices of 256 × 300",
                lambda: normal((256, 300), (256, 300)),
                "Return the sum first and its norm second.",
            ),
            agrees(_add_norm, "two matrices of 301 × 300", lambda: normal((301, 300), (301, 300)), _ROUND_UP),
            agrees(
                _add_norm,
                "rows whose mean is near 10,000",
                _far_from_zero,
                "The variance has cancelled. Subtract the mean before you square.",
            ),
            agrees(
                _add_norm,
                "numbers near 0.001",
                lambda: [x / 1000 for x in normal((256, 300), (256, 300))],
                "Add 1e-5 to the variance, before the square root.",
            ),
            holds_at_most(2_000_000, _SHORT),
            moves_at_most(68_000_000, _SHORT, "Use one launch with two outputs."),
        ],
    ),
    "13.4": Exercise(
        solution=[log_sum_exp],
        why="The sum depends on the maximum, so the row is read twice. The second kernel has the three parts "
        "of every long reduction: a start in the first step, an update in each, and a finish in the last. "
        "Lesson 20 does it in a single read.",
        checks=[
            is_own_kernel(_LONG),
            _scores(
                "8 rows of 65,536 scores, of which only the last 128 are high enough to matter",
                "The answer is m + log(sum), taken in a row's last step. NaN suggests an accumulator that "
                "was not set in the first step.",
                offset=lambda column: np.where(column < 65_536 - 128, -30, 0),
            ),
            _scores(
                "8 rows of 65,536 ordinary scores",
                "Earlier tiles are lost. Set the sum to zero only in a row's first step, and add to it.",
            ),
            _scores(
                "rows of 40,001 scores",
                "The last tile of a row is ragged. Round the grid up, and replace its padding with "
                "jnp.where: in the maximum, and after the exp in the sum.",
                (8, 40_001),
            ),
            _scores("11 rows", _ROUND_UP, (11, 40_001)),
            _scores(
                "scores that rise from 0 to 400 along the row",
                "exp overflows beyond 88. Subtract the row's maximum first.",
                offset=lambda column: 400 * column / 65_536,
            ),
            _scores(
                "scores that fall from 400 to 0 along the row",
                "The maximum must be that of the whole row, and not of its latest tile.",
                offset=lambda column: 400 - 400 * column / 65_536,
            ),
            _scores(
                "scores near -400",
                "A maximum that starts at 0 stays there, and every exp underflows. Start it at -inf.",
                offset=lambda column: -400,
            ),
            _scores(
                "rows of 40,001 scores near -400",
                "Mask with -inf for the maximum. A 0 in the padding beats every one of these scores.",
                (8, 40_001),
                lambda column: -400,
            ),
            _scores(
                "rows whose first 33,000 scores are -inf",
                "The maximum of such a tile is -inf, and -inf minus -inf is NaN. Subtract a finite number.",
                (8, 40_001),
                lambda column: np.where(column < 33_000, -np.inf, 0),
            ),
            holds_at_most(1_000_000, _LONG),
            moves_at_most(135_000_000, _LONG, "Read x twice at most, and write nothing of its size."),
        ],
    ),
    "13.5": Exercise(
        solution=[cosine],
        why="The start makes eight trips: two to find the lengths, four to divide by them, and two for the "
        "product. Dividing inside `dot_kernel` leaves four. But a length is the same for a whole row, so the "
        "division can wait until the sum is finished. Then none of the three sums depends on another, and "
        "one sweep takes them all: two trips. Nothing is subtracted from a sum of squares here, so this "
        "shortcut, unlike the variance's, loses no digits.",
        checks=[
            is_own_kernel(_PAIRS),
            _alike(
                "8 rows of 65,536 that are zero except for their last 128 elements",
                "Divide by both lengths, each the square root of a finished sum. NaN suggests a total that "
                "was not set in the first step, or a division before the last.",
                first=65_536 - 128,
            ),
            _alike(
                "8 rows of 65,536",
                "Every tile of a row must add to the totals, and only finished totals may be divided.",
            ),
            _alike(
                "rows of 40,001",
                "The last tile of a row is ragged. Round the grid up, and mask every sum with jnp.where.",
                (8, 40_001),
            ),
            _alike("11 rows", _ROUND_UP, (11, 40_001)),
        ],
        challenge=Challenge(
            start=_slow_cosine,
            peer=lambda a, b: zoo.cosine_similarity(a, b)[:, None],
            arguments=lambda: normal(*_PAIRS),
            flops=6 * 32 * 250_000,
            budgets=[
                moves_at_most(70_000_000, _PAIRS, "That is one read of each input. Can the division wait?"),
                holds_at_most(1_000_000, _PAIRS),
            ],
        ),
    ),
}
