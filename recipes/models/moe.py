"""Llama with a mixture of experts as its feed-forward step, as in Mixtral (Jiang and others, 2024)."""

import dataclasses

from jax import Array

from recipes.models import llama
from recipes.models.config import Config, Settings, setting
from recipes.models.layers import Layers, Params
from recipes.models.tensors import Tensor

PREFIX, BUFFERS = llama.PREFIX, llama.BUFFERS
embed, norm = llama.embed, llama.norm


def layer(config: Config, layers: Layers, weights: Params, x: Array, positions: Array) -> Array:
    h = norm(config, layers, weights, "attention_norm", x)
    x = x + llama.attend(config, layers, weights, h, positions)
    h = norm(config, layers, weights, "feed_forward_norm", x)
    return x + layers.dropout(layers.experts(h, weights, config.num_experts_per_tok))


def read_config(settings: Settings) -> Config:
    experts = setting(settings, "num_local_experts", int, 8)
    chosen = setting(settings, "num_experts_per_tok", int, 2)
    if chosen > experts:
        raise ValueError(f"num_experts_per_tok is {chosen}, but num_local_experts is only {experts}.")
    return dataclasses.replace(
        llama.read_config(settings), num_local_experts=experts, num_experts_per_tok=chosen
    )


def write_config(config: Config) -> Settings:
    names = ("num_local_experts", "num_experts_per_tok")
    return llama.write_config(config) | {name: getattr(config, name) for name in names}


def tensors(config: Config) -> list[Tensor]:
    width, inner = config.hidden_size, config.intermediate_size
    in_an_expert = [
        ("gates", "w1", (inner, width)),
        ("ups", "w3", (inner, width)),
        ("downs", "w2", (width, inner)),
    ]
    stored = [tensor for tensor in llama.tensors(config) if ".mlp." not in tensor.name]
    for n in range(config.num_hidden_layers):
        block = f"model.layers.{n}.block_sparse_moe"
        stored.append(Tensor(f"{block}.gate.weight", (config.num_local_experts, width), ["router"], n))
        stored += [
            Tensor(f"{block}.experts.{e}.{name}.weight", shape, [key], n, transposed=True, expert=e)
            for e in range(config.num_local_experts)
            for key, name, shape in in_an_expert
        ]
    return stored
