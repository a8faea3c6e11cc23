"""Which axes of a grid run side by side, and that nobody can tell."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from tests.backends.random_kernels import assert_same_on_both

X = np.arange(24 * 16, dtype=np.float32).reshape(24, 16) % 7
TILE = pl.BlockSpec((8, 4), lambda i, j: (i, j))
ROW = pl.BlockSpec((8, 4), lambda i, j: (i, 0))
COLUMN = pl.BlockSpec((8, 4), lambda i, j: (0, j))


def parallel_axes(fn, *args):
    return [int(axis) for axis in re.findall(r"for id(\d) in parallel", zoo.source(fn, *args))]


def launch(kernel, out_spec, declared=None, **options):
    params = declared and pltpu.CompilerParams(dimension_semantics=declared)
    options |= {
        "in_specs": [TILE],
        "out_specs": out_spec,
        "scratch_shapes": [pltpu.VMEM((8, 4), jnp.float32)],
    }
    return zoo.pallas_call(kernel, X, grid=(3, 4), compiler_params=params, **options)


def copy(x, out, scratch):
    scratch[...] = x[...]
    out[...] = scratch[...]


def running_total(starts):
    def kernel(x, out, total):
        pl.when(starts(pl.program_id(0), pl.program_id(1), x))(lambda: total.set(jnp.zeros((8, 4)), ...))
        total[...] += x[...]
        out[...] = total[...]

    return kernel


def total_by_where(x, out, total):
    total[...] = jnp.where(pl.program_id(1) == 0, 0, total[...]) + x[...]
    out[...] = total[...]


def half_cleared(x, out, total):
    total[:4] = x[:4]
    total[4:] = jnp.nan_to_num(total[4:]) + 1
    out[...] = total[...]


ALONG_ROWS = running_total(lambda i, j, _: j == 0)
ALONG_ALL = running_total(lambda i, j, _: (i == 0) & (j == 0))
BY_DATA = running_total(lambda i, j, x: x[0, 0] >= 0)


@pytest.mark.parametrize(
    ("kernel", "out_spec", "expected"),
    [
        (copy, TILE, [0, 1]),
        (copy, ROW, [0]),
        (copy, COLUMN, [1]),
        (copy, pl.BlockSpec((8, 4), lambda i, j: (i, j // 2)), [0]),
        (copy, pl.BlockSpec((8, 4), lambda i, j: (2 - i, (i + j) % 4)), [0, 1]),
        (
            copy,
            pl.BlockSpec((8, 4), lambda i, j: (i + 1, j)),
            [1],
        ),  # the last is moved back onto its neighbour
        (copy, pl.BlockSpec((pl.Element(8), pl.Element(4)), lambda i, j: (8 * i, 3 * j)), [0]),
        (ALONG_ROWS, TILE, [0]),
        (total_by_where, TILE, [0]),
        (ALONG_ALL, TILE, []),
        (half_cleared, TILE, []),
        (BY_DATA, TILE, []),
    ],
)
def test_what_is_proved(kernel, out_spec, expected):
    call = launch(kernel, out_spec)
    assert parallel_axes(call, X) == expected
    assert_same_on_both(call, X)


@pytest.mark.filterwarnings("error")
def test_a_declaration_settles_what_cannot_be_proved():
    call = launch(BY_DATA, TILE, ("parallel", "parallel"))
    assert parallel_axes(call, X) == [0, 1]
    assert_same_on_both(call, X)


@pytest.mark.parametrize(
    ("kernel", "out_spec", "options", "words"),
    [
        (copy, ROW, {}, "its steps share a block of out"),
        (ALONG_ROWS, TILE, {}, "the scratch total carries a value"),
        (
            copy,
            pl.BlockSpec((8, 4), lambda i, j: (i, 3 - j)),
            {"input_output_aliases": {0: 0}},
            "its steps read blocks of x",
        ),
    ],
)
def test_a_false_declaration_runs_in_order_with_a_warning(kernel, out_spec, options, words):
    call = launch(kernel, out_spec, ("parallel", "parallel"), **options)
    with pytest.warns(
        UserWarning, match=f'Grid axis 1 of {kernel.__name__} is declared "parallel", but {words}'
    ):
        assert_same_on_both(call, X)
    with warnings.catch_warnings(action="ignore"):
        assert parallel_axes(call, X) == [0]


@pytest.mark.filterwarnings("error")
def test_the_axis_of_vmap_is_parallel():
    call = jax.vmap(launch(ALONG_ALL, TILE))
    assert parallel_axes(call, np.stack([X, 2 * X])) == [0]
    assert_same_on_both(call, np.stack([X, 2 * X]))


@pytest.mark.parametrize("steps", [-1, 0, 2])
def test_a_traced_axis(steps):
    def call(x, steps):
        params = pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary"))
        options = {"in_specs": [TILE], "out_specs": TILE, "compiler_params": params}
        return zoo.pallas_call(lambda x, out: out.set(x[...], ...), x, grid=(steps, steps + 1), **options)(x)

    assert parallel_axes(call, X, jnp.int32(steps)) == [0]
    assert_same_on_both(jax.jit(call), X, steps)


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    def loss(x, weight):
        heads = zoo.layer_norm(zoo.linear(x, weight), (64,)).reshape(2, -1, 64)
        return zoo.sum(zoo.scaled_dot_product_attention(heads, heads, heads, is_causal=True))

    random, results = np.random.default_rng(0), []
    arrays = [random.standard_normal((n, 200), np.float32) for n in (1100, 64)]
    for threads in ("1", "2", "7"):
        monkeypatch.setenv("ZOO_NUM_THREADS", threads)
        jax.clear_caches()
        results.append([np.asarray(x).tobytes() for x in jax.jit(jax.grad(loss, (0, 1)))(*arrays)])
    assert results[0] == results[1] == results[2]


def test_helpers_that_stay_awake_lose_no_task_of_any_caller():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + 1

    x, rows = jnp.zeros((64, 4096)), pl.BlockSpec((4, 4096), lambda i: (i, 0))
    add_one = zoo.pallas_call(kernel, x, grid=16, in_specs=[rows], out_specs=rows)
    count_on = jax.jit(lambda start: jax.lax.fori_loop(0, 2000, lambda _, x: add_one(x), x + start))
    with ThreadPoolExecutor(3) as callers:
        for start, result in enumerate(callers.map(lambda n: np.asarray(count_on(n)), range(6))):
            np.testing.assert_array_equal(result, start + 2000)


@pytest.mark.parametrize("rows", [1, 4096])
def test_every_thread_treats_subnormal_numbers_as_xla_does(rows):
    def kernel(x, out):
        out[...] = x[...] * 1e-20

    spec, x = pl.BlockSpec((1, 1024), lambda i: (i, 0)), jnp.full((rows, 1024), 1e-20)
    assert_same_on_both(zoo.pallas_call(kernel, x, grid=rows, in_specs=[spec], out_specs=spec), x)


IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
ALL_PARALLEL = pltpu.CompilerParams(dimension_semantics=("parallel",))


def test_a_masked_store_leaves_the_other_elements_to_other_threads():
    def kernel(out):
        pltpu.store(out, jnp.ones(4096), mask=jnp.arange(4096) == pl.program_id(0))

    call = zoo.pallas_call(kernel, jnp.zeros(4096), grid=4096, out_specs=IN_HBM, compiler_params=ALL_PARALLEL)
    assert parallel_axes(call) == [0]
    np.testing.assert_array_equal(call(), 1)


def test_vmap_does_not_share_out_an_array_that_all_its_steps_store_to():
    def kernel(x, room, out):
        room[...] = 2 * x[...]
        out[...] = room[...] + 1

    call = jax.vmap(zoo.pallas_call(kernel, X[0], in_specs=[pl.BlockSpec(), IN_HBM]), (0, None))
    assert parallel_axes(call, X, X[0]) == []
    np.testing.assert_array_equal(call(X, X[0]), 2 * X + 1)


@pytest.mark.filterwarnings("error")
def test_a_kernel_may_divide_an_aliased_array_by_hand():
    def kernel(x, out):
        out[pl.program_id(0)] = x[pl.program_id(0)] + 1

    options = {"in_specs": [IN_HBM], "out_specs": IN_HBM, "input_output_aliases": {0: 0}}
    call = zoo.pallas_call(kernel, X, grid=len(X), compiler_params=ALL_PARALLEL, **options)
    assert parallel_axes(call, X) == [0]
    np.testing.assert_array_equal(call(X), X + 1)
