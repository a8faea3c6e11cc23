"""Read a file of prompts."""

import json
import re
from pathlib import Path
from typing import Any

from recipes.infer.text.tokens import check_prompt
from recipes.text_files import read_text


def read_prompts(path: Path) -> dict[int, dict[str, Any]]:
    """Each record by its line number. A record has a "prompt", and in JSONL may have other fields too."""
    lines = {n: line.rstrip() for n, line in enumerate(read_text(path).split("\n"), 1) if line.strip()}
    if not lines:
        raise ValueError(f"{path} holds no prompt.")
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or all(map(_is_object, lines.values()))
    records = {}
    for n, line in lines.items():
        try:
            records[n] = _record(line) if is_json else {"prompt": line}
            check_prompt(records[n]["prompt"])
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}, line {n}: {error}") from None
    return records


def _is_object(line: str) -> bool:
    return re.fullmatch(r'\s*{.*"prompt"\s*:.*}', line) is not None


def _record(line: str) -> dict[str, Any]:
    rule = 'Each line must be a JSON string, or an object such as {"prompt": "Hello"}'
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{rule}, but this is not JSON: {getattr(error, 'msg', error)}.") from None
    if isinstance(record, str):
        return {"prompt": record}
    if not isinstance(record, dict) or "prompt" not in record:
        raise ValueError(f'{rule}, but this has no "prompt".')
    return record
