"""Cross entropy, straight from the logits.

Every option comes down to a number q for each class, which says how much that class is wanted. With the
target t as probabilities (an index stands for a single 1), C classes, weights w and smoothing ε:

    q = w ((1 − ε) t + ε / C)        loss = −Σ q log softmax(x)        dx = softmax(x) Σ q − q

The logits of a language model are its largest array, so the forward kernel reads them once, and writes only
a few numbers for each row. With m the row's maximum,

    loss = Σ q (m − x) + (Σ q) log Σ exp(x − m)

The kernel walks through the tiles of classes with the largest logit so far in place of m. When a tile raises
it, the sums are corrected: this is the online softmax that flash attention uses too.
"""

import dataclasses
import functools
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
from zoo.core.operands import is_float, like, reduced_shape, vary_together
from zoo.core.registry import operator, per_element
from zoo.core.target import Target
from zoo.ops.nn.cases import cross_entropy as cases
from zoo.templates.broadcasting import Layout, broadcast_spec, for_each_matrix, load_all
from zoo.templates.elementwise import map_tiles
from zoo.templates.reduce import MAX, SUM, Reduction, sum_like, sum_over


def cross_entropy_reference(
    input: Array,
    target: Array,
    weight: Array | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    axis = min(1, input.ndim - 1)
    log_p = jax.nn.log_softmax(jnp.moveaxis(input, axis, -1))
    classes = log_p.shape[-1]
    weight = jnp.ones(classes) if weight is None else weight
    if _is_soft(target):
        t, counts, ignored = jnp.moveaxis(target, axis, -1), jnp.ones(log_p.shape[:-1]), jnp.array(False)
    else:
        target = target.reshape(log_p.shape[:-1])
        t, ignored = jax.nn.one_hot(target, classes), target == ignore_index
        weight = lax.stop_gradient(weight)
        counts = jnp.where(ignored, 0, (weight * t).sum(-1))
    q = weight * ((1 - label_smoothing) * t + label_smoothing / classes)
    losses = jnp.where(ignored, 0, -(q * jnp.where((q == 0) & jnp.isinf(log_p), 0, log_p)).sum(-1))
    if reduction == "none":
        return losses
    return losses.sum() / (counts.sum() if reduction == "mean" else 1)


def _is_soft(labels: Array) -> bool:
    """Whether the target holds probabilities, and not class indices."""
    return jnp.issubdtype(labels.dtype, jnp.floating)


@dataclasses.dataclass(frozen=True)
class Loss:
    """The options, and the arithmetic on tiles that both directions share."""

    classes: int
    ignore_index: int
    reduction: str
    smoothing: float

    def wanted(self, labels: Array, index: Array, weight: Array) -> Array:
        """q, for the classes whose numbers are in `index`. A one-hot target exists only here, in a tile."""
        t = labels if _is_soft(labels) else (labels == index).astype(jnp.float32)
        return weight * ((1 - self.smoothing) * t + self.smoothing / self.classes if self.smoothing else t)

    def unless_ignored(self, labels: Array, value: Array) -> Array:
        return value if _is_soft(labels) else jnp.where(labels == self.ignore_index, 0, value)


def _times(q: Array, value: Array) -> Array:
    """q × value, in which a class that is not wanted adds nothing, even if its logit is -inf."""
    return jnp.where(q == 0, 0, q * value)


@tiled
def _row_losses(target: Target, loss: Loss, *arrays: Array) -> list[Array]:
    """From logits, labels, class numbers and weights: each row's loss, share, m, log Σ exp(x − m) and Σ q."""
    layout = Layout.of(arrays, [1])
    (dim,), inputs = layout.reduced_in_tile, [layout.merge(x) for x in arrays]
    rows, columns = target.tiles(
        {"rows": layout.sizes[-2], "columns": layout.sizes[-1]},
        cpu=(1, 2**15),
        tpu=(8, 2**14),
        gpu=(1, 2**12),
        stretch=True,
    )
    # The classes lie along a tile's rows, or down its columns if the input has more axes after them.
    (classes, others), tile = (columns, rows) if dim == 1 else (rows, columns), (rows.tile, columns.tile)

    def loss_kernel(
        in_refs: Any, gap_ref: Any, share_ref: Any, top_ref: Any, exp_ref: Any, mass_ref: Any
    ) -> None:
        """The outputs are the accumulators: Σ q (m − x), the target's weight, m, Σ exp(x − m) and Σ q."""
        c = pl.program_id(1)
        x, labels, index, weight = load_all(in_refs, arrays)

        def over_classes(value: Array, how: Reduction = SUM) -> Array:
            return how.of_tile(jnp.broadcast_to(value, tile), [(dim, classes, c)])

        @pl.when(c == 0)
        def _() -> None:
            for ref in (gap_ref, share_ref, exp_ref, mass_ref):
                ref[...] = jnp.zeros_like(ref)
            # m starts finite, so that a whole tile of -inf does not lead to -inf − -inf, which is NaN.
            top_ref[...] = jnp.full_like(top_ref, jnp.finfo(jnp.float32).min)

        q, old_top = loss.wanted(labels, index, weight), top_ref[...]
        top, mass = jnp.maximum(old_top, over_classes(x, MAX)), over_classes(q)
        is_smoothed = loss.smoothing and not _is_soft(labels)
        exp_ref[...] = exp_ref[...] * jnp.exp(old_top - top) + over_classes(jnp.exp(x - top))
        gap_ref[...] += _times(mass_ref[...], top - old_top) + over_classes(_times(q, top - x))
        share_ref[...] += over_classes(jnp.where(labels == index, weight, 0)) if is_smoothed else mass
        mass_ref[...] += mass
        top_ref[...] = top

        @pl.when(c == classes.count - 1)
        def _() -> None:
            exp_ref[...] = jnp.log(exp_ref[...])
            if _is_soft(arrays[1]):
                share_ref[...] = jnp.ones_like(share_ref)
                gap_ref[...] += mass_ref[...] * exp_ref[...]
                return
            labels = in_refs[1][...]
            mass_ref[...] = jnp.where((labels >= 0) & (labels < loss.classes), mass_ref[...], jnp.nan)
            gap_ref[...] = loss.unless_ignored(labels, gap_ref[...] + mass_ref[...] * exp_ref[...])
            share_ref[...] = loss.unless_ignored(labels, share_ref[...])

    def tiles_of(x: Any) -> pl.BlockSpec:
        return broadcast_spec(x, tile, lambda i, c: (i, c) if dim == 1 else (c, i))

    per_row = ShapeDtypeStruct(reduced_shape(layout.sizes[-2:], [dim]), jnp.float32)
    launch = pallas_call(
        loss_kernel,
        [per_row] * 5,
        name="cross_entropy",
        grid=(others.count, classes.count),
        in_specs=[[tiles_of(x) for x in inputs]],
        out_specs=[tiles_of(per_row)] * 5,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
    )
    return [y.reshape(reduced_shape(layout.shape, [1])) for y in for_each_matrix(launch, inputs)]


def _forward(loss: Loss, x: Array, labels: Array, index: Array, weight: Array) -> tuple[Array, Any]:
    def add_up(rows: Array, name: str) -> Array:
        return sum_over(rows, range(rows.ndim), name=f"cross_entropy_{name}")

    y, shares, *statistics = _row_losses(loss, x, labels, index, weight)
    divisor = jnp.ones((), jnp.float32)
    if loss.reduction != "none":
        y = add_up(y, "sum")
    if loss.reduction == "mean":
        divisor = add_up(shares, "divisor")
        (y,) = map_tiles(jnp.divide, y, divisor, outputs=[like(y)], name="cross_entropy_mean")
    return y.astype(x.dtype), (divisor, x, labels, index, weight, *statistics)


def _backward(loss: Loss, saved: Any, dy: Array) -> tuple[Array, Array | None, None, Array | None]:
    def gradients(dy: Array, divisor: Array, *tiles: Array) -> tuple[Array, Array, Array]:
        """For the logits, for a soft target, and the terms of the sum for the weights."""
        x, labels, index, weight, top, log_sum, mass = tiles
        g, log_p = dy / divisor, x - top - log_sum
        dx = g * (jnp.exp(log_p) * mass - loss.wanted(labels, index, weight))
        d_labels = -g * (1 - loss.smoothing) * weight * log_p
        d_weight = -g * _times(loss.wanted(labels, index, jnp.ones_like(weight)), log_p)
        return loss.unless_ignored(labels, dx), d_labels, d_weight

    def one(n: int) -> Any:
        return lambda *tiles: gradients(*tiles)[n]

    # Each gradient has its own kernel, so that the compiler can drop those that nobody asked for.
    _, x, labels, _, weight, *_ = saved
    name = "cross_entropy_backward"
    (dx,) = map_tiles(one(0), dy, *saved, outputs=[like(x)], name=name)
    if not _is_soft(labels):
        return dx, None, None, None
    (d_labels,) = map_tiles(one(1), dy, *saved, outputs=[like(labels)], name=f"{name}_target")
    return dx, d_labels, None, sum_like(weight, one(2), dy, *saved, name=f"{name}_weight")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(loss: Loss, x: Array, labels: Array, index: Array, weight: Array) -> Array:
    return _forward(loss, x, labels, index, weight)[0]


_differentiable.defvjp(_forward, _backward)


def by_class(input: Array, target: Array, weight: Array | None) -> tuple[Array, Array, Array, Array]:
    """Lay out the input, the target, the classes' numbers and their weights, so that they broadcast."""
    x = input[None] if input.ndim == 1 else input
    if _is_soft(target):
        labels = target.reshape(x.shape)
    else:
        labels = target.astype(jnp.int32).reshape(reduced_shape(x.shape, [1]))
    per_class = (x.shape[1],) + (1,) * (x.ndim - 2)
    index = jnp.arange(x.shape[1], dtype=jnp.int32).reshape(per_class)
    weight = jnp.ones((), jnp.float32) if weight is None else weight.reshape(per_class)
    return vary_together((x, labels, index, weight))


@jitted
def _cross_entropy(loss: Loss, input: Array, target: Array, weight: Array | None) -> Array:
    y = _differentiable(loss, *by_class(input, target, weight))
    return y.reshape(without_classes(input.shape) if loss.reduction == "none" else ())


def without_classes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[:1] + shape[2:] if len(shape) > 1 else ()


def check_options(reduction: str, label_smoothing: float) -> float:
    """Require a known reduction and a smoothing from 0 to 1, and give the smoothing."""
    arguments.one_of("reduction", reduction, ("none", "sum", "mean"))
    smoothing = arguments.number("label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, but got {smoothing}.")
    return smoothing


def check_one_per_class(classes: int, **arrays: Array | None) -> None:
    for name, array in arrays.items():
        if array is not None and array.shape != (classes,):
            raise ValueError(
                f"{name} must have one value a class, shape ({classes},), but has shape {array.shape}."
            )


def check_class_indices(target: Array, classes: int, ignore_index: int) -> None:
    """Refuse a target that is no class. Under `jax.jit` its values are unknown, and the loss is NaN."""
    fix = "If that marks padding, pass ignore_index={0}."
    arguments.between("Targets", target, 0, classes - 1, fix, ignored=ignore_index)


def class_count(input: Array, weight: Array | None) -> int:
    """Require an input with at least one class, and a weight for each."""
    arguments.floats(input=input)
    arguments.optional_floats(weight=weight)
    classes = input.shape[min(1, input.ndim - 1)] if input.ndim else 0
    if classes == 0:
        raise ValueError(
            f"input must be [batch, classes, ...] or [classes], with at least one class, "
            f"but has shape {input.shape}."
        )
    check_one_per_class(classes, weight=weight)
    return classes


def _check_soft_target(input: Array, target: Array, ignore_index: int) -> None:
    arguments.floats(target=target)
    if target.shape != input.shape:
        raise ValueError(
            f"A target of probabilities must have the input's shape, {input.shape}, but has shape "
            f"{target.shape}. If it holds class indices, use target.astype(jnp.int32)."
        )
    if ignore_index >= 0:
        raise ValueError(
            f"ignore_index needs a target of class indices, but got {ignore_index} with "
            "probabilities. To leave a row out, set its probabilities to 0."
        )


def check_class_target(input: Array, target: Array, ignore_index: int) -> None:
    arguments.integers("target", target)
    rows = without_classes(input.shape)
    if target.shape not in (rows, rows or (1,)):
        raise ValueError(
            f"A target of class indices must have shape {rows} for an input of shape {input.shape}, but has "
            f"shape {target.shape}. The classes are axis 1 of the input: if yours are last, pass "
            "input.reshape(-1, classes) and target.reshape(-1)."
        )
    check_class_indices(target, input.shape[min(1, input.ndim - 1)], ignore_index)


@operator(
    family="probability", reference=cross_entropy_reference, cases=cases.CROSS_ENTROPY, flops=per_element(7)
)
def cross_entropy(
    input: Float[Array, "batch classes *more"],
    target: Int[Array, "batch *more"] | Float[Array, "batch classes *more"],
    weight: Float[Array, "classes"] | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Float[Array, ""] | Float[Array, "batch *more"]:
    r"""The loss of a classifier: how improbable its logits make the target.

    $$\ell = -\sum_c w_c \left((1 - \epsilon) \, t_c + \frac{\epsilon}{C}\right)
    \log \operatorname{softmax}(x)_c$$

    Args:
        input: Logits, [batch, classes, ...] or [classes].
        target: Class indices, in the input's shape without the classes, or probabilities, in the input's
            shape.
        weight: [classes]. It gets a gradient only with a target of probabilities.
        size_average: Not built: PyTorch has replaced it with `reduction`.
        ignore_index: A target with this index adds no loss and no gradient, and does not count in the mean.
        reduce: Not built: PyTorch has replaced it with `reduction`.
        reduction: `"none"`, `"sum"` or `"mean"`. With class indices the mean divides by the sum of the
            targets' weights. If every target is ignored it is NaN, and its gradient is 0.
        label_smoothing: The share $\epsilon$ of the target that is spread evenly over all classes.

    Returns:
        A scalar, or with `reduction="none"` the input's shape without the classes.

    Differences from PyTorch:
        Under `jax.jit` the targets are not known in time to refuse one that is not a class. Such a target
        gives NaN. A logit of -inf adds nothing where the target's probability or weight is 0, and an
        ignored row has a gradient of 0 even if it holds NaN; PyTorch gives NaN for both.

    Examples:
        >>> print(f"{zoo.cross_entropy(jnp.zeros((2, 10)), jnp.array([3, -100])):.4f}")  # log 10
        2.3026
    """
    arguments.not_built(size_average=size_average is not None, reduce=reduce is not None)
    classes, smoothing = class_count(input, weight), check_options(reduction, label_smoothing)
    loss = Loss(classes, arguments.whole_number("ignore_index", ignore_index), reduction, smoothing)
    check_target = _check_soft_target if is_float(target) else check_class_target
    check_target(input, target, loss.ignore_index)
    return _cross_entropy(loss, input, target, weight)
