"""A loop nest as text for people, in the style of Python. A slice such as `x[i, j:j+16]` is a vector."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from zoo.backends.cpu.expressions import Buffer, Call, Constant, Expression, Index, Load, Position, Variable
from zoo.backends.cpu.loops import (
    Allocate,
    Assign,
    Comment,
    Either,
    For,
    If,
    Nest,
    Prefetch,
    Statement,
    Store,
    View,
    While,
)

# Each with how tightly it binds.
_OPERATORS = {
    **{
        name: (sign, 1)
        for name, sign in [("eq", "=="), ("ne", "!="), ("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">=")]
    },
    **{
        "or": ("|", 2),
        "xor": ("^", 3),
        "and": ("&", 4),
        "shift_left": ("<<", 5),
        "shift_right_arithmetic": (">>", 5),
    },
    **{"add": ("+", 6), "sub": ("-", 6), "mul": ("*", 7), "div": ("/", 7), "rem": ("%", 7)},
}
_FUNCTIONS = {"max": "maximum", "min": "minimum", "not": "invert", "neg": "negative"}


def listing(nest: Nest) -> str:
    arrays = dict.fromkeys([*nest.operands, *nest.results])
    lines = [f"def {nest.name}(", *(f"    {array.name}: {_type(array)}," for array in arrays), "):"]
    lines += [f"    # {array.name} is updated in place" for array in nest.results if array in nest.operands]
    for depth, (counter, size) in enumerate(nest.parallel, start=1):
        lines.append(f"{'    ' * depth}for {counter.name} in parallel({_Line([size]).text(size)}):")
    lines += ["    " * len(nest.parallel) + line for line in _block(nest.body)]
    return "\n".join(lines)


def _type(buffer: Buffer) -> str:
    return f"{buffer.dtype.name}[{', '.join(map(str, buffer.shape)) or '()'}]"


def _block(statements: Sequence[Statement]) -> list[str]:
    return [f"    {line}" for statement in statements for line in _statement(statement)] or ["    pass"]


def _statement(statement: Statement) -> Iterator[str]:
    line = _Line([x for x in vars(statement).values() if isinstance(x, Expression)])
    inner: list[str] = []
    match statement:
        case Assign(variable, value):
            is_spread = variable.lanes > value.lanes
            text = f"{variable.name} = " + (
                f"vector({variable.lanes}, {line.text(value)})" if is_spread else line.text(value)
            )
        case Store(buffer, index, value):
            text = f"{_element(buffer, index)} = {line.text(value)}"
        case Prefetch(buffer, index):
            text = f"prefetch({_element(buffer, index)})"
        case Allocate(buffer):
            text = f"{buffer.name} = empty({_type(buffer)})"
        case View(buffer, start):
            text = f"{buffer.name} = view({_type(buffer)}, at={_element(buffer.parents[0], start)})"
        case Either(buffer, condition):
            usual, other = (parent.name for parent in buffer.parents)
            text = f"{buffer.name} = {other} if {line.text(condition)} else {usual}"
        case For(counter, start, stop, step, body):
            limits = [_sum(start), _sum(stop), str(step)][start == Index() and step == 1 : 2 + (step != 1)]
            text, inner = f"for {counter.name} in range({', '.join(limits)}):", _block(body)
        case While(test, condition, body):
            yield from ["while True:", *(_block(test) if test else [])]
            leave = f"if not {line.text(condition, 9)}: break"
            yield from [*(f"    {own}" for own in [*line.shared, leave]), *_block(body)]
            return
        case If(condition, body):
            text, inner = f"if {line.text(condition)}:", _block(body)
        case Comment(words):
            text = f"# {words}"
    yield from [*line.shared, text, *inner]


def _sum(index: Index) -> str:
    terms = [
        variable.name if factor == 1 else f"{factor}*{variable.name}" for variable, factor in index.terms
    ]
    terms += [str(index.constant)] * bool(index.constant or not terms)
    return "+".join(terms).replace("+-", "-")


def _range(index: Index, colon: str) -> str:
    parts = [_sum(index), _sum(index + index.step * index.lanes), str(index.step)]
    return colon.join(parts[: 1 if index.lanes == 1 else 2 + (index.step != 1)])


def _element(buffer: Buffer, index: Sequence[Index]) -> str:
    return f"{buffer.name}[{', '.join(_range(i, ':') for i in index) or '()'}]"


class _Line:
    """The expressions of one statement. A part that they use twice gets a line of its own, in `shared`."""

    def __init__(self, expressions: list[Expression]) -> None:
        self.shared: list[str] = []
        self._names: dict[Expression, str] = {}
        self._uses: Counter[Expression] = Counter()
        while expressions:
            self._uses[x := expressions.pop()] += 1
            expressions += x.args if isinstance(x, Call) and self._uses[x] == 1 else ()

    def text(self, x: Expression, binding: int = 0) -> str:
        match x:
            case Constant():
                return str(
                    np.float32(x.value) if x.dtype.itemsize == 2 and x.dtype.kind not in "iu" else x.value
                )
            case Variable():
                return x.name
            case Load():
                return _element(x.buffer, x.index)
            case Position() if x.lanes > 1:
                return f"arange({_range(x.index, ', ')})"
            case Position():
                return _sum(x.index) if _sum(x.index).isidentifier() or binding < 6 else f"({_sum(x.index)})"
        assert isinstance(x, Call)
        if self._uses[x] > 1 and x not in self._names:
            text = self._call(x, 0)
            self._names[x] = f"t{len(self._names)}"
            self.shared.append(f"{self._names[x]} = {text}")
        return self._names.get(x) or self._call(x, binding)

    def _call(self, x: Call, binding: int) -> str:
        if x.name in _OPERATORS:
            sign, own = _OPERATORS[x.name]
            text = f"{self.text(x.args[0], own + (own == 1))} {sign} {self.text(x.args[1], own + 1)}"
            return text if own >= binding else f"({text})"
        args = [self.text(arg) for arg in x.args]
        if x.name == "shuffle":
            first, count = x.picks[0], len(x.picks)
            if x.picks == tuple(range(first, first + count)) and first + count <= x.args[0].lanes:
                return f"{self.text(x.args[0], 9)}[{first}{f':{first + count}' * (count > 1)}]"
            return (
                f"vector({count}, {args[0]})"
                if x.args[0].lanes == 1 and not any(x.picks)
                else f"shuffle({', '.join(args)}, {list(x.picks)})"
            )
        if x.name in ("convert", "bitcast"):
            return f"{'bits_as_' * (x.name == 'bitcast')}{x.dtype.name}({args[0]})"
        return f"{_FUNCTIONS.get(x.name, x.name)}({', '.join(args)})"
