"""Lesson 32: vectors, registers, caches and cores."""

import math
from collections import Counter
from fractions import Fraction
from numbers import Integral

import numpy as np

from lessons.exercises.predictions import computes
from lessons.exercises.recording import Recording
from lessons.grading import Answer, Check, Exercise, Wrong


def best_block(registers):
    fitting = [
        (rows, vectors)
        for rows in range(1, registers)
        for vectors in range(1, registers)
        if rows * vectors + vectors + 1 <= registers
    ]
    return min(fitting, key=lambda block: (block[0] + block[1]) / (block[0] * block[1]))


def lines_kept(rows, columns, sets, ways):
    lines = {row * columns * 4 // 64 for row in range(rows)}
    in_each_set = Counter(line % sets for line in lines)
    return sum(min(count, ways) for count in in_each_set.values())


def any_size(code, a, b, c, rows, width):
    def pieces(length, size):
        whole = length - length % size
        for start in code.loop(0, whole, size):
            yield start, size
        if whole < length:
            yield whole, length - whole

    (m, k), (_, n) = a.shape, b.shape
    for i, height in pieces(m, rows):
        for j, lanes in pieces(n, width):
            totals = [code.load(c, i + r, j, lanes) for r in range(height)]
            for p in code.loop(k):
                b_row = code.load(b, p, j, lanes)
                for r in range(height):
                    code.add_product(totals[r], code.load(a, i + r, p), b_row)
            for r in range(height):
                code.store(c, i + r, j, totals[r])


def one_row(code, a, b, c, lanes):
    (k, n), depth = b.shape, 8
    for p in code.loop(0, k, depth):
        xs = [code.load(a, 0, p + r) for r in range(depth)]
        for j in code.loop(0, n, lanes):
            total = code.load(c, 0, j, lanes)
            for r in range(depth):
                code.add_product(total, xs[r], code.load(b, p + r, j, lanes))
            code.store(c, 0, j, total)


def _is_the_best_block(answer: Answer) -> str:
    def loads(rows: int, vectors: int) -> Fraction:
        return Fraction(int(rows + vectors), int(rows * vectors))

    for registers in [16, 32, 8, 12, 20, 24, 64]:
        block = answer(registers)
        if np.shape(block) != (2,) or not all(isinstance(x, Integral) and x > 0 for x in block):
            raise Wrong(f"Return two whole numbers above 0, (rows, vectors). Yours returns {block!r}.")
        (rows, vectors), least = block, loads(*best_block(registers))
        case = f"With {registers} registers you choose {rows} × {vectors}"
        if (needed := rows * vectors + vectors + 1) > registers:
            raise Wrong(f"{case}, which needs {needed}. Leave room for the vectors of b and a number of a.")
        if loads(rows, vectors) > least:
            raise Wrong(
                f"{case}, which makes {float(loads(rows, vectors)):.3f} loads for each FMA. Another block "
                f"makes {float(least):.3f}.\nA round loads one number for each row, and each vector once."
            )
    return "finds the best block for machines with 8 to 64 registers"


def _simulated(answer: Answer, m: int, k: int, n: int, *settings: int) -> int:
    """Checks the values, and gives the most rows of b that were being read at once."""
    rng = np.random.default_rng([m, k, n])
    a, b, before = (rng.integers(1, 100, shape) for shape in [(m, k), (k, n), (m, n)])
    c = before.copy()
    unfinished = Recording(answer, m, k, n, *settings).run(a, b, c)
    if len(wrong := np.argwhere(c != before + a @ b)):
        i, j = wrong[0]
        fault = "is never changed" if c[i, j] == before[i, j] else "is not its old value plus the product"
        raise Wrong(f"{len(wrong)} of the {c.size} elements are wrong. The first, c[{i}, {j}], {fault}.")
    return unfinished


def _multiplies(m: int, k: int, n: int, settings: tuple[int, ...], what: str, advice: str) -> Check:
    def check(answer: Answer) -> str:
        try:
            _simulated(answer, m, k, n, *settings)
        except Wrong as wrong:
            raise Wrong(f"For {m} × {k} times {k} × {n}, with {what}:\n{wrong}\n{advice}".strip()) from None
        return f"is right with {what}"

    return check


def _fits(code: Recording, totals: int, lanes: int) -> None:
    if code.widest > lanes:
        raise Wrong(f"Your widest vector has {code.widest} lanes, and the limit here is {lanes}.")
    if code.most_totals > totals:
        raise Wrong(f"You keep {code.most_totals} totals at a time. More than {totals} would be spilled.")


def _blocks_are_efficient(m: int, k: int, n: int, advice: str) -> Check:
    def check(answer: Answer) -> str:
        code = Recording(answer, m, k, n, 6, 16)
        _fits(code, 6, 16)
        across = math.ceil(n / 16)
        fewest = across * (k * (m + math.ceil(m / 6)) + 2 * m)
        found = f"{code.accesses:,} loads and stores for {m} × {k} times {k} × {n}"
        if code.accesses > 1.1 * fewest:
            raise Wrong(f"With blocks of 6 × 16 you make {found}, and {fewest:,} would do.\n{advice}")
        return f"makes {found}"

    return check


def _shares_loads(answer: Answer) -> str:
    code = Recording(answer, 1, 1024, 2048, 8)
    _fits(code, 12, 8)
    if (each := code.accesses / (1024 * 2048 // 8)) > 1.6:
        raise Wrong(
            f"You make {each:.2f} loads and stores for each vector of b, and the limit is 1.6.\nLet several "
            "rows of b share a load and a store of c, and load the numbers of a outside the innermost loop."
        )
    return f"makes {each:.2f} loads and stores for each vector of b"


def _reads_along_rows(answer: Answer) -> str:
    if (rows := _simulated(answer, 1, 32, 256, 4)) > 8:
        raise Wrong(
            f"{rows} rows of b are begun and unfinished at once, and the limit is 8.\n"
            "Sweep a few rows from end to end before you begin the next few."
        )
    return f"reads along {rows} rows of b at a time"


EXERCISES = {
    "32.1": Exercise(
        solution=[best_block],
        why="Loads grow with the block's edge and FMAs with its area, so the best block is as large and as "
        "square as fits: 4 × 3 for 16 registers, and 5 × 5 for 32. You will probably find it no faster than "
        "ours. Once there are fewer loads than FMAs, the loads hide behind the arithmetic, and libraries "
        "prefer a width that divides the usual sizes. With no register to spare, LLVM may even spill.",
        checks=[_is_the_best_block],
    ),
    "32.2": Exercise(
        solution=[lines_kept],
        why="With 2,048 columns every line of the column falls in the same set, so a cache of 512 lines "
        "keeps 8. With 2,064 each row starts one set further on, and all 256 stay. This is why libraries pad "
        "their rows, and why a benchmark on powers of two can be slower than one on larger matrices.",
        checks=[
            computes(
                lines_kept,
                ((100, 16, 64, 8), "Each row is one line here, and the lines go to one set after another."),
                ((1000, 16, 64, 8), "No set can hold more than `ways` lines."),
                ((256, 2048, 64, 8), "Which sets do these lines fall in? The other sets are of no help."),
                ((256, 64, 64, 8), "A number takes 4 bytes, so these rows start four lines apart."),
                (
                    (256, 2064, 64, 8),
                    "Each row starts 129 lines after the last, which is one set further on.",
                ),
                ((100, 4, 64, 8), "Four of these rows share a line. Count each line once."),
                (
                    (300, 1000, 64, 4),
                    "A row is 62.5 lines long. Find each row's byte first, and then its line.",
                ),
            )
        ],
    ),
    "32.3": Exercise(
        solution=[any_size],
        why="The microkernel is written down up to four times: for whole blocks, the right edge, the bottom "
        "edge and the corner. Nothing is tested or masked while it runs. This is what a compiler gains from "
        "knowing the shapes, and one reason why each new shape costs a compile. `pieces` is `strips` in "
        "`zoo/backends/cpu/loops.py`.",
        checks=[
            _multiplies(12, 5, 32, (6, 16), "whole blocks of 6 × 16", ""),
            _multiplies(14, 5, 32, (6, 16), "2 rows left over", "The last rows need a shorter block."),
            _multiplies(
                12, 5, 37, (6, 16), "5 columns left over", "The last columns need a narrower vector."
            ),
            _multiplies(
                11, 3, 23, (4, 8), "both left over from blocks of 4 × 8", "The corner needs a block too."
            ),
            _multiplies(
                2, 7, 3, (6, 16), "less than one block", "There may be no whole block along an axis."
            ),
            _blocks_are_efficient(600, 500, 640, "Load each row of b once for the whole block."),
            _blocks_are_efficient(11, 500, 640, "Let the rows that are left over share one block."),
            _blocks_are_efficient(600, 500, 31, "Let the columns that are left over share one vector."),
        ],
    ),
    "32.4": Exercise(
        solution=[one_row],
        why="Eight rows of `b` share each load and store of `c`, which makes 1.25 for each vector. The FMAs "
        "of one round wait for one another, but the next round has another total, and the core starts on it "
        "early. Do not expect the peak: at half a FLOP for each byte, the limit is how fast `b` arrives. "
        "On a core whose version 3 already keeps up with memory, the fewer instructions gain nothing. "
        "`_row_by_row` in `zoo/backends/cpu/products.py` sweeps a few rows at a time in the same way.",
        checks=[
            _multiplies(1, 8, 4, (4,), "one vector of 4 lanes", ""),
            _multiplies(1, 8, 24, (8,), "three vectors of 8 lanes", "Every vector of c needs its turn."),
            _multiplies(1, 24, 20, (4,), "24 rows of b", "Each group of rows has its own numbers of a."),
            _shares_loads,
            _reads_along_rows,
        ],
    ),
}
