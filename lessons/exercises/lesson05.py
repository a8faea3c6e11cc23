"""Lesson 5: the graph compiler and fusion."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

import zoo
from lessons.checks import is_own_kernel, matches, random_arrays, stand_ins
from lessons.exercises.predictions import predicts
from lessons.grading import Exercise, Wrong
from zoo.tools.tables import metric
from zoo.tools.tolerance import compare


def count_trips():
    return {"a": 3, "b": 6, "c": 8, "d": 10}


_NUDGES = {
    "a": "It is all one group, which reads x only once.",
    "b": "The matmul is one group, and the rest is another. Each has two inputs.",
    "c": "The kernel splits the elementwise work in two, and both halves read x.",
    "d": "There are four groups. Each matmul reads w for itself.",
}


def layer_norm(x):
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred * centred).mean(axis=-1, keepdims=True)
    return centred / jnp.sqrt(variance + 1e-5)


def _layer_norm_reference(x):
    return (x - x.mean(axis=-1, keepdims=True)) / jnp.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)


def _is_recognised(answer):
    (x,) = stand_ins([(5, 70)])
    if zoo.explain(answer, x).launches:
        raise Wrong("Your answer launches a kernel itself. Write plain `jnp`, and leave that to zoo.fuse.")
    report = zoo.fuse(answer).report(x)
    if not any("layer_norm" in found.detail or "rms_norm" in found.detail for found in report.fused):
        reason = report.left[0].detail if report.left else "it finds no norm"
        raise Wrong(f"zoo.fuse leaves your function as it is: {reason}.")
    return "is recognised by zoo.fuse"


def count_fusable(jaxpr):
    uses = [value for eqn in jaxpr.eqns for value in eqn.invars] + list(jaxpr.outvars)
    products = [eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive.name == "dot_general"]
    private = [product for product in products if uses.count(product) == 1]
    additions = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "add"]
    return sum(any(value in private for value in eqn.invars) for eqn in additions)


_GRAPHS = [
    ("x @ w + b", lambda x, w, b: x @ w + b, 1),
    ("b + (x @ w + 1) @ w", lambda x, w, b: b + (x @ w + 1) @ w, 2),
    ("(x + b) @ w * b", lambda x, w, b: (x + b) @ w * b, 0),
    ("(p + b) * p, where p = x @ w", lambda x, w, b: ((p := x @ w) + b) * p, 0),
    ("a function that returns both p + b and p, where p = x @ w", lambda x, w, b: ((p := x @ w) + b, p), 0),
    ("x @ w + b @ w, which has one addition", lambda x, w, b: x @ w + b @ w, 1),
]


def _finds_the_pairs(answer):
    for text, fn, expected in _GRAPHS:
        got = answer(jax.make_jaxpr(fn)(*stand_ins([(8, 8)] * 3)))
        if got != expected:
            raise Wrong(f"In {text}, you count {got!r}. It should be {expected}.")
    return f"is right on {len(_GRAPHS)} graphs"


def fuse_best_score(fn):
    def best_score(queries, documents):
        return (queries @ documents).max(axis=1, keepdims=True)

    def kernel(queries_ref, documents_ref, out_ref):
        out_ref[...] = best_score(queries_ref[...], documents_ref[...])

    def banded_best_score(queries, documents):
        rows, width = queries.shape
        return zoo.pallas_call(
            kernel,
            jax.ShapeDtypeStruct((rows, 1), queries.dtype),
            grid=(pl.cdiv(rows, 256),),
            in_specs=[
                pl.BlockSpec((256, width), lambda i: (i, 0)),
                pl.BlockSpec(documents.shape, lambda i: (0, 0)),
            ],
            out_specs=pl.BlockSpec((256, 1), lambda i: (i, 0)),
        )(queries, documents)

    return zoo.fuse(fn, patterns={best_score: banded_best_score})


def _search(queries, documents):
    return (queries @ documents).max(axis=1, keepdims=True)


def _spread(queries, documents):
    """The pattern, beside something that only looks like it."""
    return _search(queries, documents) - (queries @ documents).min(axis=1, keepdims=True)


def _after_rewriting(fn, check):
    def rewritten(answer):
        fused = answer(fn)
        if not callable(fused):
            raise Wrong(f"Return the function that zoo.fuse gives. Yours returns {fused!r}.")
        return check(fused)

    return rewritten


def _uses_the_pattern(fused):
    if not zoo.explain(fused, *stand_ins(_RAGGED)).launches:
        raise Wrong("No kernel took the pattern's place. Is your example exactly the expression above?")
    return "finds the pattern"


def _keeps_the_values(fused):
    for shapes, advice in [
        ([(512, 16), (16, 128)], "Check the body, and the index maps."),
        (_RAGGED, "Round the grid up, and take the tiles' widths from the arrays."),
    ]:
        arrays = random_arrays(shapes)
        wrong = compare("the output", fused(*arrays), _spread(*arrays)).error > 1
        if wrong.any():
            raise Wrong(
                f"With queries of shape {shapes[0]} and documents of shape {shapes[1]}, {wrong.sum()} "
                f"elements are wrong, the first in row {wrong.argmax()}.\n{advice}"
            )
    return "keeps the function's values, on random arrays of 2 sizes"


def _has_room_for_the_scores(fused):
    """`zoo.explain` counts the tiles, but most of a step's room goes to the scores that the body makes."""
    cost = zoo.explain(fused, *stand_ins(_LARGE))
    rows = max(block.shape[0] for launch in cost.launches for block in launch.blocks if block.is_output)
    scores = 4 * rows * _LARGE[1][1]
    found = f"holds {metric(cost.on_chip_bytes, 'B')} of tiles and {metric(scores, 'B')} of scores"
    if cost.on_chip_bytes + scores > 2_000_000:
        raise Wrong(f"A step of {rows} rows {found}. The limit is 2 MB in all.\nUse smaller tiles.")
    return f"{found}, within the limit of 2 MB"


_RAGGED, _LARGE = [(300, 20), (20, 70)], [(8192, 64), (64, 1024)]

EXERCISES = {
    "5.1": Exercise(
        solution=[count_trips],
        why="The groups make (a) 3 trips, (b) 3 + 3, (c) 3 + 2 + 3 and (d) 2 + 3 + 2 + 3. With "
        "`jnp.maximum` in place of the kernel, (c) would take 3.",
        checks=[predicts(count_trips, _NUDGES)],
    ),
    "5.2": Exercise(
        solution=[layer_norm],
        why="The pattern knows the variance as a mean of squares. The two spellings are equal on paper but "
        "not in floating point, and lesson 8 shows the shortcut going badly wrong.",
        checks=[matches(_layer_norm_reference, [(8, 64)], [(5, 3)]), _is_recognised],
    ),
    "5.3": Exercise(
        solution=[count_fusable],
        why="A fusion makes an intermediate disappear, so nothing outside the group may need it. `zoo.fuse` "
        "makes the same test before it accepts a match.",
        checks=[_finds_the_pairs],
    ),
    "5.4": Exercise(
        solution=[fuse_best_score],
        why="The example serves twice, as the pattern and as the arithmetic of the body. At the large size "
        "the table would take 33.6 MB, and this kernel writes 33 kB.",
        checks=[
            _after_rewriting(_search, _uses_the_pattern),
            _after_rewriting(_search, is_own_kernel(_RAGGED)),
            _after_rewriting(_spread, _keeps_the_values),
            _after_rewriting(_search, _has_room_for_the_scores),
        ],
    ),
}
