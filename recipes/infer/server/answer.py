"""The shape of an answer in OpenAI's API, whole or in chunks."""

import codecs
import functools
import time
import uuid
from collections.abc import Iterator, Sequence

from tokenizers import Tokenizer

from recipes.infer.jobs import Generation
from recipes.infer.logprobs import Logprob
from recipes.infer.server.protocol import Body, ChatBody, Json, TextBody
from recipes.infer.text.spelling import Spelling, spelling_of


class Answer:
    """Writes the answer to one request. Choice `index` is that of `jobs[index]`."""

    def __init__(self, body: Body, model: str, jobs: Sequence[Generation], tokenizer: Tokenizer) -> None:
        self.jobs, self.is_chat, self._n = jobs, isinstance(body, ChatBody), body.n
        self._echoes = isinstance(body, TextBody) and body.echo
        self._has_logprobs = jobs[0].sampling.logprobs is not None
        self._tokenizer, self._prompts = tokenizer, body.prompt if isinstance(body, TextBody) else []
        self._prompt_texts = [
            prompt if isinstance(prompt, str) else tokenizer.decode(prompt, skip_special_tokens=False)
            for prompt in self._prompts
        ]
        if self._has_logprobs:
            self._spelling = spelling_of(tokenizer)
        self._prompt_logprobs = functools.cache(self._for_prompt)  # the same for all of a prompt's choices
        self._sent: dict[int, int] = {}  # for each choice that has begun, its log-probabilities so far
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

    def chunks(self, index: int, text: str, finish_reason: str | None) -> Iterator[Json]:
        if self.is_chat and self._has_logprobs and index not in self._sent:
            # The role goes ahead, because OpenAI's client counts a first chunk's log-probabilities twice.
            self._sent[index], role = 0, {"role": "assistant", "content": ""}
            yield self._head | {
                "choices": [{"index": index, "delta": role, "logprobs": None, "finish_reason": None}]
            }
        yield self._head | {"choices": [self._choice(index, text, finish_reason, "delta")]}

    def usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        prompt = sum(job.prompt_length for job in self.jobs[:: self._n])
        new = sum(len(job.new_tokens) for job in self.jobs)
        usage = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return self._head | {"choices": [], "usage": usage}

    def _choice(self, index: int, text: str, reason: str | None, key: str) -> Json:
        """The choice's new text, and the log-probabilities that have not been sent."""
        job, is_first, sent = self.jobs[index], index not in self._sent, self._sent.get(index, 0)
        new = job.logprobs[sent:]
        self._sent[index] = sent + len(new)
        if self.is_chat:
            message = ({"role": "assistant"} if is_first else {}) | {"content": text}
            logprobs = _for_chat(self._spelling, new) if self._has_logprobs else None
            return {"index": index, key: message, "logprobs": logprobs, "finish_reason": reason}

        prompt = self._prompt_texts[index // self._n]
        offsets = [len(prompt) + offset for offset in job.offsets[sent : sent + len(new)]]
        logprobs = _for_text(self._spelling, new, offsets) if self._has_logprobs else None
        if self._echoes and is_first:
            text = prompt + text
            if logprobs:
                echoed = self._prompt_logprobs(index // self._n)
                logprobs = {name: echoed[name] + values for name, values in logprobs.items()}
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _for_prompt(self, number: int) -> Json:
        """Its first choice has scored it. Nothing predicts the first token, which gets nulls."""
        job, text = self.jobs[number * self._n], self._prompt_texts[number]
        if isinstance(self._prompts[number], str):
            offsets = _offsets_of_encoded(self._tokenizer, text)
        else:
            offsets = _offsets_of_decoded(self._spelling, job.tokens[: job.prompt_length], text)
        rest = _for_text(self._spelling, job.prompt_logprobs, offsets[1:])
        first = {"tokens": self._spelling.text(job.tokens[0]), "text_offset": 0}
        return {name: [first.get(name), *values] for name, values in rest.items()}


def _for_chat(spelling: Spelling, found: list[Logprob]) -> Json:
    def entry(token: int, logprob: float) -> Json:
        return {"token": spelling.text(token), "logprob": logprob, "bytes": list(spelling.bytes(token))}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top.items()]}
        for token, logprob, top in found
    ]
    return {"content": content, "refusal": None}


def _for_text(spelling: Spelling, found: list[Logprob], offsets: list[int]) -> Json:
    def alternatives(token: int, logprob: float, top: dict[int, float]) -> dict[str, float]:
        """The token itself is always among them. Of two that look the same, the likelier stands."""
        by_text: dict[str, float] = {}
        for other, value in (top | {token: logprob}).items():
            by_text.setdefault(spelling.text(other), value)
        return by_text

    return {
        "tokens": [spelling.text(each.token_id) for each in found],
        "token_logprobs": [each.logprob for each in found],
        "top_logprobs": [alternatives(*each) for each in found],
        "text_offset": offsets,
    }


def _offsets_of_encoded(tokenizer: Tokenizer, text: str) -> list[int]:
    """Where each token starts. Some tokenizers leave a token's leading space out of its own offsets."""
    offsets, covered = [], 0
    for start, stop in tokenizer.encode(text).offsets:
        offsets.append(min(start, covered) if stop else covered)  # an added token has no place in the text
        covered = max(covered, stop)
    return offsets


def _offsets_of_decoded(spelling: Spelling, tokens: list[int], text: str) -> list[int]:
    offsets, at, decoder = [], 0, codecs.getincrementaldecoder("utf-8")("replace")
    for token in tokens:
        offsets.append(at)
        piece = decoder.decode(spelling.bytes(token))
        # Decoding may have dropped its leading space.
        at += len(piece if text.startswith(piece, at) else piece.removeprefix(" "))
    return offsets
