"""Fit a call of PyTorch's to a kernel of the user's, which need not take every option."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from zoo.torch.autograd import wrap
from zoo.torch.rules import Kernel, Stays


def stand_in(own: Callable[..., Any], operator: Callable[..., Any]) -> Kernel:
    """`own` as a function of tensors that takes the arguments of `operator` by name.

    Its required arguments are filled in PyTorch's order, whatever it calls them. The options go by name, and
    one that it does not name is left out if it has its default value.
    """
    kernel, signature, theirs = wrap(own), inspect.signature(own), inspect.signature(operator).parameters
    defaults = {name: p.default for name, p in theirs.items() if p.default is not p.empty}
    required = [
        p for p in signature.parameters.values() if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD
    ]
    count = max(len(theirs) - len(defaults), sum(p.name not in defaults for p in required))

    def call(**given: Any) -> Any:
        options = defaults | given
        if options.get("scale") and "scale" not in signature.parameters:  # models spell out the default
            is_usual = math.isclose(options["scale"], given["query"].shape[-1] ** -0.5)
            options["scale"] = None if is_usual else options["scale"]
        args = [options.pop(name) for name in list(theirs)[:count] if name in options]
        kwargs = {
            name: value
            for name, value in options.items()
            if name in signature.parameters or not _is_default(value, defaults.get(name))
        }
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise Stays(f"your function does not take the call: {error}") from None
        return kernel(*args, **kwargs)

    return call


def _is_default(value: Any, default: Any) -> bool:
    """Modules pass a stride of 1 as (1, 1)."""
    parts = value if isinstance(value, tuple | list) else [value]
    return all(x is default or (isinstance(x, int | float | str) and x == default) for x in parts)
