"""Wrong answers to the exercises of lesson 14."""

MISTAKES = [
    ("14.1", "return product * gain + residual", "product * gain + residual", "must give one tile"),
    ("14.2", "(j, s)", "(s, j)", "The weight's axes are n and k"),
    (
        "14.3",
        "jnp.float32)\n\n",
        "jnp.float32)\n        total_ref[...] = total_ref[...].astype(a.dtype).astype(jnp.float32)\n\n",
        "The total stopped growing",
    ),
    ("14.3", "jnp.where(row < k, b_ref[...], 0)", "b_ref[...]", "padding of both factors"),
    ("14.4", "512, 512, 128", "256, 256, 256", "a larger output tile"),
]
