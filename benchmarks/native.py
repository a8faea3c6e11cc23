"""The native back end on kernels as a learner writes them: their speed, their scaling and their compiling."""

import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import zoo
from benchmarks.grid_runner import WIDTH, softmax_kernel
from zoo.tools.bench import race


def matmul_kernel(a_ref: Any, b_ref: Any, out_ref: Any, total_ref: Any) -> None:
    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        total_ref[...] = jnp.zeros_like(total_ref)

    total_ref[...] += jnp.dot(a_ref[...], b_ref[...], preferred_element_type=jnp.float32)

    @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
    def _() -> None:
        out_ref[...] = total_ref[...].astype(out_ref.dtype)


def matmul(a: Any, b: Any) -> Any:
    """Lesson 14's, with its default tiles, for sizes that they divide."""
    (m, k), (_, n) = a.shape, b.shape
    tile_m, tile_n, tile_k = 256, 512, 256
    return zoo.pallas_call(
        matmul_kernel,
        jax.ShapeDtypeStruct((m, n), a.dtype),
        grid=(m // tile_m, n // tile_n, k // tile_k),
        in_specs=[
            pl.BlockSpec((tile_m, tile_k), lambda i, j, s: (i, s)),
            pl.BlockSpec((tile_k, tile_n), lambda i, j, s: (s, j)),
        ],
        out_specs=pl.BlockSpec((tile_m, tile_n), lambda i, j, s: (i, j)),
        scratch_shapes=[pltpu.VMEM((tile_m, tile_n), jnp.float32)],
    )(a, b)


def softmax(x: Any) -> Any:
    spec = pl.BlockSpec((8, WIDTH), lambda i: (i, 0))
    return zoo.pallas_call(softmax_kernel, x, grid=pl.cdiv(len(x), 8), in_specs=[spec], out_specs=spec)(x)


def noise(*shape: int) -> Any:
    return jax.block_until_ready(jax.device_put(np.random.default_rng(0).standard_normal(shape, np.float32)))


def built(fn: Callable[..., Any], *args: Any, target: str = "native") -> Callable[[], Any]:
    with zoo.config(target=target):
        return functools.partial(jax.jit(fn).lower(*args).compile(), *args)


def compare(label: str, first: Callable[[], Any], second: Callable[[], Any]) -> None:
    times = race([first, second], rounds=9)
    ours, theirs = (statistics.median(seconds) * 1e3 for seconds in times)
    ratio = statistics.median(a / b for a, b in zip(*times, strict=True))
    print(f"{label}: {ours:.1f} ms against {theirs:.1f} ms, {ratio:.3g}")


def time_to_compile(label: str, fn: Callable[..., Any], *args: Any) -> None:
    traced, start = jax.jit(fn).trace(*args), time.perf_counter()
    traced.lower().compile()
    print(f"Compiling {label}: {time.perf_counter() - start:.2f} s")


def main() -> None:
    a, x, heads, images = noise(2048, 2048), noise(4096, WIDTH), noise(1, 8, 1024, 64), noise(1, 64, 56, 56)
    time_to_compile("softmax, the first kernel", softmax, x)
    time_to_compile("matmul", matmul, a, a)
    time_to_compile("layer_norm", lambda x: zoo.layer_norm(x, (WIDTH,)), x)
    time_to_compile("attention", lambda q: zoo.scaled_dot_product_attention(q, q, q, is_causal=True), heads)
    time_to_compile("conv2d", zoo.conv2d, images, noise(64, 64, 3, 3))

    zoo.check(matmul, jnp.matmul, a[:512], a[:, :512])
    zoo.check(softmax, jax.nn.softmax, x[:99])
    tensor = torch.tensor(np.asarray(a))
    compare("Lesson 14's matmul over PyTorch's", built(matmul, a, a), lambda: tensor @ tensor)
    compare("Softmax over the grid runner's", built(softmax, x), built(softmax, x, target="runner"))

    weight = noise(49152, 576)
    linear = functools.partial(zoo.linear, noise(1, 576), promote=True)
    compare(
        "One row times bfloat16 over float32",
        built(linear, weight.astype(jnp.bfloat16)),
        built(linear, weight),
    )

    large = noise(40961, WIDTH)  # with a ragged edge
    compare("Ten times the rows", built(softmax, large), built(softmax, x))
    plan: Any = jax.jit(softmax).lower(large).compile().memory_analysis()
    print(f"Memory beside its arrays, in XLA's plan: {plan.temp_size_in_bytes} bytes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["ZOO_CACHE_DIR"] = empty
        main()
