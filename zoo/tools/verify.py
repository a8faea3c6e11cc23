"""Run the registry's cases: the work behind `zoo check`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from zoo.core.cases import Case
from zoo.core.config import override
from zoo.core.jit import over_leaves
from zoo.core.operands import is_float
from zoo.core.registry import Operator
from zoo.core.target import current_target
from zoo.tools.check import Report, compare_functions


def of_floats(fn: Callable[..., Any], arrays: Sequence[Any]) -> tuple[Callable[..., Any], dict[int, Any]]:
    """`fn` as a function of its floating-point arrays alone, and those arrays by position."""
    return over_leaves(is_float, fn, arrays)


def check_case(op: Operator, case: Case) -> Report:
    """Raise unless the operator's values and gradients agree with its reference in float64."""
    arrays = case.arrays()
    fn, floats = of_floats(case.bind(op.fn), arrays)
    reference, _ = of_floats(case.bind(op.reference), jax.device_get(arrays))
    names = [f"array {n}" for n in floats] if case.grad else None
    # Pinning the target spares tracing the kernels for the two platforms that will not run them.
    with override(max_tile=case.max_tile, pinned=current_target()):
        return compare_functions(fn, reference, list(floats.values()), gradients=names, jit=True)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What happened to one case. `error` is None if it passed."""

    operator: str
    case: str
    dtype: str
    error: str | None


def outcome(op: Operator, case: Case) -> Outcome:
    """Check a case, and record a failure of any kind so that the remaining cases still run."""
    error = None
    try:
        check_case(op, case)
    except Exception as failure:
        is_a_finding = isinstance(failure, AssertionError) and str(failure)  # JAX's own may have no message
        error = str(failure) if is_a_finding else f"{type(failure).__name__}: {failure}"
    return Outcome(op.name, case.name, case.dtype, error)
