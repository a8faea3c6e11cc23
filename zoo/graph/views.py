"""Follow axes through a graph, as the letters of an einsum do.

`q @ k.T` and `einsum("bqhd,bkhd->bhqk")` leave different transposes behind, and `vmap` adds more. A pattern
should not care. So it gives each axis of its result an identity, and carries those back to its inputs.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo.graph.constants import number
from zoo.graph.nodes import ELEMENTWISE, MOVES, Node

Values = Mapping[Node, Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Label:
    """Names one axis of a computation wherever it stands, as a letter of an einsum does."""

    size: int


Groups = Sequence[Sequence[Label]]


@dataclasses.dataclass(frozen=True)
class View:
    """A node, and the label of each of its axes. An axis of length 1 has none."""

    node: Node
    labels: tuple[Label | None, ...]

    @staticmethod
    def of(node: Node) -> "View":
        return View(node, tuple(None if size == 1 else Label(size) for size in node.shape))

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def axes(self) -> list[Label]:
        return [axis for axis in self.labels if axis]

    @property
    def is_move(self) -> bool:
        """Whether it only reorders or repeats its input. A reshape that splits or joins axes does more."""
        if self.op != "reshape":
            return self.op in MOVES
        before = [size for size in self.node.inputs[0].shape if size != 1]
        return before == [axis.size for axis in self.axes] and self.node.params["dimensions"] is None

    @property
    def bare(self) -> "View":
        """The same values before any transposes and any casts to float32 that lost nothing."""
        view = View(self.node.plain, self.labels)
        node = view.node
        is_widened = node.is_cast and node.inputs[0].dtype.itemsize == 2 and node.dtype == jnp.float32
        return view.operand().bare if is_widened or view.op == "transpose" else view

    def operand(self, n: int = 0) -> "View":
        """An input of a move or of an elementwise operation."""
        x, params = self.node.inputs[n], self.node.params
        labels: Sequence[Label | None] = self.labels
        if self.op == "transpose":
            labels = [self.labels[d] for d in np.argsort(params["permutation"])]
        elif self.op == "broadcast_in_dim":
            labels = [self.labels[d] for d in params["broadcast_dimensions"]]
        elif self.op in ("reshape", "squeeze"):
            axes = iter(self.axes)
            labels = [None if size == 1 else next(axes) for size in x.shape]
        return View(
            x.plain, tuple(None if size == 1 else a for size, a in zip(x.shape, labels, strict=False))
        )

    def either_way(self) -> list[tuple["View", "View"]]:
        """The two operands of a sum or a product, in both orders."""
        return [(self.operand(0), self.operand(1)), (self.operand(1), self.operand(0))]

    def peeled(self, *, casts: bool = False) -> "View":
        """What is left without the moves on top, the choices that are already made, and perhaps the casts."""
        view = View(self.node.plain, self.labels)
        while True:
            if view.is_move or (casts and view.node.is_cast):
                view = view.operand()
            elif view.op == "select_n" and (choice := number(view.node.inputs[0])) is not None:
                view = view.operand(1 + int(choice))
            else:
                return view

    def factors(self) -> tuple["View", "View", list[Label]]:
        """The two operands of a `dot_general`, and the axes that it sums over."""
        summed_dims, batch_dims = self.node.params["dimension_numbers"]
        shape = self.node.inputs[0].shape
        summed = [None if shape[d] == 1 else Label(shape[d]) for d in summed_dims[0]]
        free = iter(self.labels[len(batch_dims[0]) :])  # the result is [*batch, *left's own, *right's own]
        views = []
        for x, batch, over in zip(self.node.inputs, batch_dims, summed_dims, strict=True):
            shared = dict(zip(batch, self.labels, strict=False)) | dict(zip(over, summed, strict=True))
            views.append(
                View(x, tuple(shared[d] if d in shared else next(free) for d in range(len(x.shape))))
            )
        return views[0], views[1], [axis for axis in summed if axis]

    def reduction(self, op: str, whole: "View") -> tuple["View", list[Label]] | None:
        """If this is `op` along the axes of `whole` that it lacks: the array that it reduces, and those."""
        view = self.peeled(casts=True)
        if view.op != op:
            return None
        (x,), dims = view.node.inputs, view.node.params["axes"]
        axes = [axis for axis in whole.axes if axis not in view.axes]
        if [x.shape[d] for d in sorted(dims) if x.shape[d] != 1] != [axis.size for axis in axes]:
            return None
        kept, reduced = iter(view.labels), iter(axes)
        labels = (
            next(kept) if d not in dims else None if n == 1 else next(reduced) for d, n in enumerate(x.shape)
        )
        return View(x, tuple(labels)).bare, axes

    def arranged(self, values: Values, groups: Groups) -> Array:
        """Its value with one axis for each group of labels, of length 1 if it has none of them."""
        order = [axis for group in groups for axis in group]
        x = jnp.reshape(values[self.node], [axis.size for axis in self.axes])
        x = x.transpose([self.axes.index(axis) for axis in order if axis in self.axes])
        x = x.reshape([axis.size if axis in self.axes else 1 for axis in order])
        sizes = [[a.size if set(group) & set(self.axes) else 1 for a in group] for group in groups]
        x = jnp.broadcast_to(x, [size for group in sizes for size in group])
        return x.reshape([math.prod(group) for group in sizes])

    def restored(self, x: Array, groups: Groups) -> Array:
        """An array with one axis for each group of labels, laid out as this node is."""
        order = [axis for group in groups for axis in group]
        x = x.reshape([axis.size for axis in order]).transpose([order.index(axis) for axis in self.axes])
        return x.reshape(self.node.shape)


_ON_A_TRAIL = ELEMENTWISE | MOVES | {"custom_jvp_call", "custom_vjp_call", "reduce_precision", "round"}


def trails(start: Node, is_goal: Callable[[Node], bool], longest: int = 24) -> Iterator[list[Node]]:
    """The ways back from a node to a goal, through steps that keep the number of elements."""
    seen, stack = set(), [[start.plain]]
    while stack:
        *_, node = trail = stack.pop()
        if is_goal(node):
            yield trail
        elif node.op in _ON_A_TRAIL and len(trail) < longest and node not in seen:
            seen.add(node)
            stack += [[*trail, x.plain] for x in reversed(node.inputs) if x.is_float and x.size == node.size]
