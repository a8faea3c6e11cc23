from collections.abc import Sequence

from zoo.core.cases import DEVICE_AXIS, Case, Cases, exactly, normal


def _case(
    name: str, devices: int, m: int, k: int, n: int, batch: Sequence[int] = (), mean: float = 0
) -> Case:
    x, w = normal(devices, *batch, m, k, mean=mean), normal(devices, k, n, mean=mean)
    return Case(name, x, w, DEVICE_AXIS).using(devices=devices)


def _products(*own: Case, scattered: bool) -> Cases:
    """Here m counts the rows of one block. A product that is scattered has a block for each device."""

    def case(name: str, devices: int, m: int, k: int, n: int, *batch: int, mean: float = 0) -> Case:
        return _case(name, devices, devices * m if scattered else m, k, n, batch, mean)

    return Cases(
        checks=[
            case("ragged rows", 2, 9, 5, 3),
            case("ragged on every axis", 4, 11, 19, 13),
            case("one device", 1, 11, 9, 10),
            case("three devices", 3, 5, 9, 10),
            case("eight devices", 8, 2, 3, 4),
            case("whole tiles", 2, 16, 8, 24),
            case("one short of a tile", 2, 7, 7, 7),
            case("one over a tile", 2, 9, 9, 9),
            case("one element", 4, 1, 1, 1),
            case("one row", 4, 1, 21, 10),
            case("one column", 2, 10, 21, 1),
            case("a batch", 4, 3, 9, 10, 2),
            case("two batch axes", 2, 3, 9, 5, 2, 3),
            case("no rows", 2, 0, 5, 3),
            case("nothing to sum", 2, 4, 0, 3),
            case("no columns", 2, 4, 5, 0),
            case("an empty batch", 2, 4, 5, 3, 0),
            case("large values", 4, 3, 9, 9, mean=1e1),
            case("bfloat16", 4, 11, 19, 13).using(dtype="bfloat16"),
            case("float16", 4, 11, 19, 13).using(dtype="float16"),
            case("hardware tiles", 2, 130, 200, 129).using(max_tile=128),
            case("default tiles", 4, 16, 576, 384).using(max_tile=None),
            *own,
        ],
        benchmarks=[
            case("4 devices, 1024 tokens, 3072 to 768", 4, 256, 768, 768)
            if scattered
            else case("4 devices, 1024 tokens, 768 to 3072", 4, 256, 768, 768)
        ],
        large=[case("4 devices, 16384 tokens, width 8192", 4, 4096, 8192, 8192).using(dtype="bfloat16")],
    )


# Rounded to bfloat16 at every device, 256 + 1 + 1 + ... would stay 256.
_SMALL_TERMS = Case(
    "small terms after a large one",
    exactly([[[256.0]] * 16] + [[[1.0]] * 16] * 15),
    exactly([[[1.0]]] * 16),
    DEVICE_AXIS,
).using(devices=16, dtype="bfloat16")

ALL_GATHER_MATMUL = _products(scattered=False)
MATMUL_REDUCE_SCATTER = _products(_SMALL_TERMS, scattered=True)
MATMUL_ALL_REDUCE = _products(
    _SMALL_TERMS,
    _case("rows that the devices do not divide", 4, 11, 9, 5),
    _case("fewer rows than devices", 4, 1, 9, 5),
    Case("a vector", normal(2, 9), normal(2, 9, 10), DEVICE_AXIS).using(devices=2),
    scattered=True,
)
