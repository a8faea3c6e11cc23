"""One tile of attention scores, and which tiles are worth computing.

The forward kernel and the backward kernels of flash attention all start from the same tile: some queries
against some keys. Every option of attention (masks, windows, lengths, dropout) takes effect here, once.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from zoo.core.tiles import Axis, dot, load
from zoo.templates.random import kept


@dataclasses.dataclass(frozen=True)
class Options:
    """What is known when the kernel is built. A causal mask is a window with `right` 0."""

    scale: float
    left: int | None = None
    right: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


class Scalars(NamedTuple):
    """The integers that a kernel prefetches, so that its index maps can read them."""

    offsets: Any  # [batch]: the position of query 0 among the keys
    lengths: Any = None  # [batch]: the number of valid keys
    seed: Any = None  # [2]: for dropout


class Masks(NamedTuple):
    """The optional arrays. Each broadcasts to the scores, [batch, key heads, group, queries, keys]."""

    mask: Any = None  # added to the scores, or if it holds integers, 0 where a query may not look
    q_segments: Any = None  # [batch, 1, 1, queries, 1]
    k_segments: Any = None  # [batch, 1, 1, 1, keys]
    kept: Any = None  # 0 where dropout drops a weight, if the caller has drawn that


class Position(NamedTuple):
    """Which tile of scores: the batch row, the key head, the query head in its group, and the two tiles."""

    b: Any
    h: Any
    g: Any
    i: Any  # of queries
    j: Any  # of keys


@dataclasses.dataclass(frozen=True)
class Scores:
    """The rules of one attention call, for tiles of `queries` against tiles of `keys`.

    Attributes:
        heads: The number of key heads, and of query heads that share each.
        dtype: The type of the factors of each matrix product.
    """

    options: Options
    queries: Axis
    keys: Axis
    heads: tuple[int, ...]
    dtype: Any

    def key_range(self, scalars: Scalars, b: Any, i: Any) -> tuple[Array, Array]:
        """The tiles of keys, `start, stop`, that tile `i` of the queries can see."""
        first = i * self.queries.tile + scalars.offsets[b]
        left, right, stop = self.options.left, self.options.right, self._length(scalars, b)
        if right is not None:
            stop = jnp.minimum(stop, first + self.queries.tile + right)
        return _tiles_between(0 if left is None else first - left, stop, self.keys)

    def query_range(self, scalars: Scalars, b: Any, j: Any) -> tuple[Array, Array]:
        """The tiles of queries, `start, stop`, that can see tile `j` of the keys."""
        first_key = j * self.keys.tile
        first, left, right = first_key - scalars.offsets[b], self.options.left, self.options.right
        stop = self.queries.size if left is None else first + self.keys.tile + left
        stop = jnp.where(first_key < self._length(scalars, b), jnp.int32(stop), jnp.int32(0))
        return _tiles_between(0 if right is None else first - right, stop, self.queries)

    def load_queries(self, ref: Any, at: Position) -> Array:
        """A tile with a row for each query, and zeros for padding."""
        return self.queries.mask(ref[...].astype(self.dtype), at.i, 0)

    def load_keys(self, ref: Any, scalars: Scalars, at: Position) -> Array:
        """A tile of keys or values, with zeros for padding and for the unused end of a cache."""
        if not self._has_invalid_keys(scalars):
            return ref[...].astype(self.dtype)
        key = at.j * self.keys.tile + lax.broadcasted_iota(jnp.int32, ref.shape, 0)
        return jnp.where(key < self._length(scalars, at.b), load(ref), 0).astype(self.dtype)

    def tile(self, q: Array, k: Array, scalars: Scalars, masks: Masks, at: Position) -> tuple[Array, Any]:
        """The scores, -inf where a query may not look, and their derivative with respect to q·k."""
        options = self.options
        scores = dot(q, k, transpose_b=True) * options.scale
        slope: Array | float = options.scale
        if options.softcap:
            squashed = jnp.tanh(scores / options.softcap)
            scores, slope = options.softcap * squashed, options.scale * (1 - squashed * squashed)

        query, key = self._numbers(at)
        position = query + scalars.offsets[at.b]
        conditions = []
        if masks.mask is not None:
            mask = jnp.broadcast_to(load(masks.mask), scores.shape)
            if mask.dtype == jnp.float32:
                scores = scores + mask
            else:
                conditions.append(mask != 0)
        if self.queries.ragged:
            conditions.append(query < self.queries.size)
        if self._has_invalid_keys(scalars):
            conditions.append(key < self._length(scalars, at.b))
        if options.left is not None:
            conditions.append(key >= position - options.left)
        if options.right is not None:
            conditions.append(key <= position + options.right)
        if masks.q_segments is not None:
            conditions.append(jnp.broadcast_to(masks.q_segments[...], scores.shape) == masks.k_segments[...])
        for visible in conditions:
            scores = jnp.where(visible, scores, -jnp.inf)
        return scores, slope

    def drop(self, x: Array, scalars: Scalars, masks: Masks, at: Position) -> Array:
        """Apply dropout to a tile of probabilities or of their gradients."""
        p = self.options.dropout
        if not p:
            return x
        if masks.kept is None:
            head = (at.b * self.heads[0] + at.h) * self.heads[1] + at.g
            keep = kept(p, (scalars.seed[0], scalars.seed[1]), head, *self._numbers(at))
        else:
            keep = jnp.broadcast_to(load(masks.kept), x.shape) != 0
        return jnp.where(keep, x * (1 / (1 - p) if p < 1 else 0.0), 0)

    def _length(self, scalars: Scalars, b: Any) -> Any:
        return self.keys.size if scalars.lengths is None else jnp.minimum(scalars.lengths[b], self.keys.size)

    def _has_invalid_keys(self, scalars: Scalars) -> bool:
        return self.keys.ragged or scalars.lengths is not None

    def _numbers(self, at: Position) -> tuple[Array, Array]:
        """The number of the query and of the key, for each element of the tile."""
        shape = (self.queries.tile, self.keys.tile)
        query = at.i * self.queries.tile + lax.broadcasted_iota(jnp.int32, shape, 0)
        return query, at.j * self.keys.tile + lax.broadcasted_iota(jnp.int32, shape, 1)


def _tiles_between(start: Any, stop: Any, axis: Axis) -> tuple[Array, Array]:
    """The tiles that hold the elements from `start` up to `stop`."""
    start, stop = (jnp.int32(jnp.clip(x, 0, axis.size)) for x in (start, stop))
    return lax.div(start, jnp.int32(axis.tile)), lax.div(stop + (axis.tile - 1), jnp.int32(axis.tile))
