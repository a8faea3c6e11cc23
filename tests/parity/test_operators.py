"""Every operator against PyTorch in float64.

A case's arguments go to the function of the same name in `torch.nn.functional` or `torch`. A function of
that name in adapters/ comes first, and translates what the zoo adds to PyTorch's signature. The
adapter of a collective operator gets the arrays of all the devices, stacked.
"""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import zoo
from tests import rotation
from zoo.core.registry import operators
from zoo.core.target import current_target
from zoo.tools.check import output_gradient, with_gradients
from zoo.tools.tolerance import compare
from zoo.tools.verify import of_floats

ADAPTERS = {
    name: fn
    for path in Path(__file__).with_name("adapters").glob("*.py")
    for name, fn in runpy.run_path(path).items()
}


def in_torch(op, case):
    """The case's outputs in PyTorch, and the gradients of its floating-point arrays."""

    def tensor(array):
        if jnp.issubdtype(array.dtype, jnp.floating):
            return torch.tensor(np.asarray(array, np.float64), requires_grad=case.grad)
        return torch.tensor(np.asarray(array, bool if array.dtype == bool else np.int64))

    tensors = [tensor(array) for array in case.arrays()]
    result = case.fill(ADAPTERS.get(op.name) or getattr(F, op.name, None) or getattr(torch, op.name))(
        *tensors
    )
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    gradients = []
    if case.grad:
        seeded = [
            y * torch.tensor(output_gradient(y.shape, n)) for n, y in enumerate(outputs) if y.requires_grad
        ]
        sum(y.sum() for y in seeded).backward()
        gradients = [
            torch.zeros_like(x) if x.grad is None else x.grad for x in tensors if x.is_floating_point()
        ]
    return [y.detach().numpy() for y in outputs], [gradient.numpy() for gradient in gradients]


def assert_matches_torch(op, case, fn, convert=jnp.asarray):
    expected_outputs, expected_gradients = in_torch(op, case)
    fn, floats = of_floats(case.bind(fn), case.arrays())
    run = with_gradients(fn) if case.grad else lambda *arrays: (fn(*arrays), ())
    outputs, gradients = jax.jit(run)(*map(convert, floats.values()))
    for n, (ours, theirs) in enumerate(zip(jax.tree.leaves(outputs), expected_outputs, strict=True)):
        assert compare(f"output {n}", ours, theirs).worst <= 1, f"output {n}"
    for n, (ours, theirs) in enumerate(zip(gradients, expected_gradients, strict=True)):
        assert compare(f"gradient {n}", ours, theirs, is_gradient=True).worst <= 1, f"gradient {n}"


def sampled_cases():
    """Each operator's first case, and another share of the rest than `make test` takes."""
    for number, op in enumerate(operators()):
        first, *others = op.cases.checks
        cases = [(first, 8), (first, None)]
        for n, case in enumerate(rotation.sample(others, number + rotation.STRIDE // 2)):
            cases.append((case, None if n % 2 else case.max_tile))
        for case, max_tile in cases:
            yield pytest.param(
                op, case, max_tile, id=f"{op.name}-{case.name}-tiles of {max_tile or 'default size'}"
            )


@pytest.mark.parametrize(("op", "case", "max_tile"), list(sampled_cases()))
def test_kernel_matches_torch(op, case, max_tile):
    with zoo.config(max_tile=max_tile), current_target().pinned():
        assert_matches_torch(op, case, op.fn)


@pytest.mark.parametrize(
    ("op", "case"),
    [pytest.param(op, case, id=f"{op.name}-{case.name}") for op in operators() for case in op.cases.checks],
)
def test_reference_matches_torch(op, case):
    """`zoo check` holds the kernels against the references in every case, so this closes the chain."""
    with jax.enable_x64(True):
        assert_matches_torch(op, case, op.reference, lambda x: jnp.asarray(x, jnp.float64))
