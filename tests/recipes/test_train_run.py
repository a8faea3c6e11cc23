"""The run machinery, on a model of three numbers."""

import dataclasses
import errno
import json
import os
import shutil
import signal
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from recipes.train.folder import RunFolder
from recipes.train.run import Run
from recipes.train.settings import RunSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Toy(RunSettings):
    RECIPE = "toy"
    rate: float = 0.25


def train(out, *, steps=6, rate=0.25, data="digest", during=lambda n, state: state, **options):
    def step(state, n):
        error = state["w"] - np.random.default_rng(n).normal(size=3).astype(np.float32)
        return during(n, {"w": state["w"] - rate * error}), {"loss": (error**2).mean(), "rows": 3}

    def export(state, folder):
        (folder / "config.json").write_text(json.dumps(state["w"].tolist()))

    Run(out, Toy(steps=steps, save_every=2, rate=rate), **options).train(
        {"w": jnp.ones(3)},
        step=step,
        evaluate=lambda state, n: {"val_loss": state["w"][0] ** 2},
        export=export,
        inputs={"--data": data},
        unit="rows",
    )
    return results(out)


def results(out):
    return (out / "model/config.json").read_text(), (out / "metrics.jsonl").read_text()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    train(out)
    return out


def test_a_run_leaves_its_files(finished):
    rows = [json.loads(line) for line in (finished / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert [row["step"] for row in rows if "val_loss" in row] == [2, 4, 6]
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == ["4", "6"]
    assert (finished / "loss.png").read_bytes().startswith(b"\x89PNG")
    saved = json.loads((finished / "settings.json").read_text())
    assert (saved["version"], saved["settings"]["rate"]) == (3, 0.25)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(tmp_path, finished, number):
    def interrupt(n, state):
        if n == 3:
            os.kill(os.getpid(), number)
        return state

    handler = signal.getsignal(number)
    with pytest.raises(SystemExit) as stopped:
        train(tmp_path, during=interrupt)
    assert stopped.value.code == 128 + number and signal.getsignal(number) == handler
    assert RunFolder(tmp_path).saved_steps() == [2, 3]
    assert train(tmp_path, resume=True) == results(finished)


def test_resuming_drops_what_a_kill_left_half_written(tmp_path, finished):
    train(tmp_path, steps=2)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "loss": 9}\n{"step": 4, "lo')
    for name in ("4.orbax-checkpoint-tmp", "4.draft.orbax-checkpoint-tmp", "4.draft"):
        (tmp_path / "checkpoints" / name).mkdir()
    assert train(tmp_path, resume=True) == results(finished)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["4", "6"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "already holds a run"),
        ({"resume": True, "overwrite": True}, "not both"),
        ({"resume": True, "rate": 0.5}, "--rate was 0.25"),
        ({"resume": True, "data": "other"}, "contents of --data have changed"),
        ({"resume": True, "steps": 5}, "already at step 6"),
    ],
)
def test_a_refused_run_changes_nothing(finished, changes, message):
    before = results(finished), (finished / "settings.json").read_text()
    with pytest.raises((ValueError, OSError), match=message):
        train(finished, **changes)
    assert (results(finished), (finished / "settings.json").read_text()) == before


def test_there_must_be_a_run_to_resume(tmp_path):
    with pytest.raises(ValueError, match="no run to resume"):
        train(tmp_path / "typo", resume=True)
    assert not (tmp_path / "typo").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 4}, "version 4"),
        ({"recipe": "other"}, "a run of other"),
        ({"settings": {"colour": 1}}, "unknown setting 'colour'"),
        ({"settings": {"steps": "six"}}, "--steps cannot be 'six'"),
        ({"settings": None}, "damaged"),
    ],
)
def test_settings_that_cannot_be_trusted_are_refused(tmp_path, finished, changes, message):
    saved = json.loads((finished / "settings.json").read_text())
    (tmp_path / "settings.json").write_text(json.dumps(saved | changes))
    with pytest.raises(ValueError, match=message):
        train(tmp_path, resume=True)


@pytest.mark.parametrize("name", ["settings.json", "metrics.jsonl", "model"])
def test_overwriting_spares_files_that_no_run_wrote(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match=f"{name} is in the way"):
        train(tmp_path, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_overwriting_removes_only_the_runs_own_files(tmp_path):
    train(tmp_path, steps=2)
    notes = [tmp_path / name for name in ("notes.txt", "model/README.md", "checkpoints/notes.txt")]
    for note in notes:
        note.write_text("mine")
    _, metrics = train(tmp_path, steps=1, overwrite=True)
    assert metrics.count("\n") == 1 and RunFolder(tmp_path).saved_steps() == [1]
    assert [note.read_text() for note in notes] == ["mine"] * 3


def test_two_runs_cannot_share_a_folder(tmp_path):
    def intrude(n, state):
        with pytest.raises(OSError, match="Another run is using"):
            train(tmp_path, overwrite=True)
        return state

    assert train(tmp_path, steps=1, during=intrude)[1].count("\n") == 1


@pytest.mark.parametrize(
    ("step", "w", "name"),
    [(3, [np.nan, 0, 0], "loss"), (4, [1e30, 0, 0], "val_loss"), (4, [0, np.nan, 0], "largest weight")],
)
def test_a_value_that_is_not_finite_stops_the_run(tmp_path, step, w, name):
    with pytest.raises(FloatingPointError, match=rf"step 4: the {name} is not finite.*checkpoints.2"):
        train(tmp_path, during=lambda n, state: {"w": jnp.array(w)} if n == step else state)
    assert RunFolder(tmp_path).saved_steps() == [2]
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text() and not (tmp_path / "model").exists()


def everything_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_a_bit(file):
    contents = bytearray(file.read_bytes())
    contents[len(contents) // 2] ^= 1
    file.write_bytes(contents)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda file: file.write_bytes(b""), os.remove])
def test_damage_to_any_file_of_a_checkpoint_is_named_and_costs_nothing(tmp_path, finished, damage):
    out = shutil.copytree(finished, tmp_path / "run")
    for file, contents in everything_in(out / "checkpoints/6").items():
        if (file.name, damage) != ("checksums.json", os.remove):  # which makes it a released checkpoint
            damage(file)
            before = everything_in(out)
            with pytest.raises(ValueError, match=r"checkpoints.6: it is damaged.*resume from step 4"):
                train(out, steps=8, resume=True)
            assert everything_in(out) == before
            file.write_bytes(contents)
    (out / "checkpoints/6").rename(tmp_path / "moved away")
    assert train(out, resume=True) == results(finished)


def test_an_unreadable_checkpoint_without_checksums_is_named(tmp_path):
    train(tmp_path, steps=2)
    (tmp_path / "checkpoints/2/checksums.json").unlink()
    for file in everything_in(tmp_path / "checkpoints"):
        file.write_bytes(b"")
    before = everything_in(tmp_path)
    with pytest.raises(ValueError, match=r"Cannot read .*checkpoints.2.*no earlier one"):
        train(tmp_path, resume=True)
    assert everything_in(tmp_path) == before


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize("removed", [["checkpoints"], ["checkpoints", "model"]])
def test_a_run_whose_checkpoints_were_deleted_does_not_start_again(tmp_path, steps, removed):
    train(tmp_path, steps=steps)
    for name in removed:
        shutil.rmtree(tmp_path / name)
    before = everything_in(tmp_path)
    with pytest.raises(ValueError, match="holds no checkpoint"):
        train(tmp_path, resume=True)
    assert everything_in(tmp_path) == before


FULL = os.strerror(errno.ENOSPC)


@pytest.mark.parametrize("calls", [0, 1], ids=["the first time", "later"])
@pytest.mark.parametrize(
    ("place", "error"),
    [
        ("orbax.checkpoint.Checkpointer.save", ValueError(f"RESOURCE_EXHAUSTED:\n[OS error 28: {FULL}]")),
        ("recipes.train.run.plot_loss", OSError(errno.ENOSPC, FULL)),
    ],
    ids=["checkpoint", "plot"],
)
def test_a_full_disk_can_be_resumed_from(tmp_path, finished, monkeypatch, place, error, calls):
    def fill_up(n, state):
        if n == 2 * calls + 1:
            patch.setattr(place, mock.Mock(side_effect=error))
        return state

    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"^[^\n]*{FULL}. Free some.*--resume"):
        train(tmp_path, during=fill_up)
    assert train(tmp_path, resume=True) == results(finished)
