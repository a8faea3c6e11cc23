"""Wrong answers to the exercises of lesson 25."""

MISTAKES = [
    ("25.1", "jnp.maximum(length, limit)", "length", "stays as it is"),
    ("25.1", "jnp.maximum(length,", "jnp.maximum(jnp.linalg.norm(g),", "all the arrays together"),
    ("25.2", "0.01 * mean /", "0.01 * mean_ref[...] /", "by the new averages"),
    ("25.2", " + 1e-8", "", "Add 1e-8 to the root"),
    ("25.3", "z = z - z.max(axis=1, keepdims=True)", "pass", "Subtract each row's maximum"),
    ("25.3", "jnp.where(target == -100, 0, losses)", "losses", "the loss is 0"),
    ("25.2", "pl.cdiv(w.shape[1], 256)", "w.shape[1] // 256", "along both axes"),
    ("25.3", "pl.cdiv(tokens, 64)", "tokens // 64", "Round the grid up"),
    ("25.3", "z.max(axis=1, ", "z.max(axis=1, initial=0, ", "even if it is negative"),
]

HARMLESS = [
    ("25.3", "mask_by_multiplication", "of_target =", "Rows are whole and logits finite, so 0 × z is 0."),
]
