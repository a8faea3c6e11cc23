"""The mixture-of-experts operators: known values, what a ragged dot visits, and bad arguments."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from zoo.core.cases import Case, exactly, normal
from zoo.core.registry import find
from zoo.core.target import emulated
from zoo.ops.transformer.moe import ragged_dot
from zoo.tools.verify import check_case

NAN = np.nan


def ones(*shape):
    return np.ones(shape, np.float32)


def ints(values):
    return np.array(values, np.int32)


def with_gradients(lhs, rhs, sizes):
    """A ragged dot with traced sizes, and the gradients of its sum."""

    def run(lhs, rhs, sizes):
        y, pull_back = jax.vjp(lambda lhs, rhs: zoo.ragged_dot(lhs, rhs, sizes), lhs, rhs)
        return y, *pull_back(jnp.ones_like(y))

    with zoo.config(max_tile=8), emulated("cpu").pinned():
        return jax.jit(run)(lhs, rhs, ints(sizes))


def test_empty_experts_get_a_gradient_of_zero():
    _, _, d_rhs = with_gradients(ones(8, 1), ones(4, 1, 1), [3, 0, 5, 0])
    np.testing.assert_array_equal(d_rhs.ravel(), [3, 0, 5, 0])


def test_rows_past_the_last_group_are_zero_whatever_they_hold():
    lhs = ones(16, 1)
    lhs[11:] = NAN
    y, d_lhs, d_rhs = with_gradients(lhs, ones(2, 1, 1), [5, 6])
    np.testing.assert_array_equal(y.ravel(), [1] * 11 + [0] * 5)
    np.testing.assert_array_equal(d_lhs.ravel(), [1] * 11 + [0] * 5)
    np.testing.assert_array_equal(d_rhs.ravel(), [5, 6])


def test_nan_stays_in_its_group():
    lhs, rhs = ones(4, 1), ones(3, 1, 1)
    lhs[1] = rhs[1] = NAN
    y, d_lhs, d_rhs = with_gradients(lhs, rhs, [1, 2, 1])
    np.testing.assert_array_equal([y.ravel(), d_lhs.ravel()], [[1, NAN, NAN, 1]] * 2)
    np.testing.assert_array_equal(d_rhs.ravel(), [1, NAN, 1])


def test_bad_traced_sizes_stay_inside_the_rows():
    _, _, d_rhs = with_gradients(ones(10, 1), ones(4, 1, 1), [-3, 4, 2**31 - 1, 5])
    np.testing.assert_array_equal(d_rhs.ravel(), [0, 4, 6, 0])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["auto", "tpu-interpret"])
def test_a_row_tile_is_multiplied_only_for_the_groups_it_meets(target, monkeypatch, simulator):
    """With each product replaced by ones, and no row masked, a row's result counts its tile's products."""
    monkeypatch.setattr(ragged_dot, "dot", lambda x, w, **_: jnp.ones((len(x), w.shape[1]), jnp.float32))
    monkeypatch.setattr(ragged_dot, "_within", lambda *args: args[-1])
    edges = np.cumsum([0, 3, *[0] * 60, 8, 1, 12], dtype=np.int32)
    with zoo.config(target=target, max_tile=8):
        products = ragged_dot._multiply(ones(40, 1), ones(64, 1, 1), edges, transpose=False, name="count")
    np.testing.assert_array_equal(products[::8, 0], [2, 3, 1, 0, 0])


@pytest.mark.slow
def test_the_tpu_grid_grows_as_rows_plus_groups():
    def steps(groups):
        arrays = ones(1024, 8), ones(groups, 8, 8), ints([1] * groups)
        with zoo.config(max_tile=128), emulated("tpu").pinned():
            text = str(jax.make_jaxpr(jax.grad(lambda *xs: zoo.ragged_dot(*xs).sum(), (0, 1)))(*arrays))
        return [
            np.prod([int(n) for n in grid.split(",")]) for grid in re.findall(r"grid=\(([\d, ]+)\)", text)
        ]

    assert steps(groups=100) == [8 + 100 - 1] * 3


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=6)
@given(
    st.lists(st.integers(0, 12), min_size=1, max_size=6),
    st.integers(0, 10),
    st.integers(1, 20),
    st.integers(1, 20),
)
def test_ragged_dot_of_any_shape(sizes, spare, depth, cols):
    case = Case("drawn", normal(sum(sizes) + spare, depth), normal(len(sizes), depth, cols), exactly(sizes))
    assert check_case(find("ragged_dot"), case).comparisons


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["empty groups at a tile edge", "whole tiles past the last group", "every group empty"]
)
def test_the_tpu_walk_stores_zeros_where_there_is_no_work(name, simulator):
    op = find("ragged_dot")
    with zoo.config(target="tpu-interpret"):
        assert check_case(op, next(case for case in op.cases.checks if case.name == name)).comparisons


@pytest.mark.slow
def test_balance_loss_is_one_when_even_and_the_number_of_experts_when_collapsed():
    assert zoo.moe_route(100 * np.eye(4, dtype=np.float32), 1).balance_loss == 1
    assert zoo.moe_route(100 * np.eye(4, dtype=np.float32)[[2] * 4], 1).balance_loss == 4


@pytest.mark.slow
def test_a_choice_of_no_expert_adds_nothing():
    def layer(x, experts):
        rows, group_sizes, slots = zoo.moe_dispatch(x, experts, 2)
        results = zoo.ragged_dot(rows, np.float32([[[10]], [[100]]]), group_sizes)
        return zoo.moe_combine(results, slots, ones(3, 2))

    y = jax.jit(layer)(np.float32([[1], [2], [3]]), ints([[1, 0], [-1, 1], [7, -1]]))
    np.testing.assert_array_equal(y.ravel(), [110, 200, 0])


@pytest.mark.slow
def test_a_float32_router_and_weights_keep_their_type_beside_bfloat16():
    x, experts = ones(3, 2).astype(jnp.bfloat16), ones(4, 2, 2).astype(jnp.bfloat16)
    loss = lambda *arrays: zoo.moe(*arrays, k=2)[0].sum()  # noqa: E731
    y, gradients = jax.eval_shape(jax.value_and_grad(loss, range(5)), x, ones(2, 4), *[experts] * 3)
    assert [a.dtype.name for a in (y, *gradients)] == ["bfloat16"] * 2 + ["float32"] + ["bfloat16"] * 3


EXPERTS = ones(4, 2, 3), ones(4, 2, 3), ones(4, 3, 2)


@pytest.mark.parametrize(
    ("name", "args", "error", "message"),
    [
        ("ragged_dot", (ones(4, 2), ones(2, 3, 2), ints([2, 2])), ValueError, "swapaxes"),
        ("ragged_dot", (ones(4, 2), ones(2, 2, 3), ints([4])), ValueError, "one size for each matrix"),
        ("ragged_dot", (ones(4, 2), ones(2, 2, 3), ints([2, 4])), ValueError, "adds up to 6"),
        ("ragged_dot", (ones(4, 2), ones(2, 2, 3), ints([5, -1])), ValueError, "negative, but holds -1"),
        ("ragged_dot", (ones(4, 2), ones(2, 2, 3), ones(2)), TypeError, "must hold integers"),
        ("moe_route", (ones(3, 4), 5), ValueError, "at most the number of experts, 4"),
        ("moe_route", (ones(3, 4), 0), ValueError, "k must be at least 1"),
        ("moe_route", (ones(), 1), ValueError, "got a scalar"),
        ("moe_dispatch", (ones(3, 2), ints([0, 1, 1]), 2), ValueError, "For one expert a token"),
        ("moe_dispatch", (ones(1, 2), ints([[2]]), 2), ValueError, "from -1 to 1, but got 2"),
        ("moe_combine", (ones(2, 2), ints([[0, 1]]), ones(2)), ValueError, "both"),
        ("moe_combine", (ones(2, 2), ints([[0, 2]]), ones(1, 2)), ValueError, "from 0 to 1, but got 2"),
        ("moe", (ones(5, 2), ones(4, 2), *EXPERTS, 2), ValueError, r"router\.T"),
        ("moe", (ones(5, 2), ones(2, 4), *[EXPERTS[0]] * 3, 2), ValueError, r"down must be .* \(4, 3, 2\)"),
    ],
)
def test_bad_arguments(name, args, error, message):
    with pytest.raises(error, match=message):
        getattr(zoo, name)(*args)
