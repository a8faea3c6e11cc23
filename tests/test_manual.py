"""The flags, files and lessons that the docs name are those that the code has."""

import re
from pathlib import Path

import pytest
import typer.main

from recipes.infer.__main__ import app as infer
from recipes.train.__main__ import app as train
from zoo.cli import app as zoo

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"


def text_of(*pages):
    return "\n".join(page.read_text(encoding="utf-8") for page in pages)


@pytest.mark.parametrize(
    ("apps", "pages"),
    [
        ([zoo], [DOCS / "commands.md", *DOCS.glob("tools/*.md")]),
        ([infer, train], [*DOCS.glob("recipes/*.md")]),
    ],
    ids=["zoo", "recipes"],
)
def test_the_flags_that_the_docs_name_exist(apps, pages):
    commands = [command for app in apps for command in typer.main.get_command(app).commands.values()]
    flags = {flag for command in commands for p in command.params for flag in p.opts + p.secondary_opts}
    named = set(re.findall(r"`(--[a-z-]+)", text_of(*pages)))
    assert named
    assert named - flags == set()


def test_the_files_that_the_docs_name_exist():
    text = text_of(*ROOT.glob("*.md"), *DOCS.rglob("*.md"))
    named = re.findall(r"`(?:python )?((?:zoo|recipes|benchmarks|tests)/[a-z_/]+(?:\.py)?)`", text)
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_course_lists_the_lessons_that_can_use_a_gpu():
    listed = re.search(r"Lessons (.*?) can use a GPU", text_of(ROOT / "lessons" / "README.md"))[1]
    able = [path for path in ROOT.glob("lessons/*/*.ipynb") if "lessons.use_device()" in text_of(path)]
    assert [int(n) for n in re.findall(r"\d+", listed)] == sorted(int(path.name[:2]) for path in able)
