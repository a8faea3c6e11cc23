"""Lesson 19: compiling and tuning."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

import zoo
from lessons.checks import is_own_kernel, matches, stand_ins
from lessons.exercises.chips import lowers
from lessons.exercises.trials import agrees, normal
from lessons.grading import Answer, Check, Exercise, Wrong
from zoo.core.config import override
from zoo.core.target import emulated


def cumsum_kernel(x_ref, out_ref):
    source = lax.broadcasted_iota(jnp.int32, (128, 128), 0)
    result = lax.broadcasted_iota(jnp.int32, (128, 128), 1)
    out_ref[...] = x_ref[...] @ jnp.where(source <= result, 1.0, 0.0)


def _by_rows(kernel, x):
    spec, out_shape = pl.BlockSpec((16, 128), lambda i: (i, 0)), jax.ShapeDtypeStruct(x.shape, x.dtype)
    return zoo.pallas_call(kernel, out_shape, grid=(len(x) // 16,), in_specs=[spec], out_specs=spec)(x)


@zoo.tiled
def row_means(target, x):
    sizes = {"rows": x.shape[0], "columns": x.shape[1]}
    rows, columns = target.tiles(sizes, cpu=(8, 512), tpu=(8, 512), gpu=(8, 512))

    def kernel(x_ref, out_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        column = pl.program_id(1) * columns.tile + lax.broadcasted_iota(jnp.int32, x_ref.shape, 1)
        tile = jnp.where(column < columns.size, x_ref[...], 0)
        out_ref[...] += tile.sum(axis=1, keepdims=True) / columns.size

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((rows.size, 1), x.dtype),
        grid=(rows.count, columns.count),
        in_specs=[pl.BlockSpec((rows.tile, columns.tile), lambda i, j: (i, j))],
        out_specs=pl.BlockSpec((rows.tile, 1), lambda i, j: (i, 0)),
    )(x)


def _means(x):
    return x.mean(axis=1, keepdims=True)


def _under(setting, check: Check) -> Check:
    def checked(answer: Answer) -> str:
        with setting():
            return check(answer)

    return checked


def _is_tunable(axis: int) -> Check:
    def check(answer: Answer) -> str:
        with zoo.config(max_tile=4):
            launches = zoo.explain(answer, *stand_ins([(256, 256)])).launches
        if any(launch.blocks[0].shape[axis] != 4 for launch in launches):
            raise Wrong("A tuner cannot change your tile. Take the `.tile` of an axis from `target.tiles`.")
        return "leaves its tile to the target"

    return check


def column_sums(x):
    rows, columns = x.shape

    def kernel(x_ref, out_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        out_ref[...] += x_ref[...].sum(axis=0, keepdims=True)

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((1, columns), x.dtype),
        grid=(columns // 64, rows // 32),
        in_specs=[pl.BlockSpec((32, 64), lambda j, i: (i, j))],
        out_specs=pl.BlockSpec((1, 64), lambda j, i: (0, j)),
    )(x)


def _sums(x):
    return x.sum(axis=0, keepdims=True)


def _has_many_programs(answer: Answer) -> str:
    (build,) = zoo.compile(answer, *stand_ins([(4128, 192)]), chips="h100", lower_only=True).builds
    programs = max((kernel.programs for kernel in build.kernels), default=0)
    if programs < 2:
        raise Wrong(
            "On a GPU your kernel is a single program, so it uses one core in a hundred. Programs come from "
            "the axes of the grid along which each step has an output tile of its own."
        )
    return f"is {programs} programs on a GPU"


@zoo.tiled
def softmax(target, x):
    (rows,) = target.tiles({"rows": x.shape[0]}, cpu=(64,), tpu=(256,), gpu=(4,))
    columns = target.whole(x.shape[1])

    def kernel(x_ref, out_ref):
        inside = lax.broadcasted_iota(jnp.int32, x_ref.shape, 1) < columns.size
        x = jnp.where(inside, x_ref[...], -jnp.inf)
        e = jnp.exp(x - x.max(axis=1, keepdims=True))
        out_ref[...] = e / e.sum(axis=1, keepdims=True)

    spec = pl.BlockSpec((rows.tile, columns.tile), lambda i: (i, 0))
    out_shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return zoo.pallas_call(kernel, out_shape, grid=(rows.count,), in_specs=[spec], out_specs=spec)(x)


def _softmax_on(platform: str, advice: str) -> Check:
    what = f"a {platform.upper()}'s tiles"
    check = agrees(jax.nn.softmax, what, lambda: [5 * normal((301, 100))[0] - 20], advice)
    return _under(lambda: override(pinned=emulated(platform)), check)


EXERCISES = {
    "19.1": Exercise(
        solution=[cumsum_kernel],
        why="A triangle of ones does 128 times the additions that are needed, but on the matrix unit, which "
        "would otherwise be idle. `zoo.cumsum` works in this way. It also asks for full precision, since an "
        "accelerator's matrix unit would round the numbers on their way in.",
        complete=lambda kernel: partial(_by_rows, kernel),
        checks=[
            matches(lambda x: x.cumsum(axis=1), [(16, 128)], [(48, 128)]),
            lowers([(48, 128)], "v5e", "h100"),
        ],
    ),
    "19.2": Exercise(
        solution=[row_means],
        why="The mask and the grid both depend on the tile. An axis can also build the mask for you: "
        "`columns.mask(x_ref[...], pl.program_id(1), 1)`.",
        checks=[
            is_own_kernel([(20, 300)]),
            _is_tunable(1),
            agrees(
                _means,
                "the default tiles",
                lambda: normal((20, 300)),
                "The kernel was right for these. Change only what depends on the width of a tile.",
            ),
            _under(
                lambda: zoo.config(max_tile=8),
                agrees(_means, "tiles of 8", lambda: normal((20, 30)), "Where does the code still say 512?"),
            ),
            agrees(
                _means,
                "rows of 1,031",
                lambda: normal((20, 1031)),
                "The mask and the grid must both follow `columns.tile`, whatever it is.",
            ),
        ],
    ),
    "19.3": Exercise(
        solution=[column_sums],
        why="The bands of columns become programs, and the rows a loop. A tall, narrow matrix still has few "
        "bands. To fill a GPU then, sum each part of the rows apart, and add those sums in a second kernel.",
        checks=[
            is_own_kernel([(96, 192)]),
            agrees(
                _sums,
                "32 rows of 192",
                lambda: normal((32, 192)),
                "Each band of columns needs an output tile of its own, which its first step sets to zero.",
            ),
            agrees(
                _sums,
                "96 rows of 64",
                lambda: normal((96, 64)),
                "Zero a total only in its first step, and add every tile of rows to it.",
            ),
            lowers([(4128, 192)], "h100"),
            _has_many_programs,
        ],
    ),
    "19.4": Exercise(
        solution=[softmax],
        why="No step depends on another, so one body serves all three. Only a GPU rounds the tile up, so a "
        "missing mask would have passed every test with a CPU's tiles.",
        checks=[
            is_own_kernel([(301, 100)]),
            _is_tunable(0),
            _softmax_on("cpu", "Reduce along each row, with keepdims=True. The grid is `rows.count`."),
            _softmax_on("tpu", "A TPU's tile has another height. Does the code assume the CPU's?"),
            _softmax_on(
                "gpu", "This tile is wider than a row. Replace its padding with -inf, by `jnp.where`."
            ),
            agrees(
                jax.nn.softmax,
                "rows near 300 and rows near -300",
                lambda: [normal((10, 100))[0] + np.float32([[300], [-300]] * 5)],
                "Subtract each row's maximum before the exp.",
            ),
            lowers([(3001, 1000)], "v5e", "h100"),
        ],
    ),
}
