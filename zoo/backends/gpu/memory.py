"""Loads and stores: from a ref to an offset for each element, with a mask for those that do not exist."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from zoo.backends.gpu.builder import Builder, padded
from zoo.backends.operations import Block, Body, Op, Value
from zoo.backends.recorder import INT32, INT64

# An index along each axis, and the conditions under which it may be used.
Place = tuple[list[Value], list[Value]]


@dataclasses.dataclass(frozen=True)
class View:
    """A part of an array. `locate` turns an index into the view into one into the array.

    A view `is_fixed` if, from one step of a loop to another, it stays put or moves clear of itself.
    """

    array: Value
    shape: tuple[int, ...]
    locate: Callable[[list[Value]], Place]
    name: str
    is_fixed: bool = False


class Memory:
    """`changing` has the arrays that the kernel stores to. A load from any other can be moved or repeated."""

    def __init__(self, code: Builder, changing: set[Value]) -> None:
        self.code, self.changing = code, changing

    def whole(self, array: Value, *first: Value) -> View:
        """An array, or what is left of it once its `first` axes are indexed."""
        return View(array, array.shape[len(first) :], lambda index: ([*first, *index], []), array.name, True)

    def block(self, array: Value, block: Block, starts: Sequence[Value]) -> View:
        """A block that would lie outside its array is moved back, as on a CPU."""
        code = self.code
        corner = [
            code.call("sub", code.clamp(start, 0, block.last_start(axis)), block.margins[axis][0])
            for axis, start in enumerate(starts)
        ]
        sizes = [None if axis in block.squeezed else size for axis, size in enumerate(block.shape)]
        view = self.window(self.whole(array), corner, sizes, [1] * len(sizes), slides=False)
        is_fixed = all(
            size == 1
            or x.constant is not None
            or ((op := code.made_by(x, "mul")) and op.inputs[1].constant == size)
            for x, size in zip(starts, block.shape, strict=True)
        )
        return dataclasses.replace(view, name=block.ref.name, is_fixed=is_fixed)

    def window(
        self,
        view: View,
        starts: Sequence[Value],
        sizes: Sequence[int | None],
        steps: Sequence[int],
        *,
        slides: bool,
    ) -> View:
        """As `Recorder.window`."""
        code = self.code

        def locate(index: list[Value]) -> Place:
            own, outer, conditions = iter(index), [], []
            for start, size, step, whole in zip(starts, sizes, steps, view.shape, strict=True):
                if slides:
                    reach = step * ((size or 1) - 1)
                    start = code.clamp(start, max(-reach, 0), whole - 1 - max(reach, 0))
                if size is not None:
                    start = code.call(
                        "add", start, code.convert(code.call("mul", next(own), step), start.dtype)
                    )
                if not slides:
                    conditions += [code.call("ge", start, 0), code.call("lt", start, whole)]
                outer.append(start)
            outer, others = view.locate(outer)
            return outer, conditions + others

        return View(view.array, tuple(size for size in sizes if size is not None), locate, view.name)

    def reshaped(self, view: View, shape: tuple[int, ...]) -> View:
        """Axes at the end that the two shapes share keep their indices, so that loads stay contiguous."""
        code, shared = self.code, 0
        while shared < min(len(shape), len(view.shape)) and shape[-1 - shared] == view.shape[-1 - shared]:
            shared += 1
        new, old = shape[: len(shape) - shared], view.shape[: len(view.shape) - shared]

        def locate(index: list[Value]) -> Place:
            number = self._offsets(index[: len(new)], new, "position")
            return view.locate([*unravel(code, number, old), *index[len(new) :]])

        return View(view.array, shape, locate, view.name)

    def _offsets(self, index: Sequence[Value], shape: Sequence[int], name: str) -> Value:
        """In 64 bits only where an array needs them, because a GPU's integers have 32."""
        code, dtype = self.code, INT32 if math.prod(shape) < 2**31 else INT64
        terms = [
            code.call("mul", code.convert(i, dtype), math.prod(shape[n + 1 :])) for n, i in enumerate(index)
        ]
        total = code.constant(0, dtype)
        for term in sorted(terms, key=lambda x: len(x.shape)):
            total = code.suggest(code.call("add", total, code.suggest(term, name)), name)
        return total

    def _address(self, view: View, mask: Value | None, x: Value) -> tuple[Value, Value]:
        code, lanes = self.code, padded(view.shape)
        own = [code.lanes(lanes, axis) for axis in range(len(lanes))]
        index, conditions = view.locate(own)
        stem = view.name.removesuffix("_ref")
        for i in index:
            if i.shape:
                code.label(i, f"{stem}_{_index_name(i.shape)}")
        conditions += [code.call("lt", i, size) for i, size in zip(own, view.shape, strict=True)]
        mask = code.all_of([*conditions, mask] if mask else conditions)
        offsets = self._offsets(index, view.array.shape, f"{stem}_offsets")
        return code.spread(offsets, lanes if offsets.shape or mask.shape or x.shape else ()), mask

    def load(self, view: View, mask: Value | None = None, other: Value | None = None) -> Value:
        """What lies beyond an edge reads as 0."""
        code, array = self.code, view.array
        other = other or code.constant(0, array.dtype)
        offsets, mask = self._address(view, mask, other)
        inputs = [array, offsets, mask, other]
        if array in self.changing:
            (result,) = code.emit(Op("load", inputs, [Value(offsets.shape, array.dtype)]))
        else:
            result = code.pure("load", inputs, offsets.shape, array.dtype)
        return code.label(result, view.name)

    def store(self, view: View, x: Value, mask: Value | None = None) -> None:
        offsets, mask = self._address(view, mask, x)
        self.code.emit(Op("store", [view.array, offsets, mask, x], [], {"is_fixed": view.is_fixed}))


def _index_name(shape: tuple[int, ...]) -> str:
    long_axes = [axis - len(shape) for axis, size in enumerate(shape) if size > 1]
    return (
        "indices" if len(shape) == 1 or long_axes not in ([-1], [-2]) else ["rows", "columns"][long_axes[0]]
    )


def unravel(code: Builder, number: Value, shape: Sequence[int]) -> list[Value]:
    """The index of the element with this number. The last axis moves fastest."""
    return [
        code.call("rem", code.call("div", number, math.prod(shape[axis + 1 :])), size)
        for axis, size in enumerate(shape)
    ]


def add_barriers(body: Body, pending: frozenset[Op] = frozenset()) -> frozenset[Op]:
    """Make a program's threads wait for each other between two uses of an array, if either is a store.

    Triton shares a tile out among the threads as it likes, so one may load what another has stored.
    `pending` has the loads and stores since the last barrier, and so has the result.
    """
    ops = []
    for op in body.ops:
        if op.name in ("load", "store"):
            # A store that comes back to the very same addresses gives each one to the same thread again.
            others = pending - {op} if op.params.get("is_fixed") else pending
            earlier = {other.name for other in others if other.inputs[0] is op.inputs[0]}
            if "store" in earlier or (earlier and op.name == "store"):
                ops.append(Op("barrier", [], []))
                pending = frozenset()
            pending |= {op}
        elif op.name == "barrier":
            pending = frozenset()
        elif op.name == "cond":
            pending = frozenset().union(*(add_barriers(branch, pending) for branch in op.bodies))
        elif op.bodies:
            for _ in range(2):  # the second time, a step follows the one before
                pending |= add_barriers(op.bodies[0], pending)
        ops.append(op)
    body.ops = ops
    return pending
