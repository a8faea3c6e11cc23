"""Make a model write JSON that fits a schema.

llguidance turns the schema into a grammar. Before each token it says which tokens could continue a text of
that grammar, and the others get a logit of −∞. It sees only one request, so its neighbours are not changed.
"""

import functools
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from recipes.infer.text.spelling import Spelling, spelling_of

MAX_BYTES = 2**16
MAX_OBJECTS = 500  # llguidance follows $ref by recursion, and a chain of 1,000 overflows the stack
MAX_PATTERNS = 50  # it compares each of patternProperties with all the others
# JSON allows any amount of white space, and a small model may go on writing it for ever.
_OPTIONS: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": r",\x20?",
    "key_separator": r":\x20?",
    "lenient": False,  # which would skip a keyword that is not built
    "coerce_one_of": False,
}
_PLAINER = {
    "Enable 'coerce_one_of' option to approximate oneOf with anyOf": "Use anyOf",
    "NoExtensionBias": "nothing that the model can write fits it",
}
_FORMATS = '{"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": {...}}}'


class SchemaError(ValueError):
    """A schema is invalid, or beyond what llguidance or the model's tokens can do."""


def grammar_of(response_format: Any) -> str | None:
    """The grammar for a `response_format` of OpenAI's API, or None if any text will do."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object", **others} if not others:  # a schema beside it must not be lost
            schema: Mapping[str, Any] = {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
            pass
        case _:
            raise SchemaError(f"response_format must be {_FORMATS}.")
    try:
        text = json.dumps(schema, separators=(",", ":"), ensure_ascii=False)
        _require_small(len(text.encode()), MAX_BYTES, "bytes")
    except (UnicodeError, TypeError, RecursionError) as error:
        raise _unusable(error) from None
    objects = list(_objects(schema))
    _require_small(len(objects), MAX_OBJECTS, "JSON objects")
    patterns = [each.get("patternProperties") for each in objects]
    _require_small(sum(len(x) for x in patterns if isinstance(x, Mapping)), MAX_PATTERNS, "patternProperties")
    return _compiled(text)


def _objects(schema: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    values: list[Any] = [schema]
    for value in values:
        if isinstance(value, Mapping):
            yield value
            values += value.values()
        elif isinstance(value, list | tuple):
            values += value


def _require_small(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise SchemaError(f"The schema of response_format has {count} {unit}, but the limit is {limit}.")


@functools.lru_cache(16)
def _compiled(schema: str) -> str:
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_OPTIONS)
    except ValueError as error:
        raise _unusable(error) from None
    if error_text := LLMatcher.validate_grammar(grammar):
        raise _unusable(error_text)
    return grammar


class Constraint:
    """Follows one text through a grammar. The model's `end_tokens` are allowed where the text may end."""

    def __init__(self, grammar: str, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self._matcher, self._end_tokens = _at_start(grammar, tokenizer).deep_copy(), list(end_tokens)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def restrict(self, logits: np.ndarray) -> np.ndarray:
        """The logits, with −∞ for each token that cannot come next."""
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        may_follow, may_end = mask[:-1], mask[-1]  # the last is the end token that `_Vocabulary` adds
        # A model may have more logits than its tokenizer has tokens.
        allowed = np.pad(may_follow, (0, len(logits)))[: len(logits)]
        allowed[[token for token in self._end_tokens if token < len(logits)]] = may_end
        self._check(allowed.any())
        return np.where(allowed, logits, -np.inf)

    def add(self, token: int) -> None:
        if token not in self._end_tokens:
            self._check(self._matcher.consume_token(token))

    def _check(self, can_go_on: Any) -> None:
        if self._matcher.is_error() or not can_go_on:
            raise _unusable(self._matcher.get_error() or "the model has no token that fits it")


@functools.lru_cache(16)
def _at_start(grammar: str, tokenizer: Tokenizer) -> LLMatcher:
    matcher = LLMatcher(_vocabulary(spelling_of(tokenizer)).trie, grammar, log_level=0)
    matcher.compute_bitmask()  # some faults show only now
    if matcher.is_error():
        raise _unusable(matcher.get_error())
    return matcher


class _Vocabulary:
    """A tokenizer as llguidance takes it. A model may lack an end token, so one of its own comes last."""

    def __init__(self, spelling: Spelling) -> None:
        self._spelling, self.tokens = spelling, [*spelling.tokens, b"<end>"]
        self.bos_token_id, self.eos_token_id = None, len(spelling.tokens)
        self.special_token_ids = [*spelling.special, self.eos_token_id]
        self.trie = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: str) -> list[int]:
        """The tokens for text that the schema dictates, such as a key. They must spell exactly that."""
        ids = self._spelling.tokenizer.encode(text, add_special_tokens=False).ids
        is_exact = b"".join(map(self._spelling.bytes, ids)) == text.encode()
        return ids if is_exact and self._spelling.special.isdisjoint(ids) else self.trie.greedy_tokenize(text)


_vocabulary = functools.lru_cache(4)(_Vocabulary)


def _unusable(cause: object) -> SchemaError:
    first_lines = " ".join(str(cause).partition("<state>")[0].split())[:300].rstrip(".")
    for theirs, ours in _PLAINER.items():
        first_lines = first_lines.replace(theirs, ours)
    return SchemaError(f"The schema of response_format cannot be used: {first_lines}.")
