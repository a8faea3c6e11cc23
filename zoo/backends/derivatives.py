"""What happens when JAX differentiates a kernel that has no rule of its own.

Pallas can take the forward derivative of a simple kernel, and nothing else. Its rules stay in charge here,
but where they fail, often with an empty message, the error now names the kernel and the fix.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from zoo.backends import internals
from zoo.backends.kernel import Kernel
from zoo.backends.lowering import MARKS

_FORWARD = (
    "JAX cannot differentiate the kernel `{}`. For jax.grad it needs jax.custom_vjp and a backward kernel; "
    "for jax.jvp it needs jax.custom_jvp."
)
_REVERSE = (
    "The kernel `{}` needs jax.custom_vjp and a backward kernel to have a gradient. "
    "Linearization failed, because JAX cannot run a kernel in reverse."
)

_stock_jvp = ad.primitive_jvps[internals.pallas_call_p]
_stock_linearize = functools.partial(internals.fallback_linearize_rule, internals.pallas_call_p)


def _is_marked(params: dict[str, Any]) -> bool:
    return params["interpret"] in MARKS


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    if _is_marked(params) and jax.__version_info__ < (0, 12):
        # Pallas gives every operand a tangent's BlockSpec, and fails only when the result is compiled.
        floats = all(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in params["out_avals"])
        if not floats or any(isinstance(tangent, ad.Zero) for tangent in tangents):
            raise NotImplementedError("This version of JAX needs a tangent for every input and output.")
    return _stock_jvp(primals, tangents, **params)


def _explained(rule: Callable[..., Any], kind: type[Exception], advice: str) -> Callable[..., Any]:
    def explained(*args: Any, **params: Any) -> Any:
        try:
            return rule(*args, **params)
        except (AssertionError, NotImplementedError, TypeError, ValueError) as error:
            message = advice.format(Kernel(params).name)
            if _is_marked(params):
                raise kind(message) from error
            error.add_note(message)  # the launch may not be the zoo's, so the error stays what it was
            raise

    return explained


ad.primitive_jvps[internals.pallas_call_p] = _explained(_jvp, NotImplementedError, _FORWARD)
internals.primitive_linearizations[internals.pallas_call_p] = _explained(
    _stock_linearize, ValueError, _REVERSE
)
