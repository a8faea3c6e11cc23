"""Which lessons teach which operators, from the files that each lesson's "In the zoo" paragraph names."""

import dataclasses
import functools
import inspect
import json
import re
from pathlib import Path

from website.launches import ROOT, kernel_file, main_launch
from zoo.core.registry import Operator, operators

_GRIDS = "refs-grids-and-blockspecs"  # the lesson that every kernel builds on


@dataclasses.dataclass(frozen=True)
class _Lesson:
    notebook: Path
    title: str
    text: str
    files: frozenset[Path]


def lessons_of(op: Operator) -> list[Path]:
    """The notebooks that teach an operator, in the course's order. There is always one.

    They are the lessons of its file, its kernel and its family. Failing that, they are those that call it.
    """
    lessons, files = _lessons(), {_own_file(op), kernel_file(main_launch(op.name)[0])}
    found = (
        [lesson for lesson in lessons if files & lesson.files or _teaches_family(lesson, op.family)]
        or [lesson for lesson in lessons if re.search(rf"\b(zoo|ops)\.{op.name}\b", lesson.text)]
        or [lesson for lesson in lessons if lesson.notebook.stem.endswith(_GRIDS)]
    )
    return [lesson.notebook for lesson in found]


def operators_of(notebook: Path) -> list[Operator]:
    """The operators that a lesson teaches, by family and name. `notebook` may be a copy of the lesson."""
    return [op for op in operators() if notebook.name in {path.name for path in lessons_of(op)}]


def title_of(notebook: Path) -> str:
    """Such as "14. Tiled matmul, templates and epilogues"."""
    return next(lesson.title for lesson in _lessons() if lesson.notebook == notebook)


@functools.cache
def _teaches_family(lesson: _Lesson, family: str) -> bool:
    """Whether its title has the family, or it names each of the family's files that any lesson names."""
    named = {file for other in _lessons() for file in other.files}
    files = {_own_file(op) for op in operators() if op.family == family} & named
    return family in lesson.title.lower() or (bool(files) and files <= lesson.files)


def _own_file(op: Operator) -> Path:
    return Path(inspect.getfile(inspect.unwrap(op.fn)))


@functools.cache
def _lessons() -> list[_Lesson]:
    lessons = []
    for notebook in sorted(ROOT.glob("lessons/*/*.ipynb")):
        cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
        text = "\n\n".join("".join(cell["source"]) for cell in cells)
        recap = text.partition("**In the zoo.**")[2].partition("\n\n")[0]
        files, folder = set(), ROOT
        for name in re.findall(r"`([\w/]+\.py)`", recap):
            file = ROOT / name if "/" in name else folder / name  # as in "`tpu.py` beside it"
            files.add(file)
            folder = file.parent
        lessons.append(_Lesson(notebook, text.partition("\n")[0].removeprefix("# "), text, frozenset(files)))
    return lessons
