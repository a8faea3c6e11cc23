"""Wrong answers to the exercises of lesson 35."""

MISTAKES = [
    ("35.1", "jnp.where(is_real, k_ref[...], 0)", "k_ref[...]", "both `k` and `v`"),
    ("35.1", "= first_ref[...]", "= jnp.zeros_like(state_ref)", "the state that is given"),
    ("35.1", "len(q), 32", "len(q), 256", "smaller tiles"),
    ("35.2", "pl.program_id(1) == 0", "(pl.program_id(0) == 0) & (pl.program_id(1) == 0)", "head before it"),
    ("35.2", "pl.program_id(1) == 0", "pl.program_id(0) == 0", "which axis counts chunks"),
    ("35.3", "jnp.exp(faded) * (q @ state)", "q @ state", "The old state has faded"),
    ("35.3", "jnp.exp(at_end - faded)", "jnp.exp(faded)", "the tokens after it"),
    ("35.3", "faded - faded.T", "faded.T - faded", "The score of query t"),
    ("35.3", "jnp.exp(faded - faded.T)", "jnp.exp(faded) * jnp.exp(-faded.T)", "has overflowed"),
    (
        "35.3",
        "jnp.tril((q @ k.T) * jnp.exp(faded - faded.T))",
        "jnp.tril(q @ k.T) * jnp.exp(faded - faded.T)",
        "multiply first",
    ),
    ("35.3", "jnp.tril(", "(", "no later one"),
    ("35.4", "32, 256", "32, 128", "wider parts"),
    ("35.4", "32, 256", "32, 512", "smaller tiles"),
    ("35.4", "pl.when(i == 0)", "pl.when((i == 0) & (pl.program_id(0) == 0))", "its own first chunk"),
]
