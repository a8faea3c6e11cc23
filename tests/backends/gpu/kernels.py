"""Kernels for the tests of the GPU back end. Those of the lessons come from the notebooks, as printed."""

import ast
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from zoo.backends.gpu.translate import translate
from zoo.backends.kernel import Kernel
from zoo.tools.launches.tracing import launches_in

LESSONS = Path(__file__).parents[3] / "lessons"


def code_cells(lesson):
    (path,) = LESSONS.glob(f"*/{lesson}-*.ipynb")
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def from_lesson(lesson, name):
    """One of a lesson's functions. Of the rest, only its other functions and its imports of JAX are run."""
    scope = {}
    for statement in ast.parse("\n".join(code_cells(lesson))).body:
        text = ast.unparse(statement)
        if text.startswith(("def ", "import jax", "from jax", "import zoo")):
            exec(text, scope)
    return scope[name]


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def whole_numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def routine_of(fn, *args):
    (launch,) = launches_in(fn, args, "gpu")
    return translate(Kernel(launch.params))


def names_in(body):
    return [op.name for op in body.walk()]
