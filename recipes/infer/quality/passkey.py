"""The pass-key test (Mohtashami and Jaggi, 2023): hide a number in a long, dull text, and ask for it."""

import dataclasses
import random
import re
from collections.abc import Iterator, Sequence

from recipes.infer.engine import Engine, Generation
from recipes.infer.long.reader import encode
from recipes.infer.model import Model
from recipes.infer.sampling import Sampling
from recipes.models.tokenizer import start_tokens

OPENING = "A pass key is hidden in the text below. Remember it, because you will be asked for it.\n\n"
FILLER = " The river runs to the sea. The hills are quiet. The road goes on. Another day goes by."
SECRET = " The pass key is {key}. Remember it. {key} is the pass key."
QUESTION = "\n\nWhat is the pass key? The pass key is"
ANSWER_TOKENS = 8


@dataclasses.dataclass(frozen=True)
class Trial:
    """A prompt, with the number that is hidden in it and the token at which its sentence starts."""

    prompt: list[int]
    key: int
    place: int

    def is_found_in(self, answer: str) -> bool:
        return re.findall(r"\d+", answer)[:1] == [str(self.key)]


def hide(model: Model, length: int, depth: float, seed: int) -> Trial:
    """A prompt that makes `length` tokens with its answer. `depth` goes from 0, its start, to 1, its end."""
    if not 0 <= depth <= 1:
        raise ValueError(f"A depth must be from 0 to 1, but got {depth}.")
    if length > (context := model.config.max_position_embeddings):
        raise ValueError(f"Asked for {length} tokens, but the model's context holds {context}.")
    key = random.Random(f"{seed} {length} {depth}").randrange(10_000, 100_000)
    opening = start_tokens(model.tokenizer) + encode(model, OPENING)
    filler, secret, question = (encode(model, text) for text in (FILLER, SECRET.format(key=key), QUESTION))
    if not filler:
        raise ValueError("The model's tokenizer finds no token in English text.")
    needed = len(opening) + len(secret) + len(question) + ANSWER_TOKENS
    if length < needed:
        raise ValueError(f"The key, the question and the answer take {needed} tokens, but got only {length}.")
    repeats, rest = divmod(length - needed, len(filler))
    early = round(depth * repeats)
    before = opening + filler[len(filler) - rest :] + early * filler
    return Trial(before + secret + (repeats - early) * filler + question, key, len(before))


def answers(model: Model, trials: Sequence[Trial]) -> Iterator[str]:
    """What the model says to each. The cache has just the room for the longest."""
    engine = Engine(model, max(len(trial.prompt) for trial in trials) + ANSWER_TOKENS)
    for trial in trials:
        job = Generation(trial.prompt, Sampling(ANSWER_TOKENS), model.tokenizer, model.end_tokens)
        yield "".join(engine.stream(job))
