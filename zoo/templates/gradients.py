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


def float_gradients(d_out: Any) -> list[Array]:
    """The gradients of the floating-point outputs. For any other output, JAX gives a placeholder."""
    return [dy for dy in jax.tree.leaves(d_out) if is_float(dy)]


def pull_back(fn: Callable[..., Any], xs: Sequence[Array], dys: Sequence[Array], d_out: Any) -> Any:
    """The gradients of `fn`'s input tiles `xs`, from those of its floating-point output tiles, `dys`.

    All the tiles have one shape. `d_out` serves only to tell which outputs are stored as floats.
    """

    def float_outputs(*xs: Array) -> list[Array]:
        results = zip(jax.tree.leaves(fn(*xs)), jax.tree.leaves(d_out), strict=True)
        return [jnp.broadcast_to(y, dys[0].shape).astype(jnp.float32) for y, dy in results if is_float(dy)]

    return jax.vjp(float_outputs, *xs)[1](list(dys))
