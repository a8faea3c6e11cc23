"""Load a language model for inference."""

import dataclasses
import os

from tokenizers import Tokenizer

from recipes.infer.code_cache import keep_compiled_code
from recipes.infer.quantization import folder as quantized_folder
from recipes.infer.quantization.rounding import KINDS, quantize_params
from recipes.models import decoder
from recipes.models.adapter import SETTINGS as ADAPTER_SETTINGS
from recipes.models.adapter import Adapter
from recipes.models.checkpoint import Checkpoint
from recipes.models.config import Config
from recipes.models.layers import Params

DTYPES = ("float32", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class Model:
    """Everything that a checkpoint holds, ready to run."""

    checkpoint: Checkpoint
    config: Config
    params: Params
    tokenizer: Tokenizer
    end_tokens: frozenset[int]
    dtype: str
    quantize: str | None = None


def load(
    name_or_folder: str | os.PathLike[str],
    dtype: str = "float32",
    quantize: str | None = None,
    *,
    adapter: str | os.PathLike[str] | None = None,
) -> Model:
    """Read a checkpoint, add any adapter, and quantize it if asked. A quantized folder is read as it is."""
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, but got {dtype!r}.")
    if quantize not in (None, *KINDS):
        raise ValueError(f"quantize must be None, 'int8' or 'int4', but got {quantize!r}.")
    checkpoint = Checkpoint(name_or_folder)
    if (checkpoint.folder / ADAPTER_SETTINGS).is_file() and not checkpoint.has("config.json"):
        raise ValueError(
            f"{checkpoint.name} is an adapter. Give it as --adapter, beside the model that it was made for."
        )
    stored = quantized_folder.stored_kind(checkpoint)
    if stored and adapter is not None:
        raise ValueError(
            f"An adapter cannot be added to {checkpoint.name}, which is already in {stored}. Start from the "
            "original model, and quantize the two together."
        )
    lora = None if adapter is None else Adapter(adapter)
    if stored and quantize not in (None, stored):
        raise ValueError(
            f"{checkpoint.name} is already in {stored}. For {quantize}, start from the original model."
        )
    config = decoder.read_config(checkpoint)  # first, so that a refused model is not downloaded
    tokenizer, end_tokens = checkpoint.tokenizer(), checkpoint.end_tokens()
    params = (quantized_folder.read if stored else decoder.read_params)(checkpoint, config, dtype)
    if lora:
        params = lora.merged(checkpoint, config, params)
        end_tokens |= lora.checkpoint.end_tokens()
    if quantize and not stored:
        keep_compiled_code()
        params = quantize_params(config, params, quantize)
    return Model(checkpoint, config, params, tokenizer, end_tokens, dtype, stored or quantize)
