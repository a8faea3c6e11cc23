"""From a call of a user's operator to what a template needs: a function of tiles, arrays and result types."""

import dataclasses
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from zoo.backends.kernel import equations
from zoo.core import arguments
from zoo.core.jit import Call, jitted
from zoo.core.operands import is_array, is_float
from zoo.core.tiles import widen

_MIXES_POSITIONS = re.compile(
    "reduce_(?!precision).*|cum.*|arg.*|.*slice|concatenate|dot_general|gather|iota|pad|rev|sort|split|top_k"
    "|transpose"
)
_RESULT_TYPES = (*arguments.FLOAT_TYPES, "int32", "int16", "int8", "uint32", "uint16", "uint8", "bool")


@dataclasses.dataclass(frozen=True)
class Binding:
    """One call, with its options filled in.

    Attributes:
        name: The name of the user's function.
        fn: That function, taking a tile of each array by position.
        arrays: By the name that errors use. Those given by keyword come last, and numbers have become arrays.
        given: The names of those that the user passed as arrays, and not as numbers.
        out_dtypes: As the user wrote it.
    """

    name: str
    fn: Callable[..., Any]
    arrays: dict[str, Array]
    given: list[str]
    out_dtypes: Any

    def trace(self, tiles: Sequence[ShapeDtypeStruct], *before: Any) -> Any:
        """The shapes and types of `fn(*before, *tiles)`. A function that slices or reduces is refused."""
        try:
            trace = jax.make_jaxpr(lambda *xs: self.fn(*before, *map(widen, xs)), return_shape=True)
            jaxpr, results = trace(*tiles)
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
            raise TypeError(
                f"{self.name} uses a tile where Python needs a value, as in `if` or `range`. A number that "
                "is given by position is a tile too: pass an option by keyword, or choose with jnp.where."
            ) from error
        for name in (equation.primitive.name for equation in equations(jaxpr.jaxpr)):
            if _MIXES_POSITIONS.fullmatch(name):
                raise ValueError(
                    "The function sees one tile at a time, so it must not slice or reduce, but it uses "
                    f"{name}. To reduce along rows, use zoo.rowwise and its row.sum, row.mean, row.max and "
                    "row.min."
                )
        if not jax.tree.leaves(results):
            raise ValueError(f"{self.name} must give one tile or several, but gave {results}.")
        return results

    def dtypes(self, results: Any) -> Any:
        """The type of each output, from what `trace` gave."""
        tiles, structure = jax.tree.flatten(results)
        dtypes = self.out_dtypes
        if dtypes is None:
            self._warn_of_changes(tiles)
        if not isinstance(dtypes, tuple | list | dict):
            dtypes = [dtypes] * len(tiles)
        elif _paths(dtypes) != _paths(results if isinstance(results, tuple | list | dict) else [results]):
            shown = jax.tree.unflatten(structure, [tile.dtype.name for tile in tiles])
            raise ValueError(
                f"out_dtypes must be one type, or one for each result of {self.name}, as in {shown!r}, "
                f"but got {dtypes}."
            )
        leaves = jax.tree.leaves(dtypes, is_leaf=lambda dtype: dtype is None)
        return jax.tree.unflatten(
            structure, [self._first.dtype if t is None else _checked(t) for t in leaves]
        )

    @property
    def _first(self) -> Array:
        """The array whose type a result has by default."""
        name = self.given[0]
        arguments.floats(**{name: self.arrays[name]})
        return self.arrays[name]

    def _warn_of_changes(self, tiles: Sequence[ShapeDtypeStruct]) -> None:
        first, changed = self._first, []
        # Tiles are float32, and each 16-bit type holds numbers that the other does not.
        # As in PyTorch, a scalar beside an array does not ask for a wider result.
        inputs = [self.arrays[name] for name in self.given]
        types = {x.dtype for x in inputs if is_float(x) and (x.ndim or not first.ndim)}
        has_wider = len(types) > 1 and first.dtype != jnp.float32
        for n, tile in enumerate(tiles):
            if not is_float(tile) or (has_wider and tile.dtype != first.dtype):
                changed.append(f"result {n} ({tile.dtype})")
        if changed:
            arguments.warn(
                f"{self.name} converts {', '.join(changed)} to {first.dtype}, the type of its first array. "
                "Pass out_dtypes= with the type that you want for each result."
            )


def _paths(tree: Any) -> list[Any]:
    """Where the leaves lie. Lists, tuples and named tuples all count alike, by position."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda leaf: leaf is None)
    return [[getattr(step, "key", None) for step in path] for path, _ in leaves]


def _checked(dtype: Any) -> np.dtype:
    arguments.one_of("Each of out_dtypes", jnp.dtype(dtype).name, _RESULT_TYPES)
    return jnp.dtype(dtype)


def as_operator(
    fn: Callable[..., Any], out_dtypes: Any, run: Callable[[Binding], Any], leading: Sequence[str] = ()
) -> Callable[..., Any]:
    """An operator that is named like `fn`, binds each call, and hands it to `run`.

    `leading` names the operator's own first arguments, which may come by position or by keyword.
    """
    name = getattr(fn, "__name__", "custom").strip("<>")

    def bind(args: Sequence[Any], are_numbers: Sequence[bool], options: dict[str, Any], dtypes: Any) -> Any:
        arrays = {f"argument {n}": x for n, x in enumerate(args)}
        given = [key for key, is_number in zip(arrays, are_numbers, strict=True) if not is_number]
        call, taken = Call.split((), options, is_array)
        for n, (path, x) in enumerate(jax.tree.leaves_with_path(options)):
            if n in taken:
                given.append(key := jax.tree_util.keystr(path, simple=True, separator="."))
                arrays[key] = x
        if not given:
            raise TypeError("The operator needs at least one array, but got none.")

        def with_options(*tiles: Any) -> Any:
            by_position = len(tiles) - len(taken)
            return fn(*tiles[:by_position], **call.arguments(tiles[by_position:])[1])

        return run(Binding(name, with_options if options else fn, arrays, given, dtypes))

    bind.__name__ = name
    compiled = jitted(bind)

    def operator(*args: Any, out_dtypes: Any = out_dtypes, **options: Any) -> Any:
        args += tuple(options.pop(key) for key in leading[len(args) :] if key in options)
        arrays = [x if is_array(x) else _as_array(n, x) for n, x in enumerate(args)]
        # JAX would sort a plain dictionary, and the first array's type is the default.
        return compiled(arrays, [not is_array(x) for x in args], OrderedDict(options), out_dtypes)

    operator.__name__ = operator.__qualname__ = name
    operator.__doc__, operator.__module__ = fn.__doc__, getattr(fn, "__module__", None) or __name__
    return operator


def _as_array(position: int, number: Any) -> np.ndarray:
    """A number travels as an array, so that a new value needs no new kernel."""
    if not isinstance(number, int | float | np.bool_ | np.integer | np.floating):
        arguments.not_from_torch(number)
        raise TypeError(
            f"argument {position} must be a JAX or NumPy array or a number, but got {type(number).__name__}. "
            "Use jnp.asarray, or pass an option by keyword."
        )
    dtype = {"f": np.float32, "b": np.bool_}.get(np.result_type(type(number)).kind, np.int32)
    if dtype is np.int32 and not -(2**31) <= number < 2**31:
        raise ValueError(f"argument {position} must fit in int32, but got {number}. Pass it as a float.")
    return np.asarray(number, dtype)
