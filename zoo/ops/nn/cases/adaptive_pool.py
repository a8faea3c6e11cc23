import numpy as np

from zoo.core.cases import Case, Cases, exactly, normal

_HOLES = np.arange(35.0).reshape(1, 5, 7)
_HOLES[0, [0, 1, 4], [1, 0, 6]] = np.nan

_CHECKS = [
    Case("overlapping windows", normal(1, 3, 3, 3), 2),
    Case("sizes that divide", normal(2, 3, 8, 16), (4, 2)),
    Case("sizes that do not divide", normal(2, 3, 11, 19), (3, 7)),
    Case("global", normal(2, 9, 7, 7), 1),
    Case("same size", normal(1, 2, 3, 4), (3, 4)),
    Case("None keeps the height", normal(1, 2, 9, 10), (None, 3)),
    Case("None keeps the width", normal(1, 2, 9, 33), [4, None]),
    Case("larger than the input", normal(1, 2, 2, 3), (3, 10)),
    Case("one axis shrinks and one grows", normal(1, 2, 3, 17), (7, 2)),
    Case("one pixel", normal(1, 1, 1, 1), 3),
    Case("unbatched", normal(3, 9, 7), (4, 3)),
    Case("channels last", normal(2, 9, 7, 11), (4, 3), layout="NHWC"),
    Case("unbatched, channels last", normal(9, 7, 33), 2, layout="NHWC"),
    Case("no images", normal(0, 3, 5, 5), 2),
    Case("no outputs", normal(1, 3, 5, 5), (0, 2)).using(grad=False),
    Case("NaN pixels", exactly(_HOLES), (3, 3)),
    Case("bfloat16", normal(1, 2, 3, 1024, mean=1), (2, 1)).using(dtype="bfloat16"),
    Case("float16", normal(2, 3, 9, 7), (4, 3)).using(dtype="float16"),
    Case("hardware tiles", normal(1, 130, 9, 131), (4, 7)).using(max_tile=128),
    Case("default tiles", normal(2, 17, 37, 41), (7, 7)).using(max_tile=None),
]
_BENCHMARKS = [Case("8 x 16 x 384 x 384 to 128 x 256", normal(8, 16, 384, 384), (128, 256))]
_LARGE = [Case("4000 x 4001 to 3 x 1000", normal(1, 3, 4000, 4001), (3, 1000))]

AVG = Cases(checks=_CHECKS, benchmarks=_BENCHMARKS, large=_LARGE)

_TIES = exactly([[[0.0, 0.0, 2.0, 2.0], [0.0, 2.0, 0.0, 1.0], [2.0, 1.0, 2.0, 2.0], [2.0, 2.0, 0.0, 2.0]]])

MAX = Cases(
    checks=[
        *_CHECKS,
        Case("indices", normal(2, 3, 11, 9), (3, 4), True),
        Case("indices, channels last", normal(2, 9, 11, 3), (4, 3), return_indices=True, layout="NHWC"),
        Case("ties, height first", _TIES, (1, 3), True),
        Case("ties, width first", _TIES, (3, 1), True),
        Case("indices of NaN", exactly(_HOLES), (2, 4), True),
        Case("only -inf", exactly(np.full((1, 3, 5), -np.inf)), 2, True),
    ],
    benchmarks=_BENCHMARKS,
    large=_LARGE,
)
