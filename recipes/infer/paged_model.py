"""The model's part of a step: read the scheduler's pieces, on a paged KV cache.

JAX compiles a function anew for each shape, so a *batch* [rows, queries] has one of a few shapes. A long
piece is one row of `CHUNK` queries. Everything else, decoding and short prompts alike, has a row for each
token. All layers have the same shapes, so one compiled group of a few layers serves them all.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import zoo
from recipes.infer.model import Model
from recipes.infer.scheduler import Piece
from recipes.models import decoder
from recipes.models.config import Config
from recipes.models.layers import Layers, Params, Window

PAGE_SIZE = 32
CHUNK = 128
ROWS = (1, 8, 32)
_MOST_LAYERS = 8  # in one call. Each call from Python costs time, and so does compiling each layer.

Pools = tuple[Any, Any]  # a layer's keys and values, each [pages, key heads, page size, head_dim]


class Batch(NamedTuple):
    """Padding has slot -1, so it is never stored, and a row of padding has length 0."""

    tokens: np.ndarray  # [rows, queries]
    positions: np.ndarray  # [rows, queries]
    slots: np.ndarray  # [rows, queries]: where in the pool each token's key and value go
    table: np.ndarray  # [rows, columns]: the pages of each row's request
    lengths: np.ndarray  # [rows]: the request's tokens, up to the row's last


class PagedLayers(Layers):
    """Attention stores the new keys and values in `pools`, and reads all earlier ones from there."""

    def __init__(self, pools: Pools, batch: Batch) -> None:
        super().__init__()
        self.pools, self.batch = pools, batch

    def attention(self, query: Array, key: Array, value: Array, window: Window = None) -> Array:
        _, positions, slots, table, lengths = map(jnp.asarray, self.batch)
        self.pools = (
            zoo.write_pages(self.pools[0], key.swapaxes(1, 2), slots),
            zoo.write_pages(self.pools[1], value.swapaxes(1, 2), slots),
        )
        return zoo.paged_attention(
            query, *self.pools, table, lengths, q_offset=positions[:, 0], window=window
        )


@functools.partial(jax.jit, static_argnums=(0, 1))
def embed(config: Config, dtype: str, params: Params, tokens: Array, positions: Array) -> Array:
    x = decoder.embed(config, Layers(dtype=dtype), params, tokens, positions)
    # A CPU computes in float32 anyway, in an order that depends on the batch's shape. Rounding each result
    # to 16 bits would blow those last digits up, until a request's neighbours changed its tokens.
    return x.astype(jnp.float32) if jax.default_backend() == "cpu" else x


@functools.partial(jax.jit, static_argnums=0)  # so that it is traced only once
def layer(config: Config, weights: Params, pools: Pools, x: Array, batch: Batch) -> tuple[Array, Pools]:
    layers = PagedLayers(pools, batch)
    return decoder.layer(config, layers, weights, x, jnp.asarray(batch.positions)), layers.pools


# Donating the pools lets XLA write into them, and not into a copy.
@functools.partial(jax.jit, static_argnums=0, donate_argnames="pools")
def some_layers(
    config: Config, weights: list[Params], pools: list[Pools], x: Array, batch: Batch
) -> tuple[Array, list[Pools]]:
    for n, own in enumerate(weights):
        x, pools[n] = layer(config, own, pools[n], x, batch)
    return x, pools


# A function under `jax.jit` moves small arrays to the device several times as fast as `jax.device_put`.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _start(config: Config, dtype: str, params: Params, batch: Batch) -> tuple[Array, Batch]:
    return embed(config, dtype, params, batch.tokens, batch.positions), batch


@functools.partial(jax.jit, static_argnums=0)
def head(config: Config, params: Params, x: Array) -> Array:
    return decoder.logits(config, Layers(), params, x).astype(jnp.float32)


class PagedModel:
    """A model's weights, and the pools that hold its keys and values."""

    def __init__(self, model: Model, pages: int, pool_dtype: str) -> None:
        self.config, self.dtype, self.layers = model.config, model.dtype, model.params["layers"]
        self.ends = {name: value for name, value in model.params.items() if name != "layers"}
        self.pages, self.pool_dtype = pages, pool_dtype
        self.columns = min(pages, -(-self.config.max_position_embeddings // PAGE_SIZE))
        size = max(n for n in range(1, _MOST_LAYERS + 1) if len(self.layers) % n == 0)
        self.groups = [slice(n, n + size) for n in range(0, len(self.layers), size)]
        self.pools: list[Pools] = []  # made at the first step

    def read(self, pieces: Sequence[Piece]) -> list[np.ndarray]:
        """Run the layers. Gives the last one's states for each piece, [tokens, width]."""
        states = {
            p: np.asarray(self._run([p], 1, CHUNK))[0, : p.stop - p.start] for p in pieces if _is_long(p)
        }
        short = [piece for piece in pieces if not _is_long(piece)]
        singles = [Piece(request, n, n + 1) for request, start, stop in short for n in range(start, stop)]
        rows: list[np.ndarray] = []
        for n in range(0, len(singles), ROWS[-1]):
            group = singles[n : n + ROWS[-1]]
            rows.extend(np.asarray(self._run(group, _bucket(len(group)), 1))[: len(group), 0])
        for piece in short:
            size = piece.stop - piece.start
            states[piece], rows = np.stack(rows[:size]), rows[size:]
        return [states[piece] for piece in pieces]

    def logits(self, states: np.ndarray) -> np.ndarray:
        """From at most `CHUNK` states to float32 [states, vocabulary]."""
        padded = np.zeros((_bucket(len(states)), 1, states.shape[1]), states.dtype)
        padded[: len(states), 0] = states
        return self._head(padded)[: len(states)]

    def decode(self, pieces: Sequence[Piece]) -> np.ndarray:
        """`read` and then `logits`, for pieces of one token, with no wait for the device in between."""
        return self._head(self._run(pieces, _bucket(len(pieces)), 1))[: len(pieces)]

    def require_finite(self, logits: np.ndarray) -> np.ndarray:
        if not np.isfinite(logits).all():
            cause = f"its weights are damaged, or overflow {self.dtype}"
            raise FloatingPointError(f"The model's logits are not finite: {cause}.")
        return logits

    def batch(self, pieces: Sequence[Piece], rows: int, queries: int) -> Batch:
        """Lay out one piece in each row."""
        tokens, positions = np.zeros((2, rows, queries), np.int32)
        slots = np.full((rows, queries), -1, np.int32)
        table, lengths = np.zeros((rows, self.columns), np.int32), np.zeros(rows, np.int32)
        for row, (request, start, stop) in enumerate(pieces):
            at, real = np.arange(start, stop), (row, slice(stop - start))
            table[row, : len(request.pages)], lengths[row] = request.pages, stop
            tokens[real], positions[real] = request.tokens[start:stop], at
            slots[real] = table[row, at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE
        return Batch(tokens, positions, slots, table, lengths)

    def empty_pool(self) -> Any:
        shape = (self.pages, self.config.num_key_value_heads, PAGE_SIZE, self.config.head_dim)
        values = jnp.zeros(shape, self.pool_dtype)
        is_8_bit = self.pool_dtype == "int8"
        return zoo.Quantized(values, jnp.zeros((*shape[:3], 1), jnp.float32)) if is_8_bit else values

    def _run(self, pieces: Sequence[Piece], rows: int, queries: int) -> Array:
        self.pools = self.pools or [(self.empty_pool(), self.empty_pool()) for _ in self.layers]
        with zoo.config(platform=jax.default_backend()):
            x, batch = _start(self.config, self.dtype, self.ends, self.batch(pieces, rows, queries))
            for group in self.groups:
                x, self.pools[group] = some_layers(
                    self.config, self.layers[group], self.pools[group], x, batch
                )
        return x

    def _head(self, x: Array | np.ndarray) -> np.ndarray:
        with zoo.config(platform=jax.default_backend()):
            return np.asarray(head(self.config, self.ends, x))[:, 0]


def pool_dtype(model_dtype: str, quantize_cache: str | None) -> str:
    """The cache's type: the model's own, unless that is one that every step would copy whole."""
    if quantize_cache not in (None, "int8"):
        raise ValueError(f"quantize_cache must be None or 'int8', but got {quantize_cache!r}.")
    is_copied = (jax.default_backend(), model_dtype) == ("tpu", "float16")
    return quantize_cache or ("float32" if is_copied else model_dtype)


def bytes_per_token(config: Config, pool_dtype: str) -> int:
    per_head = config.head_dim * jnp.dtype(pool_dtype).itemsize + (4 if pool_dtype == "int8" else 0)
    return 2 * config.num_hidden_layers * config.num_key_value_heads * per_head


def _is_long(piece: Piece) -> bool:
    return piece.stop - piece.start > CHUNK // 2


def _bucket(count: int) -> int:
    return next(size for size in (*ROWS, CHUNK) if size >= count)
