"""The source of operators and templates: a page for each file, and the pieces that other pages quote."""

import ast
import functools
import inspect
import re
import sys
from pathlib import Path
from typing import Any

from website.launches import ROOT
from website.listings import fenced
from zoo.core.registry import Operator, operators


def write_sources(files: set[Path], folder: Path) -> list[Any]:
    """Write a page for each file, and give their navigation."""
    nav: dict[str, list[dict[str, str]]] = {}
    for file in sorted(files):
        page = folder / _page_of(file)
        page.parent.mkdir(parents=True, exist_ok=True)
        users = ", ".join(
            f"[`{op.name}`]({'../' * len(_page_of(file).parent.parts)}{op.name}.md)"
            for op in operators()
            if file in files_of(op)
        )
        parts = [
            "---\nsearch: {exclude: true}\n---",
            f"# {file.name}",
            f"In `{file.parent.relative_to(ROOT).as_posix()}/`." + (f" Used by {users}." if users else ""),
            fenced(file.read_text(encoding="utf-8"), ".python .source"),
        ]
        page.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
        entry = {file.name: page.relative_to(folder.parent).as_posix()}
        nav.setdefault(file.parent.relative_to(ROOT / "zoo").as_posix(), []).append(entry)
    return [{title: nav[title]} for title in sorted(nav)]


def link_to(file: Path, text: str = "") -> str:
    """From an operator's page."""
    return f"[`{text or file.relative_to(ROOT).as_posix()}`]({_page_of(file).as_posix()})"


def _page_of(file: Path) -> Path:
    return "source" / file.relative_to(ROOT / "zoo").with_suffix(".md")


def own_file(op: Operator) -> Path:
    return files_of(op)[0]


def files_of(op: Operator) -> list[Path]:
    """The operator's file, then those that it imports from zoo/ops and zoo/templates."""
    return _imported_by(inspect.unwrap(op.fn).__module__)


@functools.cache
def _imported_by(name: str) -> list[Path]:
    """Another operator's file is listed, but what that one imports is not."""
    modules, others = [sys.modules[name]], {inspect.unwrap(op.fn).__module__ for op in operators()}
    for module in modules:  # which grows, so that what these use is found too
        if module.__name__.startswith("zoo.ops.") and module.__name__ not in others - {name}:
            for used in filter(None, map(inspect.getmodule, vars(module).values())):
                if re.match(r"zoo\.(ops|templates)\.(?!.*cases)", used.__name__) and used not in modules:
                    modules.append(used)
    return [Path(inspect.getfile(module)) for module in modules]


def definitions_at(file: Path, line: int) -> list[ast.FunctionDef | ast.ClassDef]:
    """The classes and functions that hold a line, the outermost first."""
    return [node for node in _definitions(file) if first_line(node) <= line <= (node.end_lineno or 0)]


def first_line(node: ast.FunctionDef | ast.ClassDef) -> int:
    return min(part.lineno for part in [node, *node.decorator_list])


@functools.cache
def _definitions(file: Path) -> list[ast.FunctionDef | ast.ClassDef]:
    nodes = ast.walk(ast.parse(file.read_text(encoding="utf-8")))
    return [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
