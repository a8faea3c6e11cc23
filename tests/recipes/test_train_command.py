"""Whole runs of `lm`: what they leave, and that a killed or distributed run is the same run."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from typer.testing import CliRunner

from recipes.infer import LLM
from recipes.models.checkpoint import Checkpoint
from recipes.models.tokenizer import special_tokens
from recipes.train.__main__ import app
from tests.recipes.llama_tokenizer import write_tokenizer

pytestmark = pytest.mark.slow

TEXT = "The quick brown fox jumps over the lazy dog.\n" * 40
SMALL = "--context 8 --batch-size 4 --eval-batches 9 --ops reference"
TINY = f"--layers 1 --heads 2 --width 16 --learning-rate 0.02 --warmup-steps 2 {SMALL}"
KILLED = f"{TINY} --tokenizer bpe --vocabulary 270 --dropout 0.2 --steps 30 --save-every 10 --sample 0"
STEADY = f"{TINY} --steps 12"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "text.txt"
    file.write_text(TEXT)
    return file


def lm(out, flags, *more, status=0):
    result = CliRunner().invoke(app, ["lm", "--out", str(out), *flags.split(), *map(str, more)])
    assert result.exit_code == status, (result.output, result.exception)
    return result.output


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Start `lm` as a process of its own. The processes share their compiled code."""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.mktemp("compiled"))}
    environment = os.environ | cache | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    with contextlib.ExitStack() as cleanup:

        def start(out, flags, *more):
            command = [sys.executable, "-m", "recipes.train", "lm", "--out", out, *flags.split(), *more]
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            process = cleanup.enter_context(subprocess.Popen(command, env=environment, **output))
            cleanup.callback(process.kill)
            return process

        yield start


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.001)


def lines(out):
    return (out / "metrics.jsonl").read_text().count("\n") if (out / "metrics.jsonl").exists() else 0


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def held_out_loss(folder, context=8):
    """From the saved model alone, through the inference recipe."""
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT[len(TEXT) * 9 // 10 :]).ids
    llm, losses = LLM(folder), []
    for first in range(0, len(ids) - 1, context):
        window = ids[first : first + context + 1]
        logits = llm.logits(window[:-1]).astype(np.float64)
        losses += list(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), window[1:]])
    return np.mean(losses)


@pytest.fixture(scope="module")
def steady(tmp_path_factory, text):
    out = tmp_path_factory.mktemp("steady")
    return out, lm(out, STEADY, "--data", text, "--sample", 20)


def test_a_run_learns_and_shows_a_sample(steady):
    out, output = steady
    rows = metrics(out)
    assert rows[-1]["val_loss"] < rows[0]["loss"] - 0.5
    assert "tokens/s" in output and " left" in output
    assert len(output.partition("A sample:\n\n")[2]) == len("T") + 20 + len("\n")


def test_the_saved_model_has_the_reported_loss(steady):
    out, _ = steady
    assert held_out_loss(out / "model") == pytest.approx(metrics(out)[-1]["val_loss"], rel=1e-5)


def test_lora_changes_only_its_matrices_and_is_merged(tmp_path, steady, text):
    base = steady[0] / "model"
    lm(
        tmp_path,
        f"{SMALL} --lora 2 --steps 5 --learning-rate 0.05 --sample 0",
        "--init",
        base,
        "--data",
        text,
    )
    assert held_out_loss(tmp_path / "model") == pytest.approx(metrics(tmp_path)[-1]["val_loss"], rel=1e-5)
    old, new = (load_file(folder / "model.safetensors") for folder in (base, tmp_path / "model"))
    changed = {name.removeprefix("transformer.h.0.") for name in old if (old[name] != new[name]).any()}
    assert changed == {"attn.c_attn.weight", "attn.c_proj.weight", "mlp.c_fc.weight", "mlp.c_proj.weight"}


def test_a_finished_run_is_protected(tmp_path, steady):
    out, _ = steady
    before = (out / "model/model.safetensors").read_bytes()
    (tmp_path / "other.txt").write_text(TEXT.replace("fox", "dog", 1))
    assert "already holds a run" in lm(out, "", status=1)
    assert "--width was 16" in lm(out, "--resume --width 32", status=1)
    assert "--data have changed" in lm(out, "--resume", "--data", tmp_path / "other.txt", status=1)
    assert "would replace" in lm(out, "--overwrite", "--init", out / "model", status=1)
    assert (out / "model/model.safetensors").read_bytes() == before


def test_the_advice_after_a_loss_that_is_not_finite_can_be_followed(tmp_path, text, steady):
    output = lm(tmp_path, f"{STEADY} --learning-rate 1e30 --sample 0", "--data", text, status=1)
    assert "--resume with a lower --learning-rate" in output
    lm(tmp_path, "--resume --learning-rate 0.02")
    assert metrics(tmp_path) == metrics(steady[0])


def test_fine_tuning_keeps_the_special_tokens_and_the_settings_for_generation(tmp_path, save):
    base, generation = save(), {"eos_token_id": [2, 0], "temperature": 0.6, "do_sample": True}
    write_tokenizer(base, {"tokenizer_class": "LlamaTokenizer"}, {"pad_token": "<unk>"})
    (base / "generation_config.json").write_text(json.dumps(generation))
    (tmp_path / "text").write_text("a fox.\n\n" * 40)
    lm(tmp_path, f"{SMALL} --pack --steps 1 --sample 0", "--init", base, "--data", tmp_path / "text")
    source, tuned = Checkpoint(base), Checkpoint(tmp_path / "model")
    assert tuned.settings("generation_config.json") == generation
    assert special_tokens(tuned.tokenizer_settings()) == special_tokens(source.tokenizer_settings())
    assert tuned.tokenizer().encode("a</s>b").tokens == ["<s>", "▁", "a", "</s>", "b"]


def test_a_write_that_fails_gets_one_line(tmp_path, text, steady):
    """A limit on the size of a file stands in for a full disk."""
    limit = "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))"
    program = f"{limit}; runpy.run_module('recipes.train', run_name='__main__')"
    command = [sys.executable, "-B", "-c", program, "lm", "--out", tmp_path, "--data", text, *STEADY.split()]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    lines = process.stdout.splitlines()
    errors = [line for line in lines if not line.startswith(("Data:", "Model:", "Compiling", "step "))]
    assert process.returncode == 1 and len(errors) == 1, errors
    assert "Free some space, then pass --resume" in errors[0]
    lm(tmp_path, "--resume --sample 0")
    assert metrics(tmp_path) == metrics(steady[0])


def test_a_run_killed_at_several_moments_ends_as_an_unbroken_one(tmp_path, text, start):
    unbroken, out = tmp_path / "unbroken", tmp_path / "killed"
    process = start(unbroken, KILLED, "--data", text)
    assert process.wait() == 0, process.stdout.read()

    def is_saving():
        return any(out.glob("checkpoints/20*"))  # it first appears unfinished, under a longer name

    for condition in (lambda: lines(out) >= 3, is_saving, lambda: lines(out) >= 23):
        process = start(out, "--resume") if out.exists() else start(out, KILLED, "--data", text)
        wait_for(condition, process)
        process.kill()
        process.wait()
    process = start(out, "--resume")
    assert process.wait() == 0, process.stdout.read()
    for file in ("model/model.safetensors", "metrics.jsonl"):
        assert (out / file).read_bytes() == (unbroken / file).read_bytes()


def test_two_hosts_go_on_along_the_curve_of_one_device_and_stop_together(tmp_path, text, steady, start):
    lm(tmp_path, f"{TINY} --steps 8 --sample 0", "--data", text)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        hosts = f"--coordinator 127.0.0.1:{probe.getsockname()[1]} --hosts 2"
    layout = "--cpu-devices 2 --fully-sharded 2 --tensor-parallel 2"
    flags = f"--resume --steps 9999 --save-every 1 --eval-batches 90 {hosts} {layout}"
    first, second = (start(tmp_path, f"{flags} --host-id {n}") for n in range(2))
    wait_for(lambda: lines(tmp_path) >= 12, second)
    second.send_signal(signal.SIGINT)
    assert [first.wait(), second.wait()] == [130, 130], first.stdout.read() + second.stdout.read()

    rows, expected = metrics(tmp_path), metrics(steady[0])
    assert [row["loss"] for row in rows[:12]] == pytest.approx([row["loss"] for row in expected], rel=1e-4)
    assert held_out_loss(tmp_path / "model") == pytest.approx(rows[-1]["val_loss"], rel=1e-5)


def test_a_port_that_is_taken_gets_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = f"--hosts 2 --coordinator 127.0.0.1:{taken.getsockname()[1]}"
        assert "cannot listen" in lm(tmp_path, flags, status=1)
