"""The settings that every recipe has, and which of them may change when a run is resumed."""

import dataclasses
import typing
from collections.abc import Collection
from typing import Any, ClassVar, Self

from recipes.train.folder import RunFolder


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings:
    """A recipe adds its own fields. Each has the name of a flag, and a type that JSON can hold."""

    RECIPE: ClassVar[str]
    MAY_CHANGE: ClassVar[frozenset[str]] = frozenset({"steps", "save_every", "learning_rate"})

    steps: int = 1000
    save_every: int = 250
    seed: int = 0

    def __post_init__(self) -> None:
        for name, kind in typing.get_type_hints(type(self)).items():
            value = getattr(self, name)
            if name.islower() and not isinstance(value, kind | int if isinstance(0.0, kind) else kind):
                raise ValueError(f"{flag(name)} cannot be {value!r}.")
        self.require_range("steps", "save_every", least=1)
        self.require_range("seed", least=0)

    def require_range(self, *names: str, least: float, below: float = 2**31) -> None:
        """Refuse a number that is out of range, or NaN. None stands for a default, and passes."""
        for name in names:
            value = getattr(self, name)
            if value is not None and not least <= value < below:
                rule = f"at least {least}" if value < least else f"below {below}"
                raise ValueError(f"{flag(name)} must be {rule}, but is {value}.")

    def require_choice(self, name: str, choices: Collection[str]) -> None:
        value = getattr(self, name)
        if value is not None and value not in choices:
            raise ValueError(f"{flag(name)} must be one of {', '.join(choices)}, but is {value!r}.")

    @classmethod
    def resumed(cls, folder: RunFolder, changes: dict[str, Any]) -> Self:
        """The settings of the run in a folder, with changes. Those that make it another run are refused."""
        saved = folder.read_settings()
        if saved is None:
            raise ValueError(f"{folder.path} holds no run to resume. Check --out, or leave out --resume.")
        if saved.get("recipe") != cls.RECIPE:
            raise ValueError(f"{folder.path} holds a run of {saved.get('recipe')}, not of {cls.RECIPE}.")
        if unknown := saved["settings"].keys() - {field.name for field in dataclasses.fields(cls)}:
            raise ValueError(f"{folder.settings} has the unknown setting {min(unknown)!r}.")
        old = cls(**saved["settings"])
        for name, value in changes.items():
            if name not in cls.MAY_CHANGE and value != getattr(old, name):
                was = "not given" if getattr(old, name) is None else getattr(old, name)
                raise ValueError(
                    f"{flag(name)} was {was} in {folder.path}, and cannot become {value} with --resume. "
                    "Leave it out, or start a new run in another --out."
                )
        return dataclasses.replace(old, **changes)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
