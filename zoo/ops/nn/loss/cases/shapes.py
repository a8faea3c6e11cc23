from collections.abc import Callable

from zoo.core.cases import Case, Cases


def with_common_cases(case: Callable[..., Case], *own: Case) -> Cases:
    """The cases that every elementwise loss has, from `case(name, *shape, **options)`, and its own."""
    return Cases(
        checks=[
            case("ragged", 11, 19),
            case("whole tiles", 16, 8, reduction="sum"),
            case("one over a tile", 9, 9, reduction="none"),
            case("one axis", 21),
            case("four axes", 2, 3, 2, 10, reduction="sum"),
            case("one element", 1, 1),
            case("a scalar"),
            case("a scalar, not reduced", reduction="none"),
            case("the mean of nothing", 0, 5),
            case("the sum of nothing", 3, 0, reduction="sum"),
            case("no terms", 0, reduction="none"),
            *own,
            case("bfloat16", 11, 19, reduction="none").using(dtype="bfloat16"),
            case("float16, whose sum would overflow", 400, 400).using(dtype="float16", max_tile=None),
            case("long sum", 4096, 5, reduction="sum").using(dtype="bfloat16"),
            case("hardware tiles", 130, 257).using(max_tile=128),
            case("default tiles", 1001, 577, reduction="sum").using(max_tile=None),
        ],
        benchmarks=[case("4096 x 4096", 4096, 4096)],
        large=[case("one long axis", 2**24 + 1, reduction="none")],
    )
