"""A speed challenge, on a clock that the test sets."""

import json

import pytest
from typer.testing import CliRunner

import lessons
from lessons import grading, speed
from lessons.grading import find
from tests.lessons.answers import define, stub
from zoo.cli import app
from zoo.tools.roofline import Roofline

CHALLENGE = find("1.5").challenge
SOLUTION = find("1.5").solution[-1]


@pytest.fixture
def grade(tmp_path, monkeypatch, capsys):
    """Grades an answer that takes these seconds, where the zoo's takes 2 and the start 10."""
    monkeypatch.setenv("ZOO_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(speed, "measure_roofline", lambda: Roofline(CHALLENGE.flops, 1e30))
    CHALLENGE.attempts.clear()

    attempts = []

    def grade(answer, *seconds):
        shown = []
        attempts.extend(seconds)
        monkeypatch.setattr(grading, "display", shown.append)
        monkeypatch.setattr(speed, "race", lambda calls, rounds: [[x, 2 * x] for x in (10, *attempts, 2)])
        lessons.grade("1.5", answer)
        return capsys.readouterr().out, shown

    return grade


def bars(chart):
    (axes,) = chart.axes
    return {
        x.get_text(): bar.get_width() for x, bar in zip(axes.get_yticklabels(), axes.patches, strict=True)
    }


def lesson_one():
    return json.loads(CliRunner().invoke(app, ["progress", "--json"]).stdout)["results"][0]


def test_an_untouched_challenge_shows_the_gap_and_stores_nothing(grade):
    printed, (chart,) = grade(define("1.5", stub("1.5")))
    assert "not attempted yet" in printed
    assert bars(chart) == {"the starting kernel": 5, "the zoo's kernel": 1}
    assert list(chart.axes[0].lines[0].get_xdata()) == [0.5, 0.5]
    assert lesson_one()["best_ratios"] == {}


def test_the_clock_never_decides_and_the_best_ratio_is_kept(grade):
    printed, _ = grade(CHALLENGE.start, 1)
    assert "right, but over budget" in printed and lesson_one()["passed"] == []
    printed, (chart,) = grade(SOLUTION, 200)
    assert "passed" in printed and "100.00 times as long as the zoo's. Your best is 0.50" in printed
    assert list(bars(chart).values()) == [5, 0.5, 100, 1]
    assert lesson_one()["passed"] == ["1.5"] and lesson_one()["best_ratios"] == {"1.5": 0.5}
    assert "0.50" in CliRunner().invoke(app, ["progress"]).stdout


def test_a_wrong_answer_is_not_timed(grade):
    printed, _ = grade(lambda *arrays: arrays[0])
    assert "not right yet" in printed
    assert CHALLENGE.attempts == [] and lesson_one()["best_ratios"] == {}


def test_a_stray_file_among_the_ratios_is_ignored(grade, tmp_path):
    grade(SOLUTION, 3)
    (tmp_path / "speed/version-1/1.5/.DS_Store").touch()
    assert lesson_one()["best_ratios"] == {"1.5": 1.5}
