"""A kernel is machine code, and still cannot harm the process or hide a mistake."""

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from numpy.testing import assert_array_equal

import zoo
from tests.backends.random_kernels import assert_same_on_both

WILD = [-(2**31), -(10**9), -41, -3, 0, 5, 38, 40, 10**6, 2**31 - 1]


@pytest.fixture(autouse=True)
def native():
    with zoo.config(target="native"):
        yield


@pytest.mark.parametrize("block", [8, 7, pl.Element(7), pl.Element(7, (2, 3)), None], ids=str)
def test_a_wild_block_is_moved_back_inside(block, compiler):
    def kernel(_, x, out):
        out[...] = x[...] + 1

    spec = pl.BlockSpec((block, 24), lambda i, where: (where[i], where[i]))
    if isinstance(block, pl.Element):
        spec = pl.BlockSpec((block, pl.Element(24)), spec.index_map)
    grid_spec = pltpu.PrefetchScalarGridSpec(1, grid=(len(WILD),), in_specs=[spec], out_specs=spec)
    x = jnp.arange(40.0 * 24).reshape(40, 24)
    assert_same_on_both(zoo.pallas_call(kernel, x, grid_spec=grid_spec), jnp.array(WILD), x, ours=compiler)


def test_a_wild_index_into_a_ref_is_moved_back_inside(compiler):
    def kernel(where, x, out, scratch):
        out[...] = scratch[...] = jnp.zeros(40)

        @pl.loop(0, len(WILD))
        def _(n):
            i = where[n]
            scratch[pl.ds(i, 20)] += x[pl.ds(i, 20)] + x[i] + where[i] % 3
            out[i] += scratch[i]

    call = zoo.pallas_call(kernel, jnp.zeros(40), scratch_shapes=[pltpu.VMEM((40,), jnp.float32)])
    assert_same_on_both(call, jnp.array(WILD), jnp.arange(40.0), ours=compiler)


def test_a_wild_slice_stays_inside_its_own_block():
    def kernel(x, out):
        out[...] = x[pl.ds(10**6 * pl.program_id(0), 2)]

    specs = {"in_specs": [pl.BlockSpec((4,), lambda i: i)], "out_specs": pl.BlockSpec((2,), lambda i: i)}
    assert_array_equal(
        zoo.pallas_call(kernel, jnp.zeros(6), grid=3, **specs)(jnp.arange(12.0)), [0, 1, 6, 7, 10, 11]
    )


def test_an_index_map_may_divide_by_zero(compiler):
    spec, x = pl.BlockSpec((2,), lambda i: 3 // i), jnp.arange(8.0)
    assert_same_on_both(
        zoo.pallas_call(lambda x, out: out.set(x[...], ...), x, grid=3, in_specs=[spec], out_specs=spec),
        x,
        ours=compiler,
    )


def test_a_tile_of_100_megabytes():
    def kernel(x, out, scratch):
        scratch[...] = x[...].T + 1
        out[...] = scratch[...].sum(axis=1)

    scratch = [pltpu.VMEM((5000, 5000), jnp.float32)]
    x = jnp.broadcast_to(jnp.arange(5000.0) % 16, (5000, 5000))
    assert_array_equal(zoo.pallas_call(kernel, x[0], scratch_shapes=scratch)(x), 5000 * (x[0] + 1))


def test_scratch_that_no_machine_has_is_an_error():
    def kernel(out, scratch):
        out[...] = scratch[0, 0, :4]

    call = zoo.pallas_call(
        kernel, jnp.zeros(4), scratch_shapes=[pltpu.VMEM((2**20, 2**20, 2**20), jnp.float32)]
    )
    with pytest.raises(Exception, match="not enough memory for this kernel's tiles"):
        jax.block_until_ready(call())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_what_was_never_written_is_nan(dtype):
    def kernel(x, padding, fresh, half, scratch):
        padding[...], fresh[...] = x[...], scratch[...]
        half[:2] = jnp.ones(2, dtype)

    spec, out = pl.BlockSpec((4,), lambda i: i), ShapeDtypeStruct((8,), dtype)
    options = {"in_specs": [spec], "out_specs": [spec] * 3, "scratch_shapes": [pltpu.VMEM((4,), dtype)]}
    results = zoo.pallas_call(kernel, [out] * 3, grid=2, **options)(jnp.ones(5, dtype))
    assert_array_equal(jnp.isnan(jnp.stack(results)), [[0] * 5 + [1] * 3, [1] * 8, [0, 0, 1, 1] * 2])


def test_a_ragged_edge_takes_no_copy_of_the_array():
    x = ShapeDtypeStruct((4001, 4001), jnp.float32)
    spec = pl.BlockSpec((128, 128), lambda i, j: (i, j))
    call = zoo.pallas_call(
        lambda x, out: out.set(x[...], ...), x, grid=(32, 32), in_specs=[spec], out_specs=spec
    )
    compiled = call.lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1000
    assert "fusion" not in compiled.as_text()  # nor is the output first filled with NaN
