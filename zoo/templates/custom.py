"""The public face of three templates: each turns a function of tiles into a differentiable operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from zoo.core import arguments
from zoo.core.operands import reduced_shape
from zoo.templates.binding import Binding, as_operator
from zoo.templates.elementwise import apply_elementwise, elementwise_gradients
from zoo.templates.gemm import multiply_tiles, product_gradients
from zoo.templates.gradients import differentiable
from zoo.templates.rows import Row, apply_rows

_TILE, _COLUMN = (2, 4), (2, 1)  # the shapes that a user's function is tried on


def elementwise(fn: Callable[..., Any] | None = None, *, out_dtypes: Any = None) -> Callable[..., Any]:
    """Turn an elementwise function into an operator with a forward and a backward kernel.

    Args:
        fn: Gets a tile of each array, in float32, int32 or bool, and gives a tile or a tuple of them. It must
            not slice, reduce or close over arrays. JAX differentiates it inside the backward kernel.
        out_dtypes: One type for all the results, or one for each. `None` is the first array's. A call may
            give `out_dtypes=` too, in the place of this.

    Returns:
        A function of arrays that broadcast together, and of numbers. A number given by position reaches
        `fn` as a tile of float32 or int32, as under `jax.jit`, so it may change from call to call. Any
        keyword that is no array is an *option*: it reaches `fn` as it is, and each new value compiles a
        new kernel.

    Warns:
        UserWarning: Without `out_dtypes`, if a result that is no float is turned into one, or if results are
            narrowed to the first array's type although another array is wider.

    Examples:
        >>> @zoo.elementwise
        ... def lerp(a, b, t):
        ...     return a + t * (b - a)
        >>> lerp(jnp.zeros(3), 8, jnp.array([0.0, 0.25, 1.0]))
        Array([0., 2., 8.], dtype=float32)

        >>> @zoo.elementwise(out_dtypes=jnp.int8)
        ... def codes(x, *, step):
        ...     return jnp.round(x / step)
        >>> codes(jnp.array([-1.0, 0.3]), step=0.1)
        Array([-10,   3], dtype=int8)
    """
    if fn is None:
        return functools.partial(elementwise, out_dtypes=out_dtypes)

    def run(call: Binding) -> Any:
        _common_shape(call)
        arrays = call.arrays.values()
        results = call.trace([_probe(x) for x in arrays])
        return apply_elementwise(call.fn, *arrays, name=call.name, dtypes=call.dtypes(results))

    return as_operator(fn, out_dtypes, run)


def rowwise(fn: Callable[..., Any] | None = None, *, out_dtypes: Any = None) -> Callable[..., Any]:
    """Turn a function of rows into an operator with a forward and a backward kernel.

    Args:
        fn: Gets `row`, then a tile of each array, and gives a tile or a tuple of them. It is elementwise
            except for `row.sum(x)`, `row.mean(x)`, `row.max(x)` and `row.min(x)`, which reduce along the
            last axis, leave out padding, and work for rows longer than a tile. `row.size` is the length of
            a row.
        out_dtypes: As for `zoo.elementwise`.

    Returns:
        A function of arrays, numbers and options, as from `zoo.elementwise`. A result has the arrays' common
        shape, or 1 as its last axis if `fn` gives one value for each row.

    Examples:
        >>> @zoo.rowwise
        ... def share(row, x):
        ...     return x / row.sum(x), row.sum(x)
        >>> share(jnp.array([[1.0, 3.0]]))
        (Array([[0.25, 0.75]], dtype=float32), Array([[4.]], dtype=float32))
    """
    if fn is None:
        return functools.partial(rowwise, out_dtypes=out_dtypes)

    def run(call: Binding) -> Any:
        shape, arrays = _common_shape(call) or (1,), call.arrays.values()
        tiles = [_probe(x, _TILE if x.shape[-1:] == shape[-1:] else _COLUMN) for x in arrays]
        results = call.trace(tiles, Row(_TILE[1], lambda how, x: jnp.zeros(_COLUMN, jnp.float32)))

        def output(tile: ShapeDtypeStruct, dtype: Any) -> ShapeDtypeStruct:
            return ShapeDtypeStruct(shape if tile.shape == _TILE else reduced_shape(shape, [-1]), dtype)

        outputs = jax.tree.map(output, results, call.dtypes(results))
        return apply_rows(call.fn, *map(jnp.atleast_1d, arrays), axes=[-1], outputs=outputs, name=call.name)

    return as_operator(fn, out_dtypes, run)


def gemm(epilogue: Callable[..., Any] | None = None, *, out_dtypes: Any = None) -> Callable[..., Any]:
    """Make a matrix product that applies your function to each finished tile, before it leaves the chip.

    Args:
        epilogue: Gets a float32 tile of the product, then a tile of each extra array. It is elementwise,
            and gives a tile or a tuple of them.
        out_dtypes: As for `zoo.elementwise`.

    Returns:
        A differentiable function `(a, b, *extras, **options)`, for `a` [..., m, k] and `b` [..., k, n]. The
        extras are numbers, or arrays that broadcast to the product. Its backward pass computes the product
        again and does not keep it.

    Examples:
        >>> @zoo.gemm
        ... def dense_relu(product, bias):
        ...     return jnp.maximum(product + bias, 0)
        >>> dense_relu(jnp.ones((1, 3)), jnp.ones((3, 2)), jnp.array([1.0, -5.0]))
        Array([[4., 0.]], dtype=float32)
    """
    if epilogue is None:
        return functools.partial(gemm, out_dtypes=out_dtypes)

    def run(call: Binding) -> Any:
        _check_factors(call)
        a, b, *extras = call.arrays.values()
        dtypes = call.dtypes(call.trace([_probe(x) for x in (a, *extras)]))
        # Tuned tiles are stored under a launcher's arguments, so the default type is not spelled out.
        options = {} if isinstance(dtypes, jnp.dtype) and dtypes == a.dtype else {"dtype": dtypes}

        def backward(saved: Sequence[Array], d_out: Any) -> tuple[Array | None, ...]:
            (a, b, *extras), name = saved, f"{call.name}_backward"
            product = multiply_tiles(a, b, dtype=jnp.float32, name=f"{name}_product")
            d_product, *d_extras = elementwise_gradients(call.fn, [product, *extras], d_out, name=name)
            d_factors = (None, None) if d_product is None else product_gradients(a, b, d_product, name=name)
            return *d_factors, *d_extras

        def forward(*arrays: Array) -> Any:
            return multiply_tiles(*arrays, epilogue=call.fn, name=call.name, **options)

        return differentiable(forward, backward, [a, b, *extras])

    return as_operator(epilogue, out_dtypes, run, leading=("a", "b"))


def _probe(array: Array, tile: tuple[int, int] = _TILE) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(tile if array.ndim else (1, 1), array.dtype)


def _common_shape(call: Binding) -> tuple[int, ...]:
    return arguments.broadcast(what="The shapes of", **{name: x.shape for name, x in call.arrays.items()})


def _check_factors(call: Binding) -> None:
    if "argument 1" not in call.arrays:
        raise TypeError(f"{call.name} needs the two matrices a and b, but got fewer.")
    a, b, *extras = call.arrays.values()
    arguments.floats(a=a, b=b)
    if a.ndim < 2 or b.ndim < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"{call.name} needs a [..., m, k] and b [..., k, n], but got shapes {a.shape} and {b.shape}."
        )
    stack = arguments.broadcast(a=a.shape[:-2], b=b.shape[:-2], what="The leading axes of")
    for n, extra in enumerate(extras):
        arguments.broadcasts_to(f"extra {n}", extra.shape, (*stack, a.shape[-2], b.shape[-1]))
