"""Linear attention beside its loop under `lax.scan`, and beside transformers' chunked version.

Run as a module, it shows how time and memory grow with the length.
"""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

import zoo
from benchmarks.measure import PYTORCH, Race, Row
from benchmarks.operators import with_autograd, with_vjp
from zoo.tools.bench import race

GROUP, HEADS, LENGTH, WIDTH = "linear attention", 8, 4096, 128
# The number of axes of `log_decay` and of `beta`, where there is one.
KINDS: dict[str, dict[str, int]] = {
    "no decay": {},
    "decay by head": {"log_decay": 3},
    "decay by feature": {"log_decay": 4},
    "delta rule": {"beta": 3},
    "gated delta rule": {"log_decay": 3, "beta": 3},
    "delta rule, decay by feature": {"log_decay": 4, "beta": 3},
}


def inputs(kind: str, length: int = LENGTH) -> list[np.ndarray]:
    random, shape = np.random.default_rng(0), (1, HEADS, length, WIDTH)
    query, key, value = (random.standard_normal(shape, np.float32) for _ in range(3))
    scales = {"log_decay": -0.3, "beta": 1}
    more = [scales[name] * random.random(shape[:rank], np.float32) for name, rank in KINDS[kind].items()]
    return [query, key / np.linalg.norm(key, axis=-1, keepdims=True), value, *more]


def attend(ops: Any, kind: str) -> Callable[..., Any]:
    return lambda q, k, v, *more: ops.linear_attention(q, k, v, **dict(zip(KINDS[kind], more, strict=True)))


def beside_the_loop(kind: str) -> Race:
    arrays = jax.device_put(inputs(kind))
    ours, loop = (functools.partial(jax.jit(attend(ops, kind)), *arrays) for ops in (zoo, zoo.reference))
    return Race(ours, {"lax.scan": loop})


def beside_transformers(*, backward: bool) -> Race:
    """Its arrays have the length before the heads. They are views, so that it has no transposing to do."""
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    def theirs(*tensors: torch.Tensor) -> Any:
        return torch_chunk_gated_delta_rule(*(x.transpose(1, 2) for x in tensors))[0].transpose(1, 2)

    arrays, ours, peer = inputs("gated delta rule"), attend(zoo, "gated delta rule"), theirs
    if backward:
        arrays, ours, peer = [*arrays, arrays[0]], with_vjp(ours), with_autograd(theirs)
    ours = functools.partial(jax.jit(ours), *jax.device_put(arrays))
    return Race(ours, {PYTORCH: functools.partial(peer, *map(torch.tensor, arrays))}, rounds=7)


ROWS = [
    *(Row(GROUP, kind, functools.partial(beside_the_loop, kind), target=0.2) for kind in KINDS),
    Row(GROUP, "gated delta rule, in transformers", lambda: beside_transformers(backward=False), target=1),
    Row(GROUP, "the same, with gradients", lambda: beside_transformers(backward=True)),
]


def main() -> None:
    """Each length takes turns with the shortest, whose time is the unit."""
    forward = attend(zoo, "gated delta rule")
    for label, fn in {
        "forward": forward,
        "with gradients": lambda *xs: with_vjp(forward)(*xs, xs[0]),
    }.items():
        calls, plans = {}, {}
        for length in (LENGTH, 4 * LENGTH, 16 * LENGTH):
            arrays = jax.device_put(inputs("gated delta rule", length))
            compiled = jax.jit(fn).lower(*arrays).compile()
            calls[length], plans[length] = functools.partial(compiled, *arrays), compiled.memory_analysis()
        times = race(list(calls.values()), rounds=7)
        for (length, plan), seconds in zip(plans.items(), times, strict=True):
            memory = plan.temp_size_in_bytes + plan.output_size_in_bytes
            print(
                f"{label}, {length:,} tokens: {statistics.median(seconds) * 1e3:.0f} ms, "
                f"{np.median(np.divide(seconds, times[0])):.1f} times the first; {memory / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    main()
