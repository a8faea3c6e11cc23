import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from zoo.tools.compiling import compile as compiler
from zoo.tools.compiling.advice import advise


def matrix(size=1024, dtype=jnp.float32):
    return jax.ShapeDtypeStruct((size, size), dtype)


def tiled(body=lambda x: 2 * x, block=(128, 128), **options):
    def kernel(x_ref, out_ref, *_):
        out_ref[...] = body(x_ref[...])

    def call(x):
        spec, grid = pl.BlockSpec(block, lambda *ids: ids), tuple(map(pl.cdiv, x.shape, block))
        out = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return zoo.pallas_call(kernel, out, grid=grid, in_specs=[spec], out_specs=spec, **options)(x)

    return call


def test_a_good_kernel_lowers_and_the_report_says_what_that_leaves_open():
    report = zoo.compile(tiled(), np.ones((256, 256)), lower_only=True)
    assert report.ok and [(b.chip, b.stage) for b in report.builds] == [
        (c, "lowering") for c in compiler.DEFAULT_CHIPS
    ]
    assert "compilers did not run" in repr(report) and "<table>" in report._repr_html_()


def test_options_keys_and_pytrees_reach_the_function():
    weight = jax.eval_shape(zoo.quantize, matrix())
    assert zoo.compile("quantized_linear", matrix(), weight, chips="h100", lower_only=True).ok
    assert zoo.compile(
        zoo.dropout, matrix(), 0.1, key=jax.random.key(0), grad=True, chips="v5e", lower_only=True
    ).ok


@pytest.mark.parametrize(
    ("fn", "chip", "cause", "fix"),
    [
        (tiled(block=(10, 100)), "v5e", "block (10, 100) of args[0] is not aligned", "(1024, 1024)"),
        (lambda x: tiled(block=(64,))(x[0]), "v5e", "block of 64 elements", "multiple of 1024"),
        (tiled(jnp.sort), "v5e", "TPU kernel cannot use the primitive sort", "zoo.topk"),
        (tiled(jnp.sort), "h100", "GPU kernel cannot use the primitive sort", "zoo.topk"),
        (tiled(lambda x: x[jnp.arange(128) // 2]), "v5e", "cannot gather", "before the launch"),
        (tiled(jnp.sort, scratch_shapes=[pltpu.VMEM((8,), jnp.float32)]), "h100", "primitive sort", "topk"),
        (lambda x: tiled(block=(2048, 2048))(jnp.tile(x, (2, 2))), "h100", "2048 × 2048 is far", "smaller"),
        (tiled(interpret=True), "v5e", "No Pallas kernel", "without interpret"),
        (tiled(interpret=True), "h100", "No Pallas kernel", "without interpret"),
    ],
)
def test_lowering_errors_get_a_cause_and_a_fix(fn, chip, cause, fix):
    report = zoo.compile(fn, matrix(), chips=[chip], lower_only=True)
    (build,) = report.builds
    assert not report.ok and cause in build.cause and fix in build.fix, build.error


def test_a_block_with_squeezed_and_element_axes_is_quoted_plainly():
    def copy(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    spec = pl.BlockSpec((None, pl.Element(10), pl.Element(128)), lambda i: (i, 0, 0))
    x = jax.ShapeDtypeStruct((2, 64, 128), jnp.float32)
    fn = zoo.pallas_call(copy, x, grid=(2,), in_specs=[spec], out_specs=spec)
    (build,) = zoo.compile(fn, x, chips=["v5e"], lower_only=True).builds
    assert "The block (None, 10, 128) of" in build.cause


def test_a_missing_backward_kernel_is_named():
    (build,) = zoo.compile(tiled(), matrix(), chips=["v5e"], grad=True, lower_only=True).builds
    assert "custom_vjp" in build.fix


# What libtpu 0.0.53 said, shortened.
@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (
            "RESOURCE_EXHAUSTED: E1001: CompileTimeScopedVmemOom:\nRan out of memory in memory space vmem. "
            "Scoped allocation with size 64.00M and limit 16.00M exceeded scoped vmem",
            "needs 64.00M of a TPU's on-chip memory, and may have 16.00M",
        ),
        (
            "RESOURCE_EXHAUSTED: Allocation (size=268435456) would exceed memory (size=134217728) :: "
            "#allocation3 [shape = 'u8[268435456]{0}', space=vmem, size = 0x10000000",
            "overflow a TPU's on-chip memory",
        ),
        ("Invalid vector type for load\n\n(memref<128x128xf16, #xir.tiled", "cannot load or store float16"),
        ('The last dim size is not 128 in original base memref\n%2 = "xir.strided_load"', "with this stride"),
    ],
)
def test_compiler_errors_get_a_cause(error, cause):
    assert cause in advise(error, "tpu")[0]


def test_an_unknown_error_gets_no_guess():
    assert advise("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm", "tpu") == (None, None)


def test_bad_arguments_raise():
    with pytest.raises(ValueError, match=r"\(8, 8\) and \(9, 9\)"):
        zoo.compile(zoo.matmul, matrix(8), matrix(9), lower_only=True)
    for chips in ([], ["h1000"]):
        with pytest.raises(ValueError, match="chip must be one of"):
            zoo.compile(zoo.silu, matrix(), chips=chips)


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for the compilers is a shell script")
def test_the_compiler_gets_text_and_may_run_out_of_time(tmp_path):
    python = tmp_path / "bin" / "python"
    python.parent.mkdir()
    python.write_text(f"#!/bin/sh\ncat > {tmp_path}/jobs\nkill -ALRM $$\n")
    python.chmod(0o755)
    (tmp_path / "lib" / "python3.12" / "site-packages" / "triton").mkdir(parents=True)
    (build,) = zoo.compile(tiled(), matrix(), chips=["h100"], env=tmp_path).builds
    assert "had not finished" in build.error and "smaller tiles" in build.fix
    (job,) = json.loads((tmp_path / "jobs").read_text())
    assert "tl.load" in job["kernels"][0]["text"]


@pytest.mark.slow
@pytest.mark.skipif(not compiler.find_compilers(None), reason="needs the real compilers")
def test_the_tpus_compiler_finds_an_overflow_that_lowering_does_not():
    (build,) = zoo.compile(tiled(block=(1024, 2048)), matrix(8192), chips=["v5e"]).builds
    assert build.stage == "compiler" and "on-chip memory" in build.cause


def test_without_triton_a_gpus_build_stops_after_lowering(monkeypatch):
    monkeypatch.setattr(compiler.gpu_builds, "find_triton", lambda _: None)
    report = zoo.compile(tiled(block=(10, 100)), matrix(), chips="h100")
    assert report.ok and report.builds[0].stage == "lowering"
    assert "kernel: 1133 programs of 4 warps" in repr(report) and "did not run" in repr(report)
