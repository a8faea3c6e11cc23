"""The released notebooks still run on today's packages.

Learners keep their answers in their own copies, which an upgrade does not replace. Outputs may change, but
no cell may raise, apart from three assertions that are corrected here.
"""

import subprocess
from pathlib import Path

import nbformat
import pytest

from tests.lessons.running import execute

RELEASE = "63b44028fe974efe44b4be37dff1ded90b9f975d"
ROOT = Path(__file__).parents[2]

# The release asserted that an H100 refuses these kernels: scratch, tiles of 384, and `thin_conv`. It takes
# them now, which is a corrected result, so each assertion is run with today's answer.
CORRECTED = {
    "19-compiling-and-tuning": {
        'lower(grid_matmul, big, big, 128, 128, 128) == ["v5e"]': ('["v5e"]', '["v5e", "h100"]'),
        'lower(loop_matmul, big, big, 384, 384, 384) == ["v5e"]': ('["v5e"]', '["v5e", "h100"]'),
    },
    "30-your-own-operator": {"for build in report.builds] == [True, True, False]": ("False", "True")},
}


def git(*args):
    return subprocess.check_output(["git", *args], cwd=ROOT, encoding="utf-8", stderr=subprocess.PIPE)


def released_notebooks():
    try:
        names = git("ls-tree", "-r", "--name-only", RELEASE, "lessons").splitlines()
    except (OSError, subprocess.CalledProcessError):
        names = []
    if not names:
        pytest.fail(
            f"The released notebooks come from commit {RELEASE[:7]}, which git cannot find here. "
            "In a shallow clone, run `git fetch --unshallow`. In a workflow, set `fetch-depth: 0`.",
            pytrace=False,
        )
    return [name for name in names if name.endswith(".ipynb")]


@pytest.mark.parametrize("name", released_notebooks(), ids=lambda name: Path(name).stem)
def test_no_cell_raises(name, tmp_path):
    # Only the notebook is taken from the release, so `import lessons` finds today's package.
    notebook = nbformat.reads(git("show", f"{RELEASE}:{name}"), as_version=4)
    for assertion, correction in CORRECTED.get(Path(name).stem, {}).items():
        (cell,) = (cell for cell in notebook.cells if assertion in cell.source)
        cell.source = cell.source.replace(assertion, assertion.replace(*correction))
    execute(notebook, name, tmp_path)
