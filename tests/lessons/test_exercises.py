"""Each exercise passes its solution, and refuses its stub and the typical wrong answers."""

import ast
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lessons.grading import find
from tests.lessons.answers import EVASIONS, MISTAKES, NUMBERS, REFUSED, attempt, named, stub

CHALLENGES = [number for number in NUMBERS if find(number).challenge]
# The solutions of the first release, which stand for the answers in learners' notebooks.
RELEASED = json.loads((Path(__file__).parents[1] / "released/0.1.0/solutions.json").read_bytes())


@pytest.mark.parametrize("number", NUMBERS, ids=named(NUMBERS))
@pytest.mark.slow
def test_solution_passes(number):
    verdict = attempt(number, find(number).source)
    assert verdict.status == "passed", verdict.details
    assert re.findall(r"^def .*", stub(number), re.MULTILINE)[-1] in find(number).source


@pytest.mark.parametrize("number", RELEASED, ids=named(RELEASED))
def test_a_released_number_keeps_its_meaning(number):
    if RELEASED[number] != find(number).source:  # or the test above has tried it
        verdict = attempt(number, RELEASED[number])
        assert verdict.status == "passed", verdict.details


@pytest.mark.parametrize("number", NUMBERS, ids=named(NUMBERS))
def test_stub_is_not_attempted(number):
    assert attempt(number, stub(number)).status == "not attempted yet"


@pytest.mark.parametrize("number", NUMBERS, ids=named(NUMBERS))
@pytest.mark.slow
def test_stub_without_its_raise_does_not_pass(number):
    assert attempt(number, stub(number).replace("raise NotImplementedError", "pass")).status in REFUSED


@pytest.mark.parametrize("number", CHALLENGES, ids=named(CHALLENGES))
@pytest.mark.slow
def test_a_challenge_starts_from_the_right_kernel_that_its_chart_shows(number):
    source = re.sub(r".*raise NotImplementedError.*\n", "", stub(number))
    assert attempt(number, source).status == "right, but over budget"
    bodies = [ast.parse(x).body[0].body for x in (source, inspect.getsource(find(number).challenge.start))]
    assert list(map(ast.unparse, bodies[0])) == list(map(ast.unparse, bodies[1]))


@pytest.mark.parametrize(("number", "old", "new", "told"), MISTAKES, ids=named(MISTAKES))
@pytest.mark.slow
def test_mistake_fails_with_a_useful_message(number, old, new, told):
    assert old in find(number).source
    verdict = attempt(number, find(number).source.replace(old, new))
    assert verdict.status in REFUSED
    assert told in verdict.details


@pytest.mark.parametrize(("number", "source", "told"), EVASIONS, ids=named(EVASIONS))
def test_right_values_by_the_wrong_means_fail(number, source, told):
    verdict = attempt(number, source)
    assert verdict.status in REFUSED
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
