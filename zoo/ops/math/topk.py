"""Top-k: the k largest elements of each row, and where they are.

    values[s] = x[indices[s]]        dx[i] = dy[s] where indices[s] = i, else 0

No sort is available inside a kernel on every target, and a row may be longer than a tile. So the kernel
walks along the row with a shortlist of the best elements so far. An element that beats the worst on the
list takes its slot. After the first tiles few do, so most tiles cost little more than reading them. At
the end the list is put in order by taking its best again and again.

The shortlist is a tile too. A larger k takes several rounds, each of which passes over what the rounds
before it took.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float, Int

from zoo.core import arguments
from zoo.core.call import pallas_call, tiled
from zoo.core.jit import jitted
from zoo.core.operands import vary_together
from zoo.core.registry import operator, per_element
from zoo.core.target import Target
from zoo.core.tiles import Axis, load, store
from zoo.ops.math.cases import topk as cases
from zoo.templates.reduce import reduce_tiles

_INFINITY, _NAN = 0x7F800000, 0x7FC00000  # the bits of these two in float32
_LOWEST, _HIGHEST = -(2**31), 2**31 - 1  # no element has these keys; the lowest marks an empty place

Pair = tuple[Array, Array]


class TopK(NamedTuple):
    values: Float[Array, "*best"]
    indices: Int[Array, "*best"]


def topk_reference(
    input: Array,
    k: int,
    dim: int | None = None,
    largest: bool = True,
    sorted: bool = True,
    *,
    axis: int | None = None,
) -> TopK:
    chosen = next(chosen for chosen in (dim, axis, -1) if chosen is not None)
    x = jnp.atleast_1d(input)
    indices = lax.slice_in_dim(
        jnp.argsort(x, axis=chosen, descending=largest, stable=True), 0, k, axis=chosen
    )
    values = jnp.take_along_axis(x, indices, axis=chosen)
    return TopK(values, indices) if input.ndim else TopK(values[0], indices[0])


def _to_key(x: Array) -> Array:
    """Integers in the order of the floats, with NaN above infinity. Unlike NaN, they can be compared."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    magnitude = bits & _HIGHEST
    return jnp.where(magnitude > _INFINITY, _NAN, jnp.where(bits < 0, -magnitude, magnitude))


def _from_key(key: Array) -> Array:
    return lax.bitcast_convert_type(jnp.where(key < 0, -key | _LOWEST, key), jnp.float32)


def _take_best(keys: Array, indices: Array) -> tuple[Array, Array, Array]:
    """Each row's highest key, the first index that has it, and the keys without that one."""
    key = keys.max(axis=1, keepdims=True)
    index = jnp.where(keys == key, indices, _HIGHEST).min(axis=1, keepdims=True)
    return key, index, jnp.where(indices == index, _LOWEST, keys)


def _offer(shortlist: Pair, key: Array, index: Array) -> Pair:
    """Put an element in the slot of the worst on the list, if it is better."""
    keys, indices = shortlist
    worst = keys.min(axis=1, keepdims=True)
    last = jnp.where(keys == worst, indices, _LOWEST).max(axis=1, keepdims=True)
    replaced = (indices == last) & (key > keys)
    return jnp.where(replaced, key, keys), jnp.where(replaced, index, indices)


def _round(x: Array, rows: Axis, columns: Axis, slots: int, sign: int, taken: Pair) -> list[Array]:
    """The values, indices and keys of the `slots` best elements after `taken`, a key and an index a row."""
    shape = (rows.tile, slots)

    def topk_kernel(x_ref: Any, taken_refs: Any, values_ref: Any, indices_ref: Any, keys_ref: Any) -> None:
        """The last two outputs hold the shortlist. They are put in order at the last step."""
        i, j = pl.program_id(0), pl.program_id(1)

        @pl.when(j == 0)
        def _() -> None:
            keys_ref[...] = jnp.full_like(keys_ref, _LOWEST)
            # The indices only have to differ from each other and from all real ones.
            indices_ref[...] = -1 - lax.broadcasted_iota(jnp.int32, shape, 1)

        keys, indices = sign * _to_key(load(x_ref)), columns.positions(j, 1)
        (taken_key, taken_index), shortlist = map(load, taken_refs), (keys_ref[...], indices_ref[...])
        is_left = (keys < taken_key) | ((keys == taken_key) & (indices > taken_index))
        keys = rows.mask(jnp.where(is_left & (indices < columns.size), keys, _LOWEST), i, 0, _LOWEST)
        beats_worst = keys > shortlist[0].min(axis=1, keepdims=True)
        contenders = beats_worst.astype(jnp.int32).sum(axis=1, keepdims=True, dtype=jnp.int32).max()

        def admit(_: Array, state: tuple[Array, Pair]) -> tuple[Array, Pair]:
            key, index, rest = _take_best(state[0], indices)
            return rest, _offer(state[1], key, index)

        _, shortlist = lax.fori_loop(jnp.int32(0), jnp.minimum(contenders, slots), admit, (keys, shortlist))
        keys_ref[...], indices_ref[...] = shortlist

        @pl.when(j == columns.count - 1)
        def _() -> None:
            keys, indices = _in_order(keys_ref[...], indices_ref[...])
            store(values_ref, _from_key(sign * keys))
            keys_ref[...], indices_ref[...] = keys, indices

    per_row = pl.BlockSpec((rows.tile, 1), lambda i, j: (i, 0))
    return pallas_call(
        topk_kernel,
        [ShapeDtypeStruct((rows.size, slots), dtype) for dtype in (x.dtype, jnp.int32, jnp.int32)],
        name="topk",
        grid=(rows.count, columns.count),
        in_specs=[pl.BlockSpec((rows.tile, columns.tile), lambda i, j: (i, j)), (per_row, per_row)],
        out_specs=[pl.BlockSpec(shape, lambda i, j: (i, 0))] * 3,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
    )(x, taken)


def _in_order(keys: Array, indices: Array) -> Pair:
    """The shortlist with its best element first."""

    def place(slot: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, index, rest = _take_best(state[0], indices)
        here = lax.broadcasted_iota(jnp.int32, keys.shape, 1) == slot
        return rest, jnp.where(here, key, state[1]), jnp.where(here, index, state[2])

    return lax.fori_loop(jnp.int32(0), jnp.int32(keys.shape[1]), place, (keys, keys, indices))[1:]


@tiled
def _in_rounds(target: Target, x: Array, k: int, largest: bool) -> Pair:
    (slots,) = target.tiles({"slots": k}, cpu=(128,), tpu=(128,), gpu=(128,))
    rows, columns = target.tiles(
        {"rows": x.shape[0], "columns": x.shape[1]}, cpu=(8, 1024), tpu=(8, 2048), gpu=(1, 1024), stretch=True
    )

    def one_round(taken: Pair, _: None) -> tuple[Pair, Pair]:
        values, indices, keys = _round(x, rows, columns, slots.tile, 1 if largest else -1, taken)
        return (keys[:, -1:], indices[:, -1:]), (values, indices)

    _, nothing = vary_together((x, jnp.full((len(x), 1), _HIGHEST, jnp.int32)))
    _, rounds = lax.scan(one_round, (nothing, nothing), length=slots.count)
    values, indices = (y.swapaxes(0, 1).reshape(len(x), -1)[:, :k] for y in rounds)
    return values, indices


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _topk(length: int, k: int, largest: bool, x: Array) -> Pair:
    return _in_rounds(x, k, largest)


def _topk_saving(length: int, k: int, largest: bool, x: Array) -> tuple[Pair, Array]:
    values, indices = _topk(length, k, largest, x)
    return (values, indices), indices


def _topk_backward(length: int, k: int, largest: bool, indices: Array, d_out: Pair) -> tuple[Array]:
    """Each tile of the gradient goes through the k slots, and keeps what belongs to its own columns."""
    dy = d_out[0]
    dx = reduce_tiles(
        lambda dy, index, column: jnp.where(index == column, dy, 0),
        dy.T[:, :, None],
        indices.T[:, :, None],
        jnp.arange(length, dtype=jnp.int32),
        axes=[0],
        dtype=dy.dtype,
        name="topk_backward",
    )
    return (dx[0],)


_topk.defvjp(_topk_saving, _topk_backward)


@operator(family="maths", reference=topk_reference, cases=cases.TOPK, flops=per_element(1))
@jitted
def topk(
    input: Float[Array, "*shape"],
    k: int,
    dim: int | None = None,
    largest: bool = True,
    sorted: bool = True,
    *,
    axis: int | None = None,
) -> TopK:
    r"""Find the k largest elements along one axis, and their indices.

    $$x_{i_1} \ge x_{i_2} \ge \dots \ge x_{i_k} \ge \text{every other } x_j$$

    Args:
        input: Any shape. NaN counts as larger than infinity.
        k: From 0 to the length of the axis. The axis is read once for every 128 of them, so this is a
            slow way to sort a long one.
        dim: The axis to search. Without it, the last.
        largest: If false, find the smallest, in rising order.
        sorted: If false, any order would do. The results come sorted all the same.
        axis: Another name for `dim`.

    Returns:
        A named tuple (values, indices), each in the input's shape with k on that axis.

    Differences from PyTorch:
        The indices are int32. Of equal elements the first comes first, where PyTorch promises no order.
        A -0.0 comes back as 0.0.

    Examples:
        >>> zoo.topk(jnp.array([1.0, 4.0, 2.0, 4.0]), 3)
        TopK(values=Array([4., 4., 2.], dtype=float32), indices=Array([1, 3, 2], dtype=int32))
    """
    arguments.floats(input=input)
    dim = arguments.dim_or_axis(dim, axis)
    dim = arguments.dimension(-1 if dim is None else dim, input.ndim)
    x = jnp.moveaxis(jnp.atleast_1d(input), dim, -1)
    *others, length = x.shape
    k = arguments.whole_number("k", k, least=0)
    largest = arguments.flag("largest", largest)
    arguments.flag("sorted", sorted)
    if k > length:
        raise ValueError(f"k must be at most {length}, the size of axis {dim} of {input.shape}, but got {k}.")
    if k == 0 or x.size == 0:
        results = x[..., :k], jnp.zeros((*others, k), jnp.int32)
    else:
        results = _topk(length, k, largest, x.reshape(-1, length))
    if input.ndim == 0 and k == 1:
        return TopK(*(y.reshape(()) for y in results))
    return TopK(*(jnp.moveaxis(y.reshape(*others, k), -1, dim) for y in results))
