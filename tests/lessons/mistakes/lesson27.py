"""Wrong answers to the exercises of lesson 27."""

MISTAKES = [
    ("27.1", "both >> 4", "both & 240", "must be shifted down"),
    ("27.1", "codes - 16", "codes", "stand for -8 to -1"),
    ("27.2", "jnp.round(", "(", "Round to the nearest code"),
    ("27.2", "jnp.abs(x)", "x", "largest size"),
    ("27.3", ", preferred_element_type=jnp.int32", "", "Sum in int32"),
    ("27.3", "x_ref[...], w", "x_ref[...].astype(jnp.int32), w", "no matmul of int8 by int8"),
    ("27.2", "pl.cdiv(rows, 64)", "rows // 64", "Round the grid up"),
    ("27.2", "scales_ref[...] = scales", "scales_ref[...] = jnp.where(scales == 0, 1, scales)", "all be 0"),
    ("27.4", "both >> 4", "both & 240", "the high four its last 16"),
    ("27.4", "x.sum(axis=1, keepdims=True) * ", "", "the sum of the group's inputs"),
    ("27.4", "out_ref[...] +=", "out_ref[...] =", "add every group"),
    ("27.4", "pl.cdiv(outputs, 512)", "outputs // 512", "Round the grid up"),
    ("27.4", "x.sum(axis=1, keepdims=True)", "x.sum()", "its own sums"),
    ("27.4", "(both & 15).astype(jnp.float32)", "((both & 15) * 0.5 * 2)", "not to each of its weights"),
]
