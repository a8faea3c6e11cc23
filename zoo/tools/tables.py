"""Reports that print as a table in a terminal and show as one in Jupyter."""

import html
import io
import re
import sys
from collections.abc import Sequence

import rich.box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_IN_ASCII = {"─": "-", "×": "x", "µ": "u", "✓": "+", "…": "~", "²": "^2", "³": "^3", "√": "sqrt "}


def printable(text: str) -> str:
    """The text in characters that standard output can encode. Redirected on Windows, it has only 256."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return "".join(c if c.encode(encoding, "ignore") else _IN_ASCII.get(c, "?") for c in text)


def rich_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """A table whose cells are plain text, whatever brackets they hold."""
    table = Table(*header, box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


class Tabular:
    """Gives a report its text and HTML forms, from the `_table` that it defines."""

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        """The header and the rows."""
        raise NotImplementedError

    def _notes(self) -> Sequence[str]:
        """Lines that go under the table."""
        return ()

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=160, force_jupyter=False, color_system=None).print(
            rich_table(*self._table())
        )
        return printable("\n".join([*map(str.rstrip, text.getvalue().splitlines()), *self._notes()]))

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            texts = map(_as_html, cells)
            return (
                "<tr>" + "".join(f'<{tag} style="text-align:left">{text}</{tag}>' for text in texts) + "</tr>"
            )

        header, rows = self._table()
        body = "".join(line("td", row) for row in rows)
        notes = "".join(f"<p>{_as_html(note)}</p>" for note in self._notes())
        return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>{notes}"


def _as_html(text: str) -> str:
    """The text, escaped, with its line breaks and its `code`."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text)).replace("\n", "<br>")


def metric(value: float, unit: str = "") -> str:
    """A quantity to three figures with a decimal prefix, such as 16.8 MB."""
    for prefix in ("", "k", "M", "G", "T"):
        if abs(value) < 999.5 or prefix == "T":
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}".strip()


def duration(seconds: float) -> str:
    """A time to three figures, such as 16.8 ms."""
    for unit in ("s", "ms", "µs", "ns"):
        if not seconds or abs(seconds) >= 0.9995 or unit == "ns":
            break
        seconds *= 1000
    return f"{seconds:.{3 if seconds < 999.5 else 6}g} {unit}"


def shape_text(shape: Sequence[int]) -> str:
    return " × ".join(map(str, shape)) or "scalar"
