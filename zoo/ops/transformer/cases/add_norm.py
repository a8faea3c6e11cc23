from zoo.core.cases import Case, Cases, Input, exactly, normal


def _add_norm(parameters: int) -> Cases:
    """Cases for a norm that takes a weight (1), or a weight and a bias (2)."""

    def case(
        name: str,
        x: Input,
        residual: Input | None = None,
        ndim: int = 1,
        given: int = parameters,
        **options: float,
    ) -> Case:
        shape = x.shape[-ndim:]
        return Case(name, x, residual or x, shape, *[normal(*shape, mean=1)] * given, **options)

    return Cases(
        checks=[
            case("ragged long rows", normal(9, 11, mean=0.5)),
            case("rows that fit a tile", normal(19, 7)),
            case("whole tiles", normal(16, 8)),
            case("one over a tile", normal(9, 9)),
            case("one row", normal(21)),
            case("rows of one", normal(5, 1), eps=0.5),
            case("no parameters", normal(11, 7), given=0),
            case("weight alone", normal(5, 7), given=1),
            case("two normalized axes", normal(3, 4, 5), ndim=2),
            case("four axes", normal(2, 3, 2, 7)),
            case("no rows", normal(0, 5)),
            case("empty rows", normal(3, 0)),
            case("large eps", normal(5, 7), eps=0.5),
            case("values below eps", normal(5, 7, std=1e-3), eps=1e-5),
            case("a large residual", normal(5, 7), normal(5, 7, std=1e3)),
            case("a sum of zero", exactly([[1.0, -2.0, 4.0]]), exactly([[-1.0, 2.0, -4.0]]), eps=1e-2),
            case("variance cancels", exactly([[20000.0, 20000.5, 20001.0, 20001.5]] * 2), eps=1e-2),
            case("bfloat16", normal(11, 19)).using(dtype="bfloat16"),
            case("float16", normal(11, 7, std=200)).using(dtype="float16"),
            case("long weight gradient", normal(4096, 8)).using(dtype="bfloat16"),
            case("hardware tiles", normal(130, 257)).using(max_tile=128),
            case("default tiles", normal(301, 576)).using(max_tile=None),
        ],
        benchmarks=[case("16 x 512 x 768", normal(16, 512, 768))],
    )


ADD_LAYER_NORM = _add_norm(parameters=2)
ADD_RMS_NORM = _add_norm(parameters=1)
