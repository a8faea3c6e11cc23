"""Rotary position embedding (Su and others, 2021): its settings, and the angles that `zoo.rope` turns by."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from recipes.models.config import Config, RopeScaling, Settings, setting

# Each supported kind of scaling, with the settings that it needs.
_KINDS: dict[str, dict[str, type]] = {
    "default": {},
    "linear": {"factor": float},
    "llama3": {
        "factor": float,
        "low_freq_factor": float,
        "high_freq_factor": float,
        "original_max_position_embeddings": int,
    },
}


def read(settings: Settings) -> Settings:
    """RoPE's two fields of a `Config`."""
    # Older files keep rope_theta at the top and call the rest rope_scaling. Newer ones keep both together.
    group = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.get(group) or {}
    if not isinstance(rope, dict):
        raise ValueError(f"{group} in config.json must be a JSON object, but is {rope!r}.")
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    if kind not in _KINDS:
        raise NotImplementedError(
            f"{group} in config.json asks for {kind!r} RoPE scaling. Only linear and llama3 are supported."
        )
    for name in rope.keys() - {"rope_type", "type", "rope_theta", *_KINDS[kind]}:
        if (name, rope[name]) != ("partial_rotary_factor", 1):
            raise NotImplementedError(f"{group} in config.json has {name}, which is not supported.")
    scaling = {name: setting(rope, name, number) for name, number in _KINDS[kind].items()}
    if kind == "llama3" and scaling["low_freq_factor"] >= scaling["high_freq_factor"]:
        raise ValueError(f"low_freq_factor in config.json must be below high_freq_factor, but it has {rope}.")
    return {
        "rope_theta": setting(settings | rope, "rope_theta", float, Config.rope_theta),
        "rope_scaling": RopeScaling(kind, **scaling) if scaling else None,
    }


def write(config: Config) -> Settings:
    """The settings that `read` reads, in the older form, which every version of transformers understands."""
    scaling = dataclasses.asdict(config.rope_scaling) if config.rope_scaling else {}
    return {
        "rope_theta": config.rope_theta,
        "rope_scaling": {name: value for name, value in scaling.items() if value is not None} or None,
    }


def frequencies(config: Config) -> np.ndarray:
    """The angle by which each pair of a head turns from one position to the next."""
    angles = float(config.rope_theta) ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    match config.rope_scaling:
        case RopeScaling("linear", factor):
            angles = angles / factor
        case RopeScaling("llama3", factor, low, high, context) if low and high and context:
            # A pair that turned many times in the original context keeps its speed. A slow one is slowed.
            turns = context * angles / (2 * np.pi)
            kept = np.clip((turns - low) / (high - low), 0, 1)
            angles = kept * angles + (1 - kept) * angles / factor
    return angles.astype(np.float32)


def rotation(config: Config, positions: Array) -> tuple[Array, Array]:
    """The cosines and sines for positions [batch, length], each [batch, 1, length, head_dim / 2]."""
    # The angles are float32 whatever the model's type: bfloat16 cannot tell position 256 from 257.
    angles = positions[:, None, :, None].astype(jnp.float32) * frequencies(config)
    return jnp.cos(angles), jnp.sin(angles)
