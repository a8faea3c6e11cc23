"""`zoo.torch.accelerate`: catch a model's calls of PyTorch's functions, and run them on kernels.

While a `TorchFunctionMode` is active, PyTorch hands it every call of its public functions. The mode is off
while it handles one, so the functions that it calls itself run as usual.
"""

import contextlib
import difflib
import functools
import inspect
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from zoo.core import registry
from zoo.torch.autograd import wrap
from zoo.torch.functions import FUNCTIONS, OTHERS, Function
from zoo.torch.memory import CannotShareError, align
from zoo.torch.own import stand_in
from zoo.torch.report import Report
from zoo.torch.rules import RANDOM, Kernel, Stays


@contextlib.contextmanager
def accelerate(**own: Callable[..., Any]) -> Iterator[Report]:
    """Inside this block, `torch.nn.functional` and matmuls run on the zoo's kernels, in this thread.

    So do their gradients, even if `backward` is called after the block. A call that the zoo cannot take stays
    with PyTorch.

    Args:
        **own: JAX functions to run in the place of the zoo's operators, under those names. Each gets
            PyTorch's arguments. A call stays with PyTorch if it sets an option that the function does not
            take, or if the function raises `NotImplementedError`.

    Yields:
        A report. Its `calls` is {name: count} for what ran on kernels. Printed, it also says what stayed.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))
        >>> with zoo.torch.accelerate() as report:
        ...     model(torch.ones(3, 4)).sum().backward()
        >>> dict(report.calls)
        {'linear': 2, 'gelu': 1}
    """
    for name, fn in own.items():
        if name not in _OPERATORS:
            close = difflib.get_close_matches(name, _OPERATORS, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"It can replace {', '.join(_OPERATORS)}."
            raise TypeError(f"accelerate cannot replace {name}. {hint}")
        if not callable(fn):
            raise TypeError(f"{name} must be a function of JAX arrays, but got {type(fn).__name__}.")
    with _Mode({name: stand_in(fn, _OPERATORS[name]) for name, fn in own.items()}) as mode:
        yield mode.report


_OPERATORS = {f.operator: registry.find(f.operator).fn for f in FUNCTIONS.values()}
_NAMES = {name: tuple(inspect.signature(fn).parameters) for name, fn in _OPERATORS.items()}
_ARRAYS = (torch.Tensor, np.ndarray)
_kernel = functools.cache(lambda name: wrap(_OPERATORS[name]))


class _Mode(TorchFunctionMode):
    def __init__(self, own: Mapping[str, Kernel]) -> None:
        super().__init__()
        self.own, self.report, self.process = own, Report(), os.getpid()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.l1_loss and "weight" not in kwargs and not torch.compiler.is_compiling():
            kwargs = kwargs | {"weight": _lost_weight()}
        if function := FUNCTIONS.get(func):
            try:
                result = self._on_kernel(function, args, kwargs)
                self.report.calls[function.operator] += 1
                return result
            except Stays as reason:
                self.report.count_stay(function.operator, str(reason))
        elif func is functional.multi_head_attention_forward:  # which only calls other functions
            with self:
                return redispatch_function(func, types, args, kwargs)
        elif why := OTHERS.get(func):
            does_nothing = why is RANDOM and not (kwargs.get("training") and kwargs.get("p"))
            if not does_nothing:
                self.report.count_stay(func.__name__, why)
        return func(*args, **kwargs)

    def _on_kernel(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = function.operator
        names = function.names or _NAMES[name]
        _require_plain_eager([x for x in (*args, *kwargs.values()) if isinstance(x, _ARRAYS)])
        if os.getpid() != self.process:  # such as a worker of a DataLoader
            raise Stays("JAX does not work in a forked process")
        if len(args) > len(names) or kwargs.get("out") is not None:
            raise Stays("it has an argument that the operator lacks, such as out=")
        # A mistake in the user's kernel must show. The zoo's operators raise for what they cannot take.
        refusals = (CannotShareError,) if name in self.own else (TypeError, ValueError, AttributeError)
        kernel = self.own.get(name) or _kernel(name)
        try:
            return function.rule(kernel, **dict(zip(names, args, strict=False)), **kwargs)
        except (NotImplementedError, OverflowError, *refusals) as error:
            raise Stays(str(error)) from None


def _lost_weight() -> torch.Tensor | None:
    """The `weight` of the running `l1_loss`. PyTorch 2.13 does not pass it on to a mode."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return next((f.f_locals["weight"] for f in frames if f.f_code is functional.l1_loss.__code__), None)


def _require_plain_eager(tensors: Sequence[torch.Tensor]) -> None:
    """Leave a call alone where PyTorch does more with it than compute it."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        raise Stays("PyTorch is tracing the model")
    if torch._C._autograd._top_saved_tensors_default_hooks(False):
        raise Stays("it is under a hook for saved tensors, as in torch.utils.checkpoint")
    if torch._C._is_any_autocast_enabled():
        raise Stays("autocast is on. Convert the model to bfloat16 instead")
    for x in tensors:
        if type(x) is torch.nn.Parameter:
            align(x)
        elif type(x) is not torch.Tensor:
            raise Stays(f"it is given a {type(x).__name__}, which is no plain tensor")
