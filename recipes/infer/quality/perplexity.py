"""Perplexity: exp of the mean of −log p(token | the tokens before it).

A model that hesitated evenly among n tokens at every step would have perplexity n.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import zoo
from recipes.infer.long.reader import Reader


class Score(NamedTuple):
    tokens: int
    loss: float  # their sum, in nats

    @property
    def perplexity(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(self.loss / self.tokens))


def scores(reader: Reader, tokens: Iterable[int]) -> Iterator[Score]:
    """The score so far, after each chunk. Every token but the first is predicted once."""
    inputs, answers = itertools.tee(itertools.pairwise(tokens))
    score = Score(0, 0.0)
    for states in reader.read(token for token, _ in inputs):
        targets = np.array([following for _, following in itertools.islice(answers, len(states))])
        loss = zoo.cross_entropy(jnp.asarray(reader.logits(states)), jnp.asarray(targets), reduction="sum")
        score = Score(score.tokens + len(targets), score.loss + float(loss))
        yield score
    if not score.tokens:
        raise ValueError("The text has fewer than 2 tokens, so there is nothing to predict.")
