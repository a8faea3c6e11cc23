from typing import Any

import numpy as np

from zoo.core.cases import Case, Cases, exactly, normal


def _checks(n: int) -> list[Case]:
    """The cases for `n` spatial axes. Sizes are written for three, and the last `n` are used."""

    def case(name: str, channels: tuple[int, int, int], size: Any, taps: Any, **options: Any) -> Case:
        batch, inputs, outputs = channels
        options = {key: value[-n:] if isinstance(value, tuple) else value for key, value in options.items()}
        shape = (batch, *size[-n:], inputs) if "layout" in options else (batch, inputs, *size[-n:])
        weight = normal(outputs, inputs // options.get("groups", 1), *taps[-n:])
        return Case(name, normal(*shape), weight, normal(outputs), **options)

    cube, small, last = (2, 3, 3), (3, 4, 5), ("NLC", "NHWC", "NDHWC")[n - 1]
    one_nan = np.ones((1, 2, *small[-n:]))
    one_nan[(0, 0, *[-1] * n)] = np.nan
    return [
        case(
            "typical", (1, 2, 3), (2, 2, 17 if n == 1 else 9), (1, 2, 3), stride=(1, 1, 2), padding=(0, 0, 1)
        ),
        case("ragged on every axis", (2, 9, 11), small, cube, padding=1),
        case("whole tiles", (1, 8, 16), (2, 4, 8), (1, 1, 1)),
        case("one element", (1, 1, 1), (1, 1, 1), (1, 1, 1)),
        case("one output", (3, 2, 9), small, small),
        case("kernel larger than the input", (2, 2, 3), (1, 2, 2), (3, 3, 5), padding=2),
        case("stride that leaves a remainder", (2, 3, 2), (5, 6, 10), cube, stride=2),
        case("stride larger than the kernel", (2, 3, 2), (3, 7, 11), (1, 1, 2), stride=(2, 3, 4)),
        case("stride larger than the input", (2, 3, 2), small, cube, stride=1000),
        case("dilation", (1, 3, 2), (4, 6, 11), cube, dilation=(1, 2, 3), padding=(0, 1, 2)),
        case("stride and dilation", (2, 2, 3), (5, 9, 17), cube, stride=(3, 2, 4), dilation=2, padding=3),
        case("padding wider than the kernel", (2, 2, 2), (2, 2, 3), (1, 2, 2), padding=(1, 3, 4)),
        case("same, with even kernels", (2, 3, 2), small, (2, 2, 4), padding="same", dilation=(1, 3, 1)),
        case("valid", (1, 3, 2), (4, 5, 12), cube, padding="valid", stride=2),
        case("long kernel", (1, 2, 2), (1, 2, 70), (1, 1, 53)),
        case("groups", (2, 6, 27), small, cube, groups=3, padding=1, stride=(1, 1, 2)),
        case("one output for each group", (2, 6, 3), small, cube, groups=3),
        case("depthwise", (2, 11, 11), small, cube, groups=11, padding=1),
        case("depthwise with a multiplier", (2, 9, 27), (3, 5, 8), cube, groups=9, stride=2, padding=1),
        case("channels last", (2, 3, 9), small, cube, padding=1, layout=last),
        case("empty batch", (0, 2, 3), small, cube),
        Case("unbatched, no bias", normal(3, *small[-n:]), normal(2, 3, *cube[-n:]), None, 2, 1),
        Case("unbatched, channels last", normal(*small[-n:], 2), normal(3, 2, *cube[-n:]), layout="NHWC"),
        Case("NaN stays in its windows", exactly(one_nan), normal(2, 2, *[2] * n)),
        case("bfloat16", (2, 9, 3), small, cube, padding=1).using(dtype="bfloat16"),
        case("float16", (2, 3, 9), small, cube, stride=2, padding=1).using(dtype="float16"),
        case("hardware tiles", (2, 130, 129), (2, 3, 70), (1, 2, 3), padding=(0, 0, 1)).using(max_tile=128),
        case("default tiles", (3, 5, 7), (3, 5, 400), cube, padding=1).using(max_tile=None),
    ]


CONV1D = Cases(
    checks=_checks(1),
    benchmarks=[
        Case(
            "3000 frames, 80 to 384 channels", normal(4, 80, 3000), normal(384, 80, 3), normal(384), padding=1
        )
    ],
)

CONV2D = Cases(
    checks=_checks(2),
    benchmarks=[
        Case(
            "3x3, 64 channels, 8 x 56 x 56",
            normal(8, 64, 56, 56),
            normal(64, 64, 3, 3),
            normal(64),
            padding=1,
        ),
        Case(
            "depthwise 3x3, stride 2, 144 channels",
            normal(8, 144, 56, 56),
            normal(144, 1, 3, 3),
            stride=2,
            padding=1,
            groups=144,
        ),
    ],
    large=[Case("2048 x 2048", normal(1, 8, 2048, 2048), normal(8, 8, 3, 3), normal(8), padding=1)],
)

CONV3D = Cases(
    checks=_checks(3),
    benchmarks=[
        Case(
            "3x3x3, 32 channels, 16 x 32 x 32", normal(2, 32, 16, 32, 32), normal(32, 32, 3, 3, 3), padding=1
        )
    ],
)
