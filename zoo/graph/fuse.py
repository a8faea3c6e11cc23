"""`zoo.fuse`: rewrite a plain JAX function onto the zoo's operators.

The function is traced to a jaxpr, the jaxpr is read as a graph (nodes.py), patterns are looked for in it
(patterns/), and the graph is run with an operator in the place of each match (rewrite.py).
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol, cast

import jax

from zoo.core import arguments
from zoo.graph.examples import by_example
from zoo.graph.patterns import FUSIONS, LONE_OPS
from zoo.graph.report import Report
from zoo.graph.rewrite import Rewrite
from zoo.graph.snapshot import Snapshot


class Fused(Protocol):
    """The function that `fuse` gives."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def report(self, *args: Any, **kwargs: Any) -> Report: ...


def fuse(
    fn: Callable[..., Any],
    *,
    lone_ops: bool = False,
    patterns: Mapping[Callable[..., Any], Callable[..., Any]] | None = None,
) -> Fused:
    """Rewrite a plain JAX function onto the zoo's kernels, keeping its values and gradients.

    It finds attention, layer and RMS normalization, cross-entropy, gated MLPs, and a matmul with a bias or an
    activation. Code that only looks like one of them is left as it is.

    Args:
        fn: A function that `jax.jit` could trace. Arrays among its arguments are traced, and everything
            else reaches it as it was given. As under `jax.jit`, what it closes over is read once. It
            may change the pytrees among its arguments, as a Flax NNX model changes its own state.
        lone_ops: Also send each remaining matmul and convolution to the zoo.
        patterns: Your own patterns, tried first. Each maps a small plain function of arrays to the kernel
            to call in its place.

    Returns:
        A function with the arguments and results of `fn`, compiled once for each set of shapes and options.
        Its `report(*args, **kwargs)` runs nothing, and gives a table of what is fused for those arguments
        and why each near miss is left.

    Examples:
        >>> fused = zoo.fuse(lambda x, w, b: jax.nn.relu(x @ w + b))
        >>> x, w, b = jnp.ones((1, 3)), jnp.ones((3, 2)), jnp.array([1.0, -5.0])
        >>> fused(x, w, b)
        Array([[4., 0.]], dtype=float32)
        >>> fused.report(x, w, b).fused[0].detail
        'zoo.gemm: matmul + bias + relu'
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, but got {type(fn).__name__}. Write zoo.fuse(fn)(*args).")
    arguments.not_from_torch(fn)
    patterns = {} if patterns is None else patterns
    if not isinstance(patterns, Mapping) or not all(map(callable, [*patterns, *patterns.values()])):
        raise TypeError(
            f"patterns must map plain functions to kernels, {{plain: kernel}}, but got {patterns}."
        )
    chosen = [by_example(example, kernel) for example, kernel in patterns.items()]
    chosen += FUSIONS + (LONE_OPS if arguments.flag("lone_ops", lone_ops) else ())

    def rewrite(call: Snapshot) -> tuple[Rewrite, Snapshot]:
        jaxpr, outcome = _trace(fn, call)
        return Rewrite(jaxpr, chosen), outcome

    def run(call: Snapshot) -> Snapshot:
        program, outcome = rewrite(call)
        return dataclasses.replace(outcome, arrays=program.run(*call.arrays))

    run.__name__ = run.__qualname__ = f"fused_{getattr(fn, '__name__', 'function')}"
    compiled = jax.jit(run)

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        call, objects = Snapshot.of((args, kwargs))
        # An object that can change between calls cannot be part of the key to a compiled program.
        return call.finish(objects, (run if call.mutable() else compiled)(call))

    def report(*args: Any, **kwargs: Any) -> Report:
        return rewrite(Snapshot.of((args, kwargs))[0])[0].report()

    fused.report = report  # type: ignore[attr-defined]
    return cast(Fused, fused)


def _trace(fn: Callable[..., Any], call: Snapshot) -> tuple[Any, Snapshot]:
    """The jaxpr from the call's arrays to the outcome's arrays, and the form of the outcome."""

    def traced(arrays: list[Any]) -> Snapshot:
        outcome = dataclasses.replace(call, arrays=arrays).call(fn)
        if kinds := outcome.mutable():
            raise TypeError(
                f"fn must return a pytree of arrays and plain values, but gave a {kinds[0].__name__}. "
                "Register the class with jax.tree_util.register_dataclass, or return its fields."
            )
        return outcome

    return jax.make_jaxpr(traced, return_shape=True)(call.arrays)
