"""Wrong answers to the exercises of lesson 1."""

MISTAKES = [
    ("1.1", "out_ref[...] =", "out_ref =", "brackets included"),
    ("1.1", "out_ref[...] =", "return", "A kernel returns nothing"),
    ("1.1", "x_ref[...]", "x_ref", "Read it first"),
    ("1.1", "-g_ref[...]", "-g_ref", "Read it first"),
    ("1.1", "-g_ref[...]", "g_ref", "Read it first"),
    ("1.1", "jnp.exp", "__import__('math').exp", "For a tile, use `jnp`"),
    ("1.1", "jnp.exp", "np.exp", "Use `jnp` in place of `np`"),
    ("1.1", "-g_ref", "g_ref", "16 of 16 tiles"),
    ("1.2", "pl.BlockSpec((1, 256), lambda i, j: (0, j))", "...", "from the stub is still there"),
    ("1.2", "i, j: (0, j)", "j: (0, j)", "one argument for each axis"),
    ("1.2", "(0, j)", "(0, 0)", "tile (0, 1), which is [0:128, 256:512]"),
    ("1.2", "(1, 256)", "(128, 256)", "Make the tile one row high"),
    ("1.2", "(0, j)", "(i, j)", "has no tile (1, 0)"),
    ("1.2", "(0, j)", "(0, j * 256)", "counts in tiles"),
    ("1.3", "(j, i)", "(i, j)", "12 of 16 tiles"),
    ("1.3", "    )(x)", "    )(x.T).T", "outside your kernel: transpose"),
    ("1.4", "pl.cdiv(x.shape[0], 128)", "x.shape[0] // 128", "tile (2, 0), which is [256:300, 0:256]"),
    ("1.4", "256", "512", "holds 1.05 MB on the chip. The limit is 1 MB"),
    ("1.4", "zoo.pallas_call", "pl.pallas_call", "launch with `zoo.pallas_call`"),
    ("1.4", ")(x, y, t)", ")", "returns a function"),
    ("1.4", "return zoo", "zoo", "Is a `return` missing?"),
    ("1.5", "16, 2048", "256, 8", "stretches of only 8 numbers"),
    ("1.5", "16, 2048", "2048, 16", "Which axis of the tile"),
    ("1.5", "16, 2048", "256, 2048", "Use smaller tiles"),
    ("1.5", "16, 2048", "16, 1500", "you pay for padding"),
    ("1.5", "(positive * positive)", "positive", "elements are wrong"),
    ("1.5", "x_ref, g_ref, out_ref", "g_ref, x_ref, out_ref", "elements are wrong"),
]

EVASIONS = [
    ("1.3", "def transpose(x): return x.T", "launches no kernel"),
    ("1.4", "def blend(x, y, t): return x + t * (y - x)", "launches no kernel"),
    (
        "1.4",
        "def copy(x_ref, out_ref): out_ref[...] = x_ref[...]\n"
        "def blend(x, y, t): return zoo.pallas_call(copy, x)(x + t * (y - x))",
        "outside your kernel: add, mul, sub",
    ),
    (
        "1.3",
        "def whole(x_ref, out_ref): out_ref[...] = x_ref[...].T\n"
        "def transpose(x): return zoo.pallas_call(whole, jax.ShapeDtypeStruct(x.shape[::-1], x.dtype))(x)",
        "Use smaller tiles",
    ),
    ("1.5", "squared_gate = zoo.elementwise(lambda x, g: x * jnp.maximum(g, 0) ** 2)", "should be your own"),
]
