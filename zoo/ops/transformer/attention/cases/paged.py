import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from zoo.core.cases import Case, Cases, Input, exactly, normal
from zoo.ops.transformer.quantized.cases import for_int8, int8
from zoo.ops.transformer.quantized.storage import Quantized


def _attention(
    name: str,
    lengths: Sequence[int],
    queries: int = 1,
    heads: tuple[int, int] = (2, 1),
    page: int = 4,
    width: int = 8,
    pages: str | None = None,
    std: float = 1.0,
    **options: Any,
) -> Case:
    """Requests on shuffled pages. Unused slots hold NaN, and unused table entries point outside the pool."""
    counts = np.array(lengths, int)
    used = np.arange(max(1, -(-counts.max(initial=0) // page))) * page < counts[:, None]
    shape = (int(used.sum()) + 2, heads[1], page, width)
    table = np.where(np.indices(used.shape).sum(axis=0) % 2, -7, 10**6)
    table[used] = np.random.default_rng(0).permutation(shape[0])[2:]
    filled = np.zeros(shape[0], int)
    filled[table[used]] = (counts[:, None] - np.arange(used.shape[1]) * page)[used]

    def stale(clean: Input) -> Input:
        is_live = np.arange(page)[:, None] < filled[:, None, None, None]
        return dataclasses.replace(clean, draw=lambda rng: np.where(is_live, clean.draw(rng), np.nan))

    pool: Any = stale(dataclasses.replace(normal(*shape), dtype=pages))
    if pages == "int8":
        pool = Quantized(int8(*shape).values, stale(int8(*shape).scales))
    query = normal(len(counts), heads[0], queries, width, std=std)
    return Case(name, query, pool, pool, exactly(table), exactly(counts), **options).using(grad=False)


ATTENTION = Cases(
    checks=[
        _attention("a chunk", [13, 6], 5),
        _attention("decoding", [13, 1, 8], heads=(6, 2)),
        _attention("one over a page", [17], page=16),
        _attention("whole pages", [16, 8], 4),
        _attention("one token", [1], heads=(1, 1), width=1),
        _attention("pages of one token", [11, 3], 2, page=1),
        _attention("odd pages and width", [14, 4], 3, page=3, width=5),
        _attention("no shared heads", [9, 5], 2, heads=(3, 3)),
        _attention("groups of three across tiles", [20, 7], 7, heads=(6, 2)),
        _attention("a whole prompt", [19], 19),
        _attention("more queries than tokens", [3, 9], 6),
        _attention("chunks padded at the end", [10, 3], 6, q_offset=exactly([4, 0])),
        _attention("a window", [29, 6], 5, heads=(6, 2), window=(9, 0)),
        _attention("a window, decoding", [40, 17, 16, 2], window=(7, None)),
        _attention("a window of one key", [19], 19, window=(0, 5)),
        _attention("a window, padded chunks", [20, 3], 6, q_offset=exactly([18, 0]), window=(1, 0)),
        _attention("a huge window", [13, 6], 5, heads=(8, 1), window=(2**30, 0)),
        _attention("a padding request", [0, 9]),
        _attention("only padding", [0, 0]),
        _attention("no requests", []),
        _attention("no queries", [5], 0),
        _attention("scale", [13, 6], 2, scale=0.1),
        _attention("large scores", [13, 6], 2, std=8),
        _attention("int8 pages", [13, 6], 5, pages="int8"),
        _attention("bfloat16 pages", [13, 6], pages="bfloat16").using(dtype="bfloat16"),
        _attention("bfloat16 with int8 pages", [13, 6], pages="int8").using(dtype="bfloat16"),
        _attention("float16", [13, 6], 5).using(dtype="float16"),
        _attention("hardware tiles", [300, 70], 70, page=32, width=64).using(max_tile=128),
        _attention("default tiles", [700, 33], heads=(9, 3), page=16, width=64).using(max_tile=None),
    ],
    benchmarks=[_attention("decoding 16 x 2048", [2048] * 16, heads=(32, 8), page=32, width=128)],
    large=[
        _attention("a chunk, int8 pages", [32768], 512, (32, 8), page=128, width=128, pages="int8"),
        _attention("decoding in a window", [8192] * 4, heads=(32, 8), page=32, width=128, window=(4095, 0)),
    ],
)


def _write(name: str, slots: Any, shape: tuple[int, ...] = (5, 2, 4, 8), pages: str | None = None) -> Case:
    slots = np.array(slots, int)
    tokens = for_int8(*slots.shape, shape[1], shape[3])
    pool = int8(*shape) if pages == "int8" else dataclasses.replace(normal(*shape), dtype=pages)
    return Case(name, pool, tokens, exactly(slots)).using(grad=False)


def _scattered(count: int, capacity: int) -> Any:
    return np.random.default_rng(0).permutation(capacity)[:count]


WRITE = Cases(
    checks=[
        _write("back to a page, with padding", [6, 13, -1, 7, 0, 12]),
        _write("one token", [9]),
        _write("a token without an axis", 9),
        _write("a chunk across pages", range(2, 11)),
        _write("the whole pool", _scattered(20, 20)),
        _write("the first and last slots", [19, 0]),
        _write("requests by tokens", [[4, 5, 6], [18, -1, -1]]),
        _write("padding first", [-1, -5, 0]),
        _write("only padding", [-1, -1]),
        _write("no tokens", []),
        _write("one element", [0], (1, 1, 1, 1)),
        _write("pages of one token", [3, 1], (5, 2, 1, 8)),
        _write("odd sizes", [7, 2, 3], (4, 3, 3, 5)),
        _write("more heads than a tile", [7, 2], (3, 66, 4, 2)),
        _write("int8 pages", [6, 13, -1, 7, 0, 12], pages="int8"),
        _write("int8 pages, only padding", [-1], pages="int8"),
        _write("bfloat16 pages", [6, 13, 7], pages="bfloat16"),
        _write("bfloat16", [6, 13, 7]).using(dtype="bfloat16"),
        _write("float16 into int8", [6, 13, 7], pages="int8").using(dtype="float16"),
        _write("hardware tiles", _scattered(130, 384), (3, 2, 128, 128)).using(max_tile=128),
        _write("default tiles", _scattered(100, 640), (40, 3, 16, 64)).using(max_tile=None),
    ],
    benchmarks=[_write("512 tokens", _scattered(512, 8192), (256, 8, 32, 128))],
    large=[_write("int8 pages", range(4096), (2048, 8, 128, 128), pages="int8")],
)
