"""Wrong answers to the exercises of lesson 22."""

MISTAKES = [
    ("22.1", "(lengths_ref[r] - 1)", "lengths_ref[r]", "With requests of 50, 32"),
    ("22.2", "j * page_ref.shape[0] + ", "", "position in the whole request"),
    ("22.2", "jnp.where(token < length, page_ref[...], 0)", "(page_ref[...] * (token < length))", "`where`"),
    ("22.3", "new_ref[...], page_ref[...]", "new_ref[...], out_ref[...]", "starts as junk"),
    ("22.3", ", input_output_aliases={2: 0}", "", "Alias the pool"),
    ("22.4", "filled - count + row", "filled - 1", "Row i sees"),
    ("22.4", "< filled, v_ref", "< size, v_ref", "Stale values"),
    ("22.4", "mix_ref[...] * shrink", "mix_ref[...]", "shrink both"),
    ("22.4", "full_like(peak_ref, -jnp.inf)", "zeros_like(peak_ref)", "starts at 0"),
    (
        "22.4",
        "jnp.maximum(peak_ref[...], scores.max(axis=1, keepdims=True))",
        "jnp.zeros_like(peak_ref)",
        "exp overflows",
    ),
    ("22.4", "jnp.minimum(j, (lengths_ref[r] - 1) // size)", "j", "points outside"),
]

HARMLESS = [
    (
        "22.4",
        "off_by_one",
        "@pl.when(filled > 0)",
        "A page with no token is wholly masked, and adds nothing.",
    ),
]
