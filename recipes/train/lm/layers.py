"""What training changes in a model's steps: dropout, LoRA, document masks and the balance loss."""

import jax
import jax.numpy as jnp
from jax import Array

import zoo
from recipes.models.layers import Layers, Params, Window
from recipes.train.lm.data import Batch
from recipes.train.lm.model import LORA_SCALE
from recipes.train.lm.settings import Settings


class TrainingLayers(Layers):
    """The steps of one layer on one batch, on one device. Without a random key there is no dropout."""

    def __init__(self, settings: Settings, batch: Batch, key: Array | None) -> None:
        super().__init__(zoo if settings.ops == "zoo" else zoo.reference)
        self.settings, self.key = settings, key
        self.positions, self.segments = batch.positions, batch.segments if settings.pack else None
        self.balance_loss = jnp.zeros((), jnp.float32)

    def fetch(self, weights: Params) -> Params:
        """The weights as the steps use them. Mixed precision keeps them in float32, and rounds a copy."""
        return {name: x.astype(self.settings.dtype) for name, x in weights.items()}

    def linear(self, x: Array, weights: Params, name: str) -> Array:
        y = self.multiply(x, weights, name)
        if f"{name}_a" in weights:  # LoRA
            y += self.multiply(LORA_SCALE * self.multiply(x, weights, f"{name}_a"), weights, f"{name}_b")
        return y

    def multiply(self, x: Array, weights: Params, name: str) -> Array:
        return super().linear(x, weights, name)

    def attention(self, query: Array, key: Array, value: Array, window: Window = None) -> Array:
        return self.ops.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True, segment_ids=self.segments, window=window
        )

    def experts(self, x: Array, weights: Params, k: int) -> Array:
        y, balance = self.ops.moe(
            x, weights["router"].T, weights["gates"], weights["ups"], weights["downs"], k
        )
        self.balance_loss = balance.astype(jnp.float32)
        return y

    def dropout(self, x: Array) -> Array:
        if self.key is None:
            return x
        self.key, key = jax.random.split(self.key)
        return self.ops.dropout(x, self.settings.dropout, key=key).astype(x.dtype)
