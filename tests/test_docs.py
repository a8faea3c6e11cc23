"""The README and the docs: each page's Python examples run as they stand, and every export is described."""

import importlib.util
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import zoo
from zoo.core import registry

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("*/README.md")]
PAGES += ROOT.glob("examples/*/README.md")


def examples(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return "\n".join(map(textwrap.dedent, blocks))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", sorted(filter(examples, PAGES)), ids=lambda page: str(page.relative_to(ROOT))
)
def test_examples_run(page, tmp_path):
    if "import torch" in examples(page) and not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed. `make parity` runs this page.")
    script = tmp_path / "example.py"
    script.write_text(examples(page), encoding="utf-8")
    # An example package keeps its code in src/.
    env = os.environ | {"ZOO_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(page.with_name("src"))}
    done = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_export_is_an_operator_or_in_the_reference():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    described = re.findall(r"^(?::::|##) zoo\.(\w+)$", page, re.MULTILINE)
    operators = [op.name for op in registry.operators() if op.is_built_in]
    assert sorted(described + operators) == sorted(zoo.__all__)
