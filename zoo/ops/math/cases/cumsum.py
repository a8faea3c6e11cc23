import numpy as np

from zoo.core.cases import Case, Cases, exactly, normal

_NOT_FINITE = np.ones((4, 19))
_NOT_FINITE[0, 3], _NOT_FINITE[1, 12], _NOT_FINITE[2, 18] = np.inf, np.nan, -np.inf
_NOT_FINITE[3, [2, 5, 10]] = -np.inf, -np.inf, np.inf

CUMSUM = Cases(
    checks=[
        Case("ragged long rows", normal(11, 19), dim=-1),
        Case("rows that fit a tile", normal(19, 7), dim=1),
        Case("whole tiles", normal(8, 16), 1),
        Case("one over a tile", normal(9, 9), dim=1),
        Case("scalar", normal(), dim=0),
        Case("rows of one", normal(5, 1), dim=1),
        Case("vector", normal(37), dim=0),
        Case("first axis", normal(19, 11), dim=0),
        Case("short middle axis", normal(3, 5, 11), dim=1),
        Case("long middle axis", normal(2, 17, 3, 3), axis=-3),
        Case("followed by axes of length 1", normal(3, 17, 1, 1), dim=1),
        Case("no rows", normal(0, 5), dim=1),
        Case("empty rows", normal(3, 0), dim=1),
        Case("infinities and NaN along rows", exactly(_NOT_FINITE), dim=1),
        Case("infinities and NaN down columns", exactly(_NOT_FINITE.T), dim=0),
        Case("dtype", normal(3, 19), dim=1, dtype="float32").using(dtype="bfloat16"),
        Case("bfloat16", normal(2, 4096, mean=1), dim=1).using(dtype="bfloat16"),
        Case("float16", normal(19, 7), dim=0).using(dtype="float16"),
        Case("hardware tiles", normal(130, 257), dim=1).using(max_tile=128),
        Case("default tiles", normal(3, 5003), dim=1).using(max_tile=None),
    ],
    benchmarks=[Case("4096 x 4096", normal(4096, 4096), dim=-1)],
    large=[Case("columns of 262,145", normal(2, 262145, 130), dim=1)],
)
