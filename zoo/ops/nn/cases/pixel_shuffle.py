import numpy as np

from zoo.core.cases import Case, Cases, exactly, normal

PIXEL_SHUFFLE = Cases(
    checks=[
        Case("ragged", normal(1, 4, 9, 11), 2),
        Case("whole tiles", normal(2, 16, 8, 16), 2),
        Case("one over a tile", normal(1, 36, 9, 9), 2),
        Case("factor of 1", normal(2, 3, 5, 9), 1),
        Case("factor of 3", normal(2, 18, 5, 11), 3),
        Case("factor of 4", normal(1, 48, 3, 5), upscale_factor=4),
        Case("factor larger than a tile", normal(1, 81, 2, 3), 9),
        Case("one pixel", normal(1, 4, 1, 1), 2),
        Case("one column", normal(1, 8, 19, 1), 2),
        Case("unbatched", normal(8, 5, 9), 2),
        Case("two batch axes", normal(2, 3, 4, 3, 5), 2),
        Case("no images", normal(0, 4, 3, 3), 2).using(grad=False),
        Case("no rows", normal(1, 4, 0, 3), 2).using(grad=False),
        Case("channels last", normal(2, 5, 9, 36), 2, layout="NHWC"),
        Case("channels last, factor of 3", normal(5, 11, 27), 3, layout="NHWC"),
        Case(
            "infinities and NaN",
            exactly([[[np.nan, 1.0]], [[2.0, np.inf]], [[-np.inf, 3.0]], [[4.0, 5.0]]]),
            2,
        ),
        Case("bfloat16", normal(1, 8, 9, 11), 2).using(dtype="bfloat16"),
        Case("float16", normal(1, 9, 9, 11), 3).using(dtype="float16"),
        Case("hardware tiles", normal(1, 4, 130, 131), 2).using(max_tile=128),
        Case("default tiles", normal(1, 8, 67, 301), 2).using(max_tile=None),
    ],
    benchmarks=[Case("8 x 256 x 128 x 128, factor 2", normal(8, 256, 128, 128), 2)],
    large=[Case("2001 x 2001, channels last, factor 3", normal(1, 2001, 2001, 27), 3, layout="NHWC")],
)

PIXEL_UNSHUFFLE = Cases(
    checks=[
        Case("ragged", normal(1, 1, 18, 22), 2),
        Case("whole tiles", normal(2, 4, 16, 32), 2),
        Case("one over a tile", normal(1, 9, 18, 18), 2),
        Case("factor of 1", normal(2, 3, 5, 9), 1),
        Case("factor of 3", normal(2, 2, 15, 33), 3),
        Case("factor of 4", normal(1, 3, 12, 20), downscale_factor=4),
        Case("factor larger than a tile", normal(1, 1, 18, 27), 9),
        Case("one square", normal(1, 1, 2, 2), 2),
        Case("one column of squares", normal(1, 2, 38, 2), 2),
        Case("unbatched", normal(2, 10, 18), 2),
        Case("two batch axes", normal(2, 3, 1, 6, 10), 2),
        Case("channels last", normal(2, 10, 18, 9), 2, layout="NHWC"),
        Case("channels last, factor of 3", normal(15, 33, 3), 3, layout="NHWC"),
        Case("no images", normal(0, 1, 6, 6), 2).using(grad=False),
        Case("no rows", normal(1, 1, 0, 6), 2).using(grad=False),
        Case("infinities and NaN", exactly([[[np.nan, 1.0, 2.0, np.inf], [-np.inf, 3.0, 4.0, 5.0]]]), 2),
        Case("bfloat16", normal(1, 2, 18, 22), 2).using(dtype="bfloat16"),
        Case("float16", normal(1, 1, 27, 33), 3).using(dtype="float16"),
        Case("hardware tiles", normal(1, 1, 260, 262), 2).using(max_tile=128),
        Case("default tiles", normal(1, 2, 134, 602), 2).using(max_tile=None),
    ],
    benchmarks=[Case("8 x 64 x 256 x 256, factor 2", normal(8, 64, 256, 256), 2)],
    large=[Case("6003 x 6003, channels last, factor 3", normal(1, 6003, 6003, 3), 3, layout="NHWC")],
)
