"""The grid runner against Pallas's interpreter, on one softmax kernel with 8 rows a tile."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

import zoo
from zoo.tools.bench import race

WIDTH = 4096


def softmax_kernel(x_ref: Any, out_ref: Any) -> None:
    x = x_ref[...]
    e = jnp.exp(x - x.max(axis=1, keepdims=True))
    out_ref[...] = e / e.sum(axis=1, keepdims=True)


def softmax_of(rows: int, pallas_call: Callable[..., Any]) -> Callable[[], Any]:
    x = jax.random.normal(jax.random.key(0), (rows, WIDTH))
    spec = pl.BlockSpec((8, WIDTH), lambda i: (i, 0))
    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    call = jax.jit(pallas_call(softmax_kernel, out, grid=(rows // 8,), in_specs=[spec], out_specs=spec))
    zoo.check(call, jax.nn.softmax, x)
    return lambda: call(x)


def main() -> None:
    runner, interpreter = (
        softmax_of(4096, zoo.pallas_call),
        softmax_of(4096, functools.partial(pl.pallas_call, interpret=True)),
    )
    ours, theirs = map(statistics.median, race([runner, interpreter], rounds=3))
    print(
        f"4096 x {WIDTH}: runner {ours * 1e3:.0f} ms, interpret {theirs * 1e3:.0f} ms, {theirs / ours:.0f}x"
    )
    small, large = map(statistics.median, race([runner, softmax_of(40960, zoo.pallas_call)], rounds=7))
    print(f"Ten times the rows: {large * 1e3:.0f} ms against {small * 1e3:.0f} ms, {large / small:.1f}x")


if __name__ == "__main__":
    with zoo.config(target="runner"):
        main()
