"""Cross entropy, straight from the logits.

Every option comes down to a number q for each class, which says how much that class is wanted. With the
target t as probabilities (an index stands for a single 1), C classes, weights w and smoothing ε:

    q = w ((1 − ε) t + ε / C)        loss = −Σ q log softmax(x)        dx = softmax(x) Σ q − q

The logits of a language model are its largest array, so the forward kernel reads them once, and writes only
a few numbers for each row. With m the row's maximum,

    loss = Σ q (m − x) + (Σ q) log Σ exp(x − m)

The kernel folds over tiles of classes with the largest logit so far in place of m. When a tile raises it,
the sums are corrected: this is the online softmax that flash attention uses too.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jaxtyping import Float, Int

from zoo.core import arguments
from zoo.core.compiled import compiled, is_array, vary_together
from zoo.core.launch import Ids, Refs
from zoo.core.registry import operator, per_element
from zoo.core.target import Target, per_target
from zoo.ops.nn.cases import cross_entropy as cases
from zoo.templates.elementwise import map_tiles
from zoo.templates.fold import fold
from zoo.templates.reduce import MAX, SUM, reduce_tiles, sum_like
from zoo.templates.sheet import Layout, Sheet, like, load_inputs, reduced_shape, restore, store_outputs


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
    side = min(1, input.ndim - 1)
    log_p = jax.nn.log_softmax(jnp.moveaxis(input, side, -1))
    classes = log_p.shape[-1]
    weight = jnp.ones(classes) if weight is None else weight
    if _is_soft(target):
        t, counts, ignored = jnp.moveaxis(target, side, -1), jnp.ones(log_p.shape[:-1]), jnp.array(False)
    else:
        target = target.reshape(log_p.shape[:-1])
        t, weight, ignored = (
            jax.nn.one_hot(target, classes),
            lax.stop_gradient(weight),
            target == ignore_index,
        )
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
class _Loss:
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


class _Sums(NamedTuple):
    """What a row keeps of the classes seen so far."""

    top: Array  # m, the largest logit
    exp: Array  # Σ exp(x − m)
    gap: Array  # Σ q (m − x)
    mass: Array  # Σ q
    share: Array  # the target class's weight: what the row counts for in a mean


def _times(q: Array, value: Array) -> Array:
    """q × value, in which a class that is not wanted adds nothing, even if its logit is -inf."""
    return jnp.where(q == 0, 0, q * value)


@per_target
def _row_losses(target: Target, loss: _Loss, *arrays: Array) -> list[Array]:
    """From logits, labels, class numbers and weights: each row's loss, share, m, log Σ exp(x − m) and Σ q."""
    sheet = Sheet.tiled(target, Layout.of(arrays, [1]))

    def init() -> _Sums:
        zero = jnp.zeros(reduced_shape(sheet.tile, sheet.reduced_dims), jnp.float32)
        # m starts finite, so that a whole tile of -inf does not lead to -inf − -inf, which is NaN.
        return _Sums(jnp.full_like(zero, jnp.finfo(jnp.float32).min), zero, zero, zero, zero)

    def step(ids: Ids, refs: Refs, old: _Sums) -> _Sums:
        x, labels, index, weight = load_inputs(refs, arrays)
        total = functools.partial(SUM.of_tile, sheet, ids)
        q = loss.wanted(labels, index, weight)
        top = jnp.maximum(old.top, MAX.of_tile(sheet, ids, x))
        mass = share = total(q)
        if loss.smoothing and not _is_soft(labels):
            share = total(jnp.where(labels == index, weight, 0))
        return _Sums(
            top=top,
            exp=old.exp * jnp.exp(old.top - top) + total(jnp.exp(x - top)),
            gap=old.gap + _times(old.mass, top - old.top) + total(_times(q, top - x)),
            mass=old.mass + mass,
            share=old.share + share,
        )

    def finish(ids: Ids, refs: Refs, sums: _Sums) -> None:
        log_sum, mass, share = jnp.log(sums.exp), sums.mass, jnp.ones_like(sums.share)
        row_loss = sums.gap + mass * log_sum
        if not _is_soft(arrays[1]):
            labels = refs.in1[...]
            is_class = (labels >= 0) & (labels < loss.classes)
            mass = jnp.where(is_class, mass, jnp.nan)
            row_loss = loss.unless_ignored(labels, jnp.where(is_class, row_loss, jnp.nan))
            share = loss.unless_ignored(labels, sums.share)
        store_outputs(refs, [row_loss, share, sums.top, log_sum, mass])

    outputs = [ShapeDtypeStruct(reduced_shape(arrays[0].shape, [1]), jnp.float32)] * 5
    results = fold(
        target,
        init,
        step,
        finish,
        name="cross_entropy",
        grid=sheet.grid,
        over=sheet.layout.reduced,
        inputs=sheet.operands("in", arrays),
        outputs=sheet.operands("out", outputs),
    )
    return restore(results, outputs)


def _forward(loss: _Loss, x: Array, labels: Array, index: Array, weight: Array) -> tuple[Array, Any]:
    def add_up(rows: Array, name: str) -> Array:
        return reduce_tiles(lambda tile: tile, rows, axes=range(rows.ndim), name=f"cross_entropy_{name}")

    y, shares, *statistics = _row_losses(loss, x, labels, index, weight)
    divisor = jnp.ones((), jnp.float32)
    if loss.reduction != "none":
        y = add_up(y, "sum")
    if loss.reduction == "mean":
        divisor = add_up(shares, "divisor")
        (y,) = map_tiles(jnp.divide, y, divisor, outputs=[like(y)], name="cross_entropy_mean")
    return y.astype(x.dtype), (divisor, x, labels, index, weight, *statistics)


def _backward(loss: _Loss, saved: Any, dy: Array) -> tuple[Array, Array | None, None, Array | None]:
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
def _differentiable(loss: _Loss, x: Array, labels: Array, index: Array, weight: Array) -> Array:
    return _forward(loss, x, labels, index, weight)[0]


_differentiable.defvjp(_forward, _backward)


@compiled
def _cross_entropy(loss: _Loss, input: Array, target: Array, weight: Array | None) -> Array:
    """Lay every array out so that it broadcasts to [batch, classes, ...]."""
    x = input[None] if input.ndim == 1 else input
    if _is_soft(target):
        labels = target.reshape(x.shape)
    else:
        labels = target.astype(jnp.int32).reshape(reduced_shape(x.shape, [1]))
    per_class = (loss.classes,) + (1,) * (x.ndim - 2)
    index = jnp.arange(loss.classes, dtype=jnp.int32).reshape(per_class)
    weight = jnp.ones((), jnp.float32) if weight is None else weight.reshape(per_class)
    y = _differentiable(loss, *vary_together((x, labels, index, weight)))
    return y.reshape(_without_classes(input.shape) if loss.reduction == "none" else ())


def _without_classes(shape: tuple[int, ...]) -> tuple[int, ...]:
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
    if isinstance(target, jax.core.Tracer):
        return
    ids = np.asarray(target)
    if (outside := ids[((ids < 0) | (ids >= classes)) & (ids != ignore_index)]).size:
        raise ValueError(
            f"Targets must be from 0 to {classes - 1}, but got {outside[0]}. If that marks padding, "
            f"pass ignore_index={outside[0]}."
        )


def _check_target(loss: _Loss, input: Array, target: Array) -> None:
    if is_array(target) and _is_soft(target):
        arguments.floats(target=target)
        if target.shape != input.shape:
            raise ValueError(
                f"A target of probabilities must have the input's shape, {input.shape}, but has shape "
                f"{target.shape}. If it holds class indices, use target.astype(jnp.int32)."
            )
        if loss.ignore_index >= 0:
            raise ValueError(
                f"ignore_index needs a target of class indices, but got {loss.ignore_index} with "
                "probabilities. To leave a row out, set its probabilities to 0."
            )
        return
    arguments.integers("target", target)
    rows = _without_classes(input.shape)
    if target.shape not in (rows, rows or (1,)):
        raise ValueError(
            f"A target of class indices must have shape {rows} for an input of shape {input.shape}, but has "
            f"shape {target.shape}. The classes are side 1 of the input: if yours are last, pass "
            "input.reshape(-1, classes) and target.reshape(-1)."
        )
    check_class_indices(target, loss.classes, loss.ignore_index)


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
    arguments.floats(input=input)
    arguments.optional_floats(weight=weight)
    smoothing = check_options(reduction, label_smoothing)
    classes = input.shape[min(1, input.ndim - 1)] if input.ndim else 0
    if classes == 0:
        raise ValueError(
            f"input must be [batch, classes, ...] or [classes], with at least one class, "
            f"but has shape {input.shape}."
        )
    check_one_per_class(classes, weight=weight)
    loss = _Loss(classes, arguments.whole_number("ignore_index", ignore_index), reduction, smoothing)
    _check_target(loss, input, target)
    return _cross_entropy(loss, input, target, weight)
