"""Matrix products that overlap with the communication around them (Wang and others, 2023).

Tensor parallelism splits a weight W among the devices, by columns or by rows:

    by columns    Y_d = all_gather(X) W_d            every device needs all the rows of X
    by rows       Y   = Σ_d X_d W_d                  every device has one term of the sum

Done plainly, the product waits for the collective or the collective for the product. Cut into one block of
rows for each device, one block can travel while another is multiplied.

The two are each other's backward pass: the gradient of a gather is a scattered sum, and the reverse.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.operands import varying_axes
from zoo.core.registry import operator
from zoo.ops.transformer.collective.cases import matmul as cases
from zoo.ops.transformer.collective.ring import Ring, add
from zoo.templates.gemm import multiply_tiles, product_gradients

Pair = tuple[Array, Array]


def all_gather_matmul_reference(input: Array, other: Array, axis_name: str) -> Array:
    return lax.all_gather(input, axis_name, axis=input.ndim - 2, tiled=True) @ other


def matmul_reduce_scatter_reference(input: Array, other: Array, axis_name: str) -> Array:
    return lax.psum_scatter(input @ other, axis_name, scatter_dimension=input.ndim - 2, tiled=True)


def matmul_all_reduce_reference(input: Array, other: Array, axis_name: str) -> Array:
    return lax.psum(input @ other, axis_name)


# Below, a block is a matrix, and `blocks` is a stack with one block for each device.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gather_product(ring: Ring, block: Array, w: Array) -> Array:
    """Every device's block times this device's `w`, stacked."""

    def visit(source: Array, block: Array, out: Array) -> Array:
        product = multiply_tiles(block, w, name="all_gather_matmul")
        return lax.dynamic_update_index_in_dim(out, product, source, 0)

    return ring.circulate(block, visit, jnp.zeros((ring.size, len(block), w.shape[1]), block.dtype))


def _scattered_sum(ring: Ring, blocks: Array, w: Array, *, name: str, transpose_w: bool = False) -> Array:
    """On device d, the sum over all devices of `blocks[d] @ w`.

    The sum for d starts at the device after d, and gains a term at each stop until it arrives at d.
    """

    def term(number: Array | int) -> Array:
        block = _pick(blocks, ring.device(-number - 1))
        return multiply_tiles(block, w, transpose_b=transpose_w, dtype=jnp.float32, name=name)

    def step(number: Array, total: Array) -> Array:
        # Adding in the product's epilogue would save a kernel, but make the product wait for the transfer.
        return add(ring.send(total), term(number), name=f"{name}_add")

    return lax.fori_loop(1, ring.size, step, term(0)).astype(blocks.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scatter_product(ring: Ring, blocks: Array, w: Array) -> Array:
    return _scattered_sum(ring, blocks, w, name="matmul_reduce_scatter")


def _gather_product_backward(ring: Ring, saved: Pair, dy: Array) -> Pair:
    block, w = saved

    # The blocks go round again, which spares keeping all of them from the forward pass.
    def visit(source: Array, block: Array, dw: Array) -> Array:
        return _add_product(dw, block, _pick(dy, source), name="all_gather_matmul_backward_right")

    dx = _scattered_sum(ring, dy, w, transpose_w=True, name="all_gather_matmul_backward_left")
    return dx, ring.circulate(block, visit, jnp.zeros(w.shape, jnp.float32)).astype(w.dtype)


def _scatter_product_backward(ring: Ring, saved: Pair, dy: Array) -> Pair:
    blocks, w = saved

    def visit(source: Array, dy: Array, gradients: Pair) -> Pair:
        dx, dw = gradients
        d_block = multiply_tiles(dy, w, transpose_b=True, name="matmul_reduce_scatter_backward_left")
        dw = _add_product(dw, _pick(blocks, source), dy, name="matmul_reduce_scatter_backward_right")
        return lax.dynamic_update_index_in_dim(dx, d_block, source, 0), dw

    dx, dw = ring.circulate(dy, visit, (jnp.zeros_like(blocks), jnp.zeros(w.shape, jnp.float32)))
    return dx, dw.astype(w.dtype)


def _pick(blocks: Array, device: Array) -> Array:
    return lax.dynamic_index_in_dim(blocks, device, keepdims=False)


def _add_product(total: Array, x: Array, dy: Array, *, name: str) -> Array:
    """`total + xᵀ dy`, in float32."""
    return multiply_tiles(x, dy, total, transpose_a=True, epilogue=jnp.add, dtype=jnp.float32, name=name)


_gather_product.defvjp(lambda ring, *xw: (_gather_product(ring, *xw), xw), _gather_product_backward)
_scatter_product.defvjp(lambda ring, *xw: (_scatter_product(ring, *xw), xw), _scatter_product_backward)


def _summed_product(ring: Ring, x: Array, w: Array, *, to: str) -> Array:
    """An all-reduce is a reduce-scatter, then an all-gather of the finished sums."""
    rows = -(-len(x) // ring.size)
    blocks = jnp.pad(x, ((0, rows * ring.size - len(x)), (0, 0))).reshape(ring.size, rows, x.shape[1])
    sums = lax.all_gather(_scatter_product(ring, blocks, w), ring.axis_name, tiled=True, to=to)
    return sums[: len(x)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _shared_product(ring: Ring, x: Array, w: Array) -> Array:
    """The sum as one value that all devices share. So is its gradient, which therefore need not travel."""
    return _summed_product(ring, x, w, to="invarying")


_shared_product.defvjp(
    lambda ring, *xw: (_shared_product(ring, *xw), xw),
    lambda ring, xw, dy: product_gradients(xw[0], xw[1], dy, name="matmul_all_reduce_backward"),
)


def _checked(input: Array, other: Array, axis_name: str, *, least_ndim: int = 2) -> tuple[Ring, Array, Array]:
    arguments.floats(input=input, other=other)
    if input.ndim < least_ndim or other.ndim != 2 or input.shape[-1] != other.shape[0]:
        raise ValueError(
            f"On each device, input must be [..., m, k] and other [k, n], but got shapes {input.shape} and "
            f"{other.shape}. Check the in_specs. For a weight stored as [out, in], pass weight.T."
        )
    ring = Ring.along(axis_name)
    return ring, *ring.varying((input, other))


def _flops(input: Array, other: Array, axis_name: str) -> int:
    """For all the devices together, whose arrays come stacked."""
    return 2 * input.size * other.shape[-1]


@operator(
    family="collective",
    reference=all_gather_matmul_reference,
    cases=cases.ALL_GATHER_MATMUL,
    flops=lambda input, *rest: input.shape[0] * _flops(input, *rest),
)
@jitted
def all_gather_matmul(
    input: Float[Array, "*batch m k"], other: Float[Array, "k n"], axis_name: str
) -> Float[Array, "*batch devices*m n"]:
    r"""Gather the rows of all devices and multiply them, each block while the next one travels.

    $$Y_d = \begin{bmatrix} X_0 \\ \vdots \\ X_{D-1} \end{bmatrix} W_d$$

    This is the first layer of a tensor-parallel block, whose weight is split by columns.

    Args:
        input: This device's rows, [..., m, k].
        other: This device's columns of the weight, [k, n].
        axis_name: The axis of `jax.shard_map` along which the rows are split.

    Returns:
        [..., devices × m, n].

    Differences from PyTorch:
        It is `torch.distributed.all_gather`, `torch.cat` and `torch.matmul` in one.

    Examples:
        >>> product = lambda x, w: zoo.all_gather_matmul(x, w, "i")
        >>> x, w = jnp.array([[[1.0]], [[2.0]]]), jnp.array([[[10.0]], [[100.0]]])
        >>> jax.vmap(product, axis_name="i")(x, w)[..., 0]  # vmap plays two devices
        Array([[ 10.,  20.],
               [100., 200.]], dtype=float32)
    """
    ring, x, w = _checked(input, other, axis_name)
    *batch, m, k = x.shape
    out = _gather_product(ring, x.reshape(math.prod(batch) * m, k), w)
    out = jnp.moveaxis(out.reshape(ring.size, *batch, m, w.shape[1]), 0, -3)
    return out.reshape(*batch, ring.size * m, w.shape[1])


@operator(
    family="collective",
    reference=matmul_reduce_scatter_reference,
    cases=cases.MATMUL_REDUCE_SCATTER,
    flops=_flops,
)
@jitted
def matmul_reduce_scatter(
    input: Float[Array, "*batch m k"], other: Float[Array, "k n"], axis_name: str
) -> Float[Array, "*batch m//devices n"]:
    r"""Sum the products of all devices and deal out the rows, multiplying while the sums travel.

    $$\begin{bmatrix} Y_0 \\ \vdots \\ Y_{D-1} \end{bmatrix} = \sum_d X_d W_d$$

    This is the last layer of a tensor-parallel block, whose weight is split by rows. The partial sums
    travel in float32.

    Args:
        input: This device's columns, [..., m, k]. The number of devices must divide m.
        other: This device's rows of the weight, [k, n].
        axis_name: The axis of `jax.shard_map` along which k is split.

    Returns:
        This device's rows of the sum, [..., m / devices, n].

    Differences from PyTorch:
        It is `torch.matmul` and `torch.distributed.reduce_scatter` in one.

    Examples:
        >>> product = lambda x, w: zoo.matmul_reduce_scatter(x, w, "i")
        >>> x, w = jnp.array([[[1.0], [2.0]], [[3.0], [4.0]]]), jnp.array([[[10.0]], [[1.0]]])
        >>> jax.vmap(product, axis_name="i")(x, w).ravel()  # vmap plays two devices
        Array([13., 24.], dtype=float32)
    """
    ring, x, w = _checked(input, other, axis_name)
    *batch, m, k = x.shape
    if m % ring.size:
        raise ValueError(
            f"The {ring.size} devices along {axis_name!r} must divide the rows of input, but it has {m}. "
            "Pad the rows, or use zoo.matmul_all_reduce."
        )
    rows = m // ring.size
    blocks = jnp.moveaxis(x.reshape(*batch, ring.size, rows, k), -3, 0)
    out = _scatter_product(ring, blocks.reshape(ring.size, math.prod(batch) * rows, k), w)
    return out.reshape(*batch, rows, w.shape[1])


@operator(
    family="collective", reference=matmul_all_reduce_reference, cases=cases.MATMUL_ALL_REDUCE, flops=_flops
)
@jitted
def matmul_all_reduce(
    input: Float[Array, "*batch k"], other: Float[Array, "k n"], axis_name: str
) -> Float[Array, "*batch n"]:
    r"""Sum the products of all devices onto every device, multiplying while the sums travel.

    $$Y = \sum_d X_d W_d$$

    It is `matmul_reduce_scatter` and then an all-gather, for any number of rows. As after `jax.lax.psum`,
    `shard_map` knows that the devices share the result, so `out_specs` can leave the axis out.

    Args:
        input: This device's columns, [..., k].
        other: This device's rows of the weight, [k, n].
        axis_name: The axis of `jax.shard_map` along which k is split.

    Returns:
        [..., n], the same on every device.

    Differences from PyTorch:
        It is `torch.matmul` and `torch.distributed.all_reduce` in one.

    Examples:
        >>> product = lambda x, w: zoo.matmul_all_reduce(x, w, "i")
        >>> x, w = jnp.array([[1.0], [3.0]]), jnp.array([[[10.0]], [[1.0]]])
        >>> jax.vmap(product, axis_name="i")(x, w).ravel()  # vmap plays two devices
        Array([13., 13.], dtype=float32)
    """
    ring, x, w = _checked(input, other, axis_name, least_ndim=1)
    x = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    # With check_vma=False nothing counts as shared: each device has a gradient of its own to contribute.
    can_share = axis_name in varying_axes(x)
    out = _shared_product(ring, x, w) if can_share else _summed_product(ring, x, w, to="varying")
    return out.reshape(*input.shape[:-1], w.shape[1])
