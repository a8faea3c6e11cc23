"""A page for each operator, made from its declaration in the registry."""

import inspect
import itertools
import re
import sys
from pathlib import Path
from typing import Any

import griffe

import zoo
from website.search import findable
from zoo.core.registry import Operator, operators
from zoo.tools.compiling.chips import CHIPS, DEFAULT_CHIPS
from zoo.tools.plots import plot_tiles

_SOURCE = "Source { data-search-exclude }"  # or its words would crowd out every other result
_CATALOGUE = """# Operators

Where PyTorch has `torch.nn.functional.NAME` or `torch.NAME`, `zoo.NAME` has its arguments, layout and
results, on JAX or NumPy arrays. `inplace=True` is refused, `axis=` and `keepdims=` are accepted wherever
`dim=` and `keepdim=` are, and an operator's page lists any other difference. Every operator takes float32,
bfloat16 and float16, sums in float32, accepts any shape, and works under `jit`, `vmap`, `checkpoint`, `scan`
and `shard_map`. All but [four for inference](../limits.md) work under `grad`. The examples assume
`import jax, jax.numpy as jnp, zoo`.
"""


def write_operators(folder: Path) -> list[Any]:
    """Write the catalogue and the pages, and give their navigation."""
    folder.mkdir()
    catalogue, nav = [_CATALOGUE], []
    for family, group in itertools.groupby(operators(), lambda op: op.family):
        catalogue.append(f"\n## {family.capitalize()}\n\n| operator | what it does |\n|---|---|")
        pages = []
        for op in group:
            (folder / f"{op.name}.md").write_text(findable(op, _page(op, folder)), encoding="utf-8")
            catalogue.append(f"| [`{op.name}`]({op.name}.md) | {op.summary} |")
            pages.append(f"{folder.name}/{op.name}.md")
        nav.append({family.capitalize(): pages})
    (folder / "index.md").write_text("\n".join(catalogue) + "\n", encoding="utf-8")
    return [f"{folder.name}/index.md", *nav]


def _page(op: Operator, folder: Path) -> str:
    description, sections = [], {}
    for section in griffe.Docstring(inspect.getdoc(op.fn) or "").parse(
        "google", warnings=False, returns_multiple_items=False, returns_named_value=False
    ):
        value = section.value
        if isinstance(section, griffe.DocstringSectionText):
            description.append(value)
        elif isinstance(section, griffe.DocstringSectionParameters):
            rows = [f"| `{p.name}` | {' '.join(p.description.split())} |" for p in value]
            sections["Arguments"] = "\n".join(["| name | meaning |", "|---|---|", *rows])
        elif isinstance(section, griffe.DocstringSectionExamples):
            sections["Example"] = "\n\n".join(f"```pycon\n{text}\n```" for _, text in value)
        elif isinstance(section, griffe.DocstringSectionAdmonition):
            sections[section.title or "Note"] = value.contents
        else:
            sections[section.kind.value.capitalize()] = "\n\n".join(item.description for item in value)
    sections |= {"Tiling": _tiling(op, folder), "Targets": _targets(op), _SOURCE: _source(op)}
    body = [f"## {title}\n\n{text}" for title, text in sections.items()]
    return "\n\n".join([f"# {op.name}", f"```python\n{_signature(op)}\n```", *description, *body]) + "\n"


def _signature(op: Operator) -> str:
    signature = inspect.signature(op.fn)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"zoo.{op.name}{inspect.Signature(bare)}"


def _tiling(op: Operator, folder: Path) -> str:
    case = op.cases.benchmarks[0]
    explanation = zoo.explain(case.bind(op.fn), *case.shapes(), platform="tpu")
    launch = max(explanation.launches, key=lambda launch: launch.bytes_moved)
    plot_tiles(launch).savefig(folder / f"{op.name}.png", dpi=100, bbox_inches="tight")
    stacked = " The arrays of all the devices are stacked." if case.devices else ""
    return (
        f"One step of the forward pass for “{case.name}”, with the tiles chosen for a TPU.{stacked}\n\n"
        f"![The tiles that one step of {op.name} reads and writes]({op.name}.png)\n\n"
        f'<div class="output">{explanation._repr_html_()}</div>'
    )


def _targets(op: Operator) -> str:
    gpus, tpus = (
        " and ".join(CHIPS[name].title for name in DEFAULT_CHIPS if CHIPS[name].platform == platform)
        for platform in ("cuda", "tpu")
    )
    chips = f"{gpus}, and lowers for {tpus}"
    if devices := op.cases.benchmarks[0].devices:
        chips += f", on a mesh of {devices} devices. [Several devices](../collectives.md) shows it in use"
    passes = "Forward and backward, it" if op.cases.benchmarks[0].grad else "It has no gradient, and"
    return (
        f"It runs on a CPU, where `zoo check {op.name}` tests it in {len(op.cases.checks)} "
        f"cases. {passes} [compiles for](../accelerators.md) {chips}."
    )


def _source(op: Operator) -> str:
    """The operator's file, then those that it uses from zoo/ops and zoo/templates, folded."""
    root = Path(zoo.__file__).parent.parent
    modules = [sys.modules[inspect.unwrap(op.fn).__module__]]
    for module in modules:  # which grows, so that what these use is found too
        if module.__name__.startswith("zoo.ops."):
            for used in filter(None, map(inspect.getmodule, vars(module).values())):
                if re.match(r"zoo\.(ops|templates)\.(?!.*cases)", used.__name__) and used not in modules:
                    modules.append(used)
    files = [Path(inspect.getfile(module)) for module in modules]
    return "\n\n".join(
        f'<details markdown="1"{" open" * (file == files[0])}>'
        f"<summary>{file.relative_to(root).as_posix()}</summary>\n\n"
        f"````python\n{file.read_text(encoding='utf-8')}````\n\n</details>"
        for file in files
    )
