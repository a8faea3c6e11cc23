"""Which lessons teach which operators, from the files that each lesson's "In the zoo" paragraph names."""

import dataclasses
import functools
import json
import re
from pathlib import Path

from website.launches import OPS, ROOT, main_launch
from website.sources import own_file
from zoo.core.registry import Operator, find, operators

_GRIDS = "refs-grids-and-blockspecs"  # the lesson that every kernel builds on


@dataclasses.dataclass(frozen=True)
class _Lesson:
    notebook: Path
    title: str
    text: str
    files: frozenset[Path]


def lessons_of(op: Operator) -> list[Path]:
    """The notebooks that teach an operator, in the course's order. There is always one."""
    return _notebooks_of(op.name)


def operators_of(notebook: Path) -> list[Operator]:
    """The operators that a lesson teaches, by family and name. `notebook` may be a copy of the lesson."""
    return [op for op in operators() if notebook.name in {path.name for path in lessons_of(op)}]


def title_of(notebook: Path) -> str:
    """Such as "14. Tiled matmul, templates and epilogues"."""
    return next(lesson.title for lesson in _lessons() if lesson.notebook == notebook)


@functools.cache
def _notebooks_of(name: str) -> list[Path]:
    op, lessons = find(name), _lessons()
    family = [other for other in operators() if other.family == op.family]
    kernel_file = main_launch(name)[0].file
    # Its own file, and its kernels' (flash.py, flash_backward.py) unless those are another operator's.
    kernel_files = {
        file for file in kernel_file.parent.glob(f"{kernel_file.stem}*.py") if OPS in file.parents
    }
    files = {own_file(op)} | (kernel_files - {own_file(other) for other in operators()})
    of_kernel = [lesson for lesson in lessons if kernel_file in lesson.files]
    found = (
        [lesson for lesson in lessons if files & lesson.files]
        or [lesson for lesson in lessons if _teaches_family(lesson, family)]
        or of_kernel
        or [lesson for lesson in lessons if re.search(rf"\b(zoo|ops)\.{name}\b", lesson.text)]
        or [lesson for lesson in lessons if lesson.notebook.stem.endswith(_GRIDS)]
    )
    if all(main_launch(other.name)[0].file == kernel_file for other in family):  # as matmul and linear do
        found += of_kernel
    return sorted({lesson.notebook for lesson in found})


def _teaches_family(lesson: _Lesson, family: list[Operator]) -> bool:
    """Whether its title has the family, or it names most of the family's operators that any lesson names."""
    named = [op for op in family if any(own_file(op) in other.files for other in _lessons())]
    here = [op for op in named if own_file(op) in lesson.files]
    return family[0].family in lesson.title.lower() or 2 * len(here) > len(named)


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
