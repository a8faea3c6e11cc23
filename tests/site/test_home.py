"""The home page: its button, its kernel and its chart."""

import re
import statistics
from pathlib import Path

import pytest
from playwright.sync_api import expect

from website import home

PERFORMANCE = (Path(__file__).parent.parent.parent / "docs" / "performance.md").read_text(encoding="utf-8")
TABLES = """
| Forward | zoo | over PyTorch |
|---|---|---|
| <b>slow</b> | 9 ms | 2.00 |
| gelu 8 | 1 ms | 0.50 |

| Forward + backward | over PyTorch |
|---|---|
| gelu 8 | 0.25 |
| <b>slow</b> | 1.00 |

| Over PyTorch | forward | with huge pages | forward + backward | with huge pages |
|---|---|---|---|---|
| gelu | 0.50 | 0.9 | 0.25 | 3.0 |
"""

# For each cell of the chart: its label, and where its bar ends, as a multiple of the way to PyTorch's line.
CELLS = """cells => cells.map(cell => {
    const bar = cell.querySelector(".bar");
    const unit = parseFloat(getComputedStyle(cell, "::after").marginLeft);
    return [Number(cell.textContent), bar.getBoundingClientRect().width / unit, bar.matches(".slower")];
})"""


@pytest.fixture(scope="module", params=[1280, 390])
def page(new_page, request):
    page = new_page(request.param)
    page.goto(".")
    return page


def test_the_button_is_on_the_first_screen_and_starts_lesson_1(page):
    button = page.get_by_role("link", name="Start lesson 1")
    expect(button).to_be_in_viewport(ratio=1)
    button.click()
    expect(page.locator("article h1")).to_contain_text("1. Your first kernel")
    page.go_back()


def test_the_kernel_is_shown_whole_with_its_loops_and_its_triton(page):
    listings = page.locator(".becomes pre > code")
    expect(listings).to_contain_text(["zoo.pallas_call(", "in parallel(64)", "@triton.jit"])
    expect(listings.locator(".hll")).to_contain_text(["jax.nn.sigmoid(", "logistic(", "tl.sigmoid("])
    assert listings.evaluate_all("all => all.map(code => code.scrollWidth - code.clientWidth)") == [0, 0, 0]


def test_the_listings_come_from_the_code_that_is_shown():
    example = """```python
import jax, zoo
def triple(x_ref, out_ref):
    out_ref[...] = 3 * x_ref[...]
x = jax.numpy.ones(8)
launch = zoo.pallas_call(triple, x)
```
<!-- loops --><!-- triton -->"""
    _, loops, triton = re.findall(r"```` \{ \.python.*?````", home.fill_in(example, TABLES), re.DOTALL)
    assert "def triple(" in loops and "3.0 * x_ref" in loops
    assert "@triton.jit\ndef triple(" in triton and "torch" not in triton


def test_every_measured_row_is_drawn_to_scale(page):
    cells = page.locator(".chart td:has(data)").evaluate_all(CELLS)
    for label, length, slower in cells:
        assert length == pytest.approx(label, abs=0.01)
        assert slower == (label > 1)
    names = page.locator(".chart tbody th").all_text_contents()
    labels = [label for label, *_ in cells]
    assert len(names) > 10
    for row, name in enumerate(names):
        measured = re.findall(
            rf"^\| {re.escape(name)} \| [\d.]+ m?s \| ([\d.]+) \|", PERFORMANCE, re.MULTILINE
        )
        assert labels[2 * row : 2 * row + 2] == [float(ratio) for ratio in measured[:2]], name
    assert labels[-2:] == [round(statistics.geometric_mean(labels[n:-2:2]), 2) for n in (0, 1)]


def test_the_machine_is_the_one_that_was_measured(page):
    machine = re.search(r" on (.*?\))", page.locator(".method").inner_text())[1]
    assert machine in " ".join(PERFORMANCE.split())


def test_the_chart_pairs_rows_by_name_and_escapes_them():
    chart = home.chart(TABLES)
    assert re.findall(r'scope="row">(.*?)<', chart) == ["gelu 8", "&lt;b&gt;slow&lt;/b&gt;", "Geometric mean"]
    drawn = [float(ratio) for ratio in re.findall(r"--ratio: ([\d.]+)", chart)]
    assert drawn == [0.5, 0.9, 0.25, 3.0, 2.0, 1.0, 1.0, 0.5]
    assert "--longest: 3.0" in chart


@pytest.mark.parametrize(
    "change", [("| Forward |", "| Ahead |"), ("huge pages", "THP"), ("2.00", "2 (slow)")]
)
def test_a_table_that_cannot_be_read_stops_the_build(change):
    with pytest.raises(ValueError, match=r"needs a table in performance\.md"):
        home.chart(TABLES.replace(*change))
