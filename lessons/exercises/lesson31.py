"""Lesson 31: from a kernel to loops."""

import inspect
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from lessons.grading import Answer, Check, Exercise, Wrong


def transposed(tile, permutation):
    return lambda *index: tile(*(index[permutation.index(axis)] for axis in range(len(permutation))))


def reshaped(tile, old_shape, new_shape):
    def element(*index):
        position = "0"
        for i, size in zip(index, new_shape, strict=True):
            position = f"({position} * {size} + ({i}))"
        old_index = []
        for size in reversed(old_shape):
            old_index.insert(0, f"{position} % {size}")
            position = f"{position} // {size}"
        return tile(*old_index)

    return element


def stale_reads(jaxpr):
    ref_of, loads = {}, {}  # the ref of each get, and the gets in each lazy variable's expression
    overwritten, stale = set(), set()
    for eqn in jaxpr.eqns:
        name, result = eqn.primitive.name, eqn.outvars[0]
        needed = {get for v in eqn.invars if not isinstance(v, Literal) for get in loads.get(v, ())}
        if name == "get":
            ref_of[result], loads[result] = eqn.invars[0], {result}
        elif name in ("swap", "reduce_sum", "reduce_max"):
            stale |= needed & overwritten
        else:
            loads[result] = needed
        if name == "swap":
            overwritten |= {get for get, ref in ref_of.items() if ref is eqn.invars[0]}
    return stale


def worth_storing(jaxpr):
    requests, stored = Counter(), set()
    for eqn in reversed(jaxpr.eqns):
        name, result = eqn.primitive.name, eqn.outvars[0]
        count = requests[result]
        if name in ("swap", "reduce_sum", "reduce_max"):
            count = eqn.invars[0].aval.size
        elif name == "exp" and count > result.aval.size:
            stored.add(result)
            count = result.aval.size
        for v in eqn.invars:
            if not isinstance(v, Literal):
                requests[v] += count
    return stored


def _operand(*index: Any) -> str:
    if not all(isinstance(i, str) for i in index):
        raise Wrong(f'Give `tile` one string for each axis, as in `tile("i", "0")`. It was given {index}.')
    return f"x[{', '.join(index)}]"


def _rearranges(
    shape: tuple[int, ...], settings: tuple[Any, ...], how: Callable[..., Any], advice: str, each: str = "{}"
) -> Check:
    """The answer's tile has the elements of `how(x, settings[-1])`. `each` wraps the parts of the index."""
    x = np.arange(math.prod(shape)).reshape(shape)
    expected = how(x, settings[-1])
    counters = "ijkl"[: expected.ndim]
    index = [each.format(counter) for counter in counters]
    case = f"`{how.__name__}` of a tile of {shape} to {settings[-1]}, at [{', '.join(index)}]"

    def check(answer: Answer) -> str:
        tile = answer(_operand, *settings)
        if not callable(tile):
            raise Wrong(f"Return a lazy tile, which is a function of an index. Yours returns {tile!r}.")
        if not isinstance(text := tile(*index), str):
            raise Wrong(f"A lazy tile returns the text of an expression. Yours returns {text!r}.")
        shift = eval(each.format(0))
        for place in np.ndindex(expected.shape):
            values = {counter: n - shift for counter, n in zip(counters, place, strict=True)}
            try:
                got = eval(text, {"x": x, **values})
            except (IndexError, NameError, SyntaxError) as error:
                if "/" in text.replace("//", ""):
                    raise Wrong(f"An index is a whole number, so divide with `//` in\n    {text}") from None
                fault = f"fails with {type(error).__name__}: {error}"
            else:
                if np.ndim(got) == 0 and got == expected[place]:
                    continue
                fault = f"is not x{np.argwhere(x == expected[place])[0].tolist()}"
            where = ", ".join(f"{counter} = {n}" for counter, n in values.items())
            raise Wrong(f"For the {case}, you give\n    {text}\nWith {where}, that {fault}.\n{advice}")
        return f"is right for the {case}"

    return check


def _traced(kernel: Callable[..., None]) -> Any:
    """Every ref is 4 × 8, but one that is called `row_ref` is 1 × 8."""
    shapes = [(1, 8) if name == "row_ref" else (4, 8) for name in inspect.signature(kernel).parameters]
    return jax.make_jaxpr(kernel)(*(jax.new_ref(jnp.zeros(shape)) for shape in shapes)).jaxpr


def _chosen(answer: Answer, jaxpr: Any) -> set[Any]:
    chosen, results = answer(jaxpr), [eqn.outvars[0] for eqn in jaxpr.eqns]
    if not isinstance(chosen, set | frozenset | list) or not all(
        any(v is result for result in results) for v in chosen
    ):
        raise Wrong("Return a set of variables, each the `eqn.outvars[0]` of one of the jaxpr's equations.")
    return set(chosen)


def _in_kernel(kernel: Callable[..., None], jaxpr: Any, chosen: set[Any]) -> str:
    lines = [
        f"    {eqn.primitive.name:18}{'<- you store this' * (eqn.outvars[0] in chosen)}".rstrip()
        for eqn in jaxpr.eqns
    ]
    source = inspect.getsource(kernel).replace("def _", "def ")
    return "\n".join([f"In this kernel:\n\n{source}\nthe equations are:", *lines, ""])


def _finds_stale_reads(kernel: Callable[..., None], what: str, advice: str) -> Check:
    def check(answer: Answer) -> str:
        jaxpr = _traced(kernel)
        chosen, stale = _chosen(answer, jaxpr), stale_reads(jaxpr)
        if chosen != stale:
            fault = "You miss a stale read." if stale - chosen else "You store more than the stale reads."
            raise Wrong(f"{_in_kernel(kernel, jaxpr, chosen)}\n{fault} {advice}")
        return f"is right for {what}"

    return check


def _work(jaxpr: Any, stored: set[Any]) -> tuple[int, int]:
    """The exponentials that the lesson's compiler would take, and the numbers that it would store."""
    per_element: dict[Any, int] = {}
    exponentials = 0
    for eqn in jaxpr.eqns:
        name, result = eqn.primitive.name, eqn.outvars[0]
        each = (name == "exp") + sum(per_element.get(v, 0) for v in eqn.invars if not isinstance(v, Literal))
        if name == "swap" or name.startswith("reduce_"):
            exponentials += each * eqn.invars[0].aval.size
        elif result in stored:
            exponentials += each * result.aval.size
        else:
            per_element[result] = each
    return exponentials, sum(v.aval.size for v in stored)


def _stores_what_pays(kernel: Callable[..., None], what: str, too_little: str, too_much: str) -> Check:
    def check(answer: Answer) -> str:
        jaxpr = _traced(kernel)
        chosen = _chosen(answer, jaxpr)
        (taken, stored), (needed, enough) = _work(jaxpr, chosen), _work(jaxpr, worth_storing(jaxpr))
        if taken > needed:
            fault = f"That takes {taken} exponentials, and {needed} would do. {too_little}"
        elif stored > enough:
            fault = f"That stores {stored} numbers, and {enough} would do. {too_much}"
        else:
            return f"takes {taken} exponentials and stores {stored} numbers for {what}"
        raise Wrong(f"{_in_kernel(kernel, jaxpr, chosen)}\n{fault}")

    return check


def _accumulate(x_ref, out_ref):
    out_ref[...] += 2.0 * x_ref[...]


def _exchange(x_ref, y_ref):
    x, y = x_ref[...], y_ref[...]
    x_ref[...] = y
    y_ref[...] = x


def _two_outputs(x_ref, y_ref, out_ref):
    x = x_ref[...]
    y_ref[...] = 2.0 * x
    out_ref[...] = x + 1.0


def _read_again(x_ref, out_ref):
    x_ref[...] += 1.0
    out_ref[...] = x_ref[...]


def _lazy_in_between(x_ref, y_ref, out_ref):
    total = jnp.exp(x_ref[...]) + y_ref[...]
    y_ref[...] = x_ref[...]
    out_ref[...] = total


def _sum_first(x_ref, out_ref):
    total = x_ref[...].sum(axis=1, keepdims=True)
    x_ref[...] += 1.0
    out_ref[...] = x_ref[...] / total


def _maximum_afterwards(x_ref, out_ref):
    x = x_ref[...]
    x_ref[...] = out_ref[...]
    out_ref[...] -= x.max(axis=1, keepdims=True)


def _bell(x_ref, out_ref):
    shifted = x_ref[...] - 1.0
    out_ref[...] = jnp.exp(-shifted * shifted)


def _softmax(x_ref, out_ref):
    x = x_ref[...]
    e = jnp.exp(x - x.max(axis=1, keepdims=True))
    out_ref[...] = e / e.sum(axis=1, keepdims=True)


def _squared(x_ref, out_ref):
    y = jnp.exp(x_ref[...]) + 1.0
    out_ref[...] = y * y


def _scaled(x_ref, row_ref, out_ref):  # row_ref is 1 × 8, and the others are 4 × 8
    out_ref[...] = x_ref[...] * jnp.exp(row_ref[...])


def _summed(x_ref, out_ref):
    x = x_ref[...]
    out_ref[...] = x / jnp.exp(x).sum(axis=1, keepdims=True)


def _nested(x_ref, out_ref):
    e = jnp.exp(-jnp.exp(x_ref[...]))
    out_ref[...] = e / e.sum(axis=1, keepdims=True)


_INVERSE = "The permutation leads from the result's axes to the operand's. You need the other direction."

EXERCISES = {
    "31.1": Exercise(
        solution=[transposed],
        why="The index travels backwards, from the result to the operand, so it goes through the inverse of "
        "the permutation. For a matrix the two are the same, which is how this bug survives a test. The "
        "transpose stores nothing, but it brings a new stale read: `out_ref[...] = out_ref[...].T` would "
        "overwrite elements that its own loop still needs. The zoo's compiler stores that tile first.",
        checks=[
            _rearranges((2, 3), ((1, 0),), np.transpose, "Element [i, j] of the result is [j, i] of x."),
            _rearranges((2, 3, 4), ((0, 2, 1),), np.transpose, "Only the permutation says which axes move."),
            _rearranges((2, 3, 4), ((1, 2, 0),), np.transpose, _INVERSE),
            _rearranges((2, 3, 4, 5), ((2, 0, 3, 1),), np.transpose, _INVERSE),
        ],
    ),
    "31.2": Exercise(
        solution=[reshaped],
        why="Any reshape can be lazy, but at the price of a division and a remainder for each element. "
        "Worse, neighbours in the result need no longer be neighbours in the operand, so one load cannot "
        "fetch a vector of them. The zoo's compiler keeps a reshape lazy when it only splits axes, which "
        "takes no division. To merge axes, it usually makes sure that they lie end to end in memory.",
        checks=[
            _rearranges(old, (old, new), np.reshape, advice, each)
            for old, new, advice, each in [
                ((12,), (3, 4), "A step along an axis skips all the elements of the axes after it.", "{}"),
                ((3, 4), (12,), "Split the position with `//` and `%`, by the length of a row.", "{}"),
                (
                    (3, 4),
                    (2, 6),
                    "Divide the whole position, not its last term, by the old row length.",
                    "{}",
                ),
                ((2, 3, 4), (4, 1, 2, 3), "A middle axis needs both a `//` and a `%`.", "{}"),
                ((3, 4), (2, 6), "Put parentheses round each part of the index you are given.", "{} + 1"),
            ]
        ],
    ),
    "31.3": Exercise(
        solution=[stale_reads],
        why="Laziness moves a load from its `get` to the loop that needs it, and the move is wrong only if "
        "it crosses a write to that ref. In the zoo's compiler each tile carries such a set, called `reads`, "
        "and `_before_changing` in `zoo/backends/cpu/body.py` consults it at every write.",
        checks=[
            _finds_stale_reads(
                _accumulate,
                "an accumulator",
                "A write may use its own ref: its loads come before its stores.",
            ),
            _finds_stale_reads(
                _exchange, "an exchange", "The second write needs what the first has overwritten."
            ),
            _finds_stale_reads(
                _two_outputs, "two outputs", "A write spoils the reads of its own ref, and of no other."
            ),
            _finds_stale_reads(
                _read_again, "a read after a write", "A `get` that follows a write wants the new contents."
            ),
            _finds_stale_reads(
                _lazy_in_between,
                "a value that stays lazy across a write",
                "The addition stands before the write, but it is computed in the loop that uses it.",
            ),
            _finds_stale_reads(
                _sum_first,
                "a reduction before a write",
                "A reduction is stored, so its result no longer depends on any ref.",
            ),
            _finds_stale_reads(
                _maximum_afterwards,
                "a reduction after a write",
                "A reduction has a loop, and so it loads too.",
            ),
        ],
    ),
    "31.4": Exercise(
        solution=[worth_storing],
        why="Whether a value is computed twice depends on everything that comes after it, so the walk goes "
        "backwards. A stored value asks for each element once, which shields all that comes before it. The "
        "zoo's compiler looks for the same two causes: a costly value that several loops need, and one that "
        "a broadcast repeats. Within one loop, it computes a repeated expression once and keeps it in a "
        "register, so `y * y` needs no buffer there.",
        checks=[
            _stores_what_pays(
                _bell,
                "one exponential",
                "",
                "Cheap arithmetic is free to repeat, and this `exp` has one use.",
            ),
            _stores_what_pays(
                _softmax, "softmax", "Two loops ask for `e`.", "Only `e` is both costly and asked for twice."
            ),
            _stores_what_pays(
                _squared,
                "a square",
                "`y` is lazy, so each of its two uses asks for the exponential.",
                "One buffer is enough here.",
            ),
            _stores_what_pays(
                _scaled,
                "a broadcast row",
                "Each of the four rows asks for the same eight exponentials.",
                "Store the row before it is broadcast.",
            ),
            _stores_what_pays(
                _summed,
                "a sum of exponentials",
                "",
                "A reduction is stored anyway. It asks once for each element, however often it is used.",
            ),
            _stores_what_pays(
                _nested,
                "nested exponentials",
                "Two loops ask for the outer exponential.",
                "Once the outer exponential is stored, it asks for each inner one only once.",
            ),
        ],
    ),
}
