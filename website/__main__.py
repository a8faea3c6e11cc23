"""Write the site's pages to build/docs, and its navigation to build/nav.yml."""

import json
import shutil
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from website import home, install
from website.formulas import to_mathml
from website.notebooks import write_lessons
from website.operators import write_operators

ROOT = Path(__file__).parent.parent
SECTIONS = {
    "Recipes": "recipes/index recipes/generate recipes/sampling recipes/batching recipes/serve "
    "recipes/quantization recipes/long recipes/classify recipes/train recipes/finetune recipes/scale "
    "recipes/superres",
    "Guides": "frameworks coming-from kernels templates collectives accelerators",
    "Tools": "tools/see tools/profile tools/fuse tools/tune tools/compile tools/new commands",
    "How it works": "architecture compiler gpu-compiler",
    "Reference": "performance limits troubleshooting glossary api",
    "Contributing": "contributing/operators contributing/lessons",
}


def main() -> None:
    pages = ROOT / "build" / "docs"
    shutil.rmtree(pages, ignore_errors=True)
    shutil.copytree(ROOT / "docs", pages)
    project = tomllib.loads(_read(ROOT / "pyproject.toml"))["project"]
    _rewrite(pages / "index.md", home.fill_in, _read(pages / "performance.md"))
    _rewrite(pages / "install.md", install.fill_in, project)
    nav = [
        {"Home": "index.md"},
        "install.md",
        {"Lessons": write_lessons(ROOT / "lessons", pages / "lessons")},
        {"Operators": write_operators(pages / "operators")},
        *({title: [f"{name}.md" for name in names.split()]} for title, names in SECTIONS.items()),
    ]
    for page in pages.rglob("*.md"):
        _rewrite(page, to_mathml)
    (ROOT / "build" / "nav.yml").write_text(json.dumps({"nav": nav}), encoding="utf-8")  # JSON is YAML


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _rewrite(page: Path, change: Callable[..., str], *arguments: Any) -> None:
    page.write_text(change(_read(page), *arguments), encoding="utf-8")


main()
