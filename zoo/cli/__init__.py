"""The `zoo` command: parsing, printing, and the course's lab and progress."""

from zoo.cli.commands import app, main

__all__ = ["app", "main"]
