from typing import Any

from zoo.core.cases import Case, Cases, booleans, exactly, normal


def _case(name: str, query: tuple[int, ...], keys: int, key_heads: int, **options: Any) -> Case:
    key = normal(*query[:-3], keys, key_heads, query[-1])
    return Case(name, normal(*query), key, key, **options)


_QUERY = (2, 11, 2, 4)

DOT_PRODUCT_ATTENTION = Cases(
    checks=[
        _case("causal, ragged", (1, 9, 1, 4), 9, 1, is_causal=True),
        _case("unmasked", _QUERY, 19, 2),
        _case("whole tiles", (1, 16, 2, 8), 8, 2),
        _case("one query and one key", (1, 1, 1, 1), 1, 1),
        _case("unbatched", (11, 2, 4), 9, 2),
        _case("grouped heads", (1, 9, 6, 4), 9, 2),
        _case("one key head", (1, 9, 3, 4), 9, 1),
        _case("no queries", (2, 0, 2, 4), 5, 2),
        _case("scale", _QUERY, 9, 2, scale=2.0),
        _case("scale as an array", _QUERY, 9, 2, scale=exactly(0.25)),
        _case("bias", _QUERY, 9, 1, bias=normal(2, 2, 11, 9)),
        _case("mask", _QUERY, 19, 2, mask=booleans(1, 1, 11, 19)),
        _case("bias and mask", _QUERY, 19, 2, bias=normal(2, 11, 19), mask=booleans(2, 1, 1, 19)),
        _case("query lengths", _QUERY, 9, 2, query_seq_lengths=exactly([11, 3])),
        _case("key lengths", _QUERY, 19, 2, key_value_seq_lengths=exactly([1, 17])),
        _case("window", _QUERY, 11, 2, local_window_size=(3, 1)),
        _case("window of one number", _QUERY, 11, 2, local_window_size=2, is_causal=True),
        _case("residual", _QUERY, 9, 1, return_residual=True),
        _case("bfloat16", _QUERY, 9, 1, is_causal=True).using(dtype="bfloat16"),
        _case("float16", _QUERY, 9, 2).using(dtype="float16"),
        _case("hardware tiles", (1, 130, 2, 64), 257, 1).using(max_tile=128),
    ],
    benchmarks=[_case("2048 x 4 x 128, causal", (1, 2048, 4, 128), 2048, 4, is_causal=True)],
)
