"""Wrong answers to the exercises of lesson 30."""

MISTAKES = [
    ("30.1", " - (1 - share)", "", "The rest of the model"),
    ("30.1", "int(", "round(", "Round down"),
    ("30.1", "rank >= 1", "rank >= 0", "not enough for a rank of 1"),
    ("30.2", "centre = width + 1", "centre = 0", "one row down and one place to the right"),
    ("30.2", "jnp.maximum(rows, 0)", "rows", "The ReLU comes before"),
    ("30.3", "out_ref[t] +=", "out_ref[t] =", "Every step adds to the output"),
    ("30.3", "pl.program_id(0) == 0", "pl.program_id(0) == 1", "Zero the output at the first step"),
    ("30.3", "jnp.pad(d_out, [(0, 0), (0, more)])", "d_out", "pad both arrays with zeros"),
    ("30.3", "tile, halo = 2048", "tile, halo = 256", "Longer tiles have less halo"),
    ("30.4", "x_ref[:, r + 1, 1:-1]", "x_ref[:, r, :-2]", "one row down and one column right"),
    ("30.4", "jnp.maximum(stacked, 0)", "stacked", "The ReLU comes first"),
    ("30.4", "i * rows", "i", "counts in elements"),
    ("30.4", ", (0, beyond)", "", "Declare how far it hangs over"),
    ("30.4", "(images, strips)", "(images, (height - 2) // rows)", "Round the grid up"),
    ("30.4", ")(x, *", ")(jnp.pad(x, [(0, 0), (0, 0), (0, rows), (0, 0)]), *", "copies whole images: pad"),
    ("30.4", "rows = 4", "rows = height - 2", "Use smaller tiles"),
    ("30.5", "d_relu, 0) + dy[:, 1:-1, 1:-1]", "d_relu + dy[:, 1:-1, 1:-1], 0)", "By the shortcut"),
    ("30.5", "2 - t : 2 - t + width", "t : t + width", "and look back"),
    ("30.5", "jnp.where(x_ref[...] > 0, d_relu, 0)", "d_relu", "Where x is negative"),
    ("30.5", "> 0", ">= 0", "At exactly 0"),
    ("30.5", "2 + -height % tile", "2", "Declare how far it hangs over"),
    ("30.5", "i * tile", "i", "Check the index maps"),
    ("30.5", ")(x, tall", ")(jnp.sign(x), tall", "computes whole images: sign"),
]

EVASIONS = [
    (
        "30.4",
        """
def fused_layer(x, tall, wide):
    return x[:, :, 1:-1, 1:-1] + zoo.conv2d(zoo.relu(x), jnp.einsum("rmi,com->oirc", tall, wide))
""",
        "Do the work in one",
    ),
    (
        "30.4",
        """
def fused_layer(x, tall, wide):
    weight = jnp.einsum("rmi,com->oirc", tall, wide)
    return x[:, :, 1:-1, 1:-1] + lax.conv(jax.nn.relu(x), weight, (1, 1), "VALID")
""",
        "launches 0 kernels",
    ),
]

HARMLESS = [
    (
        "30.5",
        "mask_by_multiplication",
        "dx_ref[...] = jnp.where(",
        "This is the ReLU's derivative, and hides no padding: dy has a border of real zeros.",
    ),
]
