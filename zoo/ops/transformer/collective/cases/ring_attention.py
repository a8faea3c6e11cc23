from collections.abc import Sequence
from typing import Any

from zoo.core.cases import DEVICE_AXIS, Case, Cases, exactly, integers, normal


def _case(
    name: str,
    devices: int,
    length: int,
    *,
    batch: Sequence[int] = (1,),
    heads: int = 1,
    key_heads: int | None = None,
    width: int = 4,
    value_width: int | None = None,
    std: float = 1,
    **options: Any,
) -> Case:
    """`length` is that of one device's part."""
    query = normal(devices, *batch, heads, length, width, std=std)
    key = normal(devices, *batch, key_heads or heads, length, width)
    value = normal(devices, *batch, key_heads or heads, length, value_width or width)
    return Case(name, query, key, value, DEVICE_AXIS, **options).using(devices=devices)


RING_ATTENTION = Cases(
    checks=[
        _case("causal, ragged", 2, 9, is_causal=True),
        _case("every key", 4, 11, batch=(2,), heads=2),
        _case("causal on four devices", 4, 11, batch=(2,), heads=2, is_causal=True),
        _case("one device", 1, 11, is_causal=True),
        _case("three devices", 3, 5, is_causal=True),
        _case("eight devices", 8, 3, is_causal=True),
        _case("whole tiles", 2, 16, is_causal=True),
        _case("one short of a tile", 2, 7),
        _case("one token on each device", 4, 1, is_causal=True),
        _case("grouped heads", 4, 5, heads=6, key_heads=2, enable_gqa=True, is_causal=True),
        _case("one key head", 2, 9, heads=3, key_heads=1),
        _case("another value width", 2, 9, width=5, value_width=3),
        _case("a scale", 2, 9, scale=0.1),
        _case("no batch axis", 2, 9, batch=(), heads=2),
        _case("two batch axes", 2, 5, batch=(2, 3)),
        _case("scattered segments", 4, 9, batch=(2,), segment_ids=integers(4, 2, 9, high=5)),
        _case(
            "documents across devices",
            3,
            4,
            batch=(2,),
            is_causal=True,
            segment_ids=exactly([[0, 0, 1, 1], [1, 1, 1, 1], [1, 2, 2, 3]]),
        ),
        _case("a window across devices", 4, 5, is_causal=True, window=(7, None)),
        _case("a window on both sides", 3, 9, window=(2, 10)),
        _case("sharp scores", 4, 9, std=4, is_causal=True),
        _case("no tokens", 2, 0),
        _case("an empty batch", 2, 5, batch=(0,)),
        _case("bfloat16", 4, 11, heads=2, is_causal=True).using(dtype="bfloat16"),
        _case("float16", 4, 11, heads=2, is_causal=True).using(dtype="float16"),
        _case("hardware tiles", 2, 130, width=64, is_causal=True).using(max_tile=128),
        _case("default tiles", 2, 600, width=32, is_causal=True).using(max_tile=None),
    ],
    benchmarks=[_case("4 devices, 2048 tokens, 8 heads, causal", 4, 512, heads=8, width=64, is_causal=True)],
    large=[
        _case(
            "4 devices, 32768 tokens",
            4,
            8192,
            heads=2,
            key_heads=1,
            width=128,
            is_causal=True,
            enable_gqa=True,
        ).using(dtype="bfloat16")
    ],
)
