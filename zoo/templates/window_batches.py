"""Sweep a large batch a few images at a time.

A sweep reads and writes lines, which are copies of its images. On a CPU, the lines of a whole batch would be
fresh memory, which the system hands out slowly, and would have left the cache before the kernel read them.
The lines of a few images stay in the cache, and the next few reuse their memory. An accelerator takes the
whole batch, because it needs that much work to be busy.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from zoo.core.compiled import vary_together
from zoo.core.target import Target
from zoo.templates.elementwise import map_tiles
from zoo.templates.sheet import like
from zoo.templates.window import Window

_ELEMENTS = 2**18  # about as many as the images of one part have


def mapped_over_images(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """For a `launcher(target, window, *batches, **options)` that gives batches of images."""

    @functools.wraps(launcher)
    def mapped(target: Target, window: Window, *batches: Array, **options: Any) -> Any:
        part = _part(target, window, batches)
        if part == window:
            return launcher(target, window, *batches, **options)

        def sweep(first: Array) -> Any:
            return launcher(target, part, *_images(batches, first, part), **options)

        return jax.tree.map(lambda stack: lax.collapse(stack, 0, 2), lax.map(sweep, _firsts(window, part)))

    return mapped


def sum_over_images(
    target: Target, launcher: Callable[..., Array], window: Window, *batches: Array, shape: Sequence[int]
) -> Array:
    """For a `launcher(window, *batches)` that gives a float32 sum of this shape, over all its images."""
    part = _part(target, window, batches)
    if part == window:
        return launcher(window, *batches)

    def add(total: Array, first: Array) -> tuple[Array, None]:
        term = launcher(part, *_images(batches, first, part))
        with target.pinned():
            return map_tiles(jnp.add, total, term, outputs=[like(total)], name="sum_over_images")[0], None

    zeros, _ = vary_together((jnp.zeros(shape, jnp.float32), batches))
    return lax.scan(add, zeros, _firsts(window, part))[0]


def _part(target: Target, window: Window, batches: Sequence[Array]) -> Window:
    """The window over one part of the batch. The parts are equal, and large enough to be worth a step."""
    elements = max(x.size for x in batches)
    if target.platform != "cpu" or elements <= _ELEMENTS:
        return window
    least = max(1, window.batch * _ELEMENTS // (2 * elements))
    size = next(n for n in range(least, window.batch + 1) if window.batch % n == 0)
    return dataclasses.replace(window, batch=size)


def _firsts(window: Window, part: Window) -> Array:
    return jnp.arange(0, window.batch, part.batch, dtype=jnp.int32)


def _images(batches: Sequence[Array], first: Array, part: Window) -> list[Array]:
    return [lax.dynamic_slice_in_dim(x, first, part.batch, allow_negative_indices=False) for x in batches]
