"""The kernels of lessons 11 to 22 give, under Triton's interpreter, what they give on the grid runner.

As a script, this runs one lesson, notes what it launches, and then launches that again on random arrays.
"""

import functools
import inspect
import math
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.backends.gpu.kernels import code_cells
from tests.backends.random_kernels import on_both


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize("lesson", range(11, 23))
def test_kernels_as_printed(lesson):
    command = [sys.executable, "-m", "tests.backends.gpu.test_lessons", str(lesson)]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "same under Triton:" in done.stdout


def launches_of(lesson):
    """For each kernel that the lesson defines, its launch on the fewest elements."""
    launches, original = {}, zoo.pallas_call

    def noting(kernel, out_shape, **options):
        if getattr(getattr(kernel, "__code__", None), "co_filename", "") != "lesson":
            return original(kernel, out_shape, **options)

        def call(*args):
            results = original(kernel, out_shape, **options)(*args)  # an exercise's stub raises here
            shapes = [jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in args]
            # A lambda may stand for several kernels, so the functions that it closes over count too.
            inner = [x for x in inspect.getclosurevars(kernel).nonlocals.values() if inspect.isfunction(x)]
            key = tuple(fn.__code__ for fn in [kernel, *inner])
            size = sum(math.prod(x.shape) for x in jax.tree.leaves([shapes, out_shape]))
            if size < launches.get(key, [math.inf])[0]:
                launches[key] = size, original(kernel, out_shape, **options | {"interpret": False}), shapes
            return results

        return call

    zoo.pallas_call, scope = noting, {"display": print}
    for cell in code_cells(lesson):
        exec(compile(cell, "lesson", "exec"), scope)
    return launches


def main(lesson):
    import matplotlib

    matplotlib.use("agg")
    random = np.random.default_rng(0)
    for (code, *_), (_, call, shapes) in launches_of(lesson).items():
        draw = {
            True: functools.partial(random.uniform, 0.5, 1),
            False: functools.partial(random.integers, 1, 9),
        }
        arrays = [draw[jnp.issubdtype(x.dtype, jnp.floating)](x.shape).astype(x.dtype) for x in shapes]
        for ours, theirs in on_both(call, *arrays, ours="gpu-interpret"):
            is_defined = np.isfinite(theirs)  # a lesson's planted bugs let padding in, which is NaN on a CPU
            np.testing.assert_allclose(ours[is_defined], theirs[is_defined], 1e-4, 1e-4, err_msg=code.co_name)
        print("same under Triton:", code.co_name, f"({is_defined.mean():.0%} defined)")


if __name__ == "__main__":
    main(sys.argv[1])
