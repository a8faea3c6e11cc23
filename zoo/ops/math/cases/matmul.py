import numpy as np

from zoo.core.cases import Case, Cases, exactly, normal

MATMUL = Cases(
    checks=[
        Case("ragged on every axis", normal(11, 19), normal(19, 13)),
        Case("whole tiles", normal(16, 8), normal(8, 24)),
        Case("one short of a tile", normal(7, 7), normal(7, 7)),
        Case("one over a tile", normal(9, 9), normal(9, 9)),
        Case("one element", normal(1, 1), normal(1, 1)),
        Case("one row", normal(1, 21), normal(21, 10)),
        Case("thin operand", normal(32, 32), normal(32, 1)),
        Case("outer product", normal(10, 1), normal(1, 12)),
        Case("two vectors", normal(19), normal(19)),
        Case("matrix and vector", normal(10, 19), normal(19)),
        Case("vector and batch", normal(9), normal(3, 9, 10)),
        Case("batch and vector", normal(2, 5, 9), normal(9)),
        Case("batched", normal(3, 9, 10), normal(3, 10, 11)),
        Case("batch times one matrix", normal(2, 3, 5, 9), normal(9, 10)),
        Case("one matrix times batch", normal(5, 9), normal(3, 9, 10)),
        Case("broadcast both ways", normal(2, 1, 5, 9), normal(3, 9, 10)),
        Case("no rows", normal(0, 5), normal(5, 3)),
        Case("nothing to sum", normal(4, 0), normal(0, 3)),
        Case("empty batch", normal(0, 4, 5), normal(1, 5, 3)),
        Case("large and small factors", normal(9, 17, std=1e3), normal(17, 9, std=1e-3)),
        Case("bfloat16", normal(2, 11, 19), normal(2, 19, 13)).using(dtype="bfloat16"),
        Case("float16", normal(11, 19), normal(19, 13)).using(dtype="float16"),
        Case("1,024 small steps", exactly(np.full((2, 8192), 0.125)), exactly(np.ones((8192, 2)))).using(
            dtype="bfloat16", grad=False
        ),
        Case("hardware tiles", normal(130, 384), normal(384, 257)).using(max_tile=128),
        Case("default tiles", normal(4, 128, 384), normal(4, 384, 128)).using(max_tile=None),
    ],
    benchmarks=[
        Case("2048 x 2048 x 2048", normal(2048, 2048), normal(2048, 2048)),
        Case("1001 x 1531 x 773", normal(1001, 1531), normal(1531, 773)),
    ],
    large=[
        Case("k of 32,768", normal(4096, 32768), normal(32768, 4096)),
        Case("thin operand", normal(32, 32), normal(32, 1)),
        Case("broadcast batch", normal(8, 1, 300, 200), normal(12, 200, 700)),
    ],
)
