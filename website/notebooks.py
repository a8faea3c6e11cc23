"""A page for each lesson, with the outputs that its notebook holds, and a notebook to download."""

import base64
import html
import itertools
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat
from rich.text import Text

from lessons.grading import find
from website.listings import fenced
from website.teaching import operators_of

# Search results would show a hint or a solution unfolded.
_FOLDED = '<details markdown="1" data-search-exclude>'
_HINTS = re.compile(r"(?:<details>.*?</details>\s*)*", re.DOTALL)

_NOTICE = """<aside class="notebook" markdown="1" data-search-exclude>

This page is a copy of a notebook, with the outputs of one run on a CPU. To run its cells and have your
answers checked, [install pallas-zoo](../../install.md) and start `zoo lab`.

[Download the notebook]({name}){{ .md-button download="{name}" }}

</aside>"""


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
    """Write the page beside a copy of a lesson, and make that copy fit to download."""
    content = nbformat.read(notebook, as_version=4)
    title, _, body = "\n\n".join(_parts(content.cells, notebook)).partition("\n")
    body, next_lesson, ending = body.partition("**Next:**")
    links = ", ".join(f"[`{op.name}`](../../operators/{op.name}.md)" for op in operators_of(notebook))
    taught = f"**Operator pages for this lesson:** {links}." if links else ""
    page = notebook.with_suffix(".md")
    parts = [title, _NOTICE.format(name=notebook.name), body, taught, next_lesson + ending]
    page.write_text("\n\n".join(parts) + "\n", encoding="utf-8")

    for cell in content.cells:
        if cell.cell_type == "markdown":
            cell.source = _standalone(cell.source, notebook.parent)
    nbformat.write(content, notebook)
    return page


def _parts(cells: list[Any], notebook: Path) -> Iterator[str]:
    solution = ""
    for number, cell in enumerate(cells):
        if cell.cell_type == "markdown":
            # The cell after an exercise starts with its hints, and the solution follows those.
            hints = _HINTS.match(cell.source)[0]
            text = f"{hints}\n\n{solution}\n\n{cell.source.removeprefix(hints)}".lstrip()
            yield _with_page_links(text).replace("<details>", _FOLDED)
        elif cell.cell_type == "code":
            yield fenced(cell.source)
            alts = iter(cell.metadata.get("alt", []))
            for n, output in enumerate(cell.outputs):
                yield _output(output, notebook.with_name(f"{notebook.stem}-{number}-{n}.png"), alts)
        solution = _solution(cell.source) if "exercise" in cell.metadata.get("tags", []) else ""


def _solution(stub: str) -> str:
    (number,) = re.findall(r'lessons\.grade\("(.+?)"', stub)
    exercise = find(number)
    code = fenced(exercise.source)
    return f"<details><summary>Solution to {number}</summary>\n\n{code}\n\n{exercise.why}\n\n</details>"


def _standalone(markdown: str, folder: Path) -> str:
    """With its diagrams inside it, and no link to a file beside it.

    A diagram is a data URL, because JupyterLab shows no attachment that is SVG.
    """

    def replace(link: re.Match[str]) -> str:
        is_diagram, text, target = link.groups()
        if not is_diagram:
            return text
        data = base64.b64encode((folder / target).read_bytes()).decode()
        return f'<img alt="{html.escape(text)}" src="data:image/svg+xml;base64,{data}">'

    return re.sub(r"(!?)\[([^\[\]]*)\]\(([^):]+\.(?:svg|ipynb|md))(?:#[^)]*)?\)", replace, markdown)


def _output(output: Any, picture: Path, alts: Iterator[str]) -> str:
    data = output.get("data", {})
    if "image/png" in data:
        if not (alt := next(alts, "")):
            raise ValueError(f'Describe the plot {picture.name} in the list "alt" of its cell\'s metadata.')
        picture.write_bytes(base64.b64decode(data["image/png"]))
        escaped = re.sub(r"[\\`*_\[\]]", r"\\\g<0>", alt)
        return f"![{escaped}]({picture.name})"
    if data.get("text/html", "").startswith('<div class="highlight"'):  # `zoo.source`, in its own colours
        return fenced(data["text/plain"], ".python .output")
    if "text/html" in data:
        return f'<section class="output" data-search-exclude>{data["text/html"]}</section>'
    if "text/markdown" in data:
        return data["text/markdown"]
    return fenced(Text.from_ansi(output.get("text") or data.get("text/plain", "")).plain, ".text .output")


def _with_page_links(markdown: str) -> str:
    return re.sub(r"(\]\([^):]*)\.ipynb([)#])", r"\1.md\2", markdown)
