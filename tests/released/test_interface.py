"""Every name, argument, flag and route of the release is still there, and means the same."""

import inspect
from pathlib import Path

import pytest

from tests.released import interface

POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def by_name(lines):
    """Each line's name, and its parameters if it has any."""
    parts = (line.partition("(") for line in lines)
    return {
        name: inspect.signature(eval(f"lambda {rest[:-1]}: 0")) if rest else None for name, _, rest in parts
    }


def breaks(old, new):
    """Why a call that fits the old signature might fail or mean something else under the new one."""
    before, now = old.parameters, new.parameters
    for place, (name, parameter) in enumerate(before.items()):
        if name not in now or now[name].kind not in (parameter.kind, parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} is gone"
        elif parameter.kind in POSITIONAL and list(now).index(name) != place:
            yield f"{name} has moved"
        elif parameter.default is not parameter.empty and now[name].default != parameter.default:
            yield f"{name} has another default"
    for name, parameter in now.items():
        is_optional = parameter.default is not parameter.empty or str(parameter).startswith("*")
        if name not in before and not is_optional:
            yield f"{name} is new, and required"


def broken(released, today):
    released, today = by_name(released), by_name(today)
    for name, old in released.items():
        if name not in today or (old and not today[name]):
            yield f"{name} is gone"
        elif old:
            yield from (f"{name}: {reason}" for reason in breaks(old, today[name]))


def test_nothing_released_is_gone(recorded):
    released = (recorded / "interface.txt").read_text().splitlines()
    assert list(broken(released, interface.everything())) == []


@pytest.mark.parametrize(
    ("today", "found"),
    [
        ("f(a, b=1, e=0, *, c=2, d=3, **more)", []),
        ("g(a, b=1, *, c=2)", ["f is gone"]),
        ("f(a, *, b=1, c=2)", ["f: b is gone"]),
        ("f(a, c=2, b=1)", ["f: b has moved"]),
        ("f(a, b=2, *, c=2)", ["f: b has another default"]),
        ("f(a, b=1, *, c=2, d)", ["f: d is new, and required"]),
    ],
)
def test_each_kind_of_break_is_found(today, found):
    assert list(broken(["f(a, b=1, *, c=2)"], [today])) == found


def test_the_docs_name_every_public_module():
    page = (Path(__file__).parents[2] / "docs/api.md").read_text(encoding="utf-8")
    for module, names in interface.PUBLIC.items():
        (row,) = [line for line in page.splitlines() if line.startswith(f"| `{module}` |")]
        assert module == "zoo" or all(f"`{name}`" in row for name in names or []), module
