"""Which exercises a learner has passed: the work behind `zoo progress`.

A pass is an empty file, `progress/version-1/NUMBER`, in the user's data folder. So notebooks that run at
the same time need no lock, and there is nothing in it to damage.
"""

import dataclasses
import json
import os
import re
from pathlib import Path

import platformdirs

from zoo.cli.lab import originals


@dataclasses.dataclass(frozen=True)
class Lesson:
    """A lesson, its notebook's path inside the lessons' folder, and its exercises by number."""

    lesson: int
    title: str
    notebook: str
    passed: list[str]
    to_do: list[str]


def _passes() -> Path:
    folder = os.environ.get("ZOO_DATA_DIR") or platformdirs.user_data_dir("pallas-zoo", appauthor=False)
    return Path(folder).expanduser() / "progress" / "version-1"


def record(number: str) -> None:
    """Note that an exercise, such as "1.2", has been passed. A wrong answer later does not undo that."""
    _passes().mkdir(parents=True, exist_ok=True)
    (_passes() / number).touch()


def course() -> list[Lesson]:
    """Every lesson, in order."""
    source, passed, lessons = originals(), {path.name for path in _passes().glob("*")}, []
    for path in sorted(source.glob("[0-9]*/*.ipynb")):
        cells = json.loads(path.read_bytes())["cells"]
        stubs = [cell for cell in cells if "exercise" in cell["metadata"].get("tags", [])]
        numbers = [n for stub in stubs for n in re.findall(r'grade\("(.+?)"', "".join(stub["source"]))]
        lessons.append(
            Lesson(
                lesson=int(path.name[:2]),
                title=re.sub(r"^# \d+\. ", "", cells[0]["source"][0].strip()),
                notebook=path.relative_to(source).as_posix(),
                passed=[number for number in numbers if number in passed],
                to_do=[number for number in numbers if number not in passed],
            )
        )
    return lessons


def next_lesson(lessons: list[Lesson]) -> Lesson | None:
    """The first with work left, from the furthest that has a pass. After the last come those skipped."""
    furthest = max((n for n, lesson in enumerate(lessons) if lesson.passed), default=0)
    return next((lesson for lesson in lessons[furthest:] + lessons if lesson.to_do), None)
