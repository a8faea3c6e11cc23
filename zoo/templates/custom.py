"""The public face of three templates: each turns a function of tiles into a differentiable operator."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from zoo.backends.kernel import equations
from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.operands import is_float, like, reduced_shape, vary_together
from zoo.core.tiles import widen
from zoo.templates.elementwise import apply_elementwise, elementwise_gradients
from zoo.templates.gemm import multiply_tiles, product_gradients
from zoo.templates.reduce import SUM, Reduction, sum_like
from zoo.templates.rows import Row, map_rows

_MIXES_POSITIONS = re.compile(
    "reduce_(?!precision).*|cum.*|arg.*|.*slice|concatenate|dot_general|gather|iota|pad|rev|sort|split|top_k"
    "|transpose"
)


def elementwise(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turn an elementwise function into an operator with a forward and a backward kernel.

    Args:
        fn: Gets a float32 tile of each array, and gives a tile or a tuple of them. It must not slice,
            reduce or close over arrays. JAX differentiates it inside the backward kernel.

    Returns:
        A function of arrays that broadcast together. Its results have the first array's type. Later
        arrays may also hold integers or booleans.

    Examples:
        >>> @zoo.elementwise
        ... def lerp(a, b, t):
        ...     return a + t * (b - a)
        >>> lerp(jnp.zeros(3), jnp.full(3, 8.0), jnp.array([0.0, 0.25, 1.0]))
        Array([0., 2., 8.], dtype=float32)
    """

    def operator(*arrays: Array) -> Any:
        _check_arrays(arrays)
        _result_shape(fn, [(2, 4)] * len(arrays), arrays)
        return apply_elementwise(fn, *arrays, name=_name(fn))

    return _named_like(fn, operator)


def rowwise(fn: Callable[..., Array]) -> Callable[..., Array]:
    """Turn a function of rows into an operator with a forward and a backward kernel.

    Args:
        fn: Gets `row`, then a float32 tile of each array. It is elementwise except for `row.sum(x)`,
            `row.mean(x)`, `row.max(x)` and `row.min(x)`, which reduce along the last axis, leave out
            padding, and work for rows longer than a tile. `row.size` is the length of a row.

    Returns:
        A function of arrays that broadcast together. Its result has the first array's type, and their
        common shape, or 1 as its last axis if `fn` gives one value for each row.

    Examples:
        >>> @zoo.rowwise
        ... def share(row, x):
        ...     return x / row.sum(x)
        >>> share(jnp.array([[1.0, 3.0], [2.0, 2.0]]))
        Array([[0.25, 0.75],
               [0.5 , 0.5 ]], dtype=float32)
    """
    name = _name(fn)

    def operator(*arrays: Array) -> Array:
        shape = _check_arrays(arrays) or (1,)
        probe = Row(4, lambda how, x: jnp.zeros((2, 1), jnp.float32))
        tiles = [(2, 1) if x.shape[-1:] in ((), (1,)) and shape[-1] != 1 else (2, 4) for x in arrays]
        tile = _one_tile(_result_shape(functools.partial(fn, probe), tiles, arrays))
        output = ShapeDtypeStruct(shape if tile == (2, 4) else reduced_shape(shape, [-1]), arrays[0].dtype)

        @jax.custom_vjp
        def forward(*arrays: Array) -> Array:
            return map_rows(fn, *arrays, axes=[-1], outputs=[output], name=name)[0]

        def backward(arrays: Sequence[Array], d_out: Array) -> tuple[Array | None, ...]:
            return _row_gradients(fn, arrays, d_out, shape, f"{name}_backward")

        forward.defvjp(lambda *arrays: (forward(*arrays), arrays), backward)
        return forward(*map(jnp.atleast_1d, arrays))

    return _named_like(fn, operator)


def _row_gradients(
    fn: Callable[..., Array], arrays: Sequence[Array], d_out: Array, shape: tuple[int, ...], name: str
) -> tuple[Array | None, ...]:
    floats = [n for n, x in enumerate(arrays) if is_float(x)]

    def body(row: Row, d_out_tile: Array, *tiles: Array) -> list[Array]:
        seed, *stretched = jnp.broadcast_arrays(d_out_tile, *tiles)
        if d_out.shape != shape:  # one value for each row: its elements share the gradient
            seed = seed / row.size
        spread = Row(row.size, functools.partial(_spread_reduction, row, seed.shape))
        gradients = jax.vjp(lambda *xs: jnp.broadcast_to(fn(spread, *xs), seed.shape), *stretched)[1](seed)
        return [gradients[n] for n in floats]

    outputs = [like(x) if x.shape == shape else ShapeDtypeStruct(shape, jnp.float32) for x in arrays]
    results = map_rows(body, d_out, *arrays, axes=[-1], outputs=[outputs[n] for n in floats], name=name)
    gradients = {
        n: dx if arrays[n].shape == shape else sum_like(arrays[n], lambda dx: dx, dx, name=f"{name}_sum")
        for n, dx in zip(floats, results, strict=True)
    }
    return tuple(gradients.get(n) for n in range(len(arrays)))


def _spread_reduction(row: Row, tile: tuple[int, ...], how: Reduction, x: Array) -> Array:
    """A reduction whose result fills the tile, and whose gradient is a reduction along the row again.

    Left to itself, JAX would sum the gradient over one tile, padding included, and not over the row.
    """

    @jax.custom_vjp
    def reduce(x: Array) -> Array:
        return jnp.broadcast_to(row.reduce(how, x), tile)

    def saving(x: Array) -> Any:
        result = jnp.broadcast_to(row.reduce(how, x), tile)
        if how is SUM:
            return result, None
        # The compiler may compute x twice and round it differently, so a tie is anything within rounding.
        rounding = 2**-21 * row.max(jnp.where(jnp.abs(x) < jnp.inf, jnp.abs(x), 0))
        return result, ((x == result) | (jnp.abs(x - result) <= rounding)).astype(jnp.float32)

    def backward(is_extreme: Array | None, gradient: Array) -> tuple[Array]:
        share = 1 if is_extreme is None else is_extreme / row.sum(is_extreme)
        return (jnp.broadcast_to(row.sum(gradient) * share, tile),)

    reduce.defvjp(saving, backward)
    return reduce(jnp.broadcast_to(x, tile).astype(jnp.float32))


def gemm(epilogue: Callable[..., Array]) -> Callable[..., Array]:
    """Make a matrix product that applies your function to each finished tile, before it leaves the chip.

    Args:
        epilogue: Gets a float32 tile of the product, then a tile of each extra array. It is elementwise.

    Returns:
        A differentiable function `(a, b, *extras)`, for `a` [..., m, k], `b` [..., k, n], and extras that
        broadcast to the product. Its backward pass computes the product again and does not keep it.

    Examples:
        >>> @zoo.gemm
        ... def dense_relu(product, bias):
        ...     return jnp.maximum(product + bias, 0)
        >>> dense_relu(jnp.ones((1, 3)), jnp.ones((3, 2)), jnp.array([1.0, -5.0]))
        Array([[4., 0.]], dtype=float32)
    """
    name = _name(epilogue)

    @jax.custom_vjp
    def forward(a: Array, b: Array, *extras: Array) -> Array:
        return multiply_tiles(a, b, *extras, epilogue=epilogue, name=name)

    def backward(saved: Sequence[Array], d_out: Array) -> tuple[Array | None, ...]:
        a, b, *extras = saved
        product = multiply_tiles(a, b, dtype=jnp.float32, name=f"{name}_backward_product")
        d_product, *d_extras = elementwise_gradients(
            epilogue, [product, *extras], d_out, name=f"{name}_backward"
        )
        assert d_product is not None
        return *product_gradients(a, b, d_product, name=f"{name}_backward"), *d_extras

    forward.defvjp(lambda *arrays: (forward(*arrays), arrays), backward)

    def operator(a: Array, b: Array, *extras: Array) -> Array:
        arguments.floats(a=a, b=b)
        if a.ndim < 2 or b.ndim < 2 or a.shape[-1] != b.shape[-2]:
            raise ValueError(
                f"{name} needs a [..., m, k] and b [..., k, n], but got shapes {a.shape} and {b.shape}."
            )
        stack = arguments.broadcast(a=a.shape[:-2], b=b.shape[:-2], what="The leading axes of")
        for n, extra in enumerate(extras):
            arguments.array(f"extra {n}", extra)
            arguments.broadcasts_to(f"extra {n}", extra.shape, (*stack, a.shape[-2], b.shape[-1]))
        _one_tile(_result_shape(epilogue, [(2, 4)] * (1 + len(extras)), [a, *extras]))
        return forward(*vary_together((a, b, *extras)))

    return _named_like(epilogue, operator)


def _name(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__name__", "custom").strip("<>")


def _named_like(fn: Callable[..., Any], operator: Callable[..., Any]) -> Callable[..., Any]:
    operator.__name__ = operator.__qualname__ = _name(fn)
    operator.__doc__, operator.__module__ = fn.__doc__, getattr(fn, "__module__", None) or __name__
    return jitted(operator)


def _check_arrays(arrays: Sequence[Array]) -> tuple[int, ...]:
    """The shape that the arrays broadcast to."""
    if not arrays:
        raise TypeError("The operator needs at least one array, but got none.")
    named = {f"argument {n}": x for n, x in enumerate(arrays)}
    for name, x in named.items():
        arguments.array(name, x)
    arguments.floats(**{"argument 0": arrays[0]})
    return arguments.broadcast(what="The shapes of", **{name: x.shape for name, x in named.items()})


def _result_shape(fn: Callable[..., Any], tiles: Sequence[tuple[int, int]], arrays: Sequence[Array]) -> Any:
    """Trace a user's function on small tiles. Refuse one whose answer would depend on where tiles are cut."""
    probes = [ShapeDtypeStruct(tile, x.dtype) for tile, x in zip(tiles, arrays, strict=True)]
    jaxpr, result = jax.make_jaxpr(lambda *xs: fn(*map(widen, xs)), return_shape=True)(*probes)
    for name in (equation.primitive.name for equation in equations(jaxpr.jaxpr)):
        if _MIXES_POSITIONS.fullmatch(name):
            raise ValueError(
                f"The function sees one tile at a time, so it must not slice or reduce, but it uses {name}. "
                "To reduce along rows, use zoo.rowwise and its row.sum, row.mean, row.max and row.min."
            )
    return result


def _one_tile(result: Any) -> tuple[int, ...]:
    if not isinstance(result, ShapeDtypeStruct):
        raise ValueError(f"The function must give one tile, but gave {result}.")
    return result.shape
