"""From a kernel's operations to loops. This pass decides which values are stored, and fuses all others.

A lazy tile is stored if it is costly and would otherwise be computed more than once, if it reads memory that
is about to change, or if it is a reduction or a product, which have loops of their own. So is one whose
layout is in the way, as for a reshape that merges axes.
"""

import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from zoo.backends.cpu import edges, tiles
from zoo.backends.cpu.expressions import BOOL, Buffer, Expression, call, constant, position
from zoo.backends.cpu.loops import Builder, While
from zoo.backends.cpu.products import Product, can_stay_lazy
from zoo.backends.cpu.reductions import cumulate, reduce
from zoo.backends.cpu.tiles import Deferred, Stored, Tile
from zoo.backends.operations import ELEMENTWISE, Body, Op, Value

_CHEAP = 3  # a tile that costs no more is computed again wherever it is needed
_LONGEST_CHAIN = 64  # and one that costs more is stored, so that no expression grows without limit


class Scope:
    """Writes the loops of one body. `tiles` holds the values that are still needed, its own first."""

    def __init__(self, code: Builder, outer: Any) -> None:
        self.code = code
        self.tiles: ChainMap[Value, Any] = ChainMap({}, outer)

    def run(self, body: Body, destinations: Sequence[Stored] = ()) -> list[Tile]:
        """Gives the body's outputs, or stores them in `destinations`."""
        loops, last_use = _loops_that_use(body), {value: op for op in body.ops for value in op.uses}
        own, inlined = self.tiles.maps[0], _inlined_scalars(body)
        for op in body.ops:
            ending = [value for value in op.uses if last_use[value] is op and value not in body.outputs]
            for value, tile in zip(op.outputs, self._apply(op, ending), strict=True):
                self.define(value, tile, is_lazy=value in inlined)
                is_shared = len(loops[value]) > 1
                if tile.cost > _LONGEST_CHAIN or (
                    is_shared and (tile.cost > _CHEAP or isinstance(tile, Deferred))
                ):
                    self._store_now(value)
            for value in ending:
                own.pop(value, None)
        for n, (value, destination) in enumerate(zip(body.outputs, destinations, strict=False)):
            self._assign(destination, value, [] if value in body.outputs[n + 1 :] else [value])
        return [] if destinations else [self[value] for value in body.outputs]

    def define(self, value: Value, tile: Tile, *, is_lazy: bool = False) -> None:
        """A scalar is computed on the spot, unless it `is_lazy`."""
        if not value.shape and value.root is None and not is_lazy:
            tile = tiles.uniform((), self.code.let(value.name, tile.at(())))
        self.tiles[value] = tile

    def __getitem__(self, value: Value) -> Any:
        """A tile whose elements can be used. For a product, that means writing its loops now."""
        return self._store_now(value) if isinstance(self._lazy(value), Deferred) else self._lazy(value)

    def _lazy(self, value: Value) -> Any:
        return (
            self.tiles[value]
            if value.constant is None
            else tiles.uniform((), constant(value.constant, value.dtype))
        )

    def _store_now(self, value: Value) -> Stored:
        tile = self.tiles[value]
        self.tiles[value] = result = Stored(self.code.allocate(value.name, tile.shape, tile.dtype))
        self._write(tile, result)
        return result

    def _write(self, tile: Tile, destination: Stored) -> None:
        if isinstance(tile, Deferred):
            tile.store(self.code, destination)
        else:
            tiles.copy(self.code, tile, destination)

    def _before_changing(self, memories: Iterable[Buffer], ending: Sequence[Value] = ()) -> None:
        """Store the values that are needed later and would see the change."""
        changing = set(memories)
        for value, tile in list(self.tiles.maps[0].items()):
            if value.root is None and value not in ending and any(m in changing for m, _ in tile.reads):
                self._store_now(value)

    def _assign(self, destination: Stored, value: Value, ending: Sequence[Value]) -> None:
        memory = destination.buffer.memory
        self._before_changing([memory], ending)
        # `x_ref[...] += 1` can be done in place, but `x_ref[...] = x_ref[...].T` cannot.
        if any(m is memory and place != destination.place for m, place in self._lazy(value).reads):
            self._store_now(value)
        self._write(self._lazy(value), destination)
        if value in ending:
            self.tiles.maps[0].pop(value, None)

    def _apply(self, op: Op, ending: Sequence[Value]) -> Sequence[Tile]:
        if op.name == "store":
            self._assign(self[op.inputs[0]], op.inputs[1], ending)
            return []
        if op.name in ("masked_load", "masked_store"):
            return self._masked(op)
        if op.bodies:
            self._before_changing(self.tiles[root].buffer.memory for root in op.writes if root in self.tiles)
            for value in op.uses:
                tile = self.tiles.get(value)
                is_repeated = op.name == "while" and value not in op.inputs
                if (
                    tile
                    and value.root is None
                    and (isinstance(tile, Deferred) or (is_repeated and tile.cost > _CHEAP))
                ):
                    self._store_now(value)
            return self._cond(op) if op.name == "cond" else self._while(op)
        return [self._elementwise(op) if op.name in ELEMENTWISE else self._tile(op)]

    def _elementwise(self, op: Op) -> Tile:
        (result,) = op.outputs
        if op.name == "add" and op.inputs[0] is not op.inputs[1]:
            for first, second in (op.inputs, op.inputs[::-1]):
                product = self._lazy(second)
                if isinstance(product, Product) and not product.addend and product.shape == result.shape:
                    return Product(product.a, product.b, self._broadcast(first, result.shape))
        if len({self[value].fast_axis for value in op.inputs if value.shape == result.shape} - {None}) > 1:
            for value in op.inputs:  # as in x + x.T. Lay them all out alike.
                if value.shape == result.shape and self[value].fast_axis not in (None, len(value.shape) - 1):
                    self._store_now(value)
        return tiles.elementwise(op.name, [self._broadcast(x, result.shape) for x in op.inputs], result.dtype)

    def _broadcast(self, value: Value, shape: tuple[int, ...], axes: Sequence[int] | None = None) -> Tile:
        if value.shape == shape:
            return self[value]
        repeats = math.prod(shape) // max(math.prod(value.shape), 1)
        is_costly = repeats > 1 and self[value].cost > (_CHEAP if repeats == 2 else 0)
        tile = self._store_now(value) if is_costly else self[value]
        return tiles.broadcast(tile, shape, axes or range(len(shape) - len(value.shape), len(shape)))

    def _tile(self, op: Op) -> Tile:
        code, params, (result,) = self.code, op.params, op.outputs
        match op.name:
            case "iota":
                return Tile(result.shape, result.dtype, lambda i: position(i[params["axis"]], result.dtype))
            case "allocate":
                return Stored(code.allocate(result.name, result.shape, result.dtype))
            case "broadcast":
                return self._broadcast(op.inputs[0], result.shape, params["axes"])
            case "reshape" if isinstance(self._lazy(op.inputs[0]), Product) and math.prod(result.shape) > 1:
                return tiles.Reshaped(self._lazy(op.inputs[0]), result.shape)
            case "dot" if can_stay_lazy(*map(self._lazy, op.inputs)):
                return Product(self[op.inputs[0]], self._lazy(op.inputs[1]))
        x, *others = (self[value] for value in op.inputs)
        match op.name:
            case "load":
                return x
            case "transpose":
                return tiles.transpose(x, params["order"])
            case "reshape":
                return tiles.reshape(code, x, result.shape, op.inputs[0].name)
            case "window":
                return self._window(x, [start.at(()) for start in others], **params)
            case "reduce":
                return reduce(code, params["how"], x, params["axes"])
            case "cumulate":
                return cumulate(code, params["how"], x, params["axis"], params["reverse"])
        return Product(x, *others)

    def _window(self, x: Tile, starts: list[Expression], sizes: Any, steps: Any, slides: bool) -> Tile:
        firsts = []
        for start, size, step, whole in zip(starts, sizes, steps, x.shape, strict=True):
            reach = ((size or 1) - 1) * step
            limits = (max(-reach, 0), max(whole - 1 - max(reach, 0), 0)) if slides else (-(2**31), 2**31)
            firsts.append(self.code.clamp("start", start, *limits))
        return tiles.window(x, firsts, sizes, steps)

    def _masked(self, op: Op) -> list[Tile]:
        window, values, mask = (self[x] for x in op.inputs)
        if op.name == "masked_load":
            (loaded,) = self._buffers(op.outputs)
            edges.fetch(self.code, window, loaded)
            return [tiles.elementwise("where", [mask, loaded, values], loaded.dtype)]
        self._before_changing([window.buffer.memory])
        values, mask = (tiles.computed(self.code, tile, "masked") for tile in (values, mask))
        edges.write_where(self.code, mask, values, window)
        return []

    def _buffers(self, values: Sequence[Value]) -> list[Stored]:
        return [Stored(self.code.allocate(x.name, x.shape, x.dtype)) for x in values]

    def _cond(self, op: Op) -> list[Stored]:
        results, which, last = self._buffers(op.outputs), self[op.inputs[0]].at(()), len(op.bodies) - 1
        for n, body in enumerate(op.bodies):
            test = "le" if n == 0 else "ge" if n == last else "eq"
            is_chosen = call(test, which, constant(n, which.dtype)) if last else constant(True, BOOL)
            for _ in self.code.when(is_chosen):
                Scope(self.code, self.tiles).run(body, results)
        return results

    def _while(self, op: Op) -> list[Stored]:
        carries = self._buffers(op.outputs)
        for value, carry in zip(op.inputs, carries, strict=True):
            self._write(self._lazy(value), carry)

        def run(body: Body, destinations: Sequence[Stored]) -> list[Tile]:
            scope, used = Scope(self.code, self.tiles), set(body.uses)
            for value, carry in zip(body.inputs, carries, strict=True):
                if value in used:
                    scope.define(value, carry)
            return scope.run(body, destinations)

        with self.code.block() as test:
            condition = self.code.let("goes_on", run(op.bodies[0], ())[0].at(()))
        with self.code.block() as step:
            run(op.bodies[1], carries)
        self.code.emit(While(test, condition, step))
        return carries


def _inlined_scalars(body: Body) -> set[Value]:
    """Those whose one use is to compute another scalar, or to choose a branch. They need no name."""
    uses = Counter(
        [
            *(x for op in body.ops for x in [*op.inputs, *(x for b in op.bodies for x in b.uses)]),
            *body.outputs,
        ]
    )
    users = [
        op for op in body.ops if op.name == "cond" or (op.name in ELEMENTWISE and not op.outputs[0].shape)
    ]
    return {x for x in [*(x for op in users for x in op.inputs), *body.outputs] if uses[x] == 1}


def _loops_that_use(body: Body) -> dict[Value, set[frozenset[Any]]]:
    """For each use of a value, the operations in whose loops it ends up. Elementwise ones have no loops."""
    loops: dict[Value, set[frozenset[Any]]] = defaultdict(set)
    for n, value in enumerate(body.outputs):
        loops[value].add(frozenset([n]))
    for op in reversed(body.ops):
        ends = frozenset().union(*loops[op.outputs[0]]) if op.name in ELEMENTWISE else frozenset([op])
        for value in op.uses:
            loops[value].add(ends)
    return loops
