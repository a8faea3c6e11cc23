"""The calls that the `zoo` command makes. A case is a name, then the operator's arguments."""

from zoo import Case, Cases

normal = Case.normal

CASES = Cases(
    # `zoo check` caps tiles at 8, so that these small arrays cross tile edges.
    checks=[
        Case("ragged blocks and tiles", normal(2, 9, 7, 3), normal(10, 3, 3, 3), block_size=4),
        Case("whole blocks", normal(1, 16, 8, 4), normal(4, 4, 3, 3)),
        Case("a block larger than the image", normal(1, 5, 3, 2), normal(3, 2, 3, 3), block_size=64),
        Case("blocks of one pixel", normal(1, 3, 3, 2), normal(3, 2, 3, 3), block_size=1),
        Case("one tap", normal(1, 6, 6, 9), normal(1, 9, 1, 1), block_size=3),
        Case("taps that reach beyond a block", normal(1, 5, 5, 2), normal(2, 2, 1, 7), block_size=2),
        Case("no images", normal(0, 4, 4, 2), normal(3, 2, 3, 3), block_size=2),
        Case("bfloat16", normal(2, 9, 7, 3), normal(10, 3, 3, 3), block_size=4).using(dtype="bfloat16"),
        Case("float16", normal(2, 9, 7, 3), normal(10, 3, 3, 3), block_size=4).using(dtype="float16"),
        Case("default tiles", normal(1, 40, 36, 3), normal(130, 3, 3, 3)).using(max_tile=None),
    ],
    # `zoo bench`, `zoo tune` and `zoo compile` use these.
    benchmarks=[Case("256 × 256, 64 channels", normal(1, 256, 256, 64), normal(64, 64, 3, 3))],
    # Only `zoo compile` uses these.
    large=[Case("a 1080p frame", normal(1, 1080, 1920, 3), normal(48, 3, 3, 3), block_size=6)],
)
