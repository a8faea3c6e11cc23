"""Each operator's declared count of arithmetic operations, against a count that was made another way."""

import math

import pytest

import zoo
from zoo.core.registry import operators

# Where a kernel does more than the formula needs, or where `zoo.explain` skips comparisons or cannot know
# which tiles will run. From the shapes of a benchmark's arrays to the count, by the formula.
N = math.prod
BY_FORMULA = {
    # Only copies.
    **dict.fromkeys(["embedding", "moe_dispatch", "write_pages"], lambda *_: 0),
    **dict.fromkeys(["pixel_shuffle", "pixel_unshuffle"], lambda *_: 0),
    # Each element is compared or added once.
    **dict.fromkeys(["relu", "amax", "cumsum", "topk", "adaptive_avg_pool2d", "adaptive_max_pool2d"], N),
    "max_pool1d": N,  # windows that do not overlap
    "max_pool3d": N,
    "max_pool2d": lambda x: N(x) // 2**2 * 3**2,  # 3 × 3 windows at stride 2
    "leaky_relu": lambda x: 2 * N(x),  # compare, multiply
    "dropout": lambda x, key: 2 * N(x),
    "elu": lambda x: 4 * N(x),  # compare, exp, subtract, multiply
    "sigmoid": lambda x: 4 * N(x),  # negate, exp, add, divide
    "silu": lambda x: 5 * N(x),
    "swiglu": lambda gate, up: 6 * N(gate),
    "rms_norm": lambda x, w: 4 * N(x),  # square, sum, and two multiplications
    "add_rms_norm": lambda x, residual, w: 5 * N(x),
    "quantize": lambda x: 4 * N(x),  # magnitude, maximum, divide, round
    "moe_route": lambda logits: 8 * N(logits),  # one pass for each of the 8 choices
    # A multiplication and an addition for each pair of a row and a weight that it meets.
    "quantized_linear": lambda x, *weight: 2 * x[0] * 4096 * 4096,
    "ragged_dot": lambda lhs, rhs, sizes: 2 * lhs[0] * N(rhs[1:]),
    "all_to_all_ragged_dot": lambda lhs, rhs, sizes: 2 * N(lhs[:2]) * N(rhs[2:]),
    "moe": lambda x, router, *experts: 2 * x[0] * (N(router) + 2 * sum(N(w[1:]) for w in experts)),
    # For each token and element of the state: decay 1, write 2 and read 2, and with beta another read.
    "linear_attention": lambda q, k, v, *more: N(k) * v[-1] * (7 if len(more) > 1 else 5),
    "ring_attention": lambda q, k, v: 2 * 8 * (2048 * 2049 // 2) * (64 + 64),  # 8 causal heads
}


@pytest.mark.parametrize("op", operators(), ids=lambda op: op.name)
def test_the_declared_count(op):
    for case in op.cases.benchmarks:
        shapes = case.shapes()
        declared = case.fill(op.flops)(*shapes)
        if op.name in BY_FORMULA:
            assert declared == BY_FORMULA[op.name](*(x.shape for x in shapes)), case.name
        else:  # the kernels also work on padding, and on what a mask hides
            assert 1 <= zoo.explain(case.bind(op.fn), *shapes).flops / declared < 1.3, case.name
