"""The settings of `superres`. They are apart from the recipe so that `--help` need not load it."""

import dataclasses

from recipes.train.settings import RunSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class SuperresSettings(RunSettings):
    RECIPE = "superres"
    MAY_CHANGE = RunSettings.MAY_CHANGE | {"data"}  # the photos may move, but not change

    data: str | None = None
    scale: int = 2
    width: int = 32
    layers: int = 4
    batch_size: int = 4
    learning_rate: float = 5e-3
    steps: int = 2000

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("batch_size", least=1, below=257)
        self.require_range("learning_rate", least=0)
