"""The rows for a GPU: operators at the sizes of real training, in bfloat16, beside eager PyTorch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F

import zoo
from benchmarks.measure import PYTORCH, Race, Row
from benchmarks.operators import with_autograd, with_vjp

VOCABULARY = 49152


class Call(NamedTuple):
    """`fn` takes the library, then an array of each shape, and with `labels` a class for each row."""

    label: str
    fn: Callable[..., Any]
    shapes: Sequence[tuple[int, ...]]
    labels: bool = False


CALLS = [
    Call("matmul 8192³", lambda f, a, b: getattr(f, "matmul", torch.matmul)(a, b), [(8192, 8192)] * 2),
    Call("linear 16384 × 1024 × 4096", lambda f, *x: f.linear(*x), [(16384, 1024), (4096, 1024), (4096,)]),
    Call(
        "attention 4 × 16 × 4096 × 128, causal",
        lambda f, *x: f.scaled_dot_product_attention(*x, is_causal=True),
        [(4, 16, 4096, 128)] * 3,
    ),
    Call(
        "attention 8 × 16 × 2048 × 64",
        lambda f, *x: f.scaled_dot_product_attention(*x),
        [(8, 16, 2048, 64)] * 3,
    ),
    Call("conv 3 × 3", lambda f, *x: f.conv2d(*x, padding=1), [(256, 64, 56, 56), (64, 64, 3, 3)]),
    Call("gelu 65536 × 3072", lambda f, x: f.gelu(x), [(65536, 3072)]),
    Call("softmax 32768 × 4096", lambda f, x: f.softmax(x, dim=-1), [(32768, 4096)]),
    Call(
        "layer_norm 131072 × 768",
        lambda f, x, *affine: f.layer_norm(x, (768,), *affine),
        [(131072, 768), (768,), (768,)],
    ),
    Call("rms_norm 32768 × 4096", lambda f, x, w: f.rms_norm(x, (4096,), w, 1e-6), [(32768, 4096), (4096,)]),
    Call(
        "batch_norm 256 × 64 × 56 × 56, training",
        lambda f, x, *affine: f.batch_norm(x, None, None, *affine, training=True),
        [(256, 64, 56, 56), (64,), (64,)],
    ),
    Call("cross_entropy 8192 × 49152", lambda f, *x: f.cross_entropy(*x), [(8192, VOCABULARY)], labels=True),
    Call(
        "linear_cross_entropy 8192 × 1024 × 49152",
        lambda f, x, w, y: F.cross_entropy(x @ w.T, y) if f is F else f.linear_cross_entropy(x, w, y),
        [(8192, 1024), (VOCABULARY, 1024)],
        labels=True,
    ),
]


def prepare(call: Call, *, backward: bool) -> Race:
    if not torch.cuda.is_available():
        raise ValueError("JAX has a GPU, but this PyTorch has none. Install a build of PyTorch for CUDA.")
    torch.manual_seed(0)
    their_labels = [torch.randint(VOCABULARY, call.shapes[0][:1], device="cuda")] if call.labels else []
    our_labels = [jnp.from_dlpack(x.int()) for x in their_labels]

    def ours(*arrays: Any) -> Any:
        return call.fn(zoo, *arrays, *our_labels)

    def theirs(*tensors: Any) -> Any:
        return call.fn(F, *tensors, *their_labels)

    shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in call.shapes]
    shapes += [jax.eval_shape(ours, *shapes)] * backward
    # Small values, so that the logits of a product stay where bfloat16 can tell them apart.
    tensors = [torch.randn(x.shape, device="cuda").bfloat16() / 4 for x in shapes]
    arrays = [jnp.from_dlpack(x).astype(like.dtype) for x, like in zip(tensors, shapes, strict=True)]
    jitted, eager = (jax.jit(with_vjp(ours)), with_autograd(theirs)) if backward else (jax.jit(ours), theirs)

    def in_pytorch() -> Any:
        result = eager(*tensors)
        torch.cuda.synchronize()
        return result

    return Race(lambda: jitted(*arrays), {PYTORCH: in_pytorch}, tolerance=2e-2)


ROWS = [
    Row(group, call.label, functools.partial(prepare, call, backward=backward), target=2.5)
    for group, backward in [("GPU forward", False), ("GPU forward + backward", True)]
    for call in CALLS
]
