"""Wrong answers to the exercises of lesson 16."""

MISTAKES = [
    ("16.1", " / 9", "", "divide by 9"),
    ("16.2", "(i * 64, 0)", "(i * 72, 0)", "must start 64 rows after the last"),
    ("16.3", "constant_values=-jnp.inf", "constant_values=0", "The border must lose to every pixel"),
    ("16.4", "1 + -height % rows", "1", "deep enough for the last strip"),
    ("16.4", "w_ref[r, c]", "w_ref[c, r]", "r down and c across"),
    ("16.4", "rows = 16", "rows = 8", "Taller strips have less halo"),
    ("16.4", "pl.cdiv(height, rows)", "height // rows", "Round the grid up"),
    ("16.5", "for c in range(1, 9)", "for c in range(1, 8)", "all 9 rows and all 9 columns"),
    ("16.5", "constant_values=-jnp.inf", "constant_values=0", "must lose to every pixel"),
    ("16.5", "4 + -width % columns", "4", "deep enough for the last strip or tile"),
    ("16.5", "64, 256", "8, 8", "the halo is a small share"),
]
