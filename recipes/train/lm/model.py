"""The model to train: its sizes, its first weights, LoRA's adapters, and its files.

The weights are the pytree of `recipes/models/tensors.py` with one change. Its "layers" is not a list of
dicts but one dict, whose arrays have the layer as their first axis. A loop over that axis compiles one layer.
"""

import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from recipes.models import adapter, decoder
from recipes.models.adapter import ADAPTED
from recipes.models.config import Config
from recipes.models.layers import Params
from recipes.models.tensors import Tensor, to_params
from recipes.train.lm.settings import MODEL_TYPES, Settings
from recipes.train.lm.tokenizer import Vocabulary

LORA_SCALE = 2.0  # α / rank, in the terms of Hu and others (2021)


def new_config(settings: Any, vocab_size: int) -> Config:
    """The sizes of a new model, whose `Settings` hold no None."""
    width, heads, arch = settings.width, settings.heads, settings.arch
    if width % heads:
        raise ValueError(f"--heads must divide --width, but they are {heads} and {width}.")
    if arch != "gpt2" and width // heads % 2:
        raise ValueError(f"RoPE turns pairs, so --width / --heads must be even, but is {width // heads}.")
    # All three do about the same work for a token: SwiGLU has three matrices, and a token meets two experts.
    inner = {"gpt2": 4 * width, "llama": 16 * math.ceil(width / 6), "moe": 8 * math.ceil(width / 6)}
    return Config(
        model_type=MODEL_TYPES[arch],
        vocab_size=vocab_size,
        hidden_size=width,
        intermediate_size=inner[arch],
        num_hidden_layers=settings.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=width // heads,
        max_position_embeddings=settings.context,
        num_local_experts=(settings.experts or 4) if arch == "moe" else 0,
        num_experts_per_tok=2 if arch == "moe" else 0,
    )


def check_pretrained(settings: Settings, config: Config) -> None:
    """Refuse flags that contradict the model that --init names."""
    its_own = {
        "arch": {kind: arch for arch, kind in MODEL_TYPES.items()}.get(config.model_type, config.model_type),
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "width": config.hidden_size,
        "experts": config.num_local_experts,
    }
    for name, value in its_own.items():
        if (given := getattr(settings, name)) not in (None, value):
            raise ValueError(f"--{name} is {given}, but the model of --init has {value}. Leave it out.")
    if (settings.context or 0) > (most := config.max_position_embeddings):
        raise ValueError(f"--context is {settings.context}, but the model of --init holds {most}.")


def new_params(config: Config, seed: int) -> Params:
    """Random weights, as GPT-2 draws them."""
    random = np.random.default_rng(seed)

    def draw(tensor: Tensor) -> Any:
        name = tensor.keys[0]
        if len(tensor.shape) == 1:
            return np.full(tensor.shape, 0 if name.endswith("_bias") else 1, np.float32)
        # Each layer adds twice to the residual stream, whose variance should not grow with the depth.
        depth = 2 * config.num_hidden_layers if name in ("out", "down", "downs") else 1
        return random.standard_normal(tensor.shape, np.float32) * (0.02 / math.sqrt(depth))

    return stacked(to_params(decoder.tensors(config, tied=True), draw))


def stacked(params: Params) -> Params:
    params = jax.tree.map(np.asarray, params)
    return params | {"layers": jax.tree.map(lambda *layers: np.stack(layers), *params["layers"])}


def new_adapters(params: Params, rank: int, seed: int) -> Params:
    """LoRA trains two thin matrices beside each frozen W, which then acts as W + scale · B A.

    B starts at 0, so that the adapted model starts as the pretrained one.
    """
    random, adapters = np.random.default_rng(seed), {}
    for name in filter(params["layers"].__contains__, ADAPTED):
        layers, outputs, inputs = params["layers"][name].shape
        adapters[f"{name}_a"] = random.standard_normal((layers, rank, inputs), np.float32) / math.sqrt(inputs)
        adapters[f"{name}_b"] = np.zeros((layers, outputs, rank), np.float32)
    return {"layers": adapters}


def joined(frozen: Params, trained: Params) -> Params:
    return frozen | trained | {"layers": frozen.get("layers", {}) | trained["layers"]}


def write(folder: Path, config: Config, params: Params, vocabulary: Vocabulary) -> None:
    """Write the model and its tokenizer in Hugging Face's format, with any adapters merged in."""
    layers = jax.tree.map(np.asarray, params["layers"])
    for name in ADAPTED:
        if f"{name}_a" in layers:
            layers[name] = layers[name] + LORA_SCALE * layers.pop(f"{name}_b") @ layers.pop(f"{name}_a")
    start, ends = next(iter(vocabulary.start_tokens), None), vocabulary.end_tokens
    # Without these two, transformers would assume the tokens of the original GPT-2 or Llama.
    tokens = {"bos_token_id": start, "eos_token_id": ends[0] if len(ends) == 1 else ends or None}
    decoder.write_model(
        folder, config, params | {"layers": _one_by_one(config, layers)}, dtype="float32", **tokens
    )
    vocabulary.write(folder)


def write_adapter(folder: Path, config: Config, adapters: Params, base: str) -> None:
    """Write LoRA's matrices alone, in PEFT's format. `base` names the model that they belong to."""
    layers = jax.tree.map(np.asarray, adapters["layers"])
    adapter.write(folder, config, _one_by_one(config, layers), LORA_SCALE, base)


def _one_by_one(config: Config, layers: Params) -> list[Params]:
    return [{name: x[n] for name, x in layers.items()} for n in range(config.num_hidden_layers)]
