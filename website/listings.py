"""Code as a fenced block of Markdown."""

from collections.abc import Iterable


def fenced(code: str, classes: str = ".python", marked: Iterable[int] = ()) -> str:
    """The first of `classes` is the language. `marked` are the numbers of lines to highlight, from 1."""
    numbers = " ".join(map(str, marked))
    options = f' hl_lines="{numbers}"' if numbers else ""
    return f"```` {{ {classes}{options} }}\n{code.rstrip()}\n````"
