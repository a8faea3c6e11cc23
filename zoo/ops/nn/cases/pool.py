"""The cases that max pooling and average pooling share."""

from typing import Any

import numpy as np

from zoo.core.cases import Case, Input, exactly, normal

SMALL, CUBE = (3, 4, 7), (2, 3, 3)


def pool_case(n: int, name: str, front: tuple[int, ...], size: Any, taps: Any, **options: Any) -> Case:
    """A case for `n` spatial axes. Sizes are written for three, and the last `n` are used."""
    options = {key: value[-n:] if isinstance(value, tuple) else value for key, value in options.items()}
    shape = (*front[:-1], *size[-n:], front[-1]) if "layout" in options else (*front, *size[-n:])
    return Case(name, normal(*shape), taps[-n:], **options)


def drawn_from(n: int, *values: float) -> Input:
    """Small images that hold only these values."""
    return exactly(np.random.default_rng(0).choice(np.array(values, float), (2, 3, *SMALL[-n:])))


def shared_checks(n: int) -> list[Case]:
    def case(*args: Any, **options: Any) -> Case:
        return pool_case(n, *args, **options)

    return [
        case("typical", (1, 3), (2, 2, 17 if n == 1 else 9), (1, 2, 3), stride=(1, 1, 2), padding=(0, 0, 1)),
        case("ragged on every axis", (2, 11), SMALL, CUBE, stride=1, padding=1),
        case("whole tiles", (1, 16), (2, 4, 16), (2, 2, 2)),
        case("one element", (1, 1), (1, 1, 1), (1, 1, 1)),
        case("one window", (3, 9), SMALL, SMALL),
        case("a remainder is dropped", (2, 3), (3, 5, 11), CUBE),
        case("stride larger than the kernel", (2, 3), (3, 7, 11), (1, 2, 2), stride=(2, 3, 4)),
        case("long window", (1, 2), (1, 2, 70), (1, 1, 53), stride=1),
        case("ceil_mode", (2, 3), (3, 6, 10), CUBE, stride=2, ceil_mode=True),
        case("ceil_mode with padding", (2, 3), (4, 6, 8), (3, 3, 3), stride=2, padding=1, ceil_mode=True),
        case("ceil_mode adds no window of padding", (2, 3), (3, 5, 5), (2, 2, 2), padding=1, ceil_mode=True),
        case("channels last", (2, 9), SMALL, CUBE, stride=2, layout=("NLC", "NHWC", "NDHWC")[n - 1]),
        case("unbatched, channels last", (3,), SMALL, CUBE, layout="NHWC"),
        Case("unbatched", normal(3, *SMALL[-n:]), 3, 2, 1),
        case("empty batch", (0, 3), SMALL, CUBE),
        case("bfloat16", (2, 9), SMALL, CUBE, stride=1).using(dtype="bfloat16"),
        case("float16", (2, 9), SMALL, CUBE, stride=2, padding=1).using(dtype="float16"),
        case("hardware tiles", (2, 130), (2, 3, 140), (1, 2, 3), stride=(1, 1, 2)).using(max_tile=128),
        case("default tiles", (3, 37), (3, 5, 400), CUBE, stride=2, padding=1).using(max_tile=None),
    ]
