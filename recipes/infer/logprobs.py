"""How likely the model finds each token of a text, and which tokens it would have preferred."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads a submodule when it is first used


class Logprob(NamedTuple):
    """A token's natural log-probability under the model, before any temperature, penalty or schema.

    Attributes:
        top: The log-probabilities of the likeliest tokens in its place, by their ids, the likeliest first.
    """

    token_id: int
    logprob: float
    top: dict[int, float]


def logprobs_of(tokens: Sequence[int], logits: np.ndarray, top: int) -> list[Logprob]:
    """Row n of `logits` is the model's prediction of `tokens[n]`."""
    found = []
    for token, row in zip(tokens, logits, strict=True):
        logprobs, count = scipy.special.log_softmax(row), min(top, len(row))
        best = np.argpartition(-logprobs, count - 1)[:count].tolist()
        best.sort(key=lambda other: (-logprobs[other], other))
        found.append(
            Logprob(token, float(logprobs[token]), {other: float(logprobs[other]) for other in best})
        )
    return found
