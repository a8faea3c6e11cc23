"""The folder that a training run leaves.

    settings.json     the recipe, its settings, and a digest of each input
    metrics.jsonl     one line for each step
    loss.png          those lines, drawn
    checkpoints/      the weights and the optimizer's state at the last two saves, each named by its step
    model/            the result
    adapter/          with LoRA, the adapter alone

A process may be killed at any moment. So a file is written under another name and then renamed, and the
lines of a step are on disk before its checkpoint is.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# The version covers everything in the folder, and how the data becomes tokens. A resumed run keeps its own.
#   1   Another model's tokenizer is its tokenizer.json alone, and packed documents get no start token.
#   2   The tokenizer is the one that inference uses, with its start token.
#   3   A JSONL file of chats, pairs or texts is read as records, and not as plain text.
FORMAT, VERSION = "pallas-zoo run", 3
MODEL_FILES = (
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
)
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "generation_config.json")
CHECKPOINTS_KEPT = 2
_DRAFT = ".run-draft-"
_CHECKPOINT = re.compile(r"[0-9]+(?P<unfinished>\.(draft|orbax-checkpoint-tmp).*)?")

Row = dict[str, float]


class RunFolder:
    """The files of one run. It touches no others, so the folder may hold a user's own as well."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.settings, self.metrics = self.path / "settings.json", self.path / "metrics.jsonl"
        self.plot, self.model = self.path / "loss.png", self.path / "model"
        self.checkpoints, self.lock = self.path / "checkpoints", self.path / ".run-lock"
        self.adapter = self.path / "adapter"

    def read_settings(self) -> dict[str, Any] | None:
        """What settings.json holds, or None if a new run can start here without replacing anything."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"--out must be a folder, but {self.path} is a file.")
        own = (self.settings, self.metrics, self.plot, self.checkpoints, self.model)
        taken = [path for path in own if os.path.lexists(path)]
        if not taken:
            return None
        try:
            saved = json.loads(self.settings.read_bytes())
        except (ValueError, FileNotFoundError):
            saved = None
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise ValueError(f"{taken[0]} is in the way, and is not from a readable run. Give another --out.")
        if saved.get("version") not in range(1, VERSION + 1):
            raise ValueError(
                f"{self.settings} has version {saved.get('version')!r}, but this pallas-zoo reads only "
                f"up to version {VERSION}. Upgrade it, or give another --out."
            )
        if not all(isinstance(saved.get(name), dict) for name in ("settings", "inputs")):
            raise ValueError(f"{self.settings} is damaged: it lacks its settings or its inputs.")
        return saved

    def write_settings(
        self, version: int, recipe: str, settings: dict[str, Any], inputs: dict[str, str], owns_adapter: bool
    ) -> None:
        saved = {"format": FORMAT, "version": version, "recipe": recipe, "settings": settings}
        with self.drafts(self.path) as drafts:
            text = json.dumps(saved | {"inputs": inputs, "owns_adapter": owns_adapter}, indent=2)
            (drafts / self.settings.name).write_text(text + "\n", encoding="utf-8")

    @contextlib.contextmanager
    def drafts(self, destination: Path) -> Iterator[Path]:
        """An empty folder, whose files move to `destination` once all of them are whole."""
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=self.path) as drafts:
            yield Path(drafts)
            destination.mkdir(exist_ok=True)
            for file in sorted(Path(drafts).iterdir()):
                shutil.move(file, destination / file.name)

    def saved_steps(self) -> list[int]:
        return sorted(int(path.name) for path, finished in self._checkpoints() if finished)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints.absolute() / str(step)

    def draft_checkpoint(self, step: int) -> Path:
        """Its name while it is being written or removed."""
        return self.checkpoint(step).with_suffix(".draft")

    def has_model(self) -> bool:
        return any((self.model / name).exists() for name in MODEL_FILES)

    def owns_adapter(self) -> bool:
        return bool((self.read_settings() or {}).get("owns_adapter"))

    def has_foreign_adapter(self) -> bool:
        """Whether writing adapter/ would replace something that no run in this folder wrote."""
        is_taken = self.adapter.is_file() or any((self.adapter / name).exists() for name in ADAPTER_FILES)
        return is_taken and not self.owns_adapter()

    def has_lost_its_checkpoints(self) -> bool:
        """Whether there is none, although the run went on past its first."""
        if self.saved_steps():
            return False
        rows = [row for row, _ in self._rows()]
        # A checkpoint follows each held-out loss, and the plot follows that. A kill may come between them.
        return self.has_model() or any("val_loss" in x for x in (rows if self.plot.exists() else rows[:-1]))

    def tidy(self, keep: int = CHECKPOINTS_KEPT) -> None:
        """Remove all but the newest checkpoints, and whatever a killed process left half written."""
        unfinished = [path for path, finished in self._checkpoints() if not finished]
        for path in [*unfinished, *self.path.glob(f"{_DRAFT}*")]:
            shutil.rmtree(path)
        for step in reversed(self.saved_steps()[::-1][keep:]):
            shutil.rmtree(self.checkpoint(step).rename(self.draft_checkpoint(step)))

    def clear(self) -> None:
        """Remove the results of an earlier run."""
        self.tidy(keep=0)
        self.metrics.unlink(missing_ok=True)
        self.plot.unlink(missing_ok=True)
        results: dict[Path, tuple[str, ...]] = {self.model: MODEL_FILES}
        if self.owns_adapter():
            results[self.adapter] = ADAPTER_FILES
        for folder, names in results.items():
            for name in names:
                (folder / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # it stays if it holds a file of the user's
                folder.rmdir()

    def rewind_metrics(self, step: int) -> list[Row]:
        """Cut off the lines after a step, which are about to be written again, and give the rest."""
        kept = list(itertools.takewhile(lambda found: found[0]["step"] <= step, self._rows()))
        with self.metrics.open("ab") as file:
            file.truncate(kept[-1][1] if kept else 0)
        return [row for row, _ in kept]

    def _rows(self) -> Iterator[tuple[Row, int]]:
        """Each readable line of the metrics, and where in the file it ends."""
        end = 0
        for line in self.metrics.read_bytes().splitlines(keepends=True) if self.metrics.exists() else []:
            end += len(line)
            try:
                row = json.loads(line)
            except ValueError:  # torn by a kill or a full disk
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row, end

    def _checkpoints(self) -> list[tuple[Path, bool]]:
        matches = ((path, _CHECKPOINT.fullmatch(path.name)) for path in self.checkpoints.glob("*"))
        return [(path, not match["unfinished"]) for path, match in matches if match and path.is_dir()]
