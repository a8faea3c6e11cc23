"""Round a model's weights to 8 or 4 bits, with no data from the user.

In 8 bits, `zoo.quantize` alone is good enough. In 4 bits, two things together halve its damage:

- The key and value matrices stay in 8 bits. They are small, and their errors reach every later token.
- An error in a weight is multiplied by that weight's input, and a few inputs are far larger than the rest.
  So each group gets the scale with the least  Σ mean(input²) · error².  Which inputs are large depends
  little on the text, so they are measured on random tokens.

The importance matrix of llama.cpp weights errors in the same way, with sizes measured on real text.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import zoo
from recipes.models import decoder
from recipes.models.config import Config
from recipes.models.layers import Layers, Params

KINDS = ("int8", "int4")
EXPERTS = ("gates", "ups", "downs")
IN_4_BITS = ("query", "out", "gate", "up", "down", *EXPERTS)
IN_8_BITS = ("key", "value", "embedding", "head")  # the rest, such as norms and biases, stay floats
CLIPS = (1.0, 0.96, 0.92, 0.88, 0.84)  # the shares of a group's range to try
GROUP = 32
PROBE_TOKENS = 256


def quantize_params(config: Config, params: Params, kind: str) -> Params:
    """`params`, with each large matrix as a `zoo.Quantized`."""
    sizes = input_sizes(config, params) if kind == "int4" else [{}] * config.num_hidden_layers

    def rounded(name: str, weight: Any, sizes: dict[str, Array]) -> Any:
        if name not in IN_4_BITS + IN_8_BITS:
            return weight
        matrix = as_matrix(weight)
        if kind == "int8" or name in IN_8_BITS:
            return zoo.quantize(matrix)
        # The inputs of experts are not measured, and count alike.
        return search_int4(matrix, sizes.get(name, np.ones(matrix.shape[1], np.float32)))

    layers = [
        {name: rounded(name, weight, layer_sizes) for name, weight in weights.items()}
        for weights, layer_sizes in zip(params["layers"], sizes, strict=True)
    ]
    return {name: rounded(name, weight, {}) for name, weight in params.items()} | {"layers": layers}


def as_matrix(weight: Array) -> Array:
    """A stack of experts, [experts, in, out], is rounded as one matrix, [experts × out, in]."""
    return weight if weight.ndim == 2 else weight.mT.reshape(-1, weight.shape[1])


def weight_bytes(params: Params) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(params))


class _Recording(Layers):
    """Notes the mean square of each input of each matrix."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[str, Array] = {}

    def linear(self, x: Array, weights: Params, name: str) -> Array:
        self.sizes[name] = jnp.square(x.astype(jnp.float32)).mean(axis=(0, 1))
        return super().linear(x, weights, name)


@functools.partial(jax.jit, static_argnums=0)
def _recorded_layer(config: Config, weights: Params, x: Array, positions: Array) -> tuple[Array, Params]:
    layers = _Recording()
    return decoder.layer(config, layers, weights, x, positions), layers.sizes


def input_sizes(config: Config, params: Params) -> list[dict[str, Array]]:
    """For each matrix of each layer, the mean square of each input while the model reads random tokens."""
    positions = np.arange(min(PROBE_TOKENS, config.max_position_embeddings))[None]
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=positions.shape)
    x = decoder.embed(config, Layers(), params, jnp.asarray(tokens), jnp.asarray(positions))
    sizes = []
    for weights in params["layers"]:
        x, layer_sizes = _recorded_layer(config, weights, x, positions)
        sizes.append(layer_sizes)
    return sizes


@jax.jit
def search_int4(matrix: Array, sizes: Array) -> zoo.Quantized:
    """A matrix [out, in] in 4 bits, with a small Σ sizes · error² in each group. `sizes` is [in]."""
    rows, width = matrix.shape

    def in_groups(x: Array) -> Array:
        return jnp.pad(x.astype(jnp.float32), [(0, 0), (0, -width % GROUP)]).reshape(len(x), -1, GROUP)

    w, importance = in_groups(matrix), in_groups(sizes[None])
    low, high = w.min(axis=2, keepdims=True, initial=0), w.max(axis=2, keepdims=True, initial=0)

    def attempt(clip: Array) -> tuple[zoo.Quantized, Array]:
        """Clipping costs the largest weights some accuracy, and gives all the others a finer step."""
        clipped = jnp.clip(w, clip * low, clip * high).reshape(rows, -1)[:, :width]
        rounded = zoo.quantize(clipped, bits=4, group_size=GROUP)
        back = in_groups(zoo.dequantize(rounded))
        # With the codes fixed, least squares gives the best scale.
        stretch = (importance * back * w).sum(axis=2) / (importance * back * back).sum(axis=2)
        stretch = jnp.where(jnp.isfinite(stretch), stretch, 1)
        error = (importance * jnp.square(stretch[..., None] * back - w)).sum(axis=2)
        scales = rounded.scales * stretch.T[:, None]
        return zoo.Quantized(rounded.values, scales, rounded.zeros, width), error.T[:, None]

    # Every part of a 4-bit matrix is [groups, ..., rows], so each group can take its own best attempt.
    attempts, errors = lax.map(attempt, jnp.array(CLIPS, jnp.float32))
    best = errors.argmin(axis=0, keepdims=True)
    return jax.tree.map(lambda part: jnp.take_along_axis(part, best, axis=0)[0], attempts)
