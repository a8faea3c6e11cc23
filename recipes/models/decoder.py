"""A language model of any family: run it, read it from a checkpoint, and write it to one.

A family is a module with `embed`, `layer` and `norm`, which are its arithmetic, and with `read_config`,
`write_config` and `tensors`, which are its file format. Nothing here is compiled: each recipe chooses what
to put under `jax.jit`.
"""

import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax import Array
from safetensors.numpy import save_file

from recipes.models import gpt2, llama, moe
from recipes.models.checkpoint import WEIGHTS, Checkpoint, read_tensor
from recipes.models.config import Config, Settings, refuse_others
from recipes.models.layers import Layers, Params
from recipes.models.tensors import Tensor, from_params, to_params

# By model_type.
FAMILIES: dict[str, Any] = {
    "gpt2": gpt2,
    "llama": llama,
    "mistral": llama,
    "mixtral": moe,
    "qwen2": llama,
    "qwen3": llama,
}
# Where the defaults of transformers differ from those for Llama.
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096}
_DEFAULTS: dict[str, Settings] = {
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
HEAD = "lm_head.weight"


def embed(config: Config, layers: Layers, params: Params, tokens: Array, positions: Array) -> Array:
    """From tokens [batch, length] at positions [batch or 1, length] to states [batch, length, width]."""
    return FAMILIES[config.model_type].embed(config, layers, params, tokens, positions)


def layer(config: Config, layers: Layers, weights: Params, x: Array, positions: Array) -> Array:
    """The states after one layer, whose `weights` are an item of `params["layers"]`."""
    return FAMILIES[config.model_type].layer(config, layers, weights, x, positions)


def final_norm(config: Config, layers: Layers, params: Params, x: Array) -> Array:
    return FAMILIES[config.model_type].norm(config, layers, params, "norm", x)


def head_name(params: Params) -> str:
    """The key of the matrix [vocabulary, width] that turns a state into logits."""
    return "head" if "head" in params else "embedding"


def logits(config: Config, layers: Layers, params: Params, x: Array) -> Array:
    """From the last layer's states [..., width] to a score for each next token, [..., vocabulary]."""
    return layers.linear(final_norm(config, layers, params, x), params, head_name(params))


def forward(config: Config, layers: Layers, params: Params, tokens: Array) -> Array:
    """The whole model, from tokens [batch, length] to logits [batch, length, vocabulary]."""
    positions = jnp.arange(tokens.shape[1])[None]
    x = embed(config, layers, params, tokens, positions)
    for weights in params["layers"]:
        x = layer(config, layers, weights, x, positions)
    return logits(config, layers, params, x)


def read_config(checkpoint: Checkpoint) -> Config:
    """Read config.json, and refuse a model that would be computed wrongly."""
    stored = checkpoint.settings("config.json")
    if (kind := stored.get("model_type")) is None:
        raise ValueError(f"config.json lacks model_type, which must be one of {', '.join(FAMILIES)}.")
    if str(kind) not in FAMILIES:
        raise NotImplementedError(
            f"config.json has model_type = {kind!r}, but only {', '.join(FAMILIES)} are supported."
        )
    # A null overrides a default: it is how Mistral's files turn the window off.
    settings = {name: v for name, v in (_DEFAULTS.get(kind, {}) | stored).items() if v is not None}
    refuse_others(settings, {"architectures": [_architecture(kind)]})
    return FAMILIES[kind].read_config(settings)


def write_config(config: Config, tied: bool) -> Settings:
    """What config.json holds for this model."""
    named = {"model_type": config.model_type, "architectures": [_architecture(config.model_type)]}
    return named | FAMILIES[config.model_type].write_config(config) | {"tie_word_embeddings": tied}


def _architecture(model_type: str) -> str:
    """The class of transformers that predicts the next token."""
    return "GPT2LMHeadModel" if model_type == "gpt2" else f"{model_type.capitalize()}ForCausalLM"


def tensors(config: Config, tied: bool) -> list[Tensor]:
    """The tensors of the model's checkpoint. A tied model uses its embedding as its head."""
    head = Tensor(HEAD, (config.vocab_size, config.hidden_size), ["head"])
    return FAMILIES[config.model_type].tensors(config) + ([] if tied else [head])


def read_params(checkpoint: Checkpoint, config: Config, dtype: Any) -> Params:
    """The weights, as the pytree that `recipes/models/tensors.py` describes."""
    family, files = FAMILIES[config.model_type], checkpoint.weight_files()
    unused = {name for name in files if not name.endswith(family.BUFFERS)}

    def read(tensor: Tensor) -> Array:
        bare = tensor.name.removeprefix(family.PREFIX)  # its name in a model that was saved without a head
        name = bare if bare in files else tensor.name
        unused.discard(name)
        return read_tensor(files, name, tensor.shape, dtype)

    # As in transformers, a head that is stored wins over tie_word_embeddings.
    params = to_params(tensors(config, tied=config.tie_word_embeddings and HEAD not in files), read)
    if unused:
        raise ValueError(f"The checkpoint has the tensor {min(unused)}, for which config.json has no place.")
    return params


def write_model(folder: Path, config: Config, params: Params, **settings: Any) -> None:
    """Write config.json, with any further `settings`, and the weights, as transformers reads them."""
    tied = "head" not in params
    save_file(from_params(tensors(config, tied), params), folder / WEIGHTS, metadata={"format": "pt"})
    text = json.dumps(write_config(config, tied) | settings, indent=2)
    (folder / "config.json").write_text(text + "\n", encoding="utf-8")
