"""Save a quantized model, and read it back.

    quantization.json        {"version": 1, "quantize": "int8" or "int4", "sha256": that of the weights}
    quantized.safetensors    the parameter pytree, each array under its path
    config.json, tokenizer.json, ...    copies of the original's

A float array is stored under a name such as `layers.0.attention_norm`, and a `zoo.Quantized` as
`layers.0.query.values`, `.scales` and, in 4 bits, `.zeros`. The file is not called model.safetensors, so
that no other program takes the codes for weights.
"""

import functools
import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

import zoo
from recipes.infer.quantization.rounding import GROUP, IN_4_BITS, IN_8_BITS, KINDS, as_matrix
from recipes.models import decoder
from recipes.models.checkpoint import GENERATION, Checkpoint
from recipes.models.config import Config
from recipes.models.layers import Params
from recipes.models.tensors import to_params

VERSION = 1
MANIFEST, WEIGHTS = "quantization.json", "quantized.safetensors"
COPIED = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder.samefile(".")):
        raise FileExistsError(f"{folder} is in use, and nothing is overwritten. Name a new folder.")


def write(
    folder: Path, original: Checkpoint, params: Params, kind: str, end_tokens: frozenset[int] = frozenset()
) -> None:
    """Write `params`, which came from `original`. The folder appears whole or not at all.

    `end_tokens` may have more than the original's, which an adapter brought.
    """
    require_unused(folder)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".quantize-", dir=folder.parent) as scratch:
        draft = Path(scratch, "model")
        draft.mkdir()
        for file in filter(original.has, COPIED):
            shutil.copyfile(original.path(file), draft / file)
        if end_tokens - original.end_tokens():
            settings = original.optional_settings(GENERATION) | {"eos_token_id": sorted(end_tokens)}
            (draft / GENERATION).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        weights = safetensors.numpy.save({name: np.asarray(a) for name, a in _by_name(params).items()})
        (draft / WEIGHTS).write_bytes(weights)
        manifest = {"version": VERSION, "quantize": kind, "sha256": hashlib.sha256(weights).hexdigest()}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        if folder.exists():
            folder.rmdir()  # which fails if a file has appeared in it meanwhile
        draft.rename(folder)


def stored_kind(checkpoint: Checkpoint) -> str | None:
    """How a folder from `write` is quantized, or None for any other checkpoint."""
    if not any((checkpoint.folder / file).exists() for file in (MANIFEST, WEIGHTS)):
        return None
    manifest = checkpoint.settings(MANIFEST)
    version, kind = manifest.get("version"), manifest.get("quantize")
    if type(version) is int and version > VERSION:
        raise NotImplementedError(
            f"{checkpoint.name} has version {version} of the quantized format, but this release reads only "
            f"version {VERSION}. Upgrade pallas-zoo, or quantize the original again."
        )
    if version != VERSION or kind not in KINDS:
        raise _damaged(checkpoint, f"{MANIFEST} has version = {version!r} and quantize = {kind!r}")
    return kind


def read(checkpoint: Checkpoint, config: Config, dtype: str) -> Params:
    """The weights. Those that are floats are converted to `dtype`, except the scales."""
    data = checkpoint.path(WEIGHTS).read_bytes()
    if hashlib.sha256(data).hexdigest() != checkpoint.settings(MANIFEST).get("sha256"):
        raise _damaged(checkpoint, f"{WEIGHTS} does not have the checksum in {MANIFEST}")
    try:
        stored = safetensors.numpy.load(data)
    except safetensors.SafetensorError as error:
        raise _damaged(checkpoint, f"{WEIGHTS} cannot be read ({error})") from error

    layout = _layout(config, set(stored))
    wanted, found = (
        {n: f"{a.dtype}{list(a.shape)}" for n, a in t.items()} for t in (_by_name(layout), stored)
    )
    if found != wanted:
        name, _ = min(found.items() ^ wanted.items())
        raise _damaged(
            checkpoint,
            f"for {name}, config.json calls for {wanted.get(name, 'nothing')} but {WEIGHTS} has "
            f"{found.get(name, 'nothing')}",
        )

    def array(path: Any, like: Any) -> jax.Array:
        is_weight = like.dtype == np.float32 and not _name(path).endswith(".scales")
        return jax.device_put(stored[_name(path)].astype(jnp.dtype(dtype) if is_weight else like.dtype))

    return jax.tree.map_with_path(array, layout)


def _layout(config: Config, names: set[str]) -> Params:
    """The type and shape that each array must have. The names say which matrices have how many bits."""
    tensors = decoder.tensors(config, tied=config.tie_word_embeddings and "head.values" not in names)
    floats = jax.eval_shape(lambda: to_params(tensors, lambda tensor: jnp.zeros(tensor.shape, jnp.float32)))

    def part(path: Any, like: Any) -> Any:
        if path[-1].key in IN_4_BITS + IN_8_BITS:
            return _quantized_like(like, 4 if f"{_name(path)}.zeros" in names else 8)
        return like

    return jax.tree.map_with_path(part, floats)


@functools.cache
def _quantized_like(weight: jax.ShapeDtypeStruct, bits: int) -> zoo.Quantized:
    return jax.eval_shape(lambda w: zoo.quantize(as_matrix(w), bits, GROUP if bits == 4 else None), weight)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _by_name(params: Params) -> dict[str, Any]:
    return {_name(path): array for path, array in jax.tree.leaves_with_path(params)}


def _damaged(checkpoint: Checkpoint, cause: str) -> ValueError:
    return ValueError(
        f"{checkpoint.name} is damaged: {cause}. Copy it again, or quantize the original again."
    )
