"""Which axes become programs, and what is left inside a program's loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from numpy.testing import assert_array_equal

import zoo
from tests.backends.gpu.kernels import from_lesson, names_in, routine_of, shaped, whole_numbers
from tests.backends.random_kernels import assert_same_on_both

pytestmark = pytest.mark.triton
assert_same = functools.partial(assert_same_on_both, ours="gpu-interpret")


def test_a_sum_into_one_block_is_a_loop_over_a_variable():
    fn, x = from_lesson(11, "sum_swapped"), whole_numbers(3, 1024, 20)
    routine = routine_of(fn, x)
    (loop,) = (op for op in routine.body.ops if op.name == "for")
    assert routine.programs == 3 and not routine.workspaces
    assert not {"cond", "store"} & set(names_in(loop.bodies[0]))
    assert_same(fn, x)


@pytest.mark.parametrize("shape", [(50, 70, 40), (16 * 16, 20, 16 * 9)], ids=["ragged", "grouped"])
def test_a_matmul_has_a_program_for_each_output_tile_and_no_branch(shape):
    m, k, n = shape
    fn = functools.partial(from_lesson(14, "matmul"), tile_m=16, tile_n=16, tile_k=16)
    a, b = whole_numbers(m, k), whole_numbers(k, n, seed=1)
    routine = routine_of(fn, a, b)
    assert routine.programs == pl.cdiv(m, 16) * pl.cdiv(n, 16)
    assert not {"cond", "where"} & set(names_in(routine.body))
    with zoo.config(target="gpu-interpret"):
        assert_array_equal(fn(a, b), a @ b)


LIMITS = np.int32([-(2**31) + 99, -5, -1, 0, 1, 2, 3, 7, 8, 9, 20, 21, 22, 2**31 - 99])


def skipping(condition):
    """Each output has a bit for each step that ran."""

    def kernel(limits_ref, out_ref):
        i, k = pl.program_id(0), pl.program_id(1)
        pl.when(k == 0)(lambda: out_ref.set(jnp.zeros(1, jnp.int32)))
        pl.when(condition(i, k, limits_ref[i]))(lambda: out_ref.set(out_ref[...] + (1 << k)))

    spec = pltpu.PrefetchScalarGridSpec(
        1, grid=(len(LIMITS), 7), out_specs=pl.BlockSpec((1,), lambda i, *_: i)
    )
    return zoo.pallas_call(kernel, LIMITS, grid_spec=spec)


@pytest.mark.parametrize(
    ("condition", "is_a_bound"),
    [
        (lambda i, k, n: k <= i, True),
        (lambda i, k, n: k < n, True),
        (lambda i, k, n: 3 * k < n, True),
        (lambda i, k, n: k * 3 + 2 <= n, True),
        (lambda i, k, n: n - 3 * k > 0, True),
        (lambda i, k, n: 3 * k >= n, True),
        (lambda i, k, n: (k + 1) * 3 > n, True),
        (lambda i, k, n: (k >= i - 4) & (2 * k < n + k) & (i != 9), True),
        (lambda i, k, n: n > 0, True),
        (lambda i, k, n: n < 3 - 40 * k, True),
        (lambda i, k, n: n <= 3 - 40 * k, True),
        (lambda i, k, n: 100 * k - 300 < n, True),
        (lambda i, k, n: (k < n) & (k % 2 == 0), False),
        (lambda i, k, n: (k < 2) | (k > n), False),
        (lambda i, k, n: k * k < n, False),
        (lambda i, k, n: k * i < n, False),
    ],
)
def test_a_condition_that_skips_the_start_or_the_end_becomes_the_bounds(condition, is_a_bound):
    assert ("cond" not in names_in(routine_of(skipping(condition), LIMITS).body)) == is_a_bound
    assert_same(skipping(condition), LIMITS)


@pytest.mark.parametrize("step", [0, 3])
def test_a_branch_stays_where_it_is_if_moving_it_would_show(step):
    def kernel(x_ref, out_ref):
        k = pl.program_id(0)
        out_ref[...] = jnp.where(k == 0, 0, out_ref[...]) + x_ref[...]
        pl.when(k == step)(lambda: out_ref.set(2 * out_ref[...]))
        out_ref[...] += 1

    call = zoo.pallas_call(kernel, shaped(5), grid=4, in_specs=[pl.BlockSpec((5,), lambda k: k)])
    assert "cond" in names_in(routine_of(call, shaped(20)).body)
    assert_same(call, whole_numbers(20))


def test_branches_leave_two_loops():
    def kernel(x_ref, out_ref, total_ref):
        i, j = pl.program_id(0), pl.program_id(1)
        pl.when((i == 0) & (j == 0))(lambda: total_ref.set(jnp.zeros((2, 3))))
        total_ref[...] += x_ref[...]
        pl.when((i == 2) & (j == 3))(lambda: out_ref.set(total_ref[...]))

    specs = {"in_specs": [pl.BlockSpec((2, 3), lambda i, j: (i, j))], "grid": (3, 4)}
    call = zoo.pallas_call(kernel, shaped(2, 3), scratch_shapes=[pltpu.VMEM((2, 3), jnp.float32)], **specs)
    assert "cond" not in names_in(routine_of(call, shaped(6, 12)).body)
    assert_same(call, whole_numbers(6, 12))


@pytest.mark.parametrize(("stride", "programs"), [(4, 5), (2, 1)], ids=["apart", "overlapping"])
def test_steps_that_divide_a_whole_array_by_hand_are_programs_if_they_keep_apart(stride, programs):
    def kernel(x_ref, out_ref):
        mine = pl.ds(stride * pl.program_id(0), 4)
        out_ref[mine] = x_ref[mine] + pl.program_id(0)

    call = zoo.pallas_call(kernel, shaped(20), grid=5)
    assert routine_of(call, shaped(20)).programs == programs
    assert_same(call, whole_numbers(20))


def test_a_declaration_settles_what_depends_on_data():
    def kernel(rows_ref, out_ref):
        out_ref[rows_ref[pl.program_id(0)]] = jnp.full(3, pl.program_id(0), jnp.float32)

    rows, parallel = np.int32([2, 0, 3, 1]), pltpu.CompilerParams(dimension_semantics=["parallel"])
    for params, programs in [(None, 1), (parallel, 4)]:
        call = zoo.pallas_call(kernel, shaped(4, 3), grid=4, compiler_params=params)
        assert routine_of(call, rows).programs == programs
        assert_same(call, rows)


def test_vmap_adds_programs():
    fn, x = jax.vmap(from_lesson(11, "sum_tokens")), whole_numbers(2, 3, 512, 4)
    assert routine_of(fn, x).programs == 6
    assert_same(fn, x)


def test_the_interpreter_shuffles_the_programs():
    """All of these steps store to one element, which the declaration denies."""

    def kernel(rows_ref, out_ref):
        out_ref[rows_ref[0]] = pl.program_id(0)

    params = pltpu.CompilerParams(dimension_semantics=["parallel"])
    with zoo.config(target="gpu-interpret"):
        last = zoo.pallas_call(kernel, shaped(2, dtype=jnp.int32), grid=50, compiler_params=params)(
            np.int32([0])
        )
    assert 0 <= last[0] < 49


def test_threads_wait_for_each_other_between_uses_of_a_workspace():
    """The interpreter has one thread, so only the routine can show this."""

    def kernel(x_ref, out_ref, scratch):
        @pl.loop(0, 3)
        def _(i):
            scratch[...] = x_ref[...] * i
            out_ref[i] = scratch[1:5]

    call = zoo.pallas_call(kernel, shaped(3, 4), scratch_shapes=[pltpu.VMEM((8,), jnp.float32)])
    (loop,) = (op for op in routine_of(call, shaped(8)).body.ops if op.name == "for")
    accesses = [name for name in names_in(loop.bodies[0]) if name in ("load", "store", "barrier")]
    assert accesses == ["barrier", "store", "barrier", "load", "store"]
    assert_same(call, whole_numbers(8))


@pytest.mark.parametrize(
    ("spec", "barriers"),
    [(pl.BlockSpec((8,), lambda i: i // 2), 0), (pl.BlockSpec((pl.Element(8),), lambda i: 2 * i), 1)],
    ids=["blocked", "overlapping"],
)
def test_a_store_waits_for_itself_only_if_its_steps_may_overlap(spec, barriers):
    def kernel(out_ref):
        out_ref[...] = jnp.full(8, pl.program_id(0), jnp.float32)

    call = zoo.pallas_call(kernel, shaped(16), grid=4, out_specs=spec)
    assert names_in(routine_of(call).body).count("barrier") == barriers
    assert_same(call)


def test_an_update_in_place_copies_nothing():
    def kernel(x_ref, out_ref):
        mine = pl.ds(4 * pl.program_id(0), 4)
        out_ref[mine] = x_ref[mine] + 1

    call = zoo.pallas_call(kernel, shaped(20), grid=5, input_output_aliases={0: 0})
    routine = routine_of(call, shaped(20))
    assert (routine.programs, routine.workspaces) == (5, [])
    assert_same(call, whole_numbers(20))
