import json

import pytest
from typer.testing import CliRunner

import lessons
from lessons.grading import exercises_of
from zoo.cli import app, progress


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("ZOO_DATA_DIR", str(tmp_path / "data"))
    return tmp_path / "data"


def shown(*flags):
    result = CliRunner().invoke(app, ["progress", *flags])
    assert result.exit_code == 0
    return result.stdout


def test_a_new_learner_is_sent_to_the_first_exercise(data):
    assert "Next: exercise 1.1, in 1-the-layers/01-your-first-kernel.ipynb" in shown()
    assert not data.exists()


def test_every_exercise_is_listed_under_its_title():
    course = progress.course()
    assert [lesson.to_do for lesson in course] == [list(exercises_of(lesson.lesson)) for lesson in course]
    assert course[0].title == "Your first kernel in ten minutes"
    assert not [lesson.title for lesson in course if "#" in lesson.title]


def test_only_a_pass_counts_and_it_stays():
    lessons.grade("2.3", lambda: (512, 512))
    assert json.loads(shown("--json"))["results"][1]["passed"] == []
    lessons.grade("2.3", lambda: (1024, 128))
    lessons.grade("2.3", lambda: (512, 512))
    report = json.loads(shown("--json"))
    assert report["results"][1]["passed"] == ["2.3"]
    assert report["next"] == "2.1"


def test_version_1_opens(data):
    (data / "progress/version-1").mkdir(parents=True)
    for name in [*exercises_of(1), ".DS_Store"]:
        (data / "progress/version-1" / name).touch()
    assert "Next: exercise 2.1" in shown()


def test_skipped_exercises_come_last():
    for number in [number for lesson in progress.course() for number in lesson.to_do if number != "1.2"]:
        progress.record(number)
    assert "Next: exercise 1.2" in shown()
    progress.record("1.2")
    assert "passed every exercise" in shown()


def test_a_pass_that_cannot_be_stored_is_still_a_pass(data, capsys):
    data.touch()
    lessons.grade("2.3", lambda: (1024, 128))
    printed = capsys.readouterr().out
    assert printed.startswith("Exercise 2.3: passed.") and "ZOO_DATA_DIR" in printed
