"""Follow the capstone's own text, from `zoo new` to the installed operator in the network."""

import copy
import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from lessons.grading import find
from tests.lessons.answers import NOTEBOOKS, read, stub
from tests.lessons.running import execute, learner_environment, printed

OPERATOR = ["30.4", "30.5"]
(PORT,) = (cell.source for cell in read(30).cells if "## Take it home" in cell.source)
COMMANDS = [line for block in re.findall(r"```sh\n(.*?)```", PORT, re.DOTALL) for line in block.splitlines()]
EDITS = re.findall(
    r"In `(\S+)`, replace the (?:line `(.+?)`|lines from `(.+?)` to (?:`(.+?)`|the end)) "
    r"with(?::\n\n```py\n((?s:.*?))```| your own)",
    PORT,
)


def edit(folder, file, only, first, last, new):
    """Replace a range of lines, which are named by how they start."""
    lines = (folder / file).read_text(encoding="utf-8").splitlines(keepends=True)

    def number(start):
        (found,) = (n for n, line in enumerate(lines) if line.strip().startswith(start))
        return found

    end = number(only or last) + 1 if only or last else len(lines)
    lines[number(only or first) : end] = [new or "\n\n".join(find(x).source for x in OPERATOR)]
    (folder / file).write_text("".join(lines), encoding="utf-8")


def run(command, folder):
    words = [sys.executable, "-m", *shlex.split(command.removeprefix("python -m "))]
    if "pip" in words:
        # Into a folder of this test's, and with no index. pytest is here already.
        assert words[3:5] == ["install", "--editable"]
        words[4:] = ["--no-index", "--no-build-isolation", "--target", os.environ["PYTHONPATH"], words[5]]
    if "tune" in words:
        words += ["--max-seconds", "1"]
    done = subprocess.run(
        words, cwd=folder, env=learner_environment(folder), capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def test_an_untouched_lesson_claims_no_result():
    text = printed(*read(30).cells)
    assert "times the speed" not in text
    assert text.count("Nothing of yours to run yet.") == 2 and "thin_layer is not installed yet" in text


def test_every_edit_of_the_port_is_understood():
    assert len(EDITS) == PORT.count(", replace the ") == PORT.count("```py") + 1


@pytest.mark.slow
def test_the_learners_operator_is_installed_checked_and_run_in_the_network(tmp_path, monkeypatch):
    pytest.importorskip("hatchling")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    new, *others = COMMANDS
    run(new, tmp_path)
    for row in EDITS:
        edit(tmp_path, *row)
    assert "squared" not in (tmp_path / "thin_layer/src/thin_layer/__init__.py").read_text(encoding="utf-8")

    said = {command: run(command, tmp_path) for command in others}
    assert "4 passed" in said["zoo check thin_layer"] and "2 passed" in said["python -m pytest thin_layer"]
    assert "rows" in said["zoo tune thin_layer"] and "one tile of a photo" in said["zoo bench thin_layer"]
    (timing,) = json.loads(run("zoo bench thin_layer --json --rounds 1", tmp_path))["results"]
    assert timing["flops"] * 4 == find("30.4").challenge.flops

    notebook = copy.deepcopy(read(30))
    for number in OPERATOR:
        (cell,) = (cell for cell in notebook.cells if cell.source == stub(number))
        cell.source = f"{find(number).source}\n\n{cell.source.splitlines()[-1]}"
    execute(notebook, NOTEBOOKS[30].name, tmp_path)
    text = printed(*notebook.cells)
    assert all(f"Exercise {number}: passed." in text for number in OPERATOR)
    assert "after fine-tuning through your kernels" in text
    changes = re.findall(r"the speed of the full one, for (\S+) dB", text)
    assert len(changes) == 2, "one result for the notebook's function, and one for the installed package"
    assert all(abs(float(change)) < 0.25 for change in changes)
