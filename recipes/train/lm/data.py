"""From a text file to batches of tokens."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recipes import text_files
from recipes.train.lm.settings import Settings
from recipes.train.lm.tokenizer import Vocabulary

IGNORED = -100  # a target that does not count
LARGEST_FILE = 500_000_000  # bytes: the text and its tokens are held in memory
_PIECE = 250_000  # characters to encode at a time, since a tokenizer needs some 100 bytes for each


class Batch(NamedTuple):
    """Integers, each [..., rows, context]."""

    tokens: Any
    targets: Any  # the token after each, or IGNORED
    positions: Any  # each token's place in its document
    segments: Any  # which of its row's documents it is in


@dataclasses.dataclass(frozen=True)
class Data:
    """Two streams of tokens.

    With packing, `end` is the token after each document. Some tokenizers put the same token before each
    too, and then `end_also_starts` is true.
    """

    training: np.ndarray
    held_out: np.ndarray
    context: int
    end: int | None = None
    end_also_starts: bool = False

    def batches(self, seed: int, step: int, count: int, rows: int) -> Batch:
        """A step's batches, [count, rows, context]: windows at places that the seed and the step decide."""
        random = np.random.default_rng([seed, step])
        return self._cut(
            self.training, random.integers(len(self.training) - self.context, size=(count, rows))
        )

    def held_out_batches(self, most: int, rows: int) -> Iterator[Batch]:
        """Every held-out target once. If that takes more than `most` batches, windows spread evenly."""
        starts = np.arange(0, len(self.held_out) - 1, self.context)
        starts = starts[np.linspace(0, len(starts) - 1, min(len(starts), most * rows)).round().astype(int)]
        starts = np.pad(starts, (0, -len(starts) % rows), constant_values=len(self.held_out))
        return (self._cut(self.held_out, some) for some in starts.reshape(-1, rows))

    def highest_token(self) -> int:
        return int(max(self.training.max(), self.held_out.max()))

    def opening(self) -> list[int]:
        """Held-out tokens for the trained model to continue."""
        return [int(self.held_out[0])]

    def summary(self) -> str:
        return f"{len(self.training):,} tokens to train on and {len(self.held_out):,} held out"

    def _cut(self, stream: np.ndarray, starts: np.ndarray) -> Batch:
        column = np.arange(self.context)
        index = starts[..., None] + column
        tokens, targets = stream.take(index, mode="clip"), stream.take(index + 1, mode="clip")
        is_last = tokens == (IGNORED if self.end is None else self.end)
        if self.end_also_starts:
            is_last &= stream.take(index - 1, mode="clip") != self.end
        # Nothing in a document tells how the next one begins, and nothing follows the end of the stream.
        targets = np.where(is_last | (index + 1 >= len(stream)), IGNORED, targets)
        is_first = np.roll(is_last, 1, axis=-1) & (column > 0)
        positions = column - np.maximum.accumulate(column * is_first, axis=-1)
        return Batch(*(x.astype(np.int32) for x in (tokens, targets, positions, is_first.cumsum(-1))))


def read_text(file: str | None) -> str:
    """A file's text, or else the English that comes with Python: the pages of `help()`."""
    if file is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics))
    path = Path(file)
    if not path.is_file():
        raise FileNotFoundError(f"--data {file} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"--data {file} is larger than the limit of {LARGEST_FILE // 10**6} MB.")
    text = text_files.read_text(path)
    if not text.strip():
        raise ValueError(f"--data {file} is empty.")
    return text


def split(text: str) -> tuple[str, str]:
    """The text to train on, and the last tenth, which is held out."""
    cut = len(text) * 9 // 10
    return text[:cut], text[cut:]


def pieces(text: str) -> Iterator[str]:
    return (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))


def tokenize(settings: Settings, text: str, vocabulary: Vocabulary, context: int) -> Data:
    tokenizer = vocabulary.tokenizer
    vocabulary.require_characters(text)
    if settings.pack and not vocabulary.end_tokens:
        raise ValueError("--pack needs a tokenizer with an end token, but this one has none.")
    start, end = (vocabulary.start_tokens, vocabulary.end_tokens[:1]) if settings.pack else ([], [])
    separator = re.escape(settings.separator) if settings.separator else r"\n\s*\n"

    def encode(part: str) -> np.ndarray:
        stream = [np.zeros(0, np.int32)]
        for document in filter(str.strip, re.split(separator, part)) if settings.pack else [part]:
            stream.append(np.array(start, np.int32))
            for piece in pieces(document):
                stream.append(np.array(tokenizer.encode(piece, add_special_tokens=False).ids, np.int32))
            stream.append(np.array(end, np.int32))
        return np.concatenate(stream)

    training, held_out = map(encode, split(text))
    if min(len(training), len(held_out)) <= context:
        raise ValueError(
            f"The data is too short: it has {len(training)} tokens to train on and {len(held_out)} in its "
            f"held-out tenth, but each needs more than --context {context}. Give more text, or less context."
        )
    if not settings.pack:
        return Data(training, held_out, context)
    return Data(training, held_out, context, end[0], end_also_starts=start[:1] == end)
