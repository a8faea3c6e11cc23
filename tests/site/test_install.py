"""The install page, with and without the repository's address."""

import re
import tomllib
from pathlib import Path

import pytest

from website.install import fill_in

ROOT = Path(__file__).parent.parent.parent
PAGE = (ROOT / "docs" / "install.md").read_text(encoding="utf-8")


def test_without_an_address_the_placeholder_is_explained():
    page = fill_in(PAGE, {"version": "1.2"})
    assert "git clone REPOSITORY pallas-zoo" in page and "`REPOSITORY` stands for" in page
    assert "pallas_zoo-1.2-py3-none-any.whl" in page
    assert "<!--" not in page and not re.search(r"https://\w", page)


def test_an_address_takes_the_placeholders_place():
    page = fill_in(PAGE, {"version": "1.2", "urls": {"Repository": "https://example.org/zoo.git"}})
    assert "git clone https://example.org/zoo.git pallas-zoo" in page
    assert 'pip install "pallas-zoo[all] @ git+https://example.org/zoo.git"' in page
    assert not re.search("REPOSITORY|stands for|its scheme|<!--", page)


@pytest.mark.parametrize("address", ["", "git@example.org:zoo.git", "https://example.org/my zoo"])
def test_an_address_that_the_commands_cannot_take_is_refused(address):
    with pytest.raises(ValueError, match="must be a plain https:// address"):
        fill_in(PAGE, {"version": "1.2", "urls": {"Repository": address}})


def test_the_extras_and_the_oldest_python_are_the_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    listed = set(re.findall(r"^\| `(\w+)` \|", PAGE, re.MULTILINE))
    assert listed == set(project["optional-dependencies"]) - {"dev", "peers", "bench"}
    assert f"**Python {project['requires-python'].removeprefix('>=')}," in PAGE


def test_each_system_has_its_commands(new_page):
    page = new_page(390)
    page.goto("install/")
    for tab, command in ("Windows", r".venv\Scripts\zoo lab"), ("Linux", "make lab"):
        page.locator(".tabbed-labels").get_by_text(tab).click()
        assert command in page.locator(".tabbed-block:visible").first.inner_text()
    assert page.faults == []
