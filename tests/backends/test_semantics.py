"""What a kernel means where it is easy to get wrong. The TPU simulator is the judge wherever it can be."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from numpy.testing import assert_array_equal

import zoo

IN_HBM = pl.BlockSpec(memory_space=pl.ANY)


def floats(*shape):
    return ShapeDtypeStruct(shape, jnp.float32)


def blocks(size, index_map=lambda i, *_: i):
    return pl.BlockSpec((size,), index_map)


def with_prefetch(kernel, out_shape, aliases=None, **grid):
    grid_spec = pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=1, **grid)
    return zoo.pallas_call(kernel, out_shape, grid_spec=grid_spec, input_output_aliases=aliases or {})


def in_place(kernel, x, steps, in_spec, out_spec, **options):
    options |= {"grid": steps, "in_specs": [in_spec], "out_specs": out_spec, "input_output_aliases": {0: 0}}
    return zoo.pallas_call(kernel, ShapeDtypeStruct(x.shape, x.dtype), **options)


def add_one(x, out):
    out[...] = x[...] + 1


# Prefetched scalars


@pytest.mark.parametrize("everywhere", ["runner", "native", "tpu-interpret"], indirect=True)
def test_a_store_to_a_prefetched_scalar_lasts(everywhere):
    def kernel(n, out):
        n[0] += 1
        out[0] = n[0]

    n = jnp.zeros(1, jnp.int32)
    call = with_prefetch(kernel, ShapeDtypeStruct((3,), jnp.int32), grid=(3,), out_specs=blocks(1))
    assert_array_equal(call(n), [1, 2, 3])
    assert_array_equal(n, [0])


@pytest.mark.parametrize("on_cpu", ["runner", "native"], indirect=True)
def test_index_maps_read_the_scalars_as_the_step_starts(on_cpu):
    """The simulator, which looks one step ahead, sees each store a step later."""

    def kernel(n, x, out):
        n[0] += 2
        out[...] = x[...]

    specs = {"in_specs": [blocks(1, lambda i, n: n[0])], "out_specs": blocks(1)}
    call = with_prefetch(kernel, floats(3), grid=(3,), **specs)
    assert_array_equal(call(jnp.zeros(1, jnp.int32), jnp.arange(8.0)), [0, 2, 4])


# Aliasing


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (pl.BlockSpec(), [2, 3, 4, 5]),
        (blocks(2, lambda i: 1), [1, 2, 4, 5]),
        (blocks(2, lambda i: i // 2), [2, 3, 4, 5]),
        (blocks(2, lambda i: i % 2), [3, 4, 4, 5]),
    ],
    ids=["whole", "fixed", "stays", "returns"],
)
def test_an_aliased_input_is_fetched_only_when_it_moves(everywhere, spec, expected, dtype):
    x = jnp.array([1, 2, 3, 4], dtype)
    assert in_place(add_one, x, 3, spec, spec)(x).tolist() == expected
    assert x.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("read", "write", "expected"),
    [
        (lambda i: i, lambda i: i + 1, [10, 11, 12, 13]),  # written back before the next fetch
        (lambda i: 2 - i, lambda i: 0, [11, 20, 30, 40]),  # not written back while it stays
        (lambda i: 2 - i, lambda i: i // 3, [11, 20, 30, 40]),
        (lambda i: 0, lambda i: i, [11, 11, 11, 40]),
    ],
)
def test_an_aliased_output_is_written_back_when_it_moves(everywhere, read, write, expected):
    x = jnp.array([10.0, 20, 30, 40])
    assert_array_equal(in_place(add_one, x, 3, blocks(1, read), blocks(1, write))(x), expected)


@pytest.mark.parametrize("size", [2, 3], ids=["even", "ragged"])
def test_a_clamped_block_does_not_move(on_cpu, size):
    x = jnp.zeros(4)
    assert_array_equal(in_place(add_one, x, 4, blocks(size), blocks(size))(x), 1)


def test_an_aliased_output_arrives_with_the_values_of_the_array(on_cpu):
    def kernel(x, out):
        out[...] += x[...]

    x, spec = jnp.arange(4.0), blocks(2, lambda i: i // 2)
    assert_array_equal(in_place(kernel, x, 3, spec, spec)(x), [0, 3, 4, 6])


def test_an_aliased_pair_may_move_along_different_axes(on_cpu):
    def kernel(x, out):
        out[...] = jnp.full(out.shape, x[...].sum())

    rows, halves = pl.BlockSpec((1, 4), lambda i, j: (i, 0)), pl.BlockSpec((1, 2), lambda i, j: (i + 1, j))
    x = jnp.ones((3, 4))
    assert_array_equal(in_place(kernel, x, (2, 2), rows, halves)(x)[:, 0], [1, 4, 16])


def test_slices_of_an_aliased_input_keep_their_values(on_cpu):
    def kernel(x, out):
        out[0] = x[1]
        out[1] = x[0]

    x = jnp.arange(6.0).reshape(2, 3)
    assert_array_equal(in_place(kernel, x, 1, pl.BlockSpec(), pl.BlockSpec())(x), x[::-1])


def test_an_aliased_pair_may_differ_in_padding(on_cpu):
    def kernel(x, out):
        out[...] = 2 * x[1:3]

    x, halo = jnp.arange(4.0), blocks(pl.Element(4, (1, 1)), lambda i: 2 * i)
    assert_array_equal(in_place(kernel, x, 2, halo, blocks(2))(x), [0, 2, 4, 6])


@pytest.mark.parametrize("aliases", [{}, {0: 0}], ids=["separate", "aliased"])
def test_a_store_to_an_input_lasts_until_its_block_moves(everywhere, aliases):
    def kernel(x, out):
        x[...] += 1
        out[...] = x[...]

    specs = {"in_specs": [blocks(1, lambda i: 4 + i // 2 % 2)], "out_specs": blocks(1, lambda i: i % 5)}
    call = zoo.pallas_call(kernel, floats(6), grid=5, input_output_aliases=aliases, **specs)
    assert_array_equal(call(jnp.arange(6.0))[:5], [5, 6, 6, 7, 5])


def _looped(body):
    lax.while_loop(lambda n: n < 1, lambda n: (body(), n + 1)[1], 0)


@pytest.mark.parametrize(
    "inside",
    [
        lambda body: body(),
        lambda body: pl.when(pl.program_id(0) >= 0)(body),
        lambda body: pl.loop(0, 1)(lambda _: body()),
        _looped,
        lambda body: pl.run_scoped(lambda _: body(), pltpu.VMEM((1,), jnp.float32)),
    ],
    ids=["top", "when", "loop", "while", "scoped"],
)
def test_an_aliased_pair_in_hbm_is_one_memory(everywhere, inside):
    def kernel(x, out, tile, done):
        def copy(source, destination):
            transfer = pltpu.make_async_copy(source, destination, done)
            transfer.start()
            transfer.wait()

        def increment(source, destination):
            copy(source, tile)
            tile[...] += 1
            copy(tile, destination)

        @inside
        def _():
            increment(x, out)
            increment(x, out)

        inside(lambda: increment(x, x))
        increment(out, out)

    x, scratch = jnp.arange(4.0), [pltpu.VMEM((4,), jnp.float32), pltpu.SemaphoreType.DMA]
    assert_array_equal(in_place(kernel, x, 2, IN_HBM, IN_HBM, scratch_shapes=scratch)(x), x + 8)


def test_an_input_in_hbm_sees_an_output_once_it_is_written_back(everywhere):
    def kernel(x, out, done):
        transfer = pltpu.make_async_copy(x.at[:2], out, done)
        transfer.start()
        transfer.wait()
        out[...] += 1

    x, spec = jnp.zeros(4), blocks(2, lambda i: i // 2)
    call = in_place(kernel, x, 4, IN_HBM, spec, scratch_shapes=[pltpu.SemaphoreType.DMA])
    assert_array_equal(call(x), [1, 1, 2, 2])


@pytest.mark.parametrize("steps", [0, 3])
def test_aliasing_with_a_traced_grid_and_vmap(on_cpu, steps):
    x, spec = jnp.arange(8.0).reshape(2, 4), blocks(2, lambda i: i // 2)
    traced = jax.jit(lambda x, n: in_place(add_one, x, (n,), spec, spec)(x))
    assert_array_equal(traced(x[0], steps), x[0] + (steps > 0))
    assert_array_equal(jax.vmap(in_place(add_one, x[0], 3, spec, spec))(x), x + 1)


@pytest.mark.parametrize("size", [8, 4096], ids=["moving", "whole"])
def test_the_runner_does_not_copy_an_aliased_array_at_every_step(size):
    def kernel(x, out):
        window = pl.ds(8 * pl.program_id(0) % size, 8)
        out[window] = x[window] + 1

    x, spec = jnp.zeros(4096), blocks(size, lambda i: 8 * i // size)
    with zoo.config(target="runner"):
        program = in_place(kernel, x, 512, spec, spec).lower(x).compile().as_text()
    loop_bodies = re.findall(r"^%\S*region.*?^}", program, re.DOTALL | re.MULTILINE)
    assert loop_bodies
    assert not any(re.search(r"f32\[4096\]\S* copy\(", body) for body in loop_bodies)
