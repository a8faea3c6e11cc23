"""The Llama architecture (Touvron and others, 2023), and the families that differ from it in a line or two.

x = embedding(tokens)
for each layer:
    x = x + attention(rms_norm(x))      with RoPE, and several query heads to a key head
    x = x + swiglu_feed_forward(rms_norm(x))
logits = linear(rms_norm(x))

    mistral     a query sees only a sliding window of the latest keys
    qwen2       queries, keys and values have biases
    qwen3       each head's query and key are normalized
"""

from jax import Array

from recipes.models import rope
from recipes.models.config import Config, Settings, refuse_others, setting
from recipes.models.layers import Layers, Params, join_heads, split_heads
from recipes.models.tensors import Tensor

PREFIX = "model."
BUFFERS = ("rotary_emb.inv_freq",)  # stored by some files, though it follows from the config
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_FIXED = {"hidden_act": "silu", "mlp_bias": False, "rope_interleaved": False, "partial_rotary_factor": 1}
_QKV, _QWEN = ("query", "key", "value"), ("qwen2", "qwen3")


def embed(config: Config, layers: Layers, params: Params, tokens: Array, positions: Array) -> Array:
    return layers.dropout(layers.embedding(tokens, params["embedding"]))


def layer(config: Config, layers: Layers, weights: Params, x: Array, positions: Array) -> Array:
    x = x + attend(config, layers, weights, norm(config, layers, weights, "attention_norm", x), positions)
    h = norm(config, layers, weights, "feed_forward_norm", x)
    h = layers.ops.swiglu(layers.linear(h, weights, "gate"), layers.linear(h, weights, "up"))
    return x + layers.dropout(layers.linear(h, weights, "down"))


def attend(config: Config, layers: Layers, weights: Params, x: Array, positions: Array) -> Array:
    q, k, v = (split_heads(layers.linear(x, weights, n), config.head_dim) for n in _QKV)
    if config.qk_norm:
        q, k = norm(config, layers, weights, "query_norm", q), norm(config, layers, weights, "key_norm", k)
    cos, sin = rope.rotation(config, positions)
    sliding = {"window": (config.sliding_window - 1, 0)} if config.sliding_window else {}
    h = layers.attention(layers.ops.rope(q, cos, sin), layers.ops.rope(k, cos, sin), v, **sliding)
    return layers.dropout(layers.linear(join_heads(h), weights, "out"))


def norm(config: Config, layers: Layers, weights: Params, name: str, x: Array) -> Array:
    return layers.ops.rms_norm(x, x.shape[-1:], weights[name], config.norm_eps)


def read_config(settings: Settings) -> Config:
    """The defaults are those of transformers."""
    refuse_others(settings, _FIXED)
    sizes = {name: setting(settings, name, int) for name in _SIZES}
    heads = sizes["num_attention_heads"]
    key_heads = setting(settings, "num_key_value_heads", int, heads)
    head_dim = setting(settings, "head_dim", int, sizes["hidden_size"] // heads)
    if heads % key_heads or head_dim % 2:
        raise ValueError(
            "num_key_value_heads must divide num_attention_heads, and head_dim must be even, but they "
            f"are {key_heads}, {heads} and {head_dim}."
        )
    kind = settings["model_type"]
    with_bias = (*_QKV, "out") if setting(settings, "attention_bias", bool, False) else ()
    return Config(
        model_type=kind,
        num_key_value_heads=key_heads,
        head_dim=head_dim,
        max_position_embeddings=setting(settings, "max_position_embeddings", int, 2048),
        norm_eps=setting(settings, "rms_norm_eps", float, 1e-6),
        tie_word_embeddings=setting(settings, "tie_word_embeddings", bool, False),
        biases={"qwen2": _QKV, "qwen3": with_bias, "llama": with_bias}.get(kind, ()),
        qk_norm=kind == "qwen3",
        sliding_window=_read_window(settings, sizes["num_hidden_layers"]),
        **sizes,
        **rope.read(settings),
    )


def _read_window(settings: Settings, depth: int) -> int | None:
    """Qwen's files name a window even when it is off, and may give it to some layers only."""
    kind = settings["model_type"]
    if kind == "llama":
        refuse_others(settings, {"sliding_window": None})
    is_on = kind not in _QWEN or setting(settings, "use_sliding_window", bool, False)
    if not is_on or "sliding_window" not in settings:
        return None
    full = settings.get("max_window_layers", 28) if kind in _QWEN else 0  # the first layers, which have none
    if type(full) is not int:
        raise ValueError(f"max_window_layers in config.json must be a whole number, but is {full!r}.")
    kinds = settings.get(
        "layer_types", ["full_attention" if n < full else "sliding_attention" for n in range(depth)]
    )
    if kinds not in (["full_attention"] * depth, ["sliding_attention"] * depth):
        name = "layer_types" if "layer_types" in settings else "max_window_layers"
        raise NotImplementedError(
            f"config.json has {name} = {settings.get(name, full)!r}, but a sliding window is supported "
            "only in all layers or in none."
        )
    return setting(settings, "sliding_window", int) if kinds[0] == "sliding_attention" else None


def write_config(config: Config) -> Settings:
    names = (*_SIZES, "num_key_value_heads", "head_dim", "max_position_embeddings")
    sizes = {name: getattr(config, name) for name in names}
    settings = sizes | {"hidden_act": "silu", "rms_norm_eps": config.norm_eps} | rope.write(config)
    if "out" in config.biases:
        settings["attention_bias"] = True
    if config.model_type != "llama":
        settings["sliding_window"] = config.sliding_window
    if config.model_type in _QWEN and config.sliding_window:
        settings |= {"use_sliding_window": True, "max_window_layers": 0}
    return settings


def tensors(config: Config) -> list[Tensor]:
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    in_a_layer = {
        "attention_norm": ("input_layernorm", (width,)),
        "query": ("self_attn.q_proj", (queries, width)),
        "key": ("self_attn.k_proj", (keys, width)),
        "value": ("self_attn.v_proj", (keys, width)),
        "out": ("self_attn.o_proj", (width, queries)),
        "feed_forward_norm": ("post_attention_layernorm", (width,)),
        "gate": ("mlp.gate_proj", (inner, width)),
        "up": ("mlp.up_proj", (inner, width)),
        "down": ("mlp.down_proj", (width, inner)),
    }
    if config.qk_norm:
        in_a_layer["query_norm"] = ("self_attn.q_norm", (config.head_dim,))
        in_a_layer["key_norm"] = ("self_attn.k_norm", (config.head_dim,))
    stored = [Tensor("model.embed_tokens.weight", (config.vocab_size, width), ["embedding"])]
    for n in range(config.num_hidden_layers):
        for key, (name, shape) in in_a_layer.items():
            stored.append(Tensor(f"model.layers.{n}.{name}.weight", shape, [key], n))
            if key in config.biases:
                stored.append(Tensor(f"model.layers.{n}.{name}.bias", shape[:1], [f"{key}_bias"], n))
    return [*stored, Tensor("model.norm.weight", (width,), ["norm"])]
