"""Run a real language model on the zoo's kernels: `LLM` from Python, or `python -m recipes.infer`."""

from typing import TYPE_CHECKING, Any

from recipes.extra import missing_extra

if TYPE_CHECKING:
    from recipes.infer.llm import LLM

__all__ = ["LLM"]


def __getattr__(name: str) -> Any:
    # `python -m recipes.infer` runs this file first, where nothing could report a missing extra in one line.
    if name != "LLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from recipes.infer.llm import LLM
    except ModuleNotFoundError as missing:
        raise missing_extra(missing) from None
    return LLM
