"""Wrong answers to the exercises of lesson 20."""

SCORES = "jnp.where(query >= key, q_ref[...] @ k_ref[...].T * d**-0.5, -jnp.inf)"
PEAK = "jnp.maximum(peak_ref[...], scores.max(axis=1, keepdims=True))"

MISTAKES = [
    ("20.1", " * shrink", "", "Shrink the old total"),
    ("20.1", "-jnp.inf", "0", "starts at 0"),
    ("20.1", "peak_ref[...] + jnp.log", "jnp.log", "too small by the peak"),
    ("20.1", "pl.program_id(1) == 0", "pl.program_id(1) >= 0", "only at a row's first tile"),
    ("20.2", "mix * shrink", "mix", "must shrink"),
    ("20.2", "jnp.maximum(peak, scores.max(axis=1, keepdims=True))", "scores.max(1)[:, None]", "never fall"),
    ("20.3", " - peak", "", "With high scores"),
    ("20.3", "jnp.maximum(first_lse_ref[...], second_lse_ref[...])", "second_lse_ref[...]", "first half far"),
    # One tile.
    ("20.4", "total_ref[...] = jnp.zeros_like(total_ref)", "pass", "Start every running value"),
    ("20.4", " * d**-0.5", "", "not scaled"),
    ("20.4", " * d**-0.5", " / 8", "fixed for a width of 64"),
    ("20.4", "query >= key", "query >= 0", "Every query sees every key"),
    ("20.4", "query >= key", "query <= key", "back to front"),
    ("20.4", "query >= key", "query > key", "its own key"),
    ("20.4", SCORES, "(query >= key) * (q_ref[...] @ k_ref[...].T * d**-0.5)", "exp(0) is 1"),
    ("20.4", "mix_ref[...] / total_ref[...]", "mix_ref[...]", "Divide it by the total"),
    # Several tiles.
    ("20.4", "query = i * tile + ", "query = ", "Positions count from the start"),
    ("20.4", "j == 0", "(i == 0) & (j == 0)", "start once for each tile of queries"),
    ("20.4", "j == i", "(j == i) & (j == pl.num_programs(1) - 1)", "needs a start and a finish"),
    ("20.4", "mix_ref[...] * shrink", "mix_ref[...]", "every running sum must shrink"),
    # A ragged tile.
    ("20.4", "pl.cdiv(n, tile)", "n // tile", "Round the grid up"),
    ("20.4", "jnp.where(inside, v_ref[...], 0)", "v_ref[...]", "mask the values"),
    ("20.4", "jnp.where(inside, v_ref[...], 0)", "(inside * v_ref[...])", "a mask that you multiply by"),
    # Scores far from zero.
    ("20.4", PEAK, "jnp.zeros_like(peak_ref)", "exp overflows"),
    ("20.4", PEAK, "scores.max(axis=1, keepdims=True)", "must never fall"),
    ("20.4", "scores.max(", "jnp.nan_to_num(q_ref[...] @ k_ref[...].T * d**-0.5).max(", "apply it first"),
    ("20.4", "full_like(peak_ref, -jnp.inf)", "zeros_like(peak_ref)", "starts at 0"),
    # Budgets.
    ("20.4", "jnp.minimum(i, j)", "j", "Clamp the keys"),
    ("20.4", "j <= i", "j >= 0", "Skip the steps"),
    ("20.5", "jnp.where(visible, weights * scores, 0)", "weights * scores", "their product is NaN"),
    ("20.5", "peak_ref[...] - mix_ref", "-mix_ref", "its entropy is 0"),
    ("20.5", "mix_ref[...] * shrink", "mix_ref[...]", "must shrink"),
    ("20.6", "-1e30", "-jnp.inf", "start at a finite number"),
    ("20.6", "-1e30", "0", "starts at 0"),
    ("20.6", "(window + tile - 2) // tile", "(window - 1) // tile", "far end of the window"),
    ("20.6", "j >= 0", "step >= 0", "before the start of the text"),
    ("20.6", "256, 64", "256, 256", "depends on the tile"),
]
