"""The JAX side of a wrapped function: a compiled forward pass, and a compiled backward pass.

Between the two lie the *residuals*: the values from the forward pass that the backward pass reads. Often they
are the arguments themselves. A compiled program would copy an argument in order to return it, so the forward
pass only says which ones they are.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.interpreters.partial_eval import dce_jaxpr

from zoo.core.config import config
from zoo.core.jit import Call, Option
from zoo.core.operands import is_float, like
from zoo.torch.memory import jax_dtype

_VIEWS = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Backward:
    """`program(residuals, cotangents)` gives the gradients. The cotangent of an unused output is None."""

    program: Callable[..., Sequence[Any]]
    sources: Sequence[int | None] = ()  # for each residual, the argument that it is, if any


def compiled(fn: Callable[..., Any]) -> Callable[..., tuple[Any, list[Any], Backward | None]]:
    """The forward pass of `fn`. It gives the result, the residuals that are no arguments, and the way back.

    `wanted` has the places of the arrays that need a gradient.
    """

    def forward(call: Call, wanted: tuple[int, ...], platform: str, *arrays: Any) -> Any:
        def of_wanted(*chosen: Any) -> Any:
            given = dict(enumerate(arrays)) | dict(zip(wanted, chosen, strict=False))
            args, kwargs = call._replace(options=tuple(map(_for_jax, call.options))).arguments(given.values())
            return jax.tree.map(jnp.asarray, fn(*args, **kwargs))

        refusal = None
        with config(platform=platform):
            for variant in [_redoing_views(of_wanted), of_wanted] if wanted else []:
                try:
                    return _differentiated(variant, arrays, wanted)
                except Exception as error:  # a kernel that has no gradient is of use until one is asked for
                    refusal = Backward(functools.partial(_raise, error))
            return of_wanted(), [], refusal

    forward.__name__ = forward.__qualname__ = getattr(fn, "__name__", "wrapped")
    return jax.jit(forward, static_argnums=(0, 1, 2))


def _for_jax(option: Option | None) -> Option | None:
    return option._replace(value=jax_dtype(option.value)) if option and option.kind is torch.dtype else option


def _raise(error: Exception, *_: Any) -> Any:
    raise error


def _redoing_views(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A reshaped argument is not worth a copy either: the backward pass can reshape it again.

    `jax.checkpoint` refuses some side effects and obscures some errors, so the plain function is tried next.
    """
    return jax.checkpoint(fn, policy=lambda op, *_, **__: op.name not in _VIEWS, prevent_cse=False)


def _differentiated(
    fn: Callable[..., Any], arrays: Sequence[Any], wanted: Sequence[int]
) -> tuple[Any, list[Any], Backward]:
    def floats_and_result(*chosen: Any) -> tuple[list[Any], Any]:
        result = fn(*chosen)
        if any(map(jnp.iscomplexobj, jax.tree.leaves((chosen, result)))):  # the two conjugate differently
            raise NotImplementedError("A gradient for complex numbers is not built. Pass pairs of reals.")
        return [x for x in jax.tree.leaves(result) if is_float(x)], result

    floats, pullback, result = jax.vjp(floats_and_result, *(arrays[n] for n in wanted), has_aux=True)

    # Keep only what these gradients read. A layer with frozen weights, for one, does not need its input.
    traced = jax.make_jaxpr(lambda pullback, cotangents: pullback(cotangents))(pullback, floats)
    residuals, outputs = jax.tree.leaves(pullback), [like(x) for x in floats]
    always = [False] * len(residuals) + [True] * len(outputs)
    jaxpr, is_read = dce_jaxpr(traced.jaxpr, [True] * len(wanted), instantiate=always)
    residuals, constants = [x for x, read in zip(residuals, is_read, strict=False) if read], traced.consts

    def backward(residuals: list[Any], cotangents: list[Any]) -> list[Any]:
        seeds = [jnp.zeros_like(y) if dy is None else dy for dy, y in zip(cotangents, outputs, strict=True)]
        return jax.core.eval_jaxpr(jaxpr, constants, *residuals, *seeds)

    places = {id(x): n for n, x in enumerate(arrays)}
    sources = [places.get(id(x)) for x in residuals]
    return result, [x for x in residuals if id(x) not in places], Backward(jax.jit(backward), sources)
