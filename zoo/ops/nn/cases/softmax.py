import numpy as np

from zoo.core.cases import Case, Cases, booleans, exactly, normal

_ROW_CHECKS = [
    Case("ragged long rows", normal(11, 19, std=3), dim=-1),
    Case("rows that fit a tile", normal(19, 7, std=3), dim=-1),
    Case("whole tiles", normal(16, 8), dim=1),
    Case("one over a tile", normal(9, 9), dim=1),
    Case("scalar", normal(), dim=0),
    Case("rows of one", normal(5, 1), dim=1),
    Case("vector", normal(37), dim=0),
    Case("first axis", normal(19, 11), dim=0),
    Case("short middle axis", normal(3, 5, 11), dim=1),
    Case("long middle axis", normal(2, 17, 3, 3), axis=-3),
    Case("no rows", normal(0, 5), dim=1),
    Case("empty rows", normal(3, 0), dim=1),
    Case("would overflow", exactly([[1000.0, 1001.0, 999.0], [-1000.0, -1001.0, -999.0]]), dim=1),
    Case("one score dominates", exactly([[60.0, 0.0, -60.0, 1.0], [0.0, 1.0, 2.0, 3.0]]), dim=1),
    Case("whole tiles of -inf", exactly([-np.inf] * 4096 + [0.0, 0.0]), dim=0).using(
        max_tile=128, grad=False
    ),
    Case("a row of only -inf", exactly([[-np.inf] * 3, [0.0, 1.0, 2.0]]), dim=1).using(grad=False),
    Case("bfloat16", normal(11, 19), dim=1).using(dtype="bfloat16"),
    Case("float16", normal(11, 7), dim=1).using(dtype="float16"),
    Case("hardware tiles", normal(130, 257), dim=1).using(max_tile=128),
    Case("default tiles", normal(301, 1000), dim=1).using(max_tile=None),
]
_ROW_BENCHMARKS = [Case("4096 x 4096", normal(4096, 4096), dim=-1)]
_ROW_LARGE = [
    Case("rows of 262,145", normal(64, 262145), dim=-1),
    Case("channels of an image", normal(8, 21, 2**18), dim=1),
]

SOFTMAX = Cases(
    checks=[
        *_ROW_CHECKS,
        Case("mask", normal(11, 19), dim=1, mask=booleans(11, 19)),
        Case("broadcast mask", normal(2, 3, 5, 7), dim=-1, mask=booleans(2, 1, 1, 7)),
        Case("a row masked whole", normal(3, 9), dim=1, mask=exactly([[True], [False], [True]])),
    ],
    benchmarks=_ROW_BENCHMARKS,
    large=[
        *_ROW_LARGE,
        Case("padding mask", normal(8, 12, 1000, 1000), dim=-1, mask=booleans(8, 1, 1, 1000)),
    ],
)

LOG_SOFTMAX = Cases(
    checks=[
        Case("a few long rows", normal(3, 11, std=3), dim=-1),
        *_ROW_CHECKS,
        Case("probabilities that underflow", exactly([[0.0, -200.0, -1e4], [1.0, 2.0, 3.0]]), dim=1),
        Case("some scores of -inf", exactly([[-np.inf, 1.0, 2.0], [0.0, -np.inf, 3.0]]), dim=1),
    ],
    benchmarks=_ROW_BENCHMARKS,
    large=_ROW_LARGE[:1],
)
