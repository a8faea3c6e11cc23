"""`LLM`: the Python interface. It turns text into jobs for the engine, and waits for them."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from recipes.infer.engine import Engine, Generation
from recipes.infer.intake import Intake
from recipes.infer.logprobs import Logprob
from recipes.infer.model import load
from recipes.infer.sampling import ANSWER_TOKENS, NEW_TOKENS, Sampling
from recipes.models.chat import Messages


@dataclasses.dataclass(frozen=True)
class Completion:
    """What the model added to a prompt.

    Attributes:
        text: Without special tokens, and cut before a stop string.
        token_ids: Every new token.
        finish_reason: "stop" after an end token, a stop string or a whole JSON value, and otherwise "length".
        logprobs: If they were asked for, one for each new token.
    """

    text: str
    token_ids: list[int]
    finish_reason: str
    logprobs: list[Logprob] | None = None


class LLM:
    """A language model with every layer on the zoo's kernels. Calls from several threads share its batches.

    Args:
        name_or_folder: A model's name on Hugging Face, or a folder in the same format.
        dtype: The type of the weights and the cache: "float32", "bfloat16" or "float16".
        quantize: "int8" or "int4" keeps the weights in that many bits.
        quantize_cache: "int8" keeps the keys and values in 8 bits.
        cache_tokens: The room in the KV cache, for all requests together. By default, the model's context.
        adapter: A LoRA adapter in PEFT's format, by its name or folder. It is added to the weights.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        dtype: str = "float32",
        quantize: str | None = None,
        *,
        quantize_cache: str | None = None,
        cache_tokens: int | None = None,
        adapter: str | os.PathLike[str] | None = None,
    ) -> None:
        model = load(name_or_folder, dtype, quantize, adapter=adapter)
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
        min_p: float = 0.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
        response_format: Mapping[str, Any] | None = None,
        n: int = 1,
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
            min_p: Draw no token that is less likely than this share of the likeliest.
            presence_penalty: Subtract this from the logit of each token that has been written.
            frequency_penalty: Subtract this once for each time that it has been written.
            repetition_penalty: Make each token of the prompt or the new text less likely, by dividing its
                logit by this, or multiplying a negative one.
            logit_bias: Add these to the logits, by token id.
            logprobs: Give each new token's log-probability, and those of this many of the likeliest.
            response_format: Write JSON, as in OpenAI's API: `{"type": "json_object"}`, or
                `{"type": "json_schema", "json_schema": {"schema": ...}}`.
            n: The number of completions for each prompt.

        Returns:
            The completions, prompt by prompt, each with the new `.text` and the new `.token_ids`.
        """
        sampling = Sampling(
            max_new_tokens,
            temperature,
            ignore_eos,
            seed,
            top_k,
            top_p,
            stop,
            min_p=min_p,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            repetition_penalty=repetition_penalty,
            logit_bias=logit_bias,
            logprobs=logprobs,
            response_format=response_format,
        )
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            prompts = [prompts]
        return self._complete([job for p in prompts for job in self._intake.text(p, sampling).choices(n)])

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
        **options: Any,
    ) -> Completion:
        """The assistant's answer to a conversation such as `[{"role": "user", "content": "Hello"}]`.

        It takes the options of `generate`, except `n`.
        """
        _refuse(options, "chat", "n")
        sampling = Sampling(max_new_tokens, temperature, ignore_eos, seed, top_k, top_p, stop, **options)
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
        **options: Any,
    ) -> Iterator[str]:
        """The text that `generate` gives for a prompt, or `chat` for a conversation, as it is written."""
        _refuse(options, "stream", "n", "logprobs")
        sampling = Sampling(max_new_tokens, temperature, ignore_eos, seed, top_k, top_p, stop, **options)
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
        return [
            Completion(
                job.text,
                job.new_tokens,
                str(job.finish_reason),
                None if job.sampling.logprobs is None else job.logprobs,
            )
            for job in self._engine.complete(jobs)
        ]


def _refuse(options: Mapping[str, Any], method: str, *names: str) -> None:
    for name in names:
        if name in options:
            raise TypeError(f"{method} does not take {name}, which is an option of generate.")
