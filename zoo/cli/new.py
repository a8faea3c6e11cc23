"""`zoo new`: write a small package that holds one working operator, to be changed into your own."""

import ast
import builtins
import importlib.util
import keyword
import os
import re
import string
import sys
import tempfile
from pathlib import Path

from zoo.core import registry

_STARTER = Path(__file__).parent / "starter"

# From each file of the package to its template.
_FILES = {
    "README.md": "readme.txt",
    "pyproject.toml": "pyproject.txt",
    "src/$name/__init__.py": "operator.txt",
    "src/$name/cases.py": "cases.txt",
    "tests/test_$name.py": "test.txt",
}


def write_package(name: str, parent: Path) -> Path:
    """Write the package into a new folder of `parent`, whole or not at all, and give that folder."""
    if not re.fullmatch(r"[a-z]([a-z0-9_]{0,38}[a-z0-9])?", name):
        raise ValueError(
            "An operator's name has up to 40 small letters, digits and inner underscores, and starts with a "
            f"letter, as in squared_relu. But got {name!r}."
        )
    folder = parent / name
    if os.path.lexists(folder):
        raise ValueError(f"{folder} already exists, and is left as it is. Choose another name, or move it.")
    if owner := _owner(name):
        raise ValueError(f"The name {name} is taken by {owner}. Choose another, such as my_{name}.")
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        draft = Path(scratch) / name
        for file, template in _FILES.items():
            path = draft / file.replace("$name", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(_filled(template, name), encoding="utf-8")
        draft.rename(folder)
    return folder


def _filled(template: str, name: str) -> str:
    text = (_STARTER / template).read_text(encoding="utf-8")
    return string.Template(text).substitute(name=name, package=f"zoo-op-{name.replace('_', '-')}")


def _owner(name: str) -> str | None:
    """What has the name already. The package would hide it, or be hidden by it."""
    if registry.is_declared(name):
        return "an operator"
    if keyword.iskeyword(name) or hasattr(builtins, name) or name in sys.stdlib_module_names:
        return "Python"
    if name in sys.modules or importlib.util.find_spec(name):
        return "an installed module"
    code = [ast.parse(_filled(template, "NAME")) for file, template in _FILES.items() if file.endswith(".py")]
    if any(isinstance(node, ast.Name) and node.id == name for tree in code for node in ast.walk(tree)):
        return "a variable in the package's own code"
    return None
