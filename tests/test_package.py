"""The package as a whole: the direction of its imports, and the examples in its docstrings."""

import ast
import doctest
import graphlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import zoo

ROOT = Path(__file__).parent.parent
LAYERS = {"backends": -1, "core": 0, "templates": 1, "ops": 2, "graph": 3, "tools": 3, "torch": 3, "cli": 4}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_pip_takes_the_newest_jax_that_ci_tests_and_no_later_series():
    """The zoo leans on private parts of JAX."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (allowed,) = (r.specifier for r in map(Requirement, project["dependencies"]) if r.name == "jax")
    newest = Version(
        re.search(r"^NEWEST_JAX := (\S+)", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)[1]
    )
    assert newest in allowed and f"{newest.major}.{newest.minor + 1}.0" not in allowed


def test_no_pin_gets_in_the_way_of_pytorch_for_linux():
    """Its usual wheel needs its own versions of these. The wheel for CPUs needs none, and hides a clash."""
    pins = (ROOT / "constraints.txt").read_text(encoding="utf-8")
    assert re.findall(r"^(?:nvidia|cuda|triton).*", pins, re.MULTILINE) == []


def test_imports_go_one_way():
    for path in (ROOT / "zoo").rglob("*.py"):
        own = LAYERS.get(path.relative_to(ROOT / "zoo").with_suffix("").parts[0], max(LAYERS.values()))
        for name in imports(path):
            package, layer, *_ = *name.split("."), ""
            assert package not in ("recipes", "lessons"), f"{path} imports {name}"
            assert "torch" not in (package, layer) or path.parent.name == "torch", f"{path} imports {name}"
            assert package != "zoo" or LAYERS[layer] <= own, f"{path} imports {name}"
            assert not name.startswith("jax._src") or path.name == "internals.py", f"{path} imports {name}"


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count, and so do those for type checking."""
    paths = [path for folder in ("zoo", "recipes") for path in (ROOT / folder).rglob("*.py")]
    modules = {
        ".".join(p.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): p for p in paths
    }

    def module_of(name):
        return name if name in modules else name.rpartition(".")[0]

    graph = {name: {*map(module_of, imports(path))} & modules.keys() for name, path in modules.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == modules.keys()  # a circle raises


def test_training_does_not_import_inference():
    for path in [*(ROOT / "recipes/train").rglob("*.py"), *(ROOT / "recipes/models").rglob("*.py")]:
        assert not [name for name in imports(path) if name.startswith("recipes.infer")], path


def test_recipes_use_only_what_zoo_exports():
    for path in (ROOT / "recipes").rglob("*.py"):
        used = {name.removeprefix("zoo.") for name in imports(path) if name.startswith("zoo.")}
        assert used <= set(zoo.__all__), path


@pytest.mark.slow
def test_importing_zoo_needs_no_extra():
    code = "import sys, zoo.cli; print({'matplotlib', 'jupyterlab', 'tokenizers', 'torch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.__all__)
def test_docstring_examples(name):
    names = {"zoo": zoo, "jax": jax, "jnp": jnp}
    examples = doctest.DocTestParser().get_doctest(getattr(zoo, name).__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed
