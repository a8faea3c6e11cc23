"""A routine as Triton source, for a person to read as much as for Triton to compile.

A value gets a variable if it has a name, is used twice, or would make a line long. Any other is written where
it is used. `kernel` gives what the zoo runs, and `script` adds what PyTorch needs to run it.
"""

import builtins
import collections
import itertools
import keyword
import re
from collections.abc import Iterable, Sequence

from zoo.backends.gpu import resources
from zoo.backends.gpu.expressions import HELPERS, Text, expression, typed_number
from zoo.backends.gpu.routine import Routine
from zoo.backends.operations import Body, Op, Value

_LONGEST_EXPRESSION = 5  # operations
_NAMES = {"dot": "product", "exp": "exponential", "where": "selected", "convert": "cast"}
_TAKEN = {*keyword.kwlist, *dir(builtins), *HELPERS, "tl", "triton", "libdevice", "torch", "device", "os"}
# Triton's launcher uses these beside a kernel's arguments.
_TAKEN |= {"grid", "warmup", "num_warps", "num_stages", "num_ctas", "debug", "enable_fp_fusion"}
_TAKEN |= {"self", "params", "options", "backend", "specialize_impl"}

_MAIN = """if __name__ == "__main__":
    device = "cpu" if triton.knobs.runtime.interpret else "cuda"  # TRITON_INTERPRET=1 needs no GPU"""


class Names:
    """Gives out names that are not in use. Temporaries, which ask for "t", are numbered from 1."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*_TAKEN, *taken}

    def new(self, wish: str) -> str:
        wish = f"x{wish}" if wish[0].isdigit() else wish
        numbered = (f"{wish}{'_' * wish[-1].isdigit()}{n}" for n in itertools.count(1 + (wish != "t")))
        name = next(n for n in itertools.chain([wish] * (wish != "t"), numbered) if n not in self.taken)
        self.taken.add(name)
        return name


def kernel(routine: Routine) -> tuple[str, str]:
    """The text of a module, and the name of the kernel in it."""
    printer = _Printer(routine, Names())
    return _module([printer.function()]), printer.name


def script(routines: Sequence[Routine]) -> str:
    """A module with a kernel and a PyTorch function for each launch. As a script, it tries each one."""
    names, texts, functions, trials = Names(), set(), [], []
    for routine in routines:
        if (text := kernel(routine)[0]) not in texts:
            texts.add(text)
            printer = _Printer(routine, names)
            launcher = names.new(f"launch_{printer.name}")
            functions += [printer.function(), _launcher(launcher, printer)]
            call = _wrapped(f"result = {launcher}", [_sample(x) for x in routine.inputs] or ["device"])
            trials += [f"    {line}" for line in [*call, "print(result)"]]
    return "import torch\n" + _module([*functions, "\n".join([_MAIN, *trials])])


def _module(functions: Sequence[str]) -> str:
    helpers: list[str] = []
    for name, text in reversed(HELPERS.items()):  # one may use another that comes before it
        if re.search(rf"(?<![\w.]){name}\b", "".join([*functions, *helpers])):
            helpers.insert(0, f"@triton.jit\n{text}")
    imports = "import triton\nimport triton.language as tl"
    if any("libdevice." in text for text in functions):
        imports += "\nfrom triton.language.extra import libdevice"
    return "\n\n\n".join([imports, *helpers, *functions]) + "\n"


def _sample(x: Value) -> str:
    maker = "rand" if "float" in x.dtype.name else "ones"
    return f"torch.{maker}({list(x.shape)}, dtype=torch.{x.dtype.name}, device=device)"


def _wrapped(function: str, args: Sequence[str]) -> list[str]:
    """A call, with a line for each argument if one line would be long."""
    line = f"{function}({', '.join(args)})"
    return [line] if len(line) <= 100 else [f"{function}(", *(f"    {arg}," for arg in args), ")"]


def _launcher(name: str, printer: "_Printer") -> str:
    routine, local = printer.routine, Names([printer.name])
    names = {x: local.new(x.name.removesuffix("_ref") or x.name) for x in routine.arrays}
    given = [names[x] for x in routine.inputs]
    lines = [
        f"assert {names[x]}.shape == {x.shape} and {names[x]}.dtype == torch.{x.dtype.name}"
        for x in routine.inputs
    ]
    for x in routine.arrays:
        if x not in routine.inputs:
            device = f"{given[0]}.device" if given else "device"
            lines.append(
                f"{names[x]} = torch.empty({list(x.shape)}, dtype=torch.{x.dtype.name}, device={device})"
            )
        elif x in routine.outputs:
            lines.append(f"{names[x]} = {names[x]}.contiguous().clone()  # the kernel changes it in place")
    args = [
        names[x] + ".contiguous()" * (x in routine.inputs and x not in routine.outputs)
        for x in routine.arrays
    ]
    args += [f"num_warps={resources.warps(routine)}"]
    args += [f"num_stages={resources.stages(routine, resources.SMALLEST_CARD)}", "enable_fp_fusion=True"]
    lines += _wrapped(f"{printer.name}[({routine.programs},)]", args)
    lines.append(f"return {', '.join(names[x] for x in routine.outputs)}")
    return f"def {name}({', '.join(given) or 'device'}):\n" + "\n".join(f"    {line}" for line in lines)


class _Printer:
    def __init__(self, routine: Routine, module: Names) -> None:
        self.routine, self.name = routine, module.new(routine.name)
        self.free = Names([self.name])
        self.names = {x: self.free.new(x.name) for x in routine.arrays}
        self.inlined: dict[Value, Op] = {}
        self.lines: list[str] = []

        ops = list(routine.body.walk())
        self.uses = collections.Counter(x for op in ops for x in op.inputs)
        self.uses.update(x for op in ops for body in op.bodies for x in body.outputs)
        self.changing = {array for op in routine.body.ops for array in op.writes}
        self._choose_variables(routine.body, {})

    def _choose_variables(self, body: Body, lengths: dict[Value, int]) -> None:
        used_here = collections.Counter(x for op in body.ops for x in op.inputs)
        for op in body.ops:
            for inner in op.bodies:
                self._choose_variables(inner, lengths)
            if op.bodies or not op.outputs or (op.name == "load" and op.inputs[0] in self.changing):
                continue
            (x,) = op.outputs
            lengths[x] = sum(lengths[y] for y in op.inputs if y in self.inlined) + (op.name != "reshape")
            # `rows[:, None]` is as short as a name would be, so it is written out wherever it is used.
            is_short = op.name == "reshape" and not lengths[x] and len(x.shape) > len(op.inputs[0].shape) == 1
            is_once = self.uses[x] == used_here[x] == 1 and lengths[x] < _LONGEST_EXPRESSION
            if not x.name and x not in body.outputs and (is_short or is_once):
                self.inlined[x] = op

    def function(self) -> str:
        routine = self.routine
        self._body(routine.body, [], 1)
        notes = [f"Runs as {routine.programs} program{'s' * (routine.programs != 1)}.", ""]
        for x in routine.arrays:
            role = (
                "workspace" if x in routine.workspaces else "output" if x not in routine.inputs else "input"
            )
            role += " and output" * (x in routine.inputs and x in routine.outputs)
            notes.append(f"{self.names[x]}: {role}, {x.dtype.name}{list(x.shape)}")
        docstring = '    """' + "\n    ".join(notes).replace("\n    \n", "\n\n") + '\n    """'
        head = "\n".join(_wrapped(f"def {self.name}", [self.names[x] for x in routine.arrays])) + ":"
        return "\n".join(["@triton.jit", head, docstring, *(self.lines or ["    pass"])])

    def _text(self, x: Value) -> Text:
        if x.constant is not None:
            return typed_number(x)
        return expression(self.inlined[x], self._text) if x in self.inlined else Text(self.names[x])

    def _name(self, x: Value, op: Op | None = None) -> str:
        if x not in self.names:
            default = (op.params.get("name") or _NAMES.get(op.name, "t")) if op else "t"
            default = "mask" if x.dtype == bool and x.shape else default
            self.names[x] = self.free.new(x.name or default)
        return self.names[x]

    def _reads(self, values: Iterable[Value]) -> set[Value]:
        """The variables in the text of these values."""
        return {
            y for x in values for y in (self._reads(self.inlined[x].inputs) if x in self.inlined else [x])
        }

    def _say(self, depth: int, line: str) -> None:
        self.lines.append("    " * depth + line)

    def _assign(self, depth: int, targets: Sequence[Value], values: Sequence[Value]) -> None:
        """All at once, since one variable's new value may be another's old one."""
        changes = [(self._name(x), y) for x, y in zip(targets, values, strict=True)]
        changes = [(name, y) for name, y in changes if name != self._text(y).code]
        # Triton's interpreter would leave a constant in a tuple as a Python number.
        constants = [(name, self._text(y).code) for name, y in changes if y.constant is not None]
        pairs = [(name, self._text(y).code) for name, y in changes if y.constant is None]
        overlap = {name for name, _ in pairs} & {
            self.names[y] for y in self._reads(values) if y in self.names
        }
        if overlap and len(pairs) > 1:
            pairs = [(", ".join(name for name, _ in pairs), ", ".join(text for _, text in pairs))]
        for name, text in pairs + constants:
            self._say(depth, f"{name} = {text}")

    def _body(self, body: Body, targets: Sequence[Value], depth: int) -> None:
        """The body's outputs go to `targets`: at once where the old value is not read again, or else last."""
        statements = [op for op in body.ops if not (op.outputs and op.outputs[0] in self.inlined)]
        for target, x in zip(targets, body.outputs, strict=True):
            at = next((n for n, op in enumerate(statements) if x in op.outputs), None)
            if at is not None and x not in self.names:
                later = [y for op in statements[at + (not statements[at].bodies) :] for y in op.uses]
                if all(self.names.get(y) != self._name(target) for y in self._reads([*later, *body.outputs])):
                    self.names[x] = self._name(target)
        count = len(self.lines)
        for op in statements:
            if op.name == "cond":
                self._branch(op, depth)
            elif op.bodies:
                self._loop(op, depth)
            elif op.outputs:
                name, text = self._name(op.outputs[0], op), expression(op, self._text).code
                is_sum = op.name == "add" and self._text(op.inputs[0]).code == name
                self._say(
                    depth, f"{name} += {self._text(op.inputs[1]).code}" if is_sum else f"{name} = {text}"
                )
            else:
                self._say(depth, expression(op, self._text).code)
        self._assign(depth, targets, body.outputs)
        if len(self.lines) == count and depth > 1:
            self._say(depth, "pass")

    def _branch(self, op: Op, depth: int) -> None:
        otherwise, then = op.bodies
        if not otherwise.ops:
            self._assign(depth, op.outputs, otherwise.outputs)
        self._say(depth, f"if {self._text(op.inputs[0]).code}:")
        self._body(then, op.outputs, depth + 1)
        if otherwise.ops:
            self._say(depth, "else:")
            self._body(otherwise, op.outputs, depth + 1)

    def _loop(self, op: Op, depth: int) -> None:
        (body,), count = op.bodies, len(op.outputs)
        carries = body.inputs[len(body.inputs) - count :]
        self.names |= {carry: self._name(result) for carry, result in zip(carries, op.outputs, strict=True)}
        self._assign(depth, op.outputs, op.inputs[len(op.inputs) - count :])
        if op.name == "for":
            bounds = [self._text(x).code for x in op.inputs[int(op.inputs[0].constant == 0) : 2]]
            self._say(depth, f"for {self._name(body.inputs[0])} in range({', '.join(bounds)}):")
        else:
            self._say(depth, f"while {self.names[carries[0]]}:")
        self._body(body, carries, depth + 1)
