from typing import Any

from zoo.core.cases import Case, Cases, normal


def _case(name: str, shape: tuple[int, ...], outputs: int, taps: tuple[int, ...], **options: Any) -> Case:
    weight = normal(shape[-1 if "layout" in options else 1], outputs // options.get("groups", 1), *taps)
    return Case(name, normal(*shape), weight, normal(outputs), **options)


CONV_TRANSPOSE1D = Cases(
    checks=[
        _case("typical", (1, 2, 9), 3, (3,), stride=2, padding=1),
        _case("ragged on every axis", (2, 9, 11), 11, (3,), padding=1),
        _case("whole tiles", (1, 8, 8), 16, (2,), stride=2),
        _case("one element", (1, 1, 1), 1, (1,)),
        _case("one position", (3, 9, 1), 2, (4,), stride=3, padding=1, output_padding=2),
        _case("a vocoder's upsampling", (2, 3, 5), 2, (16,), stride=8, padding=4),
        _case("uneven phases", (2, 3, 9), 2, (3,), stride=2, padding=1, output_padding=1),
        _case("stride larger than the kernel", (2, 3, 5), 2, (2,), stride=(4,)),
        _case("output_padding beyond every stamp", (1, 3, 4), 2, (2,), stride=3, output_padding=2),
        _case("dilation", (1, 3, 7), 2, (3,), dilation=3),
        _case("output_padding above the stride", (2, 2, 4), 2, (2,), dilation=3, output_padding=2),
        _case("stride and dilation", (2, 2, 5), 3, (3,), stride=4, dilation=2, padding=1),
        _case("padding wider than the kernel", (2, 2, 9), 2, (2,), stride=2, padding=4),
        _case("groups", (2, 27, 4), 6, (3,), groups=3, stride=2),
        _case("depthwise", (2, 11, 9), 11, (4,), groups=11, stride=2, padding=1),
        _case("channels last", (2, 9, 5), 9, (3,), stride=2, layout="NLC"),
        _case("empty batch", (0, 2, 4), 3, (2,), stride=2),
        Case("unbatched, no bias", normal(4, 5), normal(4, 3, 3), None, 2, 1, 1, 2, 2),
        _case("bfloat16", (2, 9, 11), 3, (3,), stride=2).using(dtype="bfloat16"),
        _case("float16", (2, 3, 11), 9, (3,), padding=1).using(dtype="float16"),
        _case("hardware tiles", (2, 130, 131), 129, (3,), stride=2).using(max_tile=128),
        _case("default tiles", (3, 5, 1000), 7, (4,), stride=2, padding=1).using(max_tile=None),
    ],
    benchmarks=[
        _case("16 taps, stride 8, 256 to 128 channels", (4, 256, 512), 128, (16,), stride=8, padding=4)
    ],
    large=[_case("a minute of sound", (1, 64, 720001), 32, (4,), stride=2, padding=1)],
)

CONV_TRANSPOSE2D = Cases(
    checks=[
        _case("typical", (1, 2, 2, 4), 3, (2, 3), stride=(1, 2), padding=(0, 1)),
        _case("ragged on every axis", (2, 9, 3, 5), 11, (3, 3), padding=1),
        _case("whole tiles", (1, 8, 4, 4), 16, (2, 2), stride=2),
        _case("one element", (1, 1, 1, 1), 1, (1, 1)),
        _case("one pixel", (3, 9, 1, 1), 2, (4, 4), stride=2),
        _case(
            "one pixel with output_padding", (2, 2, 1, 1), 2, (2, 3), stride=3, padding=1, output_padding=2
        ),
        _case("doubling", (2, 3, 4, 5), 2, (4, 4), stride=2, padding=1),
        _case("uneven phases", (2, 3, 4, 5), 2, (3, 3), stride=2, padding=1, output_padding=1),
        _case("stride larger than the kernel", (2, 3, 3, 4), 2, (1, 2), stride=(2, 4)),
        _case("output_padding beyond every stamp", (1, 3, 3, 4), 2, (2, 2), stride=3, output_padding=(2, 1)),
        _case("dilation", (1, 3, 3, 4), 2, (2, 3), dilation=(3, 2)),
        _case("output_padding above the stride", (2, 2, 3, 4), 2, (2, 2), dilation=3, output_padding=2),
        _case("stride and dilation", (2, 2, 3, 4), 3, (3, 3), stride=(2, 4), dilation=2, padding=1),
        _case("padding wider than the kernel", (2, 2, 5, 6), 2, (2, 2), stride=2, padding=(3, 4)),
        _case("groups", (2, 27, 3, 4), 6, (3, 3), groups=3, stride=2),
        _case("depthwise", (2, 11, 3, 4), 11, (4, 4), groups=11, stride=2, padding=1),
        _case("one output for each group", (2, 18, 3, 4), 9, (3, 3), groups=9, stride=2),
        _case("one input for each group", (2, 3, 3, 4), 6, (2, 2), groups=3),
        _case("channels last", (2, 3, 4, 5), 9, (3, 3), stride=2, layout="NHWC"),
        _case("empty batch", (0, 2, 3, 4), 3, (2, 2), stride=2),
        Case("unbatched, no bias", normal(4, 3, 5), normal(4, 3, 2, 3), None, 2, 1, 1, 2, 2),
        _case("bfloat16", (2, 9, 3, 4), 3, (3, 3), stride=2).using(dtype="bfloat16"),
        _case("float16", (2, 3, 3, 4), 9, (3, 3), padding=1).using(dtype="float16"),
        _case("hardware tiles", (2, 130, 3, 50), 129, (2, 3), stride=2).using(max_tile=128),
        _case("default tiles", (3, 5, 20, 30), 7, (4, 4), stride=2, padding=1).using(max_tile=None),
    ],
    benchmarks=[
        _case("4x4, stride 2, 128 to 64 channels", (8, 128, 32, 32), 64, (4, 4), stride=2, padding=1)
    ],
)
