"""What an exercise is, and how an answer to one becomes a verdict."""

import dataclasses
import importlib
import importlib.util
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from IPython.display import Markdown, display

from lessons.advice import describe
from lessons.machine import has
from lessons.speed import Challenge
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
        challenge: Makes this a speed challenge.
        needs: The optional packages without which it cannot be checked, such as "torch".
    """

    solution: Sequence[Answer]
    why: str
    checks: Sequence[Check]
    complete: Callable[[Answer], Answer] = lambda answer: answer
    challenge: Challenge | None = None
    needs: Sequence[str] = ()

    @property
    def source(self) -> str:
        """The solution, ready to paste over the stub."""
        return "\n\n".join(map(inspect.getsource, self.solution))


@dataclasses.dataclass(frozen=True)
class Verdict:
    status: Literal["passed", "right, but over budget", "not right yet", "not attempted yet"]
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
        found = [f"  ✓ {check(fn)}" for check in exercise.checks]
        try:
            for budget in exercise.challenge.budgets if exercise.challenge else ():
                found.append(f"  ✓ {budget(fn)}")
        except Wrong as wrong:
            return Verdict("right, but over budget", "\n".join([*found, str(wrong)]))
        return Verdict("passed", "\n".join(found))
    except Wrong as wrong:
        return Verdict("not right yet", str(wrong), wrong.picture)
    except Exception as error:
        # A stub raises this bare. The zoo and JAX always say what it is that they have not implemented.
        if isinstance(error, NotImplementedError) and not error.args:
            return Verdict("not attempted yet")
        return Verdict("not right yet", describe(error, answer, exercise.solution[-1]))


def grade(number: str, answer: Answer) -> None:
    """Check your answer to an exercise, print what was found, and note a pass for `zoo progress`.

    A wrong answer raises nothing, so the rest of the notebook still runs. In a speed challenge, an answer
    with the right values is timed too.
    """
    exercise = find(number)
    if not has(*exercise.needs):
        return
    verdict = judge(number, answer)
    print(f"Exercise {number}: {verdict.status}.")
    if verdict.status == "not attempted yet":
        print("Write your answer, remove `raise NotImplementedError`, and run this cell again.")
    else:
        print(printable(verdict.details))
    if verdict.picture is not None:
        display(verdict.picture)
    challenge, is_right = exercise.challenge, verdict.status in ("passed", "right, but over budget")
    if challenge and verdict.status != "not right yet":
        chart, ratio = challenge.run(exercise.complete(answer) if is_right else None)
        display(chart)
    try:
        if challenge and is_right:
            best = progress.record_ratio(number, ratio)
            print(f"This attempt takes {ratio:.2f} times as long as the zoo's. Your best is {best:.2f}.")
        if verdict.status == "passed":
            progress.record(number)
            print("To see your passes, choose File > New > Terminal and run `zoo progress`.")
    except OSError as error:
        print(f"`zoo progress` will not show this result: {error}. Set ZOO_DATA_DIR to another folder.")


def solution(number: str) -> None:
    """Show a solution to an exercise, and the reasoning behind it."""
    exercise = find(number)
    display(Markdown(f"```python\n{exercise.source}```\n\n{exercise.why}"))
