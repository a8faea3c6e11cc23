"""Each exercise is answered as a learner would: as source, run after the notebook's own imports."""

import ast
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import lessons
from lessons.grading import exercises_of, find, judge

LESSONS = sorted(int(path.name[:2]) for path in Path(lessons.__file__).parent.glob("[0-9]*/*.ipynb"))
NUMBERS = [number for lesson in LESSONS for number in exercises_of(lesson)]

WRONG = [runpy.run_path(path) for path in sorted(Path(__file__).parent.glob("mistakes/lesson*.py"))]
# Typical wrong answers, as edits to the solution: (exercise, old, new, what the learner must be told).
MISTAKES = [mistake for lesson in WRONG for mistake in lesson["MISTAKES"]]
# Answers that are not an edit of the solution: (exercise, source, what the learner must be told).
EVASIONS = [evasion for lesson in WRONG for evasion in lesson.get("EVASIONS", [])]
# The solutions of the first release, which stand for the answers in learners' notebooks.
RELEASED = json.loads((Path(__file__).parents[1] / "released/0.1.0/solutions.json").read_bytes())


def named(rows):
    """So that `-k 'exercise-4.'` selects the tests of a lesson."""
    return [f"exercise-{row if isinstance(row, str) else row[0]}-" for row in rows]


def tagged(notebooks, number, tag):
    cells = notebooks[int(number.split(".")[0])].cells
    return [cell.source for cell in cells if tag in cell.metadata.get("tags", [])]


@pytest.fixture
def stub(notebooks, number):
    (source,) = (s for s in tagged(notebooks, number, "exercise") if f'lessons.grade("{number}"' in s)
    return source


@pytest.fixture
def attempt(notebooks, number, stub):
    """Gives the verdict on some source that stands in place of the stub."""
    (setup,) = tagged(notebooks, number, "setup")
    imports = [ast.unparse(s) for s in ast.parse(setup).body if isinstance(s, ast.Import | ast.ImportFrom)]
    (name,) = re.findall(r'lessons\.grade\(".+?", (\w+)\)', stub)

    def attempt(source):
        namespace = {}
        exec("\n".join([*imports, source.split("lessons.grade(")[0]]), namespace)
        return judge(number, namespace[name])

    return attempt


@pytest.mark.parametrize("number", NUMBERS, ids=named(NUMBERS))
@pytest.mark.slow
def test_solution_passes(number, attempt, stub):
    verdict = attempt(find(number).source)
    assert verdict.status == "passed", verdict.details
    assert re.findall(r"^def .*", stub, re.MULTILINE)[-1] in find(number).source


@pytest.mark.parametrize("number", RELEASED, ids=named(RELEASED))
def test_a_released_number_keeps_its_meaning(number, attempt):
    if RELEASED[number] != find(number).source:  # or the test above has tried it
        verdict = attempt(RELEASED[number])
        assert verdict.status == "passed", verdict.details


@pytest.mark.parametrize("number", NUMBERS, ids=named(NUMBERS))
def test_stub_is_not_attempted(number, attempt, stub):
    assert attempt(stub).status == "not attempted yet"


@pytest.mark.parametrize("number", NUMBERS, ids=named(NUMBERS))
@pytest.mark.slow
def test_stub_without_its_raise_does_not_pass(number, attempt, stub):
    assert attempt(stub.replace("raise NotImplementedError", "pass")).status == "not right yet"


@pytest.mark.parametrize(("number", "old", "new", "told"), MISTAKES, ids=named(MISTAKES))
@pytest.mark.slow
def test_mistake_fails_with_a_useful_message(number, old, new, told, attempt):
    assert old in find(number).source
    verdict = attempt(find(number).source.replace(old, new))
    assert verdict.status == "not right yet"
    assert told in verdict.details


@pytest.mark.parametrize(("number", "source", "told"), EVASIONS, ids=named(EVASIONS))
def test_right_values_by_the_wrong_means_fail(number, source, told, attempt):
    verdict = attempt(source)
    assert verdict.status == "not right yet"
    assert told in verdict.details


@pytest.mark.slow
def test_a_weight_on_the_wrong_one_of_two_devices():
    code = (
        "import jax.numpy as jnp, lessons; from lessons.exercises.lesson03 import make_layer;"
        "lessons.grade('3.2', make_layer);"
        "lessons.grade('3.2', lambda weight, device: jnp.asarray(weight).__rmatmul__)"
    )
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert printed.startswith("Exercise 3.2: passed.")
    assert "from another device" in printed


def test_every_exercise_has_a_mistake():
    assert {number for number, *_ in MISTAKES} == set(NUMBERS)
