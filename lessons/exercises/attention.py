"""Plain attention, and trials for an online softmax, for the exercises of stage 4."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import zoo
from lessons.checks import Shapes, stand_ins
from lessons.exercises.trials import Symptom, agrees, diagnosed, has_nan, looks_like, normal
from lessons.grading import Answer, Check, Wrong

# For a number of keys, how much to add to the score of each.
Level = Callable[[int], np.ndarray]

_FAR = np.float32(990)
_LEVELS: list[tuple[str, Level, str]] = [
    (
        "all scores far above zero",
        lambda n: np.full(n, _FAR),
        "In float32, exp overflows above 88. Subtract the peak from the scores before every exp.",
    ),
    (
        "high scores, then low",
        lambda n: _FAR * (np.arange(n) < 8),
        "The peak must never fall, or `shrink` overflows. It is the largest score so far, and not the "
        "largest of one tile.",
    ),
    (
        "low scores, then high",
        lambda n: _FAR * (np.arange(n) >= n - 2),
        "The peak must follow the scores that a query sees, and no others. Raise it at every tile. If there "
        "is a mask, apply it first: a hidden score that sets the peak turns all the real weights into 0.",
    ),
    (
        "all scores far below zero",
        lambda n: np.full(n, -_FAR),
        "If the peak starts at 0 it stays there, and every weight underflows to 0. Start it below any "
        "score, and give hidden scores -inf.",
    ),
]


def in_one_step(kernel: Callable[..., None]) -> Answer:
    """Launch a body on whole arrays, for a result of the shape and type of the first."""
    return lambda x, *rest: zoo.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x, *rest)


def _scores(q: Array, k: Array) -> Array:
    return q @ k.T * q.shape[1] ** -0.5


def attend(q: Array, k: Array, v: Array, visible: Array | bool = True) -> Array:
    """Attention for one head, over the keys that are `visible`."""
    return jax.nn.softmax(jnp.where(visible, _scores(q, k), -jnp.inf)) @ v


def causal_attention(q: Array, k: Array, v: Array) -> Array:
    return attend(q, k, v, jnp.tri(len(q), dtype=bool))


def raised(q: np.ndarray, k: np.ndarray, by: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Queries and keys whose first elements add `by` to each key's score."""
    q, k = q.copy(), k.copy()
    q[..., 0], k[..., 0] = q.shape[-1] ** 0.5, by
    return q, k


def keeps_its_peak(reference: Callable[..., Any], make: Callable[[Level], Sequence[Any]]) -> Check:
    """The answer is right on scores far from zero, whatever their order. `make(level)` gives the arguments.

    Put it after a trial of the same shapes, so that it compiles nothing and the result's shape is known to be
    right. Such scores have few digits after the point, so the tolerance is loose.
    """
    plain = jax.jit(reference)

    def check(answer: Answer) -> str:
        compiled = jax.jit(answer)
        for what, level, advice in _LEVELS:
            arrays = make(level)
            got = np.asarray(compiled(*arrays))
            if wrong := np.count_nonzero(~np.isclose(got, plain(*arrays), rtol=0, atol=5e-3)):
                raise Wrong(
                    f"With {what}, {wrong} of {got.size} elements are wrong, and "
                    f"{np.count_nonzero(~np.isfinite(got))} of those are NaN or infinite.\n{advice}"
                )
        return "is right on scores far from zero: high, falling, rising and low"

    return check


def equal_scores(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    """With queries of zeros, neither the scale nor the peak matters, so only the bookkeeping can be wrong."""
    q, *rest = normal(*shapes)
    return [np.zeros_like(q), *rest]


def ragged_head(level: Level = np.zeros) -> list[np.ndarray]:
    """The queries, keys and values of 601 tokens, which no tile divides."""
    q, k, v = normal(*[(601, 16)] * 3)
    return [*raised(q, k, level(601)), v]


def covers_the_edge(shapes: Shapes) -> Check:
    """The grid reaches the end of every output."""

    def check(answer: Answer) -> str:
        for launch in zoo.explain(answer, *stand_ins(shapes)).launches:
            for block in launch.blocks:
                if block.is_output and block.starts is not None:
                    ends = block.starts.max(axis=0, initial=0) + block.shape
                    if (ends < block.array_shape).any():
                        raise Wrong(
                            f"With {shapes[0][0]} tokens, your grid is {launch.grid}, and no step writes the "
                            "last rows. Round the grid up, with `pl.cdiv`."
                        )
        return "has a step for the ragged tile"

    return check


def in_whole_tiles(tiles: int, shapes: Shapes, trial: Callable[[int], Check]) -> Check:
    """`trial(n)`, for a number of tokens that fills so many of the tiles that the answer has at `shapes`."""

    def check(answer: Answer) -> str:
        launches = zoo.explain(answer, *stand_ins(shapes)).launches
        tile = math.lcm(*(max(block.shape[:-1], default=1) for x in launches for block in x.blocks))
        return trial(tiles * (tile if 8 <= tile <= 768 else 256))(answer)

    return check


UNSET = (
    "Scratch and outputs hold NaN until they are written. Start every running value at the first tile, let "
    "at least one step add to them, and store the result after the last."
)
_BOOKKEEPING = (
    "One tile is right, so look at what changes from tile to tile. Positions count from the start of the "
    "text. The running values start once for each tile of queries, and only wholly hidden tiles are skipped."
)
_SHRINK = (
    "Equal scores are right, so look at what happens when the peak rises: every running sum must shrink."
)
_PADDED_VALUES = (
    "Beyond the edge the values are NaN, and 0 times NaN is NaN, whether the 0 is a weight or a mask that "
    "you multiply by. So mask the values with `jnp.where`, keeping exactly the positions below n."
)


def _undivided(q: Array, k: Array, v: Array) -> Array:
    scores = jnp.where(np.tri(len(q), dtype=bool), _scores(q, k), -jnp.inf)
    return jnp.exp(scores - scores.max(axis=1, keepdims=True)) @ v


def _seeing(visible: Callable[[int], np.ndarray]) -> Callable[..., bool]:
    return looks_like(lambda q, k, v: attend(q, k, v, visible(len(q))))


def _scaled_by(scale: float) -> Callable[..., bool]:
    return looks_like(lambda q, k, v: causal_attention(q * q.shape[1] ** 0.5 * scale, k, v))


_ONE_TILE: list[Symptom] = [
    (lambda got, *_: np.isnan(got).all(), UNSET),
    (_scaled_by(1), "The scores are not scaled. Divide them by the square root of the width."),
    (_scaled_by(1 / 8), "The scale is fixed for a width of 64. Take the width from the shape of q."),
    (looks_like(attend), "Every query sees every key. Hide the keys that come after it."),
    (
        _seeing(lambda n: np.tri(n, dtype=bool).T),
        "The mask is back to front: rows are queries, and columns keys.",
    ),
    (
        _seeing(lambda n: np.tri(n, k=-1, dtype=bool)),
        "A query sees its own key too. The first sees no other.",
    ),
    (
        looks_like(lambda q, k, v: jax.nn.softmax(jnp.tril(_scores(q, k))) @ v),
        "Hidden scores are 0, but exp(0) is 1, so those keys still count. Give them -inf, with `jnp.where`.",
    ),
    (looks_like(_undivided), "This is the mix. Divide it by the total at the end."),
]


def _tile_by_tile(
    reference: Callable[..., Any], arguments: int, symptoms: list[Symptom], formula: str
) -> list[Check]:
    """One tile, then three without a rising peak, then three with. Each stage adds one thing to go wrong."""

    def stage(tiles: int, what: str, make: Callable[..., Any], symptoms: list[Symptom], advice: str) -> Check:
        def trial(n: int) -> Check:
            arrays = make(*[(n, 32)] * arguments)
            return diagnosed(reference, f"{what} ({n} tokens of width 32)", lambda: arrays, symptoms, advice)

        return in_whole_tiles(tiles, [(4096, 64)] * arguments, trial)

    unfinished = (
        "One tile is right, but here some come out as NaN. Every tile of queries needs a start and a finish, "
        "even if its last steps are skipped. And can each query see a key of the first tile that it meets?"
    )
    return [
        stage(1, "one tile", normal, symptoms, formula),
        stage(3, "three tiles of equal scores", equal_scores, [(has_nan, unfinished)], _BOOKKEEPING),
        stage(3, "three tiles", normal, [], _SHRINK),
        covers_the_edge([(601, 16)] * arguments),
    ]


CAUSAL_TRIALS = [
    *_tile_by_tile(causal_attention, 3, _ONE_TILE, "Compare your body with one round of the NumPy loop."),
    diagnosed(
        causal_attention,
        "601 tokens, so a ragged tile",
        ragged_head,
        [(has_nan, _PADDED_VALUES)],
        "Whole tiles are right, so look at the mask for the edge. It must keep every position below n.",
    ),
    keeps_its_peak(causal_attention, ragged_head),
]


def _entropy(q: Array, k: Array) -> Array:
    weights = jax.nn.softmax(jnp.where(np.tri(len(q), dtype=bool), _scores(q, k), -jnp.inf))
    return jax.scipy.special.entr(weights).sum(axis=1, keepdims=True)


_ONE_ENTROPY: list[Symptom] = [
    (lambda got, *_: np.isnan(got).all(), UNSET),
    (has_nan, "A hidden key has a weight of 0 and a score of -inf, and their product is NaN. Leave it out."),
    (looks_like(lambda q, k: -_entropy(q, k)), "The sign is wrong: an entropy is never negative."),
    (
        lambda got, *_: abs(got[0, 0]) > 1e-3,
        "The first query sees one key, so its entropy is 0. Try it by hand.",
    ),
]

ENTROPY_TRIALS = [
    *_tile_by_tile(
        _entropy, 2, _ONE_ENTROPY, "Scale and mask the scores as in attention. Then log p is score - lse."
    ),
    agrees(
        _entropy,
        "601 tokens, so a ragged tile",
        lambda: ragged_head()[:2],
        "Beyond the edge the keys are NaN. Remove their scores with `jnp.where`, from every sum.",
    ),
    keeps_its_peak(_entropy, lambda level: ragged_head(level)[:2]),
]


def _in_a_window(q: Array, k: Array, v: Array) -> Array:
    distance = jnp.arange(len(q))[:, None] - jnp.arange(len(k))
    return attend(q, k, v, (distance >= 0) & (distance < 256))


_NO_KEY = (
    "Some queries are NaN. Each needs a start, a finish and at least one key. And the peak must start at a "
    "finite number, since a query may see nothing of its first tile, and -inf less -inf is NaN."
)

WINDOW_TRIALS = [
    diagnosed(
        _in_a_window,
        "1024 tokens with equal scores",
        lambda: equal_scores(*[(1024, 16)] * 3),
        [
            (has_nan, _NO_KEY),
            (
                lambda got, *arrays: np.allclose(got[:256], _in_a_window(*arrays)[:256], atol=1e-4),
                "The first 256 queries are right, so look at the far end of the window. A query sees the "
                "key 255 places before it, and none earlier. Which tile holds it, for a tile's first query?",
            ),
        ],
        "Even the first queries see the wrong keys. The body and the keys' index map must agree on which "
        "tile a step has, and a step before the start of the text must add nothing.",
    ),
    covers_the_edge([(601, 16)] * 3),
    diagnosed(
        _in_a_window, "601 tokens, so a ragged tile", ragged_head, [(has_nan, _PADDED_VALUES)], _SHRINK
    ),
    keeps_its_peak(_in_a_window, ragged_head),
]
