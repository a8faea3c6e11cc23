"""Batch, instance and group normalization: the norms with a weight and a bias for each channel.

    y = (x − mean) / √(var + ε) w + b

They are layer normalization with another idea of a "row", and they use its kernels. For x [N, C, H, W]:

    batch_norm      one mean and variance for each channel, over N, H and W
    instance_norm   one for each image and channel, over H and W
    group_norm      one for each image and group of channels, over the group, H and W

The first two can also keep running averages of their statistics, and use those at inference. Nothing is
reduced then, and the norm is an elementwise kernel.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.operands import like
from zoo.core.registry import operator, per_element
from zoo.ops.nn.cases import channel_norm as cases
from zoo.ops.nn.norm import Norm, normalize
from zoo.templates.elementwise import apply_elementwise, map_tiles
from zoo.templates.reduce import sum_over


def _along(dim: int, x: Array, values: Any) -> Any:
    """A value for each channel, or None, shaped to broadcast along one axis of `x`."""
    return None if values is None else values.reshape(len(values), *[1] * (x.ndim - 1 - dim))


def batch_norm_reference(
    input: Array,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    return_stats: bool = False,
    layout: str = "NCHW",
    each_image: bool = False,
) -> Any:
    mean, variance = stats = lax.stop_gradient((running_mean, running_var))
    if input.size == 0:
        return (input, *stats) if return_stats else input
    dim = -1 if layout.endswith("C") else 1
    x = jnp.moveaxis(input, dim, -1)
    if training:
        axes = tuple(range(int(each_image), x.ndim - 1))
        mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
        if return_stats:
            new = x.mean(axes), x.var(axes, ddof=1)
            stats = tuple(
                (1 - momentum) * old + momentum * now.reshape(-1, len(old)).mean(0)
                for old, now in zip(stats, new, strict=True)
            )
    y = (x - mean) / jnp.sqrt(variance + eps) * (1 if weight is None else weight) + (
        0 if bias is None else bias
    )
    y = jnp.moveaxis(y, -1, dim)
    return (y, *lax.stop_gradient(stats)) if return_stats else y


def instance_norm_reference(input: Array, *args: Any, **options: Any) -> Any:
    """The arguments are those of batch_norm, in which `use_input_stats` is called `training`."""
    if len(args) < 5:
        options["training"] = options.pop("use_input_stats", True)
    return batch_norm_reference(input, *args, each_image=True, **options)


def group_norm_reference(
    input: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    layout: str = "NCHW",
) -> Array:
    dim = -1 if layout.endswith("C") else 1
    x = jnp.moveaxis(input, dim, 1)
    rows = x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    rows = (rows - rows.mean(-1, keepdims=True)) / jnp.sqrt(rows.var(-1, keepdims=True) + eps)
    y = jnp.moveaxis(rows.reshape(x.shape), 1, -1)
    return jnp.moveaxis(y * (1 if weight is None else weight) + (0 if bias is None else bias), -1, dim)


def _with_running_stats(norm: Norm, x: Array, mean: Array, variance: Array, weight: Any, bias: Any) -> Array:
    """Inference: the statistics are constants, so each element stands alone."""

    def forward(x: Array, mean: Array, variance: Array, weight: Array, bias: Array) -> Array:
        return (x - mean) * (lax.rsqrt(variance + norm.eps) * weight) + bias

    weight = jnp.ones((), jnp.float32) if weight is None else weight
    bias = jnp.zeros((), jnp.float32) if bias is None else bias
    return apply_elementwise(forward, x, mean, variance, weight, bias, name=f"{norm.name}_inference")


def _moved_towards(old: Array, new: Array, momentum: float, *, correction: float = 1.0, name: str) -> Array:
    """A running statistic [channels], one step nearer to the average of `new` over the batch."""
    images = len(new)
    new = lax.stop_gradient(new).reshape(images, len(old))
    if images > 1:
        new = sum_over(new, [0], name=f"{name}_sum")

    def update(old: Array, total: Array) -> Array:
        return (1 - momentum) * old + momentum * correction / images * total

    return map_tiles(update, old, new[0], outputs=[like(old)], name=name)[0]


def _norm_with_stats(
    norm: Norm, dim: int, x: Array, stats: Any, weight: Any, bias: Any, momentum: float, training: bool
) -> tuple[Array, Any, Any]:
    """Batch or instance normalization with the channels on `dim`, and the running statistics after it."""
    running_mean, running_var = lax.stop_gradient(stats)
    weight, bias = _along(dim, x, weight), _along(dim, x, bias)
    if not training:
        mean, variance = _along(dim, x, running_mean), _along(dim, x, running_var)
        return _with_running_stats(norm, x, mean, variance, weight, bias), running_mean, running_var

    y, mean, variance = normalize(norm, x, weight, bias)
    if running_mean is None or x.size == 0:
        return y, running_mean, running_var
    # The running variance estimates that of all the data, so it divides by n − 1 where the norm divides by n.
    n = math.prod(x.shape[axis] for axis in norm.axes)
    return (
        y,
        _moved_towards(running_mean, mean, momentum, name=f"{norm.name}_running_mean"),
        _moved_towards(
            running_var, variance, momentum, correction=n / (n - 1), name=f"{norm.name}_running_var"
        ),
    )


def _channel_axis(input: Array, layout: str, **per_channel: Array | None) -> int:
    """Check the arrays, and say which axis of the input holds the channels."""
    arguments.floats(input=input)
    arguments.optional_floats(**per_channel)
    if input.ndim < 2:
        raise ValueError(
            f"input must have a batch axis and a channel axis, but has shape {input.shape}. "
            "For a batch of one, pass input[None]."
        )
    dim = input.ndim - 1 if arguments.channels_last(layout, input.ndim - 2) else 1
    for name, values in per_channel.items():
        if values is not None and values.shape != (input.shape[dim],):
            raise ValueError(
                f"{name} must have one value a channel, shape ({input.shape[dim]},), but has shape "
                f"{values.shape}. With layout={layout!r} the channels are axis {dim} of {input.shape}."
            )
    return dim


def _check_stats(norm: Norm, input: Array, stats: tuple[Any, Any], switch: str, training: bool) -> None:
    """`switch` is the name of the argument that chooses between the input's statistics and running ones."""
    if (stats[0] is None) != (stats[1] is None):
        raise ValueError(
            "running_mean and running_var go together, but only one is None. Pass both or neither."
        )
    if not arguments.flag(switch, training):
        if stats[0] is None:
            raise ValueError(
                f"With {switch}=False, running_mean and running_var are needed, but they are None. "
                f"Pass them, or {switch}=True."
            )
    elif math.prod(input.shape[axis] for axis in norm.axes) == 1:
        raise ValueError(
            f"A variance needs more than 1 value per channel, but {norm.name} finds 1 in an input of shape "
            f"{input.shape}. Pass more values, or running statistics with {switch}=False."
        )


def _batch_norm_flops(input: Array, *args: Any, training: bool = False, **_: Any) -> int:
    """A subtraction, a multiplication and an addition for each element, and four more for the statistics."""
    return (7 if (args[4] if len(args) > 4 else training) else 3) * input.size


@operator(
    family="normalization", reference=batch_norm_reference, cases=cases.BATCH_NORM, flops=_batch_norm_flops
)
@jitted
def batch_norm(
    input: Float[Array, "batch channels *pixels"],
    running_mean: Float[Array, "channels"] | None,
    running_var: Float[Array, "channels"] | None,
    weight: Float[Array, "channels"] | None = None,
    bias: Float[Array, "channels"] | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    return_stats: bool = False,
    layout: str = "NCHW",
) -> Any:
    r"""Give each channel mean 0 and variance 1 across the batch, then scale and shift it.

    $$y_c = \frac{x_c - \operatorname{mean}(x_c)}{\sqrt{\operatorname{var}(x_c) + \epsilon}} \, w_c + b_c$$

    Args:
        input: [batch, channels, ...].
        running_mean: [channels], or None when training. It gets no gradient. Like the next three, it may be
            float32 beside a 16-bit input.
        running_var: [channels], or None when training. It gets no gradient.
        weight: [channels].
        bias: [channels].
        training: Use the batch's own mean and variance, and not the running ones.
        momentum: The batch's share in the new running statistics. Its variance goes in unbiased.
        eps: Added to the variance.
        return_stats: Also return the running statistics, which change only when training.
        layout: `"NHWC"` for an input of [batch, ..., channels].

    Returns:
        An array like the input, or with `return_stats`, `(out, running_mean, running_var)`.

    Differences from PyTorch:
        The running statistics are not changed in place. To train them, pass `return_stats=True` and keep
        what comes back. `layout` is an addition.

    Examples:
        >>> x, mean, var = jnp.array([[1.0], [3.0]]), jnp.zeros(1), jnp.ones(1)
        >>> y, mean, var = zoo.batch_norm(x, mean, var, training=True, return_stats=True)
        >>> print(f"{y[0, 0]:.2f} {y[1, 0]:.2f} {mean[0]:.2f} {var[0]:.2f}")
        -1.00 1.00 0.20 1.10
    """
    stats = running_mean, running_var
    arguments.floats(input=input)
    if input.shape == (0,):  # an empty batch, which has lost its other axes as `jnp.array([])` has
        return (input, *stats) if arguments.flag("return_stats", return_stats) else input
    dim = _channel_axis(input, layout, running_mean=stats[0], running_var=stats[1], weight=weight, bias=bias)
    norm = Norm("batch_norm", tuple(n for n in range(input.ndim) if n != dim), arguments.number("eps", eps))
    _check_stats(norm, input, stats, "training", training)
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"eps must be positive, or 0 at inference, but got {eps}. The default is 1e-5.")
    momentum = arguments.number("momentum", momentum)
    results = _norm_with_stats(norm, dim, input, stats, weight, bias, momentum, training)
    return results if arguments.flag("return_stats", return_stats) else results[0]


@operator(
    family="normalization", reference=instance_norm_reference, cases=cases.INSTANCE_NORM, flops=per_element(7)
)
@jitted
def instance_norm(
    input: Float[Array, "batch channels *pixels"],
    running_mean: Float[Array, "channels"] | None = None,
    running_var: Float[Array, "channels"] | None = None,
    weight: Float[Array, "channels"] | None = None,
    bias: Float[Array, "channels"] | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    return_stats: bool = False,
    layout: str = "NCHW",
) -> Any:
    r"""Give each channel of each image mean 0 and variance 1, then scale and shift it.

    $$y_{nc} = \frac{x_{nc} - \operatorname{mean}(x_{nc})}{\sqrt{\operatorname{var}(x_{nc}) + \epsilon}}
    \, w_c + b_c$$

    Args:
        input: [batch, channels, ...].
        running_mean: [channels]. It gets no gradient. Like the next three, it may be float32 beside a
            16-bit input.
        running_var: [channels]. It gets no gradient.
        weight: [channels].
        bias: [channels].
        use_input_stats: Use each image's own mean and variance, and not the running ones.
        momentum: The share in the new running statistics of the images' means and unbiased variances,
            averaged over the batch.
        eps: Added to the variance.
        return_stats: Also return the running statistics, which change only with `use_input_stats`.
        layout: `"NHWC"` for an input of [batch, ..., channels].

    Returns:
        An array like the input, or with `return_stats`, `(out, running_mean, running_var)`.

    Differences from PyTorch:
        The running statistics are not changed in place: pass `return_stats=True` and keep what comes back.
        An empty batch leaves them as they were, where PyTorch makes them NaN. `layout` is an addition.

    Examples:
        >>> print(zoo.instance_norm(jnp.array([[[1.0, 3.0], [50.0, 10.0]]])).round())
        [[[-1.  1.]
          [ 1. -1.]]]
    """
    stats = running_mean, running_var
    dim = _channel_axis(input, layout, running_mean=stats[0], running_var=stats[1], weight=weight, bias=bias)
    pixels = tuple(n for n in range(1, input.ndim) if n != dim)
    norm = Norm("instance_norm", pixels, arguments.number("eps", eps))
    _check_stats(norm, input, stats, "use_input_stats", use_input_stats)
    momentum = arguments.number("momentum", momentum)
    results = _norm_with_stats(norm, dim, input, stats, weight, bias, momentum, use_input_stats)
    return results if arguments.flag("return_stats", return_stats) else results[0]


@operator(
    family="normalization", reference=group_norm_reference, cases=cases.GROUP_NORM, flops=per_element(7)
)
@jitted
def group_norm(
    input: Float[Array, "batch channels *pixels"],
    num_groups: int,
    weight: Float[Array, "channels"] | None = None,
    bias: Float[Array, "channels"] | None = None,
    eps: float = 1e-5,
    *,
    layout: str = "NCHW",
) -> Float[Array, "batch channels *pixels"]:
    r"""Give each group of an image's channels mean 0 and variance 1, then scale and shift each channel.

    $$y_{nc} = \frac{x_{nc} - \operatorname{mean}(x_{ng})}{\sqrt{\operatorname{var}(x_{ng}) + \epsilon}}
    \, w_c + b_c$$

    Args:
        input: [batch, channels, ...].
        num_groups: The number of groups $g$ of neighbouring channels. It must divide the channels.
        weight: [channels]. It may be float32 beside a 16-bit input, and so may `bias`.
        bias: [channels].
        eps: Added to the variance.
        layout: `"NHWC"` for an input of [batch, ..., channels]. That costs a transpose each way.

    Differences from PyTorch:
        `layout` is an addition. A batch of one whose groups hold one value each is not refused.

    Examples:
        >>> print(zoo.group_norm(jnp.array([[1.0, 3.0, 50.0, 10.0]]), 2).round())
        [[-1.  1.  1. -1.]]
    """
    dim = _channel_axis(input, layout, weight=weight, bias=bias)
    groups = arguments.whole_number("num_groups", num_groups, least=1)
    if input.shape[dim] % groups:
        raise ValueError(
            f"num_groups must divide the number of channels, but got {groups} groups for {input.shape[dim]} "
            f"channels. With layout={layout!r} the channels are axis {dim} of the input, {input.shape}."
        )
    # With the channels last, a group would be a few elements of every pixel: too narrow for a tile.
    x = jnp.moveaxis(input, dim, 1)
    grouped = (groups, x.shape[1] // groups)
    weight, bias = (None if p is None else p.reshape(*grouped, 1) for p in (weight, bias))
    norm = Norm("group_norm", (2, 3), arguments.number("eps", eps))
    y = normalize(norm, x.reshape(len(x), *grouped, math.prod(x.shape[2:])), weight, bias)[0]
    return jnp.moveaxis(y.reshape(x.shape), 1, dim)
