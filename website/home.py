"""Fill in the home page: what its kernel becomes, and a chart of the tables in performance.md."""

import ast
import contextlib
import html
import io
import re
import statistics
from typing import Any

import zoo
from website.listings import fenced

_EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
_ARITHMETIC = re.compile(r"out_ref\[.*\] =|tl\.store\(")
_PASSES = ("Forward", "Forward + backward")
_KEY = """<div class="key">
<span><span class="level"></span>PyTorch's time</span>
<span><span class="bar"></span>the zoo is faster, or level</span>
<span><span class="bar slower"></span>the zoo is slower</span>
<span><span class="ring"></span>when PyTorch has huge pages too</span>
</div>"""


def fill_in(page: str, performance: str) -> str:
    """Run the page's example, which must define `launch` and `x`, and replace the page's three comments."""
    [example] = _EXAMPLE.findall(page)
    names: dict[str, Any] = {}
    with contextlib.redirect_stdout(io.StringIO()):
        exec(example, names)
    loops, script = (zoo.source(names["launch"], names["x"], language=x) for x in ("loops", "triton"))
    return (
        _EXAMPLE.sub(lambda _: _listing(example), page)
        .replace("<!-- loops -->", _listing(loops))
        .replace("<!-- triton -->", _listing(_triton_kernels(script)))
        .replace("<!-- chart -->", chart(performance))
    )


def _listing(code: str) -> str:
    return fenced(code, marked=[n for n, line in enumerate(code.splitlines(), 1) if _ARITHMETIC.search(line)])


def _triton_kernels(script: str) -> str:
    """The functions under `@triton.jit`, without the imports and the launcher."""
    lines = script.splitlines()
    kernels = [node for node in ast.parse(script).body if getattr(node, "decorator_list", None)]
    return "\n\n\n".join("\n".join(lines[k.decorator_list[0].lineno - 1 : k.end_lineno]) for k in kernels)


def chart(performance: str) -> str:
    """A table with a row of bars for each operator. home.css draws it."""
    ratios = [_column(performance, title, "over PyTorch") for title in _PASSES]
    with_huge_pages = [_column(performance, "Over PyTorch", "with huge pages", nth) for nth in (0, 1)]
    rows = []
    for name in sorted(ratios[0], key=ratios[0].__getitem__):
        short = next((short for short in with_huge_pages[0] if name.startswith(short)), None)
        cells = [
            _cell(bars[name], rings.get(short)) for bars, rings in zip(ratios, with_huge_pages, strict=True)
        ]
        rows.append(_row(name, cells))
    means = [_cell(statistics.geometric_mean(bars.values())) for bars in ratios]
    longest = max(ratio for column in ratios + with_huge_pages for ratio in column.values())
    heads = "".join(f'<th scope="col">{title}</th>' for title in _PASSES)
    return (
        f"{_KEY}\n\n"
        f'<table class="chart" style="--longest: {longest}" aria-label="Time, divided by PyTorch\'s">'
        f"<thead><tr><td></td>{heads}</tr></thead><tbody>{''.join(rows)}</tbody>"
        f"<tfoot>{_row('Geometric mean', means)}</tfoot></table>"
    )


def _row(name: str, cells: list[str]) -> str:
    return f'<tr><th scope="row">{html.escape(name)}</th>{"".join(cells)}</tr>'


def _cell(ratio: float, with_huge_pages: float | None = None) -> str:
    marks = f'<span class="bar{" slower" if ratio > 1 else ""}" style="--ratio: {ratio:.2f}"></span>'
    if with_huge_pages is not None:
        title = f"{with_huge_pages:.2f} when PyTorch has huge pages"
        marks += f'<span class="ring" style="--ratio: {with_huge_pages}" role="img" title="{title}"></span>'
    return f'<td><data value="{ratio:.2f}">{ratio:.2f}</data>{marks}</td>'


def _column(page: str, corner: str, heading: str, nth: int = 0) -> dict[str, float]:
    """By row, the `nth` column with this heading, of the first table whose first cell is `corner`."""
    try:
        table = re.findall(rf"^\| {re.escape(corner)} \|.*\n(?:\|.*\n)+", page, re.MULTILINE)[0]
        head, _, *rows = ([cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines())
        place = [place for place, text in enumerate(head) if text == heading][nth]
        return {row[0]: float(row[place]) for row in rows}
    except (IndexError, ValueError) as error:
        raise ValueError(
            f'The chart on the home page needs a table in performance.md whose first cell is "{corner}", '
            f'with plain numbers under "{heading}".'
        ) from error
