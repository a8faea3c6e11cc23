"""Answer an exercise as a learner would: as source, run after the notebook's own imports."""

import ast
import functools
import linecache
import re
import runpy
from pathlib import Path

import nbformat

import lessons
from lessons.grading import exercises_of, judge

NOTEBOOKS = {
    int(path.name[:2]): path for path in sorted(Path(lessons.__file__).parent.glob("[0-9]*/*.ipynb"))
}
NUMBERS = [number for lesson in NOTEBOOKS for number in exercises_of(lesson)]
REFUSED = ("not right yet", "right, but over budget")

_WRONG = [runpy.run_path(path) for path in sorted(Path(__file__).parent.glob("mistakes/lesson*.py"))]
# Typical wrong answers, as edits to the solution: (exercise, old, new, what the learner must be told).
MISTAKES = [mistake for lesson in _WRONG for mistake in lesson["MISTAKES"]]
# Answers that are not an edit of the solution: (exercise, source, what the learner must be told).
EVASIONS = [evasion for lesson in _WRONG for evasion in lesson.get("EVASIONS", [])]
# Planted mistakes that leave an answer right: (exercise, rule, how the line starts, why).
HARMLESS = [row for lesson in _WRONG for row in lesson.get("HARMLESS", [])]


def named(rows):
    """So that `-k 'exercise-4.'` selects the tests of a lesson."""
    return [f"exercise-{row if isinstance(row, str) else row[0]}-" for row in rows]


@functools.cache
def read(lesson):
    return nbformat.read(NOTEBOOKS[lesson], as_version=4)


def _lesson(number):
    return int(number.split(".")[0])


def _tagged(lesson, tag):
    return [cell.source for cell in read(lesson).cells if tag in cell.metadata.get("tags", [])]


def imports(lesson):
    """The import statements of a lesson's first cell, without its settings."""
    (setup,) = _tagged(lesson, "setup")
    return [ast.unparse(s) for s in ast.parse(setup).body if isinstance(s, ast.Import | ast.ImportFrom)]


def stub(number):
    (source,) = (s for s in _tagged(_lesson(number), "exercise") if f'lessons.grade("{number}"' in s)
    return source


def define(number, source):
    """The function that is graded, when this source stands in place of the stub."""
    (name,) = re.findall(r'lessons\.grade\(".+?", (\w+)\)', stub(number))
    cell, namespace = "\n".join([*imports(_lesson(number)), source.split("lessons.grade(")[0]]), {}
    linecache.cache["cell"] = len(cell), None, cell.splitlines(keepends=True), "cell"  # as Jupyter does
    exec(compile(cell, "cell", "exec"), namespace)
    return namespace[name]


def attempt(number, source):
    return judge(number, define(number, source))
