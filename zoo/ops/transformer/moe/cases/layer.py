import math

from zoo.core.cases import Case, Cases, Input, exactly, integers, normal

ROUTE = Cases(
    checks=[
        Case("ragged on both axes", normal(9, 10), 2),
        Case("not normalized", normal(11, 10), 3, normalize=False),
        Case("whole tiles", normal(16, 8), 2),
        Case("one short of a tile", normal(7, 7), 2),
        Case("one expert", normal(5, 1), 1),
        Case("one choice", normal(11, 4), 1),
        Case("one choice, not normalized", normal(11, 4), 1, normalize=False),
        Case("every expert chosen", normal(5, 4), 4),
        Case("more choices than a tile", normal(3, 19), 9),
        Case("one token", normal(1, 10), 2),
        Case("unbatched", normal(10), 2),
        Case("three axes", normal(3, 5, 4), 2),
        Case("no tokens", normal(0, 4), 2),
        Case("ties", exactly([[1.0, 1.0, 1.0, 1.0], [0.0, 2.0, 2.0, 2.0]]), 2),
        Case("all to one expert", exactly([[0.0, 9.0, 1.0]] * 9), 1, normalize=False),
        Case("experts ruled out", exactly([[-math.inf, 0.0, 1.0], [2.0, -math.inf, -math.inf]]), 2),
        Case("probabilities that underflow", exactly([[-300.0, 0.0, -200.0, -400.0]]), 2),
        Case("large logits", normal(9, 5, mean=1e4), 2),
        Case("large logits, not normalized", normal(9, 5, mean=1e4), 2, normalize=False),
        Case("bfloat16", normal(11, 10), 2).using(dtype="bfloat16"),
        Case("float16", normal(11, 10), 2, normalize=False).using(dtype="float16"),
        Case("hardware tiles", normal(130, 129), 8).using(max_tile=128),
        Case("default tiles", normal(1500, 8), 2).using(max_tile=None),
    ],
    benchmarks=[Case("2048 tokens, 8 of 64 experts", normal(2048, 64), 8)],
)

# A name, the shape of the tokens, their width and k.
_MOVES = [
    ("ragged on both axes", (5,), 10, 2),
    ("whole tiles", (16,), 8, 2),
    ("one short of a tile", (7,), 7, 1),
    ("one over a tile", (9,), 9, 1),
    ("one element", (1,), 1, 1),
    ("one token", (1,), 19, 3),
    ("one column", (11,), 1, 2),
    ("more choices than a tile", (3,), 5, 9),
    ("unbatched", (), 10, 2),
    ("three axes", (3, 4), 5, 2),
    ("no tokens", (0,), 5, 2),
    ("no choices", (3,), 5, 0),
    ("empty rows", (3,), 0, 2),
]


def _dispatch(name: str, tokens: tuple[int, ...], width: int, k: int, experts: int = 4) -> Case:
    return Case(name, normal(*tokens, width), integers(*tokens, k, high=experts), experts)


DISPATCH = Cases(
    checks=[
        *(_dispatch(*move) for move in _MOVES),
        _dispatch("one expert", (9,), 5, 1, experts=1),
        _dispatch("more experts than tokens", (3,), 5, 2, experts=40),
        Case("all to the last expert", normal(9, 5), exactly([[3]] * 9), 4),
        Case("an expert chosen twice", normal(2, 5), exactly([[1, 1], [0, 1]]), 2),
        Case("padding", normal(11, 5), integers(11, 2, low=-1, high=2), 3),
        Case("only padding", normal(3, 5), exactly([[-1]] * 3), 2),
        _dispatch("bfloat16", (11,), 19, 3).using(dtype="bfloat16"),
        _dispatch("float16", (11,), 19, 3).using(dtype="float16"),
        _dispatch("hardware tiles", (130,), 257, 2).using(max_tile=128),
        _dispatch("default tiles", (301,), 576, 2, experts=8).using(max_tile=None),
    ],
    benchmarks=[_dispatch("2048 tokens of 1024, 2 of 8 experts", (2048,), 1024, 2, experts=8)],
)


def _combine(name: str, tokens: tuple[int, ...], width: int, k: int, spare: int = 0) -> Case:
    shape, rows = (*tokens, k), math.prod(tokens) * k + spare
    slots = Input(shape, lambda rng: rng.permutation(rows)[: rows - spare].reshape(shape), "int32")
    return Case(name, normal(rows, width), slots, normal(*shape))


COMBINE = Cases(
    checks=[
        *(_combine(*move) for move in _MOVES),
        _combine("rows that nobody takes", (5,), 9, 2, spare=13),
        Case("rows that are shared", normal(9, 5), integers(7, 2, high=9), normal(7, 2)),
        Case("weights of zero", normal(4, 5), exactly([[3, 0], [1, 2]]), exactly([[0.0, 1.0], [0.0, 0.0]])),
        Case("large rows", normal(4, 5, std=1e3), exactly([[3, 0], [1, 2]]), normal(2, 2)),
        _combine("bfloat16", (11,), 19, 3).using(dtype="bfloat16"),
        _combine("float16", (11,), 19, 3).using(dtype="float16"),
        _combine("hardware tiles", (130,), 257, 2).using(max_tile=128),
        _combine("default tiles", (301,), 576, 2).using(max_tile=None),
    ],
    benchmarks=[_combine("2048 tokens of 1024, 2 experts each", (2048,), 1024, 2)],
)


def _layer(
    name: str, shape: tuple[int, ...], hidden: int, experts: int, k: int, router: float = 1.0, **options: bool
) -> Case:
    width = shape[-1]
    into, out_of = max(width, 1) ** -0.5, max(hidden, 1) ** -0.5
    return Case(
        name,
        normal(*shape),
        normal(width, experts, std=router * into),
        *[normal(experts, width, hidden, std=into)] * 2,
        normal(experts, hidden, width, std=out_of),
        k,
        **options,
    )


# Each of these compiles some twenty kernels, whose own cases try the edges of tiles. So most take one tile.
MOE = Cases(
    checks=[
        _layer("rows across a tile edge", (5, 6), 7, 3, 2),
        _layer("ragged on every axis", (11, 10), 13, 9, 2),
        _layer("whole tiles", (8, 8), 16, 8, 2),
        _layer("not normalized", (4, 6), 7, 4, 2, normalize=False),
        _layer("one choice", (7, 6), 7, 3, 1),
        _layer("one choice, not normalized", (7, 6), 7, 3, 1, normalize=False),
        _layer("one expert", (7, 6), 7, 1, 1),
        _layer("every expert chosen", (2, 6), 7, 4, 4),
        _layer("one token", (1, 6), 7, 8, 2),
        _layer("unbatched", (6,), 7, 4, 2),
        _layer("three axes", (2, 2, 6), 7, 4, 2),
        _layer("one hidden unit", (4, 6), 1, 3, 2),
        _layer("width one", (4, 1), 7, 3, 2),
        _layer("no tokens", (0, 6), 7, 3, 2),
        _layer("no hidden units", (4, 6), 0, 3, 2),
        _layer("all to the same experts", (4, 6), 7, 4, 2, router=0.0),
        _layer("a sure router", (4, 6), 7, 4, 2, router=4.0),
        _layer("bfloat16", (7, 8), 8, 4, 2).using(dtype="bfloat16"),
        _layer("float16", (7, 8), 8, 4, 2).using(dtype="float16"),
        _layer("hardware tiles", (130, 129), 140, 3, 2).using(max_tile=128),
        _layer("default tiles", (3, 50, 64), 96, 8, 2).using(max_tile=None),
    ],
    benchmarks=[_layer("1024 tokens, 512 to 1024, 2 of 8 experts", (1024, 512), 1024, 8, 2)],
)
