"""The lessons, as a reader of the site gets them."""

import base64
import re

import nbformat
import pytest
from playwright.sync_api import expect

from lessons.grading import exercises_of
from tests.lessons.answers import NOTEBOOKS, read

SCROLLBAR = 15  # pixels that a real window loses, and a headless one does not

SURVEY = """() => {
    const all = selector => [...document.querySelectorAll(`article ${selector}`)];
    const unfolded = all("> details[open]").length;
    all("> details").forEach(details => details.open = true);
    return {
        unfolded,
        solutions: all("> details").filter(x => x.innerText.startsWith("Solution"))
            .map(x => [x.querySelector("summary").innerText, x.querySelector("code").textContent]),
        scrolling: all("pre, pre > code").filter(x => x.scrollWidth > x.clientWidth).map(x => x.innerText),
        widest_prose: Math.max(...all("> p:not(:has(img))").map(p => p.offsetWidth)),
        alts: all("img[src$='.png']").map(image => image.alt),
    };
}"""


def address_of(lesson):
    return f"lessons/{NOTEBOOKS[lesson].parent.name}/{NOTEBOOKS[lesson].stem}/"


@pytest.fixture(scope="module")
def pages(new_page):
    """What each lesson's page holds on a laptop, with its hints and solutions unfolded."""
    page, found = new_page(1280 - SCROLLBAR, java_script_enabled=False), {}
    for lesson in NOTEBOOKS:
        page.goto(address_of(lesson))
        found[lesson] = page.evaluate(SURVEY)
    return found


@pytest.fixture
def page(new_page):
    """At a phone's width. It is closed at once, or it would go on indexing the site for a search."""
    with new_page(390) as page:
        yield page


def test_no_code_scrolls_sideways_and_prose_stays_narrow(pages):
    assert [code for page in pages.values() for code in page["scrolling"]] == []
    assert max(page["widest_prose"] for page in pages.values()) <= 720


@pytest.mark.parametrize("width", [1024, 1280, 1520, 1620, 1920])
def test_110_columns_fit_at_a_readable_size_and_the_contents_are_there(page, width):
    page.set_viewport_size({"width": width - SCROLLBAR, "height": 800})
    page.goto(address_of(1))
    page.get_by_text("Solution to 1.1").click()
    code = page.locator("details[open] pre > code")
    code.evaluate("code => code.textContent = 'x'.repeat(110)")
    assert code.evaluate("code => code.scrollWidth <= code.clientWidth")
    assert code.evaluate("code => parseFloat(getComputedStyle(code).fontSize)") >= 13
    if width == 1024:
        page.locator(".md-header__button[for=__drawer]").click()
        page.locator(".md-nav__link[for=__toc]").click()
    page.locator(".md-nav__link[href='#break-it']:visible").click()
    expect(page.locator("#break-it")).to_be_in_viewport()


def test_each_exercise_has_its_solution_folded(pages):
    for lesson, page in pages.items():
        assert page["unfolded"] == 0
        assert page["solutions"] == [[f"Solution to {n}", x.source] for n, x in exercises_of(lesson).items()]


def test_each_plot_has_the_alt_text_of_its_cell(pages):
    for lesson, page in pages.items():
        assert page["alts"] == [alt for cell in read(lesson).cells for alt in cell.metadata.get("alt", [])]


def test_search_gives_away_no_hint_or_solution(site, index):
    text = " ".join(part["text"] for part in index if part["location"].startswith(address_of(1)))
    page = (site / address_of(1) / "index.html").read_text(encoding="utf-8")
    for hidden in ("there is room for four trips", "Solution to 1.4"):
        assert hidden in page
        assert hidden not in text
    assert "In a speed challenge you start from code" in text


def test_a_page_says_how_to_run_it_and_links_to_its_operators(page):
    page.goto(address_of(14))
    notice = page.get_by_role("complementary").filter(has_text="copy of a notebook")
    expect(notice).to_be_in_viewport(ratio=1)
    expect(notice.get_by_role("link", name="install")).to_have_attribute("href", "../../../install/")
    with page.expect_download() as download:
        notice.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == NOTEBOOKS[14].name
    page.locator("article").get_by_role("link", name="matmul", exact=True).click()
    expect(page).to_have_url(re.compile("/operators/matmul/$"))


def test_a_download_holds_its_diagrams_and_needs_no_other_file(site):
    for lesson, path in NOTEBOOKS.items():
        copy = nbformat.read(site / "lessons" / path.parent.name / path.name, as_version=4)
        prose, original = (
            "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
            for notebook in (copy, read(lesson))
        )
        assert re.findall(r"\]\((?!https://|#).*?\)", prose) == []
        assert [base64.b64decode(data) for data in re.findall(r'svg\+xml;base64,(.+?)"', prose)] == [
            (path.parent / name).read_bytes() for name in re.findall(r"\]\((\S+\.svg)\)", original)
        ]
        assert [cell for cell in copy.cells if cell.cell_type == "code"] == [
            cell for cell in read(lesson).cells if cell.cell_type == "code"
        ]


@pytest.mark.parametrize("where", [address_of(2), address_of(20), "images/see-steps.html"])
def test_the_step_through_fits_a_phone(page, where):
    page.goto(where)
    form = page.locator(".zoo-steps")
    form.evaluate("form => { form.scrollIntoView(); scrollBy(0, -60) }")  # clear of the site's header
    buttons = form.locator("label")
    assert min(min(box["width"], box["height"]) for box in (x.bounding_box() for x in buttons.all())) >= 44

    # "back" and "next" are drawn by a style sheet. Press the far corner of a fingertip on each.
    first = buttons.first.bounding_box()
    for left, step in [(92, 1), (92, 2), (0, 1)]:
        page.mouse.click(first["x"] + left + 43, first["y"] - 7)
        expect(form.get_by_text(f"step {step}, at")).to_be_in_viewport(ratio=1)
        expect(form.get_by_text(f"step {step}, at")).to_be_visible()
    written = form.locator(":has(:checked) + details i").last
    expect(written).to_have_css("background-color", "rgb(230, 159, 0)")
    for part in (written, buttons.last):
        expect(part).to_be_in_viewport(ratio=0.99)
