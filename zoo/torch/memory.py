"""Tensors as arrays and arrays as tensors, in the same memory, through DLPack.

JAX assumes that an array never changes, and PyTorch may change any tensor. Sharing is safe because memory
changes hands only at the two ends of a compiled program. Its arguments are lent until it has finished, and
each of its results is new memory that JAX never looks at again.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

_WIDE = (torch.int64, torch.float64, torch.complex128)
_IN_NUMPY = (torch.float32, torch.float16, torch.int32, torch.int8, torch.uint8, torch.bool)


class CannotShareError(TypeError, ValueError):
    """JAX cannot take this tensor."""


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def jax_device(tensors: Sequence[torch.Tensor]) -> Any:
    """JAX's name for the one device that holds all the tensors."""
    device, *others = {x.device for x in tensors} or {torch.device("cpu")}
    if others:
        raise CannotShareError(f"The tensors must be on one device, but got {device} and {others[0]}.")
    try:
        return jax.local_devices(backend=device.type)[device.index or 0]
    except RuntimeError:
        raise CannotShareError(f"The tensors are on {device}, where this JAX cannot compute.") from None


class _Capsule:
    """DLPack's protocol without the checks in `Tensor.__dlpack__`, which take longer than a small kernel."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.capsule = to_dlpack(tensor)

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule


def to_array(tensor: torch.Tensor) -> Any:
    """An argument for a compiled program. A transposed, strided or broadcast view is copied, as is int64."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise CannotShareError("A tensor must be dense, but got a sparse, nested or quantized one.")
    if tensor.dtype in _WIDE and not jax.enable_x64.value:
        tensor = _narrowed(tensor)
    tensor = tensor.detach().resolve_neg().contiguous()
    if tensor.is_cpu and tensor.dtype in _IN_NUMPY:
        return np.from_dlpack(_Capsule(tensor))  # `jax.jit` reads it in place
    return jax.dlpack.from_dlpack(tensor.resolve_conj())  # the same, in ten times as long


def _narrowed(tensor: torch.Tensor) -> torch.Tensor:
    """By default JAX has no 64-bit types, and would round or wrap their values without a word."""
    fix = "or turn on jax_enable_x64."
    if tensor.dtype != torch.int64:
        raise CannotShareError(f"JAX would round {tensor.dtype} to 32 bits. Use a narrower type, {fix}")
    if not torch.equal(narrow := tensor.int(), tensor):
        raise CannotShareError(f"A tensor holds integers that need over 32 bits. Use smaller ones, {fix}")
    return narrow


def to_tensor(array: jax.Array) -> torch.Tensor:
    """A result of a compiled program that has finished."""
    return torch.from_dlpack(array.__dlpack__())


def align(parameter: torch.nn.Parameter) -> None:
    """Move a parameter to where XLA can read it, if no other tensor shares its memory.

    XLA copies an array that does not start at a multiple of 64 bytes. Weights that are mapped from a
    safetensors file seldom do, and would be copied at every call.
    """
    if parameter.layout is torch.strided and parameter.data_ptr() % 64:
        storage = parameter.untyped_storage()
        users = torch._C._storage_Use_Count(storage._cdata)  # the parameter, `storage`, and any others
        if users == 2 and not storage.is_shared():
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.detach().clone()
