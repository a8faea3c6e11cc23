"""Write the site's pages to build/docs, and its navigation to build/nav.yml."""

import json
import shutil
import tomllib
from pathlib import Path

from website.formulas import to_mathml
from website.install import fill_in
from website.notebooks import write_lessons
from website.operators import write_operators

ROOT = Path(__file__).parent.parent
SECTIONS = {
    "Recipes": "recipes/index recipes/generate recipes/sampling recipes/batching recipes/serve "
    "recipes/quantization recipes/long recipes/classify recipes/train recipes/finetune recipes/scale "
    "recipes/superres",
    "Tools": "kernels templates tools/see tools/profile tools/fuse tools/tune tools/compile tools/new "
    "commands",
    "Guides": "frameworks coming-from collectives accelerators performance "
    "troubleshooting limits glossary api",
    "Contributing": "architecture compiler gpu-compiler contributing/operators contributing/lessons",
}


def main() -> None:
    pages = ROOT / "build" / "docs"
    shutil.rmtree(pages, ignore_errors=True)
    shutil.copytree(ROOT / "docs", pages)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    install = pages / "install.md"
    install.write_text(fill_in(install.read_text(encoding="utf-8"), project), encoding="utf-8")
    nav = [
        {"Home": "index.md"},
        "install.md",
        {"Lessons": write_lessons(ROOT / "lessons", pages / "lessons")},
        {"Operators": write_operators(pages / "operators")},
        *({title: [f"{name}.md" for name in names.split()]} for title, names in SECTIONS.items()),
    ]
    for page in pages.rglob("*.md"):
        page.write_text(to_mathml(page.read_text(encoding="utf-8")), encoding="utf-8")
    (ROOT / "build" / "nav.yml").write_text(json.dumps({"nav": nav}), encoding="utf-8")  # JSON is YAML


main()
