"""Getting a model ready, for the language commands."""

from typing import TYPE_CHECKING

from recipes.cli import status

if TYPE_CHECKING:
    from recipes.infer.engine import Engine
    from recipes.infer.intake import Intake
    from recipes.infer.model import Model

DEFAULT_CACHE = 1024  # tokens


def load_model(
    name: str, dtype: str = "float32", quantize: str | None = None, adapter: str | None = None
) -> "Model":
    from huggingface_hub import logging

    from recipes.infer.model import load

    logging.set_verbosity_error()  # or a failed download logs every retry
    status(f"Loading {name} (a first run downloads it) ...")
    return load(name, dtype, quantize, adapter=adapter)


def load_engine(
    name: str,
    dtype: str,
    quantize: str | None,
    quantize_cache: str | None,
    cache_tokens: int | None,
    adapter: str | None = None,
) -> tuple["Engine", "Intake"]:
    from recipes.infer.engine import Engine
    from recipes.infer.intake import Intake

    model = load_model(name, dtype, quantize, adapter)
    engine = Engine(model, cache_tokens, quantize_cache)
    return engine, Intake(model, engine.capacity)


def cache_size(model: "Model", asked: int | None) -> int:
    """The default shrinks to fit the model."""
    return min(DEFAULT_CACHE, model.config.max_position_embeddings) if asked is None else asked
