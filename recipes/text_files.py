"""Read text as people save it: in UTF-8 or UTF-16, with or without a byte-order mark, with any line ends."""

import io
import json
from pathlib import Path
from typing import TextIO


def open_text(path: Path) -> TextIO:
    file = path.open("rb")
    return io.TextIOWrapper(file, json.detect_encoding(file.peek()))


def read_text(path: Path) -> str:
    with open_text(path) as file:
        try:
            return file.read()
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text, at byte {error.start}. Save it as UTF-8.") from None
