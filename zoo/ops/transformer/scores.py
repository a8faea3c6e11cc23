"""One tile of attention scores, and which tiles are worth computing.

The forward kernel and the backward kernels of flash attention all start from the same tile: some queries
against some keys. Every option of attention (masks, windows, lengths, dropout) takes effect here, once.
All of them use the grid (batch, key head, query head in its group, query tile, key tile).
"""

import copy
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from zoo.core.launch import Ids, Operand, Refs
from zoo.core.target import Target
from zoo.core.tiles import dot, load
from zoo.templates.random import kept

BATCH, HEAD, GROUP, QUERY, KEY = range(5)


@dataclasses.dataclass(frozen=True)
class Options:
    """What is known when the kernel is built. A causal mask is a window with `right` 0."""

    scale: float
    left: int | None = None
    right: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


class Arrays(NamedTuple):
    """What is known only when it runs. G query heads share each of the H key heads."""

    q: Array  # [B, H, G, queries, width]
    k: Array  # [B, H, 1, keys, width]
    v: Array  # [B, H, 1, keys, value width]
    mask: Array | None  # boolean or additive; broadcasts to [B, H, G, queries, keys]
    q_segments: Array | None  # [B, 1, 1, queries, 1]
    k_segments: Array | None  # [B, 1, 1, 1, keys]
    offsets: Array  # [B], the position of query 0 among the keys
    lengths: Array | None  # [B], the number of valid keys
    seed: Array | None  # [2]


class Scores:
    """The tiling of one attention call on one target.

    A tile of scores has a row for each query, or once `turned` a row for each key.
    """

    def __init__(self, target: Target, options: Options, arrays: Arrays, *, backward: bool = False) -> None:
        self.options, self.arrays, self.turned = options, arrays, False
        self.width = target.whole(arrays.q.shape[-1], matrix=True)
        self.value_width = target.whole(arrays.v.shape[-1], matrix=True)
        # Probabilities are rounded to the inputs' type before a product, because matrix units are fastest in
        # 16 bits. A CPU gains nothing from that, and `jax.default_matmul_precision` can forbid it.
        is_exact = target.platform == "cpu" or jax.default_matmul_precision.value in (
            "highest",
            "float32",
        )
        self._read = load if is_exact else lambda ref: ref[...]
        widest = max(self.width.tile, self.value_width.tile)
        row_bytes = widest * (4 if is_exact else arrays.q.dtype.itemsize)
        on_gpu = min(128 if row_bytes <= 128 and not backward else 64, 2**14 // row_bytes)
        side = target.pick(cpu=256, tpu=512 if widest <= 256 else 256, gpu=on_gpu)
        self.queries = target.split(arrays.q.shape[-2], side, matrix=True, vectors=True)
        self.keys = target.split(arrays.k.shape[-2], side, matrix=True, vectors=True)
        self.grid = (*arrays.q.shape[:3], self.queries.count, self.keys.count)

    def operand(self, array: Any, rows: int, cols: int | None = None) -> Operand:
        """Tile an array whose last two sides follow the grid axes `rows` and `cols`, or a whole width."""
        axes = {QUERY: self.queries, KEY: self.keys}
        whole = {axis.size: axis for axis in (self.width, self.value_width)}
        height, width = array.shape[-2:]
        across = axes[cols] if cols else whole[width]

        def index(*where: Any) -> list[Any]:
            moving = (*where[:3], where[rows], where[cols] if cols else 0)
            return [0 if size == 1 else i for size, i in zip(array.shape, moving, strict=True)]

        return Operand(array, (None, None, None, axes[rows].tile_for(height), across.tile_for(width)), index)

    def per_query(self, array: Array | None = None) -> Operand:
        """Tile one float32 for each query: an input, or without `array` an output."""
        shape = ShapeDtypeStruct((*self.arrays.q.shape[:-1], 1), jnp.float32)
        block = (None, None, None, self.queries.tile, 1)
        return Operand(shape if array is None else array, block, lambda *where: (*where[:KEY], 0))

    @property
    def inputs(self) -> dict[str, Operand | None]:
        q, k, v, mask, q_segments, k_segments = self.arrays[:6]
        if mask is not None and mask.dtype == jnp.bool_:
            mask = mask.astype(jnp.int8)
        optional = {"mask": mask, "q_segments": q_segments, "k_segments": k_segments}
        return {
            "q": self.operand(q, QUERY),
            "k": self.operand(k, KEY),
            "v": self.operand(v, KEY),
            **{name: None if x is None else self.operand(x, QUERY, KEY) for name, x in optional.items()},
        }

    @property
    def scalars(self) -> dict[str, Array]:
        offsets, lengths, seed = self.arrays[6:]
        lengths = (
            jnp.full_like(offsets, self.keys.size)
            if lengths is None
            else jnp.minimum(lengths, self.keys.size)
        )
        return {"offsets": offsets, "lengths": lengths, **({} if seed is None else {"seed": seed})}

    def key_span(self, *where: Any) -> tuple[Array, Array]:
        """The key tiles that a tile of queries can see."""
        batch, (offsets, lengths) = where[BATCH], where[5:7]
        first = where[QUERY] * self.queries.tile + offsets[batch]
        left, right, stop = self.options.left, self.options.right, lengths[batch]
        if right is not None:
            stop = jnp.minimum(stop, first + self.queries.tile + right)
        return _tiles_between(0 if left is None else first - left, stop, self.keys.tile)

    def query_span(self, *where: Any) -> tuple[Array, Array]:
        """The query tiles that can see a tile of keys."""
        batch, (offsets, lengths) = where[BATCH], where[5:7]
        first_key = where[KEY] * self.keys.tile
        first, left, right = first_key - offsets[batch], self.options.left, self.options.right
        stop = self.queries.size if left is None else first + self.keys.tile + left
        stop = jnp.where(first_key < lengths[batch], jnp.int32(stop), jnp.int32(0))
        return _tiles_between(0 if right is None else first - right, stop, self.queries.tile)

    def load_queries(self, ids: Ids, ref: Any, *, values: bool = False) -> Array:
        """A tile with a row for each query, and zeros for padding."""
        width = self.value_width if values else self.width
        return self.queries.mask(width.mask(self._read(ref), 0, 1), ids[QUERY], 0)

    def load_keys(self, ids: Ids, refs: Refs, *, values: bool = False) -> Array:
        """A tile of keys or values, with zeros for padding and for the unused end of a cache."""
        width, ref = (self.value_width, refs.v) if values else (self.width, refs.k)
        tile = width.mask(self._read(ref), 0, 1)
        if not self._has_invalid_keys:
            return tile
        key = ids[KEY] * self.keys.tile + lax.broadcasted_iota(jnp.int32, tile.shape, 0)
        return jnp.where(key < refs.lengths[ids[BATCH]], tile.astype(jnp.float32), 0).astype(tile.dtype)

    @property
    def _has_invalid_keys(self) -> bool:
        return self.keys.ragged or self.arrays.lengths is not None

    def turned_if(self, condition: bool) -> "Scores":
        """The same tiles, perhaps with a row for each key."""
        scores = copy.copy(self)
        scores.turned = condition
        return scores

    def turn(self, x: Array) -> Array:
        """From [queries or 1, keys or 1] to the way that a tile of scores lies."""
        return x.T if self.turned else x

    def pairs(self, of_queries: Array, of_keys: Array) -> Array:
        """The dot product of each query's row with each key's."""
        a, b = (of_keys, of_queries) if self.turned else (of_queries, of_keys)
        return dot(a, b, transpose_b=True)

    def _positions(self, ids: Ids) -> tuple[Array, Array]:
        """The number of the query and of the key, for each element of the tile."""
        shape = (self.queries.tile, self.keys.tile)
        query = ids[QUERY] * self.queries.tile + lax.broadcasted_iota(jnp.int32, shape, 0)
        key = ids[KEY] * self.keys.tile + lax.broadcasted_iota(jnp.int32, shape, 1)
        return self.turn(query), self.turn(key)

    def tile(self, ids: Ids, refs: Refs, q: Array, k: Array) -> tuple[Array, Array | float]:
        """The scores, -inf where a query may not look, and their derivative with respect to q·k."""
        options = self.options
        scores = self.pairs(q, k) * options.scale
        slope: Array | float = options.scale
        if options.softcap:
            squashed = jnp.tanh(scores / options.softcap)
            scores, slope = options.softcap * squashed, options.scale * (1 - squashed * squashed)

        query, key = self._positions(ids)
        position = query + refs.offsets[ids[BATCH]]
        conditions = []
        if self.arrays.mask is not None:
            mask = jnp.broadcast_to(self.turn(load(refs.mask)), scores.shape)
            if self.arrays.mask.dtype == jnp.bool_:
                conditions.append(mask != 0)
            else:
                scores = scores + mask
        if self.queries.ragged:
            conditions.append(query < self.queries.size)
        if self._has_invalid_keys:
            conditions.append(key < refs.lengths[ids[BATCH]])
        if options.left is not None:
            conditions.append(key >= position - options.left)
        if options.right is not None:
            conditions.append(key <= position + options.right)
        if refs.q_segments is not None:
            of_query, of_key = self.turn(refs.q_segments[...]), self.turn(refs.k_segments[...])
            conditions.append(jnp.broadcast_to(of_query, scores.shape) == of_key)
        for visible in conditions:
            scores = jnp.where(visible, scores, -jnp.inf)
        return scores, slope

    def drop(self, ids: Ids, refs: Refs, x: Array) -> Array:
        """Apply dropout to a tile of probabilities or of their gradients."""
        p = self.options.dropout
        if not p:
            return x
        head = (ids[BATCH] * self.grid[HEAD] + ids[HEAD]) * self.grid[GROUP] + ids[GROUP]
        keep = kept(p, (refs.seed[0], refs.seed[1]), head, *self._positions(ids))
        return jnp.where(keep, x * (1 / (1 - p) if p < 1 else 0.0), 0)


def _tiles_between(start: Any, stop: Any, tile: int) -> tuple[Array, Array]:
    """The tiles that hold the elements from `start` up to `stop`."""
    start, stop = jnp.int32(jnp.maximum(start, 0)), jnp.int32(jnp.maximum(stop, 0))
    return lax.div(start, jnp.int32(tile)), lax.div(stop + (tile - 1), jnp.int32(tile))
