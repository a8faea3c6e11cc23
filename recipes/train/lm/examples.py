"""From the records of a JSONL file to batches, with the loss only on what the model is to write.

    tokens     <user>  Hi  <end>  <assistant>  Hello  <end>
    targets      -     -     -       Hello     <end>    -

A row of a batch starts where an example does, so the model always sees the whole prompt.
"""

import bisect
import collections
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from recipes.models.chat import ChatTemplate
from recipes.train.hosts import warn
from recipes.train.lm.data import IGNORED, Batch, pieces
from recipes.train.lm.records import Chat, Pair, Record
from recipes.train.lm.settings import Settings
from recipes.train.lm.tokenizer import Vocabulary

LONGEST_DEFAULT_CONTEXT = 512


class Example(NamedTuple):
    """The last token of a text is only ever a target, so `tokens` leaves it out."""

    tokens: np.ndarray
    targets: np.ndarray  # the token after each, or IGNORED

    @classmethod
    def of(cls, ids: list[int], learnt: np.ndarray) -> "Example":
        """Whatever follows the last token to learn is dropped."""
        end = np.flatnonzero(learnt).max(initial=0)
        return cls(
            np.array(ids[:end], np.int32), np.where(learnt, ids, IGNORED)[1 : end + 1].astype(np.int32)
        )


class Encoder:
    """Turns records into examples.

    Attributes:
        turn_ends: The tokens that ended the assistant's turns so far.
        surprises: For each thing that the user may not expect, the places of the records that it happened to.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.tokenizer = vocabulary, vocabulary.tokenizer
        self.turn_ends: set[int] = set()
        self.surprises: dict[str, list[str]] = collections.defaultdict(list)
        added = self.tokenizer.get_added_tokens_decoder()
        self._special = {n for n, token in added.items() if token.special} | set(vocabulary.end_tokens)

    @functools.cached_property
    def template(self) -> ChatTemplate:
        if self.vocabulary.source is None:
            raise ValueError("A chat needs a chat template. Give --init or --tokenizer a model that has one.")
        return ChatTemplate(self.vocabulary.source, self.tokenizer)

    def __call__(self, record: Record) -> Example:
        try:
            return self._chat(record) if isinstance(record, Chat) else self._pair(record)
        except ValueError as error:
            raise ValueError(f"{record.place}: {error}") from None

    def _chat(self, chat: Chat) -> Example:
        text, answers = self.template.render_whole(chat.messages, chat.learnt)
        self.vocabulary.require_characters(text)
        encoding = self.tokenizer.encode(text, add_special_tokens=False)  # the template writes its own
        ids, (starts, stops) = encoding.ids, zip(*encoding.offsets, strict=True)
        learnt = np.zeros(len(ids), bool)
        ends = set()
        for start, stop in answers:
            first, after = bisect.bisect_right(stops, start), bisect.bisect_left(starts, stop)
            # The end token is the next special one. Some templates put a space before it.
            end = next((n for n in range(after, len(ids)) if ids[n] in self._special), None)
            if end is not None and text[stop : starts[end]].strip():
                end = None
            ends.add(None if end is None else ids[end])
            learnt[first : after if end is None else end + 1] = True
        self.turn_ends |= {token for token in ends if token is not None}
        self._note_surprises(chat, text, has_ends=None not in ends)
        return Example.of(ids, learnt)

    def _note_surprises(self, chat: Chat, text: str, has_ends: bool) -> None:
        escaped = [self.template.as_text(message["content"]) for message in chat.messages]
        system = [escaped[n] for n, message in enumerate(chat.messages) if message["role"] == "system"]
        for surprise, happened in {
            "The chat template ends an answer with no end token, so the model cannot learn to stop": (
                not has_ends
            ),
            "The chat template leaves out the system message": any(x.strip() not in text for x in system),
            "A message spells out a special token, which gets a zero-width space so that it stays text": (
                escaped != [message["content"] for message in chat.messages]
            ),
        }.items():
            if happened:
                self.surprises[surprise].append(chat.place)

    def _pair(self, pair: Pair) -> Example:
        """The two are encoded as one text. A token that has a part of each belongs to the completion."""
        if not self.vocabulary.end_tokens:
            raise ValueError("An example needs an end token, but the tokenizer has none.")
        text, ids = pair.prompt + pair.completion, []
        self.vocabulary.require_characters(text)
        given, unread = 0, len(pair.prompt)
        for piece in pieces(text):
            encoding = self.tokenizer.encode(piece, add_special_tokens=False)
            ids += encoding.ids
            given += sum(stop <= unread for _, stop in encoding.offsets) if unread > 0 else 0
            unread -= len(piece)
        # A text that was saved from a template may already have its start and end tokens.
        start = self.vocabulary.start_tokens
        start = [] if ids[: len(start)] == start else start
        end = [] if len(ids) > given and ids[-1] in self.vocabulary.end_tokens else [self.vocabulary.text_end]
        ids = start + ids + end
        return Example.of(ids, np.arange(len(ids)) >= len(start) + given)


class Rows:
    """Examples end to end. A row holds one of them, or with `pack`, as many whole ones as fit."""

    def __init__(self, examples: list[Example], context: int, pack: bool) -> None:
        self.examples, self.context = examples, context
        self.tokens, self.targets = (np.concatenate(parts) for parts in zip(*examples, strict=True))
        self.positions = np.concatenate([np.arange(len(x.tokens), dtype=np.int32) for x in examples])
        edges, used = [0], 0
        for example in examples:
            if used and (not pack or used + len(example.tokens) > context):
                edges.append(edges[-1] + used)
                used = 0
            used += len(example.tokens)
        self._edges = np.array([*edges, len(self.tokens), len(self.tokens)])

    def __len__(self) -> int:
        return len(self._edges) - 2

    def take(self, rows: np.ndarray) -> Batch:
        """Row `len(self)` has no target. A row is padded with the tokens after it, which are ignored."""
        index = self._edges[rows][..., None] + np.arange(self.context)
        tokens, targets, positions = (
            x.take(index, mode="wrap") for x in (self.tokens, self.targets, self.positions)
        )
        targets = np.where(index < self._edges[rows + 1][..., None], targets, IGNORED)
        return Batch(tokens, targets, positions, (positions == 0).cumsum(-1, dtype=np.int32))


@dataclasses.dataclass(frozen=True)
class Examples:
    """The same interface as `Data`, for examples."""

    training: Rows
    held_out: Rows
    context: int

    def batches(self, seed: int, step: int, count: int, rows: int) -> Batch:
        """A step's batches. Each epoch takes every row once, in an order that the seed decides."""
        epochs, places = np.divmod(np.arange(count * rows) + (step - 1) * count * rows, len(self.training))
        for epoch in np.unique(epochs):
            order = np.random.default_rng([seed, epoch]).permutation(len(self.training))
            places[epochs == epoch] = order[places[epochs == epoch]]
        return self.training.take(places.reshape(count, rows))

    def held_out_batches(self, most: int, rows: int) -> Iterator[Batch]:
        chosen = np.arange(min(len(self.held_out), most * rows))
        chosen = np.pad(chosen, (0, -len(chosen) % rows), constant_values=len(self.held_out))
        return map(self.held_out.take, chosen.reshape(-1, rows))

    def highest_token(self) -> int:
        return int(
            max(x.max() for rows in (self.training, self.held_out) for x in (rows.tokens, rows.targets))
        )

    def opening(self) -> list[int]:
        """A held-out example, up to the first token to learn."""
        tokens, targets = self.held_out.examples[0]
        return tokens[: np.argmax(targets != IGNORED) + 1].tolist()

    def summary(self) -> str:
        learnt = int((self.training.targets != IGNORED).sum())
        return (
            f"{len(self.training.examples):,} examples to train on, with {learnt:,} of their "
            f"{len(self.training.tokens):,} tokens in the loss, and {len(self.held_out.examples):,} held out"
        )


def prepare(
    settings: Settings, records: list[Record], vocabulary: Vocabulary, longest: int
) -> tuple[Examples, Vocabulary]:
    """The examples that fit a model with a context of `longest`, and the vocabulary with their end tokens."""
    if settings.separator is not None:
        raise ValueError("--separator cannot be given with JSONL, where each line is a document.")
    encoder = Encoder(vocabulary)
    examples = [encoder(record) for record in records]
    for surprise, places in encoder.surprises.items():
        warn(f"{surprise}: {len(places):,} of {len(records):,} records. The first is {places[0]}.")
    # A base model may have a template whose turns end with another token than its texts do.
    new_ends = sorted(encoder.turn_ends - set(vocabulary.end_tokens))
    vocabulary = dataclasses.replace(vocabulary, end_tokens=vocabulary.end_tokens + new_ends)

    context = settings.context or _default_context(examples, longest)
    kept = _fitted(records, examples, context)
    if len(kept) < 2:
        raise ValueError(
            f"The data is too short: one example is held out, so it needs two that fit in "
            f"--context {context}, but has {len(kept)}."
        )
    # Files are often sorted by subject, so the held-out tenth is drawn at random, and the same for any seed.
    kept = [kept[n] for n in np.random.default_rng(0).permutation(len(kept))]
    cut = max(len(kept) // 10, 1)
    training, held_out = (Rows(part, context, settings.pack) for part in (kept[cut:], kept[:cut]))
    return Examples(training, held_out, context), vocabulary


def _default_context(examples: list[Example], longest: int) -> int:
    """Room for the longest example, as a multiple of 16, which devices can share."""
    needed = max(len(example.tokens) for example in examples)
    return min(16 * math.ceil(max(needed, 1) / 16), LONGEST_DEFAULT_CONTEXT, longest)


def _fitted(records: list[Record], examples: list[Example], context: int) -> list[Example]:
    """A long text is cut into parts. A long chat or pair is left out: a part would lack its prompt or end."""
    kept: list[Example] = []
    too_long: dict[str, list[tuple[str, int]]] = {"cut into parts": [], "left out": []}
    for record, (tokens, targets) in zip(records, examples, strict=True):
        is_text = isinstance(record, Pair) and not record.prompt
        if len(tokens) > context:
            too_long["cut into parts" if is_text else "left out"].append((record.place, len(tokens)))
        if is_text or len(tokens) <= context:
            kept += [
                Example(tokens[n : n + context], targets[n : n + context])
                for n in range(0, len(tokens), context)
            ]
    for fate, found in too_long.items():
        if found:
            places, lengths = zip(*found, strict=True)
            warn(
                f"Longer than --context {context}, and so {fate}: {len(found):,} of {len(records):,} "
                f"records. The first is {places[0]}, and the longest has {max(lengths):,} tokens."
            )
    return kept
