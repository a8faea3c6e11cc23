"""`zoo.pallas_call` runs a standard Pallas kernel on any device, and `zoo.tiled` chooses its tiles."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl

from zoo.core.launch import launch
from zoo.core.target import Target, for_each_platform
from zoo.core.tile_cache import lookup_for


def pallas_call(kernel: Callable[..., None], out_shape: Any, **options: Any) -> Callable[..., Any]:
    """`pl.pallas_call`, with the same arguments, that also runs fast on a CPU or a GPU.

    On a CPU the zoo compiles the kernel to vector code, and shares the independent axes of its grid among the
    cores. Padding beyond a ragged edge, unwritten outputs and fresh scratch hold NaN there. A kernel that
    needs what this compiler lacks, such as `pl.debug_print`, goes to the slower grid runner: `zoo.explain`
    says which, and why. On a GPU the zoo writes it as Triton source, with a program for each position along
    the independent axes and a loop over the others. On a TPU, Pallas compiles it.

    It also takes what Pallas alone would refuse. An empty axis reads as one block of padding. On a TPU,
    float16 arrays reach the kernel as float32. Under `jax.shard_map`, an output varies across the devices
    where an input does.

    Args:
        kernel: A function that takes a ref for each input, output and scratch buffer.
        out_shape: A `jax.ShapeDtypeStruct` for the output, or a pytree of them.
        **options: `grid`, `in_specs`, `out_specs`, `grid_spec`, `scratch_shapes`, `input_output_aliases`
            and the rest. With `interpret`, the call goes to Pallas's interpreter untouched.

    Raises:
        NotImplementedError: If the kernel uses a feature that only another kind of device has.

    Examples:
        >>> def double(x_ref, out_ref):
        ...     out_ref[...] = 2 * x_ref[...]
        >>> x = jnp.arange(4.0)
        >>> zoo.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
        Array([0., 2., 4., 6.], dtype=float32)
    """
    if interpret := options.pop("interpret", False):
        return pl.pallas_call(kernel, out_shape, interpret=interpret, **options)

    return jax.jit(
        lambda *args: for_each_platform(functools.partial(launch, kernel, out_shape, options, args))()
    )


def tiled(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """Let a function that launches kernels choose tiles for each platform, which `zoo.tune` can then vary.

    `launcher(target, ...)` becomes `launcher(...)`, and is traced once for each platform. It must launch
    its kernels with `zoo.pallas_call`, and give arrays of the same shapes whatever the tiles.

    | | gives |
    |---|---|
    | `target.platform` | `"cpu"`, `"tpu"` or `"gpu"` |
    | `target.tiles(sizes, cpu=…, tpu=…, gpu=…, matrix=False)` | the axes that `sizes` names, in tiles |
    | `target.pick(cpu=a, tpu=b, gpu=c)` | the value for this platform |
    | `target.split(size, want, matrix=False)` | one axis without a name, cut into tiles of at most `want` |
    | `target.whole(size, matrix=False)` | an axis in one tile, which a GPU rounds up to a power of two |

    Each platform's row in `target.tiles` has the longest tile for each axis. A tuned tile takes its place.
    `matrix` says that the tiles go into a matrix product. An axis has a `size`, a `tile`, a `count` of tiles,
    and `ragged`, which is true if the last tile hangs over the edge. In a kernel,
    `axis.mask(x, index, dim, fill=0)` replaces what tile number `index` holds beyond the edge.

    Examples:
        >>> from jax.experimental import pallas as pl
        >>> def kernel(x_ref, out_ref):
        ...     out_ref[...] = 2 * x_ref[...]
        >>> @zoo.tiled
        ... def double(target, x):
        ...     (n,) = target.tiles({"n": len(x)}, cpu=(256,), tpu=(1024,), gpu=(128,))
        ...     spec, out = pl.BlockSpec((n.tile,), lambda i: i), jax.ShapeDtypeStruct(x.shape, x.dtype)
        ...     return zoo.pallas_call(kernel, out, grid=n.count, in_specs=[spec], out_specs=spec)(x)
        >>> zoo.explain(double, jnp.ones(4096), platform="gpu").launches[0].grid
        (32,)
    """

    @functools.wraps(launcher)
    def with_target(*args: Any, **kwargs: Any) -> Any:
        def on(target: Target) -> Any:
            target = dataclasses.replace(target, tuned=lookup_for(target.platform, launcher, args, kwargs))
            with target.pinned():  # so that the launches inside do not try each platform again
                return launcher(target, *args, **kwargs)

        return for_each_platform(on)()

    return with_target
