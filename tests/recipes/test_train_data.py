"""Text, tokens and batches, and the input that `lm` refuses."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from recipes.models.checkpoint import Checkpoint
from recipes.train.__main__ import app
from recipes.train.lm import data
from recipes.train.lm.data import IGNORED, Data
from recipes.train.lm.settings import Settings
from recipes.train.lm.tokenizer import Vocabulary
from tests.recipes.llama_tokenizer import write_tokenizer

TEXT = "Café 東京 \U0001f638 ,  two spaces.\nA second line.\n\n" * 40


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_from_windows_reads_like_a_clean_one(tmp_path, encoding):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert data.read_text(str(tmp_path / "text")) == TEXT


def test_python_brings_enough_text_for_a_first_run():
    assert len(data.read_text(None)) > 300_000


@pytest.mark.parametrize(
    "vocabulary",
    [lambda: Vocabulary.of_characters(TEXT, with_end=False), lambda: Vocabulary.of_byte_pairs([TEXT], 270)],
    ids=["char", "bpe"],
)
def test_the_tokens_hold_the_text_with_its_last_tenth_apart(vocabulary, monkeypatch):
    monkeypatch.setattr(data, "_PIECE", 100)
    vocabulary = vocabulary()
    tokens, cut = data.tokenize(Settings(), TEXT, vocabulary, context=8), len(TEXT) * 9 // 10
    assert vocabulary.tokenizer.decode(tokens.training) == TEXT[:cut]
    assert vocabulary.tokenizer.decode(tokens.held_out) == TEXT[cut:]


@pytest.mark.parametrize(("between", "separator"), [("\n \n\n", None), ("[.]", "[.]")])
def test_packing_ends_each_document(between, separator):
    text = f"a\nb{between}" * 30
    vocabulary = Vocabulary.of_characters(text, with_end=True)
    tokens = data.tokenize(Settings(pack=True, separator=separator), text, vocabulary, context=4)
    assert vocabulary.tokenizer.decode(tokens.held_out, skip_special_tokens=False) == "a\nb<|endoftext|>" * 3


@pytest.mark.parametrize(("version", "expected"), [(1, "▁ a </s>"), (2, "<s> ▁ a </s>")])
def test_a_packed_document_starts_as_a_prompt_does(tmp_path, version, expected):
    (write_tokenizer(tmp_path, {}) / "config.json").write_text('{"eos_token_id": 2}')
    vocabulary = Vocabulary.of_model(Checkpoint(tmp_path), version)
    tokens = data.tokenize(Settings(pack=True), "a\n\n" * 30, vocabulary, context=4)
    assert list(map(vocabulary.tokenizer.id_to_token, tokens.held_out)) == expected.split() * 3


def test_one_token_may_both_start_and_end_a_document(tmp_path):
    (write_tokenizer(tmp_path, {}) / "config.json").write_text('{"eos_token_id": 1}')
    tokens = data.tokenize(Settings(pack=True), "a\n\n" * 30, Vocabulary.of_model(Checkpoint(tmp_path)), 6)
    batch = next(tokens.held_out_batches(2, 2))
    assert batch.positions.tolist() == [[0, 1, 2, 3, 0, 1], [0, 1, 0, 1, 2, 3]]
    assert np.argwhere(batch.targets == IGNORED).tolist() == [[0, 3], [1, 1], [1, 5]]


def test_a_packed_batch_starts_again_at_each_document():
    (batch,) = Data(np.zeros(0), np.array([5, 0, 6, 7, 8, 0, 9]), context=6, end=0).held_out_batches(1, 1)
    assert batch.targets.tolist() == [[0, IGNORED, 7, 8, 0, IGNORED]]
    assert batch.positions.tolist() == [[0, 1, 0, 1, 2, 3]]
    assert batch.segments.tolist() == [[0, 0, 1, 1, 1, 1]]


def test_batches_follow_from_the_seed_and_the_step():
    stream = Data(np.arange(1000), np.zeros(0), context=4)
    batch = stream.batches(0, 1, count=2, rows=3)
    assert (batch.targets == batch.tokens + 1).all()
    assert (stream.batches(0, 1, count=1, rows=6).tokens.ravel() == batch.tokens.ravel()).all()
    assert (stream.batches(0, 2, 2, 3).tokens != batch.tokens).any()
    assert (stream.batches(1, 1, 2, 3).tokens != batch.tokens).any()


def test_evaluation_meets_every_held_out_target_once():
    stream = Data(np.zeros(0), np.arange(31), context=4)
    targets = np.stack([batch.targets for batch in stream.held_out_batches(most=99, rows=3)])
    assert targets[targets != IGNORED].tolist() == list(range(1, 31))
    (spread,) = stream.held_out_batches(most=1, rows=2)
    assert spread.tokens[:, 0].tolist() == [0, 28]


def refusal(out, *flags):
    result = CliRunner().invoke(app, ["lm", "--out", str(out), *map(str, flags)])
    assert result.exit_code in (1, 2) and isinstance(result.exception, SystemExit)
    assert result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1
    assert not out.exists()
    return result.stderr


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"x", "too short"),
        (b"0123456789" * 64, "too short"),
        ("Café".encode("cp1252"), "not UTF-8 text, at byte 3"),
    ],
    ids=["missing", "empty", "blank", "one character", "one token short", "cp1252"],
)
def test_bad_data_gets_one_line(tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "text").write_bytes(contents)
    assert message in refusal(tmp_path / "run", "--data", tmp_path / "text")


def test_a_folder_or_a_huge_file_is_not_read(tmp_path, monkeypatch):
    assert "is not a file" in refusal(tmp_path / "run", "--data", tmp_path)
    monkeypatch.setattr(data, "LARGEST_FILE", 100)
    (tmp_path / "text").write_text("x" * 101)
    assert "larger than the limit" in refusal(tmp_path / "run", "--data", tmp_path / "text")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--arch bert", "one of gpt2, llama, moe"),
        ("--steps 0", "--steps must be at least 1"),
        ("--steps many", "Invalid value for '--steps'"),
        ("--dropout 1", "--dropout must be below 1"),
        ("--learning-rate nan", "--learning-rate must be"),
        ("--learning-rate inf", "--learning-rate must be"),
        ("--heads 3", "--heads must divide --width"),
        ("--arch llama --width 12", "must be even"),
        ("--width 4000000", "GB for its weights"),
        ("--batch-size 2000000000", "GB for a batch"),
        ("--lora 4", "needs --init"),
        ("--experts 4", "needs --arch moe"),
        ("--separator x", "needs --pack"),
        ("--data-parallel 5", "--data-parallel 5 must divide --batch-size"),
        ("--ring-attention 3", "must divide --context"),
        ("--tensor-parallel 8", "key heads"),
        ("--data-parallel 6", "add --cpu-devices 6"),
        ("--hosts 2", "both --coordinator and --hosts"),
        ("--hosts 2 --host-id 2", "below --hosts"),
        ("--hosts 2 --coordinator 127.0.0.1", "ADDRESS:PORT"),
        ("--resume", "no run to resume"),
    ],
)
def test_impossible_settings_get_one_line(tmp_path, text, flags, message):
    assert message in refusal(tmp_path / "run", "--data", text, *flags.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--width 64", "--init has 32"),
        ("--arch gpt2", "--init has llama"),
        ("--context 601", "holds 600"),
        ("--tokenizer char", "cannot be given with --init"),
    ],
)
def test_flags_may_not_contradict_a_pretrained_model(tmp_path, text, folder, flags, message):
    assert message in refusal(tmp_path / "run", "--data", text, "--init", folder, *flags.split())


def test_a_tokenizer_may_not_drop_characters(tmp_path, text):
    (tmp_path / "config.json").write_text(json.dumps({}))
    Vocabulary.of_characters(TEXT.replace("é", ""), with_end=False).write(tmp_path)
    assert "no token for 'é'" in refusal(tmp_path / "run", "--data", text, "--tokenizer", tmp_path)
