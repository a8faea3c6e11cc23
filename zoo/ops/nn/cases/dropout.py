import numpy as np

from zoo.core.cases import Case, Cases, Input, exactly, normal

_KEY = exactly(np.array([7, 11], np.uint32))  # a random key in its raw form


def _case(name: str, x: Input, *options: float) -> Case:
    return Case(name, x, *options, key=_KEY)


DROPOUT = Cases(
    checks=[
        _case("ragged", normal(11, 19), 0.3),
        _case("whole tiles", normal(16, 24)),
        _case("one short of a tile", normal(7, 7)),
        _case("one over a tile", normal(9, 9)),
        _case("scalar", normal(), 0.1),
        _case("vector", normal(37)),
        _case("one column", normal(19, 1)),
        _case("three axes", normal(2, 3, 17)),
        _case("five axes", normal(2, 1, 3, 5, 2)),
        _case("empty", normal(0)),
        _case("no columns", normal(3, 0)),
        _case("few dropped", normal(11, 19), 0.01),
        _case("most dropped", normal(11, 19), 0.95),
        _case("all dropped", normal(9, 9), 1),
        Case("none dropped, without a key", normal(9, 9), p=0.0),
        Case("inference, without a key", normal(9, 9), training=False),
        Case("another key", normal(9, 9), key=exactly(np.array([0, 2**32 - 1], np.uint32))),
        _case("NaN and infinities", exactly([np.nan, np.inf, -np.inf] * 8)).using(grad=False),
        _case("bfloat16", normal(11, 19), 0.1).using(dtype="bfloat16"),
        _case("float16", normal(11, 19), 0.1).using(dtype="float16"),
        _case("hardware tiles", normal(130, 257)).using(max_tile=128),
        _case("default tiles", normal(3, 211, 307), 0.1).using(max_tile=None),
    ],
    benchmarks=[_case("64 x 512 x 768", normal(64, 512, 768), 0.1)],
    large=[_case("one long vector", normal(100_000_007))],
)
