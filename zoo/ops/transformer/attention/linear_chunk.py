"""Linear attention over one chunk of tokens, as matrix products (Yang and others, 2024).

Unroll the loop from the state S at the chunk's start. Let d(s, t) be the decay from after token s up to
token t, and d(t) that from the start. Then

    o[t] = Sᵀ d(t) q[t] + Σ(s ≤ t) (q[t] · d(s, t) k[s]) u[s]
    S'   = d(last) S + Σ d(s, last) k[s] u[s]ᵀ

With the delta rule, u[t] depends on the u before it in the same way. That is a triangular system:

    u[t] + β[t] Σ(s < t) (k[t] · d(s, t) k[s]) u[s] = β[t] (v[t] − Sᵀ d(t) k[t])

It is tempting to compute d(s, t) as d(t) / d(s). But at a log decay of −30 both are 0 after four tokens, and
subtracting their logarithms loses digits. So each decay here sums the log decays of its own tokens alone.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from zoo.core.tiles import dot

_LEAST_LOG_DECAY = -1e3  # its exponential is 0 already, and unlike -inf it can be multiplied by 0


class Tokens(NamedTuple):
    """The inputs that have a row for each token: as arrays, refs or tiles."""

    q: Any  # None when only the state is wanted
    k: Any
    v: Any
    log_decay: Any  # None, one column, or a column for each of the key's
    beta: Any  # None, or one column


def through_chunk(state: Array, x: Tokens, scale: float) -> tuple[Any, Array]:
    """The chunk's outputs if it has queries, and the state after it."""
    t, s = _positions(len(x.k))
    g = None if x.log_decay is None else jnp.maximum(x.log_decay, _LEAST_LOG_DECAY)
    since_start, until_end = (1.0, 1.0) if g is None else (_decay(s <= t, g), _decay(s > t, g))
    qk, kk = _scores([x.q, None if x.beta is None else x.k], x.k, g)

    u = x.v
    if x.beta is not None:
        u = _solve(jnp.where(s < t, x.beta * kk, 0), x.beta * (x.v - dot(x.k * since_start, state)))
    out = None if x.q is None else scale * (dot(x.q * since_start, state) + dot(qk, u))
    kept = state if g is None else state * jnp.exp(g.sum(axis=0, keepdims=True).T)
    return out, kept + dot(x.k * until_end, u, transpose_a=True)


def _positions(size: int) -> tuple[Array, Array]:
    """The row t and the column s of each element of a square matrix."""
    return lax.broadcasted_iota(jnp.int32, (size, size), 0), lax.broadcasted_iota(jnp.int32, (size, size), 1)


def _decay(spans: Array, g: Array) -> Array:
    """For each row of `spans`, the decay over the tokens that it marks."""
    with jax.default_matmul_precision("highest"):  # this is a sum, so no bit of it may be rounded away
        return jnp.exp(dot(spans.astype(jnp.float32), g))


def _over_halves(size: int, step: Callable[[Array, Array, Any], Any], start: Any) -> Any:
    """Cut the chunk into halves, those into halves, and so on, and run `step` for each length of a half.

    Any two tokens s < t are separated by exactly one of these cuts, at the highest bit in which s and t
    differ, which is the highest bit of t ^ s. `step` gets the length, from 1 up, a mask of the pairs that
    its cuts separate, and its own last result.
    """

    def at_level(level: Array, carried: Any) -> Any:
        (t, s), half = _positions(size), jnp.int32(1) << level
        return step(half, (s < t) & ((t ^ s) >= half) & ((t ^ s) < 2 * half), carried)

    levels = (size - 1).bit_length()
    return lax.fori_loop(jnp.int32(0), jnp.int32(levels), at_level, start) if levels else start


def _scores(lefts: Any, k: Array, g: Array | None) -> Any:
    """For x = q and x = k in `lefts`, the matrix of x[t] · d(s, t) k[s] where s ≤ t, and of 0 elsewhere."""
    t, s = _positions(len(k))
    if g is None or g.shape[1] == 1:
        # Column s of the right factor holds the tokens after s, and row t of the left picks those up to t.
        between = 1.0 if g is None else _decay(s <= t, jnp.where(s < t, g, 0))
        return jax.tree.map(lambda x: jnp.where(s <= t, dot(x, k, transpose_b=True) * between, 0), lefts)
    return jax.tree.map(
        lambda x, below: jnp.where(s == t, (x * k).sum(axis=1, keepdims=True), below),
        lefts,
        _below_diagonal(lefts, k, g),
    )


def _across_cuts(half: Array, pairs: Array, lefts: Any, k: Array, g: Array) -> Any:
    """The scores of one level's pairs, with a decay for each feature, which must go into the factors.

    k[s] decays up to the cut between s and t, and x[t] from there on, so neither factor grows.
    """
    t, s = _positions(len(k))
    is_same_half, is_before_cut = (t ^ s) < half, (t & half) == 0
    # Row t marks the tokens between t and the cut: those after it, or past the cut those up to it.
    to_cut = _decay(is_same_half & (is_before_cut == (s > t)), g)
    return jax.tree.map(lambda x: jnp.where(pairs, dot(x * to_cut, k * to_cut, transpose_b=True), 0), lefts)


@jax.custom_vjp
def _below_diagonal(lefts: Any, k: Array, g: Array) -> Any:
    def add_level(half: Array, pairs: Array, scores: Any) -> Any:
        return jax.tree.map(jnp.add, scores, _across_cuts(half, pairs, lefts, k, g))

    return _over_halves(len(k), add_level, jax.tree.map(lambda _: jnp.zeros((len(k),) * 2, k.dtype), lefts))


def _below_diagonal_backward(inputs: tuple[Any, Array, Array], d_scores: Any) -> Any:
    """One level at a time. The factors of all the levels would not fit on a GPU's chip together."""

    def add_level(half: Array, pairs: Array, gradients: Any) -> Any:
        _, pull_back = jax.vjp(functools.partial(_across_cuts, half, pairs), *inputs)
        return jax.tree.map(jnp.add, gradients, pull_back(d_scores))

    return _over_halves(len(inputs[1]), add_level, jax.tree.map(jnp.zeros_like, inputs))


_below_diagonal.defvjp(lambda *inputs: (_below_diagonal(*inputs), inputs), _below_diagonal_backward)


def _inverse(lower: Array) -> Array:
    """(I + lower)⁻¹, from the inverses of the halves: [[A, 0], [C, B]]⁻¹ = [[A⁻¹, 0], [−B⁻¹ C A⁻¹, B⁻¹]]."""

    def join_halves(_: Array, pairs: Array, inverse: Array) -> Array:
        with jax.default_matmul_precision("highest"):  # each level builds on the one before
            return inverse - dot(dot(inverse, jnp.where(pairs, lower, 0)), inverse)

    return _over_halves(len(lower), join_halves, jnp.equal(*_positions(len(lower))).astype(jnp.float32))


@jax.custom_vjp
def _solve(lower: Array, right: Array) -> Array:
    """The u for which u + lower u = right."""
    return _solve_saving(lower, right)[0]


def _solve_saving(lower: Array, right: Array) -> tuple[Array, tuple[Array, Array]]:
    inverse = _inverse(lower)
    u = dot(inverse, right)
    return u, (inverse, u)


def _solve_backward(saved: tuple[Array, Array], du: Array) -> tuple[Array, Array]:
    """Two products, where differentiating `_inverse` would take four for each level."""
    inverse, u = saved
    d_right = dot(inverse, du, transpose_a=True)
    return -dot(d_right, u, transpose_b=True), d_right


_solve.defvjp(_solve_saving, _solve_backward)
