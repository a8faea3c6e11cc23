"""What `zoo.pallas_call` takes that `pl.pallas_call` would refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.sharding import Mesh, PartitionSpec

import zoo
from zoo.core.target import emulated
from zoo.tools.launches.tracing import launches_in

TILES = pl.BlockSpec((8, 128), lambda i: (i, 0))


def launch(kernel, x, *others):
    grid, specs = max(pl.cdiv(len(x), 8), 1), [TILES] * (1 + len(others))
    return zoo.pallas_call(
        kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=grid, in_specs=specs, out_specs=TILES
    )(x, *others)


def double(x_ref, out_ref):
    out_ref[...] = 2 * x_ref[...]


def test_an_empty_array():
    assert launch(double, jnp.zeros((0, 128))).shape == (0, 128)


@pytest.mark.parametrize(("insists", "seen"), [(False, jnp.float32), (True, jnp.float16)])
def test_a_tpu_gets_float32_for_float16_unless_the_kernel_insists(insists, seen):
    types = []

    def kernel(x_ref, out_ref):
        out_ref[...] = (2 * x_ref[...]).astype(jnp.float16 if insists else out_ref.dtype)
        types.append(x_ref.dtype)

    with emulated("tpu").pinned():
        y = launch(kernel, jnp.ones((8, 128), jnp.float16))
    assert types == [seen] and y.dtype == jnp.float16 and (y == 2).all()


def test_an_output_varies_across_devices_as_the_inputs_do():
    mesh, split = Mesh(np.array(jax.devices()[:2]), ("devices",)), PartitionSpec("devices")
    x = jnp.arange(16 * 128.0).reshape(16, 128)
    mapped = jax.shard_map(lambda x: launch(double, x), mesh=mesh, in_specs=split, out_specs=split)
    np.testing.assert_array_equal(jax.jit(mapped)(x), 2 * x)


def test_integers_from_a_custom_vjp_bring_no_tangent_into_a_kernel():
    floor = jax.custom_vjp(lambda x: (x, x.astype(jnp.int32)))
    floor.defvjp(lambda x: (floor(x), None), lambda _, gradients: gradients[:1])

    def loss(x):
        y, whole = floor(x)
        return (y * launch(double, whole)).sum()

    np.testing.assert_array_equal(jax.grad(loss)(jnp.full((8, 128), 3.5)), 6)


def test_a_tpu_gets_32_bit_indices_in_64_bit_mode():
    with jax.enable_x64(True):
        (found,) = launches_in(lambda x: launch(double, x), [jnp.ones((8, 128), jnp.float32)], "tpu")
    indices = [
        aval for m in found.params["grid_mapping"].block_mappings for aval in m.index_map_jaxpr.out_avals
    ]
    assert {aval.dtype.name for aval in indices} == {"int32"}


@pytest.mark.parametrize("row", [8, (8, 8), ()])
def test_a_table_of_tiles_has_one_for_each_axis(row):
    @zoo.tiled
    def launch(target, x):
        target.tiles({"rows": len(x)}, cpu=(8,), tpu=row, gpu=(8,))
        return x

    with pytest.raises(ValueError, match=r"tpu must be a tuple with a tile for each axis \(rows\)"):
        launch(jnp.ones(8))
