import math
from typing import Any

from zoo.core.cases import Case, Cases, Input, exactly, integers, normal, uniform


def _case(
    name: str,
    shape: tuple[int, ...],
    classes: int,
    target: Input | None = None,
    std: float = 1.0,
    **options: Any,
) -> Case:
    weight = normal(classes, shape[-1], std=std * max(shape[-1], 1) ** -0.5)
    return Case(name, normal(*shape), weight, target or integers(*shape[:-1], high=classes), **options)


LINEAR_CROSS_ENTROPY = Cases(
    checks=[
        _case("ragged on every axis", (9, 10), 11, linear_bias=normal(11)),
        _case("whole tiles", (16, 8), 24),
        _case("one short of a tile", (7, 7), 7),
        _case("one over a tile", (9, 9), 9),
        _case("one class", (5, 3), 1),
        _case("one token", (1, 19), 21),
        _case("unbatched", (5,), 11, reduction="none"),
        _case("three axes", (3, 4, 5), 11, reduction="none"),
        _case("no tokens", (0, 5), 3, reduction="sum"),
        _case("no features", (4, 0), 3, linear_bias=normal(3)),
        _case("sum", (11, 5), 19, reduction="sum"),
        _case("padding", (4, 5), 11, exactly([10, -100, 0, -100])),
        _case("a class ignored", (11, 5), 3, ignore_index=1),
        _case("every target ignored", (2, 5), 11, exactly([-100, -100]), reduction="sum"),
        _case("targets where chunks overlap", (4, 5), 11, exactly([2, 3, 7, 8])),
        _case("class weights", (11, 5), 19, weight=uniform(19, low=0.5, high=2)),
        _case("label smoothing", (11, 5), 19, label_smoothing=0.2),
        _case(
            "every option",
            (11, 10),
            19,
            integers(11, low=-1, high=4),
            linear_bias=normal(19),
            weight=uniform(19, low=0.5, high=2),
            ignore_index=-1,
            label_smoothing=0.1,
        ),
        _case(
            "a whole tile of -inf", (2, 5), 10, exactly([8, 9]), linear_bias=exactly([-math.inf] * 8 + [0, 1])
        ),
        _case("logits that overflow exp", (9, 5), 11, linear_bias=normal(11, mean=100)),
        _case("confident logits", (9, 5), 11, std=10),
        _case("bfloat16", (11, 19), 21, linear_bias=normal(21)).using(dtype="bfloat16"),
        _case("float16", (11, 19), 21, linear_bias=normal(21)).using(dtype="float16"),
        _case("many tokens", (4096, 3), 5, reduction="sum").using(dtype="bfloat16"),
        _case("hardware tiles", (130, 140), 300).using(max_tile=128),
        _case("default tiles", (70, 48), 5003, reduction="sum").using(max_tile=None),
    ],
    benchmarks=[_case("1024 tokens, 576 to 49152", (1024, 576), 49152)],
    large=[_case("width 8192", (4096, 8192), 32000).using(dtype="bfloat16")],
)
