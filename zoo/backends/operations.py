"""A kernel as a short list of operations on whole tiles: what `flatten.py` makes, and the later passes read.

A jaxpr has about a hundred primitives, calls within calls, and several ways to touch memory. Here there are
the elementwise functions, and these:

| operation | inputs | what it does |
|---|---|---|
| `iota`, `broadcast`, `transpose`, `reshape` | a tile | as in `jax.lax` |
| `window` | a tile or a ref, and a start for each axis | a slice (see `Recorder.window`), a ref if of a ref |
| `reduce`, `cumulate` | a tile | a total or running totals, with the operation `params["how"]` |
| `dot` | [..., m, k] and [..., k, n] | a matrix product, with JAX's `params["precision"]` |
| `allocate` | | a new ref |
| `load`, `store` | a ref, and for `store` a tile | moves a whole ref |
| `masked_load`, `masked_store` | a ref, a tile, a mask | the same, where the mask is true |
| `cond` | a number | runs the body with that number |
| `while` | the first values of the carries | runs the second body for as long as the first gives true |

A body may use any value that was made before it, so a ref is the same `Value` wherever it appears.
"""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
ARITHMETIC = {"add", "sub", "mul", "div", "rem", "max", "min", "neg", "abs", "floor", "ceil", "round", "sqrt"}
BITWISE = {"and", "or", "xor", "not", "population_count", "clz"}
SHIFTS = {"shift_left", "shift_right_logical", "shift_right_arithmetic"}
MATHS = {
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "pow", "cbrt", "atan2"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
}
ELEMENTWISE = COMPARISONS | ARITHMETIC | BITWISE | SHIFTS | MATHS | {"where", "convert", "bitcast"}
ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}  # what arithmetic means for them
LOADS, STORES = {"load", "masked_load"}, {"store", "masked_store"}


@dataclasses.dataclass(eq=False)
class Value:
    """A tile, a scalar or a ref. A ref's `root` is the ref that it is a window on, or else itself."""

    shape: tuple[int, ...]
    dtype: np.dtype
    name: str = ""
    constant: Any = None
    root: "Value | None" = dataclasses.field(default=None, repr=False)


def identifier(name: str | None) -> str:
    """A name that is fit for source code. JAX calls the members of `*refs` `refs[0]` and so on."""
    return re.sub(r"\W+", "_", name or "", flags=re.ASCII).strip("_") or "ref"


def new_ref(shape: tuple[int, ...], dtype: np.dtype, name: str) -> Value:
    ref = Value(shape, dtype, name)
    ref.root = ref
    return ref


def constant(number: Any, dtype: Any) -> Value:
    return Value((), np.dtype(dtype), constant=np.asarray(number).astype(dtype)[()])


@dataclasses.dataclass(eq=False)
class Op:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    bodies: list["Body"] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def uses(self) -> list[Value]:
        """The inputs, and every value that the bodies use."""
        return list(dict.fromkeys([*self.inputs, *(value for body in self.bodies for value in body.uses)]))

    @functools.cached_property
    def writes(self) -> list[Value]:
        """The roots of the refs that this operation, or any inside it, stores to."""
        own = [self.inputs[0].root or self.inputs[0]] if self.name in STORES else []
        return own + [root for body in self.bodies for op in body.ops for root in op.writes]


@dataclasses.dataclass(eq=False)
class Body:
    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]

    @property
    def uses(self) -> list[Value]:
        return [*(value for op in self.ops for value in op.uses), *self.outputs]

    def walk(self) -> Iterator[Op]:
        """Every operation, inside loops and branches too."""
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.walk()


def pruned(body: Body) -> Body:
    """Without the operations that store nothing and whose results nobody uses."""
    needed, kept = set(body.outputs), []
    for op in reversed(body.ops):
        if op.writes or needed.intersection(op.outputs):
            kept.append(Op(op.name, op.inputs, op.outputs, op.params, [pruned(b) for b in op.bodies]))
            needed.update(kept[-1].uses)
    return Body(body.inputs, kept[::-1], body.outputs)


@dataclasses.dataclass(eq=False)
class Block:
    """How the kernel sees one array: a BlockSpec.

    Attributes:
        ref: What the body calls the block.
        array_shape: The shape of the whole array.
        shape: The block's shape, with 1 on the `squeezed` axes, which the ref lacks.
        margins: For each axis, how far a block may hang over the start and the end of the array.
        starts: The index map. It gives the block's first element, counted from the start of the margin.
        is_fetched: False for `pl.ANY`, where the ref is the array itself and not a copy of a part.
    """

    ref: Value
    array_shape: tuple[int, ...]
    shape: tuple[int, ...]
    squeezed: tuple[int, ...]
    margins: list[tuple[int, int]]
    starts: Body
    is_fetched: bool

    def last_start(self, axis: int) -> int:
        """A block that would start later than this is moved back."""
        return self.array_shape[axis] + sum(self.margins[axis]) - self.shape[axis]


@dataclasses.dataclass(eq=False)
class Program:
    """A whole launch.

    Attributes:
        grid: The size of each axis, which is a constant unless it is traced.
        ids: The position along each axis.
        scalars: Refs to the prefetched scalars.
        aliases: From an output to the input whose memory it takes over.
        declared: For each axis, whether `dimension_semantics` calls it parallel.
        mapped: The axes that `vmap` has added.
    """

    name: str
    grid: list[Value]
    ids: list[Value]
    scalars: list[Value]
    inputs: list[Block]
    outputs: list[Block]
    scratch: list[Value]
    aliases: dict[Block, Block]
    declared: list[bool]
    mapped: tuple[int, ...]
    body: Body

    @functools.cached_property
    def written(self) -> set[Value]:
        """The refs that the body stores to."""
        return {root for op in self.body.ops for root in op.writes}

    def depth(self, block: Block, loops: Sequence[int]) -> int:
        """Inside how many of the loops over these axes a block moves. It stays put in the others."""
        uses = set(block.starts.uses)
        if uses & self.written:
            return len(loops)
        return max((n + 1 for n, axis in enumerate(loops) if self.ids[axis] in uses), default=0)

    @functools.cached_property
    def touched(self) -> set[Value | None]:
        """The refs that the body loads from or stores to."""
        return {op.inputs[0].root for op in self.body.walk() if op.name in LOADS | STORES}
