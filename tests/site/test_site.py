"""What holds for every page of the built site."""

import re
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect

# What a reader of the open page gets. The prose is the text outside code and formulas.
SURVEY = """() => {
    const prose = document.querySelector("article").cloneNode(true);
    prose.querySelectorAll("pre, code, math, style").forEach(node => node.remove());
    return {
        links: [...document.querySelectorAll("a[href]")].map(a => a.href),
        ids: [...document.querySelectorAll("[id]")].map(node => node.id),
        broken_images: [...document.images].filter(image => !image.naturalWidth).map(image => image.src),
        prose: prose.textContent,
        overflow: document.documentElement.scrollWidth - innerWidth,
    };
}"""

# Each piece of shown text whose contrast with what lies behind it is under WCAG's 4.5 to 1.
FAINT_TEXT = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const luminance = layers => {
        for (canvas.fillStyle of layers) canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(value => value / 255)
            .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b;
    };
    const behind = node =>
        node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : ["white"];
    const hasText = node => [...node.childNodes].some(child => child.nodeType == 3 && child.data.trim());
    return [...document.body.querySelectorAll("*")]
        .filter(node => hasText(node) && node.checkVisibility({opacityProperty: true}))
        .filter(node => {
            const back = luminance(behind(node));
            const front = luminance([...behind(node), getComputedStyle(node).color]);
            return (Math.max(front, back) + 0.05) / (Math.min(front, back) + 0.05) < 4.5;
        })
        .map(node => node.outerHTML.slice(0, 100));
}"""


@pytest.fixture(scope="module")
def visit(new_page, site):
    """Open every page at a phone's width. Gives what each holds, by its path, and the browser's faults."""
    page, pages = new_page(390), {}
    for file in sorted(site.rglob("index.html")):
        page.goto("./" + file.relative_to(site).as_posix().removesuffix("index.html"))
        pages[file] = page.evaluate(SURVEY)
    return pages, page.faults


def test_no_console_error_and_nothing_from_another_host(visit):
    pages, faults = visit
    assert len(pages) > 80
    assert faults == []


def test_no_broken_image(visit):
    assert [image for page in visit[0].values() for image in page["broken_images"]] == []


def test_no_broken_link(visit, address, site):
    pages, broken = visit[0], set()
    for link in {link for page in pages.values() for link in page["links"] if "//127.0.0.1:" in link}:
        url = urlsplit(link)
        file = site.parent / unquote(url.path).lstrip("/")
        file = file / "index.html" if file.is_dir() else file
        if not (link.startswith(address) and file.is_file()) or (
            url.fragment and unquote(url.fragment) not in pages[file]["ids"]
        ):
            broken.add(link)
    assert broken == set()


def test_no_raw_latex_or_markdown(visit):
    raw = re.compile(r".{0,30}(?:\$\$|\$[^$\n]+\$|\\[a-zA-Z]{2,}|\]\(|\*\*|`|\|---).{0,30}")
    assert [(file, found) for file, page in visit[0].items() if (found := raw.findall(page["prose"]))] == []


def test_no_page_is_wider_than_a_phone(visit):
    assert [file for file, page in visit[0].items() if page["overflow"] > 0] == []


def test_dark_mode_follows_the_system(new_page):
    page = new_page(color_scheme="dark")
    page.goto(".")
    expect(page.locator("body")).to_have_attribute("data-md-color-scheme", "slate")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_stands_out_from_its_background(new_page, scheme):
    page = new_page(color_scheme=scheme)
    for path in ".", "accelerators/", "lessons/1-the-layers/01-your-first-kernel/", "operators/gelu/":
        page.goto(path)
        assert page.evaluate(FAINT_TEXT) == [], path
    page.add_style_tag(content="h1 { color: var(--md-default-fg-color--lighter) !important }")
    assert page.evaluate(FAINT_TEXT) != []
