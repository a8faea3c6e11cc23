"""Read one text of any length, in a cache of fixed size.

The engine serves many short requests. A `Reader` runs the same compiled steps for a single long one, whose
pages are simply the whole pool in order.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import TextIO

import numpy as np

from recipes.infer.code_cache import keep_compiled_code
from recipes.infer.model import Model
from recipes.infer.paged_model import CHUNK, PAGE_SIZE, PagedModel, pool_dtype
from recipes.infer.sampling import Sampling
from recipes.infer.scheduler import Piece, Request
from recipes.models.tokenizer import start_tokens

BLOCK = 2**16  # characters that are read from a file at a time


class Reader:
    """A model with a cache of `size` tokens. When that is full, it forgets the text and starts afresh."""

    def __init__(self, model: Model, size: int, quantize_cache: str | None = None) -> None:
        context = model.config.max_position_embeddings
        if not 2 <= size <= context:
            raise ValueError(f"The cache must hold from 2 tokens to the model's {context}, but got {size}.")
        keep_compiled_code()
        self.model, self.size = model, size
        self.paged = PagedModel(model, -(-size // PAGE_SIZE), pool_dtype(model.dtype, quantize_cache))
        self.cached = Request([], pages=list(range(self.paged.pages)))

    def read(self, tokens: Iterable[int]) -> Iterator[np.ndarray]:
        """The last layer's states for the next tokens, a chunk [tokens, width] at a time."""
        tokens = iter(tokens)
        for first in tokens:
            if len(self.cached.tokens) == self.size:
                self.make_room()
            start = len(self.cached.tokens)
            self.cached.tokens += [first, *itertools.islice(tokens, min(CHUNK, self.size - start) - 1)]
            yield from self.paged.read([Piece(self.cached, start, len(self.cached.tokens))])

    def make_room(self) -> None:
        del self.cached.tokens[len(start_tokens(self.model.tokenizer)) :]

    def prefill(self, prompt: Iterable[int]) -> np.ndarray:
        """Read a prompt. Gives the logits for the token after it."""
        states = None
        for chunk in self.read(prompt):
            states = chunk
        if states is None:
            raise ValueError("The prompt is empty, or holds nothing that the tokenizer knows.")
        return self.logits(states[-1:])[0]

    def logits(self, states: np.ndarray) -> np.ndarray:
        return self.paged.require_finite(self.paged.logits(states))

    def generate(self, logits: np.ndarray, sampling: Sampling) -> Iterator[int]:
        """The tokens that follow what has been read, from the `logits` for the first of them."""
        sampling.require_vocabulary(len(logits))
        random = np.random.default_rng(sampling.seed)
        for count in range(1, sampling.max_new_tokens + 1):
            # The penalties count the tokens that the cache still holds.
            held = self.cached.tokens
            token = sampling.choose(sampling.adjust(logits, held, max(len(held) - count + 1, 0)), random)
            yield token
            if count == sampling.max_new_tokens or (
                token in self.model.end_tokens and not sampling.ignore_eos
            ):
                return
            logits = self.prefill([token])


def encode(model: Model, text: str) -> list[int]:
    """The tokens of part of a text."""
    try:
        ids = model.tokenizer.encode(text, add_special_tokens=False).ids
    except Exception as error:  # tokenizers raises nothing more specific
        raise ValueError(f"The model's tokenizer cannot read the text: {error}") from error
    if max(ids, default=0) >= model.config.vocab_size:
        raise ValueError(
            f"The text has token {max(ids)}, but the model knows only {model.config.vocab_size}. "
            "Does the tokenizer belong to this model?"
        )
    return ids


def blocks_of(file: TextIO) -> Iterator[str]:
    try:
        while block := file.read(BLOCK):
            yield block
    except UnicodeDecodeError:
        raise ValueError(f"{file.name} is not UTF-8 text. Save it as UTF-8.") from None


def tokens_of(model: Model, file: TextIO) -> Iterator[int]:
    """The tokens of a text, which is read as they are needed."""
    yield from start_tokens(model.tokenizer)
    text = ""
    for block in blocks_of(file):
        text += block
        if len(text) > BLOCK:  # cut before a space, where no token is split
            cut = space if (space := text.rfind(" ", -BLOCK)) > 0 else len(text)
            yield from encode(model, text[:cut])
            text = text[cut:]
    yield from encode(model, text)
