"""OpenAI's completions and chat API: what a request may hold, and the shape of an answer."""

import json
import time
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from recipes.infer.engine import Generation
from recipes.infer.intake import Intake
from recipes.infer.sampling import Sampling, UpTo

Json = dict[str, Any]

MAX_STOPS = 16
# Options that are not built, each with the values that ask for nothing. Some clients always send those.
_NOT_BUILT: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "logprobs": [False],
    "top_logprobs": [0],
    "logit_bias": [{}],
    "presence_penalty": [0, 0.0],
    "frequency_penalty": [0, 0.0],
    "response_format": [{"type": "text"}],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "tool_calls": [[]],
    "annotations": [[]],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "refusal": [""],
    "store": [False],
    "modalities": [["text"], []],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
    "include_obfuscation": [False],
    # From other servers, such as vLLM's and llama.cpp's.
    "min_p": [0, 0.0],
    "repetition_penalty": [1, 1.0],
    "top_k": [-1, 0],  # other values are built
}
# Labels for the caller's records, and hints about speed or price. No value of theirs changes an answer.
_UNUSED = {
    "metadata",
    "parallel_tool_calls",  # there are no tools
    "prediction",
    "prompt_cache_breakpoint",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
}


class Refusal(Exception):
    """An error for the client."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Fields(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, fields: Any) -> Any:
        def asks(name: str, value: Any) -> bool:  # the type counts: logprobs=0 is not logprobs=False
            return all((type(value), value) != (type(x), x) for x in [None, *_NOT_BUILT.get(name, [])])

        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if name not in _UNUSED and asks(name, value)}


class _StreamOptions(_Fields):
    include_usage: bool = False


class _TextPart(_Fields):
    type: Literal["text"]
    text: str


class _Message(_Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[_TextPart]
    name: str | None = None  # of the speaker, which the chat template is not given

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def plain(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class Body(_Fields):
    """What both routes take. The defaults are OpenAI's. `top_k` and `ignore_eos` are additions."""

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=1)] | None = None
    seed: int | None = None
    stop: Annotated[list[str], Field(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def size(self) -> int:
        """The number of prompts."""
        return 1

    def jobs(self, intake: Intake) -> list[Generation]:
        raise NotImplementedError

    def sampling(self, *limits: int | None) -> Sampling:
        """The first of the limits that is given counts."""
        count = next(limit for limit in limits if limit is not None)
        seed = None if self.seed is None else self.seed % 2**64  # OpenAI takes negative ones
        return Sampling(count, self.temperature, self.ignore_eos, seed, self.top_k, self.top_p, self.stop)


class TextBody(Body):
    prompt: list[Any]

    @pydantic.field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, prompt: Any) -> Any:
        def is_one(x: Any) -> bool:
            return isinstance(x, str) or (isinstance(x, list) and all(type(token) is int for token in x))

        if not is_one(prompt) and not (isinstance(prompt, list) and all(map(is_one, prompt))):
            raise ValueError("it must be a string, a list of token ids, or a list of those")
        return [prompt] if is_one(prompt) else prompt

    @property
    def size(self) -> int:
        return len(self.prompt)

    def jobs(self, intake: Intake) -> list[Generation]:
        sampling = self.sampling(self.max_tokens, UpTo(16))
        return [(intake.text if isinstance(p, str) else intake.tokens)(p, sampling) for p in self.prompt]


class ChatBody(Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None

    def jobs(self, intake: Intake) -> list[Generation]:
        sampling = self.sampling(self.max_completion_tokens, self.max_tokens, UpTo(intake.room))
        return [intake.chat([message.plain() for message in self.messages], sampling)]


def parse(kind: type[Body], data: bytes) -> Body:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise Refusal(400, "The body must be a JSON object.")
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as errors:
        first = errors.errors()[0]
    name, problem = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
    if first["type"] == "extra_forbidden":
        harmless = _NOT_BUILT.get(str(first["loc"][-1]))
        fix = f"Leave it out, or set it to {json.dumps(harmless[0])}." if harmless else "Leave it out."
        raise Refusal(400, f"{name} is not supported. {fix}", name, "unsupported_parameter")
    if first["type"] == "model_type":
        problem = "it must be a JSON object"
    raise Refusal(400, f"{name}: {problem}.", name)


class Answer:
    """Writes the answer to one request, whole or in chunks."""

    def __init__(self, body: Body, model: str, jobs: Sequence[Generation]) -> None:
        self.jobs, self.is_chat = jobs, isinstance(body, ChatBody)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if self.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self) -> Json:
        choices = [self._choice(n, job.text, job.finish_reason, "message") for n, job in enumerate(self.jobs)]
        return self.usage() | {"choices": choices}

    def chunk(self, index: int, text: str, finish_reason: str | None, is_first: bool) -> Json:
        return self._head | {"choices": [self._choice(index, text, finish_reason, "delta", is_first)]}

    def usage(self) -> Json:
        prompt = sum(job.prompt_length for job in self.jobs)
        total = sum(len(job.tokens) for job in self.jobs)
        usage = {"prompt_tokens": prompt, "completion_tokens": total - prompt, "total_tokens": total}
        return self._head | {"choices": [], "usage": usage}

    def _choice(self, index: int, text: str, reason: str | None, key: str, with_role: bool = True) -> Json:
        message = ({"role": "assistant"} if with_role else {}) | {"content": text}
        content = {key: message} if self.is_chat else {"text": text}
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}
