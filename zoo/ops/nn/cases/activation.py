from typing import Any

from zoo.core.cases import Case, Cases, exactly, normal


def activation(*special: Case, large: bool = False, **options: Any) -> Cases:
    """The cases that suit any elementwise function, and those that are special to one.

    All activations are tiled alike, so only some take the `large` case.
    """
    return Cases(
        checks=[
            Case("ragged", normal(11, 19, std=2), **options),
            Case("whole tiles", normal(16, 24), **options),
            Case("one short of a tile", normal(7, 7), **options),
            Case("one over a tile", normal(9, 9), **options),
            Case("scalar", normal(), **options),
            Case("one element", normal(1, 1), **options),
            Case("vector", normal(37), **options),
            Case("one column", normal(19, 1), **options),
            Case("three axes", normal(2, 3, 17), **options),
            Case("five axes", normal(2, 1, 3, 5, 2), **options),
            Case("empty", normal(0), **options),
            Case("no columns", normal(3, 0), **options),
            Case("zeros", exactly([0.0, -0.0, 1.0, -1.0]), **options),
            Case("tiny", normal(13, std=1e-3), **options),
            Case("far below zero", exactly([-1e4, -200.0, -90.0, -20.0, -8.0, -0.5]), **options),
            Case("far above zero", exactly([1e4, 200.0, 90.0, 20.0, 8.0, 0.5]), **options),
            Case("NaN", exactly([1.0, float("nan"), -1.0]), **options).using(grad=False),
            Case("infinities", exactly([-float("inf"), 1.0, float("inf")]), **options).using(grad=False),
            Case("bfloat16", normal(11, 19, std=2), **options).using(dtype="bfloat16"),
            Case("float16", normal(11, 19, std=2), **options).using(dtype="float16"),
            Case("hardware tiles", normal(130, 257, std=3), **options).using(max_tile=128),
            Case("default tiles", normal(3, 211, 307, std=3), **options).using(max_tile=None),
            *special,
        ],
        benchmarks=[Case("64 x 128 x 3072", normal(64, 128, 3072), **options)],
        large=[Case("one long vector", normal(100_000_007), **options)] if large else [],
    )


GELU = activation(
    Case("tanh form", normal(11, 19, std=2), approximate="tanh"),
    Case("tanh form far out", exactly([-1e4, -20.0, -3.0, 0.0, 3.0, 20.0, 1e4]), approximate="tanh"),
    Case("tanh form in bfloat16", normal(11, 19, std=2), "tanh").using(dtype="bfloat16"),
    large=True,
)
SILU = activation()

_AROUND_ZERO = exactly([-2.0, -0.25, -0.0, 0.0, 0.25, 2.0])

RELU = activation(Case("all below zero", normal(9, 9, mean=-10)), large=True)
LEAKY_RELU = activation(
    Case("another slope", normal(11, 19), 0.2),
    Case("slope above one", _AROUND_ZERO, negative_slope=3),
    Case("slope below zero", _AROUND_ZERO, negative_slope=-0.5),
    Case("no slope", _AROUND_ZERO, negative_slope=0.0),
)
ELU = activation(
    Case("another alpha", normal(11, 19), 1.7),
    Case("the kink that alpha makes", _AROUND_ZERO, alpha=0.5),
    Case("alpha below zero", _AROUND_ZERO, alpha=-2),
    Case("where the series ends", normal(37, mean=-0.25, std=0.02)),
)
HARDSWISH = activation(Case("kinks", exactly([-3.125, -3.0, -2.875, 2.875, 3.0, 3.125])))
SIGMOID = activation(Case("lower tail", normal(37, mean=-8, std=0.5)))
TANH = activation(Case("nearly flat", normal(37, mean=4, std=0.5)))
SOFTPLUS = activation(
    Case("another beta", normal(11, 19, std=4), 2.5),
    Case("beta below zero", normal(11, 19, std=4), beta=-1, threshold=2),
    Case("at the threshold", exactly([0.0, 0.375, 0.5, 0.625]), 2, 1),
    Case("no threshold", exactly([-200.0, 0.0, 30.0, 200.0]), threshold=float("inf")),
    Case("lower tail", normal(37, mean=-8, std=0.5)),
)
MISH = activation(Case("lower tail", normal(37, mean=-8, std=0.5)))
