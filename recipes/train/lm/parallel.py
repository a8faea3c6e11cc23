"""Training on several devices.

The devices form a mesh with four axes. Each splits something else, and they combine freely:

    axis              splits the batch by    splits the weights by       what travels
    data_parallel     rows                   -                           gradients
    fully_sharded     rows                   the model's width           each layer's weights, and gradients
    ring_attention    positions              -                           keys and values, and gradients
    tensor_parallel   positions              heads and hidden features   activations

So every token belongs to one device, which embeds it, normalizes it and takes its loss. Only the forward
pass is written here. JAX turns each gather into a scattered sum for the backward pass, and sums the
gradient of a weight over the devices that share it.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from recipes.models.config import Config
from recipes.models.layers import Params, Window
from recipes.train.lm.data import Batch
from recipes.train.lm.layers import TrainingLayers
from recipes.train.lm.settings import LAYOUTS, Settings
from recipes.train.lm.step import Loss, batch_loss
from recipes.train.settings import flag

DATA, SHARDS, RING, TENSOR = LAYOUTS
_ROWS, _POSITIONS = (DATA, SHARDS), (RING, TENSOR)
_OPENING, _CLOSING = ("query", "key", "value", "gate", "up"), ("out", "down")  # a block's matrices

# The axis that splits each of a weight's last axes. Any other weight ends in the width, split by SHARDS.
_SPLITS: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys([*_OPENING, "downs"], (TENSOR, SHARDS)),
    **dict.fromkeys([*_CLOSING, "gates", "ups"], (SHARDS, TENSOR)),
    **{f"{name}_bias": (TENSOR,) for name in _OPENING},
    **dict.fromkeys(["query_norm", "key_norm"], (None,)),  # every head has the same
    **{f"{name}_b": (TENSOR, None) for name in _OPENING},  # LoRA's adapters
    **{f"{name}_a": (None, TENSOR) for name in _CLOSING},
    **{f"{name}_b": (SHARDS, None) for name in _CLOSING},
}


def splits(name: str, ndim: int) -> tuple[str | None, ...]:
    """The axis of the mesh that splits each axis of a weight, if any does."""
    last = _SPLITS.get(name, (SHARDS,))
    return (None,) * (ndim - len(last)) + last


class ParallelLayers(TrainingLayers):
    """The steps as one device of the mesh runs them, inside `jax.shard_map`."""

    def __init__(self, settings: Settings, batch: Batch, key: Array | None) -> None:
        # Inside a block, a device has some of the heads for all the positions along TENSOR.
        batch = jax.tree.map(lambda x: lax.all_gather(x, TENSOR, axis=1, tiled=True), batch)
        super().__init__(
            settings, batch, None if key is None else jax.random.fold_in(key, lax.axis_index(LAYOUTS))
        )

    def fetch(self, weights: Params) -> Params:
        def whole(x: Array, axes: tuple[str | None, ...]) -> Array:
            # Said before the rounding, so that the gradients of shared weights are summed in float32.
            x = lax.pcast(x, tuple(axis for axis in LAYOUTS if axis not in axes), to="varying")
            return lax.all_gather(x, SHARDS, axis=axes.index(SHARDS), tiled=True) if SHARDS in axes else x

        return super().fetch({name: whole(x, splits(name, x.ndim)) for name, x in weights.items()})

    def multiply(self, x: Array, weights: Params, name: str) -> Array:
        by_outputs, by_inputs = (axis == TENSOR for axis in splits(name, 2))
        if self.settings.tensor_parallel == 1 or not (by_outputs or by_inputs):
            return super().multiply(x, weights, name)
        # A block opens with all positions and some features, and closes with some positions and all features.
        product = self.ops.all_gather_matmul if by_outputs else self.ops.matmul_reduce_scatter
        return product(x, weights[name].T, TENSOR) + weights.get(f"{name}_bias", 0)

    def attention(self, query: Array, key: Array, value: Array, window: Window = None) -> Array:
        if self.settings.ring_attention == 1:
            return super().attention(query, key, value, window)
        return self.ops.ring_attention(
            query, key, value, RING, is_causal=True, enable_gqa=True, segment_ids=self.segments, window=window
        )

    def experts(self, x: Array, weights: Params, k: int) -> Array:
        y = super().experts(lax.all_gather(x, TENSOR, axis=1, tiled=True), weights, k)
        # The balance loss multiplies two means over the whole batch: a mean of each device's would differ.
        logits = self.ops.linear(x.astype(jnp.float32), weights["router"].astype(jnp.float32))
        count = logits.shape[-1]
        chosen = jax.nn.one_hot(self.ops.moe_route(logits, k).experts, count).mean((0, 1, 2))
        chosen, p = lax.pmean((chosen, self.ops.softmax(logits, dim=-1).mean((0, 1))), LAYOUTS)
        self.balance_loss = count * (chosen * p).sum()
        return lax.psum_scatter(y, TENSOR, scatter_dimension=1, tiled=True)


class Layout:
    """Where the weights and the batches lie, and the loss that works on them there."""

    def __init__(self, settings: Settings, config: Config, context: int) -> None:
        _check_sizes(settings, config, context)
        shape = [getattr(settings, axis) for axis in LAYOUTS]
        needed, devices = math.prod(shape), jax.devices()
        if needed > len(devices) or (needed < len(devices) and jax.process_count() > 1):
            flags = " ".join(f"{flag(axis)} {n}" for axis, n in zip(LAYOUTS, shape, strict=True) if n > 1)
            raise ValueError(
                f"The layout ({flags or 'no flag'}) takes {needed} of {len(devices)} devices. "
                + (
                    f"With several hosts it must take all of them, as --data-parallel {len(devices)} does."
                    if jax.process_count() > 1
                    else f"To try it on a CPU, add --cpu-devices {needed}."
                )
            )
        self.settings, self.config = settings, config
        self.mesh = Mesh(np.array(devices[:needed]).reshape(shape), LAYOUTS, axis_types=(AxisType.Auto,) * 4)

    def loss(self, params: Params, batch: Batch, key: Array | None) -> tuple[Array, Array]:
        """`batch_loss`, of the whole batch."""
        if self.mesh.size == 1:
            return batch_loss(self.settings, self.config, TrainingLayers, params, batch, key)
        own_loss: Loss = functools.partial(batch_loss, self.settings, self.config, ParallelLayers)

        @jax.shard_map(mesh=self.mesh, in_specs=(_specs(params), P(_ROWS, _POSITIONS), P()), out_specs=P())
        def summed(params: Params, batch: Batch, key: Array | None) -> tuple[Array, Array]:
            total, balance = own_loss(params, batch, key)
            return lax.psum(total, LAYOUTS), balance

        return summed(params, batch, key)

    def shardings(self, tree: Any) -> Any:
        """For weights, or for an optimizer's state, whose moments lie with their weights."""
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), _specs(tree))

    def place(self, params: Params) -> Params:
        return jax.tree.map(_put, params, self.shardings(params))

    def place_batch(self, batch: Batch) -> Batch:
        sharding = NamedSharding(self.mesh, P(*[None] * (batch.tokens.ndim - 2), _ROWS, _POSITIONS))
        return Batch(*(_put(x, sharding) for x in batch))


def _specs(tree: Any) -> Any:
    return jax.tree.map_with_path(lambda path, x: P(*splits(path[-1].key, x.ndim)) if x.ndim else P(), tree)


def _put(x: np.ndarray, sharding: NamedSharding) -> Array:
    """Every host has the whole array, and gives its own devices their parts."""
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index].copy())


def _check_sizes(settings: Settings, config: Config, context: int) -> None:
    rules = [
        (_ROWS, "--batch-size", settings.batch_size),
        (_POSITIONS, "--context", context),
        ([SHARDS], "the model's width", config.hidden_size),
        ([TENSOR], "the model's key heads", config.num_key_value_heads),
        ([TENSOR], "the model's hidden features", config.intermediate_size),
    ]
    for axes, name, size in rules:
        used = {axis: getattr(settings, axis) for axis in axes if getattr(settings, axis) > 1}
        if size % math.prod(used.values()):
            flags = " times ".join(f"{flag(axis)} {n}" for axis, n in used.items())
            raise ValueError(f"{flags} must divide {name}, {size}.")
