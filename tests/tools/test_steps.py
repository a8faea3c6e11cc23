import dataclasses
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from zoo.backends.extras import MissingExtraError
from zoo.tools.explain import Block, Explanation, Launch


def explain_matmul():
    a, b = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(16, 32), (32, 24)])
    with zoo.config(max_tile=8):
        return zoo.explain(zoo.matmul, a, b, platform="cpu")


@pytest.fixture(scope="module")
def matmul():
    return explain_matmul()


def strip(steps, starts, name="kernel", operands=1):
    block = Block(False, (max(steps, 1) * 10,), (10,), np.dtype("float32"), starts, steps)
    return Explanation((Launch(name, (steps,), (block,) * operands, 0, 0, 0, 1, np.ones(steps, int)),))


def layers(steps):
    return re.findall(r"<details.*?</details>", steps.html)


def words(layer):
    return re.findall(r"<div>([^<]+)</div>", layer)


def test_each_step_says_what_moves(matmul):
    steps = layers(matmul.steps(names=["a", "b", "c"]))
    assert len(steps) == 24
    assert words(steps[22]) == [
        "step 22, at (1, 2, 2)",
        "a [8:16, 16:24]: loaded",
        "b [16:24, 16:24]: loaded",
        "c [8:16, 16:24]: stays on the chip",
    ]
    assert words(steps[23])[-1] == "c [8:16, 16:24]: stored"


def test_a_tile_is_drawn_where_its_index_map_points():
    steps = layers(strip(4, np.array([[30], [0], [10], [10]])).steps())
    boxes = [re.search(r"<i [^>]*left:(\d+)%;width:(\d+)%", layer).groups() for layer in steps]
    assert boxes == [("75", "25"), ("0", "25"), ("25", "25"), ("25", "25")]


def test_it_is_the_same_each_time_and_stands_alone(matmul):
    page = matmul.steps().html
    assert page == explain_matmul().steps().html
    assert not re.search(r"<script|src=|href=|url\(|@import| id=|\n", page)


@pytest.mark.parametrize("operands", [1, 4, 12])
def test_a_large_grid_is_capped_and_says_so(operands):
    explanation = strip(100_000, np.arange(100_000)[:, None] * 10, operands=operands)
    page = explanation.steps().html
    assert len(page) < 70_000 and "of 100,000" in page
    assert words(layers(explanation.steps(start=99_999))[0])[1].endswith("[999990:1000000]: loaded")
    with pytest.raises(ValueError, match="below 100000"):
        explanation.steps(start=100_000)


def test_names_stay_text_and_no_file_is_overwritten(tmp_path):
    steps = strip(2, None, name="</form><script>$x$\n\n").steps(names=["<img src=x>"])
    steps.save(tmp_path / "steps.html")
    page = (tmp_path / "steps.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and "the data decides" in page
    assert not re.search(r"<script|<img|\$", page)
    with pytest.raises(FileExistsError):
        steps.save(tmp_path / "steps.html")


def test_a_launch_is_chosen_by_number_or_name(matmul):
    both = Explanation((*matmul.launches, dataclasses.replace(matmul.launches[0], name="second")))
    assert {both.steps(launch=which).title for which in (1, -1, "second")} == {"second, grid (2, 3, 4)"}
    assert both.plot(0, launch=1).get_suptitle().startswith("second: step (0, 0, 0)")
    with pytest.raises(ValueError, match="below 2 or one of matmul, second"):
        both.steps(launch=2)
    with pytest.raises(ValueError, match="launches no kernel"):
        Explanation(()).steps()
    with pytest.raises(ValueError, match="at least one step"):
        strip(0, None).steps()


def test_the_error_map_takes_its_tiles_from_the_launch(matmul):
    (axes,) = matmul.plot_errors(np.zeros(16 * 24, np.float32), np.ones(16 * 24)).axes
    assert (axes.get_yticks().tolist(), axes.get_xticks().tolist()) == ([0, 8], [0, 8, 16])


def test_without_matplotlib_only_the_plots_are_missing(matmul, monkeypatch):
    monkeypatch.delitem(sys.modules, "zoo.tools.plots", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert layers(matmul.steps())
    with pytest.raises(MissingExtraError, match=r"matplotlib is missing.*pip install"):
        matmul.plot()
