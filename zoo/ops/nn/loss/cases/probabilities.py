from typing import Any

from zoo.core.cases import Case, exactly, normal, uniform
from zoo.ops.nn.loss.cases.shapes import with_common_cases


def _divergence(name: str, *shape: int, **options: Any) -> Case:
    return Case(name, normal(*shape, mean=-3), uniform(*shape, low=0.01), **options)


KL_DIV = with_common_cases(
    _divergence,
    _divergence("batchmean", 5, 3, 11, reduction="batchmean"),
    _divergence("batchmean of a scalar", reduction="batchmean"),
    Case("log target", normal(9, 11, mean=-3), normal(9, 11, mean=-2), reduction="sum", log_target=True),
    Case("a very unlikely log target", exactly([-1.0, -2.0]), exactly([-200.0, 0.0]), log_target=True),
    Case("targets of 0", normal(4, mean=-3), exactly([0.0, 1.0, 0.0, 0.5]), reduction="none"),
    Case("a negative target", normal(2), exactly([-0.5, 0.5]), reduction="none").using(grad=False),
    Case("one target for every row", normal(9, 11, mean=-3), uniform(11, low=0.01), reduction="batchmean"),
    Case("one input for every row", normal(11, mean=-3), uniform(9, 11, low=0.01), reduction="batchmean"),
)


def _binary(name: str, *shape: int, **options: Any) -> Case:
    return Case(name, normal(*shape, std=3), uniform(*shape), **options)


BINARY = with_common_cases(
    _binary,
    _binary("weights", 9, 11, weight=uniform(9, 11)),
    _binary("a weight for each row", 9, 11, weight=uniform(9, 1), reduction="none"),
    _binary("pos_weight", 9, 11, pos_weight=uniform(11, high=5), reduction="sum"),
    _binary("both weights", 2, 3, 9, weight=uniform(9), pos_weight=uniform(3, 1, high=5), reduction="none"),
    Case("logits of 0", exactly([0.0, 0.0, -0.0]), exactly([0.0, 1.0, 0.25]), reduction="none"),
    Case("would overflow", exactly([1e3, 1e3, -1e3, -1e3]), exactly([0.0, 1.0] * 2), reduction="none"),
    Case("nearly sure and right", exactly([14.0, -14.0]), exactly([1.0, 0.0]), reduction="none"),
)
