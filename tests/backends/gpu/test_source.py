"""`zoo.source(..., language="triton")`, and what the source must say for a real GPU to be right."""

import ast
import functools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from tests.backends.gpu.kernels import from_lesson, shaped
from tests.backends.random_kernels import on_both
from zoo.backends.operations import MATHS

triton = functools.partial(zoo.source, language="triton")


def applying(fn, *args, **options):
    def kernel(*refs):
        refs[-1][...] = fn(*(ref[...] for ref in refs[:-1]))

    return zoo.pallas_call(kernel, jax.eval_shape(fn, *args), **options)


def test_a_matmul_reads_like_one_written_by_hand():
    matmul = functools.partial(from_lesson(14, "matmul"), tile_m=128, tile_n=256, tile_k=64)
    text = triton(matmul, shaped(512, 1024, dtype=jnp.bfloat16), shaped(1024, 512, dtype=jnp.bfloat16))
    assert "def matmul_kernel(a_ref, b_ref, out_ref):" in text
    assert "    for id2 in range(16):\n" in text and "        total += tl.dot(a, b)\n" in text
    assert "mask" not in text and "num_warps=8," in text and "num_stages=3," in text


def test_it_needs_neither_triton_nor_torch():
    code = (
        "import sys; sys.modules |= {'triton': None, 'torch': None}; import jax, zoo\n"
        "print(zoo.source(zoo.silu, jax.numpy.ones(9), language='triton'))\n"
        "with zoo.config(target='gpu-interpret'): zoo.silu(jax.numpy.ones(9))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "@triton.jit" in done.stdout
    assert 'triton is missing. In a clone of pallas-zoo, run: pip install ".[gpu]"' in done.stderr


@pytest.mark.triton
@pytest.mark.parametrize("name", ["lambda", "2d", 'a"""\nimport os', "tl", "maximum", "é"])
def test_any_name_gives_valid_source(name):
    def kernel(tl, range, grid, params, lanes):
        lanes[...] = jnp.maximum(tl[...], range[...]) + grid[...] + params[...]

    x = np.arange(3, dtype=np.float32)
    call = zoo.pallas_call(kernel, x, name=name)
    function = next(
        node for node in ast.parse(triton(call, x, x, x, x)).body[::-1] if getattr(node, "decorator_list", 0)
    )
    assert [arg.arg for arg in function.args.args][2:] == ["grid2", "params2", "lanes"]
    with zoo.config(target="gpu-interpret"):
        np.testing.assert_array_equal(call(x, x, x, x), 3 * x)


@pytest.mark.parametrize(
    ("shape", "is_wide"), [((2**15, 2**15), False), ((2**16, 2**15), True), ((1, 2**32), True)], ids=str
)
def test_offsets_have_64_bits_only_where_an_array_needs_them(shape, is_wide):
    x, spec = shaped(*shape, dtype=jnp.int8), pl.BlockSpec((1, 2**15), lambda i, j: (i, j))
    grid = (shape[0], shape[1] // 2**15)
    text = triton(applying(lambda x: x, x, grid=grid, in_specs=[spec], out_specs=spec), x)
    assert ("tl.int64" in text) == is_wide
    assert not is_wide or re.search(r"tl\.int64\) \* 32768", text)  # widened before it can overflow


@pytest.mark.parametrize(
    ("setting", "word"),
    [(None, "tf32"), ("tensorfloat32", "tf32"), ("highest", "ieee"), ("TF32_TF32_F32_X3", "tf32x3")],
)
def test_precision_follows_jax(setting, word):
    with jax.default_matmul_precision(setting):
        text = triton(zoo.matmul, shaped(64, 64), shaped(64, 64))
    assert re.findall(r'input_precision="(\w+)"', text) == [word]


@pytest.mark.triton
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32"])
@pytest.mark.parametrize("depth", [1, 5, 16, 40])
def test_a_short_product_is_filled_out_to_what_one_instruction_sums(dtype, depth):
    """On an H100, an int8 product over 16 elements can compile and give twice the sum."""
    a, total = jnp.full((3, depth), 3, dtype), jnp.int32 if dtype == "int8" else jnp.float32
    call = applying(lambda a: jnp.dot(a, a.T, preferred_element_type=total), a)
    text = triton(call, a)
    assert "tl.dot(" in text
    assert max(map(int, re.findall(r"arange\(0, (\d+)", text))) >= (32 if dtype == "int8" else 16)
    with zoo.config(target="gpu-interpret"):
        np.testing.assert_array_equal(call(a), 9 * depth)


@pytest.mark.triton
@pytest.mark.parametrize("fn", [jnp.max, jnp.min, lambda x, _: jnp.maximum(x, 0), lax.cummax])
def test_a_maximum_keeps_nan(fn):
    x = np.float32([[1, np.nan, 2], [3, 4, 5], [-np.inf, -np.inf, np.nan]])
    with zoo.config(target="gpu-interpret"):
        np.testing.assert_array_equal(applying(lambda x: fn(x, 1), x)(x), fn(x, 1))


@pytest.mark.triton
@pytest.mark.parametrize("name", sorted(MATHS))
def test_maths_functions(name):
    sizes = np.geomspace(1e-30, 80, 500)
    x = np.float32([0, np.inf, -np.inf, np.nan, -1, *sizes, *-sizes])
    args = (x, x[::-1] / 16) if name in ("pow", "atan2") else (x,)
    ((ours, theirs),) = on_both(applying(getattr(lax, name), *args), *args, ours="gpu-interpret")
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-37)


def _random_bits(out_ref):
    pltpu.prng_seed(0)
    out_ref[...] = pltpu.prng_random_bits(out_ref.shape).astype(out_ref.dtype)


@pytest.mark.parametrize(
    ("kernel", "shape", "reason"),
    [
        (_random_bits, (8, 128), "`_random_bits`, because it uses prng_seed"),
        (lambda out: out.set(1.0, 5), (2**31,), "slices an axis of 2³¹"),
        (lambda out: out.set(jnp.zeros(out.shape)), (1025, 1024), "a tile of 2048 × 1024 has more"),
    ],
)
def test_a_refusal_names_its_cause(kernel, shape, reason):
    with pytest.raises(NotImplementedError, match=reason):
        triton(zoo.pallas_call(kernel, shaped(*shape)))
