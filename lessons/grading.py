"""What an exercise is, and how an answer to one becomes a verdict."""

import dataclasses
import importlib
import importlib.util
import inspect
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Literal

from IPython.display import Markdown, display

from zoo.cli import progress
from zoo.tools.tables import printable

Answer = Callable[..., Any]

# A check raises `Wrong`, or says in a phrase what it found to be right.
Check = Callable[[Answer], str]


class Wrong(Exception):
    """What is wrong with an answer, and perhaps a picture of it."""

    def __init__(self, message: str, picture: Any = None) -> None:
        super().__init__(message)
        self.picture = picture


@dataclasses.dataclass(frozen=True)
class Exercise:
    """One exercise. Its statement, stub and hints are in the notebook.

    Attributes:
        solution: The functions that a learner would write. The last is the answer.
        why: What to take from the solution, in Markdown.
        checks: Run in order, until one fails.
        complete: Builds the function to check, where the answer is only a part of it, such as a kernel body.
    """

    solution: Sequence[Answer]
    why: str
    checks: Sequence[Check]
    complete: Callable[[Answer], Answer] = lambda answer: answer

    @property
    def source(self) -> str:
        """The solution, ready to paste over the stub."""
        return "\n\n".join(map(inspect.getsource, self.solution))


@dataclasses.dataclass(frozen=True)
class Verdict:
    status: Literal["passed", "not right yet", "not attempted yet"]
    details: str = ""
    picture: Any = None


def exercises_of(lesson: int) -> dict[str, Exercise]:
    """A lesson's exercises by number, such as "1.2"."""
    module = f"lessons.exercises.lesson{lesson:02}"
    return importlib.import_module(module).EXERCISES if importlib.util.find_spec(module) else {}


def find(number: str) -> Exercise:
    if not isinstance(number, str) or not re.fullmatch(r"[0-9]{1,3}\.[0-9]+", number):
        raise ValueError(f'An exercise number is a string such as "1.2", but got {number!r}.')
    exercises = exercises_of(int(number.split(".")[0]))
    if number not in exercises:
        raise ValueError(f"There is no exercise {number}. That lesson has: {', '.join(exercises) or 'none'}.")
    return exercises[number]


def judge(number: str, answer: Answer) -> Verdict:
    """Run an exercise's checks. Whatever the answer raises becomes part of the verdict."""
    exercise = find(number)
    if not callable(answer):
        raise TypeError(
            f"The answer must be a function, but got {type(answer).__name__}. Pass it without ()."
        )
    try:
        fn = exercise.complete(answer)
        return Verdict("passed", "\n".join(f"  ✓ {check(fn)}" for check in exercise.checks))
    except Wrong as wrong:
        return Verdict("not right yet", str(wrong), wrong.picture)
    except Exception as error:
        # A stub raises this bare. The zoo and JAX always say what it is that they have not implemented.
        if isinstance(error, NotImplementedError) and not error.args:
            return Verdict("not attempted yet")
        return Verdict("not right yet", _describe(error, answer))


# Some slips are common, and JAX reports them in words that mean little to a beginner.
_ADVICE = {
    r"should return None": "A kernel returns nothing. Store the result with `out_ref[...] = result`.",
    r"AbstractRef|Ref\{|Ref<|JAX ref|requires ndarray .*Tracer": (
        "A ref is a place, not a value. Read it first, as in `x_ref[...]`."
    ),
    r"'ellipsis' object": "A `...` from the stub is still there. Put your own code in its place.",
    r"<lambda>\(\) (takes|missing)": "An index map takes one argument for each axis of the grid.",
    r"Only scalar arrays": "Python's `math` works on one number at a time. For a tile, use `jnp`.",
    r"TracerArrayConversionError": "NumPy cannot work on the arrays here. Use `jnp` in place of `np`.",
    r"TracerBoolConversionError|truth value of an array": (
        "On a tile, use `jnp.where` or `jnp.maximum`. To branch, use `pl.when`, and join conditions with `&`."
    ),
    r"must have the same number of dimensions": (
        "Does each BlockSpec have an entry for every axis of its array? "
        "Prefetched tables come first in the call, and have no BlockSpec."
    ),
    r"Only interpret mode": "On a CPU, launch with `zoo.pallas_call` in place of `pl.pallas_call`.",
    r"Invalid shape for `swap`": "The value that you store must have the shape of the output's tile.",
}


def _describe(error: Exception, answer: Answer) -> str:
    """The error, the learner's own line that led to it, and advice. JAX's frames are left out."""
    lines = [f"{type(error).__name__}: {error}".strip().split("\n\n")[0]]
    advice = [text for pattern, text in _ADVICE.items() if re.search(pattern, lines[0])]
    notebook = getattr(inspect.unwrap(answer), "__globals__", None)
    frames = [
        (frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals is notebook
    ]
    for frame in traceback.StackSummary.extract(iter(frames[-1:])):
        lines.append(f"  in {frame.name}, line {frame.lineno}: {frame.line}")
    return "\n".join(lines + advice[:1])


def grade(number: str, answer: Answer) -> None:
    """Check your answer to an exercise, print what was found, and note a pass for `zoo progress`.

    A wrong answer raises nothing, so the rest of the notebook still runs.
    """
    verdict = judge(number, answer)
    print(f"Exercise {number}: {verdict.status}.")
    if verdict.status == "not attempted yet":
        print("Write your answer, remove `raise NotImplementedError`, and run this cell again.")
    else:
        print(printable(verdict.details))
    if verdict.picture is not None:
        display(verdict.picture)
    if verdict.status == "passed":
        try:
            progress.record(number)
        except OSError as error:
            print(f"`zoo progress` will not show this pass: {error}. Set ZOO_DATA_DIR to another folder.")


def solution(number: str) -> None:
    """Show a solution to an exercise, and the reasoning behind it."""
    exercise = find(number)
    display(Markdown(f"```python\n{exercise.source}```\n\n{exercise.why}"))
