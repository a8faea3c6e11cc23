"""`LLM`: the Python interface. It turns text into jobs for the engine, and waits for them."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jax import Array

from recipes.infer.engine import Engine, Generation
from recipes.infer.intake import Intake
from recipes.infer.model import load
from recipes.infer.sampling import ANSWER_TOKENS, NEW_TOKENS, Sampling
from recipes.infer.text.chat import Messages


@dataclasses.dataclass(frozen=True)
class Completion:
    """What the model added to a prompt.

    Attributes:
        text: Without special tokens, and cut before a stop string.
        token_ids: Every new token.
        finish_reason: "stop" after an end token or a stop string, and otherwise "length".
    """

    text: str
    token_ids: list[int]
    finish_reason: str


class LLM:
    """A language model with every layer on the zoo's kernels. Calls from several threads share its batches.

    Args:
        name_or_folder: A model's name on Hugging Face, or a folder in the same format.
        dtype: The type of the weights and the cache: "float32", "bfloat16" or "float16".
        quantize: "int8" or "int4" keeps the weights in that many bits.
        quantize_cache: "int8" keeps the keys and values in 8 bits.
        cache_tokens: The room in the KV cache, for all requests together. By default, the model's context.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        dtype: str = "float32",
        quantize: str | None = None,
        *,
        quantize_cache: str | None = None,
        cache_tokens: int | None = None,
    ) -> None:
        model = load(name_or_folder, dtype, quantize)
        self._engine = Engine(model, cache_tokens, quantize_cache)
        self._intake = Intake(model, self._engine.capacity)

    def generate(
        self,
        prompts: str | Iterable[str],
        max_new_tokens: int = NEW_TOKENS,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        *,
        seed: int | None = None,
        top_k: int | None = None,
        top_p: float = 1.0,
        stop: str | Sequence[str] = (),
    ) -> list[Completion]:
        """Continue each prompt as it stands, with no chat template. The prompts run together.

        Args:
            prompts: Several strings, or one.
            max_new_tokens: The most tokens to add to each. The default shrinks to fit the context.
            temperature: 0 always takes the likeliest token. Above 0, tokens are drawn at random.
            ignore_eos: Go on past the model's end token.
            seed: Makes the draws repeatable. Each prompt starts from it, so none depends on the others.
            top_k: Draw only from this many of the likeliest tokens.
            top_p: Of those, draw only from the fewest whose probabilities add up to this.
            stop: End the text before the first of these strings.

        Returns:
            One completion for each prompt, with the new `.text` and the new `.token_ids`.
        """
        sampling = Sampling(max_new_tokens, temperature, ignore_eos, seed, top_k, top_p, stop)
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            prompts = [prompts]
        return self._complete([self._intake.text(prompt, sampling) for prompt in prompts])

    def chat(
        self,
        messages: Messages,
        max_new_tokens: int = ANSWER_TOKENS,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        *,
        seed: int | None = None,
        top_k: int | None = None,
        top_p: float = 1.0,
        stop: str | Sequence[str] = (),
    ) -> Completion:
        """The assistant's answer to a conversation such as `[{"role": "user", "content": "Hello"}]`."""
        sampling = Sampling(max_new_tokens, temperature, ignore_eos, seed, top_k, top_p, stop)
        return self._complete([self._intake.chat(messages, sampling)])[0]

    def stream(
        self,
        prompt: str | Messages,
        max_new_tokens: int = NEW_TOKENS,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        *,
        seed: int | None = None,
        top_k: int | None = None,
        top_p: float = 1.0,
        stop: str | Sequence[str] = (),
    ) -> Iterator[str]:
        """The text that `generate` gives for a prompt, or `chat` for a conversation, as it is written."""
        sampling = Sampling(max_new_tokens, temperature, ignore_eos, seed, top_k, top_p, stop)
        if isinstance(prompt, list | tuple):
            return self._engine.stream(self._intake.chat(prompt, sampling))
        return self._engine.stream(self._intake.text(prompt, sampling))

    def logits(self, token_ids: Sequence[int] | np.ndarray | Array) -> np.ndarray:
        """The scores for the token after each of `token_ids`: float32 [len(token_ids), vocabulary]."""
        ids = self._intake.checked(token_ids)
        logits = np.empty((len(ids), self._engine.model.config.vocab_size), np.float32)
        self._engine.score(ids, lambda start, chunk: np.copyto(logits[start : start + len(chunk)], chunk))
        return logits

    def _complete(self, jobs: list[Generation]) -> list[Completion]:
        done = self._engine.complete(jobs)
        return [Completion(job.text, job.new_tokens, str(job.finish_reason)) for job in done]
