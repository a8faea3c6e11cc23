"""What nbval does not check about a committed notebook."""

import ast
import collections
import dis
import re
import types
from pathlib import Path

import nbformat

import lessons
from lessons.grading import exercises_of
from zoo.tools.drawing import steps

README = Path(lessons.__file__).with_name("README.md")


def cells(notebook, kind):
    return [cell for cell in notebook.cells if cell.cell_type == kind]


def local_links(markdown):
    return [link for link in re.findall(r"\]\(([^)#]+)", markdown) if not link.startswith("https://")]


def test_is_valid_and_names_the_standard_kernel(notebook):
    nbformat.validate(notebook)
    assert notebook.metadata.kernelspec.name == "python3"


def test_every_cell_was_executed_in_order(notebook):
    counts = [cell.execution_count for cell in cells(notebook, "code")]
    assert counts == list(range(1, len(counts) + 1))


def test_holds_no_error_or_warning(notebook):
    outputs = [output for cell in cells(notebook, "code") for output in cell.outputs]
    assert [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"] == []


def test_is_plain_python_with_assertions(notebook):
    """A `!` command or a magic is a syntax error here. nbval would pass one that failed."""
    tree = ast.parse("\n".join(cell.source for cell in cells(notebook, "code")))
    assert any(isinstance(node, ast.Assert) for node in ast.walk(tree))


def test_every_assertion_has_a_message(notebook):
    tree = ast.parse("\n".join(cell.source for cell in cells(notebook, "code")))
    assert [ast.unparse(x) for x in ast.walk(tree) if isinstance(x, ast.Assert) and x.msg is None] == []


def global_names(code):
    """The global names that a cell's code and its functions load or store, in order."""
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, types.CodeType):
            yield from (use for use in global_names(instruction.argval) if use[0] == "LOAD_GLOBAL")
        elif instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL", "STORE_NAME"):
            yield instruction.opname, instruction.argval


def test_a_name_that_cells_share_is_assigned_in_one_cell(notebook):
    """Otherwise a reader who goes back to an earlier cell runs it on another cell's value."""
    assigned, shared = collections.Counter(), set()
    for cell in cells(notebook, "code"):
        own = set()
        for does, name in global_names(compile(cell.source, "cell", "exec")):
            if does == "STORE_NAME":
                own.add(name)
            elif name not in own and name in assigned:
                shared.add(name)
        assigned.update(own)
    assert sorted(name for name in shared if assigned[name] > 1) == []


def test_nbval_runs_every_cell(notebook):
    for cell in cells(notebook, "code"):
        assert set(cell.metadata.get("tags", [])) <= {"setup", "exercise", "nbval-ignore-output"}
        assert "NBVAL_" not in cell.source


def test_is_small_and_names_no_path_of_a_machine(notebook_path):
    text = notebook_path.read_text(encoding="utf-8")
    assert len(text.encode()) < 400_000
    assert (
        re.findall(r"(?<![\w/+])/(?:home|Users|root|tmp|work|usr|opt|var)/|site-packages|\b[A-Z]:\\\\", text)
        == []
    )


def test_every_plot_has_its_own_alt_text(notebook):
    alts = []
    for cell in cells(notebook, "code"):
        plots = sum("image/png" in output.get("data", {}) for output in cell.outputs)
        own = cell.metadata.get("alt", [])
        assert len(own) == plots, f'The metadata of {cell.id} needs a list "alt", with a text for each plot.'
        alts += own
    assert len(set(alts)) == len(alts)
    assert [alt for alt in alts if len(alt.split()) < 8] == []


def test_its_step_throughs_have_todays_style(notebook):
    shown = [o.get("data", {}).get("text/html", "") for cell in cells(notebook, "code") for o in cell.outputs]
    assert all(steps._STYLE in html for html in shown if "zoo-steps" in html), "Run the notebook again."


def test_links_lead_somewhere(notebook, notebook_path):
    links = [link for cell in cells(notebook, "markdown") for link in local_links(cell.source)]
    assert links
    assert [link for link in links if not (notebook_path.parent / link).is_file()] == []


def test_is_on_the_map(notebook_path):
    linked = [README.parent / link for link in local_links(README.read_text(encoding="utf-8"))]
    assert notebook_path in linked
    assert all(path.is_file() for path in linked)


def test_files_that_it_sends_the_reader_to_exist(notebook):
    prose = "\n".join(cell.source for cell in cells(notebook, "markdown"))
    named = re.findall(r"`((?:zoo|recipes)/[\w/]+\.py)`", prose)
    assert named
    assert [name for name in named if not (README.parents[1] / name).is_file()] == []


def test_every_declared_exercise_is_untouched_and_has_a_hint(notebook, notebook_path):
    numbers = []
    for cell, following in zip(notebook.cells, notebook.cells[1:], strict=False):
        if "exercise" in cell.metadata.get("tags", []):
            (number,) = re.findall(r'lessons\.grade\("(.+?)"', cell.source)
            numbers.append(number)
            assert cell.outputs[0].text.startswith(f"Exercise {number}: not attempted yet.")
            assert following.source.startswith("<details><summary>Hint")
    assert numbers == list(exercises_of(int(notebook_path.name[:2])))
    assert 2 <= len(numbers) <= 6
