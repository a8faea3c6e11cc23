"""What a request wants from the model, and what it does with the logits that it gets."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from recipes.infer.constraint import Constraint, grammar_of
from recipes.infer.logprobs import Logprob, logprobs_of
from recipes.infer.sampling import MAX_CHOICES, Sampling, check_number
from recipes.infer.scheduler import Request
from recipes.infer.text.tokens import StopStrings, TextStream


class Job(Request):
    """A request, and how it ended: `finish_reason` is "stop", "length", "cancelled" or "error"."""

    finish_reason: str | None = None
    error: Exception | None = None

    def fail(self, error: Exception) -> None:
        self.error, self.finish_reason = error, "error"


class Scoring(Job):
    """Wants the logits at every position. After a preemption, `visit` is given some of them again."""

    def __init__(self, tokens: list[int], visit: Callable[[int, np.ndarray], None]) -> None:
        super().__init__(tokens, reuses_prefix=False)
        self.visit = visit


class Generation(Job):
    """Wants new tokens.

    Attributes:
        pieces: Their text, as it is written.
        logprobs: One for each new token, if `sampling` asks for them.
        offsets: Where in the new text each new token starts.
        prompt_logprobs: After `score_prompt`, one for each token of the prompt but the first.
    """

    def __init__(self, prompt: list[int], sampling: Sampling, tokenizer: Any, end_tokens: frozenset) -> None:
        super().__init__(list(prompt))
        self.prompt_length, self.sampling = len(prompt), sampling
        self.pieces: list[str] = []
        self.logprobs: list[Logprob] = []
        self.offsets: list[int] = []
        self.prompt_logprobs: list[Logprob] = []
        self.is_scoring_prompt = False
        self.finish_reason = None if sampling.max_new_tokens else "length"
        self._another = functools.partial(Generation, list(prompt), sampling, tokenizer, end_tokens)
        grammar = grammar_of(sampling.response_format)
        self._constraint = Constraint(grammar, tokenizer, end_tokens) if grammar else None
        self._end_tokens = frozenset() if sampling.ignore_eos and not grammar else end_tokens
        self._random = np.random.default_rng(sampling.seed)  # its own, so that neighbours cannot change it
        self._text, self._stops = TextStream(tokenizer, prompt), StopStrings(sampling.stop)
        self._written = 0

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def choices(self, n: int) -> list["Generation"]:
        """This job, and n − 1 more for its prompt. They draw other random numbers, and share its pages."""
        check_number("n", n, whole=True, least=1, most=MAX_CHOICES)
        others = [self._another() for _ in range(n - 1)]
        for other, random in zip(others, self._random.spawn(n - 1), strict=True):
            other.leader, other._random = self, random
        return [self, *others]

    def score_prompt(self) -> None:
        """Ask for `prompt_logprobs`. They need logits everywhere, so no token may come from the cache."""
        if self.prompt_length > 1:
            self.is_scoring_prompt, self.reuses_prefix, self.finish_reason = True, False, None

    def visit(self, start: int, logits: np.ndarray) -> None:
        """Take the logits for the prompt's positions from `start` on. A preemption repeats some."""
        done = len(self.prompt_logprobs)
        following = self.tokens[done + 1 : start + len(logits) + 1]
        rows = logits[done - start :][: len(following)]
        self.prompt_logprobs += logprobs_of(following, rows, self.sampling.logprobs or 0)
        if len(self.prompt_logprobs) == self.prompt_length - 1:
            self.is_scoring_prompt, self.reuses_prefix = False, True
            if not self.sampling.max_new_tokens:
                self.finish_reason = "length"

    def extend(self, logits: np.ndarray) -> None:
        scores = self.sampling.adjust(logits, self.tokens, self.prompt_length)
        token = self.sampling.choose(
            self._constraint.restrict(scores) if self._constraint else scores, self._random
        )
        is_end = token in self._end_tokens
        if self._constraint:
            self._constraint.add(token)
            is_end = is_end or self._constraint.is_complete
        self.tokens.append(token)
        self.offsets.append(self._written)
        if self.sampling.logprobs is not None:
            self.logprobs += logprobs_of([token], logits[None], self.sampling.logprobs)

        is_last = is_end or len(self.tokens) - self.prompt_length == self.sampling.max_new_tokens
        text = self._text.add(token, is_last=is_last)
        self._written += len(text)
        if piece := self._stops.add(text, is_last):
            self.pieces.append(piece)
        if is_last or self._stops.found:
            self.finish_reason = "stop" if is_end or self._stops.found else "length"
