import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from matplotlib.colors import to_hex

import zoo
from zoo.core.registry import find
from zoo.tools.explain import Block, Launch
from zoo.tools.plots import BLUE, ORANGE, plot_errors, plot_tiles, plot_times


def launch_of(grid, array_shape, shape, starts):
    block = Block(False, array_shape, shape, np.dtype("float32"), starts and np.array(starts, int), 0)
    return Launch("kernel", grid, (block,), 0, 0, 0, 1, np.zeros(0, int))


def highlighted(axes):
    """The colour, row, column, height and width of the coloured tile."""
    (box,) = (p for p in axes.patches if to_hex(p.get_facecolor()).upper() in (BLUE, ORANGE))
    return to_hex(box.get_facecolor()).upper(), box.get_y(), box.get_x(), box.get_height(), box.get_width()


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.fixture(scope="module")
def matmul():
    a, b = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(16, 32), (32, 24)])
    with zoo.config(max_tile=8):
        return zoo.explain(zoo.matmul, a, b, platform="cpu").launches[0]


@pytest.mark.parametrize("step", [(1, 2, 3), [1, 2, 3], 23, np.int64(23)])
def test_colours_the_tiles_of_one_step(matmul, step):
    figure = plot_tiles(matmul, step)
    assert [highlighted(axes) for axes in figure.axes] == [
        (BLUE, 8, 24, 8, 8),
        (BLUE, 24, 16, 8, 8),
        (ORANGE, 8, 16, 8, 8),
    ]
    assert figure.axes[0].get_xlabel() == "[8:16, 24:32]"
    assert "beyond the edge" not in legend(figure)


@pytest.mark.parametrize("step", [24, -1, (2, 0, 0), (0, 0), "first", 1.5])
def test_refuses_a_step_outside_the_grid(matmul, step):
    with pytest.raises(ValueError, match=r"position in the grid \(2, 3, 4\)"):
        plot_tiles(matmul, step)


def test_names_are_counted_and_stay_text(matmul):
    assert plot_tiles(matmul, names=["$\\oops$", "b", "c"])._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="3 operands"):
        plot_tiles(matmul, names=["a"])


def test_overlapping_ragged_vector():
    figure = plot_tiles(launch_of((3,), (22,), (10,), [[0], [8], [16]]), 2)
    assert highlighted(figure.axes[0]) == (BLUE, 0, 16, 1, 10)
    assert figure.axes[0].get_xlim() == (0, 26)
    assert "beyond the edge" in legend(figure)


def test_leading_axes_are_in_the_caption():
    figure = plot_tiles(launch_of((2,), (2, 4, 6), (1, 4, 6), [[0, 0, 0], [1, 0, 0]]), 1)
    assert figure.axes[0].get_xlabel() == "[1, 0:4, 0:6]"


def test_very_many_tiles_are_counted_not_outlined():
    figure = plot_tiles(launch_of((5000,), (5000, 8), (1, 8), [[i, 0] for i in range(5000)]))
    assert figure.axes[0].get_xlabel() == "[2500, 0:8]\n5000 tiles down"


def test_operands_have_the_names_of_the_kernels_refs():
    def kernel(table_ref, x_ref, pair_refs, named_refs, *refs):
        refs[0][...] = refs[1][...] = x_ref[...]

    x, whole = jnp.ones(8), pl.BlockSpec()
    in_specs = [whole, [whole] * 2, {"gate": whole}]
    spec = pltpu.PrefetchScalarGridSpec(1, grid=(1,), in_specs=in_specs, out_specs=[whole] * 2)
    call = zoo.pallas_call(kernel, [x, x], grid_spec=spec)
    figure = zoo.explain(call, jnp.zeros(1, int), x, [x, x], {"gate": x}).plot()
    titles = [axes.get_title().partition("\n")[0] for axes in figure.axes]
    assert titles == ["x", "pair[0]", "pair[1]", "named['gate']", "output 0", "output 1"]


@pytest.mark.parametrize("name", ["layer_norm", "paged_attention", "linear_attention", "dropout"])
def test_no_text_crosses_a_drawing_or_other_text(name):
    case = find(name).cases.benchmarks[0]
    figure = zoo.explain(case.bind(find(name).fn), *case.shapes(), platform="tpu").plot()
    figure.draw_without_rendering()
    parts = [part for axes in figure.axes for part in (axes.patch, axes.title, axes.xaxis.label, *axes.texts)]
    boxes = [part.get_window_extent() for part in [*parts, *figure.texts, *figure.legends]]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_scalar_without_a_grid():
    assert highlighted(plot_tiles(launch_of((), (), (), [[]])).axes[0]) == (BLUE, 0, 0, 1, 1)


def test_tile_that_depends_on_data():
    assert "data" in plot_tiles(launch_of((4,), (32, 8), (8, 8), None)).axes[0].get_xlabel()


def test_errors_tell_wrong_from_nan_in_the_worst_matrix():
    expected = np.ones((2, 2, 3), np.float32)
    got = expected.copy()
    got[0, 0, 0], got[1, 0, 1], got[1, 1, 2] = 2, 2, np.nan
    (axes,) = plot_errors(got, expected, tile=(1, 1, 2)).axes
    assert axes.images[0].get_array().tolist() == [[0, 1, 0], [0, 0, 2]]
    assert axes.get_title() == "3 of 12 elements are wrong"
    assert axes.get_xticks().tolist() == [0, 2]


def test_times_are_medians_in_milliseconds():
    (axes,) = plot_times({"a": [0.001, 0.002, 0.9], "b": [0.004]}).axes
    assert [bar.get_width() for bar in axes.patches] == pytest.approx([2, 4])
    with pytest.raises(ValueError, match="at least one run"):
        plot_times({"a": []})


@pytest.mark.slow
def test_import_zoo_needs_neither_matplotlib_nor_the_lessons():
    code = "import sys, zoo, zoo.cli.lab; print({'matplotlib', 'lessons', 'jupyterlab'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
