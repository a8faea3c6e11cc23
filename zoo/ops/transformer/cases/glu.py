from zoo.core.cases import Case, Cases, exactly, normal


def _case(name: str, *shape: int, std: float = 2.0, **options: str) -> Case:
    return Case(name, normal(*shape, std=std), normal(*shape), **options)


_CHECKS = [
    _case("ragged on both axes", 11, 19),
    _case("whole tiles", 16, 8),
    _case("one short of a tile", 7, 7),
    _case("one over a tile", 9, 9),
    _case("scalars"),
    _case("one element", 1, 1),
    _case("a vector", 21),
    _case("one column", 19, 1),
    _case("four axes", 2, 3, 2, 10),
    _case("no rows", 0, 5),
    _case("empty rows", 3, 0),
    _case("tiny gates", 5, 9, std=1e-3),
    _case("large gates", 5, 9, std=100),
    Case("gates far from zero", exactly([-6e4, -100.0, -20.0, 0.0, 20.0, 100.0]), normal(6)),
    Case("up is zero", normal(9), exactly([0.0] * 9)),
    Case("one gate a row", normal(11, 1), normal(11, 19)),
    Case("one up for all rows", normal(11, 19), normal(19)),
    _case("bfloat16", 11, 19).using(dtype="bfloat16"),
    _case("float16", 11, 19).using(dtype="float16"),
    _case("hardware tiles", 130, 257).using(max_tile=128),
    _case("default tiles", 301, 1536).using(max_tile=None),
]
_BENCHMARKS = [_case("4096 tokens x 1536", 4096, 1536)]

SWIGLU = Cases(_CHECKS, _BENCHMARKS)
GEGLU = Cases(
    [
        *_CHECKS,
        _case("tanh form", 11, 19, approximate="tanh"),
        _case("tanh form, large gates", 5, 9, std=100, approximate="tanh"),
    ],
    _BENCHMARKS,
)
