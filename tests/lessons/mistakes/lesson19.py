"""Wrong answers to the exercises of lesson 19."""

MISTAKES = [
    (
        "19.1",
        "x_ref[...] @ jnp.where(source <= result, 1.0, 0.0)",
        "x_ref[...].cumsum(1)",
        "primitive cumsum",
    ),
    ("19.2", "* columns.tile", "* 512", "still say 512"),
    ("19.3", "pl.program_id(1) == 0", "pl.program_id(1) >= 0", "only in its first step"),
    ("19.4", "-jnp.inf", "0", "With a GPU's tiles"),
    ("19.4", "x - x.max(axis=1, keepdims=True)", "x", "Subtract each row's maximum"),
]

EVASIONS = [
    (
        "19.3",
        """
def column_sums(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.where(pl.program_id(0) == 0, 0, out_ref[...]) + x_ref[...].sum(0, keepdims=True)

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((1, x.shape[1]), x.dtype),
        grid=(len(x) // 32,),
        in_specs=[pl.BlockSpec((32, x.shape[1]), lambda i: (i, 0))],
    )(x)
""",
        "a single program",
    ),
]
