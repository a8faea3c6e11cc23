"""Let a newly trained model write: one token at a time, on the simplest KV cache."""

import functools
from collections.abc import Collection
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import zoo
from recipes.models import decoder
from recipes.models.checkpoint import Checkpoint
from recipes.models.config import Config
from recipes.models.layers import Layers, Params, Window

TEMPERATURE = 0.8


class _CachedLayers(Layers):
    """Attention adds the token's key and value to `cache`, [2, 1, key heads, context, head_dim]."""

    def __init__(self, cache: Array, position: Array) -> None:
        super().__init__()
        self.cache, self.position = cache, position

    def attention(self, query: Array, key: Array, value: Array, window: Window = None) -> Array:
        self.cache = lax.dynamic_update_slice_in_dim(self.cache, jnp.stack([key, value]), self.position, 3)
        keys, values = self.cache
        return zoo.scaled_dot_product_attention(
            query, keys, values, is_causal=True, enable_gqa=True, q_offset=self.position, window=window
        )


@functools.partial(jax.jit, static_argnums=0, donate_argnames="caches")
def _read(
    config: Config, params: Params, caches: list[Array], token: int, at: int
) -> tuple[Array, list[Array]]:
    """The logits after one more token, at position `at`, and each layer's cache with it."""
    position, layers = jnp.full((1, 1), at), [_CachedLayers(cache, jnp.int32(at)) for cache in caches]
    x = decoder.embed(config, Layers(), params, jnp.full((1, 1), token), position)
    for own, weights in zip(layers, params["layers"], strict=True):
        x = decoder.layer(config, own, weights, x, position)
    return decoder.logits(config, Layers(), params, x)[0, 0], [own.cache for own in layers]


def sample(folder: Path, opening: list[int], length: int, seed: int, ends: Collection[int] = ()) -> str:
    """So many more tokens, or up to one of `ends`. With a full context, it goes on from the latter half."""
    checkpoint, random = Checkpoint(folder), np.random.default_rng(seed)
    config = decoder.read_config(checkpoint)
    params = jax.device_put(decoder.read_params(checkpoint, config, "float32"))
    context = min(config.max_position_embeddings, len(opening) + length - 1)
    shape = (2, 1, config.num_key_value_heads, context, config.head_dim)
    caches, tokens = [jnp.zeros(shape, jnp.float32) for _ in params["layers"]], list(opening)
    first = read = 0  # the cache holds tokens[first:read]
    while len(tokens) < len(opening) + length:
        if read - first == context:
            first = read = len(tokens) - max(context // 2, 1)
        logits, caches = _read(config, params, caches, tokens[read], read - first)
        read += 1
        if read == len(tokens):
            # The largest of the scores plus Gumbel noise is distributed as their softmax.
            tokens.append(int(np.argmax(np.asarray(logits) / TEMPERATURE + random.gumbel(size=logits.shape))))
            if tokens[-1] in ends:
                break
    text = checkpoint.tokenizer().decode(tokens, skip_special_tokens=False)
    # A model that has learnt little writes any byte, and some would be commands to the terminal.
    return "".join(c if c.isprintable() or c in "\n\t" else "\N{REPLACEMENT CHARACTER}" for c in text)
