"""What a search of the built site finds."""

from playwright.sync_api import expect


def test_a_search_finds_an_operator(new_page):
    page = new_page()
    page.goto(".")
    page.get_by_placeholder("Search").click()
    expect(page.locator(".md-search-result__meta")).to_have_text("Type to start searching", timeout=120_000)
    page.keyboard.type("ragged_dot")
    page.locator('.md-search-result__link[href*="operators/ragged_dot/"]').first.click(timeout=120_000)
    expect(page.locator("article h1")).to_contain_text("ragged_dot")
    assert page.faults == []
