"""Cut a traced function into the parts that a profile times.

A part is a zoo operator, a kernel, a costly primitive such as a matrix product, or the cheap arithmetic on
one source line, which XLA would fuse. A change of shape or layout is no part: each part that uses it
repeats it, as XLA folds it into its users. The user's own `jit`s, loops and branches are opened.
"""

import dataclasses
import functools
import os
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from zoo.backends.kernel import Kernel, equations
from zoo.tools.launches.tracing import CALLS, flops_of, inner_jaxprs, opened

_VIEWS = {
    *("broadcast_in_dim", "iota", "reshape", "squeeze", "stop_gradient", "transpose"),
    *("slice", "split", "unstack"),
}
_LOOKUPS = ("gather", "dynamic_slice")
_COSTLY = (
    *("pallas_call", "shard_map", "scan", "while", "dot_general", "ragged_dot", "conv_general"),
    *("reduce_window", "select_and_scatter", "gather", "scatter", "sort", "top_k", "cum", "fft"),
)
_NAMES_LISTED = 4

_JAX, _ZOO, _STANDARD_LIBRARY = Path(jax.__file__).parent, Path(__file__).parents[2], Path(os.__file__).parent
# Where the `jit` around every operator, and the one around every `zoo.pallas_call`, are defined.
_OPERATOR, _KERNEL = _ZOO / "core" / "jit.py", _ZOO / "core" / "call.py"


@dataclasses.dataclass(frozen=True)
class Site:
    """The line of the user's code that an equation comes from, and the pass that it is in."""

    source: str = ""
    phase: str = ""  # "backward", or "recomputed" for what `jax.checkpoint` runs again


@dataclasses.dataclass(eq=False)
class Part:
    """Equations that are compiled together. It has the fields of a jaxpr, and can be walked as one.

    Attributes:
        opens: Whether it is one call, loop or branch, whose inside is cut into parts in its turn.
        bytes: Its operands and its results, once each.
    """

    site: Site
    names: list[str]
    eqns: list[Any]
    opens: bool = False
    invars: Sequence[Any] = ()
    outvars: Sequence[Any] = ()
    constvars: Sequence[Any] = ()
    bytes: int = 0

    @property
    def name(self) -> str:
        names = list(dict.fromkeys(self.names))
        listed = ", ".join(names[:_NAMES_LISTED]) + (", …" if len(names) > _NAMES_LISTED else "")
        return f"{listed} ({self.site.phase})" if self.site.phase else listed

    @functools.cached_property
    def is_kernel(self) -> bool:
        return any(_kernels(equation) for equation in self.eqns)

    @functools.cached_property
    def is_scalar(self) -> bool:
        """Whether it only keeps a counter or the like."""
        return not any(getattr(v.aval, "shape", ()) for e in self.eqns for v in (*e.invars, *e.outvars))

    @property
    def plain_flops(self) -> int:
        """The arithmetic outside its kernels."""
        return sum(map(_plain_flops, self.eqns))

    @functools.cached_property
    def program(self) -> Hashable:
        """Equal for parts that compute the same, such as those of two layers, so that they compile once."""
        numbers: dict[Any, int] = {}

        def atom(x: Any) -> Hashable:
            if isinstance(x, Literal):
                return x.aval, id(x.val) if np.ndim(x.val) else np.asarray(x.val).tobytes()
            return x.aval, numbers.setdefault(x, len(numbers))

        body = [(e.primitive, *e.params.items(), *map(atom, (*e.invars, *e.outvars))) for e in self.eqns]
        return *body, tuple(map(atom, self.invars)), tuple(map(atom, self.outvars))


def cut(jaxpr: Any, outer: Site) -> list[Part]:
    """The parts of a jaxpr, in running order. `outer` is the site of the call or loop that holds it."""
    # A mutable array cannot leave the program that made it.
    mutates = any(isinstance(v.aval, jax.ref.AbstractRef) for e in jaxpr.eqns for v in e.outvars)
    needed_whole = {*_variables(jaxpr.outvars), *(v for e in jaxpr.eqns if _opens(e) for v in _reads(e))}
    views: dict[Any, Any] = {}
    parts: list[Part] = []
    may_grow = False
    for equation in jaxpr.eqns:
        if equation.primitive.name in _VIEWS and needed_whole.isdisjoint(equation.outvars):
            views |= dict.fromkeys(equation.outvars, equation)
            continue
        site, callee = _origin(equation, outer)
        opens = _opens(equation) and not mutates
        alone = opens or any(e.primitive.name.startswith(_COSTLY) for e in _nested(equation))
        if not (parts and (mutates or (may_grow and not alone and parts[-1].site == site))):
            parts.append(Part(site, [], [], opens))
        parts[-1].names.append(_name(equation, callee))
        parts[-1].eqns.append(equation)
        may_grow = not alone

    wanted = set(_variables(jaxpr.outvars))
    for part in reversed(parts):
        _connect(part, views, wanted)
        wanted.update(part.invars)
    return parts


def _connect(part: Part, views: dict[Any, Any], wanted: set[Any]) -> None:
    """Give a part the views that it uses, its operands, the results that are wanted, and its bytes."""
    own, made = part.eqns, {v for e in part.eqns for v in e.outvars}
    ordered: dict[int, Any] = {}
    operands: dict[Any, None] = {}  # a set that keeps its order

    def add(equation: Any) -> None:
        for v in _reads(equation):
            if v in views:
                add(views[v])
            elif v not in made:
                operands[v] = None
        ordered[id(equation)] = equation

    def in_memory(v: Any) -> int:
        """A broadcast reads only its source, and a slice only itself."""
        if v in views:
            return min(_bytes(v), sum(map(in_memory, _reads(views[v]))))
        return 0 if v in made else _bytes(v)

    read: dict[Any, int] = {}
    for equation in own:
        add(equation)
        # A lookup reads as much of its table as it returns.
        looks_up = not _kernels(equation) and any(e.primitive.name in _LOOKUPS for e in _nested(equation))
        for v in _reads(equation):
            size = min(in_memory(v), sum(map(_bytes, equation.outvars))) if looks_up else in_memory(v)
            read[v] = max(read.get(v, 0), size)
    part.eqns, part.invars = list(ordered.values()), list(operands)
    part.outvars = [v for e in own for v in e.outvars if v in wanted]
    part.bytes = sum(read.values()) + sum(map(_bytes, part.outvars))


def _opens(equation: Any) -> bool:
    name = equation.primitive.name
    if name == "while":  # under `vmap` each element may stop at a trip of its own
        return not equation.params["cond_jaxpr"].outvars[0].aval.shape
    if name not in CALLS:
        return name in ("scan", "cond")
    file = _defined_in(equation)
    return file not in (_OPERATOR, _KERNEL) and (not file.is_relative_to(_JAX) or bool(_kernels(equation)))


def _origin(equation: Any, outer: Site) -> tuple[Site, str]:
    """An equation's site, and the library function that was called there, if it has a public name."""
    scopes = str(equation.source_info.name_stack)
    phase = "backward" if "transpose(" in scopes else outer.phase
    phase = "recomputed" if "rematted_computation" in scopes else phase
    callee, traceback = "", equation.source_info.traceback
    for frame in traceback.frames if traceback else ():  # the innermost first
        if _is_users(frame.file_name):
            file, function = Path(frame.file_name), frame.function_name.rpartition("<locals>.")[2]
            is_cell = file.parent.name.startswith("ipykernel_")  # its file's name is a random number
            line = f"line {frame.line_num}" if is_cell else f"{file.name}:{frame.line_num}"
            return Site(f"{line} in {function}", phase), callee
        name = frame.function_name
        callee = name if name.isidentifier() and not name.startswith("_") else ""
    return Site(outer.source, phase), ""


@functools.cache
def _is_users(file: str) -> bool:
    path = Path(file)
    return not (path.is_relative_to(_JAX) or path.is_relative_to(_ZOO) or path.parent == _STANDARD_LIBRARY)


def _name(equation: Any, callee: str) -> str:
    name = equation.primitive.name
    if name in CALLS:
        name = equation.params.get("name") or opened(inner_jaxprs(equation)[0]).debug_info.func_name
        if _defined_in(equation) == _OPERATOR:
            return (callee or name[1:]) if name.startswith("_") else name
    kernels = ", ".join(dict.fromkeys(Kernel(params).name for params in _kernels(equation)))
    if name == "shard_map":
        return f"shard_map with {kernels}" if kernels else name
    return kernels or callee or name.lstrip("_")


def _defined_in(call: Any) -> Path:
    return Path(opened(inner_jaxprs(call)[0]).debug_info.func_filename or "")


def _nested(equation: Any) -> Iterator[Any]:
    yield equation
    for jaxpr in inner_jaxprs(equation):
        yield from equations(opened(jaxpr))


def _kernels(equation: Any) -> list[dict[str, Any]]:
    return [e.params for e in _nested(equation) if e.primitive.name == "pallas_call"]


def _plain_flops(equation: Any) -> int:
    if equation.primitive.name == "pallas_call":
        return 0
    inside = [sum(map(_plain_flops, jaxpr.eqns)) for jaxpr in inner_jaxprs(equation)]
    return flops_of(equation) + max(inside, default=0) * equation.params.get("length", 1)


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _reads(equation: Any) -> list[Any]:
    return _variables(equation.invars)


def _bytes(variable: Any) -> int:
    return variable.aval.size * variable.aval.dtype.itemsize if hasattr(variable.aval, "dtype") else 0
