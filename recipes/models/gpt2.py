"""The GPT-2 architecture (Radford and others, 2019).

x = embedding(tokens) + embedding(positions)
for each layer:
    x = x + attention(layer_norm(x))
    x = x + gelu_feed_forward(layer_norm(x))
logits = linear(layer_norm(x))
"""

from jax import Array

from recipes.models.config import Config, Settings, refuse_others, setting
from recipes.models.layers import Layers, Params, join_heads, split_heads
from recipes.models.tensors import Tensor

PREFIX = "transformer."
BUFFERS = (".attn.bias", ".attn.masked_bias")  # the causal mask, which some files store
_FIXED = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
_GELU_FORMS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu": "none"}


def embed(config: Config, layers: Layers, params: Params, tokens: Array, positions: Array) -> Array:
    x = layers.embedding(tokens, params["embedding"]) + layers.embedding(positions, params["positions"])
    return layers.dropout(x)


def layer(config: Config, layers: Layers, weights: Params, x: Array, positions: Array) -> Array:
    h = norm(config, layers, weights, "attention_norm", x)
    q, k, v = (split_heads(layers.linear(h, weights, n), config.head_dim) for n in ("query", "key", "value"))
    x = x + layers.dropout(layers.linear(join_heads(layers.attention(q, k, v)), weights, "out"))

    h = norm(config, layers, weights, "feed_forward_norm", x)
    h = layers.ops.gelu(layers.linear(h, weights, "up"), approximate=config.gelu)
    return x + layers.dropout(layers.linear(h, weights, "down"))


def norm(config: Config, layers: Layers, weights: Params, name: str, x: Array) -> Array:
    shape = (config.hidden_size,)
    return layers.ops.layer_norm(x, shape, weights[name], weights[f"{name}_bias"], config.norm_eps)


def read_config(settings: Settings) -> Config:
    """The defaults are those of transformers."""
    refuse_others(settings, _FIXED)
    activation = str(settings.get("activation_function", "gelu_new"))
    if activation not in _GELU_FORMS:
        raise NotImplementedError(
            f"config.json has activation_function = {activation!r}, but only {', '.join(_GELU_FORMS)} are "
            "supported."
        )
    width, heads = setting(settings, "n_embd", int), setting(settings, "n_head", int)
    if width % heads:
        raise ValueError(f"n_head must divide n_embd, but they are {heads} and {width}.")
    return Config(
        model_type="gpt2",
        vocab_size=setting(settings, "vocab_size", int),
        hidden_size=width,
        intermediate_size=setting(settings, "n_inner", int, 4 * width),
        num_hidden_layers=setting(settings, "n_layer", int),
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=width // heads,
        max_position_embeddings=setting(settings, "n_positions", int, 1024),
        norm_eps=setting(settings, "layer_norm_epsilon", float, 1e-5),
        tie_word_embeddings=setting(settings, "tie_word_embeddings", bool, True),
        gelu=_GELU_FORMS[activation],
    )


def write_config(config: Config) -> Settings:
    return {
        "vocab_size": config.vocab_size,
        "n_embd": config.hidden_size,
        "n_inner": config.intermediate_size,
        "n_layer": config.num_hidden_layers,
        "n_head": config.num_attention_heads,
        "n_positions": config.max_position_embeddings,
        "layer_norm_epsilon": config.norm_eps,
        "activation_function": "gelu_new" if config.gelu == "tanh" else "gelu",
    }


def tensors(config: Config) -> list[Tensor]:
    """GPT-2's files hold each matrix as [in, out], and the query, key and value as one."""
    width, inner = config.hidden_size, config.intermediate_size
    in_a_layer = [
        ("ln_1", (width,), ["attention_norm"]),
        ("attn.c_attn", (width, 3 * width), ["query", "key", "value"]),
        ("attn.c_proj", (width, width), ["out"]),
        ("ln_2", (width,), ["feed_forward_norm"]),
        ("mlp.c_fc", (width, inner), ["up"]),
        ("mlp.c_proj", (inner, width), ["down"]),
    ]

    def with_bias(name: str, shape: tuple[int, ...], keys: list[str], n: int | None) -> list[Tensor]:
        return [
            Tensor(f"transformer.{name}.weight", shape, keys, n, transposed=len(shape) == 2),
            Tensor(f"transformer.{name}.bias", shape[-1:], [f"{key}_bias" for key in keys], n),
        ]

    stored = [
        Tensor("transformer.wte.weight", (config.vocab_size, width), ["embedding"]),
        Tensor("transformer.wpe.weight", (config.max_position_embeddings, width), ["positions"]),
    ]
    for n in range(config.num_hidden_layers):
        for name, shape, keys in in_a_layer:
            stored += with_bias(f"h.{n}.{name}", shape, keys, n)
    return stored + with_bias("ln_f", (width,), ["norm"], None)
