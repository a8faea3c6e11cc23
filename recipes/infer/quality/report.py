"""What quantization saves, and what it costs, on one model and one text."""

import dataclasses
import time
from collections.abc import Iterator

from recipes.infer.long.reader import Reader
from recipes.infer.model import Model
from recipes.infer.paged_model import CHUNK, bytes_per_token
from recipes.infer.quality.perplexity import scores
from recipes.infer.quantization.rounding import quantize_params, weight_bytes

# How the weights are quantized, and the caches to try with them.
VARIANTS = {None: (None, "int8"), "int8": (None,), "int4": (None, "int8")}
TIMED_STEPS = 16


@dataclasses.dataclass(frozen=True)
class Row:
    weights: str
    cache: str
    weight_bytes: int
    cache_bytes_per_token: int
    perplexity: float
    prompt_tokens_per_second: float
    new_tokens_per_second: float


def compare(original: Model, tokens: list[int], context: int) -> Iterator[Row]:
    """A row for each variant. The first is the model as it is."""
    if original.quantize:
        raise ValueError(
            f"{original.checkpoint.name} is already in {original.quantize}. The report needs the original."
        )
    for kind, caches in VARIANTS.items():
        params = quantize_params(original.config, original.params, kind) if kind else original.params
        model = dataclasses.replace(original, params=params, quantize=kind)
        for cache in caches:
            reader = Reader(model, context, cache)
            *_, score = scores(reader, tokens)
            chunk = tokens[: min(CHUNK, context // 2)]
            yield Row(
                kind or model.dtype,
                reader.paged.pool_dtype,
                weight_bytes(params),
                bytes_per_token(model.config, reader.paged.pool_dtype),
                score.perplexity,
                _tokens_per_second(reader, [], chunk, repeats=3),
                _tokens_per_second(reader, chunk, chunk[:1], repeats=TIMED_STEPS),
            )


def _tokens_per_second(reader: Reader, before: list[int], timed: list[int], repeats: int) -> float:
    """The rate at which `timed` is read after `before`, at best: a first run may have to compile."""
    reader.cached.tokens.clear()
    list(reader.read(before))
    seconds = []
    for _ in range(repeats):
        del reader.cached.tokens[len(before) :]
        start = time.perf_counter()
        reader.prefill(timed)
        seconds.append(time.perf_counter() - start)
    return len(timed) / min(seconds)
