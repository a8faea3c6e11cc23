"""The training loop, for any model.

A step is a function of the state and the step's number, and of nothing else: its batch and its random
numbers are drawn from the seed and that number. So a checkpoint needs to hold only the state, and a run
that is resumed from one goes on exactly as if it had never stopped.
"""

import contextlib
import dataclasses
import errno
import json
import math
import os
import signal
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

import filelock
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from recipes.train import checkpoints
from recipes.train.folder import VERSION, Row, RunFolder
from recipes.train.hosts import highest_of_hosts, is_first_host, on_first_host, say
from recipes.train.report import Meter, plot_loss
from recipes.train.settings import RunSettings

Settings = TypeVar("Settings", bound=RunSettings)
State = TypeVar("State")
Metrics = Mapping[str, Any]  # numbers, or arrays that hold one
_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


class Run(Generic[Settings]):
    """A run of a recipe in a folder. Nothing is written until `train` is called.

    With several hosts, all of them share the folder and make the same calls. Each writes its own part of
    a checkpoint, and the first writes everything else.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        settings: Settings,
        *,
        resume: bool = False,
        overwrite: bool = False,
    ) -> None:
        if resume and overwrite:
            raise ValueError("Give --resume or --overwrite, but not both.")
        self.folder, self.settings, self.resume, self.overwrite = RunFolder(out), settings, resume, overwrite
        saved = self._check({})
        self.version: int = saved["version"] if resume and saved else VERSION
        self._owns_adapter = False

    def train(
        self,
        state: State,
        *,
        step: Callable[[State, int], tuple[State, Metrics]],
        evaluate: Callable[[State, int], Metrics],
        export: Callable[[State, Path], None],
        inputs: dict[str, str],
        unit: str,
        export_adapter: Callable[[State, Path], None] | None = None,
    ) -> State:
        """Train from a first state, or from the newest checkpoint, and give the last state.

        Args:
            state: A pytree of JAX arrays, such as the weights and the optimizer's state.
            step: Takes a state and a step's number, from 1. Gives the next state, and metrics that include
                "loss" and `unit`. It may donate the state.
            evaluate: Gives metrics on held-out data before each checkpoint: "val_loss", and any other "val_".
            export: Writes the model's files into an empty folder. It runs on the first host only.
            inputs: A digest of each input, by its flag. A run is not resumed if one has changed.
            unit: The metric that counts a step's work, such as "tokens".
            export_adapter: As `export`, for a LoRA adapter's files.

        Raises:
            OSError: The folder cannot be written to, as when the disk is full.
            FloatingPointError: A metric or the state is not finite.
            SystemExit: After Ctrl-C or SIGTERM, once a checkpoint and the model are written.
        """
        folder, steps = self.folder, self.settings.steps
        if export_adapter and folder.has_foreign_adapter():
            if not self.resume:
                raise FileExistsError(
                    f"{folder.adapter} is in the way, and is not from a run. Give another --out."
                )
            say(f"{folder.adapter} is not this run's, so it is kept. To write the run's own, move it away.")
            export_adapter = None
        self._owns_adapter = export_adapter is not None
        exports = {folder.model: export} | ({folder.adapter: export_adapter} if export_adapter else {})
        with _noting_signals() as signals, self._claimed(inputs):
            done = resumed_at = max(folder.saved_steps(), default=0)
            if done:
                state = self._restore(state, done)
                say(f"Resuming {folder.path} after step {done} of {steps}.")
            rows = on_first_host(lambda: self._begin(done, inputs))
            stop = 0
            with Meter(done, steps, unit, silent=not is_first_host() or done == steps) as meter:
                while done < steps and not stop:
                    done += 1
                    state, metrics = step(state, done)
                    row = {"step": done} | self._finite(metrics, done, rows)
                    if due := done % self.settings.save_every == 0 or done == steps:
                        row |= self._finite(evaluate(state, done), done, rows)
                    stop = highest_of_hosts(max(signals, default=0))
                    if due or stop:
                        self._finite({"largest weight": _largest(state)}, done, rows)
                    self._record(row, rows)
                    if due or stop:
                        self._save(state, done, rows)
                    meter.show(row)
            is_unchecked = done == resumed_at and not checkpoints.is_sealed(folder.checkpoint(done))
            if is_unchecked and folder.has_model():
                say("The checkpoint has no checksums, so the model is kept. To write it again, move it away.")
                del exports[folder.model]
            if exports:
                self._export(exports, state, rows)
        if stop and done < steps:
            say(f"Stopped and saved after step {done}. To go on, pass --resume --out {folder.path}")
            raise SystemExit(128 + stop)
        say(f"The model is in {folder.model}")
        if export_adapter:
            say(f"The adapter alone is in {folder.adapter}")
        return state

    def _check(self, inputs: dict[str, str]) -> dict[str, Any] | None:
        """Refuse a run that would lose something, and give what settings.json holds."""
        folder, saved = self.folder, self.folder.read_settings()
        if not self.resume:
            if saved is not None and not self.overwrite:
                raise FileExistsError(
                    f"{folder.path} already holds a run. Pass --resume to continue it, --overwrite to "
                    "replace it, or another --out."
                )
            return saved
        self.settings.resumed(folder, dataclasses.asdict(self.settings))
        for name, digest in inputs.items():
            if saved is not None and saved["inputs"].get(name) != digest:
                raise ValueError(
                    f"The contents of {name} have changed since the run in {folder.path} began, so it cannot "
                    "be resumed. Restore them, or start a new run in another --out."
                )
        if (done := max(folder.saved_steps(), default=0)) > self.settings.steps:
            raise ValueError(
                f"--steps is {self.settings.steps}, but {folder.path} is already at step {done}."
            )
        if folder.has_lost_its_checkpoints():
            raise ValueError(
                f"{folder.checkpoints} holds no checkpoint, so the run would start again and replace its "
                "results. Restore the checkpoints, give another --out, or start again with --overwrite."
            )
        return saved

    @contextlib.contextmanager
    def _claimed(self, inputs: dict[str, str]) -> Iterator[None]:
        """Make the folder, and keep other runs out of it. The system drops the lock if the process dies."""
        folder, lock = self.folder, filelock.FileLock(self.folder.lock, timeout=0)

        def claim() -> None:
            folder.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise OSError(
                    f"Another run is using {folder.path}. Stop it, or give another --out."
                ) from None
            self._check(inputs)  # again, because only now can nothing change
            if not self.resume:
                with self._writing(folder.settings):
                    if self.overwrite:
                        folder.clear()
                    self._write_settings(inputs)
            for newest in folder.saved_steps()[-1:]:
                if cause := checkpoints.damage(folder.checkpoint(newest)):
                    raise self._damaged(cause)

        digest = zlib.crc32(repr((self.settings, inputs)).encode()) // 2
        if highest_of_hosts(digest) != -highest_of_hosts(-digest):
            raise ValueError(
                "The hosts differ in their settings or data. Give each the same command and files."
            )
        try:
            on_first_host(claim)
            if highest_of_hosts(int(not folder.settings.exists())):
                raise ValueError("--out must be one folder that all the hosts share.")
            yield
        finally:
            lock.release()

    def _begin(self, done: int, inputs: dict[str, str]) -> list[Row]:
        """Go back to the checkpoint, now that it has been read, and give the metrics up to it."""
        with self._writing(self.folder.path):
            self.folder.tidy()
            if self.resume:  # a new run wrote them when it claimed the folder
                self._write_settings(inputs)
            return self.folder.rewind_metrics(done)

    def _write_settings(self, inputs: dict[str, str]) -> None:
        self.folder.write_settings(
            self.version, self.settings.RECIPE, dataclasses.asdict(self.settings), inputs, self._owns_adapter
        )

    @contextlib.contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        """Turn a failed write into one line. orbax, tensorstore and safetensors have errors of their own."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(OSError):  # give back the room that half a checkpoint takes
                self.folder.tidy()
            no_room = [cause for cause in _NO_ROOM if cause in str(error)]
            problem = f"{no_room[0]}. Free some space" if no_room else f"{_first_line(error)}. Mend that"
            out = self.folder.path
            again = f"pass --resume --out {out}" if self.folder.settings.exists() else "start again"
            raise OSError(f"Cannot write {path}: {problem}, then {again}") from error

    def _finite(self, metrics: Metrics, step: int, rows: list[Row] | None) -> Row:
        """The metrics as plain numbers, with the loss first."""
        row = {name: np.asarray(metrics[name]).item() for name in sorted(metrics, key="loss".__ne__)}
        for name, value in row.items():
            if not math.isfinite(value):
                on_first_host(lambda: self._plot(rows))
                saved = self.folder.saved_steps()
                kept = f"is {self.folder.checkpoints / str(saved[-1])}" if saved else "does not exist yet"
                raise FloatingPointError(
                    f"Training stopped at step {step}: the {name} is not finite ({value}). The last good "
                    f"checkpoint {kept}. Try --resume with a lower --learning-rate."
                )
        return row

    def _record(self, row: Row, rows: list[Row] | None) -> None:
        if rows is not None:  # which only the first host has
            rows.append(row)
            with self._writing(self.folder.metrics), self.folder.metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")

    def _save(self, state: Any, step: int, rows: list[Row] | None) -> None:
        draft = self.folder.draft_checkpoint(step)

        def finish() -> None:
            checkpoints.seal(draft)
            draft.rename(self.folder.checkpoint(step))
            self.folder.tidy()

        with self._writing(self.folder.checkpoints / str(step)):
            checkpoints.save(draft, state)
            on_first_host(finish)
        if step < self.settings.steps:
            on_first_host(lambda: self._plot(rows))

    def _restore(self, like: State, step: int) -> State:
        try:
            return checkpoints.restore(self.folder.checkpoint(step), like)
        except Exception as error:  # orbax and tensorstore have no error of their own
            raise self._damaged(_first_line(error)) from error

    def _damaged(self, cause: str) -> ValueError:
        *earlier, last = self.folder.saved_steps()
        fix = (
            f"or move it away to resume from step {earlier[-1]}"
            if earlier
            else "since there is no earlier one"
        )
        return ValueError(
            f"Cannot read {self.folder.checkpoints / str(last)}: it is damaged ({cause}). "
            f"Nothing was changed. Restore it from a copy, {fix}."
        )

    def _export(
        self, exports: Mapping[Path, Callable[[State, Path], None]], state: State, rows: list[Row] | None
    ) -> None:
        whole = multihost_utils.process_allgather(state, tiled=True) if jax.process_count() > 1 else state

        def write() -> None:
            for destination, export in exports.items():
                with self._writing(destination), self.folder.drafts(destination) as drafts:
                    export(whole, drafts)
            self._plot(rows)

        on_first_host(write)

    def _plot(self, rows: list[Row] | None) -> None:
        if rows:
            with self._writing(self.folder.plot), self.folder.drafts(self.folder.path) as drafts:
                plot_loss(rows, drafts / self.folder.plot.name)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200].rstrip(".")


@jax.jit
def _largest(state: Any) -> jax.Array:
    """The largest magnitude in a pytree, or infinity if it holds a NaN."""
    sizes = (jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)).max(initial=0) for x in jax.tree.leaves(state))
    return jnp.stack(list(sizes)).max()


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list. An exception could strike inside a step, or get lost inside JAX."""
    noted: list[int] = []

    def note(number: int, _: object) -> None:
        noted.append(number)
        signal.signal(number, signal.SIG_DFL)
        with contextlib.suppress(OSError):  # Ctrl-C may also have ended the reader of a pipe
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop without saving.\n")

    on_main_thread = threading.current_thread() is threading.main_thread()  # no other can take signals
    before = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM) if on_main_thread}
    try:
        yield noted
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
