"""What a kernel means where it is easy to get wrong. The TPU simulator is the judge wherever it can be."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import triton as plgpu
from numpy.testing import assert_array_equal

import zoo

NAN = np.nan
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)


@pytest.fixture(params=["runner", "native", pytest.param("tpu-interpret", marks=pytest.mark.slow)])
def everywhere(request, simulator):
    with zoo.config(target=request.param):
        yield


@pytest.fixture(params=["runner", "auto"])
def with_fallback(request):
    """For what the compiler may leave to the runner."""
    with zoo.config(target=request.param):
        yield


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


def test_a_store_to_a_prefetched_scalar_lasts(everywhere):
    def kernel(n, out):
        n[0] += 1
        out[0] = n[0]

    n = jnp.zeros(1, jnp.int32)
    call = with_prefetch(kernel, ShapeDtypeStruct((3,), jnp.int32), grid=(3,), out_specs=blocks(1))
    assert_array_equal(call(n), [1, 2, 3])
    assert_array_equal(n, [0])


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


# Masks


@pytest.mark.parametrize("store", [pltpu.store, plgpu.store], ids=["tpu", "triton"])
def test_masked_stores_to_views(everywhere, store):
    def kernel(x, out):
        out[...] = jnp.zeros((4, 4))
        mask = jnp.arange(4) % 2 == 0
        store(out.at[0], x[...], mask=mask)
        store(out.at[1:3].at[pl.program_id(0), pl.ds(1, 2, 2)], x[:2], mask=mask[1:3])
        pl.when(x[0] > 0)(lambda: store(out.at[2], x[...], mask=~mask))
        pl.loop(0, 2)(lambda i: store(out.at[3, pl.ds(2 * i, 2)], x[2:], mask=mask[:2]))

    result = zoo.pallas_call(kernel, floats(4, 4), grid=1)(jnp.arange(1.0, 5))
    assert_array_equal(result, [[1, 0, 3, 0], [0, 0, 0, 2], [0, 2, 0, 4], [3, 0, 3, 0]])


def test_masked_loads_from_views(on_cpu):
    def kernel(x, out):
        mask = jnp.arange(3) < 2
        out[0] = plgpu.load(x.at[1, :3], mask=mask, other=-1)
        out[1] = plgpu.load(x.at[pl.program_id(0), pl.ds(1, 3, 2)], mask=mask, other=x[1, 3:])
        out[2] = jnp.where(mask, pltpu.load(x.at[-1, 3:], mask=mask), 0)

    result = zoo.pallas_call(kernel, floats(3, 3), grid=1)(jnp.arange(12.0).reshape(2, 6))
    assert_array_equal(result, [[6, 7, -1], [1, 3, 11], [9, 10, 0]])


def test_a_masked_load_from_a_reshaped_ref(with_fallback):
    def kernel(x, out):
        out[...] = plgpu.load(x.reshape(4, 3).at[1], mask=jnp.arange(3) < 2, other=0.5)

    assert_array_equal(zoo.pallas_call(kernel, floats(3))(jnp.arange(12.0).reshape(2, 6)), [3, 4, 0.5])


@pytest.mark.parametrize(("start", "stride"), [(4, 1), (-2, 1), (3, 2), (20, 1)])
@pytest.mark.parametrize("masked", [True, False])
def test_a_window_over_the_edge_does_not_slide(on_cpu, start, stride, masked):
    def kernel(first, x, loaded, stored):
        columns = first[0] + stride * jnp.arange(4)
        mask = (columns >= 0) & (columns < 6) if masked else jnp.ones(4, bool)
        window = (1, pl.ds(first[0], 4, stride))
        loaded[...] = plgpu.load(x.at[window], mask=mask, other=-1)
        stored[...] = x[...]
        pltpu.store(stored.at[window], jnp.arange(100.0, 104), mask=mask)

    x, columns = np.arange(18, dtype=np.float32).reshape(3, 6), start + stride * np.arange(4)
    loaded, stored = zoo.pallas_call(kernel, [floats(4), floats(3, 6)])(jnp.array([start]), x)
    inside, expected = (columns >= 0) & (columns < 6), x.copy()
    expected[1, columns[inside]] = np.arange(100, 104)[inside]
    assert_array_equal(loaded, np.where(inside, 6 + columns, -1 if masked else NAN))
    assert_array_equal(stored, expected)


def test_masks_with_arrays_of_indices(with_fallback):
    def kernel(rows, x, out):
        mask = (rows[...] < 3)[:, None]
        out[...] = jnp.zeros((3, 2))
        values = plgpu.load(x.at[rows[...], 1:], mask=mask, other=0)
        plgpu.store(out.at[rows[...] % 3], values, mask=mask)

    result = zoo.pallas_call(kernel, floats(3, 2))(jnp.array([2, 0, 5]), jnp.arange(9.0).reshape(3, 3))
    assert_array_equal(result, [[1, 2], [0, 0], [7, 8]])


# Atomics


@pytest.mark.parametrize(
    ("name", "combine"),
    [
        ("add", np.add),
        ("max", np.maximum),
        ("min", np.minimum),
        ("and", np.bitwise_and),
        ("or", np.bitwise_or),
        ("xor", np.bitwise_xor),
        ("xchg", lambda old, new: new),
    ],
)
def test_masked_atomics(with_fallback, name, combine):
    def kernel(x, out, old):
        out[...] = x[...]
        old[...] = getattr(plgpu, f"atomic_{name}")(out.at[1], slice(3), x[0, :3], mask=jnp.arange(3) < 2)

    x = np.array([[6, 3, 9, 1], [5, 10, 7, 2]], np.int32)
    out, old = zoo.pallas_call(kernel, [x, x[0, :3]])(x)
    assert_array_equal(out, [x[0], [*combine(x[1, :2], x[0, :2]), 7, 2]])
    assert_array_equal(old[:2], [5, 10])


def test_atomics_count_repeated_indices(with_fallback):
    def kernel(bins, counts, ranks):
        pl.when(pl.program_id(0) == 0)(lambda: counts.set(jnp.zeros(3)))
        ranks[...] = plgpu.atomic_add(counts, bins[...], jnp.ones(3))

    specs = {"in_specs": [blocks(3)], "out_specs": [pl.BlockSpec(), blocks(3)]}
    counts, ranks = zoo.pallas_call(kernel, [floats(3), floats(6)], grid=2, **specs)(
        jnp.array([2, 2, 0, 2, 0, 0])
    )
    assert_array_equal(counts, [3, 0, 3])
    assert_array_equal(ranks, [0, 1, 0, 2, 1, 2])


def test_atomics_on_a_scalar(with_fallback):
    def kernel(out):
        out[...] = jnp.int32(1)
        plgpu.atomic_cas(out, 1, 5)
        plgpu.atomic_cas(out, 1, 7)
        plgpu.atomic_add(out, (), 1)

    assert zoo.pallas_call(kernel, ShapeDtypeStruct((), jnp.int32))() == 6
