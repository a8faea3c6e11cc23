"""The operators' pages: kernels, lessons, formulas, signatures, examples and pictures."""

import ast
import doctest
import inspect
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

import zoo
from website.formulas import to_mathml
from website.sources import own_file
from zoo.core.registry import find, operators

# Fetches every page in one tab, and gives what each holds.
SURVEY = """async names => Object.fromEntries(await Promise.all(names.map(async name => {
    const page = new DOMParser().parseFromString(await (await fetch(`${name}/`)).text(), "text/html");
    const all = (selector, root = page) => [...root.querySelectorAll(selector)];
    const texts = (...query) => all(...query).map(node => node.textContent);
    const labels = texts(".tabbed-labels label");
    const codes = all(".tabbed-block").map(tab => texts("pre", tab).join(""));
    return [name, {
        tabs: Object.fromEntries(labels.map((label, n) => [label, codes[n]])),
        marked: texts(".hll").join(""),
        signature: texts(".signature")[0],
        lessons: all(".taught a").map(a => a.getAttribute("href").split("/").at(-2).slice(0, 2)),
        formulas: all(".formulas math").length,
    }];
})))"""

# The pixels between each pair of neighbours in a row of the formula, by their text.
GAPS = """math => Object.fromEntries([...math.querySelectorAll("mrow")].flatMap(row => {
    const parts = [...row.children].filter(node => node.textContent);
    const box = n => parts[n].getBoundingClientRect();
    return parts.slice(1).map((node, n) => [
        `${parts[n].textContent} ${node.textContent}`, box(n + 1).left - box(n).right,
    ]);
}))"""


@pytest.fixture(scope="module")
def page(new_page):
    page = new_page(permissions=["clipboard-read", "clipboard-write"])
    yield page
    assert page.faults == []


@pytest.fixture(scope="module")
def pages(page):
    page.goto("operators/")
    return page.evaluate(SURVEY, [op.name for op in operators()])


def test_every_page_has_its_kernel_with_grid_and_blockspecs_and_what_it_becomes(pages):
    for name, found in pages.items():
        tabs, kernel = found["tabs"], found["marked"].strip()
        assert re.match(r"def \w+_kernel\(", kernel) and kernel in tabs["Pallas"], name
        assert "pallas_call" in tabs["Pallas"] and "grid" in tabs["Pallas"], name
        assert "pl.BlockSpec(" in tabs["Pallas"] + tabs.get("Helpers", ""), name
        assert isinstance(ast.parse(tabs["Loops"]).body[0], ast.FunctionDef), name
        assert ast.parse(tabs["Triton"]) and "tl.store(" in tabs["Triton"], name


@pytest.mark.parametrize(
    ("name", "kernel", "arithmetic"),
    [
        ("matmul", "matmul_kernel", "dot(a_tile, b_tile"),
        ("linear", "matmul_kernel", "dot(a_tile, b_tile"),
        ("gelu", "elementwise_kernel", "def _normal_cdf("),
        ("layer_norm", "rows_kernel", "variance = row.mean(x * x)"),
        ("ring_attention", "flash_kernel", "add_to_softmax("),
    ],
)
def test_the_kernel_is_the_one_that_runs(pages, name, kernel, arithmetic):
    assert pages[name]["marked"].split()[1].startswith(f"{kernel}(")
    assert arithmetic in pages[name]["tabs"]["Pallas"]


@pytest.mark.parametrize("language", ["loops", "triton"])
def test_the_generated_code_is_what_zoo_source_gives(pages, language):
    shapes = find("matmul").cases.benchmarks[0].shapes()
    shown = pages["matmul"]["tabs"][language.capitalize()]
    assert shown.strip() == zoo.source(zoo.matmul, *shapes, language=language).strip()


def test_a_tab_opens_and_a_file_has_a_page(page):
    page.goto("operators/linear/")
    assert page.locator(".source code").evaluate_all("all => all.every(c => c.scrollWidth <= c.clientWidth)")
    page.locator(".tabbed-labels").get_by_text("Triton").click()
    expect(page.locator(".generated:visible")).to_contain_text("tl.dot(")
    page.get_by_role("link", name="zoo/templates/gemm.py").last.click()
    expect(page.locator("article")).to_contain_text("def split_k_kernel(")
    expect(page.locator("article").get_by_role("link", name="matmul", exact=True)).to_be_visible()


def test_an_operators_file_holds_its_reference():
    files = {
        op.name: Path(inspect.getfile(getattr(op.reference, "func", op.reference))) for op in operators()
    }
    assert [name for name, file in files.items() if file != own_file(find(name))] == []


def test_source_stays_out_of_the_search_index(index):
    texts = [entry["text"] for entry in index if entry["location"].startswith("operators/")]
    assert len(texts) > len(operators())
    assert [text for text in texts if re.search(r"pallas_call\(|tl\.store|_ref\[", text)] == []


def test_every_operator_links_to_its_lessons(pages):
    assert [name for name, found in pages.items() if not found["lessons"]] == []
    assert "14" in pages["matmul"]["lessons"]
    assert {"20", "21"} <= set(pages["scaled_dot_product_attention"]["lessons"])
    expected = {"batch_norm": ["13"], "max_pool2d": ["16"], "paged_attention": ["22"], "moe_route": ["23"]}
    assert {name: pages[name]["lessons"] for name in expected} == expected


def test_every_signature_is_whole_and_has_short_lines(pages):
    for name, found in pages.items():
        text = found["signature"].strip()
        assert max(map(len, text.splitlines())) <= 80, name
        bare = [p.replace(annotation=p.empty) for p in inspect.signature(find(name).fn).parameters.values()]
        one_line = " ".join(text.split()).replace("( ", "(").replace(", )", ")")
        assert one_line == f"zoo.{name}{inspect.Signature(bare)}"


@pytest.mark.parametrize("name", ["matmul", "all_gather_matmul"])
def test_copy_gives_code_that_runs(page, name):
    page.goto(f"operators/{name}/")
    page.locator("#example + .highlight").get_by_title("Copy to clipboard").click()
    copied = page.evaluate("navigator.clipboard.readText()")
    examples = doctest.DocTestParser().get_examples(find(name).fn.__doc__)
    lines = [line for line in copied.splitlines() if line]
    assert lines[1:] == "".join(example.source for example in examples).splitlines()
    exec(copied, {})


def test_formulas_are_set_in_the_sites_font(page, pages):
    assert [name for name, found in pages.items() if not found["formulas"]] == []
    page.goto("operators/gelu/")
    loaded = page.evaluate("document.fonts.ready.then(all => [...all].map(f => [f.family, f.status]))")
    assert ["TeX Gyre Pagella Math", "loaded"] in loaded
    argument = page.locator("xpath=//*[text()='tanh']/following-sibling::*[1]").first
    expect(argument).to_have_text("(2/π(x+0.044715x3))")
    # A bracket grows to the height of what it holds only with a MATH table.
    bracket, root = (argument.locator(tag).first.bounding_box()["height"] for tag in ("mo", "msqrt"))
    assert bracket >= 0.9 * root


@pytest.mark.parametrize(
    ("latex", "apart", "together"),
    [
        (r"x \tanh \log y", ["x tanh", "tanh log", "log y"], []),
        (r"s \operatorname{mean} x + \max(a, -b)", ["s mean", "mean x"], ["max (", "− b"]),
        (r"\text{window} - \text{stride}", ["window −", "− stride"], []),
        (r"m \sim -\infty", ["m ∼"], ["− ∞"]),
        (r"a' / |b|", [], ["a ′", "/ |", "| b"]),
    ],
)
def test_formulas_are_spaced_as_in_tex(page, latex, apart, together):
    page.goto("operators/relu/")
    page.locator(".formulas").evaluate("(node, html) => node.outerHTML = html", to_mathml(f"$${latex}$$"))
    gaps = page.locator(".formulas math").evaluate(GAPS)
    assert all(gaps[pair] > 3 for pair in apart), gaps
    assert all(gaps[pair] < 1 for pair in together), gaps


def test_text_in_a_formula_stays_text():
    assert not re.search(r"<b>|[*_\[]", to_mathml(r"$\text{<b>} * \text{a_b} [1]$"))


def test_formulas_side_by_side_can_wrap():
    assert to_mathml(r"$$a \qquad\qquad b$$").count("<math") == 2


def test_every_picture_names_its_operands(site):
    pages = {op.name: site / "operators" / op.name / "index.html" for op in operators()}
    alts = {
        name: re.search(r'alt="The tiles of (.*?) in', page.read_text("utf-8"))
        for name, page in pages.items()
    }
    assert [name for name, alt in alts.items() if re.search(r"(in|out)put \d", alt[1])] == []
    assert alts["layer_norm"][1] == "x, weight, bias, y, mean, variance"
