import numpy as np

from zoo.core.cases import Case, Cases, exactly, normal

_NOT_FINITE = exactly([[1.0, np.nan, -np.inf, np.inf, -0.0, -np.nan, 0.0, -np.inf, -2.0, np.inf, 3.0]])

TOPK = Cases(
    checks=[
        Case("ragged long rows", normal(9, 11), 2),
        Case("rows that fit a tile", normal(19, 7), 3),
        Case("whole tiles", normal(16, 16), 8),
        Case("k one over a tile", normal(9, 17), 9),
        Case("k of 1", normal(3, 19), 1),
        Case("k of 0", normal(3, 5), 0),
        Case("the whole row", normal(3, 27), 27),
        Case("scalar", normal(), 1),
        Case("rows of one", normal(5, 1), 1),
        Case("no rows", normal(0, 5), 2),
        Case("first axis", normal(19, 11), 4, 0),
        Case("middle axis", normal(2, 17, 3), 5, axis=-2),
        Case("smallest", normal(11, 19), 10, largest=False),
        Case("not sorted", normal(3, 19), 4, sorted=False),
        Case("rising", exactly(np.arange(30.0)), 5),
        Case("all equal", exactly([[2.0] * 21]), 11),
        Case("ties, then a larger one", exactly([1.0] * 12 + [2.0, 1.0, 2.0]), 4),
        Case("only -inf", exactly([-np.inf] * 11), 10),
        Case("infinities and NaN", _NOT_FINITE, 11),
        Case("smallest of infinities and NaN", _NOT_FINITE, 10, largest=False),
        Case("bfloat16", normal(3, 300), 20).using(dtype="bfloat16"),
        Case("float16", normal(11, 19), 3).using(dtype="float16"),
        Case("hardware tiles", normal(9, 257), 130).using(max_tile=128),
        Case("default tiles", normal(2, 49152), 50).using(max_tile=None),
    ],
    benchmarks=[Case("50 of 49152, 32 rows", normal(32, 49152), 50)],
    large=[Case("1,000 of 262,145", normal(9, 262145), 1000)],
)
