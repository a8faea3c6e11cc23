"""Expert parallelism: each device owns some experts, and the tokens go to them and come back.

An all-to-all is taken apart into one exchange for each distance round the ring. At distance s a device
sends the tokens for the experts s devices on, multiplies those that arrive, and returns the products. No
exchange needs another's result, so one can travel while another is multiplied.

Shapes cannot depend on the routing, and every token might choose the same device. So to drop none, each
message has room for all the rows. The arithmetic follows the true counts, which travel with it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from zoo.core import arguments
from zoo.core.jit import jitted
from zoo.core.registry import operator
from zoo.ops.transformer.collective.cases import expert_parallel as cases
from zoo.ops.transformer.collective.ring import Ring, add
from zoo.ops.transformer.moe.ragged_dot import ragged_dot, ragged_dot_reference


def all_to_all_ragged_dot_reference(lhs: Array, rhs: Array, group_sizes: Array, axis_name: str) -> Array:
    return ragged_dot_reference(lhs, lax.all_gather(rhs, axis_name, tiled=True), group_sizes)


class _Exchange:
    """The round trip of this device's rows whose experts are `distance` devices on."""

    def __init__(self, ring: Ring, sizes: Array, distance: int) -> None:
        self.ring, self.distance = ring, distance
        owner, totals = ring.device(distance), sizes.sum(axis=1, dtype=jnp.int32)
        self.stop = jnp.cumsum(totals, dtype=jnp.int32)[owner]
        self.start = self.stop - totals[owner]
        self.arriving_sizes = ring.send(sizes[owner], distance)

    def there(self, rows: Array) -> Array:
        """Send the rows, with the owner's own moved to the front. It ignores the rest."""
        return self.ring.send(jnp.roll(rows, -self.start, axis=0), self.distance)

    def back(self, results: Array, out: Array) -> Array:
        """Return the results, and put those that come home into their rows of `out`."""
        home = jnp.roll(self.ring.send(results, -self.distance), self.start, axis=0)
        row = jnp.arange(len(out), dtype=jnp.int32)[:, None]
        return jnp.where((self.start <= row) & (row < self.stop), home, out)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _at_the_experts(ring: Ring, x: Array, w: Array, sizes: Array) -> Array:
    """`sizes[d, e]` is the number of rows of x for expert e of device d."""
    out = jnp.zeros((len(x), w.shape[2]), x.dtype)
    for distance in range(ring.size):
        trip = _Exchange(ring, sizes, distance)
        out = trip.back(ragged_dot(trip.there(x), w, trip.arriving_sizes), out)
    return out


def _backward(ring: Ring, saved: Any, dy: Array) -> tuple[Array, Array, None]:
    """The rows travel again, with their gradients. An expert's own gradient stays where the expert is."""
    x, w, sizes = saved
    dx, dw = jnp.zeros_like(x), None
    for distance in range(ring.size):
        trip = _Exchange(ring, sizes, distance)
        product = functools.partial(ragged_dot, group_sizes=trip.arriving_sizes)
        d_rows, term = jax.vjp(product, trip.there(x), w)[1](trip.there(dy))
        dx = trip.back(d_rows, dx)
        dw = term if dw is None else add(dw, term, name="all_to_all_ragged_dot_backward_add")
    return dx, jnp.asarray(dw, w.dtype), None


_at_the_experts.defvjp(lambda ring, *arrays: (_at_the_experts(ring, *arrays), arrays), _backward)


@operator(
    family="collective",
    reference=all_to_all_ragged_dot_reference,
    cases=cases.ALL_TO_ALL_RAGGED_DOT,
    flops=lambda lhs, rhs, *_: 2 * lhs.size * rhs.shape[-1],
)
@jitted
def all_to_all_ragged_dot(
    lhs: Float[Array, "rows in"],
    rhs: Float[Array, "local_experts in out"],
    group_sizes: Int[Array, "devices*local_experts"],
    axis_name: str,
) -> Float[Array, "rows out"]:
    r"""`ragged_dot` with the experts spread over devices: each row goes to its expert and comes back.

    $$y_i = x_i \, W_{\operatorname{expert}(i)}$$

    No row is dropped, however uneven the routing. For that, every message between two devices has room
    for all of a device's rows, so the traffic is that of the worst routing. The arithmetic is not.

    Args:
        lhs: This device's rows, [rows, in]: those for expert 0, then those for expert 1, and so on through
            the experts of all devices. Rows past the last group give zeros.
        rhs: This device's experts, [local experts, in, out]. Device d has those from d × local experts on.
        group_sizes: How many of this device's rows each expert gets, [devices × local experts]. They may be
            traced, and may be 0. A negative size counts as 0, and groups end where the rows do.
        axis_name: The axis of `jax.shard_map` along which the experts are split.

    Returns:
        [rows, out], in the order of `lhs`.

    Differences from PyTorch:
        It is `torch.distributed.all_to_all`, a grouped product and the `all_to_all` back, in one.

    Examples:
        >>> product = lambda x, w, sizes: zoo.all_to_all_ragged_dot(x, w, sizes, "i")
        >>> x, w = jnp.ones((2, 3, 1)), jnp.array([10.0, 20.0]).reshape(2, 1, 1, 1)
        >>> sizes = jnp.array([[1, 2], [3, 0]])
        >>> jax.vmap(product, axis_name="i")(x, w, sizes)[..., 0]  # vmap plays two devices
        Array([[10., 20., 20.],
               [10., 10., 10.]], dtype=float32)
    """
    arguments.floats(lhs=lhs, rhs=rhs)
    arguments.integers("group_sizes", group_sizes)
    if lhs.ndim != 2 or rhs.ndim != 3 or lhs.shape[1] != rhs.shape[1]:
        raise ValueError(
            "On each device, lhs must be [rows, in] and rhs [local experts, in, out], but got shapes "
            f"{lhs.shape} and {rhs.shape}. For weights stored as [experts, out, in], pass rhs.swapaxes(1, 2)."
        )
    ring = Ring.along(axis_name)
    if group_sizes.shape != (ring.size * len(rhs),):
        raise ValueError(
            f"group_sizes needs a size for each of the {len(rhs)} experts on each of {ring.size} devices, "
            f"but has shape {group_sizes.shape}. Count this device's rows for all {ring.size * len(rhs)}."
        )
    if lhs.size == 0 or rhs.size == 0:
        return ring.varying(jnp.zeros_like(lhs, shape=(len(lhs), rhs.shape[2])))
    ends = jnp.cumsum(jnp.clip(group_sizes.astype(jnp.int32), 0, len(lhs)), dtype=jnp.int32)
    sizes = jnp.diff(jnp.pad(jnp.minimum(ends, len(lhs)), (1, 0))).reshape(ring.size, len(rhs))
    return _at_the_experts(ring, *ring.varying((lhs, rhs, sizes)))
