"""The operator rows: each as the zoo, eager PyTorch and plain JAX compute it, in float32."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
import torch.nn.functional as F
from jax import lax

import zoo
from benchmarks.measure import PYTORCH, XLA, Race, Row
from zoo.core.registry import find


@dataclasses.dataclass(frozen=True)
class Call:
    """`zoo.NAME` and PyTorch's function of that name take the same arrays and options.

    `backward` is the backward pass's FLOPs as a multiple of the forward pass's.
    """

    label: str
    name: str
    shapes: Sequence[tuple[int, ...]]
    plain: Callable[..., Any]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    backward: float = 2

    def on(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        if self.name == "layer_norm":  # its shape stands between its arrays
            return lambda x, weight, bias: fn(x, weight.shape, weight, bias)
        return functools.partial(fn, **self.options)


def _conv(label: str, inputs: int, outputs: int, pixels: int, size: int, stride: int) -> Call:
    shapes, padding = [(8, inputs, pixels, pixels), (outputs, inputs, size, size)], size // 2

    def plain(x: Any, weight: Any) -> Any:
        return lax.conv_general_dilated(x, weight, (stride, stride), [(padding, padding)] * 2)

    return Call(label, "conv2d", shapes, plain, {"stride": stride, "padding": padding})


def _attention(label: str, heads: int, length: int, is_causal: bool) -> Call:
    def plain(*arrays: Any) -> Any:
        query, key, value = (x.swapaxes(1, 2) for x in arrays)
        return jax.nn.dot_product_attention(query, key, value, is_causal=is_causal).swapaxes(1, 2)

    shapes = [(1, heads, length, 64)] * 3
    return Call(label, "scaled_dot_product_attention", shapes, plain, {"is_causal": is_causal})


def _max_pool(x: Any) -> Any:
    return lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0)] * 2 + [(1, 1)] * 2)


def _layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias


CALLS = [
    Call("matmul 4096³", "matmul", [(4096, 4096)] * 2, lax.dot),
    Call("matmul 1001 × 1531 × 773", "matmul", [(1001, 1531), (1531, 773)], lax.dot),
    # Layers of ResNet-50, on 8 images.
    _conv("conv 3 × 3", 64, 64, 56, 3, 1),
    _conv("conv 3 × 3, stride 2", 128, 128, 56, 3, 2),
    _conv("conv 1 × 1", 256, 64, 56, 1, 1),
    _conv("conv 7 × 7, stride 2", 3, 64, 224, 7, 2),
    Call("gelu 64 × 128 × 3072", "gelu", [(64, 128, 3072)], lambda x: jax.nn.gelu(x, approximate=False)),
    Call("softmax 4096²", "softmax", [(4096, 4096)], jax.nn.softmax, {"dim": -1}, backward=1),
    Call("layer_norm 64 × 512 × 768", "layer_norm", [(64, 512, 768), (768,), (768,)], _layer_norm),
    Call(
        "max pool 3 × 3, stride 2",
        "max_pool2d",
        [(8, 64, 112, 112)],
        _max_pool,
        {"kernel_size": 3, "stride": 2, "padding": 1},
        backward=1,
    ),
    _attention("attention 32 × 128 × 64", 32, 128, False),
    _attention("attention 8 × 4096 × 64, causal", 8, 4096, True),
    _attention("attention 8 × 1531 × 64", 8, 1531, False),
]


def prepare(call: Call, *, backward: bool) -> Race:
    """With `backward`, each takes a gradient of its output as well, and gives those of all its inputs."""
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in call.shapes]
    out = jax.eval_shape(call.plain, *arrays)
    flops = call.on(find(call.name).flops)(*arrays)
    moved = sum(x.nbytes for x in arrays) + 4 * math.prod(out.shape)
    ours, plain = call.on(getattr(zoo, call.name)), call.plain
    theirs = call.on(getattr(F, call.name, None) or getattr(torch, call.name))
    if backward:
        arrays.append(random.standard_normal(out.shape, np.float32))
        ours, plain, theirs = with_vjp(ours), with_vjp(plain), with_autograd(theirs)
        flops, moved = int(flops * (1 + call.backward)), 2 * moved

    jitted, inputs = {"zoo": jax.jit(ours), XLA: jax.jit(plain)}, jax.device_put(arrays)
    in_pytorch = functools.partial(theirs, *map(torch.tensor, arrays))

    def peak_bytes() -> dict[str, int]:
        plans = {name: fn.lower(*inputs).compile().memory_analysis() for name, fn in jitted.items()}
        peaks = {name: plan.temp_size_in_bytes + plan.output_size_in_bytes for name, plan in plans.items()}
        return peaks | {PYTORCH: _allocated_by(in_pytorch)}

    peers = {PYTORCH: in_pytorch, XLA: lambda: jitted[XLA](*inputs)}
    return Race(lambda: jitted["zoo"](*inputs), peers, work=(flops, moved), peak_bytes=peak_bytes)


def with_vjp(fn: Callable[..., Any]) -> Callable[..., Any]:
    def both(*arrays: Any) -> Any:
        out, pull_back = jax.vjp(fn, *arrays[:-1])
        return out, *pull_back(arrays[-1])

    return both


def with_autograd(fn: Callable[..., Any]) -> Callable[..., Any]:
    def both(*tensors: Any) -> Any:
        inputs = [x.detach().requires_grad_() for x in tensors[:-1]]
        out = fn(*inputs)
        return out.detach(), *torch.autograd.grad(out, inputs, tensors[-1])

    return both


def _allocated_by(call: Callable[[], Any]) -> int:
    """The most that PyTorch's allocator holds at once during a call."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


ROWS = [
    Row(group, call.label, functools.partial(prepare, call, backward=backward), target)
    for group, backward, target in [("forward", False, 1.1), ("forward + backward", True, 1.2)]
    for call in CALLS
]
