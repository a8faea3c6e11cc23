"""Wrong answers to the exercises of lesson 7."""

MISTAKES = [
    ("7.1", "2 * padding", "padding", "both ends"),
    ("7.1", "//", "/", "does not fit"),
    ("7.2", "jnp.moveaxis(x, 1, -1)", "x.reshape(len(x), *x.shape[2:], -1)", "don't reshape"),
    ("7.3", "zoo.relu(x + ", "x + zoo.relu(", "before the last ReLU"),
    ("7.4", "[:, None, None, None]", "", "along the first axis"),
    ("7.4", " + 1e-5", "", "1e-5"),
    ("7.4", "mean * factor", "mean", "the bias is wrong"),
]

EVASIONS = [("7.2", "def pointwise_conv(x, weight): return zoo.conv2d(x, weight)", "should call zoo.linear")]
