"""Wrong answers to the exercises of lesson 29."""

MISTAKES = [
    ("29.1", "pl.cdiv(kept, 32) * 32", "kept", "whole pages"),
    ("29.1", "min(length, window + sinks)", "window + sinks", "only what it has"),
    ("29.2", "-drop", "drop", "turned back"),
    ("29.3", "lse.max(axis=0)", "lse.max()", "each query's largest"),
    ("29.3", "jnp.where(lse == -jnp.inf, 0, results_ref[...])", "results_ref[...]", "0 × NaN is NaN"),
    ("29.4", "(key >= 0) & ", "", "Mask the padding"),
    ("29.4", "key < window", "key <= window", "only the query's own key"),
    ("29.4", "pl.cdiv(window - 1, 8) * 8", "(window - 1) // 8 * 8", "Fetch all the"),
    ("29.4", " - scores.max(axis=1, keepdims=True)", "", "Subtract each row's maximum"),
    ("29.4", "scores.max(axis=1, ", "scores.max(axis=1, initial=0, ", "far below 0"),
    ("29.4", "scores, -jnp.inf)", "scores, -100)", "far below 0"),
]
