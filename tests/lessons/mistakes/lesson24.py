"""Wrong answers to the exercises of lesson 24."""

MISTAKES = [
    ("24.1", "range(n - 1)", "range(n)", "added exactly once"),
    ("24.2", "device + step", "device - step", "started from"),
    ("24.2", "zoo.matmul(x, w)", "x @ w", "outside a kernel"),
    ("24.3", "device - step - 1", "device - step", "end on that block's device"),
    ("24.4", "(k, v), ", "(k, v + 0 * state[2]), ", "Nothing can overlap"),
    ("24.4", "if step < n - 1:", "if step < n:", "where 3 are enough"),
    ("24.4", "return mix / total", "return mix", "divided by the total"),
    ("24.4", "mix_ref[...] * shrink", "mix_ref[...]", "shrink both"),
    ("24.4", "-jnp.inf", "0", "starts at 0"),
    (
        "24.4",
        "jnp.maximum(peak_ref[...], scores.max(axis=1, keepdims=True))",
        "jnp.zeros_like(peak_ref)",
        "exp overflows",
    ),
]

EVASIONS = [("24.1", 'def ring_sum(x):\n    return lax.psum(x, "ring")', "ready-made collective")]
