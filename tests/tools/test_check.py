"""The checks can fail, and say where."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from zoo.core import tiles
from zoo.core.registry import find
from zoo.ops.transformer.attention import flash
from zoo.ops.transformer.attention.scores import Scores
from zoo.templates import gemm
from zoo.tools.tolerance import compare
from zoo.tools.verify import outcome


def doubling(wrong_at=None, grid=(3, 2)):
    def kernel(x, out):
        is_wrong = wrong_at is not None and (pl.program_id(0) == wrong_at[0]) & (
            pl.program_id(1) == wrong_at[1]
        )
        out[...] = x[...] * jnp.where(is_wrong, 3, 2)

    spec = pl.BlockSpec((4, 8), lambda i, j: (i, j))
    return zoo.pallas_call(
        kernel, jax.ShapeDtypeStruct((10, 16), jnp.float32), grid=grid, in_specs=[spec], out_specs=spec
    )


def test_a_right_kernel_gets_a_report():
    report = zoo.check(doubling(), lambda x: 2 * x, jnp.ones((10, 16)))
    assert "matches the reference" in repr(report) and "<table>" in report._repr_html_()


def test_the_wrong_tile_is_named():
    with pytest.raises(AssertionError, match=r"1 of 6 tiles[^\n]*\n +tile \(2, 1\), which is \[8:10, 8:16\]"):
        zoo.check(doubling(wrong_at=(2, 1)), lambda x: 2 * x, jnp.ones((10, 16)))


def test_a_grid_that_is_too_small_is_explained():
    with pytest.raises(AssertionError, match="never written"):
        zoo.check(doubling(grid=(2, 2)), lambda x: 2 * x, jnp.ones((10, 16)))


def test_an_index_map_that_leaves_its_array_is_caught_even_if_the_values_are_right():
    with pytest.raises(AssertionError, match=r"has no tile \(3, 0\)"):
        zoo.check(doubling(grid=(4, 2)), lambda x: 2 * x, jnp.ones((10, 16)))


def test_numpy_functions_can_be_checked():
    with pytest.raises(AssertionError, match="3 of 3 elements"):
        zoo.check(lambda x: np.asarray(x) + 1, np.exp, jnp.ones(3))


def test_a_wrong_shape_is_named():
    with pytest.raises(AssertionError, match=r"shape of the output is \(3,\)"):
        zoo.check(lambda x: x, lambda x: x[None], jnp.ones(3))


def test_a_wrong_gradient_is_caught():
    def square(x):
        return x * jax.lax.stop_gradient(x)

    zoo.check(square, jnp.square, jnp.arange(4.0))
    with pytest.raises(AssertionError, match="gradient of argument 0"):
        zoo.check(square, jnp.square, jnp.arange(4.0), grad=True)


def test_the_reference_runs_in_float64_and_options_pass_through():
    seen = []
    zoo.check(zoo.softmax, lambda x, dim: seen.append(x.dtype) or jax.nn.softmax(x, dim), np.eye(3), 0)
    assert seen == [jnp.float64]


@pytest.mark.parametrize(
    ("got", "expected"),
    [
        (np.nan, 1.0),
        (1.0, np.nan),
        (np.inf, 1.0),
        (-np.inf, np.inf),
        (1.0001, 1.0),
        (2e-9, 1e-9),
        (1e-3, 0.0),
    ],
)
def test_differences_are_not_forgiven(got, expected):
    assert compare("x", np.float32([got]), np.float64([expected])).worst > 1


def failure_of(name, case_name):
    """Check one case with fresh traces, so that a planted bug takes effect and leaves nothing behind."""
    op = find(name)
    (case,) = (case for case in op.cases.checks if case.name == case_name)
    jax.clear_caches()
    try:
        return outcome(op, case).error
    finally:
        jax.clear_caches()


@pytest.mark.slow
def test_an_unmasked_edge_is_caught(monkeypatch):
    monkeypatch.setattr(tiles.Axis, "mask", lambda self, x, *_: x)
    assert "elements are wrong" in failure_of("matmul", "ragged on every axis")


@pytest.mark.slow
def test_a_causal_mask_that_is_off_by_one_is_caught(monkeypatch):
    def off_by_one(options, *rest):
        return Scores(dataclasses.replace(options, right=1), *rest)

    monkeypatch.setattr(flash, "Scores", off_by_one)
    assert "elements are wrong" in failure_of("scaled_dot_product_attention", "whole tiles")


@pytest.mark.slow
def test_a_sum_kept_in_bfloat16_is_caught(monkeypatch):
    def rounding(*factors, **options):
        return tiles.dot(*factors, **options).astype(jnp.bfloat16)

    monkeypatch.setattr(gemm, "dot", rounding)
    monkeypatch.setattr(
        gemm, "pltpu", mock.Mock(wraps=pltpu, VMEM=lambda shape, _: pltpu.VMEM(shape, jnp.bfloat16))
    )
    assert "got 256, expected 1024" in failure_of("matmul", "1,024 small steps")
