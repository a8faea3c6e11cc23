"""Turn an error in a learner's answer into words that point at the mistake."""

import inspect
import re
import traceback
from collections.abc import Callable
from typing import Any

# Some slips are common, and JAX reports them in words that mean little to a beginner. Each pattern is tried
# on the error followed by the learner's line, and the first that fits is used.
_ADVICE = {
    r"should return None": "A kernel returns nothing. Store the result with `out_ref[...] = result`.",
    r"AbstractRef|Ref\{|Ref<|JAX ref|requires ndarray .*Tracer": (
        "A ref is a place, not a value. Read it first, as in `x_ref[...]`."
    ),
    r"'ellipsis' object": "A `...` from the stub is still there. Put your own code in its place.",
    r"<lambda>\(\) (takes|missing)": "An index map takes one argument for each axis of the grid.",
    r"Only scalar arrays": "Python's `math` works on one number at a time. For a tile, use `jnp`.",
    r"TracerArrayConversionError": "NumPy cannot work on the arrays here. Use `jnp` in place of `np`.",
    r"(?s)(TracerBool|truth value).*, line \d+: .*(==|<|>|!=)[^()]*[&|][^=<>]*(==|<|>|!=)": (
        "`&` and `|` bind more tightly than a comparison. Put each comparison in brackets: "
        "`(i == 0) & (j == 0)`."
    ),
    r"TracerBoolConversionError|truth value of an array": (
        "On a tile, use `jnp.where` or `jnp.maximum`. To branch, use `pl.when`, and join conditions with `&`."
    ),
    r"AttributeError: .*(Tracer|Array).* has no attribute": (
        "A JAX array has fewer methods than a PyTorch tensor. Look for a function in `jnp` or `jax.nn`, as "
        "in `jnp.exp(tile)` or `jax.nn.sigmoid(tile)`."
    ),
    r"unexpected keyword argument '(dim|keepdim)'": "In JAX, `dim` is `axis` and `keepdim` is `keepdims`.",
    r"Pytree for `in_specs`|`in_specs` must be": (
        "`in_specs` is a list with one BlockSpec for each array in the call, in the same order. "
        "A prefetched table has none."
    ),
    r"Pytree for `out_specs`": "`out_specs` needs one BlockSpec for each entry of `out_shape`.",
    r"missing \d+ required positional arguments?: .*_ref'|kernel\(\) takes \d+ positional": (
        "A kernel takes one ref for each input, then one for each output, then one for each scratch buffer."
    ),
    r"must have the same number of dimensions": (
        "Does each BlockSpec have an entry for every axis of its array? "
        "Prefetched tables come first in the call, and have no BlockSpec."
    ),
    r"Only interpret mode": "On a CPU, launch with `zoo.pallas_call` in place of `pl.pallas_call`.",
    r"Invalid shape for `swap`": "The value that you store must have the shape of the output's tile.",
}


def describe(error: Exception, answer: Callable[..., Any], solution: Callable[..., Any]) -> str:
    """The error, the learner's own line that led to it, and advice. JAX's frames are left out."""
    if misfit := _misfit(answer, solution):
        return misfit
    text = f"{type(error).__name__}: {error}".strip().split("\n\n")[0]
    notebook = getattr(inspect.unwrap(answer), "__globals__", None)
    frames = [
        (frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals is notebook
    ]
    for frame in traceback.StackSummary.extract(iter(frames[-1:])):
        text += f"\n  in {frame.name}, line {frame.lineno}: {frame.line}"
    advice = [advice for pattern, advice in _ADVICE.items() if re.search(pattern, text)]
    return "\n".join([text, *advice[:1]])


def _misfit(answer: Callable[..., Any], solution: Callable[..., Any]) -> str:
    """What to say if the answer is another kind of function than the one asked for."""
    try:
        given, wanted = _required(answer), _required(solution)
    except ValueError:  # a built-in function need not have a signature
        return ""
    if inspect.getfullargspec(answer).varargs:  # it takes any number
        return ""
    takes_refs, should_take_refs = (any(x.endswith("_ref") for x in names) for names in (given, wanted))
    asked = f"The exercise asks for `{solution.__name__}({', '.join(wanted)})`"
    if takes_refs and not should_take_refs:
        return (
            f"{asked}, but your function takes refs, as a kernel's body does.\nWrite a function that takes "
            "the arguments above and returns the result. If it needs a kernel, launch that inside it, with "
            "`zoo.pallas_call`."
        )
    if len(given) == len(wanted):
        return ""
    if should_take_refs and not takes_refs:
        return f"{asked}: only the kernel's body, which takes refs. The check launches it for you."
    return f"{asked}, but your function takes ({', '.join(given)})."


def _required(fn: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(fn).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
