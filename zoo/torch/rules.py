"""What PyTorch's functions do besides computing a value, and the zoo's operators do not.

A *rule* gets the kernel, as a function of tensors, and the call's arguments by name. It keeps up what a model
may rely on: running statistics, random numbers, errors, which inputs are free to be changed in place, and how
the result lies in memory, on which a later `view` depends.
"""

from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import Tensor

Kernel = Callable[..., Any]
Rule = Callable[..., Any]

RANDOM = "dropout keeps PyTorch's random numbers, so that a seed gives the same run"


class Stays(Exception):
    """This call is left to PyTorch, for the reason given."""


def plain(kernel: Kernel, **given: Any) -> Any:
    return kernel(**given)


def _spared(input: Tensor) -> Tensor:
    """For a backward kernel that reads the input where PyTorch's does not, so that a model may change it."""
    return input.clone() if input.requires_grad and torch.is_grad_enabled() else input


def _memory_order(x: Tensor) -> tuple[list[int], list[int]]:
    """The permutation that sorts the axes as they lie in memory, and the one that undoes it."""
    order = sorted(range(x.ndim), key=lambda axis: -x.stride(axis))
    return order, sorted(range(x.ndim), key=order.__getitem__)


def _laid_out_like(x: Tensor, out: Tensor) -> Tensor:
    return out if x.is_contiguous() or out.shape != x.shape else torch.empty_like(x).copy_(out)


def activation(kernel: Kernel, input: Tensor, inplace: bool = False, **given: Any) -> Tensor:
    if inplace:
        raise Stays("inplace=True, and a kernel writes new memory")
    if input.is_contiguous() or 0 in input.stride():
        return kernel(input=input, **given)
    order, back = _memory_order(input)
    return kernel(input=input.permute(order), **given).permute(back)


def activation_by_output(kernel: Kernel, input: Tensor, **given: Any) -> Tensor:
    """An activation whose gradient PyTorch computes from the result."""
    return activation(kernel, input if given.get("inplace") else _spared(input), **given)


def _is_channels_last(x: Tensor | None, rank: int) -> bool:
    if x is None or x.ndim != rank or x.is_contiguous():
        return False
    strides = x.movedim(1, -1).stride()
    return strides[-1] > 0 and list(strides) == sorted(strides, reverse=True)


def image(*ranks: int) -> Rule:
    """For a function that keeps the channels last in memory, in a batch of one of these ranks."""

    def rule(kernel: Kernel, input: Tensor, **given: Any) -> Any:
        is_last = _is_channels_last(input, input.ndim) or _is_channels_last(given.get("weight"), input.ndim)
        if input.ndim not in ranks or not is_last:
            return kernel(input=input, **given)
        result = kernel(input=input.movedim(1, -1), layout="NHWC", **given)
        return jax.tree.map(lambda y: y.movedim(-1, 1) if y.ndim > 1 else y, result)

    return rule


def with_indices(rule: Rule) -> Rule:
    return lambda kernel, **given: rule(kernel, **given | {"return_indices": True})


def attention(kernel: Kernel, query: Tensor, **given: Any) -> Tensor:
    if rate := given.get("dropout_p"):
        out = _with_dropout(kernel, rate, query=query, **given)
    else:
        out = kernel(query=query, **given)
    return _laid_out_like(query, out)


def _with_dropout(kernel: Kernel, rate: float, **given: Any) -> Tensor:
    """Attention that drops the weights that PyTorch would, so that a seed gives the same run."""
    query, key = given["query"], given["key"]
    if not query.is_cpu or not 0 < rate < 1 or query.ndim != key.ndim or query.shape[:-3] != key.shape[:-3]:
        raise Stays(RANDOM)
    before = torch.get_rng_state()
    kept = torch.empty(*query.shape[:-1], key.shape[-2], dtype=torch.bool).bernoulli_(1 - rate)
    try:
        return kernel(**given, dropout_mask=kept)
    except Exception:
        torch.set_rng_state(before)
        raise


def with_statistics(rule: Rule) -> Rule:
    """PyTorch moves the running statistics in place. The kernel gives the batch's own, for any momentum."""

    def updating(kernel: Kernel, **given: Any) -> Tensor:
        buffers = [given["running_mean"], given["running_var"]]
        if not given.get("training", given.get("use_input_stats")) or all(x is None for x in buffers):
            return rule(kernel, **given)
        out, *of_batch = rule(kernel, **given | {"momentum": 1.0, "return_stats": True})
        for buffer, value in zip(buffers, of_batch, strict=True):
            buffer.data.lerp_(value.detach(), given["momentum"])
        return out

    return updating


def softmax(kernel: Kernel, _stacklevel: int = 0, **given: Any) -> Tensor:
    return kernel(**given)


def log_softmax(kernel: Kernel, input: Tensor, **given: Any) -> Tensor:
    return softmax(kernel, input=_spared(input), **given)


def _require_indices(indices: Tensor, count: int) -> None:
    """PyTorch raises for an index out of range, which a compiled kernel cannot do."""
    if ((indices < 0) | (indices >= count)).any():
        raise Stays("an index is out of range")


def embedding(kernel: Kernel, input: Tensor, weight: Tensor, **given: Any) -> Tensor:
    _require_indices(input, len(weight))
    return kernel(input=input, weight=weight, **given)


def class_loss(kernel: Kernel, input: Tensor, target: Tensor, **given: Any) -> Tensor:
    if not target.is_floating_point() and input.ndim:
        _require_indices(target[target != given["ignore_index"]], input.shape[min(1, input.ndim - 1)])
    return kernel(input=_spared(input), target=target, **given)


def normalize(kernel: Kernel, input: Tensor, **given: Any) -> Tensor:
    return _laid_out_like(input, kernel(input=input, **given))


def loss(kernel: Kernel, **given: Any) -> Tensor:
    is_contiguous = all(x.is_contiguous() for x in given.values() if torch.is_tensor(x))
    if given["reduction"] == "none" and not is_contiguous:
        raise Stays("an argument is not contiguous, so PyTorch's result would not be either")
    return kernel(**given)


def loss_by_difference(kernel: Kernel, input: Tensor, target: Tensor, **given: Any) -> Tensor:
    """A loss for whose gradient PyTorch may keep neither the input nor the target."""
    if torch.is_grad_enabled() and (input.requires_grad or target.requires_grad):
        input, target = input.clone(), target.clone()
    return loss(kernel, input=input, target=target, **given)


def binary_cross_entropy(kernel: Kernel, target: Tensor, **given: Any) -> Tensor:
    return loss(kernel, target=target, **given).to(target.dtype)


def linear_cross_entropy(kernel: Kernel, **given: Any) -> Tensor:
    if not (target := given["target"]).is_floating_point():
        ignored = -100 if given.get("ignore_index") is None else given["ignore_index"]
        _require_indices(target[target != ignored], len(given["linear_weight"]))
    return kernel(**given)


def product(rank: int, names: tuple[str, ...]) -> Rule:
    """`mm`, `bmm`, or with three names `addmm` or `baddbmm`: beta · input + alpha · a @ b."""

    def rule(kernel: Kernel, beta: Any = 1, alpha: Any = 1, **given: Any) -> Tensor:
        *added, a, b = (given.pop(name) for name in names)
        if a.ndim != rank or b.ndim != rank or a.shape[:-2] != b.shape[:-2]:  # only `matmul` broadcasts
            raise Stays("the shapes do not fit")
        out = kernel(input=a, other=b, **given)
        out = out if alpha == 1 else out.mul_(alpha)
        return out.add_(*added, alpha=beta) if added and beta != 0 else out  # beta=0 ignores even a NaN

    return rule
