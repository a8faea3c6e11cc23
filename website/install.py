"""Fill in the install page from pyproject.toml: the version, and `Repository` under `[project.urls]`."""

import re
from typing import Any


def fill_in(page: str, project: dict[str, Any]) -> str:
    """An address replaces the placeholder, and the lines that explain the placeholder go."""
    page = page.replace("VERSION", project["version"])
    address = project.get("urls", {}).get("Repository")
    if address is None:
        return page.replace("<!-- no address -->", "")
    if not re.fullmatch(r"https://[\w.:/~+-]+", address):  # readers paste it into a shell
        raise ValueError(
            f"Repository in pyproject.toml must be a plain https:// address, but got {address!r}."
        )
    return re.sub(r" *<!-- no address -->.*\n", "", page).replace("REPOSITORY", address)
