"""Interpolation: resize a signal, an image or a volume.

    y[j] = Σ filter(i − p) x[i],  where p is the place among the inputs at which output j falls

The modes differ only in the filter: a box for the nearest pixel, a tent for linear, a cubic curve for
bicubic. A filter over several axes is the product of one filter for each axis, so bicubic takes 4 + 4 taps
rather than 4 × 4. This file works out the taps, and the resampling template holds the kernel.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator
from zoo.ops.nn.adaptive_pool import windows
from zoo.ops.nn.cases import interpolate as cases
from zoo.templates.resample import Taps, resample, resample_reference

# The modes that blend pixels by their distance, and the number of spatial axes that each is for.
_BLENDING = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2, "lanczos": 2}
_MODES = ("nearest", "nearest-exact", "area", *_BLENDING)


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Keys's cubic filter. `a` is its slope at distance 1."""
    d = np.abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.where(d < 1, near, np.where(d < 2, far, 0))


# For antialiasing: how far each filter reaches, and the filter. These are Pillow's, as in PyTorch.
_FILTERS = {
    "bilinear": (1, lambda d: np.maximum(1 - np.abs(d), 0)),
    "bicubic": (2, lambda d: _cubic(d, -0.5)),
    "lanczos": (3, lambda d: np.where(np.abs(d) < 3, np.sinc(d) * np.sinc(d / 3), 0)),
}


def _nearest(size: int, outputs: int, step: float, exact: bool) -> Taps:
    """One tap an output. `step` is the distance between two outputs, measured in inputs."""
    j = np.arange(outputs)
    if not exact and outputs in (size, 2 * size):  # PyTorch then disregards a scale_factor such as 2.1
        step = size / outputs
    # PyTorch works in float32 here, and on a boundary between two pixels that rounding decides.
    place = ((j + 0.5 * exact) * float(np.float32(step))).astype(np.float32)
    return Taps.clamped(size, np.floor(place), np.ones((outputs, 1)))


def _blended(size: int, outputs: int, step: float, align_corners: bool, cubic: bool) -> Taps:
    """The two or four inputs around each output."""
    j = np.arange(outputs)
    place = step * j if align_corners else step * (j + 0.5) - 0.5
    if not cubic:
        place = np.maximum(place, 0)
    left = np.minimum(np.floor(place.astype(np.float32)), size - 1)
    t = np.clip(place - left, 0, 1)[:, None]
    if cubic:
        return Taps.clamped(size, left - 1, _cubic(t - np.arange(-1, 3), -0.75))
    return Taps.clamped(size, left, np.hstack([1 - t, t]))


def _antialiased(size: int, outputs: int, step: float, mode: str) -> Taps:
    """The filter is stretched as much as the axis shrinks, so that every input counts."""
    reach, curve = _FILTERS[mode]
    stretch = max(step, 1)
    centre = step * (np.arange(outputs) + 0.5)
    start = np.maximum(centre - reach * stretch + 0.5, 0).astype(np.int64)
    count = np.minimum(centre + reach * stretch + 0.5, size).astype(np.int64) - start
    k = np.arange(count.max())
    weight = np.where(k < count[:, None], curve((k + (start + 0.5 - centre)[:, None]) / stretch), 0)
    return Taps(size, start, count, weight / weight.sum(axis=1, keepdims=True))


def _check_mode(shape: tuple[int, ...], mode: str, align_corners: bool | None, antialias: bool) -> None:
    arguments.one_of("mode", mode, _MODES)
    if align_corners is not None:
        arguments.flag("align_corners", align_corners)
    if len(shape) not in (3, 4, 5):
        raise ValueError(
            f"input must have a batch axis, a channel axis and 1 to 3 spatial axes, but has shape {shape}. "
            "For one image, use input[None]."
        )
    if mode in _BLENDING and len(shape) != _BLENDING[mode] + 2:
        raise ValueError(
            f"mode={mode!r} is for an input of {_BLENDING[mode] + 2} axes, but input has shape {shape}. "
            f"Use mode={list(_BLENDING)[len(shape) - 3]!r}, or add a missing batch or channel axis."
        )
    if align_corners is not None and mode not in _BLENDING:
        raise ValueError(f"align_corners has no meaning for mode={mode!r}. Leave it at None.")
    if arguments.flag("antialias", antialias) and mode not in _FILTERS:
        raise ValueError(f"antialias is for the modes {', '.join(_FILTERS)}, but got mode={mode!r}.")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("mode='lanczos' works only with antialias=True and without align_corners.")


def _sizes_and_steps(
    sizes: Sequence[int], size: Any, scale_factor: Any, recompute: bool
) -> list[tuple[int, float]]:
    """For each spatial axis, the number of outputs and the distance between them."""
    if (size is None) == (scale_factor is None):
        raise ValueError(f"Pass either size or scale_factor, but got {size=} and {scale_factor=}.")
    name, given = ("size", size) if scale_factor is None else ("scale_factor", scale_factor)
    values = given if isinstance(given, tuple | list) else [given] * len(sizes)
    if len(values) != len(sizes):
        raise ValueError(
            f"{name} must be one number, or one for each of the {len(sizes)} spatial axes, but got {given}."
        )
    result = []
    for n, value in zip(sizes, values, strict=True):
        if scale_factor is None:
            outputs = arguments.whole_number(name, value, least=1)
            result.append((outputs, n / outputs))
        elif 1 <= (scaled := n * arguments.number(name, value)) < math.inf:
            result.append((int(scaled), n / int(scaled) if recompute else 1 / float(value)))
        else:
            raise ValueError(
                f"scale_factor must be finite and leave at least one pixel out of {n}, but got {value}."
            )
    return result


def _taps_by_axis(
    input: Array,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    layout: str = "NCHW",
) -> dict[int, Taps]:
    """From `interpolate`'s arguments, the taps along each axis that changes."""
    _check_mode(input.shape, mode, align_corners, antialias)
    recompute = recompute_scale_factor is not None and arguments.flag(
        "recompute_scale_factor", recompute_scale_factor
    )
    if recompute and size is not None:
        raise ValueError(f"recompute_scale_factor has no meaning beside size={size}. Leave it at None.")
    first = 1 if arguments.channels_last(layout, input.ndim - 2) else 2
    sizes = input.shape[first : first + input.ndim - 2]
    if 0 in sizes:
        raise ValueError(f"Each spatial axis of input must be at least 1, but it has shape {input.shape}.")

    by_axis = {}
    wanted = _sizes_and_steps(sizes, size, scale_factor, recompute)
    for axis, (outputs, step) in enumerate(wanted, start=first):
        n = input.shape[axis]
        if align_corners:
            step = (n - 1) / (outputs - 1) if outputs > 1 else 0
        if outputs == n and (antialias or mode not in ("bicubic", "nearest-exact")):
            continue  # where PyTorch copies the axis
        if mode == "area":
            by_axis[axis] = windows(n, outputs)
        elif mode not in _BLENDING:
            by_axis[axis] = _nearest(n, outputs, step, exact=mode == "nearest-exact")
        elif antialias:
            by_axis[axis] = _antialiased(n, outputs, step, mode)
        else:
            by_axis[axis] = _blended(n, outputs, step, bool(align_corners), cubic=mode == "bicubic")
    return by_axis


def interpolate_reference(input: Array, *args: Any, **kwargs: Any) -> Array:
    return resample_reference(input, _taps_by_axis(input, *args, **kwargs))


def _flops(input: Array, *args: Any, **kwargs: Any) -> int:
    """A product and a sum for each tap of each pass."""
    total, elements = 0, input.size
    for taps in sorted(_taps_by_axis(input, *args, **kwargs).values(), key=lambda t: t.outputs / t.size):
        total += 2 * int(taps.count.sum()) * elements // taps.size
        elements = elements // taps.size * taps.outputs
    return total


@operator(family="resampling", reference=interpolate_reference, cases=cases.INTERPOLATE, flops=_flops)
@jitted
def interpolate(
    input: Float[Array, "batch channels *axes"],
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    layout: str = "NCHW",
) -> Float[Array, "batch channels *new_axes"]:
    r"""Resize a batch of signals, images or volumes.

    $$y_j = \sum_i f(i - p_j)\, x_i \qquad p_j = \frac{j + 1/2}{\text{scale}} - \frac12$$

    Args:
        input: [N, C, L], [N, C, H, W] or [N, C, D, H, W].
        size: The result's spatial axes: one number, or one for each axis.
        scale_factor: Instead of `size`, multiply each axis by this and round down.
        mode: The filter $f$. "nearest", "nearest-exact" and "area" take any input, "linear" takes signals,
            "bilinear", "bicubic" and "lanczos" images, and "trilinear" volumes. "nearest" measures from
            the corner of a pixel, and "nearest-exact" from its centre. "lanczos" needs `antialias`.
        align_corners: Line up the centres of the first and last pixels, rather than their outer edges.
        recompute_scale_factor: Place the outputs by the ratio of the sizes after rounding, rather than by
            `scale_factor`.
        antialias: Widen the filter when shrinking, as Pillow does. For "bilinear", "bicubic" and "lanczos".
        layout: "NHWC" puts the channels last, in the input and the result.

    Differences from PyTorch:
        An infinite pixel stays infinite at an edge, or along an axis that keeps its size, where PyTorch can
        give NaN. "area" refuses an empty result, as the other modes do.

        In three corners PyTorch 2.13 on a CPU disagrees with itself. If a `scale_factor` such as 1.05 or 2.1
        rounds down to the same or twice the size, "nearest" here copies or doubles pixels, as PyTorch does
        for small images only. If it rounds down to the same size, the gradient here is always that of the
        result. And `antialias` to a width of 1 here works as it does to a height of 1.

    Examples:
        >>> zoo.interpolate(jnp.array([[[0.0, 4.0]]]), scale_factor=2, mode="linear")
        Array([[[0., 1., 3., 4.]]], dtype=float32)
    """
    arguments.floats(input=input)
    by_axis = _taps_by_axis(
        input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias, layout=layout
    )
    return resample(input, by_axis, name="interpolate")
