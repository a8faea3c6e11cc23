"""`zoo.torch.wrap`: a JAX function as a step of PyTorch's autograd."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.autograd import forward_ad

from zoo.core.jit import Call
from zoo.core.operands import is_float
from zoo.torch import threads
from zoo.torch.memory import is_tensor, jax_device, to_array, to_tensor
from zoo.torch.programs import compiled

_compiled_once = functools.lru_cache(256)(compiled)  # as with `jax.jit`, wrapping a function again is free


def wrap(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a JAX function, a zoo operator or your own kernel into a function of tensors, with autograd.

    Args:
        fn: A function that `jax.jit` could trace. Tensors among its arguments reach it as arrays, also inside
            lists and dicts. Other values reach it as they are, and each new one compiles again. As under
            `jax.jit`, what it closes over is read once.

    Returns:
        A function with the arguments and results of `fn`, and tensors in the place of arrays.

    Examples:
        >>> x = torch.tensor([-1.0, 2.0], requires_grad=True)
        >>> zoo.torch.wrap(zoo.relu)(x).sum().backward()
        >>> x.grad
        tensor([0., 1.])
    """
    if not callable(fn) or isinstance(fn, torch.nn.Module):
        raise TypeError(
            f"fn must be a function of JAX arrays, but got {type(fn).__name__}. "
            "Run a PyTorch model inside `with zoo.torch.accelerate():`."
        )
    forward = _compiled_once(fn) if inspect.isfunction(fn) else compiled(fn)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        call, taken = Call.split(args, kwargs, _is_data)
        inputs = list(taken.values())
        tensors = [x for x in inputs if is_tensor(x)]
        if not tensors and any(isinstance(x, jax.core.Tracer) for x in inputs):  # inside a JAX function
            return fn(*args, **kwargs)
        wanted, device = _needing_gradients(inputs), jax_device(tensors)
        result, residuals, backward = _run(
            forward, device, call, wanted, device.platform, *map(_for_jax, inputs)
        )
        arrays, structure = jax.tree.flatten(result)
        if wanted:
            *outputs, _ = _Forward.apply(
                arrays, residuals, backward, inputs, device, *(inputs[n] for n in wanted)
            )
        else:
            outputs = list(map(to_tensor, arrays))
        # PyTorch counts and indexes in int64, where JAX does so in int32.
        if any(y.dtype is torch.int32 for y in outputs) and all(x.dtype is not torch.int32 for x in tensors):
            outputs = [y.long() if y.dtype is torch.int32 else y for y in outputs]
        return jax.tree.unflatten(structure, outputs)

    return wrapped


def _is_data(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, np.ndarray, jax.Array))


def _for_jax(value: Any) -> Any:
    return to_array(value) if is_tensor(value) else value


def _needing_gradients(inputs: Sequence[Any]) -> tuple[int, ...]:
    """The places of the tensors that autograd follows."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        raise NotImplementedError("torch.func and forward-mode derivatives are not built for zoo.torch.")
    if not torch.is_grad_enabled():
        return ()
    return tuple(n for n, x in enumerate(inputs) if is_tensor(x) and x.requires_grad)


def _run(program: Callable[..., Any], device: Any, *args: Any) -> Any:
    with jax.default_device(device):
        return threads.run(program, *args)


class _Forward(torch.autograd.Function):
    """Enters a forward pass that has run into PyTorch's graph, as a step from `tracked` to the `arrays`.

    Its last output is an empty tensor, the anchor, which ties `_Backward` to all the inputs.
    """

    @staticmethod
    def forward(
        ctx: Any,
        arrays: list[Any],
        residuals: list[Any],
        backward: Any,
        inputs: list[Any],
        device: Any,
        *tracked: Any,
    ) -> tuple[torch.Tensor, ...]:
        computed = (to_tensor(x) if is_float(x) else x for x in residuals)
        needed = [next(computed) if n is None else _kept(inputs[n]) for n in backward.sources]
        # PyTorch frees what is saved with it, and raises if a saved argument has been changed in place.
        anchor = torch.empty(0, device="cpu")
        ctx.save_for_backward(anchor, *(x if is_tensor(x) else None for x in needed))
        ctx.others = [None if is_tensor(x) else x for x in needed]
        ctx.floats = [n for n, y in enumerate(arrays) if is_float(y)]
        ctx.program, ctx.device, ctx.x64 = backward.program, device, jax.enable_x64.value
        ctx.set_materialize_grads(False)
        return *map(to_tensor, arrays), anchor

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        anchor, *saved = ctx.saved_tensors
        residuals = [other if x is None else x for x, other in zip(saved, ctx.others, strict=True)]

        def gradients(*seeds: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
            with jax.enable_x64(ctx.x64):
                arrays = list(map(_for_jax, residuals)), list(map(_for_jax, seeds))
                return tuple(map(to_tensor, _run(ctx.program, ctx.device, *arrays)))

        return *[None] * 5, *_Backward.apply(gradients, anchor, *(cotangents[n] for n in ctx.floats))


def _kept(argument: Any) -> Any:
    """An argument that is safe until the backward pass, where PyTorch could not tell if it had changed."""
    if is_tensor(argument):
        return argument.clone() if argument.is_inference() else argument
    return argument.copy() if isinstance(argument, np.ndarray) else argument


class _Backward(torch.autograd.Function):
    """Under `create_graph=True`, PyTorch would take gradients that are no step of its graph for constants."""

    @staticmethod
    def forward(ctx: Any, gradients: Callable[..., Any], anchor: torch.Tensor, *cotangents: Any) -> Any:
        return gradients(*cotangents)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> Any:
        raise NotImplementedError(
            "A second derivative is not built for zoo.torch. Compute this part with PyTorch's own functions, "
            "outside zoo.torch.accelerate."
        )
