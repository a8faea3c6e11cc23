"""A page for each operator, made from its declaration in the registry."""

import inspect
import itertools
import re
from pathlib import Path
from typing import Any

import griffe

from website.kernels import TILES, kernel_tabs
from website.launches import OPS, ROOT, TEMPLATES, main_launch
from website.listings import fenced
from website.search import findable
from website.sources import files_of, link_to, write_sources
from website.teaching import lessons_of, title_of
from website.tilings import tiling
from zoo.core.registry import Operator, operators
from zoo.tools.compiling.chips import CHIPS, DEFAULT_CHIPS

_UNSEARCHED = "{ data-search-exclude }"  # or the words of the code would crowd out every other result
_LONGEST_SIGNATURE = 80  # on one line
_CATALOGUE = """# Operators

Where PyTorch has `torch.nn.functional.NAME` or `torch.NAME`, `zoo.NAME` has its arguments, layout and
results, on JAX or NumPy arrays. `inplace=True` is refused, `axis=` and `keepdims=` are accepted wherever
`dim=` and `keepdim=` are, and an operator's page lists any other difference. Every operator takes float32,
bfloat16 and float16, sums in float32, accepts any shape, and works under `jit`, `vmap`, `checkpoint`, `scan`
and `shard_map`. All but [four for inference](../limits.md) work under `grad`.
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
    files = {TILES, *OPS.rglob("[!_]*.py"), *TEMPLATES.rglob("[!_]*.py")}
    sources = write_sources({file for file in files if "cases" not in file.relative_to(ROOT).parts}, folder)
    return [f"{folder.name}/index.md", *nav, {"Source": sources}]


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
            sections["Example"] = _example("\n".join(text for _, text in value))
        elif isinstance(section, griffe.DocstringSectionAdmonition):
            sections[section.title or "Note"] = value.contents
        else:
            sections[section.kind.value.capitalize()] = "\n\n".join(item.description for item in value)
    sections |= {
        f"Kernel {_UNSEARCHED}": kernel_tabs(op),
        "Tiling": tiling(op, folder),
        "Targets": _targets(op),
        f"Source {_UNSEARCHED}": _source(op),
    }
    body = [f"## {title}\n\n{text}" for title, text in sections.items()]
    return "\n\n".join([f"# {op.name}", _signature(op), *description, _lessons(op), *body]) + "\n"


def _signature(op: Operator) -> str:
    parameters = inspect.signature(op.fn).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters]
    text = f"zoo.{op.name}{inspect.Signature(bare)}"
    if len(text) > _LONGEST_SIGNATURE:
        lines = [str(p) for p in bare]
        if "*" in text.split(", "):
            lines.insert([p.kind for p in bare].index(inspect.Parameter.KEYWORD_ONLY), "*")
        text = "\n".join([f"zoo.{op.name}(", *(f"    {line}," for line in lines), ")"])
    return fenced(text, ".python .signature")


def _example(session: str) -> str:
    """With its imports, so that a copy runs."""
    modules = {"jax": "jax", "jnp": "jax.numpy as jnp", "zoo": "zoo"}
    used = [module for name, module in modules.items() if re.search(rf"\b{name}\.", session)]
    return fenced(f">>> import {', '.join(used)}\n{session}", ".pycon")


def _lessons(op: Operator) -> str:
    links = [
        f"[{title_of(notebook)}](../{notebook.relative_to(ROOT).with_suffix('.md').as_posix()})"
        for notebook in lessons_of(op)
    ]
    return f"**Lesson{'s' * (len(links) > 1)}:** {' · '.join(links)}\n{{ .taught data-search-exclude }}"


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
    own, *used = dict.fromkeys([*files_of(op), main_launch(op.name)[0].file])
    uses = f" It uses {', '.join(map(link_to, sorted(used)))}." if used else ""
    return f"The operator and its reference are in {link_to(own)}.{uses}"
