"""A page for each lesson, with the outputs that its notebook holds."""

import base64
import itertools
import re
import shutil
from pathlib import Path
from typing import Any

import nbformat
from rich.text import Text

# Search results would show a hint unfolded.
_FOLDED = '<details markdown="1" data-search-exclude>'


def write_lessons(source: Path, folder: Path) -> list[Any]:
    """Write the pages, and give their navigation."""
    shutil.copytree(
        source, folder, ignore=shutil.ignore_patterns("*.py", "__pycache__", ".ipynb_checkpoints")
    )
    overview = folder / "README.md"
    overview.write_text(_with_page_links(overview.read_text(encoding="utf-8")), encoding="utf-8")
    nav: list[Any] = [f"{folder.name}/README.md"]
    for stage, group in itertools.groupby(sorted(folder.glob("*/*.ipynb")), lambda path: path.parent.name):
        number, *words = stage.split("-")
        pages = [_write_page(notebook).relative_to(folder.parent).as_posix() for notebook in group]
        nav.append({f"Stage {number}: {' '.join(words)}": pages})
    return nav


def _write_page(notebook: Path) -> Path:
    parts = []
    for number, cell in enumerate(nbformat.read(notebook, as_version=4).cells):
        if cell.cell_type == "markdown":
            parts.append(_with_page_links(cell.source).replace("<details>", _FOLDED))
        elif cell.cell_type == "code":
            parts.append(_fenced(cell.source, "python"))
            for n, output in enumerate(cell.outputs):
                parts.append(_output(output, notebook.with_name(f"{notebook.stem}-{number}-{n}.png")))
    parts.append(f"[Download this lesson as a notebook]({notebook.name}){{ .md-button download }}")
    page = notebook.with_suffix(".md")
    page.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return page


def _output(output: Any, picture: Path) -> str:
    data = output.get("data", {})
    if "image/png" in data:
        picture.write_bytes(base64.b64decode(data["image/png"]))
        return f"![The picture that the cell above draws]({picture.name})"
    if "text/html" in data:
        return f'<div class="output">{data["text/html"]}</div>'
    if "text/markdown" in data:
        return data["text/markdown"]
    return _fenced(
        Text.from_ansi(output.get("text") or data.get("text/plain", "")).plain, "{ .text .output }"
    )


def _fenced(text: str, language: str) -> str:
    return f"```` {language}\n{text.rstrip()}\n````"


def _with_page_links(markdown: str) -> str:
    return re.sub(r"(\]\([^):]*)\.ipynb([)#])", r"\1.md\2", markdown)
