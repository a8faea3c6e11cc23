"""Speed challenges: time an answer beside the zoo's kernel, and draw every attempt."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from zoo.tools.bench import race
from zoo.tools.roofline import measure_roofline
from zoo.tools.tables import duration

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROUNDS = 9
_ATTEMPTS_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Challenge:
    """What makes an exercise a speed challenge. The clock informs, and only the budgets decide.

    Attributes:
        start: The slow, right kernel that the stub holds.
        peer: The zoo's way to the same result.
        arguments: Makes the arrays that are timed.
        flops: The least arithmetic that the job needs.
        budgets: Checks of counts, which `start` fails.
        attempts: Each right answer that this process has graded, compiled.
    """

    start: Callable[..., Any]
    peer: Callable[..., Any]
    arguments: Callable[[], Sequence[Any]]
    flops: int
    budgets: Sequence[Callable[..., str]]
    attempts: list[Callable[..., Any]] = dataclasses.field(default_factory=list)

    def run(self, answer: Callable[..., Any] | None) -> tuple["Figure", float]:
        """Race the start, the latest attempts and the zoo's kernel, and draw them with the roofline.

        Earlier attempts are timed again, because a machine's speed drifts. If there is an answer, the
        number that this gives is its time over the zoo's.
        """
        arrays = [jnp.asarray(x) for x in self.arguments()]
        if answer:
            # Traced afresh and compiled now, so that it stays as it is when the learner edits a helper.
            self.attempts.append(jax.jit(lambda *xs: answer(*xs)).lower(*arrays).compile())
        yours = [(f"your attempt {n}", fn) for n, fn in enumerate(self.attempts, 1)]
        contenders = {
            "the starting kernel": jax.jit(self.start),
            **dict(yours[-_ATTEMPTS_SHOWN:]),
            "the zoo's kernel": jax.jit(self.peer),
        }
        times = race([partial(fn, *arrays) for fn in contenders.values()], rounds=_ROUNDS)
        best = list(map(min, times))  # other programs can only add to a time

        results = jax.tree.leaves(jax.eval_shape(self.peer, *arrays))
        traffic = sum(x.size * x.dtype.itemsize for x in [*arrays, *results])
        chart = _chart(list(contenders), best, measure_roofline().seconds(self.flops, traffic))
        return chart, best[-2] / best[-1]


def _chart(names: Sequence[str], seconds: Sequence[float], least: float) -> "Figure":
    """A bar for each time, as a multiple of the last, and a line at the `least` time."""
    from zoo.tools.plots import BLUE, GREEN, ORANGE, Picture

    ratios = [time / seconds[-1] for time in seconds]
    colours = ["darkgrey", *[BLUE] * (len(names) - 2), ORANGE]
    figure = Picture(figsize=(7.4, 1.35 + 0.38 * len(names)), layout="constrained", facecolor="white")
    axes = figure.subplots()
    bars = axes.barh(names, ratios, height=0.62, color=colours)
    labels = [f"{ratio:.2f}× ({duration(time)})" for ratio, time in zip(ratios, seconds, strict=True)]
    axes.bar_label(bars, labels, padding=4, fontsize=9, bbox={"color": "white", "pad": 1})
    roof = f"the roofline: this machine's memory and arithmetic need about {duration(least)}"
    axes.axvline(least / seconds[-1], color=GREEN, linestyle="--", label=roof)
    axes.set(
        xlabel="best time, as a multiple of the zoo's (shorter is faster)",
        xlim=(0, 1.3 * max(*seconds, least) / seconds[-1]),
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", frameon=False, fontsize=9)
    return figure
