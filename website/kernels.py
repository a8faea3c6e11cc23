"""An operator's kernel in four tabs: in Pallas, its helpers, and what it becomes on a CPU and on a GPU."""

import ast
import textwrap
from collections.abc import Iterable
from pathlib import Path
from types import CodeType

from website.launches import OPS, ROOT, TEMPLATES, Traced, launches_of, main_launch
from website.listings import fenced
from website.sources import definitions_at, first_line, link_to
from website.tilings import operands_of
from zoo.backends.kernel import Kernel
from zoo.backends.operations import identifier
from zoo.core.registry import Operator, is_declared
from zoo.tools.source import source_of

TILES = ROOT / "zoo" / "core" / "tiles.py"  # what every kernel uses
Place = tuple[Path, int]  # a file, and a line in it


def kernel_tabs(op: Operator) -> str:
    traced = main_launch(op.name)[0]
    launcher = _functions([(traced.file, traced.line)])
    own = [] if traced.file.is_relative_to(OPS) else _arithmetic(traced)
    maps = [m.index_map_jaxpr.jaxpr.debug_info for m in traced.kernel.mapping.block_mappings]
    used = _functions([*map(_place, traced.callees), *((Path(m.func_filename), m.func_lineno) for m in maps)])
    helpers = [place for place in used if place not in launcher + own]

    kernel = definitions_at(traced.file, traced.line)[-1]
    pallas = [
        *(["What the operator gives to its template:", _quoted(own)] if own else []),
        f"The kernel is `{kernel.name}`, whose lines are marked. The code around it sets the grid and the "
        f"BlockSpecs, with the helpers for tiles in {link_to(TILES)}.",
        _quoted(launcher, kernel),
    ]
    case = f"“{op.cases.benchmarks[0].name}”"
    on_cpu, on_gpu = _counterparts(op, "cpu"), _counterparts(op, "gpu")
    tabs = {
        "Pallas": pallas,
        "Helpers": ["What the kernel and its BlockSpecs call.", _quoted(helpers)] if helpers else [],
        "Loops": [
            f"What [the CPU compiler](../compiler.md) makes of it for {case}, on the processor that built "
            "this page. `parallel` shares a loop among the cores, and a slice is a vector."
            f"{_legend(op, on_cpu)}",
            fenced(source_of(on_cpu, "loops"), ".python .generated"),
        ],
        "Triton": [
            f"What [the GPU compiler](../gpu-compiler.md) makes of it for {case}: a script that runs by "
            f"itself under PyTorch.{_legend(op, on_gpu)}",
            fenced(source_of(on_gpu, "triton"), ".python .generated"),
        ],
    }
    shown = {title: textwrap.indent("\n\n".join(parts), "    ") for title, parts in tabs.items() if parts}
    return "\n\n".join([*_other_launches(op), *(f'=== "{title}"\n\n{text}' for title, text in shown.items())])


def _other_launches(op: Operator) -> list[str]:
    files = {traced.kernel.name: traced.file for traced in launches_of(op.name, "tpu")}
    del files[main := main_launch(op.name)[1].name]
    others = ", ".join(link_to(file, name) for name, file in files.items())
    return [f"This is the launch `{main}`. The forward pass also launches {others}."] if others else []


def _counterparts(op: Operator, platform: str) -> list[Kernel]:
    """The main launch with a platform's tiles, and any pass that only those tiles need."""
    others = {traced.kernel.name for traced in launches_of(op.name, "tpu")} - {main_launch(op.name)[1].name}
    return [traced.kernel for traced in launches_of(op.name, platform) if traced.kernel.name not in others]


def _legend(op: Operator, kernels: list[Kernel]) -> str:
    """What the numbered refs stand for, if the platform's kernel has those of the picture."""
    traced, launch = main_launch(op.name)
    refs = next((k.body.debug_info.arg_names for k in kernels if k.name == launch.name), ())
    meanings = [
        f"`{identifier(block.ref_name)}` is {name}"
        for block, name in zip(launch.blocks, operands_of(op), strict=True)
        if "[" in block.ref_name and name != block.ref_name.replace("_refs", "")
    ]
    has_them = meanings and refs == traced.kernel.body.debug_info.arg_names
    return f" In `{launch.name}`, {', '.join(meanings)}." if has_them else ""


def _arithmetic(traced: Traced) -> list[Place]:
    """The operator's functions that run in a template's kernel, or else the one that calls the template."""
    callees, callers = (
        [place for place in map(_place, codes) if place[0].is_relative_to(OPS)]
        for codes in (traced.callees, traced.callers)
    )
    return _functions(callees or callers[-1:])


def _place(code: CodeType) -> Place:
    return Path(code.co_filename), code.co_firstlineno


def _functions(places: Iterable[Place]) -> list[Place]:
    """The outermost function or method around each place in the zoo's operators and templates, once."""
    found = []
    for file, line in places:
        if file.is_relative_to(OPS) or file.is_relative_to(TEMPLATES):
            holders = [node for node in definitions_at(file, line) if isinstance(node, ast.FunctionDef)]
            found += [(file, node.lineno) for node in holders[:1]]
    return list(dict.fromkeys(found))


def _quoted(functions: list[Place], marked: ast.FunctionDef | ast.ClassDef | None = None) -> str:
    """A block for each file, under a link to it. `marked` is a function inside the only one."""
    blocks = []
    for file in dict.fromkeys(file for file, _ in functions):
        text, pieces, span = file.read_text(encoding="utf-8").splitlines(), [], range(0)
        for line in sorted(line for other, line in functions if other == file):
            *classes, node = definitions_at(file, line)
            start, body = first_line(node), text[first_line(node) - 1 : node.end_lineno]
            if not classes and is_declared(node.name) and ast.get_docstring(node):  # which is on the page
                body = text[node.lineno - 1 : node.body[0].lineno - 1]
                body += text[node.body[0].end_lineno : node.end_lineno]
            if marked:
                span = range(first_line(marked) - start + 1, (marked.end_lineno or 0) - start + 2)
            heads = [head for c in classes if (head := f"class {c.name}:") not in "".join(pieces)]
            pieces.append("\n".join([*heads, *body]))
        blocks += [link_to(file) + "\n{ .file }", fenced("\n\n".join(pieces), ".python .source", span)]
    return "\n\n".join(blocks)
