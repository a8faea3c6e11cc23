"""A language model's sizes, and the checks on the config.json that they come from."""

import dataclasses
import math
from typing import Any

Settings = dict[str, Any]  # what config.json holds, less its nulls


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """How RoPE's angles are slowed to stretch the context. The last three are for "llama3" alone."""

    rope_type: str
    factor: float
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_max_position_embeddings: int | None = None


@dataclasses.dataclass(frozen=True)
class Config:
    """The sizes of a model of any family, mostly under the names that Hugging Face gives them for Llama."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    norm_eps: float = 1e-5
    tie_word_embeddings: bool = True
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    gelu: str = "tanh"  # GPT-2's form of GELU, as `zoo.gelu` names it
    num_local_experts: int = 0
    num_experts_per_tok: int = 0
    biases: tuple[str, ...] = ()  # the matrices of a Llama layer that have one, such as "query"
    qk_norm: bool = False  # whether each head's query and key are normalized before RoPE
    sliding_window: int | None = None  # the most keys that a query sees, its own included


def setting(settings: Settings, name: str, kind: type, default: Any = None, file: str = "config.json") -> Any:
    """A flag or a positive number. One without a default must be there."""
    value = settings.get(name, default)
    if value is None:
        raise ValueError(f"{file} lacks {name}.")
    if kind is bool:
        rule, follows_it = "true or false", type(value) is bool
    else:
        rule = "a whole number above 0" if kind is int else "a number above 0"
        follows_it = type(value) in (int, kind) and 0 < value < math.inf
    if not follows_it:
        raise ValueError(f"{name} in {file} must be {rule}, but is {value!r}.")
    return value


def refuse_others(settings: Settings, fixed: Settings, file: str = "config.json") -> None:
    """Refuse a model that would be computed wrongly. `fixed` gives each setting its one supported value."""
    # auto_map points to a model's own Python code.
    for name, supported in (fixed | {"quantization_config": None, "auto_map": None}).items():
        if settings.get(name, supported) != supported:
            fix = "that is not supported" if supported is None else f"only {supported!r} is supported"
            raise NotImplementedError(f"{file} has {name} = {settings[name]!r}, but {fix}.")
