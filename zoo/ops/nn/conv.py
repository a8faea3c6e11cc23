"""Convolution in one, two and three dimensions.

    y[o, p] = b[o] + Σ W[o, c, t] x[c, p × stride + t × dilation − padding]

The sum is over the taps t of the window and the input channels c of o's group. As in every deep-learning
library the window is not flipped, so a mathematician would say cross-correlation.

This file has the reference, the gradient rule and the public functions. The kernels are in
conv_kernels.py, and those for one channel a group in conv_depthwise.py.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator
from zoo.ops.nn import conv_depthwise, conv_kernels
from zoo.ops.nn.cases import conv as cases
from zoo.templates.reduce import sum_like
from zoo.templates.windows.arguments import Sizes, from_batch, per_axis, slide, to_batch
from zoo.templates.windows.geometry import Window, patches


def _window(x: Array, weight: Array, stride: Sizes, padding: Sizes | str, dilation: Sizes) -> Window:
    n, taps = x.ndim - 2, weight.shape[2:]
    strides, dilations = per_axis("stride", stride, n, least=1), per_axis("dilation", dilation, n, least=1)
    if isinstance(padding, str):
        arguments.one_of("padding", padding, ("same", "valid"))
    if padding == "same":
        if max(strides) > 1:
            raise ValueError(
                f"padding='same' needs a stride of 1, but got {stride}. Give the padding as numbers."
            )
        reaches = [(k - 1) * d for k, d in zip(taps, dilations, strict=True)]
        before, after = tuple(r // 2 for r in reaches), tuple(r - r // 2 for r in reaches)
    else:
        before = after = per_axis("padding", 0 if padding == "valid" else padding, n, least=0)
    return tuple(map(slide, x.shape[2:], taps, strides, dilations, before, after))


def by_group(weight: Array, groups: int) -> Array:
    """[channels, channels of a group, *kernel] to [groups, channels ÷ groups, channels of a group, taps]."""
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], math.prod(weight.shape[2:]))


def as_column(bias: Array, ndim: int) -> Array:
    """A bias that broadcasts over [batch, channels, *spatial axes]."""
    return bias.reshape(len(bias), *[1] * ndim)


def conv_reference(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    layout: str = "NCHW",
) -> Array:
    n = weight.ndim - 2
    x = to_batch(input, n, layout)
    windows = patches(x, _window(x, weight, stride, padding, dilation))
    windows = windows.reshape(len(x), groups, weight.shape[1], *windows.shape[2:])
    y = lax.collapse(jnp.einsum("ngc...t,goct->ngo...", windows, by_group(weight, groups)), 1, 3)
    return from_batch(y if bias is None else y + as_column(bias, n), input, layout)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def convolution(
    name: str, window: Window, transposed: bool, x: Array, weight: Array, bias: Array | None
) -> Array:
    """A convolution or its transpose. Each is the other's gradient with respect to `x`."""
    weight = weight.swapaxes(1, 2) if transposed else weight
    if x.size == 0 or weight.size == 0:  # there is no tile to read, so at most the bias is left
        sizes = (slide.inputs if transposed else slide.outputs for slide in window)
        rest = 0 if bias is None else as_column(bias, len(window))
        return jnp.full_like(x, rest, shape=(len(x), math.prod(weight.shape[:2]), *sizes))
    return _kernels(weight).convolve(window, x, weight, bias, backward=transposed, name=name)


def _kernels(weight: Array) -> Any:
    groups, outputs, inputs, _ = weight.shape
    return conv_depthwise if groups > 1 and outputs == inputs == 1 else conv_kernels


def _convolution_backward(
    name: str, window: Window, transposed: bool, saved: tuple[Array, Array, Array | None], dy: Array
) -> tuple[Array, Array, Array | None]:
    x, weight, bias = saved
    dx = convolution(f"{name}_backward_input", window, not transposed, dy, weight, None)
    ends = (dy, x) if transposed else (x, dy)
    d_weight = jnp.zeros_like(weight)
    if x.size and weight.size:
        d_weight = _kernels(weight).weight_gradient(
            window, *ends, groups=len(weight), name=f"{name}_backward_weight"
        )
    if bias is None:
        return dx, d_weight, None
    d_bias = sum_like(as_column(bias, dy.ndim - 2), lambda dy: dy, dy, name=f"{name}_backward_bias")
    return dx, d_weight, d_bias.reshape(bias.shape)


convolution.defvjp(lambda *args: (convolution(*args), args[3:]), _convolution_backward)


def check_weights(x: Array, weight: Array, bias: Array | None, groups: int, *, transposed: bool) -> None:
    """Require a weight and a bias that suit the batch `x`."""
    arguments.whole_number("groups", groups, least=1)
    arguments.optional_floats(bias=bias)
    first, second = ("in_channels", "out_channels") if transposed else ("out_channels", "in_channels")
    if weight.ndim != x.ndim or 0 in weight.shape[2:]:
        raise ValueError(
            f"weight must be [{first}, {second} / groups, *kernel] with {x.ndim - 2} kernel axes, none of "
            f"them empty, but has shape {weight.shape}."
        )
    if len(weight) % groups:
        raise ValueError(f"groups must divide {first}, but got {groups} groups and {len(weight)} channels.")
    channels = {first: len(weight), second: weight.shape[1] * groups}
    if x.shape[1] != channels["in_channels"]:
        raise ValueError(
            f"A weight of shape {weight.shape} with groups={groups} needs {channels['in_channels']} input "
            f"channels, but input has {x.shape[1]}. Check the layout, which does not apply to the weight."
        )
    if bias is not None and bias.shape != (channels["out_channels"],):
        raise ValueError(
            f"bias must have one value for each of the {channels['out_channels']} output channels, but has "
            f"shape {bias.shape}."
        )


def _conv(
    n: int, input: Array, weight: Array, bias: Array | None, path: Any, groups: int, layout: str
) -> Array:
    arguments.floats(input=input, weight=weight)
    x = to_batch(input, n, layout)
    check_weights(x, weight, bias, groups, transposed=False)
    window = _window(x, weight, *path)
    return from_batch(
        convolution(f"conv{n}d", window, False, x, by_group(weight, groups), bias), input, layout
    )


def _xla_conv(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    layout: str = "NCHW",
) -> Array:
    """XLA's own convolution, for `zoo bench` to time."""
    n = weight.ndim - 2
    x = to_batch(input, n, layout)
    widths: Any = (
        padding.upper()
        if isinstance(padding, str)
        else [(p, p) for p in per_axis("padding", padding, n, least=0)]
    )
    strides, dilations = per_axis("stride", stride, n, least=1), per_axis("dilation", dilation, n, least=1)
    y = lax.conv_general_dilated(x, weight, strides, widths, None, dilations, feature_group_count=groups)
    return from_batch(y if bias is None else y + as_column(bias, n), input, layout)


def _flops(input: Array, weight: Array, bias: Array | None = None, *args: Any, **kwargs: Any) -> int:
    y = jax.eval_shape(lambda x, w: conv_reference(x, w, None, *args, **kwargs), input, weight)
    return 2 * y.size * math.prod(weight.shape[1:])


_declare = functools.partial(
    operator, family="convolution", reference=conv_reference, flops=_flops, peer=_xla_conv
)


@_declare(cases=cases.CONV1D)
@jitted
def conv1d(
    input: Float[Array, "*batch in_channels length"],
    weight: Float[Array, "out_channels in_per_group kernel_length"],
    bias: Float[Array, "out_channels"] | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    layout: str = "NCL",
) -> Float[Array, "*batch out_channels out_length"]:
    r"""Slide a bank of filters along a sequence.

    $$y_{o,i} = b_o + \sum_{c,u} W_{o,c,u} \, x_{c,\; si + du - p}$$

    Args:
        input: [batch, in_channels, length]. The batch axis may be left out.
        weight: [out_channels, in_channels / groups, kernel_length].
        bias: [out_channels].
        stride: $s$, the step between windows.
        padding: $p$, the zeros at each end. `"valid"` is none, and `"same"` keeps the input's size.
        dilation: $d$, the step between a window's taps.
        groups: Splits the channels into groups that do not mix. With `in_channels` groups the convolution
            is depthwise.
        layout: `"NLC"` if the input and the result have their channels last. The weight does not change.

    Returns:
        [batch, out_channels, length], where an axis of $n$ with $k$ taps has become
        $\lfloor (n + 2p - d(k - 1) - 1) / s \rfloor + 1$.

    Examples:
        >>> zoo.conv1d(jnp.array([[1.0, 4.0, 9.0, 16.0]]), jnp.array([[[-1.0, 1.0]]]))
        Array([[3., 5., 7.]], dtype=float32)
    """
    return _conv(1, input, weight, bias, (stride, padding, dilation), groups, layout)


@_declare(cases=cases.CONV2D)
@jitted
def conv2d(
    input: Float[Array, "*batch in_channels height width"],
    weight: Float[Array, "out_channels in_per_group kernel_height kernel_width"],
    bias: Float[Array, "out_channels"] | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    layout: str = "NCHW",
) -> Float[Array, "*batch out_channels out_height out_width"]:
    r"""Slide a bank of filters over an image.

    $$y_{o,i,j} = b_o + \sum_{c,u,v} W_{o,c,u,v} \, x_{c,\; si + du - p,\; sj + dv - p}$$

    Args:
        input: [batch, in_channels, height, width]. The batch axis may be left out.
        weight: [out_channels, in_channels / groups, kernel_height, kernel_width].
        bias: [out_channels].
        stride: $s$, the step between windows. One number, or one for each axis; so are the next two.
        padding: $p$, the zeros at each end. `"valid"` is none, and `"same"` keeps the input's size.
        dilation: $d$, the step between a window's taps.
        groups: Splits the channels into groups that do not mix. With `in_channels` groups the convolution
            is depthwise.
        layout: `"NHWC"` if the input and the result have their channels last. The weight does not change.

    Returns:
        [batch, out_channels, height, width], where an axis of $n$ with $k$ taps has become
        $\lfloor (n + 2p - d(k - 1) - 1) / s \rfloor + 1$.

    Examples:
        >>> zoo.conv2d(jnp.ones((1, 3, 3)), jnp.ones((1, 1, 3, 3)), padding="same")
        Array([[[4., 6., 4.],
                [6., 9., 6.],
                [4., 6., 4.]]], dtype=float32)
    """
    return _conv(2, input, weight, bias, (stride, padding, dilation), groups, layout)


@_declare(cases=cases.CONV3D)
@jitted
def conv3d(
    input: Float[Array, "*batch in_channels depth height width"],
    weight: Float[Array, "out_channels in_per_group kernel_depth kernel_height kernel_width"],
    bias: Float[Array, "out_channels"] | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    layout: str = "NCDHW",
) -> Float[Array, "*batch out_channels out_depth out_height out_width"]:
    r"""Slide a bank of filters through a volume.

    $$y_{o,i,j,k} = b_o + \sum_{c,u,v,w} W_{o,c,u,v,w} \, x_{c,\; si + du - p,\; sj + dv - p,\; sk + dw - p}$$

    Args:
        input: [batch, in_channels, depth, height, width]. The batch axis may be left out.
        weight: [out_channels, in_channels / groups, kernel_depth, kernel_height, kernel_width].
        bias: [out_channels].
        stride: $s$, the step between windows. One number, or one for each axis; so are the next two.
        padding: $p$, the zeros at each end. `"valid"` is none, and `"same"` keeps the input's size.
        dilation: $d$, the step between a window's taps.
        groups: Splits the channels into groups that do not mix. With `in_channels` groups the convolution
            is depthwise.
        layout: `"NDHWC"` if the input and the result have their channels last. The weight does not change.

    Returns:
        [batch, out_channels, depth, height, width], where an axis of $n$ with $k$ taps has become
        $\lfloor (n + 2p - d(k - 1) - 1) / s \rfloor + 1$.

    Examples:
        >>> zoo.conv3d(jnp.ones((1, 2, 2, 4)), jnp.ones((1, 1, 2, 2, 2)), stride=2)
        Array([[[[8., 8.]]]], dtype=float32)
    """
    return _conv(3, input, weight, bias, (stride, padding, dilation), groups, layout)
