from typing import Any

import numpy as np

from zoo.core.cases import Case, Cases, exactly, integers, normal, uniform


def _case(name: str, rows: int, classes: int, *more: int, weighted: bool = False, **options: Any) -> Case:
    weight = uniform(classes, low=0.5, high=2) if weighted else None
    x, target = normal(rows, classes, *more, mean=-3), integers(rows, *more, high=classes)
    return Case(name, x, target, weight, **options)


_MASKED = exactly([[-np.inf] * 9 + [-1.0, np.nan], [-0.5] + [-np.inf] * 10])

NLL_LOSS = Cases(
    checks=[
        Case("ragged, some ignored", normal(9, 19, mean=-3), exactly([3, -100, 18, 0, -100, 8, 7, 16, 1])),
        _case("whole tiles", 16, 8),
        _case("one over a tile", 9, 9, reduction="none"),
        _case("sum", 19, 7, reduction="sum"),
        _case("one row", 1, 21),
        _case("one class", 5, 1, reduction="none"),
        _case("no rows", 0, 5),
        _case("no pixels", 2, 5, 0, reduction="sum"),
        _case("class weights", 11, 19, weighted=True),
        _case("a class is ignored", 19, 3, weighted=True, ignore_index=1),
        _case("a class is ignored, without weights", 19, 3, ignore_index=0),
        _case("pixels", 2, 11, 3, 5, reduction="none", weighted=True),
        _case("pixels, with every option", 2, 9, 10, weighted=True, ignore_index=2),
        Case("all ignored, sum", normal(3, 9), exactly([-100] * 3), reduction="sum"),
        Case("all ignored, mean", normal(3, 9), exactly([-100] * 3)),
        Case("unbatched", normal(19), exactly(17), reduction="none"),
        Case("other classes are not finite", _MASKED, exactly([9, 0])),
        Case("the target is -inf", _MASKED, exactly([0, -100]), reduction="none"),
        _case("bfloat16", 11, 19).using(dtype="bfloat16"),
        _case("float16", 11, 19, weighted=True).using(dtype="float16"),
        _case("long sum", 4096, 5).using(dtype="bfloat16"),
        _case("hardware tiles", 130, 257).using(max_tile=128),
        _case("default tiles", 31, 50257, reduction="sum").using(max_tile=None),
    ],
    benchmarks=[_case("1024 x 50257", 1024, 50257)],
    large=[_case("segmentation", 8, 21, 2**18, weighted=True, ignore_index=255)],
)
