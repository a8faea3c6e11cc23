"""Read a model in Hugging Face's format, from a folder or from the Hub.

    config.json                     the architecture and its sizes
    generation_config.json          optional: the tokens that end a text
    tokenizer.json                  text to token ids and back
    model.safetensors               the weights, or
    model.safetensors.index.json    which of several shards holds each weight

Only JSON and safetensors are read. Other weight formats are pickles, which can run code when opened.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from recipes.extra import missing_extra

try:
    import huggingface_hub as hub
    import safetensors
    from huggingface_hub import errors
    from tokenizers import Tokenizer
except ModuleNotFoundError as missing:
    raise missing_extra(missing) from None

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    """A model's files. One from the Hub is downloaded when it is first needed, and kept for next time."""

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name_or_folder)
        self.folder = Path(self.name).expanduser()
        self.revision = None
        if not (self.name and self.folder.is_dir()):
            if self.folder.is_file():
                raise ValueError(f"{self.name} is a file. Give the folder that holds config.json.")
            if not isinstance(name_or_folder, str):
                raise FileNotFoundError(f"There is no folder {self.name}.")
            config = _download(self.name, "config.json", revision=None)
            if config is None:
                raise FileNotFoundError(f"{self.name!r} is not a folder, nor a model on Hugging Face.")
            # The folder is named after its commit, so the other files come from the same version.
            self.folder, self.revision = config.parent, config.parent.name

    def has(self, file: str) -> bool:
        if (self.folder / file).is_file():
            return True
        return self.revision is not None and _download(self.name, file, self.revision) is not None

    def path(self, file: str) -> Path:
        if not self.has(file):
            raise FileNotFoundError(f"The model {self.name} lacks the file {file}.")
        return self.folder / file

    def settings(self, file: str) -> dict[str, Any]:
        path = self.path(file)
        with _reading(path):
            settings = json.loads(path.read_bytes())
            if not isinstance(settings, dict):
                raise ValueError("it must hold a JSON object")
        return settings

    def tokenizer(self) -> Tokenizer:
        path = self.path("tokenizer.json")
        with _reading(path):
            tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
        # These two are often saved along from training, and would silently change a prompt.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a text: those of generation_config.json, or else those of config.json."""
        for file in filter(self.has, ["generation_config.json", "config.json"]):
            value = self.settings(file).get("eos_token_id")
            if value is not None:
                ids = value if isinstance(value, list) else [value]
                if any(type(token) is not int for token in ids):
                    raise ValueError(
                        f"eos_token_id in {file} must be a token id or a list, but is {value!r}."
                    )
                return frozenset(ids)
        return frozenset()

    def weight_files(self) -> dict[str, Path]:
        """The file that holds each tensor. Where there is an index, files that it leaves out are not read."""
        if not (self.folder / INDEX).is_file() and self.has(WEIGHTS):
            path = self.path(WEIGHTS)
            with _reading(path), safetensors.safe_open(path, "numpy") as file:
                return dict.fromkeys(file.keys(), path)
        if not self.has(INDEX):
            raise FileNotFoundError(
                f"The model {self.name} has neither {WEIGHTS} nor {INDEX}. Pickles such as pytorch_model.bin "
                "are never loaded: convert them to safetensors."
            )
        shards = self.settings(INDEX).get("weight_map")
        if not isinstance(shards, dict) or any(Path(str(shard)).name != shard for shard in shards.values()):
            raise ValueError(f"weight_map in {INDEX} must give each tensor the name of a file beside it.")
        return {tensor: self.path(shard) for tensor, shard in shards.items()}


def read_tensor(files: dict[str, Path], name: str, shape: tuple[int, ...], dtype: Any) -> Array:
    """One tensor from the `weight_files` of a checkpoint, which must have the given shape."""
    if name not in files:
        raise ValueError(f"The checkpoint lacks the tensor {name}. Does config.json belong to these weights?")
    with _reading(files[name]), safetensors.safe_open(files[name], "numpy") as file:
        stored = file.get_slice(name).get_dtype()
        tensor = file.get_tensor(name) if stored in ("F64", "F32", "F16", "BF16") else None
    if tensor is None:
        raise NotImplementedError(f"{name} is stored as {stored}, but quantized weights are not supported.")
    if tensor.shape != shape:
        raise ValueError(f"config.json calls for {name} of shape {shape}, but it has shape {tensor.shape}.")
    return jax.device_put(tensor.astype(jnp.dtype(dtype)))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tokenizers raises nothing more specific
        raise ValueError(f"Cannot read {path}: {error}. Replace it with a good copy.") from error


def _download(model: str, file: str, revision: str | None) -> Path | None:
    """A file from the Hub, or None if there is no such file. What is cached needs no network."""
    try:
        cached = hub.try_to_load_from_cache(model, file, revision=revision)
        if cached is not None:  # a path, or a mark that the Hub has no such file
            return Path(cached) if isinstance(cached, str) else None
        return Path(hub.hf_hub_download(model, file, revision=revision))
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{model} is gated. Ask for access on its Hugging Face page, then run: hf auth login"
        ) from error
    except (errors.HFValidationError, errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError):
        return None
    except Exception as error:  # the HTTP client's errors have no base that every version of the Hub shares
        response = getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) == 404:  # a mirror's answer, without the Hub's own headers
            return None
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise OSError(
            f"Cannot download {file} of {model} from Hugging Face: {cause}. "
            "Check the name and your connection, or give a folder that holds the model."
        ) from error
