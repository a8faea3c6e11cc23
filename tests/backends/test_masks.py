"""Masked loads and stores, and atomics. Most are from Pallas's module for Triton, which JAX 0.12.2 lacks."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from numpy.testing import assert_array_equal

import zoo

plgpu = pytest.importorskip("jax.experimental.pallas.triton")


@pytest.fixture(params=["runner", "auto"])
def with_fallback(request):
    """For what the compiler may leave to the runner."""
    with zoo.config(target=request.param):
        yield


def floats(*shape):
    return ShapeDtypeStruct(shape, jnp.float32)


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
    assert_array_equal(
        loaded, np.where(inside, 6 + columns, -1 if masked or on_cpu == "gpu-interpret" else np.nan)
    )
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

    tile = pl.BlockSpec((3,), lambda i: i)
    specs = {"in_specs": [tile], "out_specs": [pl.BlockSpec(), tile]}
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
