"""Which exercises a learner has passed: the work behind `zoo progress`.

A pass is an empty file, `progress/version-1/NUMBER`, in the user's data folder. A new best in a speed
challenge is another, `speed/version-1/NUMBER/RATIO`. So notebooks that run at the same time need no lock,
and there is nothing in a file to damage.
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
    """A lesson, its notebook's path inside the lessons' folder, and its exercises by number.

    `best_ratios` has the learner's least time over the zoo's, for each speed challenge that has been timed.
    """

    lesson: int
    title: str
    notebook: str
    passed: list[str]
    to_do: list[str]
    best_ratios: dict[str, float]


def _folder(kind: str) -> Path:
    folder = os.environ.get("ZOO_DATA_DIR") or platformdirs.user_data_dir("pallas-zoo", appauthor=False)
    return Path(folder).expanduser() / kind / "version-1"


def record(number: str) -> None:
    """Note that an exercise, such as "1.2", has been passed. A wrong answer later does not undo that."""
    _touch(_folder("progress") / number)


def record_ratio(number: str, ratio: float) -> float:
    """Note a right answer's time over the zoo's, if it is the best so far. Give the best."""
    best = min([ratio, *_ratios(number)])
    _touch(_folder("speed") / number / f"{best:.2f}")
    return best


def _ratios(number: str) -> list[float]:
    names = [path.name for path in (_folder("speed") / number).glob("*")]
    return [float(name) for name in names if re.fullmatch(r"[0-9]+\.[0-9]+", name)]


def _touch(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def course() -> list[Lesson]:
    """Every lesson, in order."""
    source, passed, lessons = originals(), {path.name for path in _folder("progress").glob("*")}, []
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
                best_ratios={number: min(ratios) for number in numbers if (ratios := _ratios(number))},
            )
        )
    return lessons


def next_lesson(lessons: list[Lesson]) -> Lesson | None:
    """The first with work left, from the furthest that has a pass. After the last come those skipped."""
    furthest = max((n for n, lesson in enumerate(lessons) if lesson.passed), default=0)
    return next((lesson for lesson in lessons[furthest:] + lessons if lesson.to_do), None)
