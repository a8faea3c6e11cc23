"""Rotary position embedding.

The features of a query or key are taken in pairs (a, b), and each pair is turned by an angle θ that
grows with the token's position:

    a′ = a cos θ − b sin θ        b′ = b cos θ + a sin θ

The gradient is the same turn in the other direction. The wrapper separates the a's from the b's, because
slicing a tile is slow on a GPU. What is left is elementwise.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator, per_element
from zoo.ops.transformer.cases import rope as cases
from zoo.templates.elementwise import apply_elementwise


def rope_reference(x: Array, cos: Array, sin: Array, *, interleaved: bool = False) -> Array:
    half = cos.shape[-1]
    first = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    a, b = x[..., first], x[..., second]
    a, b = (a * cos - b * sin).astype(x.dtype), (b * cos + a * sin).astype(x.dtype)
    return x.at[..., first].set(a).at[..., second].set(b)


def _turn(a: Array, b: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
    return a * cos - b * sin, b * cos + a * sin


def _turn_gradient(d_out: tuple[Array, Array], a: Array, b: Array, cos: Array, sin: Array) -> Sequence[Array]:
    da, db = d_out
    return *_turn(da, db, cos, -sin), da * a + db * b, db * a - da * b


@operator(family="transformer", reference=rope_reference, cases=cases.ROPE, flops=per_element(3))
@jitted
def rope(
    x: Float[Array, "*batch T D"],
    cos: Float[Array, "*#batch #T pairs"],
    sin: Float[Array, "*#batch #T pairs"],
    *,
    interleaved: bool = False,
) -> Float[Array, "*batch T D"]:
    r"""Rotate pairs of features by an angle that depends on the position.

    $$\begin{pmatrix} a' \\ b' \end{pmatrix} =
    \begin{pmatrix} \cos\theta & -\sin\theta \\ \sin\theta & \cos\theta \end{pmatrix}
    \begin{pmatrix} a \\ b \end{pmatrix}$$

    Args:
        x: [..., T, D]. The first R features are rotated, and the rest pass through.
        cos: Broadcasts to [..., T, R/2]. Keep the angles in float32 whatever the type of `x`: bfloat16
            cannot tell position 256 from 257.
        sin: The same shape as `cos`.
        interleaved: Pair feature 2i with 2i + 1, as GPT-J does, and not i with i + R/2, as Llama does.

    Differences from PyTorch:
        `torch.nn.functional` has no such function.

    Examples:
        >>> quarter_turn = jnp.zeros((1, 2)), jnp.ones((1, 2))
        >>> zoo.rope(jnp.array([[1.0, 2.0, 3.0, 4.0]]), *quarter_turn)
        Array([[-3., -4.,  1.,  2.]], dtype=float32)
    """
    arguments.floats(x=x)
    arguments.floats(cos=cos, sin=sin)
    if x.ndim == 0 or cos.ndim == 0 or cos.shape != sin.shape or 2 * cos.shape[-1] > x.shape[-1]:
        raise ValueError(
            "rope needs x [..., T, D], and cos and sin [..., T, R/2] with R at most D, but got shapes "
            f"{x.shape}, {cos.shape} and {sin.shape}. If your tables hold each angle twice, pass one half."
        )
    half = cos.shape[-1]
    arguments.broadcasts_to("cos", cos.shape, (*x.shape[:-1], half))
    interleaved = arguments.flag("interleaved", interleaved)
    turned, rest = x[..., : 2 * half], x[..., 2 * half :]
    pairs = (
        (turned[..., 0::2], turned[..., 1::2]) if interleaved else (turned[..., :half], turned[..., half:])
    )
    a, b = apply_elementwise(_turn, *pairs, cos, sin, gradient=_turn_gradient, name="rope")
    parts = [jnp.stack([a, b], axis=-1).reshape(turned.shape)] if interleaved else [a, b]
    return jnp.concatenate([*parts, rest], axis=-1)
