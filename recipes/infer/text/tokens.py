"""Text to tokens, and a stream of tokens back to text."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def check_prompt(prompt: str) -> None:
    if not isinstance(prompt, str):
        raise TypeError(f"A prompt must be a string, but got {type(prompt).__name__}.")
    if not prompt:
        raise ValueError("The prompt is empty. Give the model some text to continue.")
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The prompt must be valid UTF-8, but character {error.start + 1} is not.") from None


class TextStream:
    """The text that each new token adds to a prompt, without special tokens.

    A token cannot be decoded alone. It may hold only some of a character's bytes, and some tokenizers drop
    the space that it begins with unless text comes before it. So it is decoded behind the last whole piece.
    """

    def __init__(self, tokenizer: "Tokenizer", prompt_ids: Sequence[int]) -> None:
        self._tokenizer, self._before = tokenizer, list(prompt_ids)
        self._new: list[int] = []
        self._shown = len(tokenizer.decode(self._before))

    def add(self, *tokens: int, is_last: bool = False) -> str:
        self._new += tokens
        text = self._tokenizer.decode(self._before + self._new)
        whole = text if is_last else text.rstrip("\N{REPLACEMENT CHARACTER}")  # an unfinished character
        piece = whole[self._shown :]
        self._shown += len(piece)
        if piece and whole == text:
            self._before, self._new = self._new, []
            self._shown = len(self._tokenizer.decode(self._before))
        return piece


class StopStrings:
    """Passes text on, up to the first stop string. What may turn out to begin one is held back."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self.found = stops, "", False

    def add(self, piece: str, is_last: bool = False) -> str:
        text = self._held + piece
        if starts := [text.find(stop) for stop in self._stops if stop in text]:
            self.found = True
            return text[: min(starts)]
        doubtful = (n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self._stops))
        safe = len(text) if is_last else next(doubtful, len(text))
        self._held = text[safe:]
        return text[:safe]


def stream_text(tokenizer: "Tokenizer", prompt_ids: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text that `tokens` add to a prompt, piece by piece."""
    stream = TextStream(tokenizer, prompt_ids)
    yield from filter(None, map(stream.add, tokens))
    if rest := stream.add(is_last=True):
        yield rest
