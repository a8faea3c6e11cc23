"""Read a JSONL file of examples, and say of each which text the model is to learn.

{"messages": [{"role": "user", "content": "Hi"}, ...]}     the assistant's turns
{"prompt": "2 + 2 =", "completion": " 4"}                  the completion
{"text": "Once upon a time"}                               all of it
"""

import contextlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from recipes.models.chat import check_messages
from recipes.train.hosts import warn

SHAPES = (
    '{"messages": [{"role": ..., "content": ...}, ...]}, {"prompt": ..., "completion": ...} or {"text": ...}'
)
_FIELDS = {"messages", "prompt", "completion", "text"}
_TOOLS = ("tools", "tool_calls", "functions", "function_call")


class Chat(NamedTuple):
    place: str  # such as "chats.jsonl, line 7"
    messages: list[dict[str, str]]
    learnt: list[int]  # the numbers of the messages that count in the loss


class Pair(NamedTuple):
    """A "text" record is a completion with no prompt."""

    place: str
    prompt: str
    completion: str


Record = Chat | Pair


def read_records(file: str, text: str) -> list[Record] | None:
    """The records of a file's text, or None if it has none and so is plain text."""
    is_json = Path(file).suffix.lower() in (".jsonl", ".ndjson", ".json")
    if not (is_json or re.match(r"\s*(\[\s*)?{", text)):
        return None
    values = _values(text)
    objects = [value for value in values.values() if isinstance(value, dict)]
    # A few lines that do not fit are mistakes. If most have other fields, the file is of another kind.
    if sum(map(_looks_right, objects)) < max(sum(_FIELDS.isdisjoint(each) for each in objects), 1):
        if is_json or isinstance(next(iter(values.values())), dict):
            warn(f"{file} is trained on as plain text, JSON and all, because its lines are not {SHAPES}.")
        return None
    records = []
    for where, value in values.items():
        try:
            records.append(_record(f"{file}, {where}", value))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{file}, {where}: {error}") from None
    return records


def _values(text: str) -> dict[str, Any]:
    """What each line holds, or the error in it. A file may also be one JSON value, such as a list."""
    with contextlib.suppress(ValueError, RecursionError):
        whole = json.loads(text)
        if isinstance(whole, list) and whole:
            return {f"record {n}": item for n, item in enumerate(whole, 1)}
        return {"line 1": whole}
    values = {}
    for n, line in enumerate(text.split("\n"), 1):
        # Joining files that each have a byte-order mark leaves one at the start of a line.
        if line := line.removeprefix("\N{BYTE ORDER MARK}").strip():
            try:
                values[f"line {n}"] = json.loads(line)
            except (ValueError, RecursionError) as error:
                values[f"line {n}"] = ValueError(f"This is not JSON: {getattr(error, 'msg', error)}.")
    return values


def _shape(value: Any) -> tuple[str, ...]:
    """The fields that a record is read by. A table that was saved as JSONL has null in those it lacks."""
    given = {name for name, x in value.items() if x is not None} if isinstance(value, dict) else set()
    return next((s for s in [("messages",), ("prompt", "completion"), ("text",)] if given.issuperset(s)), ())


def _looks_right(value: dict[str, Any]) -> bool:
    """Whether the fields have the types of a record's. Other files use the same names for other things."""
    match [value[name] for name in _shape(value)]:
        case [[{"role": _}, *_], *_]:
            return "text" not in _shape(value)
        case [str()] | [str(), str()]:
            return "messages" not in _shape(value)
    return False


def _record(place: str, value: Any) -> Record:
    if isinstance(value, ValueError):
        raise value
    if not (shape := _shape(value)):
        raise ValueError(f"A record must be {SHAPES}.")
    parts = [value[name] for name in shape]
    try:
        json.dumps(parts, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{error.object[error.start]!r} is half of a character.") from None
    if "text" not in shape and all(isinstance(part, list) for part in parts):
        _refuse_tools(value)
        return _chat(place, parts[0] if len(parts) == 2 else [], parts[-1])
    if "messages" in shape or not all(isinstance(part, str) for part in parts):
        rules = {"messages": "a list", "prompt": "two strings, or two lists of messages", "text": "a string"}
        raise TypeError(f"{' and '.join(map(json.dumps, shape))} must be {rules[shape[0]]}.")
    return Pair(place, parts[0] if len(parts) == 2 else "", parts[-1])


def _chat(place: str, prompt: list[Any], completion: list[Any]) -> Chat:
    """As in OpenAI's files, an answer with a "weight" of 0 is read but not learnt."""
    given = prompt + completion
    messages = [_plain(message) if isinstance(message, dict) else message for message in given]
    check_messages(messages)
    answers = [n for n in range(len(prompt), len(given)) if messages[n]["role"] == "assistant"]
    if not (learnt := [n for n in answers if given[n].get("weight") != 0]):
        raise ValueError("There is no answer of the assistant's to learn from.")
    return Chat(place, messages, learnt)


def _plain(message: dict[str, Any]) -> dict[str, str]:
    """A message's text fields. A template may read any of them, as Qwen3's does "reasoning_content"."""
    _refuse_tools(message)
    plain = {name: value for name, value in message.items() if isinstance(value, str)}
    if isinstance(parts := message.get("content"), list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise ValueError('Each part of a message must be text, as in {"type": "text", "text": "Hi"}.')
        plain["content"] = "\n".join(part["text"] for part in parts)
    return plain | {"role": "system"} if plain.get("role") == "developer" else plain


def _refuse_tools(fields: dict[str, Any]) -> None:
    if used := [name for name in _TOOLS if fields.get(name)]:
        raise ValueError(f'"{used[0]}" is not supported: a chat may hold only text.')
