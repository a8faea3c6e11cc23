"""Wrong answers to the exercises of lesson 13."""

MISTAKES = [
    ("13.1", " + 1e-6", "", "add 1e-6 before the square root"),
    ("13.1", ".astype(jnp.float32)", "", "Widen the tile to float32"),
    ("13.2", "jnp.where(total == 0, 1, total)", "total", "its division can make NaN"),
    ("13.2", "jnp.where(top == -jnp.inf, 0, top)", "jnp.maximum(top, -1e9)", "Low scores are still scores"),
    ("13.3", " + 1e-5", "", "Add 1e-5 to the variance"),
    (
        "13.3",
        "(centred * centred).mean(axis=1, keepdims=True)",
        "(total**2).mean(axis=1, keepdims=True) - total.mean(axis=1, keepdims=True) ** 2",
        "The variance has cancelled",
    ),
    ("13.4", "masked(x_ref[...], -jnp.inf)", "masked(x_ref[...], 0)", "Mask with -inf for the maximum"),
    ("13.1", "(y * w_ref[...])", "y", "multiply by w"),
    ("13.2", "x - jnp.where(top == -jnp.inf, 0, top)", "x", "An ordinary row must stay as it was"),
    ("13.3", "pl.cdiv(rows, 64)", "rows // 64", "round the grid up"),
    ("13.4", "top_ref[...] + jnp.log", "jnp.log", "The answer is m + log(sum)"),
    ("13.4", "out_ref[...] += ", "out_ref[...] = ", "Earlier tiles are lost"),
    ("13.4", "column < columns", "column <= columns", "The last tile of a row is ragged"),
    ("13.4", "jnp.maximum(top_ref[...], masked", "(masked", "not of its latest tile"),
    ("13.4", "full_like(top_ref, -jnp.inf)", "zeros_like(top_ref)", "Start it at -inf"),
    ("13.5", "jnp.sqrt(b_squares_ref[...])", "b_squares_ref[...]", "the square root of a finished sum"),
    ("13.5", "out_ref[...] += ", "out_ref[...] = ", "Every tile of a row must add"),
    ("13.5", "jnp.where(column < columns, tile, 0)", "tile", "mask every sum"),
    ("13.5", "pl.cdiv(rows, 8)", "rows // 8", "Every row needs a step"),
    ("13.5", "2048", "32768", "Use smaller tiles"),
]
