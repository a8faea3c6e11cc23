"""Perplexity, the sliding window, ring prefill and the pass key."""

import dataclasses
import io
import itertools
import re
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from typer.testing import CliRunner

from recipes.infer import LLM
from recipes.infer.__main__ import app
from recipes.infer.long import reader
from recipes.infer.long.reader import Reader, tokens_of
from recipes.infer.long.ring import ring_of, ring_prefill
from recipes.infer.long.sliding_window import SlidingWindow
from recipes.infer.model import load
from recipes.infer.quality import passkey
from recipes.infer.quality.perplexity import scores
from recipes.infer.sampling import Sampling

IDS = np.random.default_rng(0).integers(256, size=700).tolist()


def run(folder, command, *arguments):
    arguments = [command, "--model", folder, *arguments]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def loss(logits, targets):
    return (np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(targets)), targets]).sum()


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


@pytest.fixture(scope="module")
def llm(folder):
    """With the cache of most readers here, so that they share their compiled code."""
    return LLM(folder, cache_tokens=160)


@pytest.fixture(scope="module")
def one_layer(model, tensors):
    """A model whose keys depend on their own tokens alone, and the reference's weights for it."""
    silent = {name: 0 * w for name, w in tensors.items() if re.search(r"1\.\w+\.(o|down)_proj", name)}
    params = model.params | {"layers": model.params["layers"][:1]}
    return dataclasses.replace(model, params=params), tensors | silent


@pytest.mark.slow
def test_perplexity_predicts_every_token_but_the_first(model, reference):
    *_, score = scores(Reader(model, 160), iter(IDS[:329]))
    parts = [IDS[start : min(start + 161, 329)] for start in (0, 160, 320)]
    expected = sum(loss(reference(part[:-1]), part[1:]) for part in parts)
    assert score.tokens == 328
    assert score.perplexity == pytest.approx(np.exp(expected / 328), rel=1e-5)


@pytest.mark.slow
def test_each_context_begins_with_the_start_token(model, reference):
    tokenizer = Tokenizer.from_str(model.tokenizer.to_str())
    tokenizer.post_processor = processors.TemplateProcessing("<end> $A", special_tokens=[("<end>", 256)])
    model, text = dataclasses.replace(model, tokenizer=tokenizer), 42 * "word"
    ids = tokenizer.encode(text).ids
    *_, score = scores(Reader(model, 160), tokens_of(model, io.StringIO(text)))
    expected = loss(reference(ids[:160]), ids[1:161]) + loss(reference([256, *ids[160:-1]])[1:], ids[161:])
    assert score.loss == pytest.approx(expected, rel=1e-5)


def test_a_file_is_read_in_blocks_that_split_no_word(model, monkeypatch):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "one": 1, "three": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    monkeypatch.setattr(reader, "BLOCK", 16)
    file = io.StringIO(50 * "one three ")
    tokens = tokens_of(dataclasses.replace(model, tokenizer=tokenizer), file)
    assert next(tokens) == 1 and file.tell() <= 32
    assert list(tokens) == [2] + 49 * [1, 2]
    assert len(list(tokens_of(model, io.StringIO(100 * "é")))) == 200  # with no space to cut at


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(folder, tmp_path, encoding):
    (tmp_path / "clean").write_bytes("Café\nau\n".encode())
    (tmp_path / "windows").write_bytes("Café\r\nau\r\n".encode(encoding))
    clean, windows = (run(folder, "perplexity", tmp_path / n, "--context=160") for n in ("clean", "windows"))
    assert "over 8 tokens" in clean.stdout
    assert windows.stdout == clean.stdout


@pytest.mark.slow
@pytest.mark.parametrize("sinks", [0, 3])
def test_a_window_sees_the_sinks_and_the_latest_tokens_at_their_places_in_it(one_layer, reference, sinks):
    model, weights = one_layer
    window = SlidingWindow(model, 150, sinks)
    logits = window.prefill(IDS)  # longer than the model's context
    kept = window.cached.tokens
    assert 150 - window.stride < len(kept) <= 150
    assert kept == IDS[:sinks] + IDS[sinks - len(kept) :]
    np.testing.assert_allclose(logits, reference(kept, weights)[-1], atol=1e-4)


@pytest.mark.slow
def test_a_window_slides_an_8_bit_cache(one_layer, reference):
    model, weights = one_layer
    window = SlidingWindow(model, 8, 2, "int8")
    for token in IDS[:20]:
        logits = window.prefill([token])
    np.testing.assert_allclose(logits, reference(window.cached.tokens, weights)[-1], atol=0.1)


@pytest.mark.slow
def test_generation_runs_past_the_context_in_fixed_memory(model):
    window = SlidingWindow(model, 150, 3)
    tokens = window.generate(window.prefill(IDS[:8]), Sampling(sys.maxsize, ignore_eos=True))
    new = list(itertools.islice(tokens, 700))
    assert len(new) == 700 and len(window.cached.tokens) <= 150
    assert {pool.shape[0] for pools in window.paged.pools for pool in pools} == {5}
    # Read as a prompt, the same text slides at the same tokens.
    assert SlidingWindow(model, 150, 3).prefill(IDS[:8] + new[:-1]).argmax() == new[-1]


def test_learned_positions_are_refused(model):
    config = dataclasses.replace(model.config, model_type="gpt2")
    with pytest.raises(NotImplementedError, match="gpt2 has learned positions"):
        SlidingWindow(dataclasses.replace(model, config=config, params={"positions": None}), 16, 4)


@pytest.mark.slow
def test_ring_prefill_fills_the_cache_as_one_device_does(model, reference):
    on_ring = Reader(model, 160)
    logits = ring_prefill(on_ring, IDS[:131], ring_of(4))
    expected = reference(IDS[:132])
    np.testing.assert_allclose(logits, expected[-2], atol=1e-4)
    np.testing.assert_allclose(on_ring.prefill([IDS[131]]), expected[-1], atol=1e-4)


@pytest.mark.slow
def test_the_ring_command_continues_as_generate_does(folder, llm):
    prompt = 13 * "Ten bytes." + "!"
    result = run(folder, "ring", prompt, "--check", "--max-new-tokens=9")
    assert result.stdout_bytes.decode() == llm.generate(prompt, 9)[0].text + "\n"
    assert float(re.search(r"131 tokens: logits on 1 and 4 devices differ by (\S+)", result.stderr)[1]) < 1e-4


@pytest.mark.slow
def test_a_new_process_gets_virtual_devices():
    program = "import recipes.infer.__main__, recipes.infer.long.ring as ring; print(ring.ring_of(5).size)"
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"5"


@pytest.mark.slow
def test_endless_agrees_with_generate_until_the_window_is_full(folder, llm, tmp_path):
    (tmp_path / "prompt").write_text("A", encoding="utf-8-sig")
    result = run(
        folder, "endless", "--file", tmp_path / "prompt", "--window=150", "--seed=1", "--max-new-tokens=99"
    )
    assert result.stdout_bytes.decode() == llm.generate("A", 99, 0.8, True, seed=1)[0].text + "\n"


@pytest.mark.parametrize("depth", [0, 0.5, 1])
def test_the_pass_key_is_hidden_where_it_says(model, depth):
    trial = passkey.hide(model, 600, depth, seed=0)
    text = model.tokenizer.decode(trial.prompt)
    assert len(trial.prompt) + passkey.ANSWER_TOKENS == 600
    assert text[trial.place :].startswith(f" The pass key is {trial.key}.")
    assert text[trial.place :].count(passkey.FILLER) == 4 * (1 - depth)
    answers = [f" {trial.key}.", f" {trial.key}0", f" 1, or {trial.key}", ""]
    assert [trial.is_found_in(answer) for answer in answers] == [True, False, False, False]


@pytest.mark.slow
def test_a_model_with_random_weights_misses_the_key(folder):
    _, row, total = run(folder, "passkey", "--tokens=264", "--depth=0.5").stdout.splitlines()
    assert (row.split()[0], row.split()[3], total) == ("264", "missed", "Found 0 of 1.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["perplexity", "missing"], "does not exist"),
        (["perplexity", "empty"], "fewer than 2 tokens"),
        (["perplexity", "latin"], "latin is not UTF-8"),
        (["perplexity", "long", "--context=601"], "the model's 600, but got 601"),
        (["perplexity", "long", "--quantize=int2"], "quantize must be"),
        (["report", "empty"], "fewer than 2 tokens"),
        (["passkey", "--tokens=601"], "601 tokens, but the model's context holds 600"),
        (["passkey", "--tokens=20"], "but got only 20"),
        (["passkey", "--depth=nan"], "from 0 to 1"),
        (["endless"], "either a prompt or --file"),
        (["endless", "Hello", "--file=long"], "either a prompt or --file"),
        (["endless", "--file=empty"], "prompt is empty"),
        (["endless", "Hello", "--window=4"], "from 0 to 2 sinks, but got 4"),
        (["ring", "--file=long"], "has 700 tokens, but the model's context holds 600"),
        (["ring", "--file=empty"], "prompt is empty"),
        (["ring", "Hello", "--max-new-tokens=600"], "make 605"),
        (["ring", "Hello", "--devices=5"], "needs 5 devices, but JAX has 4"),
    ],
)
def test_bad_input_gets_one_line(folder, model, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name, data in {"empty": b"", "latin": "café au".encode("latin-1"), "long": 700 * b"x"}.items():
        (tmp_path / name).write_bytes(data)
    result = run(folder, *arguments)
    (line,) = result.stderr.splitlines()
    assert result.exit_code != 0 and message in line
    assert result.stdout == ""
