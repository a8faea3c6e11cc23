import dataclasses
from typing import Any

import numpy as np

from zoo.core.cases import Case, Cases, Input, exactly, integers, normal, uniform
from zoo.ops.transformer.quantized.storage import Quantized

# A reference in float64 and a kernel in float32 may round a near tie differently, and codes must be equal.
# So whatever gets rounded lies on a grid of quarter steps, off the ties, with a power of two for a scale.
# Every float type holds such numbers exactly.


def _off_the_ties(rng: np.random.Generator, codes: Any, may_move: Any) -> Any:
    moved = codes + may_move * rng.integers(-1, 2, codes.shape) / 4
    return moved * 2.0 ** rng.integers(-8, -4, (*codes.shape[:-1], 1))


def for_int8(*shape: int) -> Input:
    """Rows whose 8-bit codes do not depend on the precision of the arithmetic."""

    def draw(rng: np.random.Generator) -> Any:
        codes = rng.integers(-126, 127, shape)
        peak = rng.integers(0, max(shape[-1], 1), (*shape[:-1], 1)) == np.arange(shape[-1])
        codes = np.where(peak, np.where(codes < 0, -127, 127), codes)
        return _off_the_ties(rng, codes, abs(codes) < 63)

    return Input(shape, draw)


def _for_int4(rows: int, width: int, size: int = 32) -> Input:
    def draw(rng: np.random.Generator) -> Any:
        groups = -(-width // size)
        codes = rng.integers(0, 16, (rows, groups, size))
        codes[..., :2] = 15, 0
        zeros = rng.integers(0, 16, (rows, groups, 1)) * (width % size != 1)  # one element has no range
        x = _off_the_ties(rng, codes - zeros, (codes > 0) & (codes < 15))
        return x.reshape(rows, groups * size)[:, :width]

    return Input((rows, width), draw)


def _typed(array: Input, dtype: str | None) -> Input:
    return dataclasses.replace(array, dtype=dtype)


def int8(*shape: int, scales: str | None = "float32") -> Quantized:
    """Random codes and scales, which stand for numbers near 1."""
    values = _typed(integers(*shape, low=-127, high=128), "int8")
    return Quantized(values, _typed(uniform(*shape[:-1], 1, low=0.005, high=0.02), scales))


def _int4(rows: int, width: int, size: int = 32, scales: str | None = "float32") -> Quantized:
    groups = -(-width // size)
    return Quantized(
        _typed(integers(groups, size // 2, rows, high=256), "uint8"),
        _typed(uniform(groups, 1, rows, low=0.05, high=0.2), scales),
        _typed(integers(groups, 1, rows, high=16), "uint8"),
        width,
    )


_INT8_SHAPES = {
    "int8": (11, 20),
    "int8, whole tiles": (16, 16),
    "int8, one over a tile": (9, 9),
    "int8, one element": (1, 1),
    "int8, a vector": (20,),
    "int8, pages": (3, 2, 4, 10),
    "int8, no rows": (0, 5),
    "int8, empty rows": (3, 0),
}
_INT4_SHAPES = {
    "int4": (11, 64, 32),
    "int4, one group": (8, 32, 32),
    "int4, one over a group": (9, 33, 32),
    "int4, part of a group": (1, 5, 32),
    "int4, groups of 64": (5, 150, 64),
    "int4, groups of 256": (3, 512, 256),
    "int4, no rows": (0, 32, 32),
    "int4, empty rows": (3, 0, 32),
}

QUANTIZE = Cases(
    checks=[
        *(Case(name, for_int8(*shape)).using(grad=False) for name, shape in _INT8_SHAPES.items()),
        *(
            case.using(grad=False)
            for case in [
                *(Case(name, _for_int4(*sizes), 4, sizes[2]) for name, sizes in _INT4_SHAPES.items()),
                Case("int8, zero and tiny rows", exactly([[0.0] * 32, [1e-30] * 32])),
                Case("int4, zero and tiny groups", exactly([[0.0] * 32 + [1e-30] * 32 + [-1e-30] * 32]), 4),
                Case("bfloat16", for_int8(11, 20)).using(dtype="bfloat16"),
                Case("float16", _for_int4(11, 64), bits=4).using(dtype="float16"),
                Case("hardware tiles", _for_int4(130, 160), bits=4).using(max_tile=128),
                Case("default tiles", for_int8(300, 576)).using(max_tile=None),
            ]
        ),
    ],
    benchmarks=[Case("4096 x 4096, int8", normal(4096, 4096)).using(grad=False)],
    large=[Case("int4", normal(4096, 14336), bits=4).using(grad=False)],
)

DEQUANTIZE = Cases(
    checks=[
        case.using(grad=False)
        for case in [
            *(Case(name, int8(*shape, scales=None)) for name, shape in _INT8_SHAPES.items()),
            *(Case(name, _int4(*sizes, scales=None)) for name, sizes in _INT4_SHAPES.items()),
            Case("to bfloat16", int8(11, 20), "bfloat16").using(dtype="bfloat16"),
            Case("to float16", _int4(11, 64), dtype="float16").using(dtype="float16"),
            Case("hardware tiles", _int4(130, 160)).using(max_tile=128),
            Case("default tiles", _int4(600, 576)).using(max_tile=None),
        ]
    ],
    benchmarks=[Case("4096 x 4096, int8", int8(4096, 4096, scales=None)).using(grad=False)],
    large=[Case("int4", _int4(4096, 14336)).using(grad=False)],
)

LINEAR = Cases(
    checks=[
        Case("int4", normal(5, 64), _int4(11, 64), normal(11)),
        Case("int8", normal(9, 20), int8(11, 20), normal(11)),
        Case("int8 input", for_int8(9, 20), int8(11, 20), normal(11), quantize_input=True),
        Case("int8, whole tiles", normal(16, 16), int8(8, 16)),
        Case("int8, one row", normal(1, 20), int8(11, 20)),
        Case("int8, one element", normal(1, 1), int8(1, 1)),
        Case("int8, batch axes", normal(2, 3, 9), int8(5, 9), normal(1)),
        Case("int8, no rows", normal(0, 5), int8(3, 5), normal(3)),
        Case("int8, no inputs", normal(2, 0), int8(3, 0), normal(3)),
        Case("int8 input, a vector", for_int8(20), int8(11, 20), quantize_input=True),
        Case("int8 input, no rows", for_int8(0, 5), int8(3, 5), quantize_input=True),
        Case("int4, a vector", normal(64), _int4(9, 64)),
        Case("int4, one over a group", normal(9, 33), _int4(8, 33)),
        Case("int4, part of a group", normal(3, 5), _int4(1, 5)),
        Case("int4, groups of 128", normal(3, 256), _int4(9, 256, 128)),
        Case("int4, no outputs", normal(2, 32), _int4(0, 32)),
        Case("int4, no inputs", normal(2, 0), _int4(3, 0), normal(3)),
        Case("bfloat16", normal(9, 64), _int4(11, 64), normal(11)).using(dtype="bfloat16"),
        Case("bfloat16, int8 input", for_int8(9, 20), int8(11, 20), quantize_input=True).using(
            dtype="bfloat16"
        ),
        Case("float16", normal(9, 20), int8(11, 20), normal(11)).using(dtype="float16"),
        Case("hardware tiles", normal(130, 160), _int4(130, 160)).using(max_tile=128),
        Case("default tiles", normal(3, 1536), int8(576, 1536)).using(max_tile=None),
        Case("int8, one row, even outputs", normal(1, 20), int8(22, 20), normal(22)),
        Case("int8, one row, no outputs", normal(1, 5), int8(0, 5)),
        Case("int8, one row, bfloat16", normal(1, 20), int8(12, 20)).using(dtype="bfloat16"),
        Case("int8, one row, default tiles", normal(1, 2063), int8(34, 2063)).using(max_tile=None),
        Case("int4, one row, groups of 128", normal(1, 300), _int4(9, 300, 128), normal(9)),
        Case("int4, one row, no inputs", normal(1, 0), _int4(3, 0), normal(3)),
        Case("int4, one row, ragged groups", normal(1, 160), _int4(11, 160)).using(max_tile=64),
        Case("int4, few rows, default tiles", normal(3, 160), _int4(403, 160)).using(max_tile=None),
        Case("int4, one row, float16", normal(1, 33), _int4(8, 33)).using(dtype="float16"),
    ],
    benchmarks=[
        Case("16 x 4096 x 4096, int4", normal(16, 4096), _int4(4096, 4096)),
        Case("1 x 4096 x 4096, int8", normal(1, 4096), int8(4096, 4096)),
    ],
    large=[Case("int8 input", normal(1024, 32768), int8(4096, 32768), normal(4096), quantize_input=True)],
)
