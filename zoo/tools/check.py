"""`zoo.check`: hold a kernel against a plain reference in float64, and say which tiles are wrong."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.core.jit import over_leaves
from zoo.core.operands import is_float
from zoo.tools.explain import Explanation, explain
from zoo.tools.launches.costs import Block, Launch
from zoo.tools.tables import Tabular, shape_text
from zoo.tools.tolerance import Comparison, compare

_TILES_LISTED = 8


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report(Tabular):
    """The comparisons of a check that passed. It prints as a table."""

    comparisons: tuple[Comparison, ...]

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        rows = [
            [c.name, f"{c.got.dtype}{list(c.got.shape)}", "matches the reference"] for c in self.comparisons
        ]
        return ["array", "type", "result"], rows


def check(fn: Callable[..., Any], reference: Callable[..., Any], *args: Any, grad: bool = False) -> Report:
    """Raise unless `fn(*args)` agrees with `reference(*args)`.

    The reference gets its floating-point arguments in float64. The tolerance follows the type of each
    result: 2e-5 for float32, and two units in the last place for bfloat16 and float16, relative to the
    size of the element plus the typical size in its array. NaN and infinities must be in the same places.
    Integers must be equal. Matrix products run at full precision.

    Args:
        fn: The function to check. It may return one array or a pytree of them.
        reference: The same function, written plainly.
        *args: The arguments of both.
        grad: Also compare the gradients with respect to every floating-point array in `args`.

    Raises:
        AssertionError: With the tiles that are wrong and the worst element, or with the step at which
            an index map leaves its array.

    Examples:
        >>> x = jnp.linspace(-3, 3, 100)
        >>> report = zoo.check(zoo.silu, jax.nn.silu, x, grad=True)
    """
    (ours, floats), (theirs, _) = (over_leaves(is_float, f, args) for f in (fn, reference))
    arrays = [jnp.asarray(x) for x in floats.values()]
    for launch in _explained(ours, arrays).launches:
        _require_tiles_inside(launch)
    return compare_functions(
        ours, theirs, arrays, gradients=[f"argument {n}" for n in floats] if grad else None
    )


def _explained(fn: Callable[..., Any], arrays: Sequence[Any]) -> Explanation:
    """A function that JAX cannot trace, such as a tiling written in NumPy, can still be checked."""
    try:
        return explain(fn, *arrays)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return Explanation(())


def _require_tiles_inside(launch: Launch) -> None:
    """A CPU quietly moves a stray tile back inside its array, which can make a wrong index map look right."""
    for number, block in enumerate(launch.blocks):
        if block.starts is None:
            continue
        outside = ((block.starts >= block.array_shape) | (block.starts + block.shape <= 0)).any(axis=1)
        if outside.any():
            step = tuple(map(int, np.unravel_index(outside.argmax(), launch.grid)))
            tile = tuple((block.starts[outside.argmax()] // block.shape).tolist())
            raise AssertionError(
                f"At step {step}, the index map of the kernel's argument {number + 1} points outside its "
                f"array: {shape_text(block.array_shape)} in tiles of {shape_text(block.shape)} has no tile "
                f"{tile}.\nAn index map counts in tiles, from 0. Check the map, and the size of the grid."
            )


def compare_functions(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    arrays: Sequence[Any],
    *,
    gradients: Sequence[str] | None,
    jit: bool = False,
) -> Report:
    """`check` for functions of floating-point arrays alone. `gradients` names the arrays, if they get any."""
    ours, theirs = (
        with_gradients(f) if gradients else lambda *xs, f=f: (f(*xs), ()) for f in (fn, reference)
    )
    if jit:
        # The reference runs once, so the time that XLA would spend on making it fast is lost.
        ours, theirs = jax.jit(ours), jax.jit(theirs, compiler_options={"xla_backend_optimization_level": 0})
    with jax.default_matmul_precision("highest"):
        got = jax.device_get(ours(*arrays))
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(theirs(*(jnp.asarray(np.asarray(x, np.float64)) for x in arrays)))

    comparisons = tuple(_comparisons(got, expected, gradients or ()))
    if wrong := [c for c in comparisons if c.worst > 1]:
        explained = _explained(ours, arrays)
        raise AssertionError("\n".join(_describe(c, explained.writer_of(c.got.shape)) for c in wrong))
    return Report(comparisons)


def output_gradient(shape: Sequence[int], number: int = 0) -> np.ndarray:
    """The gradient that a check feeds into output `number`: random, and exact in every float type."""
    return np.round(np.random.default_rng(number).standard_normal(shape) * 16).clip(-64, 64) / 16


def with_gradients(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function that gives `fn`'s result, and its arguments' gradients for `output_gradient`."""

    def call(*arrays: Any) -> Any:
        result, pull_back = jax.vjp(fn, *arrays)
        outputs, structure = jax.tree.flatten(result)
        seeds = [
            jnp.asarray(output_gradient(x.shape, n), x.dtype)
            if is_float(x)
            else np.zeros(x.shape, jax.dtypes.float0)
            for n, x in enumerate(outputs)
        ]
        # The barrier keeps XLA from computing the whole backward pass of a linear function while compiling.
        seeds = [jax.lax.optimization_barrier(seed) if is_float(seed) else seed for seed in seeds]
        return result, pull_back(jax.tree.unflatten(structure, seeds))

    return call


def _comparisons(got: Any, expected: Any, argument_names: Sequence[str]) -> Iterator[Comparison]:
    outputs, references = jax.tree.leaves(got[0]), jax.tree.leaves(expected[0])
    if len(outputs) != len(references):
        raise AssertionError(
            f"The function gives {len(outputs)} arrays, but the reference gives {len(references)}."
        )
    for n, (output, reference) in enumerate(zip(outputs, references, strict=True)):
        yield compare("the output" if len(outputs) == 1 else f"output {n}", output, reference)
    for name, gradient, reference in zip(argument_names, got[1], expected[1], strict=True):
        yield compare(f"the gradient of {name}", gradient, reference, is_gradient=True)


def _describe(c: Comparison, block: Block | None) -> str:
    wrong = c.error > 1
    worst = tuple(int(i) for i in np.unravel_index(c.error.argmax(), c.error.shape))
    lines = [f"In {c.name}, {wrong.sum()} of {wrong.size} elements are wrong."]
    if block and block.array_shape:
        shape, tile = block.array_shape, block.shape
        tiles = np.unique(np.argwhere(wrong.reshape(shape)) // tile, axis=0)
        total = np.prod(-(-np.array(shape) // tile))
        seen_as = "" if shape == wrong.shape else f", of the array reshaped to {shape}"
        lines.append(f"  {len(tiles)} of {total} tiles of shape {tile}{seen_as}:")
        for index in tiles[:_TILES_LISTED].tolist():
            spans = ", ".join(
                f"{i * t}:{min(i * t + t, n)}" for i, t, n in zip(index, tile, shape, strict=True)
            )
            lines.append(f"    tile {tuple(index)}, which is [{spans}]")
        if len(tiles) > _TILES_LISTED:
            lines.append(f"    and {len(tiles) - _TILES_LISTED} more")
    got, expected = float(c.got[worst]), float(c.expected[worst])
    lines.append(f"  The worst is at {list(worst)}: got {got:.7g}, expected {expected:.7g}.")
    if is_float(c.got) and np.isnan(c.got.astype(np.float32)[wrong]).any():
        lines.append("  NaN usually means an element that was never written, or padding that was not masked.")
    return "\n".join(lines)
