"""A long reduction with a small result is split into parts, so that it keeps a whole processor busy."""

import math

import jax
import pytest

import zoo
from zoo.backends.gpu.translate import translate
from zoo.backends.kernel import Kernel, equations
from zoo.core import target
from zoo.core.cases import Case, exactly, integers, normal
from zoo.core.registry import find, operators
from zoo.tools.check import with_gradients
from zoo.tools.verify import check_case, of_floats


def launches(op, case):
    def call(*arrays):
        fn, floats = of_floats(case.bind(op.fn), arrays)
        return (with_gradients(fn) if case.grad else fn)(*floats.values())

    return [
        e for e in equations(jax.make_jaxpr(call)(*case.shapes()).jaxpr) if e.primitive.name == "pallas_call"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "op", [op for op in operators() if op.name not in ("cumsum", "linear_attention")], ids=lambda op: op.name
)
def test_a_launch_that_reads_16_megabytes_starts_128_programs_on_a_gpu(op):
    """The scans are left out: their steps must follow each other."""
    with target.Target("gpu").pinned():
        found = [launch for case in op.cases.benchmarks for launch in launches(op, case)]
    assert found
    for launch in found:
        if sum(x.aval.size * x.aval.dtype.itemsize for x in launch.invars) > 16e6:
            kernel = Kernel(launch.params)
            assert translate(kernel).programs >= 128, kernel.name


# Each has a prime number of steps, so that the last part is shorter than the others.
CALLS = {
    "sum": ("sum", Case("", normal(37 * 16 - 3, 5), 0)),
    "amax, over axes that lie apart": ("amax", Case("", normal(37, 3, 5), (0, 2))),
    "softmax": ("softmax", Case("", normal(2, 37 * 16 - 3, std=30), -1)),
    "log_softmax, down columns": ("log_softmax", Case("", normal(2, 37 * 16 - 3, 3), 1)),
    "masked softmax": ("softmax", Case("", normal(2, 589), -1, mask=exactly([[False] * 99 + [True] * 490]))),
    "matmul": ("matmul", Case("", normal(2, 3, 37 * 16 - 3), normal(1, 37 * 16 - 3, 5))),
    "linear": (
        "linear",
        Case("", normal(3, 37 * 16 - 3), normal(5, 37 * 16 - 3), normal(5)).using(dtype="bfloat16"),
    ),
    "conv2d": ("conv2d", Case("", normal(37, 2, 3, 5), normal(3, 2, 2, 2), normal(3))),
    "depthwise conv2d": ("conv2d", Case("", normal(37, 2, 3, 5), normal(2, 1, 2, 2), groups=2)),
    "linear_cross_entropy": (
        "linear_cross_entropy",
        Case("", normal(3, 4), normal(589, 4), integers(3, high=589)),
    ),
}


@pytest.fixture
def eager_to_split(monkeypatch):
    """Even a small sum is split, into about 6 parts."""
    for name, rules in target.RULES.items():
        monkeypatch.setitem(target.RULES, name, rules._replace(least_work=1, programs=5, products=5))
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize("where", ["native", pytest.param("gpu-interpret", marks=pytest.mark.triton)])
@pytest.mark.parametrize(("name", "case"), CALLS.values(), ids=CALLS)
def test_parts_add_up_to_the_whole(name, case, where, eager_to_split, monkeypatch):
    made, parts = [], target.Target.parts
    monkeypatch.setattr(target.Target, "parts", lambda *a, **k: made.append(parts(*a, **k)) or made[-1])
    with zoo.config(target=where):
        assert check_case(find(name), case.using(max_tile=16)).comparisons
    assert any(p.count > 1 and p.total % p.steps for p in made)


def test_a_small_sum_is_one_launch_and_a_large_one_two():
    def grids(rows):
        x = jax.ShapeDtypeStruct((rows, 768), "float32")
        return [math.prod(launch.grid[:-1]) for launch in zoo.explain(lambda x: zoo.sum(x, 0), x).launches]

    assert (grids(256), grids(42 * 1024)) == ([1], [32, 1])
