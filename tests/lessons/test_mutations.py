"""Every grader refuses each usual mistake, wherever a rule can plant it in the solution."""

import pytest

from lessons.grading import find
from tests.lessons.answers import HARMLESS, NUMBERS, REFUSED, attempt
from tests.lessons.mutations import RULES, mutants

MUTANTS = [(number, *mutant) for number in NUMBERS for mutant in mutants(find(number).source)]


def excuses(number, rule, line):
    return [row for row in HARMLESS if row[:2] == (number, rule) and line.startswith(row[2])]


HARMFUL = [mutant for mutant in MUTANTS if not excuses(*mutant[:3])]


@pytest.mark.parametrize(
    ("number", "rule", "line", "source"), HARMFUL, ids=[f"exercise-{x[0]}-{x[1]}-" for x in HARMFUL]
)
@pytest.mark.slow
def test_a_planted_mistake_is_refused(number, rule, line, source):
    verdict = attempt(number, source)
    assert verdict.status in REFUSED, f"{rule} passes, in the line: {line}"
    assert not verdict.details.startswith(("NameError", "UnboundLocalError")), "the rule broke the source"


def test_every_rule_and_every_excuse_is_used():
    assert {rule for _, rule, *_ in HARMFUL} == {rule.__name__ for rule in RULES}
    assert {row for mutant in MUTANTS for row in excuses(*mutant[:3])} == set(HARMLESS)
