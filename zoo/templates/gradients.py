"""What the templates' backward passes share: JAX differentiates a function of tiles inside the kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from zoo.core.operands import is_float, vary_together


def differentiable(forward: Callable[..., Any], backward: Callable[..., Any], arrays: Sequence[Array]) -> Any:
    """`forward(*arrays)`, whose gradients are `backward(arrays, d_out)`. Only the arrays are kept."""
    both = jax.custom_vjp(forward)
    both.defvjp(lambda *arrays: (forward(*arrays), arrays), backward)
    return both(*vary_together(tuple(arrays)))


def seeds(d_out: Any) -> list[Array]:
    """The outputs' gradients. An integer or boolean output has none."""
    return [dy for dy in jax.tree.leaves(d_out) if is_float(dy)]


def pull_back(fn: Callable[..., Any], xs: Sequence[Array], dys: Sequence[Array], d_out: Any) -> Any:
    """The gradients of the tiles `xs`, from a tile `dys` of each of `seeds(d_out)`. All have one shape."""

    def with_seeds(*xs: Array) -> list[Array]:
        results = zip(jax.tree.leaves(fn(*xs)), jax.tree.leaves(d_out), strict=True)
        return [jnp.broadcast_to(y, dys[0].shape).astype(jnp.float32) for y, dy in results if is_float(dy)]

    return jax.vjp(with_seeds, *xs)[1](list(dys))
