"""How far a result may be from its reference, for `zoo.check` and whatever must agree with it."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from zoo.core.operands import is_float

# An element passes if its error is at most tolerance × (its own size + the typical size in its array).
# The second term allows for sums that cancel. For the 16-bit types this is two units in the last place.
TOLERANCES = {"float64": 1e-10, "float32": 2e-5, "bfloat16": 2 * 2.0**-7, "float16": 2 * 2.0**-10}

# A gradient can be exactly 0 while the terms that cancel in it are as large as the output's gradient,
# which is near 1. Each was rounded to float32.
_GRADIENT_NOISE = 2e-6


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """One array against its reference.

    Attributes:
        name: Which output or gradient it is.
        error: For each element, its error as a multiple of what is allowed. Above 1 is wrong.
    """

    name: str
    got: np.ndarray
    expected: np.ndarray
    error: np.ndarray

    @property
    def worst(self) -> float:
        return float(self.error.max(initial=0))


def compare(name: str, got: Any, expected: Any, *, is_gradient: bool = False) -> Comparison:
    """Measure each element's error against what its type allows."""
    got, expected = np.asarray(got), np.asarray(expected)
    if got.shape != expected.shape:
        raise AssertionError(f"The shape of {name} is {got.shape}, but the reference's is {expected.shape}.")
    if not is_float(got):
        return Comparison(name, got, expected, np.where(got == expected, 0, np.inf))
    ours, exact = got.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        finite = np.abs(exact[np.isfinite(exact)])
        typical = finite.mean() if finite.size else 0.0
        floor = max(float(jnp.finfo(got.dtype).tiny) * TOLERANCES[got.dtype.name], 1e-37)  # underflow
        allowed = (
            TOLERANCES[got.dtype.name] * (np.abs(exact) + typical) + floor + is_gradient * _GRADIENT_NOISE
        )
        same = (ours == exact.astype(got.dtype).astype(np.float64)) | (np.isnan(ours) & np.isnan(exact))
        error = np.where(same, 0, np.nan_to_num(np.abs(ours - exact) / allowed, nan=np.inf))
    return Comparison(name, got, expected, error)
