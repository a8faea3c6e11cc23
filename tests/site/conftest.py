"""A server for the built site, and a browser. `make test-site` builds the site first."""

import functools
import http.server
import json
import shutil
import threading
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


class Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def site():
    folder = Path(__file__).parent.parent.parent / "site"
    assert (folder / "index.html").is_file(), "Build the site first: make docs"
    return folder


@pytest.fixture(scope="session")
def index(site):
    """The sections that a search looks through."""
    return json.loads((site / "search" / "search_index.json").read_text("utf-8"))["docs"]


@pytest.fixture(scope="session")
def address(site):
    """The site lies under a path, as it does on GitHub Pages, so an absolute link would break."""
    handler = functools.partial(Files, directory=site.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/site/"
        server.shutdown()


@pytest.fixture(scope="session")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "These tests need Chromium on the PATH, as `chromium`."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="module")
def new_page(browser, address):
    """Opens a tab of some width, which notes its errors in `page.faults`.

    A request to another host is stopped, and is a fault too.
    """
    pages = []

    def open_tab(width=1280, **options):
        def stop(route):
            page.faults.append(f"{page.url} asks for {route.request.url}")
            route.abort()

        page = browser.new_page(viewport={"width": width, "height": 844}, base_url=address, **options)
        page.faults = faults = []
        page.route(lambda url: not url.startswith(address), stop)
        page.on("pageerror", lambda error: faults.append(f"{page.url}: {error}"))
        page.on("console", lambda line: line.type == "error" and faults.append(f"{page.url}: {line.text}"))
        pages.append(page)
        return page

    yield open_tab
    for page in pages:
        page.close()
