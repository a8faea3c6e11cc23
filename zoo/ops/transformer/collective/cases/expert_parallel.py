import numpy as np

from zoo.core.cases import DEVICE_AXIS, Case, Cases, Input, exactly, normal


def _case(
    name: str, devices: int, rows: int, k: int, n: int, experts: int, sizes: list[list[int]] | None = None
) -> Case:
    """Each device has `rows` rows and `experts` experts. Without `sizes`, rows choose experts at random."""
    count = devices * experts
    routed = Input(
        (devices, count), lambda rng: rng.multinomial(rows, np.ones(count) / count, devices), "int32"
    )
    arrays = normal(devices, rows, k), normal(devices, experts, k, n), exactly(sizes) if sizes else routed
    return Case(name, *arrays, DEVICE_AXIS).using(devices=devices)


ALL_TO_ALL_RAGGED_DOT = Cases(
    checks=[
        _case("uneven groups", 2, 11, 5, 3, 2, [[3, 0, 6, 2], [1, 9, 0, 1]]),
        _case("ragged on every axis", 4, 19, 11, 13, 2),
        _case("one device", 1, 11, 9, 10, 3),
        _case("three devices", 3, 10, 5, 4, 2),
        _case("one expert on each device", 4, 9, 5, 4, 1),
        _case("more experts than rows", 2, 3, 5, 4, 8),
        _case("every row to one expert", 2, 17, 5, 4, 2, [[0, 0, 0, 17], [0, 0, 0, 17]]),
        _case("every row stays", 2, 9, 5, 4, 2, [[4, 5, 0, 0], [0, 0, 8, 1]]),
        _case("every row leaves", 2, 9, 5, 4, 2, [[0, 0, 8, 1], [4, 5, 0, 0]]),
        _case("rows past the last group", 2, 12, 5, 4, 2, [[1, 2, 0, 3], [0, 0, 0, 0]]),
        _case("groups past the last row", 2, 9, 5, 4, 2, [[5, 2, 6, 3], [20, 1, 1, 1]]),
        _case("whole tiles", 2, 16, 8, 8, 1, [[8, 8], [16, 0]]),
        _case("one short of a tile", 2, 7, 7, 7, 2),
        _case("one over a tile", 2, 9, 9, 9, 2),
        _case("one element", 2, 1, 1, 1, 1),
        _case("no rows", 2, 0, 5, 4, 2),
        _case("nothing to sum", 2, 4, 0, 3, 2),
        _case("no columns", 2, 4, 5, 0, 2),
        _case("bfloat16", 4, 19, 11, 13, 2).using(dtype="bfloat16"),
        _case("float16", 2, 19, 11, 13, 2).using(dtype="float16"),
        _case("hardware tiles", 2, 300, 130, 129, 2).using(max_tile=128),
        _case("default tiles", 2, 200, 64, 96, 4).using(max_tile=None),
    ],
    benchmarks=[_case("4 devices, 2048 rows, 8 experts, 512 to 1024", 4, 512, 512, 1024, 2)],
)
