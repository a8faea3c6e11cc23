"""`zoo.pallas_call`: any standard Pallas kernel, on whatever device there is."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from zoo.backends import derivatives  # noqa: F401  (importing it registers its rules)
from zoo.backends.lowering import ON_CPU, TRITON
from zoo.backends.runner import with_position_at_hand
from zoo.core.target import Target, per_target


def call_on(
    target: Target, kernel: Callable[..., None], out_shape: Any, **options: Any
) -> Callable[..., Any]:
    """`pl.pallas_call` for one target. Every launch in the zoo passes through here."""
    params, is_gpu = options.pop("compiler_params", None), target.platform == "gpu"
    if not isinstance(params, pltpu.CompilerParams) and not (is_gpu and hasattr(params, "num_warps")):
        params = None
    mark = target.interpret or (TRITON if is_gpu else False)
    return pl.pallas_call(kernel, out_shape, interpret=mark, compiler_params=params, **options)


def pallas_call(kernel: Callable[..., None], out_shape: Any, **options: Any) -> Callable[..., Any]:
    """`pl.pallas_call`, with the same arguments, that also runs fast on a CPU or a GPU.

    On a CPU the zoo compiles the kernel to vector code, and shares the independent axes of its grid among the
    cores. Padding beyond a ragged edge, unwritten outputs and fresh scratch hold NaN there. A kernel that
    needs what this compiler lacks, such as `pl.debug_print`, goes to the slower grid runner: `zoo.explain`
    says which, and why. On a GPU the zoo writes it as Triton source, with a program for each position along
    the independent axes and a loop over the others. On a TPU, Pallas compiles it.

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

    grid = options["grid_spec"].grid if options.get("grid_spec") else options.get("grid", ())
    rank = len(grid) if isinstance(grid, tuple | list) else 1

    @per_target
    def call(target: Target, *args: Any) -> Any:
        body = with_position_at_hand(kernel, rank) if target.interpret in ON_CPU else kernel
        return call_on(target, body, out_shape, **options)(*args)

    return jax.jit(lambda *args: call(*args))


def tiled(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """Let a function that launches kernels choose tiles for each platform, which `zoo.tune` can then vary.

    `launcher(target, ...)` becomes `launcher(...)`, and is traced once for each platform. It must launch
    its kernels with `zoo.pallas_call`, and give arrays of the same shapes whatever the tiles.

    | | gives |
    |---|---|
    | `target.platform` | `"cpu"`, `"tpu"` or `"gpu"` |
    | `target.pick(cpu=a, tpu=b, gpu=c)` | the value for this platform |
    | `target.split(size, want, matrix=False)` | a side cut into tiles of at most `want`, or as tuned |
    | `target.whole(size, matrix=False)` | a side in one tile, which a GPU rounds up to a power of two |

    `matrix` says that the tile goes into a matrix product. A side has a `size`, a `tile`, a `count` of tiles,
    and `ragged`, which is true if the last tile hangs over the edge. In a kernel,
    `side.mask(x, index, dim, fill=0)` replaces what tile number `index` holds beyond the edge.

    Examples:
        >>> from jax.experimental import pallas as pl
        >>> def kernel(x_ref, out_ref):
        ...     out_ref[...] = 2 * x_ref[...]
        >>> @zoo.tiled
        ... def double(target, x):
        ...     side = target.split(len(x), target.pick(cpu=256, tpu=1024, gpu=128))
        ...     spec, out = pl.BlockSpec((side.tile,), lambda i: i), jax.ShapeDtypeStruct(x.shape, x.dtype)
        ...     return zoo.pallas_call(kernel, out, grid=side.count, in_specs=[spec], out_specs=spec)(x)
        >>> zoo.explain(double, jnp.ones(4096), platform="gpu").launches[0].grid
        (32,)
    """

    @per_target
    @functools.wraps(launcher)
    def pinned(target: Target, *args: Any, **kwargs: Any) -> Any:
        with target.pinned():  # so that `pallas_call` does not try each platform again
            return launcher(target, *args, **kwargs)

    return pinned
