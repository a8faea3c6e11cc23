"""Pallas's TPU interpreter, made to raise on a race, which by itself it only prints."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import io_callback
from jax.experimental.pallas import tpu as pltpu

from zoo.backends.internals import tpu_interpreter
from zoo.backends.kernel import Kernel

PARAMS = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)


def run(kernel: Kernel, *args: Array) -> list[Array]:
    """Execute a kernel on two simulated cores, which share its "parallel" grid axes."""
    params = dict(kernel.params)
    if kernel.semantics is not None:  # the interpreter wants to be told about the axes of `vmap` too
        params["compiler_params"] = dataclasses.replace(
            params["compiler_params"], dimension_semantics=kernel.semantics
        )
    outputs = tpu_interpreter.interpret_pallas_call(*args, interpret_params=PARAMS, **params)
    shapes = [jax.ShapeDtypeStruct(jnp.shape(x), x.dtype) for x in outputs]
    return io_callback(_refuse_races, shapes, list(outputs), ordered=True)


def _refuse_races(outputs: list[Any]) -> list[Any]:
    if tpu_interpreter.races is not None and tpu_interpreter.races.races_found:
        raise RuntimeError(
            "The kernel has a race: two cores use the same memory and at least one writes to it. "
            'A grid axis along which an output block repeats must be "arbitrary", not "parallel".'
        )
    return outputs
