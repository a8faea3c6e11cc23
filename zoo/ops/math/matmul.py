"""Matrix products.

    C = A B        dA = dC Bᵀ        dB = Aᵀ dC

The gradients are matrix products too, so one kernel serves for all three: the GEMM template. It reads a
transposed operand through its index map, and never makes a transposed copy.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator
from zoo.ops.math.cases import matmul as cases
from zoo.templates.gemm import multiply_tiles, product_gradients


def matmul_reference(input: Array, other: Array) -> Array:
    return jnp.matmul(input, other)


@jax.custom_vjp
def _product(a: Array, b: Array) -> Array:
    return multiply_tiles(a, b, name="matmul")


def _product_backward(saved: tuple[Array, Array], dc: Array) -> tuple[Array, Array]:
    return product_gradients(*saved, dc, name="matmul_backward")


_product.defvjp(lambda a, b: (_product(a, b), (a, b)), _product_backward)


def _flops(input: Array, other: Array) -> int:
    return 2 * jax.eval_shape(jnp.matmul, input, other).size * input.shape[-1]


@operator(family="matrix", reference=matmul_reference, cases=cases.MATMUL, flops=_flops)
@jitted
def matmul(
    input: Float[Array, "*#batch m k"], other: Float[Array, "*#batch k n"]
) -> Float[Array, "*batch m n"]:
    r"""The matrix product, over any leading axes that broadcast.

    $$C_{ij} = \sum_k A_{ik} B_{kj}$$

    On a TPU or GPU, float32 factors are rounded to fewer bits unless you are inside
    `jax.default_matmul_precision("highest")`. That is how `jnp.matmul` behaves too.

    Args:
        input: [..., m, k], or a vector [k].
        other: [..., k, n], or a vector [k].

    Returns:
        [..., m, n], without the axis that a vector lacks.

    Examples:
        >>> zoo.matmul(jnp.ones((2, 3)), jnp.ones((3, 2)))
        Array([[3., 3.],
               [3., 3.]], dtype=float32)
    """
    arguments.floats(input=input, other=other)
    shapes = f"shapes {input.shape} and {other.shape}"
    if input.ndim == 0 or other.ndim == 0:
        raise ValueError(
            f"matmul needs at least one axis in each array, but got {shapes}. Use * for a scalar."
        )
    a = input[None, :] if input.ndim == 1 else input
    b = other[:, None] if other.ndim == 1 else other
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"matmul needs as many columns in input as rows in other, but got {shapes}. "
            "Does one of them need transposing?"
        )
    stack = arguments.broadcast(input=a.shape[:-2], other=b.shape[:-2], what="The leading axes of")
    if b.ndim == 2:  # many matrices times one is one tall matrix times one, which has larger tiles
        a = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    columns = other.shape[-1:] if other.ndim > 1 else ()
    return _product(a, b).reshape(*stack, *input.shape[-2:-1], *columns)
