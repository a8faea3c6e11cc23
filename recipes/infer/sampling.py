"""How the next token is chosen, and for how long."""

import dataclasses
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


class UpTo(int):
    """A default number of new tokens. Unlike one that was asked for, it shrinks to fit the context."""


NEW_TOKENS, ANSWER_TOKENS = UpTo(64), UpTo(512)
MAX_CHOICES, MAX_LOGPROBS, MAX_BIASES = 128, 20, 1024
# The least and the most of each option. The penalties and the bias have the ranges of OpenAI's API.
RANGES = {
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The arguments of `LLM.generate`, checked."""

    max_new_tokens: int
    temperature: float = 0.0
    ignore_eos: bool = False
    seed: int | None = None
    top_k: int | None = None
    top_p: float = 1.0
    stop: str | Sequence[str] = ()
    _: dataclasses.KW_ONLY
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    response_format: Mapping[str, Any] | None = None  # which `constraint.py` checks

    def __post_init__(self) -> None:
        check_number("max_new_tokens", self.max_new_tokens, whole=True)
        check_number("temperature", self.temperature, whole=False)
        for name, (least, most) in RANGES.items():
            check_number(name, getattr(self, name), whole=False, least=least, most=most)
        if self.logprobs is not None:
            check_number("logprobs", self.logprobs, whole=True, most=MAX_LOGPROBS)
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _checked_biases(self.logit_bias))
        if self.seed is not None:
            check_number("seed", self.seed, whole=True)
        if self.top_k is not None:
            check_number("top_k", self.top_k, whole=True, least=1)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stops, Sequence) or not all(isinstance(stop, str) for stop in stops):
            raise TypeError(f"stop must be a string or a list of strings, but got {self.stop!r}.")
        if "" in stops:
            raise ValueError("A stop string is empty, and would end the text before it began.")
        object.__setattr__(self, "stop", tuple(stops))

    def require_vocabulary(self, size: int) -> None:
        if (highest := max(self.logit_bias or [0])) >= size:
            raise ValueError(f"logit_bias has token {highest}, but the model's tokens are 0 to {size - 1}.")

    def adjust(self, logits: np.ndarray, tokens: Sequence[int], prompt_length: int) -> np.ndarray:
        """The logits with the bias and the penalties. `tokens` are the prompt's, and then the new ones."""
        logits = logits.copy()
        if self.logit_bias:
            logits[list(self.logit_bias)] += list(self.logit_bias.values())
        if self.repetition_penalty != 1:  # as in transformers, which counts the prompt's tokens too
            seen, factor = np.unique(tokens), self.repetition_penalty
            logits[seen] *= np.where(logits[seen] < 0, factor, 1 / factor)
        if self.presence_penalty or self.frequency_penalty:  # as in OpenAI's API, on the new tokens alone
            seen, counts = np.unique(np.array(tokens[prompt_length:], int), return_counts=True)
            logits[seen] -= self.presence_penalty + self.frequency_penalty * counts
        return logits

    def choose(self, logits: np.ndarray, random: np.random.Generator) -> int:
        """Draw a token from softmax(logits / temperature). At temperature 0, take the likeliest."""
        if not self.temperature:
            return int(logits.argmax())
        with np.errstate(over="ignore"):
            scores = (logits.astype(np.float64) - logits.max()) / self.temperature
        if self.top_k or self.top_p < 1:
            best = np.sort(scores)[::-1][: self.top_k]
            total = np.exp(best).cumsum()
            last = np.searchsorted(total, self.top_p * total[-1])  # the fewest that add up to top_p
            scores[scores < best[last]] = -np.inf
        if self.min_p:  # the likeliest token has score 0
            scores[scores < math.log(self.min_p)] = -np.inf
        # The largest of the scores plus Gumbel noise is distributed as their softmax.
        return int((scores + random.gumbel(size=scores.shape)).argmax())


def _checked_biases(biases: Any) -> dict[int, float]:
    """JSON's keys are strings, so a token's id may be one."""
    if not isinstance(biases, Mapping):
        raise TypeError(f"logit_bias must map token ids to numbers, but got {type(biases).__name__}.")
    if len(biases) > MAX_BIASES:
        raise ValueError(f"logit_bias has {len(biases)} tokens, but the limit is {MAX_BIASES}.")
    checked = {}
    for key, bias in biases.items():
        token = int(key) if isinstance(key, str) and re.fullmatch("[0-9]{1,18}", key) else key
        check_number("Each token of logit_bias", token, whole=True)
        check_number("Each value of logit_bias", bias, whole=False, least=-100, most=100)
        checked[int(token)] = float(bias)
    return checked


def check_number(name: str, value: Any, *, whole: bool, least: float = 0, most: float = math.inf) -> None:
    bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    rule = f"{name} must be a {'whole' if whole else 'finite'} number {bounds}, but got {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if whole else numbers.Real):
        raise TypeError(rule)
    if value < least or not (value <= most and value < math.inf):
        raise ValueError(rule)
