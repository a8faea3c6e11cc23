from zoo.core.cases import Case, Cases, exactly, integers, normal


def _case(name: str, rows: int, depth: int, cols: int, sizes: list[int], mean: float = 0.0) -> Case:
    group_sizes = exactly(sizes) if sizes else integers(0, high=1)
    return Case(name, normal(rows, depth, mean=mean), normal(len(sizes), depth, cols), group_sizes)


RAGGED_DOT = Cases(
    checks=[
        _case("groups across tile edges", 19, 9, 10, [3, 0, 8, 2]),
        _case("groups that are whole tiles", 24, 8, 8, [8, 8, 8]),
        _case("one short of a tile", 21, 7, 7, [7, 7, 7]),
        _case("one over a tile", 27, 9, 9, [9, 9, 9]),
        _case("one element", 1, 1, 1, [1]),
        _case("one group", 19, 11, 5, [19]),
        _case("one row among many groups", 1, 19, 11, [0, 0, 0, 1, 0]),
        _case("a group for each row", 10, 5, 3, [1] * 10),
        _case("a group over many tiles", 43, 5, 3, [1, 41, 1]),
        _case("empty experts", 8, 4, 4, [3, 0, 5, 0]),
        _case("empty groups first", 17, 5, 3, [0, 0, 17]),
        _case("empty groups at a tile edge", 16, 5, 3, [8, 0, 0, 8, 0]),
        _case("every group empty", 11, 5, 3, [0, 0]),
        _case("rows past the last group", 16, 5, 3, [5, 6]),
        _case("whole tiles past the last group", 35, 5, 3, [5, 3]),
        _case("no rows", 0, 5, 3, [0, 0]),
        _case("no groups", 4, 5, 3, []),
        _case("no input features", 4, 0, 3, [1, 3]),
        _case("no outputs", 4, 5, 0, [1, 3]),
        _case("large values", 11, 9, 3, [4, 7], mean=100),
        _case("bfloat16", 19, 19, 10, [3, 0, 12, 2]).using(dtype="bfloat16"),
        _case("float16", 19, 19, 10, [3, 0, 12, 2]).using(dtype="float16"),
        _case("long weight gradient", 4096, 3, 2, [4000, 96], mean=1).using(dtype="bfloat16"),
        _case("hardware tiles", 600, 130, 257, [130, 0, 1, 300, 5]).using(max_tile=128),
        _case("default tiles", 301, 96, 200, [100, 0, 57, 3, 141]).using(max_tile=None),
    ],
    benchmarks=[_case("4096 rows, 8 groups, 512 to 1024", 4096, 512, 1024, [900, 124, 700, 324] * 2)],
    large=[_case("65536 rows, 128 groups", 65536, 2048, 768, [512] * 128).using(dtype="bfloat16")],
)
