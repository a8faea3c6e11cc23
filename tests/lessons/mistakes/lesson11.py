"""Wrong answers to the exercises of lesson 11."""

MISTAKES = [
    ("11.1", "(pl.num_programs(0) - 1)", "pl.num_programs(0)", "4 of 5 tiles"),
    ("11.2", "(t, h)", "(h, t)", "6 of 9 tiles"),
    ("11.3", "program_id(1)", "program_id(0)", "set to zero in its first step"),
    ("11.4", "(ids_ref[d, t], 0, 0)", "(t, 0, 0)", "chose the wrong vector"),
    ("11.4", "+= vector_ref", "= vector_ref", "add to it with `+=`"),
    ("11.3", "pl.cdiv(rows, 64)", "rows // 64", "Round the grid up"),
    ("11.4", "d, t, ids_ref: (d, 0, 0)", "d, t: (d, 0, 0)", "index map takes"),
]

EVASIONS = [("11.4", "def bag_of_words(table, ids): return table[ids].sum(axis=1)", "launches no kernel")]
