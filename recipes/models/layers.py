"""The steps that every language model here is made of."""

from typing import Any

import jax
from jax import Array

import zoo

Params = dict[str, Any]
Window = tuple[int, int] | None  # how many keys a query sees before its own, and after it


class Layers:
    """How a model's steps are computed: as written here, over a whole sequence, on one device.

    A model's file says which steps follow which. A recipe changes one step for all models by overriding
    it: inference gives `attention` a cache, and training adds dropout or splits `linear` over devices.

    Args:
        ops: Where the operators come from: `zoo`, or `zoo.reference`.
        dtype: The type that a quantized embedding is unpacked to.
    """

    def __init__(self, ops: Any = zoo, dtype: Any = None) -> None:
        self.ops, self.dtype = ops, dtype

    def embedding(self, ids: Array, table: Any) -> Array:
        if isinstance(table, zoo.Quantized):  # in 8 bits, where each row stands alone
            return self.ops.dequantize(jax.tree.map(lambda part: part[ids], table), self.dtype)
        return self.ops.embedding(ids, table)

    def linear(self, x: Array, weights: Params, name: str) -> Array:
        """Multiply by the matrix `weights[name]`, [out, in], and add its bias if it has one."""
        matrix, bias = weights[name], weights.get(f"{name}_bias")
        if isinstance(matrix, zoo.Quantized):
            return self.ops.quantized_linear(x, matrix, bias)
        matrix = matrix if x.dtype == "float32" else matrix.astype(x.dtype)
        return self.ops.linear(x, matrix, bias, promote=True)

    def attention(self, query: Array, key: Array, value: Array, window: Window = None) -> Array:
        """Causal attention. All are [batch, heads, length, head_dim], and query heads may share a key.

        Only a model with a sliding window passes `window`, so an override for other models need not take it.
        """
        return self.ops.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True, window=window
        )

    def experts(self, x: Array, weights: Params, k: int) -> Array:
        """A mixture of experts, less the balance loss, which only training needs."""
        stacks = [weights[name] for name in ("gates", "ups", "downs")]
        if isinstance(stacks[0], zoo.Quantized):  # [experts × out, in]. No grouped kernel reads codes.
            count = len(weights["router"])
            stacks = [self.ops.dequantize(w, x.dtype).reshape(count, -1, w.shape[1]).mT for w in stacks]
        matrices = [matrix.astype(x.dtype) for matrix in (weights["router"].T, *stacks)]
        return self.ops.moe(x, *matrices, k)[0]

    def dropout(self, x: Array) -> Array:
        return x


def split_heads(x: Array, head_dim: int) -> Array:
    """From [batch, length, heads × head_dim] to [batch, heads, length, head_dim]."""
    return x.reshape(*x.shape[:2], -1, head_dim).swapaxes(1, 2)


def join_heads(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)
