"""Wrong answers to the exercises of lesson 12."""

_SQUARES = "jnp.where((row < rows) & (column < columns), (x_ref[...] - y_ref[...]) ** 2, 0)"

MISTAKES = [
    ("12.1", "pl.program_id(0) * 64 + ", "", "5 of 8 tiles"),
    ("12.2", "x_ref[...], -jnp.inf", "x_ref[...], -1e9", "must both lose to every element"),
    ("12.3", "jnp.maximum(t, starts_ref[d] // 256)", "t", "Clamp t from below"),
    ("12.4", "(i == 0) & (j == 0)", "j == 0", "in the very first step alone"),
    ("12.4", "(row < rows) & ", "", "The rows are ragged too"),
    ("12.4", " & (column < columns)", "", "The columns are ragged"),
    ("12.4", _SQUARES, "((row < rows) & (column < columns)) * (x_ref[...] - y_ref[...]) ** 2", "0 times NaN"),
    ("12.4", _SQUARES, "((x_ref[...] - y_ref[...]) * (row < rows) * (column < columns)) ** 2", "0 times NaN"),
    ("12.1", "(row >= column, x_ref[...], 0)", "(row >= column, 1.0, 0.0) * x_ref[...]", "0 times NaN"),
    ("12.2", "out_ref, -jnp.inf", "out_ref, 0", "starting value takes part"),
    ("12.2", "x_ref[...], -jnp.inf", "x_ref[...], 0", "the padding's fill"),
    ("12.5", "jnp.maximum(end - begin, 1)", "tokens", "that document's length"),
    ("12.5", "(begin <= token) & ", "", "begin and end inside tiles"),
    ("12.5", "begin < start + 128", "begin <= start", "begin and end inside tiles"),
    ("12.5", "jnp.maximum(end - begin, 1)", "(end - begin)", "not 0 / 0"),
    ("12.5", "jnp.maximum(offsets_ref[d + 1] - 1, 0)", "(offsets_ref[d + 1] - 1)", "name a tile inside x"),
    (
        "12.5",
        "jnp.minimum(jnp.maximum(t, first), last)",
        "jnp.maximum(jnp.minimum(t, last), first)",
        "inside x",
    ),
    ("12.5", " & (begin < start + 128)", "", "Skip the tiles before"),
    ("12.5", "jnp.maximum(t, first)", "t", "on both sides"),
]

HARMLESS = [
    (
        "12.5",
        "off_by_one",
        "@pl.when((start < end)",
        "A few more tiles are summed, and the mask hides them whole.",
    )
]
