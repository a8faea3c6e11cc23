"""The public templates, which turn a user's function into an operator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from zoo.core.cases import Case, normal
from zoo.tools.compiling.compile import compile_all, plan_call


def random(*shapes, dtype="float32"):
    return Case("", *(normal(*shape) for shape in shapes)).using(dtype=dtype).arrays()


def gated(x, gate):
    return x * jax.nn.sigmoid(gate), x - gate


def scaled(row, x, weight):
    x = x - row.mean(x)
    return weight * x / (row.max(x) - row.min(x) + 1)


def scaled_reference(x, weight):
    x = x - x.mean(-1, keepdims=True)
    return weight * x / (x.max(-1, keepdims=True) - x.min(-1, keepdims=True) + 1)


def dense_silu(product, bias):
    return jax.nn.silu(product + bias)


@pytest.mark.parametrize("shapes", [[(11, 19), (11, 19)], [(3, 1, 9), (5, 1)], [(), (0, 3)]])
def test_elementwise(shapes):
    with zoo.config(max_tile=4):
        assert zoo.check(zoo.elementwise(gated), gated, *random(*shapes), grad=True).comparisons


def test_elementwise_takes_boolean_arrays():
    def choose(x, keep):
        return jnp.where(keep, x, 0)

    assert zoo.check(
        zoo.elementwise(choose), choose, *random((3, 5)), np.arange(5) > 2, grad=True
    ).comparisons


@pytest.mark.slow
@pytest.mark.parametrize("max_tile", [None, 8])
def test_rowwise_with_short_and_long_rows(max_tile):
    with zoo.config(max_tile=max_tile):
        assert zoo.check(
            zoo.rowwise(scaled), scaled_reference, *random((2, 5, 19), (19,)), grad=True
        ).comparisons


@pytest.mark.slow
@pytest.mark.parametrize("max_tile", [None, 8])
def test_rowwise_with_one_value_for_each_row(max_tile):
    length = zoo.rowwise(lambda row, x: jnp.sqrt(row.sum(x * x)))
    with zoo.config(max_tile=max_tile):
        report = zoo.check(
            length, lambda x: jnp.linalg.norm(x, axis=-1, keepdims=True), *random((5, 19)), grad=True
        )
    assert report.comparisons[0].got.shape == (5, 1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gemm_fuses_bias_and_activation_into_one_launch(dtype):
    fused, arrays = zoo.gemm(dense_silu), random((2, 11, 19), (19, 13), (13,), dtype=dtype)
    with zoo.config(max_tile=8):
        zoo.check(fused, lambda a, b, bias: dense_silu(a @ b, bias), *arrays, grad=True)
    assert [launch.name for launch in zoo.explain(fused, *arrays).launches] == ["dense_silu"]


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["v5e", "h100"])
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (zoo.elementwise(gated), [(1000, 700), (700,)]),
        (zoo.rowwise(scaled), [(1000, 700), (700,)]),
        (zoo.gemm(dense_silu), [(1000, 700), (700, 900), (900,)]),
    ],
    ids=["elementwise", "rowwise", "gemm"],
)
def test_lowers_for_accelerators(fn, shapes, chip):
    case = Case("", *(normal(*shape) for shape in shapes))
    (build,) = compile_all(plan_call(fn, case, [chip]), {})
    assert build.error is None


def test_bad_functions_and_arguments_are_refused():
    x = jnp.ones((3, 4))
    with pytest.raises(ValueError, match="must not slice or reduce"):
        zoo.elementwise(lambda x: x.sum(-1))(x)
    with pytest.raises(ValueError, match="must not slice or reduce"):
        zoo.elementwise(lambda x: x - x.max())(x)
    with pytest.raises(ValueError, match="must not slice or reduce"):
        zoo.rowwise(lambda row, x: x / x.sum(-1, keepdims=True))(x)
    with pytest.raises(ValueError, match="must broadcast"):
        zoo.elementwise(gated)(x, jnp.ones(3))
    with pytest.raises(ValueError, match="extra 0 must broadcast"):
        zoo.gemm(dense_silu)(x, x.T, jnp.ones(4))


def test_an_operator_belongs_to_the_module_of_its_function():
    """The registry tells two plug-ins with one name apart by this."""
    assert zoo.elementwise(lambda x: x).__module__ == __name__
