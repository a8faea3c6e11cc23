from zoo.core.cases import Case, Cases, normal

LINEAR = Cases(
    checks=[
        Case("ragged on every axis", normal(11, 19), normal(13, 19), normal(13)),
        Case("no bias", normal(11, 19), normal(13, 19)),
        Case("whole tiles", normal(16, 8), normal(24, 8), normal(24)),
        Case("one short of a tile", normal(7, 7), normal(7, 7), normal(7)),
        Case("one over a tile", normal(9, 9), normal(9, 9), normal(9)),
        Case("one element", normal(1, 1), normal(1, 1), normal(1)),
        Case("one token", normal(1, 21), normal(10, 21), normal(10)),
        Case("one output", normal(10, 21), normal(1, 21), normal(1)),
        Case("one input feature", normal(10, 1), normal(12, 1), normal(12)),
        Case("unbatched", normal(19), normal(10, 19), normal(10)),
        Case("vector weight", normal(10, 19), normal(19)),
        Case("one bias for all", normal(10, 9), normal(11, 9), normal(1)),
        Case("three axes", normal(3, 5, 9), normal(10, 9), normal(10)),
        Case("five axes", normal(2, 1, 3, 2, 9), normal(10, 9), bias=normal(10)),
        Case("no tokens", normal(0, 5), normal(3, 5), normal(3)),
        Case("no input features", normal(4, 0), normal(3, 0), normal(3)),
        Case("no outputs", normal(4, 5), normal(0, 5), normal(0)),
        Case("large bias", normal(9, 9), normal(9, 9), normal(9, mean=1e3)),
        Case("bfloat16", normal(11, 19), normal(13, 19), normal(13)).using(dtype="bfloat16"),
        Case("float16", normal(11, 19), normal(13, 19), normal(13)).using(dtype="float16"),
        Case("long weight gradient", normal(4096, 3, mean=1), normal(2, 3), normal(2)).using(
            dtype="bfloat16"
        ),
        Case("hardware tiles", normal(130, 300), normal(257, 300), normal(257)).using(max_tile=128),
        Case("default tiles", normal(3, 576), normal(1536, 576)).using(max_tile=None),
        Case("one token, default tiles", normal(1, 2063), normal(34, 2063), normal(34)).using(max_tile=None),
        Case("one token, bfloat16", normal(1, 21), normal(10, 21), normal(10)).using(dtype="bfloat16"),
        Case("one token, no outputs", normal(1, 5), normal(0, 5)),
    ],
    benchmarks=[
        Case("1024 tokens, 768 to 3072", normal(1024, 768), normal(3072, 768), normal(3072)),
        Case("1 token, 576 to 49152", normal(1, 576), normal(49152, 576)),
    ],
    large=[Case("GPT-2's output layer", normal(8, 1024, 768), normal(50257, 768), normal(50257))],
)
