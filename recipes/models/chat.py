"""Write a conversation as the text that a chat model was trained on, with the model's own template.

A template is a Jinja program that comes with the model, so it runs in Jinja's sandbox. It gets the names
and the settings that transformers gives it.
"""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from recipes.models.checkpoint import TEMPLATE, Checkpoint
from recipes.models.tokenizer import special_tokens
from recipes.text_files import read_text

Messages = Sequence[Mapping[str, str]]
ROLES = ("system", "user", "assistant")
SETTINGS = "tokenizer_config.json"
_MARK = "\uffff"  # not a character, so no text has it


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        settings = checkpoint.tokenizer_settings()
        source = settings.get("chat_template")
        # The file wins, but the Hub is asked for it only when there is no other template.
        if (checkpoint.folder / TEMPLATE).is_file() or (not source and checkpoint.has(TEMPLATE)):
            source = read_text(checkpoint.path(TEMPLATE))
        elif isinstance(source, list):  # several, each with a name
            source = {each.get("name"): each.get("template") for each in source}.get("default")
        if not source:
            raise ValueError(
                f"The model has no chat template, in {TEMPLATE} or in {SETTINGS}, so it can only continue a "
                "text. For a conversation, use a model that was tuned for chat."
            )
        # The sandbox lacks the tag that marks the assistant's words for training. It changes no text.
        source = re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", str(source))
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda x, **options: json.dumps(x, **{"ensure_ascii": False} | options)
        names: dict[str, Any] = {**special_tokens(settings), "tools": None, "documents": None}
        names |= {"raise_exception": _refuse, "strftime_now": lambda f: datetime.datetime.now().strftime(f)}
        try:
            self._template = sandbox.from_string(source, names)
        except Exception as error:
            raise ValueError(f"Cannot read the model's chat template: {error}") from error
        self._special = [t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special]

    def render(self, messages: Messages) -> str:
        """The conversation, up to where the assistant's next answer begins."""
        check_messages(messages)
        turns = [{"role": turn["role"], "content": self.as_text(turn["content"])} for turn in messages]
        return self._run(turns, add_generation_prompt=True)

    def render_whole(self, messages: Messages, answers: Sequence[int]) -> tuple[str, list[tuple[int, int]]]:
        """A finished conversation, and where in it the messages with these numbers start and stop.

        A template may trim a message, or write a turn differently once others follow. So an answer is found
        by writing the conversation again with a mark in its place, and seeing what changes.
        """
        turns = [{name: self.as_text(value) for name, value in turn.items()} for turn in messages]
        text, places = self._run(turns), []
        for n in answers:
            marked = self._run([*turns[:n], {"role": "assistant", "content": _MARK}, *turns[n + 1 :]])
            if _MARK not in marked:
                raise ValueError(f"The model's chat template leaves out message {n + 1}.")
            start = _in_common(text, marked)
            stop = len(text) - _in_common(text[start:][::-1], marked[start:][::-1])
            # What the template puts between a prompt and its answer, the model has to write too.
            prompt = self._run(turns[:n], add_generation_prompt=True) if n else text[:start]
            places.append((len(prompt) if text[:start].startswith(prompt) else start, stop))
        return text, places

    def _run(self, turns: Messages, add_generation_prompt: bool = False) -> str:
        try:
            return self._template.render(messages=turns, add_generation_prompt=add_generation_prompt)
        except Exception as error:  # a program can raise anything
            raise ValueError(f"The model's chat template refuses this conversation: {error}") from error

    def as_text(self, content: str) -> str:
        """Keep a message that spells out a special token from ending its turn, or starting another's."""
        for token in self._special:
            content = content.replace(token, f"{token[0]}\N{ZERO WIDTH SPACE}{token[1:]}")
        return content


def _in_common(a: str, b: str) -> int:
    """The length of the start that two texts share."""
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def check_messages(messages: Messages) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise TypeError('messages must be a list such as [{"role": "user", "content": "Hello"}].')
    if not messages:
        raise ValueError("The conversation is empty. Give at least one message.")
    for n, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), str):
            raise TypeError(f'Message {n} must be a dict with a "role", and a string as its "content".')
        if (role := message.get("role")) not in ROLES:
            raise ValueError(f"The role of message {n} must be one of {', '.join(ROLES)}, but is {role!r}.")
