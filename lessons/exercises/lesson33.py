"""Lesson 33: your kernel on a GPU. No check needs Triton: the source and its programs come from lowering."""

import ast
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from lessons.checks import Shapes, holds_at_most, is_own_kernel, stand_ins
from lessons.exercises.chips import lowers
from lessons.exercises.trials import agrees, normal
from lessons.grading import Answer, Check, Exercise, Wrong


def _programs(answer: Answer, shapes: Shapes) -> Sequence[int]:
    """Of each launch, in order."""
    (build,) = zoo.compile(answer, *stand_ins(shapes), chips="h100", lower_only=True).builds
    return [kernel.programs for kernel in build.kernels]


def _triton(answer: Answer, shapes: Shapes) -> str:
    return zoo.source(answer, *stand_ins(shapes), language="triton")


def mystery(x, y):
    m, n = x.shape

    def kernel(x_ref, y_ref, out_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            out_ref[...] = jnp.full_like(out_ref, jnp.inf)

        row = pl.program_id(1) * 32 + lax.broadcasted_iota(jnp.int32, x_ref.shape, 0)
        sums = jnp.where(row < m, x_ref[...] + y_ref[...], jnp.inf)
        out_ref[...] = jnp.minimum(out_ref[...], sums.min(axis=0, keepdims=True))

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((1, n), x.dtype),
        grid=(pl.cdiv(n, 128), pl.cdiv(m, 32)),
        in_specs=[pl.BlockSpec((32, 128), lambda j, s: (s, j)), pl.BlockSpec((32, 1), lambda j, s: (s, 0))],
        out_specs=pl.BlockSpec((1, 128), lambda j, s: (0, j)),
    )(x, y)


def _least_sums(x, y):
    return (x + y).min(axis=0, keepdims=True)


def _mystery_trial(m: int, n: int, advice: str, shift: float = 0) -> Check:
    what = f"m = {m} and n = {n}" + (", and every number positive" if shift else "")
    return agrees(_least_sums, what, lambda: [x + shift for x in normal((m, n), (m, 1))], advice)


def _has_the_same_programs(answer: Answer) -> str:
    if (programs := _programs(answer, [(100, 600), (100, 1)])) != [5]:
        raise Wrong(
            "With n = 600 the Triton kernel is one launch of 5 programs, but your launches have "
            f"{programs}. Which elements of the output does one program store?"
        )
    return "has the same programs"


def best_earlier(x):
    rows, width = x.shape

    def kernel(queries_ref, keys_ref, out_ref):
        i, j = pl.program_id(0), pl.program_id(1)

        @pl.when(j == 0)
        def _():
            out_ref[...] = jnp.full_like(out_ref, -jnp.inf)

        @pl.when(j < 2 * i + 2)
        def _():
            scores = queries_ref[...] @ keys_ref[...].T
            query = i * 64 + lax.broadcasted_iota(jnp.int32, scores.shape, 0)
            key = j * 32 + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
            scores = jnp.where(key < query, scores, -jnp.inf)
            out_ref[...] = jnp.maximum(out_ref[...], scores.max(axis=1, keepdims=True))

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((rows, 1), x.dtype),
        grid=(pl.cdiv(rows, 64), pl.cdiv(rows, 32)),
        in_specs=[
            pl.BlockSpec((64, width), lambda i, j: (i, 0)),
            pl.BlockSpec((32, width), lambda i, j: (j, 0)),
        ],
        out_specs=pl.BlockSpec((64, 1), lambda i, j: (i, 0)),
    )(x, x)


def _best_earlier(x):
    return jnp.where(np.tri(len(x), k=-1, dtype=bool), x @ x.T, -jnp.inf).max(axis=1, keepdims=True)


def _earlier_trial(rows: int, advice: str) -> Check:
    return agrees(_best_earlier, f"{rows} rows", lambda: normal((rows, 16)), advice)


def _loops(answer: Answer) -> list[ast.For]:
    return [node for node in ast.walk(ast.parse(_triton(answer, [(1024, 64)]))) if isinstance(node, ast.For)]


def _has_no_branch_in_its_loop(answer: Answer) -> str:
    branches = [node for loop in _loops(answer) for node in ast.walk(loop) if isinstance(node, ast.If)]
    if branches:
        listed = "".join(f"\n  if {ast.unparse(branch.test)}:" for branch in branches)
        raise Wrong(
            f"The values are right, but on a GPU the loop still branches:{listed}\nOnly one `pl.when`, round "
            "all the work of a step, can become the loop's bound. Its condition must use <, <=, > or >=, "
            "and must not divide `j`."
        )
    return "has no branch in its loop"


def _skips_later_keys(answer: Answer) -> str:
    share = zoo.explain(answer, *stand_ins([(256, 256)])).flops / (2 * 256**3)
    if share > 0.68:
        raise Wrong(
            f"The values are right, but with 256 rows you do {share:.0%} of the FLOPs of scoring every pair, "
            "where under two thirds is enough. Skip the tiles in which every key comes after every query."
        )
    return "skips the tiles that hold only later keys"


def runner_up(queries, keys):
    (m, width), n = queries.shape, len(keys)

    def kernel(queries_ref, keys_ref, second_ref, first_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            first_ref[...] = jnp.full_like(first_ref, -jnp.inf)
            second_ref[...] = jnp.full_like(second_ref, -jnp.inf)

        scores = queries_ref[...] @ keys_ref[...].T
        key = pl.program_id(1) * 128 + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        scores = jnp.where(key < n, scores, -jnp.inf)

        # The two highest scores of this tile.
        first = scores.max(axis=1, keepdims=True)
        below = jnp.where(scores < first, scores, -jnp.inf).max(axis=1, keepdims=True)
        is_tied = (scores == first).sum(axis=1, keepdims=True) > 1
        second = jnp.where(is_tied, first, below)

        # Overall second is one of the two seconds, or else the lower of the two firsts.
        lower_first = jnp.minimum(first_ref[...], first)
        second_ref[...] = jnp.maximum(jnp.maximum(second_ref[...], second), lower_first)
        first_ref[...] = jnp.maximum(first_ref[...], first)

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((m, 1), queries.dtype),
        grid=(pl.cdiv(m, 64), pl.cdiv(n, 128)),
        in_specs=[
            pl.BlockSpec((64, width), lambda i, j: (i, 0)),
            pl.BlockSpec((128, width), lambda i, j: (j, 0)),
        ],
        out_specs=pl.BlockSpec((64, 1), lambda i, j: (i, 0)),
        scratch_shapes=[pltpu.VMEM((64, 1), jnp.float32)],
    )(queries, keys)


def _runner_up(queries, keys):
    return jnp.sort(queries @ keys.T, axis=1)[:, -2:-1]


def _whole_numbers(queries: int, keys: int) -> list[np.ndarray]:
    """Scores of whole numbers are exact, so ties are real. Many rows have one for first place."""
    return [np.round(x) for x in normal((queries, 16), (keys, 16))]


def _all_negative(queries: int, keys: int) -> list[np.ndarray]:
    left, right = normal((queries, 16), (keys, 16))
    return [-abs(left), abs(right)]


def _has_no_workspace(answer: Answer) -> str:
    lines = _triton(answer, [(256, 64), (4096, 64)]).splitlines()
    if found := [line.strip() for line in lines if ": workspace, " in line]:
        raise Wrong(
            f"The values are right, but on a GPU your kernel goes through main memory:\n  {found[0]}\n"
            "Give each running value a ref of its own, use it whole, and neither slice nor join tiles."
        )
    return "needs no workspace"


def first_highest(scores):
    rows, columns = scores.shape
    parts = pl.cdiv(columns, 1024)

    def highest(values, places):
        """Along each row, the highest value and the first place that holds it."""
        top = values.max(axis=1, keepdims=True)
        return top, jnp.where(values == top, places, columns).min(axis=1, keepdims=True)

    def part_kernel(scores_ref, top_ref, place_ref):
        place = pl.program_id(0) * 1024 + lax.broadcasted_iota(jnp.int32, scores_ref.shape, 1)
        top_ref[...], place_ref[...] = highest(jnp.where(place < columns, scores_ref[...], -jnp.inf), place)

    def merge_kernel(tops_ref, places_ref, out_ref):
        _, out_ref[...] = highest(tops_ref[...], places_ref[...])

    per_part = pl.BlockSpec((rows, 1), lambda p: (0, p))
    tops, places = zoo.pallas_call(
        part_kernel,
        [jax.ShapeDtypeStruct((rows, parts), dtype) for dtype in (jnp.float32, jnp.int32)],
        grid=(parts,),
        in_specs=[pl.BlockSpec((rows, 1024), lambda p: (0, p))],
        out_specs=[per_part, per_part],
    )(scores)
    return zoo.pallas_call(merge_kernel, jax.ShapeDtypeStruct((rows, 1), jnp.int32))(tops, places)


def _first_highest(scores):
    return scores.argmax(axis=1, keepdims=True).astype(jnp.int32)


def _with_highest_at(columns: int, *places: Sequence[int], shift: float = 0) -> list[np.ndarray]:
    """A row for each list of places."""
    (scores,) = normal((len(places), columns))
    for row, chosen in zip(scores, places, strict=True):
        row[list(chosen)] = 10
    return [scores + shift]


def _fills_an_h100(answer: Answer) -> str:
    programs = _programs(answer, [(4, 150_000)])[0]
    if programs < 128:
        raise Wrong(
            f"The values are right, but at 4 × 150,000 your first launch has {programs} "
            f"program{'s' * (programs != 1)} for 132 multiprocessors. Cut the columns into more parts, and "
            "give each part an output tile of its own."
        )
    return f"reads the scores with {programs} programs"


EXERCISES = {
    "33.1": Exercise(
        solution=[mystery],
        why="It finds the least of `x[row, column] + y[row]` for each column: one round of a search for "
        "shortest paths. Triton's `other=` chooses what a masked load gives, so there the load is also the "
        "mask of the minimum. A BlockSpec promises nothing about padding, so here the body needs a `where`.",
        checks=[
            is_own_kernel([(64, 256), (64, 1)]),
            _mystery_trial(
                32,
                128,
                "This is one program and one step. Which axis of `x` does `b` run along, which axis does "
                "`tl.min` remove, and what does `kept` start from?",
            ),
            _mystery_trial(96, 256, "One step is right. `kept` is set once, and lasts through the loop."),
            _mystery_trial(
                96, 256, "A minimum that starts from 0 never rises above it. See `tl.full`.", shift=10
            ),
            _mystery_trial(
                70,
                200,
                'Whole tiles are right. Round the grid up, and do in the body what `other=float("inf")` does '
                "for the rows beyond m.",
                shift=10,
            ),
            _mystery_trial(33, 200, "The last tile has one real row, and it must count."),
            lowers([(100, 600), (100, 1)], "h100"),
            _has_the_same_programs,
        ],
    ),
    "33.2": Exercise(
        solution=[best_earlier],
        why="The loop becomes `range(2 * program + 2)`, with the queries loaded once before it. Every tile "
        "now pays for the mask, a few operations for each score, and in return Triton can fetch keys ahead. "
        "The mask covers the ragged edge too: a key that comes before a real query is a real key.",
        checks=[
            is_own_kernel([(128, 16)]),
            _earlier_trial(
                32, "A row is scored only against rows before it, and the first row's answer is -inf."
            ),
            _earlier_trial(
                64, "64 queries meet two tiles of 32 keys. Do both get a step, and both enter the maximum?"
            ),
            _earlier_trial(
                192, "The first tile of queries is right. Which is the last `j` that tile `i` needs?"
            ),
            _earlier_trial(150, "Whole tiles are right. Round both axes of the grid up."),
            lowers([(1024, 64)], "h100"),
            _has_no_branch_in_its_loop,
            _skips_later_keys,
        ],
    ),
    "33.3": Exercise(
        solution=[runner_up],
        why="Two refs that are used whole become two variables in registers. One scratch array of two "
        "columns, written a column at a time, gives the same values through main memory. With no `sort`, "
        "the second highest of a tile is a maximum again, over the scores below the highest.",
        checks=[
            is_own_kernel([(64, 16), (128, 16)]),
            agrees(
                _runner_up,
                "64 queries and 128 keys",
                lambda: normal((64, 16), (128, 16)),
                "Start both running scores at -inf. In a tile, hide the highest score and take the maximum "
                "again.",
            ),
            agrees(
                _runner_up,
                "128 queries and 1024 keys",
                lambda: normal((128, 16), (1024, 16)),
                "A few keys are right, so look at the merge. When a tile brings a new highest score, the old "
                "highest may become second. And so may a tile's highest, when it is not the highest so far.",
            ),
            agrees(
                _runner_up,
                "every score negative",
                lambda: _all_negative(128, 1024),
                "Zero beats every score here. Start from -inf, and hide a score with -inf.",
            ),
            agrees(
                _runner_up,
                "300 queries and 700 keys",
                lambda: _all_negative(300, 700),
                "Whole tiles are right. Round the grid up, and hide the keys beyond the last with -inf.",
            ),
            agrees(
                _runner_up,
                "tied scores",
                lambda: _whole_numbers(128, 1024),
                "If two keys share the highest score, that score is also the second highest.",
            ),
            holds_at_most(232_448, [(4096, 64), (65536, 64)]),
            lowers([(256, 64), (4096, 64)], "h100"),
            _has_no_workspace,
        ],
    ),
    "33.4": Exercise(
        solution=[first_highest],
        why="A part must pass on all that the merge will need: here its highest score as well as the place. "
        "Programs finish in any order, so a tie is settled by the least place, and never by who came first. "
        "These 147 programs are so small that several fit in a multiprocessor, so they make no second wave. "
        "The merge is one program, but it reads only 147 scores and places for each row.",
        checks=[
            is_own_kernel([(4, 8192)]),
            agrees(
                _first_highest,
                "the highest scores in the first columns",
                lambda: _with_highest_at(8192, [0], [1], [5], [30]),
                "Return the place of each row's highest score, as int32 with the shape (rows, 1).",
            ),
            agrees(
                _first_highest,
                "the highest scores anywhere",
                lambda: _with_highest_at(8192, [1500], [4096], [7000], [8191]),
                "Count places from the start of the row, not of the tile. Merge the parts by their scores.",
            ),
            agrees(
                _first_highest,
                "5003 columns, all negative",
                lambda: _with_highest_at(5003, [7], [5002], [4500], shift=-100),
                "Round the number of parts up, and hide the columns beyond the last with -inf.",
            ),
            agrees(
                _first_highest,
                "tied scores",
                lambda: _with_highest_at(8192, [3, 9], [900, 5000], [2050, 8000], [6001, 6002, 8191]),
                "Among equal scores take the first place, both within a part and between parts.",
            ),
            lowers([(4, 150_000)], "h100"),
            _fills_an_h100,
        ],
    ),
}
