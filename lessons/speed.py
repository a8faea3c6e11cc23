"""Speed challenges: time an answer beside the zoo's kernel, and draw every attempt."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from zoo.tools.bench import race
from zoo.tools.roofline import measure_roofline
from zoo.tools.tables import duration

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROUNDS = 9
_ATTEMPTS_SHOWN = 6


@dataclasses.dataclass(frozen=True)
class Challenge:
    """What makes an exercise a speed challenge. The clock informs, and only the budgets decide.

    Attributes:
        start: The slow, right kernel that the stub holds.
        peer: The zoo's way to the same result.
        arguments: Makes the arrays that are timed.
        flops: The least arithmetic that the job needs.
        budgets: Checks of counts, which `start` fails.
        attempts: The learner's time over the zoo's, for each right answer that this process has timed.
    """

    start: Callable[..., Any]
    peer: Callable[..., Any]
    arguments: Callable[[], Sequence[Any]]
    flops: int
    budgets: Sequence[Callable[..., str]]
    attempts: list[float] = dataclasses.field(default_factory=list)

    def run(self, answer: Callable[..., Any] | None) -> "Figure":
        """Time the zoo's kernel, the start and the answer, if there is one. Draw them with the roofline."""
        arrays = [jnp.asarray(x) for x in self.arguments()]
        # A new lambda is traced afresh, so an edit to a helper of the answer is timed too.
        contenders = [self.peer, self.start] + ([jax.jit(lambda *xs: answer(*xs))] if answer else [])
        times = race([lambda fn=fn: fn(*arrays) for fn in map(jax.jit, contenders)], rounds=_ROUNDS)
        seconds, *others = map(min, times)  # other programs can only add to a time
        # Attempts are minutes apart, and a machine's speed drifts, so each is kept as a ratio.
        start, *latest = (other / seconds for other in others)
        self.attempts.extend(latest)

        results = jax.tree.leaves(jax.eval_shape(self.peer, *arrays))
        traffic = sum(x.size * x.dtype.itemsize for x in [*arrays, *results])
        least = measure_roofline().seconds(self.flops, traffic) / seconds
        return _chart(start, self.attempts, seconds, least)


def _chart(start: float, attempts: Sequence[float], seconds: float, least: float) -> "Figure":
    """A bar for each time. All are multiples of `seconds`, which the zoo's kernel takes."""
    from zoo.tools.plots import BLUE, GREEN, ORANGE, Picture

    yours = [(f"your attempt {n}", ratio, BLUE) for n, ratio in enumerate(attempts, 1)][-_ATTEMPTS_SHOWN:]
    names, ratios, colours = zip(
        ("the starting kernel", start, "darkgrey"), *yours, ("the zoo's kernel", 1, ORANGE), strict=True
    )
    figure = Picture(figsize=(7.4, 1.35 + 0.38 * len(names)), layout="constrained", facecolor="white")
    axes = figure.subplots()
    bars = axes.barh(names, ratios, height=0.62, color=colours)
    labels = [f"{ratio:.2f}× ({duration(ratio * seconds)})" for ratio in ratios]
    axes.bar_label(bars, labels, padding=4, fontsize=9, bbox={"color": "white", "pad": 1})
    roof = f"the roofline: this machine's memory and arithmetic need about {duration(least * seconds)}"
    axes.axvline(least, color=GREEN, linestyle="--", label=roof)
    axes.set(
        xlabel="best time, as a multiple of the zoo's (shorter is faster)",
        xlim=(0, 1.3 * max(*ratios, least)),
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", frameon=False, fontsize=9)
    return figure
