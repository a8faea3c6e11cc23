"""A LoRA adapter (Hu and others, 2021) in the format of Hugging Face's PEFT.

    adapter_config.json          the rank, α, the adapted modules, and the model that they belong to
    adapter_model.safetensors    A [rank, in] and B [out, rank] for each module

A module's matrix W then acts as W + α / rank · B A.
"""

import json
import logging
import math
import os
import re
from pathlib import Path, PurePath

import jax
import numpy as np
import scipy  # which loads a submodule when it is first used
from safetensors.numpy import save_file

from recipes.models import decoder
from recipes.models.checkpoint import Checkpoint, read_tensor, tensor_files
from recipes.models.config import Config, Settings, setting
from recipes.models.layers import Params
from recipes.models.tensors import Tensor

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTED = ("query", "key", "value", "out", "gate", "up", "down")
_NAME = "base_model.model.{}.lora_{}.weight"
# PEFT's settings for other arithmetic than the above. Those that only add tensors are refused by the tensor.
_VARIANTS = re.compile(r"use_(?!rslora).*|(arrow|kasa)_config|alora_invocation_tokens|layer_replication")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # others, such as PiSSA, also change W


def modules(config: Config) -> dict[str, Tensor]:
    """The matrices that can be adapted, by the names of their modules in transformers."""
    stored = decoder.tensors(config, tied=True)
    return {tensor.name.removesuffix(".weight"): tensor for tensor in stored if tensor.keys[0] in ADAPTED}


def write(folder: Path, config: Config, layers: list[Params], scale: float, base: str) -> None:
    """Write each layer's "query_a", "query_b" and so on. `scale` is α / rank, and `base` names the model."""
    tensors, ranks, rank = {}, {}, len(layers[0]["query_a"])
    for module, tensor in modules(config).items():
        a, b = ([layers[tensor.layer or 0][f"{key}_{x}"] for key in tensor.keys] for x in "ab")
        # GPT-2 has one matrix for the query, key and value. Their adapters make one of three times the rank.
        tensors[_NAME.format(module, "A")] = np.concatenate(a)
        tensors[_NAME.format(module, "B")] = scipy.linalg.block_diag(*b)
        ranks[module.rpartition(".")[2]] = rank * len(a)
    others = {name: own for name, own in ranks.items() if own != rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "target_modules": sorted(ranks),
        "r": rank,
        "lora_alpha": round(scale * rank),
        "rank_pattern": others,
        "alpha_pattern": {name: round(scale * own) for name, own in others.items()},
        "fan_in_fan_out": config.model_type == "gpt2",  # whose files hold W transposed
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    (folder / SETTINGS).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


class Adapter:
    """An adapter from a folder or from the Hub. One that would be computed wrongly is refused."""

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        self.checkpoint = Checkpoint(name_or_folder, SETTINGS)
        inner = self.checkpoint.folder / "adapter"  # as in a training run's folder
        if (inner / SETTINGS).is_file() and not self.checkpoint.has(SETTINGS):
            raise ValueError(f"{self.checkpoint.name} is not an adapter, but {inner} is. Give that.")
        self._settings: Settings = self.checkpoint.settings(SETTINGS)
        refused = [name for name, value in self._settings.items() if value and _VARIANTS.fullmatch(name)]
        if self._settings.get("peft_type") != "LORA":
            refused.append("peft_type")
        if self._settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
            refused.append("init_lora_weights")
        if refused:
            value = self._settings.get(refused[0])
            raise NotImplementedError(
                f"{SETTINGS} has {refused[0]} = {value!r}, but only plain LoRA is supported."
            )
        self._files = tensor_files(self.checkpoint.path(WEIGHTS))
        if not self._files:
            raise ValueError(f"{self.checkpoint.path(WEIGHTS)} holds no tensor, so it would change nothing.")

    def merged(self, model: Checkpoint, config: Config, params: Params) -> Params:
        """The model's `params`, with the adapter added to their matrices."""
        base, adaptable = str(self._settings.get("base_model_name_or_path") or ""), modules(config)
        advice = f"It was made for {base or 'another model'}: give that as the model."
        places = {_NAME.format(module, x): module for module in adaptable for x in "AB"}
        if strangers := self._files.keys() - places.keys():
            raise ValueError(
                f"The adapter has the tensor {min(strangers)}, but only the matrices of this model's "
                f"attention and feed-forward steps can be adapted. Its model is {base or 'not named'}."
            )
        layers = [dict(weights) for weights in params["layers"]]
        for module in sorted({places[name] for name in self._files}):
            tensor = adaptable[module]
            outputs, inputs = tensor.shape[::-1] if tensor.transposed else tensor.shape
            rank = self._own(module, "r", "rank_pattern", int)
            a, b = (
                np.asarray(read_tensor(self._files, _NAME.format(module, x), None, "float32")) for x in "AB"
            )
            if (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
                raise ValueError(
                    f"The adapter's matrices for {module} have shapes {a.shape} and {b.shape}, but this "
                    f"model and rank {rank} call for {(rank, inputs)} and {(outputs, rank)}. {advice}"
                )
            alpha = self._own(module, "lora_alpha", "alpha_pattern", float)
            scale = alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)
            weights = layers[tensor.layer or 0]
            for key, change in zip(tensor.keys, np.split(scale * b @ a, len(tensor.keys)), strict=True):
                total = np.asarray(weights[key], np.float32) + change
                weights[key] = jax.device_put(total.astype(weights[key].dtype))
        if base and PurePath(base).name != model.folder.resolve().name and base != model.name:
            logging.getLogger(__name__).warning(
                "The adapter was made for %s, and is used on %s.", base, model.name
            )
        return params | {"layers": layers}

    def _own(self, module: str, name: str, patterns: str, kind: type) -> float:
        """A module's setting: that of the first pattern that its name ends with, or else the common one."""
        try:
            by_pattern = (self._settings.get(patterns) or {}).items()
            own = [value for pattern, value in by_pattern if re.match(rf"(.*\.)?({pattern})$", module)]
        except (AttributeError, re.error):
            raise ValueError(f"{patterns} in {SETTINGS} must map regular expressions to numbers.") from None
        return setting({name: own[0]} if own else self._settings, name, kind, 8, SETTINGS)
