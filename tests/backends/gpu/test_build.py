"""Triton's real compiler, which checks the types and shapes that its interpreter lets through."""

import functools
import os

import jax.numpy as jnp
import pytest
from jax import lax

import zoo
from tests.backends import random_kernels
from tests.backends.gpu.kernels import from_lesson, routine_of, shaped
from zoo.backends.gpu import launch, resources, source
from zoo.backends.operations import MATHS
from zoo.tools.compiling.chips import CHIPS

pytestmark = [pytest.mark.triton, pytest.mark.slow]

GPUS = [name for name, chip in CHIPS.items() if chip.platform == "cuda"]


def assert_fast_on_every_gpu(fn, *args, programs):
    for build in zoo.compile(fn, *args, chips=GPUS).builds:
        assert (build.stage, build.error) == ("compiler", None)
        (kernel,) = build.kernels
        assert kernel.matrix_instructions == ("wgmma" if build.chip == "h100" else "mma")
        assert kernel.is_pipelined and kernel.programs == programs and kernel.shared_memory


@pytest.mark.parametrize(("dtype", "tiles"), [(jnp.bfloat16, (128, 256, 64)), (jnp.float32, (128, 128, 32))])
def test_the_matmul_of_lesson_14(dtype, tiles):
    a, b = shaped(2048, 1040, dtype=dtype), shaped(1040, 2048, dtype=dtype)  # ragged along k
    programs = 2048 * 2048 // (tiles[0] * tiles[1])
    assert_fast_on_every_gpu(from_lesson(14, "matmul"), a, b, *tiles, programs=programs)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_the_attention_of_lesson_20(dtype):
    x = shaped(1000, 64, dtype=dtype)
    assert_fast_on_every_gpu(from_lesson(20, "flash"), x, x, x, 64, programs=16)


def test_tiles_that_cannot_fit_are_named_before_triton_starts():
    (build,) = zoo.compile(
        from_lesson(14, "matmul"), shaped(1024, 1024), shaped(1024, 1024), chips="h100"
    ).builds
    assert "largest tile is 256 × 512 of float32" in build.cause and "smaller tiles" in build.fix


def test_an_overflow_that_only_triton_finds():
    matmul = functools.partial(from_lesson(14, "matmul"), tile_m=128, tile_n=128, tile_k=512)
    x = shaped(1024, 1024, dtype=jnp.bfloat16)
    (build,) = zoo.compile(matmul, x, x, chips="h100").builds
    assert "needs 262144 bytes of a GPU's shared memory, and sm_90 has 232448" in build.cause


def test_random_kernels():
    launches = [
        random_kernels.launch(seed) for seed in range(int(os.environ.get("ZOO_RANDOM_KERNELS", "12")))
    ]
    calls, arrays = zip(*launches, strict=True)
    (build,) = zoo.compile(
        lambda *xs: [f(*x) for f, x in zip(calls, xs, strict=True)], *arrays, chips="h100"
    ).builds
    assert (build.error, len(build.kernels)) == (None, len(launches))


def test_every_elementwise_function():
    def kernel(x_ref, n_ref, floats_ref, integers_ref):
        x, n = x_ref[...], n_ref[...]
        names = sorted(MATHS | {"round", "rem", "sqrt", "floor", "ceil"})
        floats_ref[...] = sum(getattr(lax, f)(*[x] * (1 + (f in ("pow", "atan2", "rem")))) for f in names)
        integers_ref[...] = lax.clz(n) + lax.population_count(n) + (n >> n) + (n // n) + x.astype(n.dtype)

    def all_types(*arrays):
        return [zoo.pallas_call(kernel, pair)(*pair) for pair in zip(arrays[:2], arrays[2:], strict=True)]

    arrays = [shaped(5, dtype=dtype) for dtype in ("float32", "bfloat16", "uint32", "int8")]
    (build,) = zoo.compile(all_types, *arrays, chips="h100").builds
    assert (build.error, len(build.kernels)) == (None, 2)


def test_stages_are_dropped_until_the_tiles_fit(monkeypatch):
    monkeypatch.setattr(resources, "stages", lambda *_: 3)  # an estimate that is too hopeful
    x = shaped(1024, 1024, dtype=jnp.bfloat16)
    (build,) = zoo.compile(from_lesson(14, "matmul"), x, x, 128, 128, 128, chips="a10").builds
    assert (build.error, build.kernels[0].stages) == (None, 2)


@pytest.mark.parametrize("start", [lambda x: x, jnp.ones_like], ids=["loaded", "constant"])
def test_two_carries_that_start_alike_are_both_carried(start):
    """The interpreter is right either way, so look at what the compiler has made of the loop."""
    from zoo.backends.gpu import build

    def kernel(x_ref, out_ref):
        x = start(x_ref[...])
        out_ref[...] = lax.fori_loop(0, 9, lambda _, pair: (pair[1], pair[0] + pair[1]), (x, x))[0]

    routine = routine_of(zoo.pallas_call(kernel, shaped(8)), shaped(8))
    compiled = build.fitted(launch._load(*source.kernel(routine)), **resources.wishes(routine, 90))
    assert ":2 = scf.for" in compiled.asm["ttir"]
