"""Dropout.

    y = m x / (1 − p)        dx = m dy / (1 − p)

Each element of the mask m is 0 with probability p, and otherwise 1. The mask is never stored: it is a hash
of the key and the element's position in the whole array. So it is the same for every tile size and target,
and the backward pass is the forward kernel again, given dy.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.operands import like
from zoo.core.registry import operator, per_element
from zoo.ops.nn.cases import dropout as cases
from zoo.templates.broadcasting import Layout
from zoo.templates.elementwise import map_tiles
from zoo.templates.random import kept, seed_from


def dropout_reference(
    input: Array, p: float = 0.5, training: bool = True, inplace: bool = False, *, key: Array | None = None
) -> Array:
    if not training or p == 0:
        return input
    first, second = seed_from("key", key)
    keep = kept(p, (first, second), jnp.arange(input.size, dtype=jnp.int32).reshape(input.shape))
    return input * jnp.where(keep, _scale(p), 0)


def _scale(p: float) -> float:
    """The factor for the survivors that leaves each element's expected value as it was."""
    return 1 / (1 - p) if p < 1 else 0.0


def _drop(p: float, x: Array, seed: Array, *, name: str) -> Array:
    def body(x: Array, row_start: Array, column: Array, *words: Array) -> Array:
        keep = kept(p, (words[0], words[1]), row_start + column)
        return x * jnp.where(keep, jnp.float32(_scale(p)), jnp.float32(0))

    # A column and a row of numbers broadcast to every element's position, which is thus never stored.
    matrix = Layout.of([x]).merge(x)
    rows, columns = (jnp.arange(size, dtype=jnp.int32) for size in matrix.shape)
    arrays = matrix, rows[:, None] * len(columns), columns, seed[0], seed[1]
    return map_tiles(body, *arrays, outputs=[like(matrix)], name=name)[0].reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dropout(p: float, x: Array, seed: Array) -> Array:
    return _drop(p, x, seed, name="dropout")


def _dropout_backward(p: float, seed: Array, dy: Array) -> tuple[Array, None]:
    return _drop(p, dy, seed, name="dropout_backward"), None


_dropout.defvjp(lambda p, x, seed: (_dropout(p, x, seed), seed), _dropout_backward)


@operator(family="probability", reference=dropout_reference, cases=cases.DROPOUT, flops=per_element(2))
@jitted
def dropout(
    input: Float[Array, "*shape"],
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    key: Array | None = None,
) -> Float[Array, "*shape"]:
    r"""Set elements to 0 at random, and scale the others up to make good the loss.

    $$y = \frac{m \, x}{1 - p}, \qquad m \sim \operatorname{Bernoulli}(1 - p)$$

    Args:
        input: Any shape. Dropping is a multiplication by 0, so a NaN stays NaN.
        p: The probability that an element is dropped.
        training: If false, the result is the input.
        inplace: Must be false, because a JAX array never changes.
        key: A `jax.random` key, needed when training with `p` between 0 and 1. The same key gives the same
            mask, so make a new one for each layer, step and device, as with `jax.random.fold_in`.

    Differences from PyTorch:
        The randomness comes from `key`, so the mask is not the one that PyTorch would draw.

    Examples:
        >>> y = zoo.dropout(jnp.ones(1000), 0.75, key=jax.random.key(0))
        >>> jnp.unique(y)
        Array([0., 4.], dtype=float32)
    """
    arguments.floats(input=input)
    arguments.not_in_place(inplace)
    p = arguments.number("p", p)
    if not 0 <= p <= 1:
        raise ValueError(f"p is a probability and must be from 0 to 1, but got {p}.")
    if not arguments.flag("training", training) or p == 0:
        return input
    seed = seed_from("key", key) if p < 1 else jnp.zeros(2, jnp.int32)
    return _dropout(p, input, seed)
