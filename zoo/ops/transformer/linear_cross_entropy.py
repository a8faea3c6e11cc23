"""A language model's output layer and its loss in one, so that the logits are never held.

With q as in `zoo.ops.nn.cross_entropy`, which for a plain target is a single 1, and m the largest logit:

    z = x Wᵀ + b        loss = (Σ q) (m + log Σ exp(z − m)) − Σ q z
    dz = softmax(z) Σ q − q        dx = dz W        dW = dzᵀ x        db = Σ dz

The logits z are tokens × classes: 800 MB for 4,096 tokens and 49,152 classes, and dz is as much again.

Forward, each tile of z is added to a few sums for each token as soon as it is finished, and dropped.

Backward, z is computed again. dx sums dz over the classes and dW sums it over the tokens, and no one tile
can own both sums. So the classes are taken a chunk at a time: one kernel writes the chunk's dz, two more
use it, and the next chunk takes its memory. That is four matmuls in all, where the plain way has three.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float, Int

from zoo.core import arguments
from zoo.core.call import pallas_call, tiled
from zoo.core.jit import jitted
from zoo.core.operands import is_float, vary_together
from zoo.core.registry import operator
from zoo.core.target import Target
from zoo.core.tiles import dot, load
from zoo.ops.math import reductions
from zoo.ops.nn.cross_entropy import (
    Loss,
    check_class_indices,
    check_one_per_class,
    check_options,
    cross_entropy_reference,
)
from zoo.ops.nn.linear import linear_reference
from zoo.ops.transformer.cases import linear_cross_entropy as cases
from zoo.templates.elementwise import apply_elementwise
from zoo.templates.gemm import multiply_tiles
from zoo.templates.reduce import sum_like
from zoo.templates.rows import Row, map_rows


def linear_cross_entropy_reference(
    input: Array,
    linear_weight: Array,
    target: Array,
    *,
    linear_bias: Array | None = None,
    ignore_index: int | None = None,
    options: None = None,
    **same_name: Any,
) -> Array:
    logits = linear_reference(input, linear_weight, linear_bias).reshape(target.size, len(linear_weight))
    ignored = -100 if ignore_index is None else ignore_index
    loss = cross_entropy_reference(logits, target.ravel(), ignore_index=ignored, **same_name)
    return loss.reshape(target.shape) if loss.ndim else loss


@tiled
def _token_losses(
    target: Target, loss: Loss, x: Array, w: Array, bias: Array, weight: Array, labels: Array
) -> list[Array]:
    """For each token: its loss, what it counts for in a mean, m, log Σ exp(z − m) and Σ q."""
    tokens, classes, k = target.tiles(
        {"tokens": len(x), "classes": len(w), "k": x.shape[1]},
        cpu=(512, 1024, 2048),
        tpu=(512, 512, 1024),
        gpu=(128, 128, 128 // x.dtype.itemsize),
        matrix=True,
    )
    # There are few tiles of tokens, so the classes are split into parts, each with sums of its own.
    parts = target.parts(classes.count, programs=tokens.count, elements=classes.tile * k.size)

    def sums_kernel(
        x_ref: Any, w_ref: Any, bias_ref: Any, weight_ref: Any, labels_ref: Any, *refs: Any
    ) -> None:
        """The outputs are the accumulators: m, Σ exp(z − m), Σ q z, Σ q and the target's weight."""
        top_ref, exp_ref, score_ref, mass_ref, share_ref, product_ref = refs
        part, step, s = pl.program_id(0), pl.program_id(2), pl.program_id(3)
        c, total = parts.index(part, step), functools.partial(jnp.sum, axis=1, keepdims=True)

        @pl.when((step == 0) & (s == 0))
        def _() -> None:
            for ref in (exp_ref, score_ref, mass_ref, share_ref):
                ref[...] = jnp.zeros_like(ref)
            # m starts finite, so that a whole tile of -inf does not lead to -inf − -inf, which is NaN.
            top_ref[...] = jnp.full_like(top_ref, jnp.finfo(jnp.float32).min)

        @pl.when(s == 0)
        def _() -> None:
            product_ref[...] = jnp.zeros_like(product_ref)

        product_ref[...] += dot(k.mask(x_ref[...], s, 1), k.mask(w_ref[...], s, 1), transpose_b=True)

        @pl.when((s == k.count - 1) & parts.has(part, step))
        def _() -> None:
            z = classes.mask(product_ref[...] + load(bias_ref), c, 1, -jnp.inf)
            labels, index = labels_ref[...], classes.positions(c, 1)
            weight = classes.mask(load(weight_ref), c, 1)
            q = loss.wanted(labels, index, weight)
            top = jnp.maximum(top_ref[...], z.max(axis=1, keepdims=True))
            exp_ref[...] = exp_ref[...] * jnp.exp(top_ref[...] - top) + total(jnp.exp(z - top))
            score_ref[...] += total(jnp.where(q == 0, 0, q * z))
            mass_ref[...] += total(q)
            share_ref[...] += total(jnp.where(labels == index, weight, 0))
            top_ref[...] = top

    per_class = pl.BlockSpec((1, classes.tile), lambda part, t, step, s: (0, parts.index(part, step)))
    sums = pallas_call(
        sums_kernel,
        [ShapeDtypeStruct((parts.count, *labels.shape), jnp.float32)] * 5,
        name="linear_cross_entropy",
        grid=(parts.count, tokens.count, parts.steps, k.count),
        in_specs=[
            pl.BlockSpec((tokens.tile, k.tile), lambda part, t, step, s: (t, s)),
            pl.BlockSpec((classes.tile, k.tile), lambda part, t, step, s: (parts.index(part, step), s)),
            per_class,
            per_class,
            pl.BlockSpec((tokens.tile, 1), lambda part, t, step, s: (t, 0)),
        ],
        out_specs=[pl.BlockSpec((None, tokens.tile, 1), lambda part, t, step, s: (part, t, 0))] * 5,
        scratch_shapes=[pltpu.VMEM((tokens.tile, classes.tile), jnp.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 2 + ("arbitrary",) * 2),
    )(x, w, bias[None], weight[None], labels)

    def merge(row: Row, labels: Array, tops: Array, exps: Array, *others: Array) -> tuple[Array, ...]:
        top, is_ignored = row.max(tops), labels == loss.ignore_index
        log_sum, (score, mass, share) = jnp.log(row.sum(exps * jnp.exp(tops - top))), map(row.sum, others)
        mass = jnp.where((labels >= 0) & (labels < loss.classes), mass, jnp.nan)
        token_loss = (mass * top - score) + mass * log_sum
        return jnp.where(is_ignored, 0, token_loss), jnp.where(is_ignored, 0, share), top, log_sum, mass

    outputs = [ShapeDtypeStruct((1, *labels.shape), jnp.float32)] * 5
    merged = map_rows(merge, labels, *sums, axes=[0], outputs=outputs, name="linear_cross_entropy_parts")
    return [y[0] for y in merged]


@tiled
def _gradients(target: Target, loss: Loss, saved: Any, dy: Array) -> tuple[Array, Array, Array]:
    x, w, bias, weight, labels, *statistics = saved
    name = "linear_cross_entropy_backward"
    chunks = pl.cdiv(loss.classes, target.max_tile or target.pick(cpu=2048, tpu=2048, gpu=8192))
    size = min(128 * pl.cdiv(loss.classes, 128 * chunks), target.max_tile or loss.classes, loss.classes)
    # A probability over the number of tokens is too small for float16, but bfloat16 has the range.
    dz_type = jnp.bfloat16 if target.factor_type(x.dtype) == jnp.bfloat16 else jnp.float32

    def logit_gradient(product: Array, bias: Array, weight: Array, index: Array, *by_token: Array) -> Array:
        labels, dy, top, log_sum, mass = by_token
        dz = dy * (jnp.exp(product + bias - top - log_sum) * mass - loss.wanted(labels, index, weight))
        return jnp.where((labels == loss.ignore_index) | (index < 0), 0, dz)

    def one_chunk(gradients: tuple[Array, Array, Array], first: Array) -> Any:
        dx, dw, db = gradients
        # Padding W would copy it, so the last chunk moves back to end at the last class. The classes that
        # it then shares with the chunk before get the index -1 and a gradient of 0. That chunk runs later.
        start = jnp.minimum(first, loss.classes - size)
        index = start + jnp.arange(size, dtype=jnp.int32)
        w_part, *by_class = (lax.dynamic_slice_in_dim(a, start, size) for a in (w, bias, weight))
        extras = *by_class, jnp.where(index < first, -1, index), labels, dy, *statistics

        dz = multiply_tiles(
            x, w_part, *extras, transpose_b=True, epilogue=logit_gradient, dtype=dz_type, name=name
        )
        dx = multiply_tiles(dz, w_part, dx, epilogue=jnp.add, dtype=dx.dtype, name=f"{name}_input")
        dw_part = multiply_tiles(dz, x, transpose_a=True, dtype=w.dtype, name=f"{name}_weight")
        db_part = sum_like(by_class[0], lambda dz: dz, dz, name=f"{name}_bias")
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return (dx, put(dw, dw_part), put(db, db_part)), None

    zeros = jnp.zeros_like(x, jnp.float32), jnp.zeros_like(w), jnp.zeros_like(bias)
    firsts = jnp.arange(0, loss.classes, size, dtype=jnp.int32)
    (dx, dw, db), _ = lax.scan(one_chunk, zeros, firsts, reverse=True)
    return dx.astype(x.dtype), dw, db


def _forward(loss: Loss, *arrays: Array) -> Any:
    losses, counts, *statistics = _token_losses(loss, *arrays)
    return (losses, counts), (*arrays, *statistics)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(loss: Loss, *arrays: Array) -> tuple[Array, Array]:
    return _forward(loss, *arrays)[0]


_differentiable.defvjp(_forward, lambda loss, saved, dy: (*_gradients(loss, saved, dy[0]), None, None))


@jitted
def _linear_cross_entropy(
    loss: Loss, input: Array, w: Array, bias: Array | None, weight: Array | None, target: Array
) -> Array:
    x, labels = input.reshape(target.size, w.shape[1]), target.reshape(-1, 1).astype(jnp.int32)
    bias = jnp.zeros(loss.classes, jnp.float32) if bias is None else bias
    weight = jnp.ones(loss.classes, jnp.float32) if weight is None else weight
    losses, counts = _differentiable(loss, *vary_together((x, w, bias, weight, labels)))
    y = losses.reshape(target.shape) if loss.reduction == "none" else reductions.sum(losses)
    if loss.reduction == "mean":
        count = reductions.sum(lax.stop_gradient(counts))
        y = apply_elementwise(jnp.divide, y, count, name="linear_cross_entropy_mean")
    return y.astype(input.dtype)


def _check_arrays(input: Array, linear_weight: Array, target: Array, **by_class: Array | None) -> None:
    arguments.floats(input=input, linear_weight=linear_weight)
    arguments.optional_floats(**by_class)
    if linear_weight.ndim > 2:
        raise NotImplementedError(
            f"A linear_weight of more than two axes is not built, but got shape {linear_weight.shape}. "
            "Use zoo.linear and zoo.cross_entropy."
        )
    if input.ndim == 0 or linear_weight.shape[1:] != input.shape[-1:] or len(linear_weight) == 0:
        raise ValueError(
            "linear_cross_entropy needs input [..., width] and linear_weight [classes, width], with at least "
            f"one class, but got shapes {input.shape} and {linear_weight.shape}. For a weight stored as "
            "[width, classes], pass linear_weight.T."
        )
    classes = len(linear_weight)
    check_one_per_class(classes, **by_class)
    if is_float(target) and target.shape == (*input.shape[:-1], classes):
        raise NotImplementedError(
            "A target of probabilities is not built: it is as large as the logits, so nothing would be "
            "saved. Use zoo.linear and zoo.cross_entropy."
        )
    arguments.integers("target", target)
    if target.shape != input.shape[:-1]:
        raise ValueError(
            f"target must have one class for each row of the input, shape {input.shape[:-1]}, but has shape "
            f"{target.shape}."
        )


@operator(
    family="transformer",
    reference=linear_cross_entropy_reference,
    cases=cases.LINEAR_CROSS_ENTROPY,
    flops=lambda input, linear_weight, *_, **__: 2 * math.prod(input.shape[:-1]) * linear_weight.size,
)
def linear_cross_entropy(
    input: Float[Array, "*tokens width"],
    linear_weight: Float[Array, "classes width"],
    target: Int[Array, "*tokens"],
    *,
    linear_bias: Float[Array, "classes"] | None = None,
    weight: Float[Array, "classes"] | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: None = None,
) -> Float[Array, ""] | Float[Array, "*tokens"]:
    r"""The cross entropy of a linear layer's logits, without holding the logits in memory.

    $$\ell = \text{cross_entropy}(x W^\top + b, \, t)$$

    Args:
        input: [..., width].
        linear_weight: [classes, width]. More axes are not built.
        target: Class indices, [...]. Probabilities are not built.
        linear_bias: [classes].
        weight: [classes]: how much each class counts. It gets no gradient.
        reduction: `"none"`, `"sum"` or `"mean"`. The mean divides by the sum of the targets' weights. If
            every target is ignored it is NaN, and its gradient is 0.
        ignore_index: A target with this index, by default -100, adds no loss and no gradient, and does not
            count in the mean.
        label_smoothing: The share of the target that is spread evenly over all classes.
        options: Not built: the work is always done in chunks.

    Returns:
        A scalar, or with `reduction="none"` the target's shape.

    Differences from PyTorch:
        The input may have any number of leading axes. The logits of a 16-bit input are not rounded to 16
        bits. Under `jax.jit` the targets are not known in time to refuse one that is not a class. Such a
        target gives NaN.

    Examples:
        >>> loss = zoo.linear_cross_entropy(jnp.ones((2, 4)), jnp.ones((10, 4)), jnp.array([3, -100]))
        >>> print(f"{loss:.4f}")  # log 10
        2.3026
    """
    arguments.not_built(options=options is not None)
    _check_arrays(input, linear_weight, target, linear_bias=linear_bias, weight=weight)
    smoothing = check_options(reduction, label_smoothing)
    ignored = -100 if ignore_index is None else arguments.whole_number("ignore_index", ignore_index)
    loss = Loss(len(linear_weight), ignored, reduction, smoothing)
    check_class_indices(target, loss.classes, ignored)
    return _linear_cross_entropy(loss, input, linear_weight, linear_bias, weight, target)
