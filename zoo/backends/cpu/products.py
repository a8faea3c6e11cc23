"""Loops for matrix products, in the manner of Goto and van de Geijn, as most BLAS libraries have them.

A core can do far more multiplications than loads, so each loaded number must be used many times. A small
block of sums stays in registers while it runs along k. The rows of `a` that it reads stay in the first-level
cache, and a part of `b`, *packed* into the order in which it is read, stays in the second.

With few rows, each element of `b` is used too seldom to be worth packing, and is read where it lies.
"""

import math
from collections.abc import Iterator

from jax.experimental import pallas as pl

from zoo.backends.cpu.expressions import (
    ZERO,
    Constant,
    Expression,
    Index,
    Variable,
    call,
    constant,
    resized,
    row_major,
)
from zoo.backends.cpu.loops import Assign, Builder, Comment
from zoo.backends.cpu.reductions import across_lanes
from zoo.backends.cpu.tiles import (
    Deferred,
    Joined,
    Mapping,
    Stored,
    Tile,
    Where,
    broadcast,
    computed,
    copy,
    transpose,
    uniform,
    window,
)

_DEPTH = 256  # of k at a time: a few such rows of `a` and one panel of `b` fill most of a 32 kB cache
_PACKED = 2**16  # elements of `b` at a time: half of a 512 kB cache
_FEW_ROWS = 8
_AHEAD = 384  # bytes of each run. With four runs, that is about what a core reads while memory answers once.
_CLOSE = 256  # rows of `b` that are no further apart are as good as packed


class Product(Deferred):
    """`addend + a @ b`. So `total_ref[...] += a @ b` adds straight into `total_ref`."""

    def __init__(self, a: Tile, b: Tile, addend: Tile | None = None) -> None:
        self.a, self.b, self.addend = a, b, addend
        reads = a.unordered_reads | b.unordered_reads | (addend.reads if addend else frozenset())
        super().__init__((*a.shape[:-1], b.shape[-1]), a.dtype, reads)

    def store(self, code: Builder, out: Stored) -> None:
        tiles = [self.a, self.b, self.addend or uniform(self.shape, constant(0, self.dtype)), out]
        if isinstance(self.b, Joined):
            _matrix_by_matrix(code, self.a, self.b.stack, tiles[2], out)
            return
        for batch in code.loops(self.shape[:-2]):
            a, b, addend, result = (
                window(x, (*batch, ZERO, ZERO), [*[None] * len(batch), *x.shape[-2:]]) for x in tiles
            )
            if 0 in a.shape or 0 in b.shape:
                copy(code, addend, result)
            else:
                _multiply(code, a, b, addend, result)


def _multiply(code: Builder, a: Tile, b: Tile, addend: Tile, out: Stored) -> None:
    (m, k), n, lanes = a.shape, b.shape[1], code.machine.lanes
    if n < min(m, lanes):  # too few columns for a vector: (bᵀaᵀ)ᵀ
        _multiply(code, *(transpose(x, (1, 0)) for x in (b, a, addend, out)))
    elif m > _FEW_ROWS and 0 < n % lanes <= lanes // 2 and a.fast_axis == 1 and not a.cost and k >= 8 * lanes:
        # A few columns past the last whole vector would cost as much as another. They go by themselves.
        for start, size in [(0, n - n % lanes), (n - n % lanes, n % lanes)]:
            parts = (window(x, (ZERO, Index(start)), (x.shape[0], size)) for x in (b, addend, out))
            _multiply(code, a, *parts)
    else:
        code.emit(Comment(f"a product of {m} × {k} and {k} × {n}"))
        if m > _FEW_ROWS:
            _packed(code, a, b, addend, out)
        elif b.fast_axis == 0:
            _along_k(code, a, b, addend, out)
        else:
            _row_by_row(code, a, b, addend, out)


def _add_product(code: Builder, total: Variable, x: Expression, y: Expression) -> None:
    value = call("fma", x, y, total) if total.dtype.kind == "f" else call("add", call("mul", x, y), total)
    code.emit(Assign(total, value))


def _starting_from(code: Builder, addend: Tile, out: Stored) -> Stored:
    """The output, holding the addend, so that several parts of a product can be added to it."""
    copy(code, addend, out)
    return out


def _chunks(code: Builder, k: int, most: int, addend: Tile, out: Stored) -> Iterator[tuple[Index, int, Tile]]:
    """Loop over k in parts of equal depth, with what each part's sums are to be added to."""
    if k > most:
        addend = _starting_from(code, addend, out)
    for start, depth in code.strips(k, _even(k, most, 8)):
        yield start, depth, addend


def _even(size: int, most: int, multiple: int) -> int:
    """The size of parts that are about equal."""
    count = -(-size // most)
    return -(-size // (count * multiple)) * multiple


def _block(
    code: Builder, a: Tile, steps: Iterator[tuple[Index, Expression]], addend: Tile, out: Stored
) -> None:
    """One block of sums, in registers. Each step gives a k and that row of `b`, to meet a column of `a`."""
    width, room = out.shape[1], pl.next_power_of_2(out.shape[1])
    sums = [code.variable("sum", constant(0, out.dtype), room) for _ in range(a.shape[0])]
    for k, row in steps:
        row = code.let("row", resized(row, width, room))
        for r, total in enumerate(sums):
            _add_product(code, total, a.at((Index(r), k)), row)
    for r, total in enumerate(sums):
        _put(code, out, (Index(r), ZERO.vector(width)), addend, resized(total, room, width))


def _put(code: Builder, out: Stored, index: Where, addend: Tile, total: Expression) -> None:
    x = addend.at(index)
    out.put(code, index, total if isinstance(x, Constant) and x.value == 0 else call("add", x, total))


def _packed(code: Builder, a: Tile, b: Tile, addend: Tile, out: Stored) -> None:
    (m, k), n = a.shape, b.shape[1]
    (height, vectors), lanes = code.machine.block, code.machine.lanes
    if n <= vectors // 2 * lanes:  # with so few sums, each addition would wait for the one before
        height, vectors = _even(m, 2 * height, 1), pl.cdiv(n, lanes)
    width = vectors * lanes
    # If all of `b` just about fits, the sums run to their end in registers, and `out` is touched only once.
    is_whole = k <= 3 * _DEPTH and k * n <= 1.25 * _PACKED
    most_columns = _even(n, n if is_whole else _PACKED // min(k, _DEPTH) // width * width, width)
    if a.fast_axis == 0 or (a.cost > 2 and n > most_columns):
        a = computed(code, a, "left")
    for k0, depth, base in _chunks(code, k, k if is_whole else _DEPTH, addend, out):
        for j0, columns in code.strips(n, most_columns):
            panels = _pack(code, window(b, (k0, j0), (depth, columns)), width)
            for i, rows in code.strips(m, height):
                strip = window(a, (i, k0), (rows, depth))
                if not _stays_in_cache(strip):
                    strip = computed(code, strip, "strip")
                for panel, across in _panels(code, columns, width):
                    if (panel * 16).is_within(0, depth - 2):
                        for r in range(rows):
                            code.prefetch(a.at((i + r, (k0 + panel * 16).vector(2))), i, height)
                    corner, shape = (i, j0 + panel * width), (rows, across)
                    # Unrolled code takes longer to compile, so it is only for where the time goes.
                    along = code.unrolled(depth, 4 if shape == (height, width) and m * k * n >= 2**20 else 1)
                    steps = ((step, panels.at((panel, step, ZERO.vector(across)))) for step in along)
                    _block(code, strip, steps, window(base, corner, shape), window(out, corner, shape))


def _panels(code: Builder, columns: int, width: int) -> Iterator[tuple[Index, int]]:
    """The number and the width of each panel."""
    for panel in code.loop(0, columns // width):
        yield panel, width
    if columns % width:
        yield Index(columns // width), columns % width


def _pack(code: Builder, b: Tile, width: int) -> Stored:
    """[k, n] as [panels, k, width], so that a block of sums reads one stretch of memory."""
    (depth, columns), count = b.shape, b.shape[1] // width
    if isinstance(b, Stored) and b.strides[1] == 1 and 0 < (b.strides[0] or 0) <= _CLOSE:
        return b.mapped(
            (-(-columns // width), depth, width), Mapping((ZERO, ZERO), ((1, width), (0, 1), (1, 1)))
        )
    # The spare row keeps the panels from competing for the same places in the cache.
    strides = ((depth + 1) * width, width, 1)
    panels = Stored(code.allocate("panels", (-(-columns // width), depth, width), b.dtype, strides))
    for first, number, across in [(0, count, width), (count, 1, columns % width)]:
        if number and across:
            source = b.mapped(
                (depth, number, across), Mapping((ZERO, Index(first * width)), ((0, 1), (1, width), (1, 1)))
            )
            target = window(panels, (Index(first), ZERO, ZERO), (number, depth, across))
            copy(code, source, transpose(target, (1, 0, 2)))
    return panels


def _stays_in_cache(strip: Tile) -> bool:
    """Rows that lie a multiple of 4 kB apart compete for the same few places in the cache."""
    return isinstance(strip, Stored) and strip.strides[1] in (0, 1) and bool((strip.strides[0] or 0) % 1024)


def _row_by_row(code: Builder, a: Tile, b: Tile, addend: Tile, out: Stored) -> None:
    """Few rows, and a `b` that is fast along n: sweep along a few of its rows at a time.

    `b` may be a stack of matrices, one below the other. They are read together, so that the two halves of a
    byte share a load.
    """
    stack = b if len(b.shape) == 3 else broadcast(b, (1, *b.shape), (1, 2))
    m, (count, k, n) = a.shape[0], stack.shape
    a = a if isinstance(a, Stored) else computed(code, a, "left")
    registers = code.machine.block[0] * code.machine.block[1]
    # Some registers are left for computing `b`. LLVM unpacks bytes slowly into three vectors.
    width = next((vectors for vectors in (4, 2) if vectors * m < registers), 1) * code.machine.lanes

    def steps(k0: Index, depth: int, columns: Index) -> Iterator[tuple[Index, Expression]]:
        for i in code.unrolled(depth, 2):
            rows = [stack.at((Index(part), k0 + i, columns)) for part in range(count)]
            code.prefetch(rows[0], i, depth)
            yield from [(k0 + i + part * k, code.let("row", row)) for part, row in enumerate(rows)]

    for k0, depth, base in _chunks(code, k, 16 if n > 4 * width else _DEPTH, addend, out):
        for j, across in code.strips(n, width):
            corner, shape = (ZERO, j), (m, across)
            _block(
                code,
                a,
                steps(k0, depth, j.vector(across)),
                window(base, corner, shape),
                window(out, corner, shape),
            )


def can_stay_lazy(a: Tile, b: Tile) -> bool:
    """Whether a product can take `b` as it is."""
    return isinstance(b, Joined) and len(a.shape) == 2 and 0 < a.shape[0] <= _FEW_ROWS


def _matrix_by_matrix(code: Builder, a: Tile, stack: Tile, addend: Tile, out: Stored) -> None:
    """Few rows, and a `b` that is a stack of matrices: each meets its own columns of `a`."""
    (*outer, depth, n), a = stack.shape, a if isinstance(a, Stored) else computed(code, a, "left")
    shape = [outer.pop(), depth, n] if outer[-1] == 2 else [depth, n]  # a pair is read together
    rows = math.prod(shape[:-1])
    if math.prod(outer) > 1:
        addend = _starting_from(code, addend, out)
    for index in code.loops(outer):
        b = window(stack, (*index, *[ZERO] * len(shape)), [*[None] * len(outer), *shape])
        number = sum((i * stride for i, stride in zip(index, row_major(outer), strict=True)), ZERO)
        _row_by_row(code, window(a, (ZERO, number * rows), (a.shape[0], rows)), b, addend, out)


def _along_k(code: Builder, a: Tile, b: Tile, addend: Tile, out: Stored) -> None:
    """Few rows, and a `b` that is fast along k, as a layer's weight is: each result is a vector of sums."""
    (m, k), n, lanes = a.shape, b.shape[1], code.machine.lanes
    a = a if isinstance(a, Stored) and a.fast_axis == 1 else computed(code, a, "left")
    zero, registers = constant(0, out.dtype), code.machine.block[0] * code.machine.block[1]

    def block(rows: list[Index], columns: list[Index]) -> None:
        sums = {(i, j): code.variable("sum", zero, lanes) for i in rows for j in columns}
        for k0, span in code.strips(k, 4 * lanes):
            for j in columns:
                code.prefetch_further(b.at((k0.vector(span), j)), _AHEAD)
            for start in range(0, span, lanes):
                along = (k0 + start).vector(count := min(span - start, lanes))
                right = {j: code.let("column", resized(b.at((along, j)), count, lanes)) for j in columns}
                for i in rows:
                    row = code.let("row", resized(a.at((i, along)), count, lanes))
                    for j in columns:
                        _add_product(code, sums[i, j], row, right[j])
        for index, total in sums.items():
            _put(code, out, index, addend, across_lanes("add", total))

    # Memory is fastest when a core reads a few long runs at once, so the columns of a block lie far apart.
    height = _even(m, 4, 1)
    runs = min(registers // height, 4)
    for first, number, length in [(0, runs, n // runs), (n - n % runs, 1, n % runs)]:
        for j in code.loop(first, first + length):
            for i, rows in code.strips(m, height):
                block([i + r for r in range(rows)], [j + run * length for run in range(number)])
