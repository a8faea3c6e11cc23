"""Wrong answers to the exercises of lesson 26."""

MISTAKES = [
    ("26.1", "sum(counts)", "(8 * len(parts))", "Every real token"),
    ("26.2", "reshape(4, 4,", "reshape(16, 1,", "keeps 16 arrays"),
    ("26.2", "reshape(4, 4,", "reshape(1, 16,", "all 16 layers at once"),
    ("26.3", " * jnp.exp(peak_ref[...] - peak)", "", "rescale the total"),
    ("26.3", "512, 256", "128, 256", "read the table less often"),
    ("26.3", "pl.when(j == 0)", "pl.when(j >= 0)", "and only there"),
    ("26.3", "jnp.where(inside, logits, -jnp.inf)", "logits * inside", "beyond the vocabulary"),
    ("26.3", "peak = jnp.maximum(", "peak = 0 * jnp.maximum(", "Subtract the running peak"),
    ("26.3", "peak_ref.shape, -jnp.inf", "peak_ref.shape, 0.0", "Start the peak at -inf"),
    ("26.3", "maximum(peak_ref[...],", "maximum(-jnp.inf,", "must never fall"),
]
