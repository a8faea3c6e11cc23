"""sum, mean, amax, logsumexp, cumsum and topk, beyond the registry's cases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_array_equal

import zoo
from zoo.core.cases import Case, normal
from zoo.core.registry import find
from zoo.core.target import current_target
from zoo.tools.verify import check_case


@pytest.fixture(autouse=True)
def _small_tiles():
    with zoo.config(max_tile=4), current_target().pinned():
        yield


def test_a_bfloat16_sum_does_not_stall_at_256():
    ones = jnp.ones(1024, jnp.bfloat16)
    with zoo.config(max_tile=1):
        assert zoo.sum(ones) == 1024
        assert zoo.cumsum(ones, 0)[-1] == 1024


def test_a_float16_mean_survives_a_sum_that_float16_cannot_hold():
    assert zoo.mean(jnp.full(9, 60000, jnp.float16)) == 60000


def test_dtype_converts_the_input_first():
    total = zoo.sum(jnp.array([True, False, True]), dtype=jnp.bfloat16)
    assert total.dtype == jnp.bfloat16 and total == 2
    assert_array_equal(zoo.cumsum(jnp.array([256, 1], jnp.bfloat16), 0, dtype=jnp.float32), [256, 257])


def test_amax_shares_the_gradient_among_ties_and_passes_nan_on():
    x = jnp.array([[1, 2, 2, 2, 0, 2], [1, nan, nan, 2, 0, 3]])
    y, pull_back = jax.vjp(lambda x: zoo.amax(x, 1), x)
    assert_array_equal(y, [2, nan])
    assert_array_equal(pull_back(jnp.ones(2))[0], [[0, 0.25, 0.25, 0.25, 0, 0.25], [nan] * 6])


def test_logsumexp_of_infinite_rows():
    x = jnp.array([[-inf, -inf, -inf], [100, inf, -inf], [-inf, 3, -inf]])
    y, pull_back = jax.vjp(lambda x: zoo.logsumexp(x, 1), x)
    assert_array_equal(y, [-inf, inf, 3])
    assert_array_equal(pull_back(jnp.ones(3))[0], [[nan, nan, nan], [0, nan, 0], [0, 1, 0]])


def test_cumsum_keeps_infinities_from_the_elements_before_them():
    x = jnp.array([1, 2, inf, 1, 1, 1, -inf, 1, 1])
    y, pull_back = jax.vjp(lambda x: zoo.cumsum(x, 0), x)
    assert_array_equal(y, [1, 3, inf, inf, inf, inf, nan, nan, nan])
    assert_array_equal(pull_back(x)[0], [nan, nan, nan, -inf, -inf, -inf, -inf, 2, 1])


def test_topk_puts_nan_first_and_ties_in_order():
    best = zoo.topk(jnp.array([2, -inf, nan, 2, inf, 2, -inf]), 6)
    assert_array_equal(best.values, [nan, inf, 2, 2, 2, -inf])
    assert_array_equal(best.indices, [2, 4, 0, 3, 5, 1])


def test_topk_program_does_not_grow_with_k():
    def reductions(k):
        return str(jax.make_jaxpr(lambda x: zoo.topk(x, k))(jnp.zeros(4096))).count("reduce_max")

    assert 0 < reductions(4096) == reductions(8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: zoo.sum(x, 2), ValueError, "dim must be from -2 to 1"),
        (lambda x: zoo.sum(x, (1, -1)), ValueError, "at most once"),
        (lambda x: zoo.sum(x, 0, axis=0), TypeError, "Pass one"),
        (lambda x: zoo.sum(x.astype(int)), TypeError, "must be float32"),
        (lambda x: zoo.sum(x, dtype=jnp.int32), ValueError, "dtype must be one of"),
        (lambda x: zoo.mean(x, 1.0), TypeError, "whole number"),
        (lambda x: zoo.mean(x, 0, "yes"), TypeError, "keepdim"),
        (lambda x: zoo.amax(x[:0], 0), ValueError, "at least one element"),
        (lambda x: zoo.logsumexp([1.0], 0), TypeError, "jnp.asarray"),
        (lambda x: zoo.cumsum(x), TypeError, "no dim"),
        (lambda x: zoo.topk(x, 4), ValueError, "k must be at most 3"),
        (lambda x: zoo.topk(x, -1), ValueError, "k must be at least 0"),
        (lambda x: jax.jit(zoo.topk)(x, 2), TypeError, "static"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3), np.float32))


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=6, database=None)
@given(st.lists(st.integers(1, 19), min_size=1, max_size=3), st.data())
def test_any_shape_and_axis(shape, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    reduction = data.draw(st.sampled_from(["sum", "mean", "amax", "logsumexp"]))
    k = data.draw(st.integers(1, shape[dim]))
    for name, args in {reduction: [dim], "cumsum": [dim], "topk": [k, dim]}.items():
        assert check_case(find(name), Case("drawn", normal(*shape, mean=1), *args)).comparisons
