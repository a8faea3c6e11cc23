"""Checks that ask what a TPU or a GPU would make of an answer, with neither at hand."""

import contextlib
import io
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import tpu as pltpu

import zoo
from lessons.checks import Shapes, stand_ins
from lessons.exercises.trials import normal
from lessons.grading import Answer, Check, Wrong
from zoo.tools.compiling.chips import CHIPS
from zoo.tools.tables import shape_text
from zoo.tools.tolerance import compare


def survives_simulation(reference: Callable[..., Any], *trials: Shapes) -> Check:
    """The TPU interpreter raises no alarm, and gives the reference's values."""

    def check(answer: Answer) -> str:
        for shapes in trials:
            arrays, where = normal(*shapes), f"On a simulated TPU, with {', '.join(map(shape_text, shapes))}"
            if compare("the output", _simulated(answer, arrays, where), reference(*arrays)).worst > 1:
                raise Wrong(
                    f"{where}, the values are wrong. There an output tile starts as junk, and the steps of a "
                    '"parallel" axis run in any order.'
                )
        return "is right on a simulated TPU with two cores"

    return check


def _simulated(answer: Answer, arrays: list[np.ndarray], where: str) -> np.ndarray:
    logging.disable(logging.ERROR)  # JAX logs the traceback of an error that it also raises
    try:
        with zoo.config(target="tpu-interpret"), contextlib.redirect_stdout(io.StringIO()):
            return np.asarray(answer(*arrays))
    except jax.errors.JaxRuntimeError as error:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.effects_barrier()
        pltpu.reset_tpu_interpret_mode_state()
        causes = [line for line in str(error).splitlines() if "Error: " in line] or [str(error)]
        raise Wrong(f"{where}:\n{causes[-1]}") from None
    finally:
        logging.disable(logging.NOTSET)


def lowers(shapes: Shapes, *chips: str) -> Check:
    """The answer's kernels can be translated into each chip's language."""

    def check(answer: Answer) -> str:
        for build in zoo.compile(answer, *stand_ins(shapes), chips=chips, lower_only=True).builds:
            if build.error:
                raise Wrong(f"Your answer does not lower for {CHIPS[build.chip].title}.\n{build.explanation}")
        return f"lowers for {' and '.join(CHIPS[chip].title for chip in chips)}"

    return check
