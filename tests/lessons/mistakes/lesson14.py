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
    ("14.3", ", preferred_element_type=jnp.float32", "", "A partial product was rounded"),
    ("14.3", "total_ref[...] += ", "total_ref[...] = ", "add to it in each"),
    ("14.4", "silu(gate_total[...]) * up_total[...]", "silu(gate_total[...] * up_total[...])", "gate alone"),
    ("14.4", "load(up_ref, 0)", "up_ref[...]", "mask all three inputs"),
    ("14.5", "s == pl.num_programs(2) - 1", "s >= 0", "only of a finished total"),
    ("14.5", "(j == 0) & (s == 0)", "s == 0", "the maximum must carry on"),
    ("14.5", "pl.when(s == 0)", "pl.when((j == 0) & (s == 0))", "the total starts again for each tile"),
    ("14.5", "full_like(out_ref, -jnp.inf)", "zeros_like(out_ref)", "Start the maximum at -inf"),
    ("14.5", "total_ref[...], -jnp.inf)", "total_ref[...], 0)", "a fill that loses to any score"),
    ("14.5", "512, 512, 256", "128, 128, 128", "in large tiles"),
    ("14.6", "== pl.num_programs(2) - 1", "== 0", "in the last step along k"),
    ("14.6", "256, 256, 256", "384, 256, 256", "divide 512"),
    ("14.6", "256, 256, 256", "16, 16, 512", "formula for the traffic"),
]
