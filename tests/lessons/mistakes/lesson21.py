"""Wrong answers to the exercises of lesson 21."""

MISTAKES = [
    ("21.1", "h // group", "h % len(k)", "Neighbouring query heads"),
    ("21.2", "-1e30", "0", "starts at 0"),
    ("21.2", "-jnp.inf", "-1e30", "must come out as zeros"),
    ("21.3", "masked(k_ref[...], 0)", "k_ref[...]", "Mask both factors"),
    (
        "21.3",
        "masked(ds, 1)",
        "(jnp.exp(q_ref[...] @ masked(k_ref[...], 0).T * d**-0.5 - lse_ref[...])"
        " * (do_ref[...] @ masked(v_ref[...], 0).T - delta_ref[...]))",
        "Mask the columns of dS too",
    ),
    ("21.3", ", 0) * d**-0.5", ", 0)", "scale appears twice"),
    ("21.3", "dq_ref[...] +=", "dq_ref[...] =", "Every tile of keys adds"),
    ("21.3", "pl.cdiv(len(q), 128)", "len(q) // 128", "Round the grid up"),
    ("21.3", "pl.cdiv(len(k), 128)", "pl.cdiv(len(q), 128)", "reach the last key"),
    ("21.4", "query = i * 128 + ", "query = ", "Positions count"),
    ("21.4", "(member == 0) & (i == 0)", "i == 0", "every head of the group"),
]
