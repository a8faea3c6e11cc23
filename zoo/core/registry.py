"""The registry: one declaration for each operator, which the tests, the tools and the site all read."""

import dataclasses
import difflib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from zoo.core.cases import Case, Cases

F = TypeVar("F", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Operator:
    """An operator's declaration.

    Attributes:
        name: Its name in `zoo`.
        family: The heading that it is listed under.
        fn: The public function.
        reference: The same function in plain `jax.numpy`. The checks run it in float64.
        cases: Its boundary cases and benchmark shapes.
        flops: From the operator's arguments, the arithmetic operations that the forward pass needs.
            It reads only shapes. An exponential or a comparison counts as one.
        peer: What `zoo bench` times it against, where JAX has something better than the reference.
    """

    name: str
    family: str
    fn: Callable[..., Any]
    reference: Callable[..., Any]
    cases: Cases
    flops: Callable[..., int]
    peer: Callable[..., Any] | None = None

    @property
    def summary(self) -> str:
        return (self.fn.__doc__ or "").strip().partition("\n")[0]

    @property
    def is_built_in(self) -> bool:
        return self.fn.__module__.startswith("zoo.ops.")


_operators: dict[str, Operator] = {}


def operator(
    *,
    reference: Callable[..., Any],
    cases: Cases,
    flops: Callable[..., int],
    family: str = "custom",
    peer: Callable[..., Any] | None = None,
) -> Callable[[F], F]:
    """Declare the decorated function as an operator, for `zoo list`, `check`, `bench`, `tune` and `compile`.

    The function itself is not changed. Its name must not be that of another module's operator.

    Args:
        reference: The same function in plain `jax.numpy`. The checks run it in float64.
        cases: Its boundary cases and benchmark shapes.
        flops: From the operator's arguments, the arithmetic operations that the forward pass needs.
            It may read only their shapes.
        family: The heading that it is listed under.
        peer: What `zoo bench` times it against, if not the reference.

    Examples:
        >>> small, large = zoo.Case("small", zoo.Case.normal(9)), zoo.Case("large", zoo.Case.normal(2**20))
        >>> declare = zoo.operator(reference=jnp.square, cases=zoo.Cases([small], [large]), flops=jnp.size)
        >>> @declare  # doctest: +SKIP
        ... @zoo.elementwise
        ... def square(x):
        ...     return x * x
    """
    if not isinstance(cases, Cases):
        raise TypeError(f"cases must be a zoo.Cases, but got {type(cases).__name__}.")
    for name, listed in {"checks": cases.checks, "benchmarks": cases.benchmarks}.items():
        if not isinstance(listed, Sequence) or not listed or not all(isinstance(c, Case) for c in listed):
            raise TypeError(f"The {name} must be a list of at least one zoo.Case, but got {listed!r}.")
    for name, value in {"reference": reference, "flops": flops}.items():
        if not callable(value):
            raise TypeError(f"{name} must be a function of the operator's arguments, but got {value!r}.")

    def register(fn: F) -> F:
        # The same module may declare it again, as a notebook does when a cell is run twice.
        if (taken := _operators.get(fn.__name__)) and taken.fn.__module__ != fn.__module__:
            raise ValueError(
                f"There is already an operator called {fn.__name__}, in {taken.fn.__module__}. Rename yours."
            )
        _operators[fn.__name__] = Operator(fn.__name__, family, fn, reference, cases, flops, peer)
        return fn

    return register


def per_element(count: int) -> Callable[..., int]:
    """The `flops` of an operator that does `count` operations for each element of its first argument."""
    return lambda x, *_, **__: count * x.size


def operators() -> list[Operator]:
    """Every operator, by family and name."""
    return sorted(_operators.values(), key=lambda op: (op.family, op.name))


def is_declared(name: str) -> bool:
    return name in _operators


def find(name: str) -> Operator:
    if name not in _operators:
        close = difflib.get_close_matches(name, _operators, n=1) or [n for n in _operators if name in n]
        hint = f"Did you mean {close[0]}?" if close else "`zoo list` shows them all."
        raise ValueError(f"There is no operator called {name!r}. {hint}")
    return _operators[name]


class References:
    """Each operator's plain `jax.numpy` reference, under the operator's name and with its arguments.

    Code that takes its operators from a variable runs on the kernels or on the references alike. A reference
    checks little, computes in the type of its input whatever `dtype` says, and may lack the options that the
    operator refuses.

    Examples:
        >>> [float(ops.softmax(jnp.zeros(4), dim=-1)[0]) for ops in (zoo, zoo.reference)]
        [0.25, 0.25]
    """

    def __getattr__(self, name: str) -> Callable[..., Any]:
        try:
            return find(name).reference
        except ValueError as error:
            raise AttributeError(str(error)) from None

    def __dir__(self) -> list[str]:
        return list(_operators)


reference = References()
