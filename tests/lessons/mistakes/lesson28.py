"""Wrong answers to the exercises of lesson 28."""

MISTAKES = [
    ("28.1", "max(free_at)", "max(*answers, -(-sum(answers) // rows))", "order of arrival"),
    ("28.2", "text[:end]", "text[end - page_size : end]", "all the tokens before it"),
    ("28.2", "text[:end]", "(end, text[end - page_size : end])", "not only on its place"),
    ("28.2", "prompt[:-1]", "prompt", "The last token must be read"),
    ("28.3", "+ temperatures_ref[...] *", "/ temperatures_ref[...] +", "a temperature of 0"),
    ("28.3", "vocabulary).min(", "0).max(", "take the first place"),
    ("28.3", "pl.cdiv(rows, 8)", "rows // 8", "Round the grid up"),
]
