"""A sliding window with attention sinks (Xiao and others, 2023).

A softmax must put its weight somewhere, and a model learns to put what it does not need on the first
tokens. A window that drops those *sinks* breaks the model, so this one drops the tokens just after them:

    position in the cache    0 1 | 2 3 4 5 6 7
    token, when full         a b | c d e f g h
    token, after a slide     a b | e f g h

A token's position is its place in the cache, so the model never meets a distance that it was not trained
on. Cached keys are already rotated for their old positions. RoPE's rotations add up, so rotating them back
by the length of the slide gives the keys for their new positions.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import zoo
from recipes.infer.long.reader import Reader
from recipes.infer.model import Model
from recipes.infer.paged_model import CHUNK, Pools
from recipes.models import rope
from recipes.models.config import Config


class SlidingWindow(Reader):
    """A reader that keeps the first `sinks` tokens and the latest ones, `size` in all."""

    def __init__(self, model: Model, size: int, sinks: int, quantize_cache: str | None = None) -> None:
        if "positions" in model.params:
            raise NotImplementedError(
                f"A sliding window needs RoPE, but {model.config.model_type} has learned positions, which "
                "cannot be taken out of a cached key. Use a model of the Llama family."
            )
        super().__init__(model, size, quantize_cache)
        if not 0 <= sinks <= size - 2:
            raise ValueError(
                f"A window of {size} tokens can have from 0 to {size - 2} sinks, but got {sinks}."
            )
        self.sinks = sinks
        self.stride = max(1, min(CHUNK, (size - sinks) // 4))  # a slide moves the whole cache, so it is rare

    def make_room(self) -> None:
        for n, pools in enumerate(self.paged.pools):
            self.paged.pools[n] = _slide(self.model.config, self.sinks, self.stride, self.size, pools)
        del self.cached.tokens[self.sinks : self.sinks + self.stride]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), donate_argnames="pools")
def _slide(config: Config, sinks: int, stride: int, size: int, pools: Pools) -> Pools:
    keys, values = (_by_token(pool)[sinks + stride : size] for pool in pools)
    cos, sin = rope.rotation(config, jnp.array([[-stride]]))
    keys = zoo.rope(keys, cos[0], sin[0])
    slots = jnp.arange(sinks, size - stride)
    return zoo.write_pages(pools[0], keys, slots), zoo.write_pages(pools[1], values, slots)


def _by_token(pool: Any) -> Array:
    """From [pages, key heads, page size, head_dim] to floats [tokens, key heads, head_dim]."""
    pages = zoo.dequantize(pool) if isinstance(pool, zoo.Quantized) else pool
    return pages.swapaxes(1, 2).reshape(-1, pages.shape[1], pages.shape[3])
