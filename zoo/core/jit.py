"""`jax.jit` for functions whose arguments mix arrays and options."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax

from zoo.core.arguments import not_from_torch
from zoo.core.operands import is_array, vary_together
from zoo.core.target import current_target, is_sure_to_run_on_cpu

P = ParamSpec("P")
T = TypeVar("T")


class Option(NamedTuple):
    """An argument that is no array, as a part of jit's cache key."""

    kind: type  # because 1, 1.0 and True are equal
    value: Any


class Call(NamedTuple):
    """The arguments of a call, with None where an array was taken out."""

    structure: Any
    options: tuple[Option | None, ...]

    @staticmethod
    def split(args: Any, kwargs: Any, chosen: Callable[[Any], bool]) -> tuple["Call", dict[int, Any]]:
        """Take out the chosen leaves, and give them by position."""
        leaves, structure = jax.tree.flatten((tuple(args), kwargs))
        taken = {n: leaf for n, leaf in enumerate(leaves) if chosen(leaf)}
        options = tuple(None if n in taken else Option(type(x), x) for n, x in enumerate(leaves))
        return Call(structure, options), taken

    def arguments(self, arrays: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`args, kwargs`, with these arrays in the places of those that were taken out."""
        remaining = iter(arrays)
        return self.structure.unflatten(
            [option.value if option else next(remaining) for option in self.options]
        )


def over_leaves(
    chosen: Callable[[Any], bool], fn: Callable[..., T], args: Any, kwargs: Any = None
) -> tuple[Callable[..., T], dict[int, Any]]:
    """`fn` as a function of only the chosen leaves of its arguments, and those leaves by position."""
    call, taken = Call.split(args, kwargs or {}, chosen)

    def of_leaves(*values: Any) -> T:
        args, kwargs = call.arguments(values)
        return fn(*args, **kwargs)

    return of_leaves, taken


def jitted(fn: Callable[P, T]) -> Callable[P, T]:
    """Compile `fn` once for each combination of array shapes and option values.

    Arrays are traced, and everything else reaches `fn` as it was given. So `fn` can check its arguments
    in plain Python, before any kernel runs, and a repeated call pays nothing for the checks.
    """

    def traced(arrays: list[Any], call: Call, on_cpu: bool) -> T:
        args, kwargs = call.arguments(vary_together(arrays))
        # With the platform known, each launch is traced once and not three times.
        with current_target().pinned() if on_cpu else contextlib.nullcontext():
            return fn(*args, **kwargs)

    traced.__name__ = traced.__qualname__ = fn.__name__  # the name in jaxprs and profiles
    program = jax.jit(traced, static_argnums=(1, 2))

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        call, arrays = Call.split(args, kwargs, is_array)
        try:
            return program(list(arrays.values()), call, is_sure_to_run_on_cpu())
        except (TypeError, ValueError):  # a tensor passes for an option, and may fail as a part of the key
            not_from_torch(*(option.value for option in call.options if option))
            raise

    return run
