"""The results as a table, a chart and a JSON file, and what has become slower since an earlier file."""

import dataclasses
import json
import os
import platform
import statistics
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measure import PYTORCH, XLA, Result
from zoo.tools.plots import BLUE, ORANGE
from zoo.tools.roofline import measure_roofline
from zoo.tools.tables import duration, metric

VERSION = 1
# For the geometric mean of a group's rows, or of those whose names start with one of some words.
MEAN_TARGETS: dict[str, dict[tuple[str, ...], float]] = {
    "forward": {(): 0.65, ("matmul", "conv", "attention"): 0.9},
    "forward + backward": {(): 0.8},
    "GPU forward": {(): 1.15},
    "GPU forward + backward": {(): 1.4},
}
NOISE = 1.25  # a ratio counts as a regression once it has grown by more than this factor

Ratios = dict[tuple[str, str], float]  # by group and name


def table(results: Sequence[Result]) -> str:
    """In Markdown, which reads as well in a terminal."""
    lines = []
    for group in dict.fromkeys(result.group for result in results):
        chosen = [result for result in results if result.group == group]
        rows = [_cells(result) for result in chosen]
        rows.insert(0, {title: _capital(group) if title == "row" else title for title in rows[0]})
        widths = {title: max(len(row[title]) for row in rows) for title in rows[0]}
        rows.insert(1, {title: "-" * width for title, width in widths.items()})
        lines += ["| " + " | ".join(row[t].ljust(w) for t, w in widths.items()) + " |" for row in rows]
        for words, target in MEAN_TARGETS.get(group, {}).items():
            if some := [result for result in chosen if result.name.startswith(words or "")]:
                lines += ["", _mean(some, words, target)]
        lines.append("")
    return "\n".join(lines)


def _mean(results: Sequence[Result], words: Sequence[str], target: float) -> str:
    ours = statistics.geometric_mean(result.ratio for result in results)
    which = f", of the {', '.join(words)} rows" if words else ""
    line = f"Geometric mean over PyTorch{which}: {ours:.2f}, where the target is {target:.2f}."
    plain = [result.ratio / result.ratios[XLA] for result in results if XLA in result.ratios]
    return f"{line} Plain XLA's is {statistics.geometric_mean(plain):.2f}." if plain else line


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


def _cells(result: Result) -> dict[str, str]:
    cells = {"row": result.name, "zoo": duration(result.seconds)}
    ratio = f"{result.ratio:.2f}" + (" (short)" if result.target and result.ratio > result.target else "")
    if result.roofline_fraction is None:
        cells |= {"peer": result.peer, "over the peer": ratio}
        cells["target"] = f"{result.target:.2f}" if result.target else ""
    else:
        cells |= {"over PyTorch": ratio, "over XLA": f"{result.ratios[XLA]:.2f}"}
        cells["of the roofline"] = f"{result.roofline_fraction:.0%}"
        peaks = (metric(result.peak_bytes[name], "B") for name in ("zoo", PYTORCH, XLA))
        cells["memory: zoo, PyTorch, XLA"] = ", ".join(peaks)
    return cells | {"compiling": f"{result.compile_seconds:.1f} s"}


def chart(results: Sequence[Result]) -> Figure:
    """Each row that races PyTorch, as a bar from the tie at 1."""
    results = [result for result in results if result.peer == PYTORCH]
    groups = [[r for r in results if r.group == group] for group in dict.fromkeys(r.group for r in results)]
    figure = Figure(figsize=(7.5, 0.8 + 0.23 * len(results) + 0.45 * len(groups)), layout="constrained")
    if not groups:
        return figure
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=list(map(len, groups)))
    for (axes,), rows in zip(panels, groups, strict=True):
        names = [row.name for row in rows]
        colours = [BLUE if row.ratio <= 1 else ORANGE for row in rows]
        axes.barh(names, [row.ratio - 1 for row in rows], left=1, color=colours)
        if plain := [row.ratio / row.ratios[XLA] for row in rows if XLA in row.ratios]:
            axes.plot(plain, names, "k|", markersize=9)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.set_title(_capital(rows[0].group), loc="left", fontsize=11)
    axes.set_xlabel("time over PyTorch's: left of 1 is faster\nbars are the zoo, and marks are plain XLA")
    return figure


def write(results: Sequence[Result], folder: Path) -> None:
    machine = {
        "processor": platform.machine(),
        "cores": os.cpu_count(),
        "roofline": dataclasses.asdict(measure_roofline()),
        **{name: version(name) for name in ("jax", "torch", "transformers")},
    }
    contents = {"version": VERSION, "machine": machine, "results": list(map(dataclasses.asdict, results))}
    (folder / "results.json").write_text(json.dumps(contents, indent=1) + "\n", encoding="utf-8")
    (folder / "results.md").write_text(table(results), encoding="utf-8")
    chart(results).savefig(folder / "results.png", dpi=100)


def read_ratios(path: Path) -> Ratios:
    try:
        contents = json.loads(path.read_bytes())
        if contents["version"] != VERSION:
            raise ValueError(f"it has version {contents['version']!r}, and this code reads {VERSION}")
        return {(r["group"], r["name"]): float(Result(**r).ratio) for r in contents["results"]}
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{path} is not a results.json of these benchmarks: {error}.") from None


def regressions(results: Sequence[Result], old: Ratios) -> list[str]:
    """Ratios are compared, not times, so the earlier file may come from a faster or a slower machine."""
    return [
        f"{r.group}, {r.name}: the ratio to {r.peer} rose from {before:.2f} to {r.ratio:.2f}"
        for r in results
        if (before := old.get((r.group, r.name))) and r.ratio > NOISE * before
    ]
