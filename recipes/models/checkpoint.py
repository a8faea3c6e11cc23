"""Read a model in Hugging Face's format, from a folder or from the Hub.

    config.json                     the architecture and its sizes
    generation_config.json          optional: the tokens that end a text
    tokenizer.json                  text to token ids and back
    tokenizer_config.json           optional: the special tokens, and the rule for leading spaces
    special_tokens_map.json         optional: where older models name the special tokens
    model.safetensors               the weights, or
    model.safetensors.index.json    which of several shards holds each weight

Only JSON and safetensors are read. Other weight formats are pickles, which can run code when opened.
"""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from recipes.extra import missing_extra
from recipes.text_files import read_text

try:
    import huggingface_hub as hub
    import safetensors
    from huggingface_hub import errors
    from tokenizers import Tokenizer

    from recipes.models.tokenizer import apply_settings, merged_settings
except ModuleNotFoundError as missing:
    raise missing_extra(missing) from None

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
GENERATION, TEMPLATE = "generation_config.json", "chat_template.jinja"
_ADVICE = "Check the name and your connection, or give a folder that holds the model."


class _Unreachable(OSError):
    """The Hub cannot be asked: there is no connection, or HF_HUB_OFFLINE is set."""


class Checkpoint:
    """A model's files. One from the Hub is downloaded when it is first needed, and kept for next time.

    `first_file` is the one that such a folder must have.
    """

    def __init__(self, name_or_folder: str | os.PathLike[str], first_file: str = "config.json") -> None:
        self.name = os.fspath(name_or_folder)
        self.folder = Path(self.name).expanduser()
        self.revision = None
        self._unreachable = False
        if not (self.name and self.folder.is_dir()):
            if self.folder.is_file():
                raise ValueError(f"{self.name} is a file. Give the folder that holds {first_file}.")
            if not isinstance(name_or_folder, str):
                raise FileNotFoundError(f"There is no folder {self.name}.")
            config = _download(self.name, first_file, revision=None)
            if config is None:
                raise FileNotFoundError(f"{self.name!r} is not a folder, nor a model on Hugging Face.")
            # The folder is named after its commit, so the other files come from the same version.
            self.folder, self.revision = config.parent, config.parent.name

    def has(self, file: str) -> bool:
        """Whether the model has an optional file. If the Hub cannot be asked, only cached files count."""
        if self._unreachable:
            return (self.folder / file).is_file()
        try:
            return self._fetch(file)
        except _Unreachable:
            self._unreachable = True
            if not hub.constants.HF_HUB_OFFLINE:
                logging.getLogger(__name__).warning(
                    "Cannot reach Hugging Face, so only cached files are used."
                )
            return False

    def path(self, file: str) -> Path:
        if not self._fetch(file):
            raise FileNotFoundError(f"The model {self.name} lacks the file {file}.")
        return self.folder / file

    def _fetch(self, file: str) -> bool:
        if (self.folder / file).is_file():
            return True
        return self.revision is not None and _download(self.name, file, self.revision) is not None

    def settings(self, file: str) -> dict[str, Any]:
        path = self.path(file)
        with _reading(path):
            settings = json.loads(path.read_bytes())
            if not isinstance(settings, dict):
                raise ValueError("it must hold a JSON object")
        return settings

    def optional_settings(self, file: str) -> dict[str, Any]:
        return self.settings(file) if self.has(file) else {}

    def tokenizer_settings(self) -> dict[str, Any]:
        files = "tokenizer_config.json", "special_tokens_map.json"
        return merged_settings(*map(self.optional_settings, files))

    def tokenizer(self) -> Tokenizer:
        tokenizer, config = self.stored_tokenizer(), self.optional_settings("config.json")
        apply_settings(tokenizer, self.tokenizer_settings(), config.get("model_type"))
        return tokenizer

    def stored_tokenizer(self) -> Tokenizer:
        """What tokenizer.json alone describes."""
        path = self.path("tokenizer.json")
        with _reading(path):
            tokenizer = Tokenizer.from_str(read_text(path))
        # These two are often saved along from training, and would silently change a prompt.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a text: those of generation_config.json, or else those of config.json."""
        for file in (GENERATION, "config.json"):
            value = self.optional_settings(file).get("eos_token_id")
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
        if (self.folder / INDEX).is_file() or not self.has(WEIGHTS):
            shards = self._shards()
            # Saving a model whole removes its earlier shards, but leaves their index.
            is_stale = not all((self.folder / shard).is_file() for shard in shards.values())
            if not (is_stale and (self.folder / WEIGHTS).is_file()):
                return {tensor: self.path(shard) for tensor, shard in shards.items()}
        return tensor_files(self.path(WEIGHTS))

    def _shards(self) -> dict[str, str]:
        if not self.has(INDEX):
            if self._unreachable:
                raise _Unreachable(
                    f"The weights of {self.name} are not cached, and cannot be downloaded. {_ADVICE}"
                )
            raise FileNotFoundError(
                f"The model {self.name} has neither {WEIGHTS} nor {INDEX}. Pickles such as pytorch_model.bin "
                "are never loaded: convert them to safetensors."
            )
        shards = self.settings(INDEX).get("weight_map")
        if not isinstance(shards, dict) or any(Path(str(shard)).name != shard for shard in shards.values()):
            raise ValueError(f"weight_map in {INDEX} must give each tensor the name of a file beside it.")
        return shards


def tensor_files(path: Path) -> dict[str, Path]:
    """`weight_files`, for tensors that are all in one file."""
    with _reading(path), safetensors.safe_open(path, "numpy") as file:
        return dict.fromkeys(file.keys(), path)


def read_tensor(files: dict[str, Path], name: str, shape: tuple[int, ...] | None, dtype: Any) -> Array:
    """One tensor from the `weight_files` of a checkpoint. If a shape is given, it must have it."""
    if name not in files:
        raise ValueError(f"The checkpoint lacks the tensor {name}. Does config.json belong to these weights?")
    with _reading(files[name]), safetensors.safe_open(files[name], "numpy") as file:
        stored = file.get_slice(name).get_dtype()
        tensor = file.get_tensor(name) if stored in ("F64", "F32", "F16", "BF16") else None
    if tensor is None:
        raise NotImplementedError(f"{name} is stored as {stored}, but quantized weights are not supported.")
    if shape not in (None, tensor.shape):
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
        kind = _Unreachable if isinstance(error, errors.LocalEntryNotFoundError) else OSError
        raise kind(f"Cannot download {file} of {model} from Hugging Face: {cause}. {_ADVICE}") from error
