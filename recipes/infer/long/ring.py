"""Prefill on several devices, each of which takes a part of the prompt and holds all the weights.

Only attention looks at other tokens, so it is the only step that changes: `zoo.ring_attention` passes the
keys and values from device to device. After each layer they are stored in the cache, on the first device,
where decoding goes on as usual.
"""

import contextlib
import functools

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import zoo
from recipes.infer.long.reader import Reader
from recipes.infer.paged_model import embed
from recipes.models import decoder
from recipes.models.config import Config
from recipes.models.layers import Layers, Params, Window

AXIS = "sequence"
SPLIT = P(None, AXIS)  # of [batch, length, ...]


class RingLayers(Layers):
    """Notes this device's keys and values, as [batch, length, key heads, head_dim]."""

    def attention(self, query: Array, key: Array, value: Array, window: Window = None) -> Array:
        self.to_cache = key.swapaxes(1, 2), value.swapaxes(1, 2)
        return zoo.ring_attention(query, key, value, AXIS, is_causal=True, enable_gqa=True, window=window)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _layer(config: Config, mesh: Mesh, weights: Params, x: Array, positions: Array) -> tuple[Array, tuple]:
    @jax.shard_map(mesh=mesh, in_specs=(P(), SPLIT, SPLIT), out_specs=SPLIT)
    def on_each_device(weights: Params, x: Array, positions: Array) -> tuple[Array, tuple]:
        layers = RingLayers()
        return decoder.layer(config, layers, weights, x, positions), layers.to_cache

    return on_each_device(weights, x, positions)


_write = jax.jit(zoo.write_pages, donate_argnums=0)


def ring_of(count: int) -> Mesh:
    """A ring of `count` devices. A CPU is split into that many, if JAX has not yet computed anything."""
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", count)
    if count > jax.device_count():
        raise ValueError(
            f"The ring needs {count} devices, but JAX has {jax.device_count()} ({jax.default_backend()}). "
            "Ask for fewer, or set JAX_PLATFORMS=cpu for virtual ones."
        )
    return Mesh(jax.devices()[:count], (AXIS,))


def ring_prefill(reader: Reader, prompt: list[int], mesh: Mesh) -> np.ndarray:
    """As `reader.prefill`, for a reader that has read nothing yet and has room for the whole prompt."""
    paged, length = reader.paged, len(prompt)

    def padded(row: np.ndarray, filler: int) -> np.ndarray:
        """Padding comes last, so no token of the prompt sees it. Slot -1 keeps it out of the cache."""
        return np.pad(row.astype(np.int32), (0, -length % mesh.size), constant_values=filler)[None]

    positions, slots = padded(np.arange(length), 0), padded(np.arange(length), -1)
    x = embed(paged.config, paged.dtype, paged.ends, padded(np.array(prompt), 0), positions)
    x = jax.device_put(x, NamedSharding(mesh, SPLIT))
    for weights in paged.layers:
        x, to_cache = _layer(paged.config, mesh, weights, x, positions)
        keys, values = jax.device_get(to_cache)
        paged.pools.append(
            (_write(paged.empty_pool(), keys, slots), _write(paged.empty_pool(), values, slots))
        )
    reader.cached.tokens += prompt
    return reader.logits(np.asarray(x)[:, length - 1])[0]
