"""A learner runs cells again, and may lack an optional package. Neither may end in an error."""

import copy

import pytest
from nbformat.v4 import new_code_cell

from tests.lessons.answers import NOTEBOOKS, read
from tests.lessons.running import execute, printed


@pytest.mark.slow
def test_every_cell_can_run_twice(notebook, notebook_path, tmp_path):
    doubled = copy.deepcopy(notebook)
    doubled.cells = [copy.deepcopy(cell) for cell in notebook.cells if cell.cell_type == "code" for _ in "12"]
    execute(doubled, notebook_path.name, tmp_path)
    for first, second in zip(doubled.cells[::2], doubled.cells[1::2], strict=True):
        if "nbval-ignore-output" not in first.metadata.get("tags", []):
            assert printed(second) == printed(first), first.source


@pytest.mark.slow
@pytest.mark.parametrize("lesson", [33, 34])
def test_a_lesson_says_what_to_install(lesson, tmp_path):
    notebook = copy.deepcopy(read(lesson))
    hide = "import sys; sys.modules.update(triton=None, jax_triton=None, torch=None, flax=None)"
    notebook.cells.insert(0, new_code_cell(hide))
    execute(notebook, NOTEBOOKS[lesson].name, tmp_path)
    assert "pip install" in printed(*notebook.cells)
