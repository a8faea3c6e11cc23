from typing import Any

import numpy as np

from zoo.core.cases import Case, exactly, integers, normal, uniform
from zoo.ops.nn.loss.cases.shapes import with_common_cases


def _case(name: str, *shape: int, **options: Any) -> Case:
    return Case(name, normal(*shape), normal(*shape), **options)


_CORNERS = exactly([0.0, 1.0, -1.0, 0.5, -2.0]), exactly([0.0] * 5)
_SHARED = [
    Case("at the corners", *_CORNERS, reduction="none"),
    Case("infinities", exactly([np.inf, -np.inf, 2.0]), exactly([0.0] * 3), reduction="none"),
    Case("NaN", exactly([np.nan, 2.0]), exactly([0.0] * 2)).using(grad=False),
    Case("a target of integers", normal(5, 11), integers(5, 11, high=3), reduction="sum"),
]

WEIGHTED = with_common_cases(
    _case,
    *_SHARED,
    *(
        _case(f"weights, {how}", 9, 11, reduction=how, weight=uniform(9, 11))
        for how in ("mean", "sum", "none")
    ),
)

SMOOTH = with_common_cases(
    _case,
    *_SHARED,
    _case("small beta", 9, 11, reduction="none", beta=0.1),
    _case("large beta", 9, 11, reduction="sum", beta=5),
    Case("beta of 0", *_CORNERS, beta=0.0),
)
