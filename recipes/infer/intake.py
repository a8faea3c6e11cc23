"""From a prompt or a conversation to a job that the engine can run, or else an error that says why not."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array
from tokenizers.models import BPE

from recipes.infer.jobs import Generation
from recipes.infer.model import Model
from recipes.infer.sampling import Sampling, UpTo
from recipes.infer.text.tokens import check_prompt
from recipes.models.chat import ChatTemplate, Messages


class TooLong(ValueError):
    """The tokens do not fit in the context, or in the cache."""


class Intake:
    def __init__(self, model: Model, capacity: int) -> None:
        self._checkpoint, self.tokenizer = model.checkpoint, model.tokenizer
        self._end_tokens, self._vocabulary = model.end_tokens, model.config.vocab_size
        context = model.config.max_position_embeddings
        self.room = min(context, capacity)  # the most tokens that one request may have
        self._limit = f"the model's context holds {context} tokens"
        if capacity < context:
            self._limit = f"the KV cache holds {capacity} tokens (cache_tokens can raise that to {context})"

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._checkpoint, self.tokenizer)

    def text(self, prompt: Any, sampling: Sampling) -> Generation:
        return self.tokens(self._encode(prompt, add_special_tokens=True), sampling)

    def chat(self, messages: Messages, sampling: Sampling) -> Generation:
        # A template writes its own special tokens.
        return self.tokens(self._encode(self.template.render(messages), add_special_tokens=False), sampling)

    def tokens(self, token_ids: Sequence[int], sampling: Sampling) -> Generation:
        ids, new = self.checked(token_ids), sampling.max_new_tokens
        if not ids:
            raise ValueError("There is no token in the prompt. Give the model text that its tokenizer knows.")
        sampling.require_vocabulary(self._vocabulary)
        most = max(1, self.room - len(ids))  # even a full context predicts one more token
        if new > most and not isinstance(new, UpTo):
            raise TooLong(
                f"The prompt's tokens ({len(ids)}) and the new ones ({new}) make {len(ids) + new}, but "
                f"{self._limit}. Shorten the prompt or ask for at most {most}."
            )
        sampling = dataclasses.replace(sampling, max_new_tokens=min(new, most))
        return Generation(ids, sampling, self.tokenizer, self._end_tokens)

    def checked(self, token_ids: Sequence[int] | np.ndarray | Array) -> list[int]:
        ids, vocabulary = np.asarray(token_ids), self._vocabulary
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise TypeError(
                f"token_ids must be a flat list of integers, but got {ids.dtype} of shape {ids.shape}."
            )
        if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
            raise ValueError(
                f"Token ids must be from 0 to {vocabulary - 1}, but got {outside[0]}. "
                "Does the tokenizer belong to this model?"
            )
        if len(ids) > self.room:
            raise TooLong(f"The prompt has {len(ids)} tokens, but {self._limit}. Shorten it.")
        return ids.tolist()

    def _encode(self, prompt: str, add_special_tokens: bool) -> list[int]:
        check_prompt(prompt)
        if len(prompt) > max(2**20, 64 * self.room):  # not worth the wait for the tokenizer
            raise TooLong(f"The prompt has {len(prompt)} characters, but {self._limit}. Shorten it.")
        if isinstance(self.tokenizer.model, BPE):  # which drops a character that it was not trained on
            for character in dict.fromkeys(prompt):
                is_visible = character.isprintable() and not character.isspace()
                if is_visible and not self._tokenize(character, add_special_tokens=False):
                    raise ValueError(f"The model has no token for {character!r}. Leave it out of the prompt.")
        return self._tokenize(prompt, add_special_tokens)

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        except Exception as error:  # tokenizers raises nothing more specific
            raise ValueError(f"The model's tokenizer cannot read the prompt: {error}") from error
