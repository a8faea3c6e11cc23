"""A CPU sweeps a large batch a few images at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import zoo
from zoo.core.cases import Case, normal
from zoo.core.registry import find
from zoo.tools.verify import check_case

IMAGES = normal(6, 8, 91, 90)
CALLS = {
    "conv2d": ("conv2d", Case("", IMAGES, normal(3, 8, 3, 3), normal(3), stride=2, padding=1)),
    "depthwise": ("conv2d", Case("", IMAGES, normal(8, 1, 2, 2), groups=8).using(dtype="bfloat16")),
    "conv_transpose2d": ("conv_transpose2d", Case("", IMAGES, normal(8, 2, 2, 2), stride=2)),
    "max_pool2d": ("max_pool2d", Case("", IMAGES, 2, 1, return_indices=True)),
    "avg_pool2d": ("avg_pool2d", Case("", IMAGES, 3, 1, 1, count_include_pad=False)),
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "case"), CALLS.values(), ids=CALLS)
def test_parts_give_the_values_and_gradients_of_the_whole(name, case):
    (launch,) = zoo.explain(case.bind(find(name).fn), *case.shapes()).launches
    assert launch.repeats == 3
    assert check_case(find(name), case.using(max_tile=None)).comparisons


@pytest.mark.parametrize(("batch", "parts"), [(1024, 8), (1021, 1)])
def test_a_part_is_never_one_tiny_image(batch, parts):
    x = jax.ShapeDtypeStruct((batch, 1, 32, 32), jnp.float32)
    assert zoo.explain(lambda x: zoo.max_pool2d(x, 2), x).launches[0].repeats == parts


@pytest.mark.slow
def test_temporary_memory_does_not_grow_with_the_batch():
    def temporaries(batch):
        x, weight = (jax.ShapeDtypeStruct(s, jnp.float32) for s in [(batch, 64, 56, 56), (64, 64, 3, 3)])
        return jax.jit(zoo.conv2d).lower(x, weight).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(80) < 1.1 * temporaries(8)


@pytest.mark.slow
def test_the_weight_gradient_is_summed_over_parts_and_devices():
    x, weight = Case("", normal(12, 8, 91, 90), normal(2, 8, 1, 1)).arrays()
    mesh, split = Mesh(np.array(jax.devices()[:2]), ("devices",)), PartitionSpec("devices")
    conv = jax.shard_map(zoo.conv2d, mesh=mesh, in_specs=(split, PartitionSpec()), out_specs=split)
    gradient = jax.jit(jax.grad(lambda weight, x: conv(x, weight).sum()))(weight, x)
    np.testing.assert_allclose(gradient[0, :, 0, 0], np.asarray(x, np.float64).sum((0, 2, 3)), atol=1e-2)
