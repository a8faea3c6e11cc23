import numpy as np

from zoo.core.cases import Case, Cases, exactly, normal, uniform

_WITH_ZEROS = exactly([[0.0] * 11, [1.0, 0.0, -2.0] + [0.0] * 7 + [4.0]])

NORMALIZE = Cases(
    checks=[
        Case("ragged long rows", normal(11, 19)),
        Case("rows that fit a tile", normal(19, 7)),
        Case("whole tiles", normal(16, 8)),
        Case("one over a tile", normal(9, 9), dim=-1),
        Case("down columns", normal(11, 19), dim=0),
        Case("channels", normal(2, 5, 3, 4)),
        Case("two axes that lie apart", normal(3, 4, 5), dim=(0, 2)),
        Case("every axis", normal(3, 9), dim=None),
        Case("rows of one", uniform(5, 1, low=1, high=2)),
        Case("a scalar", exactly(-3.0), dim=0),
        Case("no rows", normal(0, 5)),
        Case("empty rows", normal(3, 0)),
        Case("zeros", _WITH_ZEROS, eps=0.01),
        Case("some shorter than eps", normal(11, 4), eps=2),
        Case("p of 1", _WITH_ZEROS, 1, eps=0.01),
        Case("p of 3", normal(5, 11), 3),
        Case("p of a half", _WITH_ZEROS, 0.5, eps=0.01),
        Case("p of 0", _WITH_ZEROS, 0, eps=0.01),
        Case("negative p", uniform(5, 11, low=1, high=2), -1),
        Case("largest, with a tie", exactly([[1.0, -3.0, 3.0, 2.0], [0.0] * 4]), np.inf, eps=0.01),
        Case("smallest", uniform(5, 11, low=1, high=2), -np.inf),
        Case("smallest, nearly a tie", exactly([[1.0, 1.0004, 1000.0]]), -np.inf),
        Case("large values", normal(5, 9, std=1e6)),
        Case("NaN stays in its row", exactly([[np.nan, 1.0], [3.0, 4.0]])),
        Case("bfloat16", normal(11, 19)).using(dtype="bfloat16"),
        Case("float16, whose squares would overflow", normal(11, 7, std=500)).using(dtype="float16"),
        Case("hardware tiles", normal(130, 257)).using(max_tile=128),
        Case("default tiles", normal(301, 384)).using(max_tile=None),
    ],
    benchmarks=[Case("32768 x 768", normal(32768, 768))],
    large=[Case("rows of a million", normal(8, 2**20 + 1), 3), Case("channels", normal(8, 64, 255, 255))],
)


def _pair(name: str, *shape: int, **options: float) -> Case:
    return Case(name, normal(*shape), normal(*shape), **options)


COSINE_SIMILARITY = Cases(
    checks=[
        _pair("ragged long rows", 11, 19),
        _pair("rows that fit a tile", 19, 7),
        _pair("whole tiles", 16, 8),
        _pair("one over a tile", 9, 9, dim=-1),
        _pair("down columns", 11, 19, dim=0),
        _pair("channels", 2, 5, 3, 4),
        _pair("one vector", 21, dim=0),
        Case("rows of one", uniform(5, 1, low=1, high=2), uniform(5, 1, low=-2, high=-1)),
        Case("scalars", exactly(2.0), exactly(-3.0), 0),
        _pair("no rows", 0, 5),
        _pair("empty rows", 3, 0),
        Case("one against many", normal(11, 19), normal(19)),
        Case("every pair", normal(3, 1, 9), normal(5, 9), dim=2),
        Case("broadcast along the vectors", uniform(5, 1, low=1, high=2), normal(5, 11)),
        Case("zeros", _WITH_ZEROS, normal(2, 11), eps=0.01),
        _pair("some shorter than eps", 11, 4, eps=2),
        Case("large values", normal(5, 9, std=1e12), normal(5, 9, std=1e12)),
        Case("NaN stays in its row", exactly([[np.nan, 1.0], [3.0, 4.0]]), normal(2, 2)),
        _pair("bfloat16", 11, 19).using(dtype="bfloat16"),
        Case("float16", normal(11, 7, std=500), normal(11, 7)).using(dtype="float16"),
        _pair("hardware tiles", 130, 257).using(max_tile=128),
        _pair("default tiles", 301, 384).using(max_tile=None),
    ],
    benchmarks=[_pair("16384 x 768", 16384, 768)],
    large=[_pair("rows of a million", 8, 2**20 + 1), Case("a query", normal(100001, 384), normal(384))],
)
