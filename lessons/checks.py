"""The checks from which most exercises are put together. Each takes the shapes of the answer's arguments."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

import zoo
from lessons.grading import Answer, Check, Wrong
from zoo.core.config import override
from zoo.core.target import emulated
from zoo.tools.explain import Explanation
from zoo.tools.plots import plot_errors
from zoo.tools.tables import metric, shape_text
from zoo.tools.tolerance import compare

Shapes = Sequence[tuple[int, ...]]

# What may happen to floating-point arrays outside a kernel: changes of shape and type, and nothing else.
_NO_WORK = {"broadcast_in_dim", "convert_element_type", "copy", "pad", "reshape", "slice", "squeeze"}


def stand_ins(shapes: Shapes) -> list[jax.ShapeDtypeStruct]:
    """Arguments with a shape and no data, so that a check at a realistic size costs nothing."""
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def random_arrays(shapes: Shapes) -> list[jax.Array]:
    rng = np.random.default_rng([size for shape in shapes for size in shape])
    return [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]


def _listed(shapes: Shapes) -> str:
    return ", ".join(map(shape_text, shapes))


def _result(answer: Answer, *args: Any) -> Any:
    result = answer(*args)
    if result is None:
        raise Wrong("Your function returns None. Is a `return` missing?")
    if callable(result):
        raise Wrong("Your function returns a function. Call what `zoo.pallas_call` gives, with the arrays.")
    return result


def _operations(jaxpr: Any) -> Iterator[Any]:
    """The launches, and every operation outside them."""
    for equation in jaxpr.eqns:
        inner = [] if equation.primitive.name == "pallas_call" else list(jaxprs_in_params(equation.params))
        if not inner:
            yield equation
        for body in inner:
            yield from _operations(body)


def traced(answer: Answer, shapes: Shapes) -> list[Any]:
    """What the answer does on a CPU: its launches, and every operation outside them."""
    with override(pinned=emulated("cpu")):
        return list(_operations(jax.make_jaxpr(partial(_result, answer))(*stand_ins(shapes))))


def is_own_kernel(shapes: Shapes) -> Check:
    """The answer launches a kernel that the learner wrote, and does no work outside it."""

    def check(answer: Answer) -> str:
        operations = traced(answer, shapes)
        launches = [op for op in operations if op.primitive.name == "pallas_call"]
        if not launches:
            raise Wrong("Your answer launches no kernel. Do the work in a kernel, through `zoo.pallas_call`.")
        for launch in launches:
            if Path(launch.params["jaxpr"].debug_info.func_filename or "").is_relative_to(
                Path(zoo.__file__).parent
            ):
                raise Wrong(
                    "Your answer calls one of the zoo's operators. Here the kernel should be your own."
                )
        on_floats = [
            op for op in operations if any(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in op.invars)
        ]
        if outside := {op.primitive.name for op in on_floats} - _NO_WORK - {"pallas_call"}:
            raise Wrong(
                f"Some work happens outside your kernel: {', '.join(sorted(outside))}. Move it inside."
            )
        return "does all its work in your kernel"

    return check


def matches(reference: Callable[..., Any], *trials: Shapes, grad: bool = False) -> Check:
    """The answer agrees with the reference on random float32 arrays. Make at least one trial ragged."""

    def check(answer: Answer) -> str:
        for shapes in trials:
            arrays = random_arrays(shapes)
            got, wanted = _result(answer, *arrays), jax.eval_shape(reference, *arrays)
            try:
                zoo.check(answer, reference, *arrays, grad=grad)
            except AssertionError as error:
                if isinstance(got, jax.Array) and got.shape == np.shape(wanted) and jnp.isnan(got).all():
                    raise Wrong(
                        f"With arguments of shape {_listed(shapes)}, the whole output is NaN. Perhaps it "
                        "was never written.\nStore the result with `out_ref[...] = result`, brackets "
                        "included, and check that the grid has at least one step.\nA sum is NaN too if it "
                        "takes in the padding of a ragged tile, or starts from a total that was never set."
                    ) from None
                picture = error_picture(answer, reference, arrays)
                raise Wrong(f"With arguments of shape {_listed(shapes)}:\n{error}", picture) from None
            require_types(jax.tree.leaves(got), jax.tree.leaves(wanted))
        what = "values and gradients match" if grad else "matches"
        return f"{what} the reference on random arrays" + (f" of {len(trials)} sizes" if trials[1:] else "")

    return check


def require_types(got: Sequence[Any], wanted: Sequence[Any]) -> None:
    """A result of a narrower type would be held to a looser tolerance."""
    for ours, theirs in zip(got, wanted, strict=False):
        if ours.dtype != theirs.dtype:
            raise Wrong(f"Your result is {ours.dtype}, but it should be {theirs.dtype}.")


def error_picture(answer: Answer, reference: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """Where the first wrong output is wrong. None if the fault lies in a shape or a gradient."""
    blocks = [block for launch in zoo.explain(answer, *arrays).launches for block in launch.blocks]
    tiles = {block.array_shape: block.shape for block in blocks if block.is_output}
    got, expected = jax.tree.leaves(answer(*arrays)), jax.tree.leaves(reference(*arrays))
    for ours, theirs in zip(got, expected, strict=False):
        if np.shape(ours) == np.shape(theirs) and compare("the output", ours, theirs).worst > 1:
            return plot_errors(ours, theirs, tiles.get(np.shape(ours)))
    return None


def moves_at_most(limit: int, shapes: Shapes, advice: str) -> Check:
    """The answer's launches move no more than `limit` bytes between memory and the chip."""
    return _budget("moves {}", lambda cost: cost.bytes_moved, limit, shapes, advice)


def holds_at_most(limit: int, shapes: Shapes) -> Check:
    """No step holds more than `limit` bytes on the chip. A kernel without tiles fails this."""
    return _budget(
        "holds {} on the chip", lambda cost: cost.on_chip_bytes, limit, shapes, "Use smaller tiles."
    )


def computes_at_most(limit: int, shapes: Shapes, advice: str) -> Check:
    """The answer's launches do no more than `limit` FLOPs."""

    def check(answer: Answer) -> str:
        flops = zoo.explain(answer, *stand_ins(shapes)).flops
        found, allowed = metric(flops, "FLOPs"), metric(limit, "FLOPs")
        if flops > limit:
            raise Wrong(f"Your answer does {found}. The limit is {allowed}.\n{advice}")
        return f"does {found}, within the limit of {allowed}"

    return check


def _budget(does: str, count: Callable[[Explanation], int], limit: int, shapes: Shapes, advice: str) -> Check:
    def check(answer: Answer) -> str:
        cost = zoo.explain(answer, *stand_ins(shapes))
        found, allowed = does.format(metric(count(cost), "B")), metric(limit, "B")
        if count(cost) > limit:
            raise Wrong(
                f"With arguments of shape {_listed(shapes)}, your answer {found}. "
                f"The limit is {allowed}.\n{advice}\n\n{cost}"
            )
        return f"{found}, within the limit of {allowed}"

    return check
