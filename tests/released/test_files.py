"""Each file that the release stored opens whole."""

import json
import re

import jax
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import zoo
from recipes.infer import LLM
from recipes.train.__main__ import app
from tests.released import record
from zoo.cli import lab, progress
from zoo.core import tile_cache


def resume(recipe, *flags):
    return CliRunner().invoke(app, [recipe, "--resume", "--out", recipe, *flags])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["lm", "superres"])
def test_a_run_goes_on_as_it_would_have(files, expected, recipe):
    """The language model was fine-tuned with --pack, and today's rules would give it other tokens."""
    for steps in ("3", "4"):
        result = resume(recipe, "--steps", steps)
        assert result.exit_code == 0, result.output
    rows = map(json.loads, (files / recipe / "metrics.jsonl").read_text().splitlines())
    assert [row["loss"] for row in rows] == pytest.approx(expected["losses"][recipe], rel=1e-5)
    assert json.loads((files / recipe / "settings.json").read_text())["version"] == 1


@pytest.mark.slow
def test_a_finished_model_is_not_replaced_from_a_checkpoint_without_checksums(files):
    weights = files / "lm/model/model.safetensors"
    weights.write_bytes(b"the good weights")
    assert "the model is kept" in resume("lm").output
    assert weights.read_bytes() == b"the good weights"


@pytest.mark.slow
def test_a_model_that_was_moved_away_is_written_again(files):
    (files / "lm/model").rename(files / "moved")
    assert resume("lm").exit_code == 0
    np.testing.assert_allclose(
        *(LLM(name).logits(record.TOKENS) for name in ("lm/model", "moved")), atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_quantized_folder_gives_the_same_logits(files, expected, kind):
    np.testing.assert_allclose(LLM(kind).logits(record.TOKENS)[-1], expected["logits"][kind], atol=1e-4)


def test_a_super_resolution_model_gives_the_same_picture(files):
    with Image.open("upscaled.png") as picture:
        difference = np.abs(record.upscaled().astype(int) - np.asarray(picture))
    assert difference.max() <= 1 and difference.mean() < 0.01  # a rare value may round the other way


def test_tuned_tiles_steer_only_the_runner_and_outlast_a_new_search(files, monkeypatch):
    (entry,) = json.loads((files / "tiles.json").read_text())["entries"]
    monkeypatch.setattr(tile_cache, "device_name", lambda platform: entry["device"])
    monkeypatch.setattr(jax, "__version__", entry["jax"])

    def tile(target):
        with zoo.config(target=target):
            return zoo.explain(zoo.tiled(record.double), record.ROW).launches[0].blocks[0].shape[0]

    (cut,) = entry["cuts"]
    assert (tile("runner"), tile("auto"), tile("native")) == (cut["tile"], 8, 8) and cut["tile"] != 8
    tile_cache.store("cpu", {entry["call"]: [tile_cache.Cut(cut["size"], 8, 4)]})
    assert (tile("runner"), tile("auto")) == (cut["tile"], 4)
    assert entry | {"backend": "runner"} in json.loads((files / "tiles.json").read_text())["entries"]


def test_progress(files):
    assert [number for lesson in progress.course() for number in lesson.passed] == ["1.1", "14.2"]


def test_the_lesson_manifest_tells_which_lessons_have_a_newer_version(files):
    hashes = json.loads((files / "lesson-manifest.json").read_text())["files"]
    folder = files / "my lessons"
    for name in hashes:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("my answers")
    (files / "lesson-manifest.json").rename(folder / lab.MANIFEST)

    copied = lab.copy_lessons(folder)
    assert sorted(copied.kept) == sorted(hashes), "a released lesson must keep its path"
    newer = {name for name in hashes if lab._hash((lab.originals() / name).read_bytes()) != hashes[name]}
    assert copied.beside.keys() == newer != set()
    assert {(folder / name).read_text() for name in hashes} == {"my answers"}


@pytest.mark.slow
def test_the_commands_keep_the_keys_of_their_json(files, expected):
    today = record.json_keys()
    for command, keys in expected["json"].items():
        assert set(keys) <= set(today[command]), command


def test_no_file_names_the_folder_that_it_was_written_in(recorded):
    for path in filter(lambda path: path.is_file(), recorded.rglob("*")):
        assert not re.search(rb"/tests/released/", path.read_bytes()), path
