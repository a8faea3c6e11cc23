import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from zoo.core.config import settings
from zoo.core.target import Target, emulated


def test_settings_nest_and_are_restored():
    with zoo.config(target="interpret"), zoo.config(max_tile=4):
        assert (settings().target, settings().max_tile) == ("interpret", 4)
    assert (settings().target, settings().max_tile) == ("auto", None)


def test_settings_are_part_of_the_jit_cache_key():
    seen = []
    traced = jax.jit(lambda x: seen.append(settings().max_tile) or x)
    for max_tile in (4, 8, 4):
        with zoo.config(max_tile=max_tile):
            traced(1.0)
    assert seen == [4, 8]


@pytest.mark.parametrize(
    "bad", [{"target": "gpu"}, {"max_tile": 0}, {"max_tile": 2.5}, {"max_tile": True}, {"platform": "cuda"}]
)
def test_bad_settings_are_refused_by_name(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        zoo.config(**bad)


def test_a_named_platform_is_the_only_one_traced():
    traced = []
    double = zoo.tiled(lambda target, x: traced.append(target.platform) or 2 * x)
    with zoo.config(platform="cpu"):
        assert jax.jit(double)(1.0) == 2
    assert traced == ["cpu"]
    assert jax.jit(double)(1.0) == 2
    assert sorted(traced[1:]) == ["cpu", "gpu", "tpu"]


def test_max_tile_caps_every_axis():
    with zoo.config(max_tile=5):
        (launch,) = zoo.explain(zoo.matmul, jnp.ones((12, 21)), jnp.ones((21, 6))).launches
    assert launch.grid == (3, 2, 5)
    assert {block.shape for block in launch.blocks} == {(5, 5)}


def test_real_hardware_keeps_its_shortest_axes():
    with zoo.config(max_tile=8):
        tiles = [target.split(1000, 512).tile for target in (Target("tpu"), Target("gpu"), emulated("tpu"))]
    assert tiles == [128, 16, 8]


def test_interpret_target_gives_the_same_values():
    x = jnp.arange(60.0).reshape(6, 10) / 7
    with zoo.config(target="interpret", max_tile=4):
        np.testing.assert_allclose(zoo.softmax(x, -1), jax.nn.softmax(x), rtol=1e-5)


def _summing_call(semantics, index):
    def kernel(x, out):
        out[...] = x[...]

    return zoo.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((8, 128), jnp.float32),
        grid=(2,),
        in_specs=[pl.BlockSpec((8, 128), index)],
        out_specs=pl.BlockSpec((8, 128), lambda i: (0, 0)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=(semantics,)),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("semantics", "index", "message"),
    [("parallel", lambda i: (i, 0), "race"), ("arbitrary", lambda i: (i + 1, 0), "(?i)out.of.bounds")],
    ids=["race", "out of bounds"],
)
def test_tpu_interpreter_catches_planted_bugs_and_recovers(semantics, index, message):
    x = jnp.ones((16, 128))
    with pytest.raises(Exception, match=message), zoo.config(target="tpu-interpret"):
        _summing_call(semantics, index)(x).block_until_ready()
    with zoo.config(target="tpu-interpret"):
        np.testing.assert_array_equal(_summing_call("arbitrary", lambda i: (i, 0))(x), 1)
