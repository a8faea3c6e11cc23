"""LLVM's types and instructions, for expressions. LLVM cuts a vector of any length into registers."""

import struct
from collections.abc import Iterable, Sequence

import numpy as np

from zoo.backends.cpu.expressions import BOOL, Call, Constant
from zoo.backends.cpu.machine import Machine
from zoo.backends.operations import COMPARISONS

# For floats, signed integers and unsigned integers.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv",),
    "rem": ("frem",),
    "unguarded_div": ("", "sdiv", "udiv"),
    "unguarded_rem": ("", "srem", "urem"),
    "unguarded_shift_left": ("shl",) * 3,
    "unguarded_shift_right_logical": ("lshr",) * 3,
    "unguarded_shift_right_arithmetic": ("ashr",) * 3,
    **{name: (name,) * 3 for name in ("and", "or", "xor")},
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    **{name: (f"fcmp o{name}", f"icmp s{name}", f"icmp u{name}") for name in COMPARISONS - {"eq", "ne"}},
}
_INTRINSICS = {
    "max": ("maximum", "smax", "umax"),
    "min": ("minimum", "smin", "umin"),
    "abs": ("fabs",),
    "round": ("rint",),
    "fma": ("fmuladd",),
    **{name: (name,) for name in ("floor", "ceil", "sqrt")},
    "population_count": ("ctpop",) * 3,
    "clz": ("ctlz",) * 3,
}


def _kind(dtype: np.dtype) -> int:
    return {"f": 0, "i": 1}.get(dtype.kind, 2)


def type_of(dtype: np.dtype, lanes: int = 1) -> str:
    """A 16-bit float is only ever moved and converted, so it passes for an integer."""
    is_float = dtype.kind == "f" and dtype.itemsize > 2
    name = (
        "i1"
        if dtype == BOOL
        else {4: "float", 8: "double"}[dtype.itemsize]
        if is_float
        else f"i{8 * dtype.itemsize}"
    )
    return _vector(name, lanes)


def _vector(name: str, lanes: int) -> str:
    return name if lanes == 1 else f"<{lanes} x {name}>"


def literal(x: Constant, lanes: int) -> str:
    name = type_of(x.dtype)
    if name in ("float", "double"):  # both are written as the bits of a double
        text = "0x" + struct.pack(">d", float(x.value)).hex().upper()
    else:
        text = str(np.asarray(x.value).view(f"i{x.dtype.itemsize}"))
    return text if lanes == 1 else f"splat ({name} {text})"


def listed(name: str, numbers: Iterable[int]) -> str:
    return "<" + ", ".join(f"{name} {n}" for n in numbers) + ">"


class Instructions:
    """The body of one function. `work` is about how many instructions of the machine it runs."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.work, self.repeats = 0, 1

    def do(self, instruction: str, lanes: int = 1) -> None:
        self.lines.append(f"  {instruction}")
        self.work += self.repeats * -(-lanes // self.machine.lanes)

    def get(self, instruction: str, lanes: int = 1) -> str:
        """Write an instruction, and give the name of its result."""
        self.do(f"{(name := f'%v{len(self.lines)}')} = {instruction}", lanes)
        return name

    def call(self, result: str, function: str, args: Sequence[tuple[str, str]], lanes: int = 1) -> str:
        self.declarations[f"declare {result} @{function}({', '.join(kind for kind, _ in args)})"] = None
        instruction = f"call {result} @{function}({', '.join(map(' '.join, args))})"
        if result == "void":
            self.do(instruction)
            return ""
        return self.get(instruction, lanes)

    def gathered(self, dtype: np.dtype, scalars: Sequence[str]) -> str:
        """A vector, from its lanes."""
        if len(scalars) == 1:
            return scalars[0]
        vector, kind = "poison", type_of(dtype, len(scalars))
        for lane, x in enumerate(scalars):
            vector = self.get(f"insertelement {kind} {vector}, {type_of(dtype)} {x}, i32 {lane}")
        return vector

    def scattered(self, dtype: np.dtype, x: str, lanes: int) -> list[str]:
        """The lanes of a vector."""
        kind = type_of(dtype, lanes)
        return [x] if lanes == 1 else [self.get(f"extractelement {kind} {x}, i32 {n}") for n in range(lanes)]

    def shuffle(self, dtype: np.dtype, lanes: int, a: str, b: str, picks: Sequence[int]) -> str:
        kind = f"<{lanes} x {type_of(dtype)}>"
        if lanes == 1:
            a, b = (
                x if x == "poison" else self.get(f"bitcast {type_of(dtype)} {x} to {kind}") for x in (a, b)
            )
        if len(picks) == 1:
            return self.get(f"extractelement {kind} {(a, b)[picks[0] // lanes]}, i32 {picks[0] % lanes}")
        mask = listed("i32", picks) if any(picks) else "zeroinitializer"
        return self.get(f"shufflevector {kind} {a}, {kind} {b}, <{len(picks)} x i32> {mask}")

    def operation(self, x: Call, args: Sequence[str]) -> str:
        """An operation that `expansions.py` has left as it was. All its arguments have its lanes."""
        name, lanes, dtype = x.name, x.lanes, x.args[-1].dtype
        kind, result = type_of(dtype, lanes), type_of(x.dtype, lanes)
        if name in _BINARY:
            flag = " contract" * (x.may_fuse and x.dtype.kind == "f")
            return self.get(f"{_BINARY[name][_kind(dtype)]}{flag} {kind} {args[0]}, {args[1]}", lanes)
        if name in _INTRINSICS:
            suffix = f"v{lanes}" * (lanes > 1) + f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
            typed = [(kind, arg) for arg in args] + [("i1", "false")] * (name == "clz")
            return self.call(result, f"llvm.{_INTRINSICS[name][_kind(dtype)]}.{suffix}", typed, lanes)
        match name:
            case "where":
                return self.get(
                    f"select {type_of(BOOL, lanes)} {args[0]}, {kind} {args[1]}, {kind} {args[2]}", lanes
                )
            case "neg":
                return self.get(f"fneg {kind} {args[0]}", lanes)
            case "bitcast":
                return args[0] if kind == result else self.get(f"bitcast {kind} {args[0]} to {result}")
            case "convert" | "unguarded_convert":
                return self.convert(args[0], dtype, x.dtype, lanes)
        # The rest, such as `sin`, come from the C library, one lane at a time.
        scalar, function = type_of(dtype), name + "f" * (dtype.itemsize == 4)
        by_lane = zip(*(self.scattered(dtype, arg, lanes) for arg in args), strict=True)
        cost = 32 * self.machine.lanes
        return self.gathered(
            dtype, [self.call(scalar, function, [(scalar, a) for a in lane], cost) for lane in by_lane]
        )

    def convert(self, x: str, old: np.dtype, new: np.dtype, lanes: int) -> str:
        source, target, half = type_of(old, lanes), type_of(new, lanes), _vector("half", lanes)
        if old == np.float16:
            return self.get(f"fpext {half} {self.get(f'bitcast {source} {x} to {half}')} to {target}", lanes)
        if new == np.float16:
            return self.get(
                f"bitcast {half} {self.get(f'fptrunc {source} {x} to {half}', lanes)} to {target}"
            )
        if source == target:
            return x
        is_wider = new.itemsize > old.itemsize or old == BOOL
        if old.kind == "f":
            how = ("fpext" if is_wider else "fptrunc", "fptosi", "fptoui")[_kind(new)]
        elif new.kind == "f":
            how = "sitofp" if old.kind == "i" else "uitofp"
        else:
            how = ("sext" if old.kind == "i" else "zext") if is_wider else "trunc"
        return self.get(f"{how} {source} {x} to {target}", lanes)
