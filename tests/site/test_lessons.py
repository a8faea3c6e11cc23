"""The lessons, as a reader of the site gets them."""

import json


def test_search_gives_away_no_hint(site):
    index = json.loads((site / "search" / "search_index.json").read_text(encoding="utf-8"))["docs"]
    text = " ".join(part["text"] for part in index if "/01-your-first-kernel/" in part["location"])
    page = (site / "lessons/1-the-layers/01-your-first-kernel/index.html").read_text(encoding="utf-8")
    hint, after = "there is room for four trips", "In a speed challenge you start from code"
    assert hint in page
    assert hint not in text
    assert after in text
