"""Example calls of an operator, written as recipes so that no array exists until one is needed."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.core.jit import over_leaves
from zoo.core.operands import is_array, is_float, vary_together

# The `axis_name` that the cases of a collective operator pass.
DEVICE_AXIS = "ring"


@dataclasses.dataclass(frozen=True)
class Input:
    """A recipe for an array. Without a `dtype` it takes the floating-point type of its case."""

    shape: tuple[int, ...]
    draw: Callable[[np.random.Generator], Any]
    dtype: Any = None


def normal(*shape: int, mean: float = 0.0, std: float = 1.0) -> Input:
    return Input(shape, lambda rng: mean + std * rng.standard_normal(shape, np.float32))


def uniform(*shape: int, low: float = 0.0, high: float = 1.0) -> Input:
    return Input(shape, lambda rng: rng.uniform(low, high, shape))


def integers(*shape: int, high: int, low: int = 0) -> Input:
    """Integers from `low` up to, but not including, `high`."""
    return Input(shape, lambda rng: rng.integers(low, high, shape), "int32")


def booleans(*shape: int, true: float = 0.7) -> Input:
    """Booleans, of which about the fraction `true` are true."""
    return Input(shape, lambda rng: rng.random(shape) < true, "bool")


def exactly(values: Any) -> Input:
    """These very values."""
    array = np.asarray(values)
    return Input(
        array.shape, lambda _: array, {"b": "bool", "i": "int32", "u": "uint32"}.get(array.dtype.kind)
    )


def shaped_like(array: Any) -> Input:
    """Zeros with the shape and type of an array, or of a `jax.ShapeDtypeStruct`."""
    shape, dtype = tuple(array.shape), jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return Input(shape, lambda _: np.zeros(shape), dtype)


class Case:
    """One call of an operator: a name, then the call's arguments with an `Input` for each array.

    A case is checked in float32, with gradients, and with tiles of at most 8 along each axis, unless `using`
    says otherwise. A case of a collective operator also has a number of `devices`. Each of its arrays
    is then a stack, with one entry on its first axis for each device.

    The recipes are `Case.normal(*shape, mean, std)`, `Case.uniform(*shape, low, high)`,
    `Case.integers(*shape, high, low)`, `Case.booleans(*shape, true)` and `Case.exactly(values)`. A real
    array stands for `Case.exactly` of it.

    Examples:
        >>> zoo.Case("ragged", zoo.Case.normal(9, 20), dim=-1).using(dtype="bfloat16")
        Case('ragged', bfloat16)
    """

    normal = staticmethod(normal)
    uniform = staticmethod(uniform)
    integers = staticmethod(integers)
    booleans = staticmethod(booleans)
    exactly = staticmethod(exactly)

    def __init__(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self.name = name
        self.dtype = "float32"
        self.max_tile: int | None = 8
        self.grad = True
        self.devices: int | None = None
        self._arguments = jax.tree.map(lambda x: exactly(x) if is_array(x) else x, (args, kwargs))

    def using(self, **settings: Any) -> "Case":
        """This case with another `dtype`, `max_tile`, `grad` or `devices`."""
        if unknown := settings.keys() - {"dtype", "max_tile", "grad", "devices"}:
            raise TypeError(
                f"A case has dtype, max_tile, grad and devices, but got {', '.join(sorted(unknown))}."
            )
        case = copy.copy(self)
        vars(case).update(settings)
        return case

    @property
    def _inputs(self) -> list[Input]:
        return [leaf for leaf in jax.tree.leaves(self._arguments) if isinstance(leaf, Input)]

    def _type_of(self, x: Input) -> Any:
        return jnp.dtype(self.dtype) if x.dtype is None else x.dtype

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        """The shape and type of each array."""
        return [jax.ShapeDtypeStruct(x.shape, self._type_of(x)) for x in self._inputs]

    def arrays(self, seed: int = 0) -> list[jax.Array]:
        """The arrays, the same for the same seed."""
        rng = np.random.default_rng(seed)
        return [jnp.asarray(np.asarray(x.draw(rng)).astype(self._type_of(x))) for x in self._inputs]

    def fill(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` as a function of this case's arrays alone, with the other arguments filled in."""
        return over_leaves(lambda leaf: isinstance(leaf, Input), fn, *self._arguments)[0]

    def bind(self, fn: Callable[..., Any], mesh: Any = None) -> Callable[..., Any]:
        """As `fill`, but in a case with `devices`, `fn` sees one device's arrays. The results are stacked.

        The devices are those of `mesh`. Without one, `jax.vmap` plays them all on a single device.
        """
        call = self.fill(fn)
        if not self.devices:
            return call
        if mesh is None:
            return _on_one_device(call)

        def on_device(*stacks: jax.Array) -> Any:
            return jax.tree.map(lambda y: y[None], call(*(x[0] for x in stacks)))

        split = jax.sharding.PartitionSpec(DEVICE_AXIS)
        return jax.shard_map(on_device, mesh=mesh, in_specs=split, out_specs=split)

    def __repr__(self) -> str:
        return f"Case({self.name!r}, {self.dtype})"


def _on_one_device(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` under `vmap`, and its backward pass too, which JAX would trace where the axis has no name."""

    def gradients(arrays: Sequence[jax.Array], seeds: Any) -> tuple[jax.Array | None, ...]:
        of_floats, floats = over_leaves(is_float, fn, arrays)
        found = dict(zip(floats, jax.vjp(of_floats, *floats.values())[1](seeds), strict=True))
        return tuple(found.get(n) for n in range(len(arrays)))

    forward, backward = (jax.vmap(f, axis_name=DEVICE_AXIS) for f in (fn, gradients))
    both = jax.custom_vjp(lambda *arrays: forward(*arrays))
    both.defvjp(lambda *arrays: (forward(*arrays), arrays), backward)
    return lambda *arrays: both(*vary_together(arrays))


@dataclasses.dataclass(frozen=True)
class Cases:
    """All of an operator's cases.

    Attributes:
        checks: Small boundary cases, for `zoo check`. The first is a typical call that crosses tile
            edges; the tests also send it through the TPU interpreter, `vmap` and the rest.
        benchmarks: Realistic sizes, for `zoo bench` and `zoo compile`. They use the default tiles.
        large: Sizes for `zoo compile` alone, which show that no tile grows with the input.

    Examples:
        >>> small, large = zoo.Case("small", zoo.Case.normal(9)), zoo.Case("large", zoo.Case.normal(2**20))
        >>> zoo.Cases(checks=[small], benchmarks=[large]).benchmarks
        [Case('large', float32)]
    """

    checks: Sequence[Case]
    benchmarks: Sequence[Case]
    large: Sequence[Case] = ()
