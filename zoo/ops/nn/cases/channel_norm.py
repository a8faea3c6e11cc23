from collections.abc import Callable
from typing import Any

from zoo.core.cases import Case, Cases, Input, exactly, normal, uniform


def _per_channel(x: Input, options: dict[str, Any], *, stats: bool) -> dict[str, Any]:
    """A weight, a bias and perhaps running statistics for `x`, then the options, which may replace them."""
    channels = x.shape[-1 if options.get("layout") == "NHWC" else 1]
    arrays = {"weight": normal(channels, mean=1), "bias": normal(channels)}
    if stats:
        arrays |= {"running_mean": normal(channels), "running_var": uniform(channels, low=0.5, high=2)}
    return arrays | options


def _shared(case: Callable[..., Case]) -> list[Case]:
    """The cases that suit all three norms. Every channel count is even, to make two groups."""
    return [
        case("ragged pixels", normal(2, 4, 3, 3, mean=0.5)),
        case("ragged channels", normal(2, 10, 3, 3)),
        case("whole tiles", normal(2, 16, 8)),
        case("fits a tile", normal(1, 6, 7)),
        case("one image", normal(1, 4, 5, 5)),
        case("volumes", normal(2, 4, 2, 3, 3)),
        case("channels last", normal(2, 3, 3, 10), layout="NHWC"),
        case("channels last, three axes", normal(3, 7, 4), layout="NHWC"),
        case("no parameters", normal(2, 4, 9), weight=None, bias=None),
        case("weight alone", normal(2, 4, 5), bias=None),
        case("bias alone", normal(2, 4, 5), weight=None),
        case("no pixels", normal(2, 4, 0), weight=None),
        case("large eps", normal(2, 4, 5), eps=0.5),
        case("values below eps", normal(2, 4, 5, std=1e-3)),
        case("variance cancels", exactly([[[40000.0, 40001.0, 40002.0, 40003.0]] * 2]), eps=1e-2),
        case("a constant channel", exactly([[[2.0] * 4, [1.0, 2.0, 4.0, 8.0]]])),
        case("bfloat16", normal(2, 10, 9)).using(dtype="bfloat16"),
        case("float16", normal(2, 4, 7, std=100)).using(dtype="float16"),
        case("long sums", normal(2, 2, 2048, mean=1)).using(dtype="bfloat16"),
        case("hardware tiles", normal(2, 130, 13, 11)).using(max_tile=128),
        case("default tiles", normal(3, 48, 57, 59)).using(max_tile=None),
    ]


def _batch(name: str, x: Input, **options: Any) -> Case:
    return Case(name, x, **_per_channel(x, {"training": True, "return_stats": True} | options, stats=True))


def _instance(name: str, x: Input, *, stats: bool = False, **options: Any) -> Case:
    return Case(name, x, **_per_channel(x, {"return_stats": stats} | options, stats=stats))


def _group(name: str, x: Input, groups: int = 2, **options: Any) -> Case:
    return Case(name, x, groups, **_per_channel(x, options, stats=False))


_INFERENCE: dict[str, Any] = {"training": False, "return_stats": False}

BATCH_NORM = Cases(
    checks=[
        *_shared(_batch),
        _batch("features", normal(19, 11)),
        _batch("one channel", normal(3, 1, 9)),
        _batch("no images", normal(0, 4, 5)),
        _batch("another momentum", normal(3, 4, 5), momentum=0.75),
        _batch(
            "no running statistics", normal(3, 4, 5), running_mean=None, running_var=None, return_stats=False
        ),
        _batch("inference", normal(2, 10, 3, 3), **_INFERENCE),
        _batch("inference, channels last", normal(2, 3, 3, 10), layout="NHWC", training=False),
        _batch("inference on one value", normal(1, 9), weight=None, bias=None, eps=0.0, **_INFERENCE),
    ],
    benchmarks=[
        _batch("training, 32 x 64 x 56 x 56", normal(32, 64, 56, 56)),
        _batch("inference, channels last", normal(32, 56, 56, 64), layout="NHWC", **_INFERENCE),
    ],
    large=[_batch("2048 x 2048, channels last", normal(2, 2048, 2048, 24), layout="NHWC")],
)
INSTANCE_NORM = Cases(
    checks=[
        *_shared(_instance),
        _instance("one channel", normal(3, 1, 9)),
        _instance("no images", normal(0, 4, 5), weight=None, bias=None),
        _instance("running statistics", normal(9, 3, 10), stats=True),
        _instance(
            "running statistics, channels last", normal(2, 3, 3, 5), stats=True, layout="NHWC", momentum=0.75
        ),
        _instance("inference", normal(2, 10, 9), stats=True, use_input_stats=False),
    ],
    benchmarks=[_instance("8 x 64 x 128 x 128", normal(8, 64, 128, 128))],
    large=[_instance("a million samples", normal(2, 24, 2**20), stats=True)],
)
GROUP_NORM = Cases(
    checks=[
        *_shared(_group),
        _group("one group", normal(2, 9, 5), 1),
        _group("a group for each channel", normal(2, 9, 5), 9),
        _group("groups taller than a tile", normal(2, 27, 9), 3),
        _group("features", normal(5, 12), 3),
        _group("no images", normal(0, 4, 5)),
    ],
    benchmarks=[_group("8 x 320 x 64 x 64", normal(8, 320, 64, 64), 32)],
    large=[_group("groups of two million", normal(2, 256, 2**18), 32)],
)
