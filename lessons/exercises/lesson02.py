"""Lesson 2: one matmul through five layers."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

import zoo
from lessons.checks import holds_at_most, is_own_kernel, matches, moves_at_most, stand_ins
from lessons.exercises.predictions import predicts
from lessons.grading import Exercise, Wrong
from zoo.tools.tables import shape_text


def which_layer():
    return {
        "a": "runtime",
        "b": "front end",
        "c": "hardware",
        "d": "graph compiler",
        "e": "operator library",
    }


_LAYERS = ("front end", "operator library", "graph compiler", "runtime", "hardware")
_NUDGES = {
    "a": "The program is already compiled. Who finds room for its arrays?",
    "b": "Shapes alone show this mistake. Who sees the shapes first?",
    "c": "Every line of software is the same. What is left?",
    "d": "Who sees all five operations at once, and may rewrite them?",
    "e": "One operator has several kernels. Who keeps them, and picks among them?",
}


def _matmul(x, w, tile, *, columns_first=False):
    """The lesson's kernel, with either grid axis outermost."""

    def matmul_kernel(x_ref, w_ref, out_ref):
        out_ref[...] = x_ref[...] @ w_ref[...]

    def spec(shape, index):
        return pl.BlockSpec(shape, (lambda j, i: index(i, j)) if columns_first else index)

    (m, k), (_, n) = x.shape, w.shape
    grid = (pl.cdiv(m, tile[0]), pl.cdiv(n, tile[1]))
    return zoo.pallas_call(
        matmul_kernel,
        jax.ShapeDtypeStruct((m, n), x.dtype),
        grid=grid[::-1] if columns_first else grid,
        in_specs=[spec((tile[0], k), lambda i, j: (i, 0)), spec((k, tile[1]), lambda i, j: (0, j))],
        out_specs=spec(tile, lambda i, j: (i, j)),
    )(x, w)


def bytes_columns_first(m, k, n, tile_m, tile_n):
    x_elements = m * k * (n // tile_n)
    w_elements = k * n
    out_elements = m * n
    return 4 * (x_elements + w_elements + out_elements)


def _predicts_the_bytes(answer):
    def counted(m, k, n, tile_m, tile_n, columns_first):
        matmul = functools.partial(_matmul, tile=(tile_m, tile_n), columns_first=columns_first)
        return zoo.explain(matmul, *stand_ins([(m, k), (k, n)]))

    trials = [(1024, 2048, 1536, 256, 512), (96, 50, 640, 8, 128), (3000, 7, 512, 1000, 256)]
    for sizes in trials:
        got, cost = answer(*sizes), counted(*sizes, columns_first=True)
        if got == cost.bytes_moved:
            continue
        if got == cost.bytes_moved // 4:
            advice = "That is the number of elements. Each takes 4 bytes."
        elif got == counted(*sizes, columns_first=False).bytes_moved:
            advice = "That is the count for the lesson's order. Which strip stays on the chip now?"
        else:
            x, w, out = (block.transfers for block in cost.launches[0].blocks)
            advice = f"The kernel fetches {x} strips of x and {w} of w, and writes {out} tiles."
        raise Wrong(
            f"For m, k, n, tile_m, tile_n = {sizes} you predict {got} bytes, "
            f"but the kernel moves {cost.bytes_moved}.\n{advice}"
        )
    return f"agrees with zoo.explain on {len(trials)} real launches"


def choose_tile():
    return 1024, 128


def _matmul_with_tile(answer):
    tile = answer()
    is_pair = isinstance(tile, tuple | list) and len(tile) == 2
    if not is_pair or not all(length in range(128, 4097, 128) for length in tile):
        raise Wrong(f"Return two multiples of 128, from 128 to 4096. Yours returns {tile!r}.")
    return functools.partial(_matmul, tile=tuple(map(int, tile)))


def fused_dense(x, w, b):
    def kernel(x_ref, w_ref, b_ref, out_ref):
        out_ref[...] = jnp.maximum(x_ref[...] @ w_ref[...] + b_ref[...], 0)

    (m, k), (_, n) = x.shape, w.shape
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((m, n), x.dtype),
        grid=(pl.cdiv(m, 256), pl.cdiv(n, 512)),
        in_specs=[
            pl.BlockSpec((256, k), lambda i, j: (i, 0)),
            pl.BlockSpec((k, 512), lambda i, j: (0, j)),
            pl.BlockSpec((1, 512), lambda i, j: (0, j)),
        ],
        out_specs=pl.BlockSpec((256, 512), lambda i, j: (i, j)),
    )(x, w, b)


def _dense(m, k, n):
    return [(m, k), (k, n), (1, n)]


_OWN_SIZES = "Read m, k and n from `x.shape` and `w.shape`. Without that you get the notebook's own."


def _wrong_size(answer, m, k, n):
    """Which size in the launch does not suit these arguments, if one is to blame for wrong values."""
    arguments = stand_ins(_dense(m, k, n))
    shape = getattr(jax.eval_shape(answer, *arguments), "shape", (m, n))
    if shape != (m, n):
        return f"your result is {shape_text(shape)}, and it should be {m} × {n}.\n{_OWN_SIZES}"
    launches = zoo.explain(answer, *arguments).launches
    if len(launches) != 1 or len(launches[0].grid) != 2 or len(launches[0].blocks) != 4:
        return None  # not laid out like the lesson's matmul
    grid, tiles = launches[0].grid, {block.array_shape: block.shape for block in launches[0].blocks}
    if tiles.keys() != {*_dense(m, k, n), (m, n)}:
        return None
    x, w, b, out = (tiles[shape] for shape in [*_dense(m, k, n), (m, n)])
    if x[1] != k or w[0] != k:
        return (
            f"k is {k}, but your strips are {shape_text(x)} and {shape_text(w)}. Each must span exactly k: "
            f"a shorter one misses terms of the sum, and a longer one adds padding to it.\n{_OWN_SIZES}"
        )
    if b[0] != 1:
        return f"the bias has one row, but your tile of it has {b[0]}.\nMake that tile one row high."
    needed = pl.cdiv(m, out[0]), pl.cdiv(n, out[1])
    if math.prod(grid) != math.prod(needed):
        return (
            f"it takes {shape_text(needed)} tiles of {shape_text(out)} to cover the result, but your grid is "
            f"{shape_text(grid)}.\nDivide m and n by the tile's lengths, and round up with `pl.cdiv`."
        )
    return None


def _is_the_layer(answer):
    trials = [(512, 64, 1024), (300, 50, 700)]
    for m, k, n in trials:
        try:
            matches(lambda x, w, b: jnp.maximum(x @ w + b, 0), _dense(m, k, n))(answer)
        except Wrong as wrong:
            if fault := _wrong_size(answer, m, k, n):
                raise Wrong(f"With x of {m} × {k} and w of {k} × {n}, {fault}", wrong.picture) from None
            raise
    return f"matches the reference on random arrays of {len(trials)} sizes"


_WIDE = [(4096, 1024), (1024, 4096)]

EXERCISES = {
    "2.1": Exercise(
        solution=[which_layer],
        why="Ask what each layer knows. The front end knows shapes, the library knows one operator well, "
        "the compiler knows the whole graph, the runtime knows what memory is free, and the hardware sets "
        "the limits.",
        checks=[predicts(which_layer, _NUDGES, _LAYERS)],
    ),
    "2.2": Exercise(
        solution=[bytes_columns_first],
        why="The roles swap. A strip of `w` stays while the steps run down a column of tiles, so `w` moves "
        "once, and all of `x` streams past once for each of the `n / tile_n` columns. The arithmetic and "
        "the tiles are the same as before: only the order changed the traffic.",
        checks=[_predicts_the_bytes],
    ),
    "2.3": Exercise(
        solution=[choose_tile],
        why="Only `tile_m` appears in this kernel's traffic, while both axes take room. So make `tile_n` "
        "as small as allowed and spend the room on `tile_m`. A square 512 × 512 tile takes the same 5.24 "
        "MB, and moves 218 MB where this one moves 151 MB.",
        complete=_matmul_with_tile,
        checks=[
            holds_at_most(6_000_000, _WIDE),
            moves_at_most(
                170_000_000,
                _WIDE,
                "Which axis of the tile decides how often w is read? If that axis does not divide 4096, "
                "you also pay for padding.",
            ),
        ],
    ),
    "2.4": Exercise(
        solution=[fused_dense],
        why="The finished tile is still on the chip, so the bias and the ReLU cost only a small strip of "
        "`b`. `zoo.linear` adds its bias in the same way.",
        checks=[
            is_own_kernel(_dense(512, 64, 1024)),
            _is_the_layer,
            holds_at_most(8_000_000, _dense(1024, 2048, 1536)),
            moves_at_most(
                66_000_000,
                _dense(1024, 2048, 1536),
                "Use one launch, so that the product never goes to memory, and tiles of at least 256 rows.",
            ),
        ],
    ),
}
