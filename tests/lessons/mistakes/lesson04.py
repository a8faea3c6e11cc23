"""Wrong answers to the exercises of lesson 4."""

MISTAKES = [
    ("4.1", '"b": 2', '"b": 6', "The cache outlasts"),
    ("4.1", '"c": 1', '"c": 10', "even if it is a Python number"),
    ("4.2", "jnp.where(is_above, x, 0)", "x[is_above]", "cannot trace"),
    ("4.2", "jnp.where(is_above, x, 0)", "(x * is_above)", "not by multiplying"),
    ("4.2", "jnp.maximum(is_above.sum(), 1)", "len(x)", "number of elements that count"),
    ("4.2", "jnp.maximum(is_above.sum(), 1)", "is_above.sum()", "divide by 0"),
    ("4.3", "-jnp.inf", "0", "still gets a share"),
    ("4.3", "jnp.where(is_real, scores, -jnp.inf)", "scores - 1e9 * ~is_real", "NaN plus anything"),
    ("4.3", "jnp.where(is_real, scores, -jnp.inf)", "scores[:length]", "cannot trace"),
    ("4.3", "jax.nn.softmax", "(lambda s: jnp.exp(s) / jnp.exp(s).sum())", "rounding to 0"),
    ("4.4", "max(64, size // 4)", "size", "grow more slowly"),
    ("4.4", "max(64, size // 4)", "64", "You use 64 buckets"),
]
