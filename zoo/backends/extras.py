"""Say which extra to install when an optional package is missing."""

import importlib.util


class MissingExtraError(ImportError):
    """An optional part of the zoo is used without its packages."""


def how_to_install(extra: str) -> str:
    return f'In a clone of pallas-zoo, run: pip install ".[{extra}]"'


def require(extra: str, *modules: str) -> None:
    """Raise, in one line with the install command, unless all of `modules` can be imported."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(f"{module} is missing. {how_to_install(extra)}")
