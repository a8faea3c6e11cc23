"""OpenAI's completions and chat API: what a request may hold, and the jobs that it asks for."""

import json
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from recipes.infer.intake import Intake
from recipes.infer.jobs import Generation
from recipes.infer.sampling import MAX_BIASES, MAX_CHOICES, MAX_LOGPROBS, RANGES, Sampling, UpTo

Json = dict[str, Any]

MAX_STOPS = 16
MAX_ECHOED_LOGPROBS = 2**20  # in one answer. Unlike new tokens, they are cheap to ask for many times over.
# Options that a route lacks, each with the values that ask for nothing. Some clients always send those.
_NOT_BUILT: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],  # for chat
    "suffix": [""],
    "logprobs": [False],  # for completions, where it is a number
    "top_logprobs": [0],  # for completions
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
    "top_k": [-1, 0],  # as other servers write "all"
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


def _ranged(name: str, default: float) -> Any:
    return Field(default, ge=RANGES[name][0], le=RANGES[name][1])


class Body(_Fields):
    """What both routes take. The defaults are OpenAI's."""

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: float = _ranged("top_p", 1.0)
    presence_penalty: float = _ranged("presence_penalty", 0.0)
    frequency_penalty: float = _ranged("frequency_penalty", 0.0)
    logit_bias: Annotated[
        dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=MAX_BIASES)
    ] = {}
    response_format: Json | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: int | None = None
    stop: Annotated[list[str], Field(max_length=MAX_STOPS)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    # Additions, under vLLM's names.
    top_k: Annotated[int, Field(ge=1)] | None = None
    min_p: float = _ranged("min_p", 0.0)
    repetition_penalty: float = _ranged("repetition_penalty", 1.0)
    ignore_eos: bool = False

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def size(self) -> int:
        """The number of choices."""
        return self.n

    def jobs(self, intake: Intake) -> list[Generation]:
        raise NotImplementedError

    def sampling(self, *limits: int | None, logprobs: int | None) -> Sampling:
        """The first of the limits that is given counts."""
        count = next(limit for limit in limits if limit is not None)
        seed = None if self.seed is None else self.seed % 2**64  # OpenAI takes negative ones
        same = ("temperature", "ignore_eos", "top_k", "stop", "logit_bias", "response_format", *RANGES)
        return Sampling(count, seed=seed, logprobs=logprobs, **{name: getattr(self, name) for name in same})


class TextBody(Body):
    prompt: list[Any]
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None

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
        return len(self.prompt) * self.n

    def jobs(self, intake: Intake) -> list[Generation]:
        sampling = self.sampling(self.max_tokens, UpTo(16), logprobs=self.logprobs)
        leaders = [(intake.text if isinstance(p, str) else intake.tokens)(p, sampling) for p in self.prompt]
        if self.echo and self.logprobs is not None:
            count = sum(job.prompt_length for job in leaders) * self.n * (1 + self.logprobs)
            if count > MAX_ECHOED_LOGPROBS:
                message = f"echo asks for {count} log-probabilities, but the limit is {MAX_ECHOED_LOGPROBS}."
                raise Refusal(400, f"{message} Lower n or logprobs, or send fewer prompts.", "echo")
            for job in leaders:
                job.score_prompt()
        return [job for leader in leaders for job in leader.choices(self.n)]


class ChatBody(Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0

    def jobs(self, intake: Intake) -> list[Generation]:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        limits = self.max_completion_tokens, self.max_tokens, UpTo(intake.room)
        sampling = self.sampling(*limits, logprobs=self.top_logprobs if self.logprobs else None)
        return intake.chat([message.plain() for message in self.messages], sampling).choices(self.n)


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
