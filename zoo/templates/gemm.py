"""The GEMM template: a tiled matrix product with an optional epilogue.

GEMM is the BLAS name for a general matrix multiply. An [m, n] tile of the result is the sum, over tiles
along k, of an [m, k] tile of `a` times a [k, n] tile of `b`. The *epilogue* is elementwise work done on the
finished tile while it is still on the chip, such as adding a bias.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from zoo.core.launch import Ids, Operand, Refs
from zoo.core.target import Target, per_target
from zoo.core.tiles import Axis, dot, load, store
from zoo.templates.fold import fold


@per_target
def multiply_tiles(
    target: Target,
    a: Array,
    b: Array,
    *extras: Array,
    name: str,
    transpose_a: bool = False,
    transpose_b: bool = False,
    epilogue: Callable[..., Array] = lambda product: product,
    batch: Sequence[int] | None = None,
    dtype: Any = None,
) -> Array:
    """`epilogue(a @ b, *extras)` for stacks of matrices, with no gradient.

    Args:
        a: [..., m, k], or [..., k, m] with `transpose_a`.
        b: [..., k, n], or [..., n, k] with `transpose_b`. The leading sides of `a` and `b` broadcast.
        extras: Arrays that broadcast to the result. The epilogue gets their tiles in 32 bits.
        batch: The result's leading sides. Where one is 1 or absent and the inputs' is not, the products
            along it are summed, as the gradient of a broadcast operand needs.
        dtype: The result's type, by default that of `a`.
    """
    stack = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, depth = reversed(a.shape[-2:]) if transpose_a else a.shape[-2:]
    shape = (*(stack if batch is None else batch), rows, b.shape[-2 if transpose_b else -1])
    output = ShapeDtypeStruct(shape, dtype or a.dtype)
    if 0 in stack:
        return jnp.zeros(output.shape, output.dtype)
    m, n, k = _tiles(target, rows, shape[-1], depth, jnp.result_type(a, b))

    # The grid is (*stack, m, n, k), and each operand follows two of its last three axes.
    M, N, K = range(-3, 0)

    def operand(array: Any, *follows: int) -> Operand:
        sides = (1,) * (len(stack) + 2 - len(array.shape)) + array.shape
        is_output = isinstance(array, ShapeDtypeStruct)
        stacked = ShapeDtypeStruct(sides, array.dtype) if is_output else array.reshape(sides)
        axes = [(m, n, k)[axis] for axis in follows]
        tile = [axis.tile_for(side) for side, axis in zip(sides[-2:], axes, strict=True)]

        def index(*ids: Any) -> list[Any]:
            moving = (*ids[:-3], *(ids[axis] for axis in follows))
            return [0 if side == 1 else i for side, i in zip(sides, moving, strict=True)]

        return Operand(stacked, [None] * len(stack) + tile, index)

    def step(ids: Ids, refs: Refs, total: Array) -> Array:
        # Padding along k would be summed into real results. Padding along m and n lands beyond the edge.
        a_tile = k.mask(refs.a[...], ids[K], 0 if transpose_a else 1)
        b_tile = k.mask(refs.b[...], ids[K], 1 if transpose_b else 0)
        return total + dot(a_tile, b_tile, transpose_a=transpose_a, transpose_b=transpose_b)

    def finish(ids: Ids, refs: Refs, total: Array) -> None:
        store(refs.out, epilogue(total, *(load(getattr(refs, f"extra{i}")) for i in range(len(extras)))))

    out = operand(output, M, N)
    summed = [axis for axis, size in enumerate(stack) if out.array.shape[axis] != size]
    (result,) = fold(
        target,
        lambda: jnp.zeros((m.tile, n.tile), jnp.float32),
        step,
        finish,
        name=name,
        grid=(*stack, m.count, n.count, k.count),
        over=(*summed, K),
        inputs={
            "a": operand(a, K, M) if transpose_a else operand(a, M, K),
            "b": operand(b, N, K) if transpose_b else operand(b, K, N),
            **{f"extra{i}": operand(extra, M, N) for i, extra in enumerate(extras)},
        },
        outputs={"out": out},
    )
    return result.reshape(shape)


def product_gradients(a: Array, b: Array, dc: Array, *, name: str) -> tuple[Array, Array]:
    """The gradients of `a @ b`. An operand that was broadcast gets its sum in the same kernel."""
    da = multiply_tiles(dc, b, transpose_b=True, batch=a.shape[:-2], dtype=a.dtype, name=f"{name}_left")
    db = multiply_tiles(a, dc, transpose_a=True, batch=b.shape[:-2], dtype=b.dtype, name=f"{name}_right")
    return da, db


def _tiles(target: Target, rows: int, cols: int, depth: int, dtype: Any) -> tuple[Axis, Axis, Axis]:
    """Large tiles reuse each loaded element more often. The chip's memory sets the limit."""
    on_cpu = (512, 256, 2048) if rows > 8 else (8, 128, 4096)  # a few rows reuse nothing, so read long runs
    # The largest tiles are the fastest on a GPU, if there are enough of them to keep all of it busy.
    on_gpu = (128, 256) if dtype.itemsize == 2 and rows * cols >= 2**22 else (64, 128)
    k_on_gpu = 128 // dtype.itemsize
    want_m, want_n, want_k = target.pick(cpu=on_cpu, tpu=(512, 512, 512), gpu=(*on_gpu, k_on_gpu))
    m, n = target.split(rows, want_m, matrix=True), target.split(cols, want_n, matrix=True, vectors=True)
    return m, n, target.split(depth, want_k, matrix=True)
