"""Lesson 21: the backward pass of attention, masks and grouped heads."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

import zoo
from lessons.checks import holds_at_most, is_own_kernel
from lessons.exercises.attention import covers_the_edge, in_one_step, in_whole_tiles, keeps_its_peak, raised
from lessons.exercises.trials import agrees, diagnosed, finishes_each_tile, has_nan, looks_like, normal
from lessons.grading import Exercise, Wrong


def peaks(q, k):
    heads, n, d = q.shape

    def kernel(q_ref, k_ref, out_ref):
        out_ref[...] = (q_ref[...] @ k_ref[...].T).max(axis=1, keepdims=True)

    group = heads // len(k)
    k_spec = pl.BlockSpec((None, n, d), lambda h: (h // group, 0, 0))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((heads, n, 1), q.dtype),
        grid=(heads,),
        in_specs=[pl.BlockSpec((None, n, d), lambda h: (h, 0, 0)), k_spec],
        out_specs=pl.BlockSpec((None, n, 1), lambda h: (h, 0, 0)),
    )(q, k)


def _grouped_scores(q, k):
    return q @ k.repeat(len(q) // len(k), axis=0).mT


def _peaks_of(heads, key_heads):
    return agrees(
        lambda q, k: _grouped_scores(q, k).max(axis=2, keepdims=True),
        f"{heads} query heads and {key_heads} key heads",
        lambda: normal((heads, 24, 16), (key_heads, 24, 16)),
        "Neighbouring query heads share a key head.",
    )


def masked_softmax_kernel(scores_ref, visible_ref, out_ref):
    scores = jnp.where(visible_ref[...] != 0, scores_ref[...], -jnp.inf)
    weights = jnp.exp(scores - jnp.maximum(scores.max(axis=1, keepdims=True), -1e30))
    total = weights.sum(axis=1, keepdims=True)
    out_ref[...] = weights / jnp.where(total == 0, 1, total)


def _masked_softmax(scores, visible):
    return jnp.where(visible, jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), 0)


def _masked_rows(level=np.zeros, hidden=None, empty=0):
    """The hidden places hold `hidden` if it is given, and the first `empty` rows see nothing."""
    scores, coins = normal((16, 128), (16, 128))
    scores += level(128)
    visible = (coins > 0) & (np.arange(16) >= empty)[:, None]
    return np.where(visible | (hidden is None), scores, np.float32(hidden or 0)), visible.astype(np.int32)


def query_gradient(q, k, v, do, lse, delta):
    d = q.shape[1]

    def kernel(q_ref, k_ref, v_ref, do_ref, lse_ref, delta_ref, dq_ref):
        j = pl.program_id(1)

        @pl.when(j == 0)
        def _():
            dq_ref[...] = jnp.zeros_like(dq_ref)

        def masked(tile, axis):
            return jnp.where(j * 128 + lax.broadcasted_iota(jnp.int32, tile.shape, axis) < len(k), tile, 0)

        p = jnp.exp(q_ref[...] @ k_ref[...].T * d**-0.5 - lse_ref[...])
        ds = p * (do_ref[...] @ v_ref[...].T - delta_ref[...])
        dq_ref[...] += masked(ds, 1) @ masked(k_ref[...], 0) * d**-0.5

    rows, column = (pl.BlockSpec((128, width), lambda i, j: (i, 0)) for width in (d, 1))
    keys = pl.BlockSpec((128, d), lambda i, j: (j, 0))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(pl.cdiv(len(q), 128), pl.cdiv(len(k), 128)),
        in_specs=[rows, keys, keys, rows, column, column],
        out_specs=rows,
    )(q, k, v, do, lse, delta)


def _dq(q, k, v, do, lse, delta):
    scale = q.shape[1] ** -0.5
    return jnp.exp(q @ k.T * scale - lse) * (do @ v.T - delta) @ k * scale


def _residuals(queries, keys):
    q, k, v, do = normal((queries, 16), (keys, 16), (keys, 16), (queries, 16))
    scores = q @ k.T / 4
    lse = np.logaddexp.reduce(scores, axis=1, keepdims=True)
    return q, k, v, do, lse, (do * (np.exp(scores - lse) @ v)).sum(axis=1, keepdims=True)


def _masks_the_weights(answer):
    """Zeroing the padded keys and values is enough, until exp(0 - lse) overflows."""
    q, k, v, do, lse, delta = _residuals(150, 301)
    if not np.isfinite(jax.jit(answer)(*raised(q, k, np.float32(-200)), v, do, lse - 200, delta)).all():
        raise Wrong(
            "With scores far below zero, your result has NaN or infinity. A padded key that is set to 0 has "
            "a score of 0, and exp(0 - lse) overflows. Mask the columns of dS too, with `where`."
        )
    return "stays finite on scores far below zero"


def value_gradient(q, k, do, lse):
    key_heads, n, d = k.shape
    group = len(q) // key_heads

    def kernel(q_ref, k_ref, do_ref, lse_ref, dv_ref):
        j, member, i = pl.program_id(1), pl.program_id(2), pl.program_id(3)

        @pl.when((member == 0) & (i == 0))
        def _():
            dv_ref[...] = jnp.zeros_like(dv_ref)

        @pl.when(i >= j)
        def _():
            query = i * 128 + lax.broadcasted_iota(jnp.int32, (128, 128), 0)
            key = j * 128 + lax.broadcasted_iota(jnp.int32, (128, 128), 1)
            scores = jnp.where(query >= key, q_ref[...] @ k_ref[...].T * d**-0.5, -jnp.inf)
            dv_ref[...] += jnp.exp(scores - lse_ref[...]).T @ do_ref[...]

    def query_index(h, j, member, i):
        return h * group + member, jnp.maximum(i, j), 0

    rows, column = (pl.BlockSpec((None, 128, width), query_index) for width in (d, 1))
    keys = pl.BlockSpec((None, 128, d), lambda h, j, member, i: (h, j, 0))
    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(k.shape, k.dtype),
        grid=(key_heads, n // 128, group, n // 128),
        in_specs=[rows, keys, rows, column],
        out_specs=keys,
    )(q, k, do, lse)


def _dv(q, k, do, lse):
    p = jnp.tril(jnp.exp(_grouped_scores(q, k) * q.shape[2] ** -0.5 - lse))
    return (p.mT @ do).reshape(len(k), -1, *k.shape[1:]).sum(axis=1)


def _grouped_residuals(heads, key_heads, n):
    q, k, do = normal((heads, n, 16), (key_heads, n, 16), (heads, n, 16))
    scores = np.where(np.tri(n), q @ k.repeat(heads // key_heads, axis=0).swapaxes(1, 2) / 4, -np.inf)
    return q, k, do, np.logaddexp.reduce(scores, axis=2, keepdims=True)


def _dq_in_tiles(tiles, what, symptoms, advice):
    """A trial whose queries and keys fill so many of the answer's own tiles."""

    def trial(n):
        return diagnosed(_dq, f"{what} ({n} queries and keys)", lambda: _residuals(n, n), symptoms, advice)

    return in_whole_tiles(tiles, _ONE_HEAD, trial)


_ONE_HEAD = [(4096, 64)] * 4 + [(4096, 1)] * 2
_UNSET = "An output holds NaN until it is written. Set the sum to zero at its first step, and then add to it."
_GROUPED = [(6, 2048, 64), (2, 2048, 64), (6, 2048, 64), (6, 2048, 1)]

EXERCISES = {
    "21.1": Exercise(
        solution=[peaks],
        why="No key is copied. And since the heads of a group are consecutive steps, their keys stay on the "
        "chip, and are fetched once.",
        checks=[is_own_kernel([(6, 24, 16), (2, 24, 16)]), _peaks_of(6, 2), _peaks_of(8, 4)],
    ),
    "21.2": Exercise(
        solution=[masked_softmax_kernel],
        why="A finite floor under the peak makes every weight of an empty row 0, and dividing by 1 keeps it "
        "so. Hiding scores with a large finite number would instead give that row equal weights, and let it "
        "read the very keys that were hidden.",
        complete=in_one_step,
        checks=[
            agrees(
                _masked_softmax,
                "ordinary scores",
                _masked_rows,
                "A hidden place must have a weight of 0, and add nothing to the total. A score of 0 is not "
                "hidden, since exp(0) is 1.",
            ),
            agrees(
                _masked_softmax,
                "NaN in the hidden places",
                lambda: _masked_rows(hidden=np.nan),
                "Mask with `where` before you take the peak. Multiplying by 0 does not remove a NaN.",
            ),
            keeps_its_peak(_masked_softmax, _masked_rows),
            agrees(
                _masked_softmax,
                "three rows that see nothing",
                lambda: _masked_rows(empty=3),
                "Such a row has a peak of -inf and a total of 0, and must come out as zeros.",
            ),
        ],
    ),
    "21.3": Exercise(
        solution=[query_gradient],
        why="Padded keys put NaN into whole columns of `ds`, so masking last is simplest. Padded queries "
        "need nothing here. In the kernel for dK and dV it is the other way round.",
        checks=[
            is_own_kernel(_ONE_HEAD),
            _dq_in_tiles(
                1,
                "one tile",
                [
                    (has_nan, _UNSET),
                    (
                        looks_like(lambda *x: 4 * _dq(*x)),
                        "The scale appears twice: in the scores, and in dQ.",
                    ),
                ],
                "Go through the table of formulas again: first P, then dS, then dQ.",
            ),
            _dq_in_tiles(
                2, "two tiles", [], "Every tile of keys adds to dQ. Set it to zero only at the first of them."
            ),
            covers_the_edge([(601, 16)] * 4 + [(601, 1)] * 2),
            diagnosed(
                _dq,
                "150 queries and 301 keys",
                lambda: _residuals(150, 301),
                [(has_nan, "Mask both factors of the last matmul along the keys, with `where`.")],
                "There are more keys than queries. The grid and the masks must reach the last key.",
            ),
            _masks_the_weights,
            finishes_each_tile(_ONE_HEAD),
            holds_at_most(1_000_000, _ONE_HEAD),
        ],
    ),
    "21.4": Exercise(
        solution=[value_gradient],
        why="An accumulator may span several axes, as long as they are the last ones. The skip is the mirror "
        "image of the forward one: a tile of keys needs only the queries from the diagonal onward.",
        checks=[
            is_own_kernel(_GROUPED),
            diagnosed(
                _dv,
                "one head of 128 tokens",
                lambda: _grouped_residuals(1, 1, 128),
                [(has_nan, _UNSET)],
                "P is exp(scores - lse). Scale the scores, and hide the keys that come after the query.",
            ),
            agrees(
                _dv,
                "one head of 256 tokens",
                lambda: _grouped_residuals(1, 1, 256),
                "Every tile of queries adds to dV. Positions count from the start of the text.",
            ),
            agrees(
                _dv,
                "6 query heads and 2 key heads",
                lambda: _grouped_residuals(6, 2, 256),
                "Sum over every head of the group, and set the sum to zero only once for them all.",
            ),
            finishes_each_tile(_GROUPED),
            holds_at_most(1_000_000, _GROUPED),
        ],
    ),
}
