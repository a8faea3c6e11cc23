"""The two routes to a GPU. `make test-cuda` runs this with JAX's CUDA plug-in, where lowering gives PTX."""

import functools
import importlib.util
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import zoo
from tests.backends import random_kernels
from tests.backends.gpu.kernels import from_lesson, routine_of, shaped, whole_numbers
from zoo.backends import internals
from zoo.backends.gpu import fallback, interpreter, launch
from zoo.core import registry
from zoo.core.target import Target
from zoo.tools.compiling.chips import CHIPS, lower
from zoo.tools.verify import check_case

needs_fallback = pytest.mark.skipif(not fallback.IS_AVAILABLE, reason="this JAX has no Triton lowering")
needs_jax_triton = pytest.mark.skipif(
    not launch.has_jax_triton(), reason="needs jax-triton and CUDA's plug-in"
)


@pytest.fixture(
    params=[
        pytest.param("jax-triton", marks=needs_jax_triton),
        pytest.param("fallback", marks=needs_fallback),
    ]
)
def route(request, monkeypatch):
    monkeypatch.setattr(launch, "has_jax_triton", lambda: request.param == "jax-triton")
    yield request.param
    jax.clear_caches()


def lowered(fn, *args):
    device = jax.sharding.AbstractDevice("NVIDIA H100", 1, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def lesson_calls():
    """Between them: scratch, a sum into an output, prefetch, aliasing, a workspace and odd lengths."""
    x, pool = whole_numbers(40, 24), whole_numbers(5, 6, 24)
    matmul = functools.partial(from_lesson(14, "matmul"), tile_m=24, tile_n=16, tile_k=16)
    pages = np.int32([[4, 1], [0, -1]]), np.int32([9, 2])
    return {
        "matmul": (matmul, x, x.T),
        "sum": (from_lesson(11, "sum_tokens"), whole_numbers(2, 512, 3)),
        "swap": (zoo.pallas_call(from_lesson(11, "swap_kernel"), x[:16]), x[:16]),
        "attention": (functools.partial(from_lesson(20, "flash"), tile=16), x, x, x),
        "paged": (from_lesson(22, "paged_attention"), pool[:2], pool, pool, *pages),
        "aliased": (from_lesson(22, "copy_page"), pool, np.int32([1, 3])),
    }


@pytest.mark.parametrize("name", lesson_calls())
def test_the_lessons_kernels_lower(name, route):
    text = lowered(*lesson_calls()[name])
    assert "triton" in text and ("output_operand_alias<" in text) == (name == "aliased")


@pytest.mark.triton
def test_jax_triton_gets_aliased_results_last(monkeypatch):
    """Otherwise, on a real GPU, a later output or a workspace is written over the aliased array."""

    def kernel(x_ref, same_ref, sum_ref):
        sum_ref[...] = x_ref[...].sum(keepdims=True)
        same_ref[...] = x_ref[...] + 1

    def triton_call(x, *, out_type, input_output_aliases, **_):
        assert input_output_aliases == {0: len(out_type) - 1}
        return [jnp.zeros(y.shape, y.dtype) for y in out_type]

    monkeypatch.setitem(sys.modules, "jax_triton", types.SimpleNamespace(triton_call=triton_call))
    monkeypatch.setattr(launch, "has_jax_triton", lambda: True)
    call = zoo.pallas_call(kernel, [shaped(8), shaped(1)], input_output_aliases={0: 0})
    routine = routine_of(call, shaped(8))
    assert [y.shape for y in launch.run(routine, jnp.ones(8))] == [(8,), (1,)]


def test_a_huge_array_lowers(route):
    assert "triton" in lowered(zoo.silu, shaped(2**17, 2**15))


@pytest.mark.slow
@pytest.mark.parametrize("op", registry.operators(), ids=lambda op: op.name)
def test_operators_lower(op, route):
    with Target("gpu").pinned():
        assert "triton" in lower(op, op.cases.benchmarks[0], CHIPS["h100"]).as_text()


@pytest.fixture
def fallback_on_cpu(monkeypatch):
    """Under "gpu-interpret", the grid runner executes the kernel that JAX's Triton lowering would get."""
    monkeypatch.setattr(interpreter, "run", functools.partial(fallback.run, interpret="runner"))
    monkeypatch.setattr(fallback._triton(), "debug_barrier", lambda: None)  # the runner has one thread
    yield
    jax.clear_caches()


@needs_fallback
@pytest.mark.parametrize("name", lesson_calls())
def test_the_fallback_gives_the_right_values(name, fallback_on_cpu):
    ((ours, theirs),) = random_kernels.on_both(*lesson_calls()[name], ours="gpu-interpret")
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@needs_fallback
@pytest.mark.slow
@pytest.mark.parametrize("name", ["amax", "conv2d", "dropout", "layer_norm", "scaled_dot_product_attention"])
def test_operators_give_the_right_values_through_the_fallback(name, fallback_on_cpu):
    op = registry.find(name)
    with zoo.config(target="gpu-interpret"):
        assert check_case(op, op.cases.checks[0]).comparisons


@needs_fallback
def test_a_kernel_for_jaxs_own_lowering_still_goes_there(route):
    from jax.experimental.pallas import triton as plgpu

    def count(out_ref):
        plgpu.atomic_add(out_ref, (0,), 1.0)

    call = zoo.pallas_call(count, shaped(1), grid=4)
    assert "triton" in lowered(call) and zoo.compile(call, chips="h100").ok


@needs_fallback
def test_tritons_own_parameters_are_obeyed():
    from jax.experimental.pallas import triton as plgpu

    def scatter(rows_ref, out_ref):
        out_ref[rows_ref[pl.program_id(0)]] = 1.0

    params = plgpu.CompilerParams(num_warps=2, num_stages=5)
    call = zoo.pallas_call(scatter, shaped(8), grid=8, compiler_params=params)
    (kernel,) = zoo.compile(call, shaped(8, dtype=jnp.int32), chips="h100", lower_only=True).builds[0].kernels
    assert (kernel.programs, kernel.warps, kernel.stages) == (8, 2, 5)


@pytest.mark.parametrize(("found", "fix"), [(None, r'"\.\[gpu\]"$'), (True, r'"jax\[cuda13\]==')])
def test_with_neither_route_one_line_says_what_to_install(found, fix, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: found if n == "jax_triton" else find_spec(n, *a)
    )
    monkeypatch.setattr(internals, "gpu_triton", None)
    monkeypatch.setattr(fallback, "IS_AVAILABLE", False)
    with pytest.raises(ImportError, match=f"^[^\n]* is missing[^\n]*pip install {fix}"):
        lowered(lambda x: zoo.silu(x), shaped(7, 3))
