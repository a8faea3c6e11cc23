"""Wrong answers to the exercises of lesson 17."""

MISTAKES = [
    ("17.1", "dy_ref[...] * ", "", "Multiply the slope by dy"),
    ("17.2", "y * (dy - (y * dy).sum(axis=1, keepdims=True))", "dy * y * (1 - y)", "Every output of a row"),
    ("17.3", "row * columns", "row * width", "those of the whole array"),
    ("17.4", "jnp.where(row < rows, dy * x_hat, 0)", "(dy * x_hat)", "mask the rows that it sums"),
    ("17.4", " + 1e-6", "", "Add 1e-6"),
    ("17.1", "y_ref[...] ** 2", "jnp.tanh(y_ref[...]) ** 2", "y is the tanh already"),
    ("17.3", "pl.program_id(1) * width + ", "", "from the edge of the array"),
    ("17.3", "pl.program_id(1) * width", "pl.program_id(1) * 128", "The backward pass has other tiles"),
    ("17.4", "dw_ref[...] += ", "dw_ref[...] = ", "Every tile adds to dw"),
]

HARMLESS = [
    (
        "17.3",
        "mask_by_multiplication",
        "out_ref[...] = jnp.where(keep(",
        "This mask drops real, finite elements and hides no padding, so multiplying by it is dropout too.",
    ),
]
