"""One row times a matrix [outs, ins] on a CPU, as in generating a token.

Each weight is used once, so copying a tile of weights, or storing it dequantized, costs as much as the
product itself. Written as `row @ tile.T`, the product is *fused* by XLA with whatever makes the tile, and
nothing is stored. There must be a loop over two tiles or more: without one, XLA would also fuse whatever
makes the row, and do that again for every output.
"""

import jax
from jax import Array

from zoo.core import tiles


def can_fuse(outs: int) -> bool:
    """Two tiles must divide the outputs. From JAX 0.11 on, the fused loop is far slower than the copy."""
    return outs % 2 == 0 and jax.__version_info__ < (0, 11)


def outs_per_tile(outs: int) -> int:
    """Fused tiles are not copied and need not fit the cache, so they are wide."""
    return min(8192, outs // 2)


def dot(row: Array, tile: Array, *, is_fused: bool) -> Array:
    """What `tiles.dot` gives with `transpose_b`. Unfused, XLA is faster with the matrix on the left."""
    if is_fused:
        return tiles.widen(row) @ tiles.widen(tile).T
    return tiles.dot(tile, row, transpose_b=True).T
