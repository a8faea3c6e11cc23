"""What a search of the built site finds."""

import html
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from website.search import NICKNAMES, pytorch_names
from zoo.core.registry import operators

ROOT = Path(__file__).parent.parent.parent
ERROR_LINES = re.findall(r"^[^#\n].*", Path(__file__).with_name("error_lines.txt").read_text("utf-8"), re.M)

# Puts a text in the box as a paste does. Gives each page found, with the heading that is shown for it.
SEARCH = """text => new Promise(resolve => {
    const box = document.querySelector(".md-search__input");
    const results = document.querySelector(".md-search-result");
    const summary = item => ({
        path: item.querySelector("a").pathname,
        heading: item.querySelector(":scope > a h2")?.textContent,
        text: item.textContent,
    });
    new MutationObserver((_, observer) => {
        observer.disconnect();
        resolve([...results.querySelectorAll(".md-search-result__item")].map(summary));
    }).observe(results.firstElementChild, {childList: true});
    box.value = box.value === text ? `${text} ` : text;  // the same text would start no search
    box.dispatchEvent(new Event("input"));
})"""


@pytest.fixture(scope="module")
def page(new_page):
    page = new_page()
    page.goto(".")
    page.get_by_placeholder("Search").click()
    expect(page.locator(".md-search-result__meta")).to_have_text("Type to start searching", timeout=120_000)
    page.get_by_placeholder("Search").fill("kernel")
    expect(page.locator(".md-search-result__meta")).to_contain_text("matching", timeout=120_000)
    yield page
    assert page.faults == []


@pytest.fixture(scope="module")
def entries(index):
    """The messages that Troubleshooting lists, which are its headings in code."""
    titles = [doc["title"] for doc in index if doc["location"].startswith("troubleshooting/#")]
    return [
        html.unescape(found[1]) for title in titles if (found := re.fullmatch("<code>(.*)</code>", title))
    ]


def describes(entry, line):
    return re.search(".*".join(re.escape(part.strip()) for part in entry.split("…")), line)


def not_first(page, wanted):
    """Of some searches and the page that each must find, those that find another first."""
    first = {text: [result["path"] for result in page.evaluate(SEARCH, text)[:1]] for text in wanted}
    return {text: paths for text, paths in first.items() if paths != [f"/site/{wanted[text]}/"]}


def test_every_entry_of_troubleshooting_has_a_real_line(entries):
    assert len(entries) == (ROOT / "docs" / "troubleshooting.md").read_text("utf-8").count("\n### ")
    assert [entry for entry in entries if not any(describes(entry, line) for line in ERROR_LINES)] == []


def test_a_pasted_error_finds_its_entry_first_or_second(page, entries):
    missed = {}
    for line in ERROR_LINES:
        shown = [result["heading"] for result in page.evaluate(SEARCH, line)[:2]]
        if not any(heading in entries and describes(heading, line) for heading in shown):
            missed[line] = shown
    assert missed == {}


def test_every_name_of_an_operator_finds_it_first(page):
    wanted = {}
    for op in (op for op in operators() if op.is_built_in):
        full = pytorch_names(op)
        short = [name.replace("torch.nn.functional.", "F.").removeprefix("torch.nn.") for name in full]
        for name in [op.name, *full, *short, *NICKNAMES.get(op.name, [])]:
            wanted[name] = f"operators/{op.name}"
    assert {"LayerNorm", "F.layer_norm", "RMSNorm", "BatchNorm2d", "FlashAttention"} <= set(wanted)
    assert not_first(page, wanted) == {}


def test_everyday_searches_find_their_page_first(page):
    wanted = {
        "installation": "install",
        "install": "install",
        "troublesh": "troubleshooting",
        "sdpa": "operators/scaled_dot_product_attention",
        "zoo.matmul": "operators/matmul",
        "nn.Conv2d": "operators/conv2d",
        "BatchNorm": "operators/batch_norm",
    }
    assert not_first(page, wanted) == {}


def test_no_hint_is_in_the_index_or_in_the_results(page, index, site):
    pages = [file.read_text("utf-8") for file in site.glob("lessons/**/index.html")]
    hints = [hint for text in pages for hint in re.findall(r"Hint[^<]*</summary>(.*?)</details>", text, re.S)]
    hints = [words(hint) for hint in hints]
    assert len(hints) > 100
    indexed = " ".join(words(doc["text"]) for doc in index)
    assert [hint for hint in hints if hint in indexed] == []
    results = page.evaluate(SEARCH, hints[0])
    assert results and not any(hints[0] in words(result["text"]) for result in results)


def words(markup):
    return " ".join(re.findall(r"\w+", html.unescape(re.sub("<[^>]*>", " ", markup))))


def test_a_typed_name_leads_to_a_page_that_shows_it(new_page):
    page = new_page(390)
    page.goto(".")
    page.locator('.md-header__button[for="__search"]').click()
    page.get_by_placeholder("Search").press_sequentially("RMSNorm")
    page.locator('.md-search-result__link[href*="operators/rms_norm/"]').first.click(timeout=120_000)
    expect(page.locator(".md-content")).to_contain_text("torch.nn.functional.rms_norm, torch.nn.RMSNorm")
    assert page.faults == []
