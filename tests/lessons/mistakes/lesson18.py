"""Wrong answers to the exercises of lesson 18."""

MISTAKES = [
    ("18.1", "pl.cdiv(columns, 128)", "columns // 128", "never written"),
    ("18.2", "rows - 8", "rows - 1", "Out-of-bounds read"),
    ("18.3", '"arbitrary"', '"parallel"', "On a simulated TPU"),
    ("18.3", '"parallel"', '"arbitrary"', "the second core is idle"),
    ("18.4", "(8, 1", "(6, 1", "does not lower for TPU v5e"),
    ("18.4", "jnp.where(column < columns, x_ref[...] ** 2, 0)", "(x_ref[...] ** 2)", "taken in its padding"),
    ("18.4", "pl.cdiv(columns, 128)", "columns // 100", "points outside its array"),
    ("18.4", "pl.cdiv(rows, 8)", "rows // 8", "the grid of rows"),
]
