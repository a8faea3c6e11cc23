"""Checks for kernels whose faults show only on particular data or on a TPU."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import zoo
from lessons.checks import Shapes, error_picture, require_types, stand_ins
from lessons.grading import Answer, Check, Wrong

# A test of a wrong result, which is given the result and then the arguments, and the advice if it is true.
Symptom = tuple[Callable[..., Any], str]


def normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng([size for shape in shapes for size in shape])
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def given(check: Check, *last: Any) -> Check:
    """The check, for an answer whose last arguments are these, such as a table of integers."""
    return lambda answer: check(lambda *arrays: answer(*arrays, *last))


def agrees(
    reference: Callable[..., Any],
    what: str,
    make: Callable[[], Sequence[Any]],
    advice: str = "",
    *,
    grad: bool = False,
) -> Check:
    """The answer agrees with the reference on the arguments from `make()`, which `what` describes."""
    plain = jax.jit(reference)

    def check(answer: Answer) -> str:
        arrays, compiled = make(), jax.jit(answer)
        try:
            report = zoo.check(compiled, plain, *arrays, grad=grad)
        except AssertionError as error:
            is_in_output = str(error).startswith("In the output")
            picture = error_picture(compiled, plain, arrays) if is_in_output else None
            raise Wrong(f"With {what}:\n{error}\n{advice}".strip(), picture) from None
        require_types([c.got for c in report.comparisons], jax.tree.leaves(jax.eval_shape(plain, *arrays)))
        return f"{'values and gradients match' if grad else 'matches'} the reference with {what}"

    return check


def looks_like(mistaken: Callable[..., Any]) -> Callable[..., bool]:
    """A symptom's test: the result is what this mistaken function gives."""
    return lambda got, *arrays: np.allclose(got, mistaken(*arrays), atol=1e-3, equal_nan=True)


def has_nan(got: np.ndarray, *_: Any) -> bool:
    return bool(np.isnan(got).any())


def diagnosed(
    reference: Callable[..., Any],
    what: str,
    make: Callable[[], Sequence[Any]],
    symptoms: Sequence[Symptom],
    otherwise: str,
) -> Check:
    """As `agrees`, with the advice of the first symptom that the wrong values show."""
    compares = agrees(reference, what, make)

    def check(answer: Answer) -> str:
        try:
            return compares(answer)
        except Wrong as wrong:
            if "In the output" not in str(wrong):  # a wrong shape, type or index map speaks for itself
                raise
            arrays = make()
            got = np.asarray(jax.jit(answer)(*arrays))
            advice = next((advice for shows, advice in symptoms if shows(got, *arrays)), otherwise)
            raise Wrong(f"{wrong}\n{advice}", wrong.picture) from None

    return check


def finishes_each_tile(shapes: Shapes) -> Check:
    """No launch comes back to an output tile that it has left. A CPU forgives that, and a TPU does not."""

    def check(answer: Answer) -> str:
        for launch in zoo.explain(answer, *stand_ins(shapes)).launches:
            for block in launch.blocks:
                if not block.is_output or block.starts is None:
                    continue
                tiles = len(np.unique(block.starts, axis=0))
                if block.transfers > tiles:
                    raise Wrong(
                        f"An output has {tiles} tiles, but they leave the chip {block.transfers} times, so "
                        "the grid comes back to tiles that it has left. A TPU would lose their totals.\n"
                        "The axis that you sum over must be the last of the grid."
                    )
        return "finishes each output tile before it moves on"

    return check
