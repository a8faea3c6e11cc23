"""Wrong answers to the exercises of lesson 2."""

MISTAKES = [
    ("2.1", '"a": "runtime"', '"a": "hardware"', "(a) is not 'hardware'"),
    ("2.1", '"runtime"', '""', "(a) should be one of"),
    ("2.2", "4 * ", "", "Each takes 4 bytes"),
    (
        "2.2",
        "(n // tile_n)\n    w_elements = k * n",
        "1\n    w_elements = k * n * (m // tile_m)",
        "lesson's order",
    ),
    ("2.2", "n // tile_n", "m // tile_m", "fetches 12 strips of x and 3 of w"),
    ("2.3", "1024, 128", "512, 512", "moves 218 MB"),
    ("2.3", "1024, 128", "896, 128", "pay for padding"),
    ("2.3", "1024, 128", "1024, 1024", "Use smaller tiles"),
    ("2.3", "1024, 128", "1000, 1", "multiples of 128"),
    ("2.4", "+ b_ref[...], 0)", ", 0) + b_ref[...]", "elements are wrong"),
    ("2.4", "jnp.maximum", "max", "use `jnp.where` or `jnp.maximum`"),
    ("2.4", "256", "64", "moves 216 MB"),
    ("2.4", "(m, k), (_, n) = x.shape, w.shape", "m, k, n = 1024, 2048, 1536", "result is 1024 × 1536"),
    ("2.4", "(m, k), (_, n) = x.shape, w.shape", "m, k, n = len(x), 2048, w.shape[1]", "span exactly k"),
    ("2.4", "(m, k), (_, n) = x.shape, w.shape", "m, k, n = len(x), 32, w.shape[1]", "span exactly k"),
    ("2.4", "(_, n)", "(n, _)", "should be 512 × 1024"),
    ("2.4", "(1, 512)", "(256, 512)", "one row high"),
    ("2.4", "pl.cdiv(m, 256)", "m // 256", "your grid is 1 × 2"),
    ("2.4", "pl.cdiv(m, 256)", "m // 1024", "your grid is 0 × 2"),
    ("2.4", "out_ref[...] =", "out_ref =", "brackets included"),
]

EVASIONS = [
    ("2.4", "def fused_dense(x, w, b): return jnp.maximum(zoo.matmul(x, w) + b, 0)", "the zoo's operators"),
]
