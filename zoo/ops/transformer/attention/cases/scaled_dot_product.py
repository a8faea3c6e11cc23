from typing import Any

import numpy as np

from zoo.core.cases import Case, Cases, booleans, exactly, integers, normal

_KEY = exactly(np.array([7, 11], np.uint32))  # a random key in its raw form


def _case(name: str, queries: int, keys: int, *, batch: tuple[int, ...] = (2,), **options: Any) -> Case:
    heads, key_heads = options.pop("heads", (2, 2))
    width, value_width = options.pop("widths", (8, 8))
    std = options.pop("std", 1.0)
    if heads != key_heads:
        options["enable_gqa"] = True
    query, key = (
        normal(*batch, heads, queries, width, std=std),
        normal(*batch, key_heads, keys, width, std=std),
    )
    return Case(name, query, key, normal(*batch, key_heads, keys, value_width), **options)


def _everything(name: str, length: int, width: int) -> Case:
    return _case(
        name,
        length,
        length,
        heads=(4, 2),
        widths=(width, width // 2),
        attn_mask=normal(4, 1, length),
        is_causal=True,
        q_offset=exactly([0, 2]),
        kv_lengths=exactly([length, length - 3]),
        window=(length // 2, None),
        softcap=4.0,
        segment_ids=integers(2, length, high=2),
        dropout_p=0.2,
        dropout_key=_KEY,
    )


ATTENTION = Cases(
    checks=[
        _case("causal, grouped, ragged", 11, 11, batch=(1,), heads=(2, 1), is_causal=True),
        _case("unmasked", 11, 19),
        _case("whole tiles", 16, 16, is_causal=True),
        _case("one query and one key", 1, 1),
        _case("more queries than keys", 19, 9, is_causal=True),
        _case("decode step", 1, 21, heads=(6, 2), is_causal=True, q_offset=13),
        _case("offset for each row", 5, 21, is_causal=True, q_offset=exactly([0, 16])),
        _case("negative offset", 19, 9, is_causal=True, q_offset=-10),
        _case("odd widths and a scale", 9, 10, widths=(5, 11), scale=0.3),
        _case("width of one", 9, 10, widths=(1, 1)),
        _case("no batch axis", 9, 10, batch=()),
        _case("two batch axes", 9, 10, batch=(2, 3), attn_mask=booleans(3, 1, 9, 10)),
        Case("no head axis", normal(9, 4), normal(10, 4), normal(10, 4)),
        Case("keys shared by the batch", normal(2, 3, 9, 4), normal(1, 1, 10, 4), normal(1, 1, 10, 4)),
        _case("no queries", 0, 5),
        _case("no keys", 5, 0),
        _case("large scores", 9, 19, std=4.0),
        _case("boolean mask", 11, 19, attn_mask=booleans(2, 2, 11, 19)),
        _case("padding mask", 11, 19, attn_mask=booleans(2, 1, 1, 19)),
        _case("a row masked whole", 3, 9, attn_mask=exactly([[True], [False], [True]])),
        _case("additive mask", 11, 19, attn_mask=normal(2, 2, 11, 19)),
        _case(
            "additive mask for each head", 11, 19, heads=(4, 2), attn_mask=normal(4, 11, 19), is_causal=True
        ),
        _case(
            "additive mask of -inf", 2, 10, attn_mask=exactly([[-np.inf] * 9 + [0.0], [0.0] * 9 + [-np.inf]])
        ),
        _case("key lengths", 11, 19, kv_lengths=exactly([0, 9])),
        _case("window", 27, 27, window=(3, 9)),
        _case("causal window with an offset", 11, 27, is_causal=True, window=(9, None), q_offset=16),
        _case("soft cap", 11, 19, softcap=1.5),
        _case(
            "segments", 19, 19, is_causal=True, segment_ids=exactly([[0] * 7 + [1] * 12, [0] * 16 + [1] * 3])
        ),
        _case("segments of a cache", 5, 19, segment_ids=(integers(2, 5, high=2), integers(2, 19, high=2))),
        _case("dropout", 11, 19, dropout_p=0.3, dropout_key=_KEY),
        _case("dropout by a mask", 11, 19, heads=(4, 2), dropout_p=0.3, dropout_mask=booleans(2, 4, 11, 19)),
        _case("one dropout mask for all heads", 11, 19, dropout_p=0.3, dropout_mask=booleans(11, 19)),
        _case("log-sum-exp", 11, 19, is_causal=True, return_lse=True),
        _everything("everything at once", 19, 8),
        _case("bfloat16", 11, 19, heads=(4, 2), is_causal=True, q_offset=8).using(dtype="bfloat16"),
        _case("float16", 11, 19, heads=(4, 2)).using(dtype="float16"),
        _case("heads enough for one backward kernel", 19, 21, heads=(8, 4), is_causal=True, q_offset=-9),
        _case("hardware tiles", 130, 257, widths=(64, 64), is_causal=True, q_offset=127).using(max_tile=128),
        _case("default tiles", 601, 601, batch=(1,), widths=(64, 64), is_causal=True).using(max_tile=None),
    ],
    benchmarks=[
        _case("8 x 4096 x 64, causal", 4096, 4096, batch=(1,), heads=(8, 8), widths=(64, 64), is_causal=True),
        _case("32 x 128 x 64", 128, 128, batch=(1,), heads=(32, 32), widths=(64, 64)),
    ],
    large=[
        _case(
            "32,768 keys, grouped", 32768, 32768, batch=(1,), heads=(32, 8), widths=(128, 128), is_causal=True
        ),
        _case(
            "decode step", 1, 8192, heads=(9, 3), widths=(64, 64), is_causal=True, q_offset=exactly([5, 8000])
        ),
        _case(
            "wide heads, boolean mask", 1000, 3000, widths=(256, 256), attn_mask=booleans(2, 1, 1000, 3000)
        ),
        _everything("everything at once", 3000, 80),
    ],
)
