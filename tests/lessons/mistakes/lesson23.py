"""Wrong answers to the exercises of lesson 23."""

MISTAKES = [
    ("23.1", "return expert ==", "return is_best  #", "Exactly two experts"),
    ("23.1", "-jnp.inf", "0", "highest scores"),
    ("23.2", "pl.cdiv(n, 256)", "n // 256", "Round the grid up"),
    ("23.3", "row >= starts_ref", "row > starts_ref", "Count rows from the top"),
    ("23.3", ", out_ref[...])", ", 0)", "keep the rows of the other experts"),
    ("23.4", ", input_output_aliases={3: 0}", "", "An empty expert needs zeros"),
    ("23.4", "out_ref[...] = zeros_ref[...]", "pass", "an output tile starts as junk"),
    ("23.4", "out_ref[...] +=", "out_ref[...] =", "two tiles each"),
]

HARMLESS = [
    ("23.1", "mask_by_multiplication", "weights = ", "Every exponential is between 0 and 1, so none is NaN."),
    ("23.3", "off_by_one", "is_mine = ", "The extra row is the next expert's, whose visit writes it again."),
]
