import numpy as np

from zoo.core.cases import Case, Cases, exactly, normal

_CHECKS = [
    Case("ragged long rows", normal(11, 19), dim=-1),
    Case("rows that fit a tile", normal(19, 7), dim=1),
    Case("whole tiles", normal(16, 8), 1, True),
    Case("one over a tile", normal(9, 9), dim=0, keepdim=True),
    Case("scalar", normal(), dim=0),
    Case("rows of one", normal(5, 1), dim=1),
    Case("vector", normal(37, mean=1), dim=0),
    Case("middle axis", normal(3, 17, 5), axis=-2),
    Case("neighbouring axes", normal(3, 4, 5), dim=(1, 2)),
    Case("axes apart", normal(3, 4, 2, 9), dim=[-1, 1], keepdim=True),
    Case("all but the channels", normal(3, 9, 2, 5), dim=(0, 2, 3)),
    Case("no dim", normal(3, 9, 11, mean=1)),
    Case("empty dim", normal(9, 11, mean=1), dim=(), keepdim=True),
    Case("no rows", normal(0, 5), dim=1),
    Case("bfloat16", normal(3, 1024, mean=1), dim=1).using(dtype="bfloat16"),
    Case("float16", normal(11, 7), dim=0).using(dtype="float16"),
    Case("hardware tiles", normal(130, 257), dim=1).using(max_tile=128),
    Case("default tiles", normal(301, 1000), dim=0).using(max_tile=None),
]
_EMPTY_ROWS = Case("empty rows", normal(3, 0), dim=1)
_NOT_FINITE = Case(
    "infinities and NaN",
    exactly([[1.0] * 9 + [np.inf], [-np.inf] * 10, [np.inf, -np.inf] * 5, [np.nan] + [2.0] * 9]),
    dim=1,
)
_BENCHMARKS = [Case("4096 x 4096", normal(4096, 4096), dim=-1)]
_LARGE = [Case("all but the channels of an image", normal(8, 21, 520, 512), dim=(0, 2, 3))]

SUM = Cases(
    checks=[
        *_CHECKS,
        _EMPTY_ROWS,
        _NOT_FINITE,
        Case("dtype", normal(11, 19), dim=1, dtype="float32").using(dtype="bfloat16"),
    ],
    benchmarks=_BENCHMARKS,
    large=_LARGE,
)

AMAX = Cases(
    checks=[
        *_CHECKS,
        _NOT_FINITE.using(grad=False),
        Case("all negative", normal(9, 11, mean=-50), dim=1),
        Case("ties across tiles", exactly([[2.0, 1.0, 0.0] * 7, [5.0] * 21]), dim=1),
        Case("ties at infinity", exactly([[np.inf, 0.0, np.inf], [-np.inf] * 3]), dim=1),
    ],
    benchmarks=_BENCHMARKS,
    large=_LARGE,
)

LOGSUMEXP = Cases(
    checks=[
        *_CHECKS,
        _EMPTY_ROWS,
        _NOT_FINITE.using(grad=False),
        Case("would overflow", exactly([[1000.0, 1001.0, 999.0], [-1000.0, -1001.0, -999.0]]), dim=1),
        Case("whole tiles of -inf", exactly([-np.inf] * 32 + [0.0, 0.0]), dim=0),
    ],
    benchmarks=_BENCHMARKS,
    large=_LARGE,
)
