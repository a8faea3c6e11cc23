"""What `zoo.torch.accelerate` ran on the zoo, and what it left."""

import collections
from collections.abc import Sequence

from zoo.tools.tables import Tabular


class Report(Tabular):
    """`calls` counts the forward calls that ran on kernels, by the operator's name."""

    def __init__(self) -> None:
        self.calls: collections.Counter[str] = collections.Counter()
        self._stayed: collections.Counter[tuple[str, str]] = collections.Counter()

    def count_stay(self, name: str, reason: str) -> None:
        self._stayed[name, reason] += 1

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        rows = [[name, str(count), "zoo", ""] for name, count in self.calls.most_common()]
        rows += [[name, str(count), "PyTorch", why] for (name, why), count in self._stayed.most_common()]
        return ["Function", "Calls", "Ran on", "Why it stayed"], rows or [["none called", "", "", ""]]
