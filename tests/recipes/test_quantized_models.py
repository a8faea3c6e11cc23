"""Quantizing a whole model, and the folder that it is saved in."""

import hashlib
import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import zoo
from recipes.infer import LLM
from recipes.infer.__main__ import app
from recipes.infer.model import load
from recipes.infer.quantization import folder as quantized_folder
from recipes.infer.quantization.rounding import search_int4
from recipes.models import decoder
from recipes.models.config import Config
from recipes.models.layers import Layers
from recipes.models.tensors import to_params

IDS = [5, 200, 17, 17, 90, 3, 256, 41]
SMALL = {"cache_tokens": 32}  # one shape of cache, so that the tests share their compiled code


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def unpacked(params):
    """The floats that quantized weights stand for."""

    def unpack(path, weight):
        if not isinstance(weight, zoo.Quantized):
            return weight
        matrix = zoo.reference.dequantize(weight)
        is_stack = path[-1].key in ("gates", "ups", "downs")
        return matrix.reshape(2, -1, weight.shape[1]).mT if is_stack else matrix

    return jax.tree.map_with_path(unpack, params, is_leaf=lambda x: isinstance(x, zoo.Quantized))


def plain_logits(config, params):
    forward = jax.jit(lambda p: decoder.forward(config, Layers(zoo.reference), unpacked(p), np.array([IDS])))
    return np.asarray(forward(params))[0]


@pytest.fixture(scope="module")
def saved(save, tmp_path_factory):
    original, folder = save(), tmp_path_factory.mktemp("quantized") / "new" / "int4"
    (original / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert run("quantize", folder, "--model", original).exit_code == 0
    return folder


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


@pytest.mark.slow
def test_the_search_protects_weights_whose_inputs_are_large():
    matrix = np.random.default_rng(0).normal(size=(32, 40)).astype(np.float32)
    matrix[0], matrix[1] = 0, 1e-30
    sizes = np.where(np.arange(40) % 16 == 3, 100, 1).astype(np.float32)

    def errors(weight):
        return (sizes * np.square(np.asarray(zoo.dequantize(weight)) - matrix)).sum(axis=1)

    searched, plain = errors(search_int4(matrix, sizes)), errors(zoo.quantize(matrix, bits=4))
    assert searched[0] == 0
    assert (searched <= plain * 1.0001).all()
    assert searched.sum() < 0.6 * plain.sum()
    for useless in (0, np.nan, np.inf):
        assert errors(search_int4(matrix, np.full(40, useless, np.float32))).sum() == pytest.approx(
            plain.sum()
        )


@pytest.mark.slow
def test_logits_are_those_of_the_rounded_weights(folder, reference):
    model, logits = load(folder, quantize="int4"), LLM(folder, quantize="int4", **SMALL).logits(IDS)
    assert [model.params["layers"][1][name].bits for name in ("down", "key")] == [4, 8]
    np.testing.assert_allclose(logits, plain_logits(model.config, model.params), atol=1e-4)
    assert 0 < np.std(logits - reference(IDS)) < 0.3 * np.std(logits)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_other_families(family, tokenizer, tmp_path):
    config = Config(family, 257, 32, 40, 1, 4, 4, 8, 64, num_local_experts=2, num_experts_per_tok=2)
    random = np.random.default_rng(0)
    params = to_params(
        decoder.tensors(config, tied=True),
        lambda tensor: random.normal(len(tensor.shape) == 1, 0.2, tensor.shape).astype(np.float32),
    )
    decoder.write_model(tmp_path, config, params)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert run("quantize", tmp_path / "int4", "--model", tmp_path).exit_code == 0

    model, logits = load(tmp_path / "int4"), LLM(tmp_path / "int4", **SMALL).logits(IDS)
    assert model.params["layers"][0]["downs" if family == "mixtral" else "down"].bits == 4
    np.testing.assert_allclose(logits, plain_logits(config, model.params), atol=1e-4)
    assert np.std(logits - plain_logits(config, params)) < 0.3 * np.std(logits)


@pytest.mark.slow
def test_a_saved_model_gives_identical_logits_and_can_chat(saved, folder):
    loaded, fresh = LLM(saved, **SMALL), LLM(folder, quantize="int4", **SMALL)
    np.testing.assert_array_equal(loaded.logits(IDS), fresh.logits(IDS))
    assert loaded.chat([{"role": "user", "content": "Hi"}], 1) == fresh.generate("Hi!", 1)[0]
    assert [path.name for path in saved.parent.iterdir()] == ["int4"]


@pytest.mark.slow
def test_dtype_converts_the_floats_but_not_the_scales(saved):
    weights = load(saved, "bfloat16", "int4").params["layers"][0]
    assert (weights["attention_norm"].dtype.name, weights["up"].scales.dtype.name) == ("bfloat16", "float32")
    with pytest.raises(ValueError, match="already in int4"):
        load(saved, quantize="int8")


def test_version_1_still_opens(save):
    """A folder written here without the recipe's code. Later releases must read it too."""
    folder = save(num_hidden_layers=1, tie_word_embeddings=True)
    (folder / "model.safetensors").unlink()
    arrays = {name: np.ones(32, np.float32) for name in ("norm", "layers.0.attention_norm")}
    arrays["layers.0.feed_forward_norm"] = np.ones(32, np.float32)
    for name, rows in {"embedding": 257, "layers.0.key": 16, "layers.0.value": 16}.items():
        arrays[f"{name}.values"] = np.tile(np.arange(-16, 16, dtype=np.int8), (rows, 1))
        arrays[f"{name}.scales"] = np.full((rows, 1), 0.5, np.float32)
    sizes = {"query": (1, 32), "out": (1, 32), "gate": (1, 40), "up": (1, 40), "down": (2, 32)}
    for name, (groups, rows) in sizes.items():
        arrays[f"layers.0.{name}.values"] = np.full((groups, 16, rows), 0xA1, np.uint8)
        arrays[f"layers.0.{name}.scales"] = np.full((groups, 1, rows), 0.25, np.float32)
        arrays[f"layers.0.{name}.zeros"] = np.full((groups, 1, rows), 2, np.uint8)
    save_file(arrays, folder / "quantized.safetensors")
    checksum = hashlib.sha256((folder / "quantized.safetensors").read_bytes()).hexdigest()
    (folder / "quantization.json").write_text(
        json.dumps({"version": 1, "quantize": "int4", "sha256": checksum})
    )

    params = load(folder).params
    assert zoo.dequantize(params["embedding"])[256].tolist() == [n / 2 for n in range(-16, 16)]
    assert zoo.dequantize(params["layers"][0]["down"])[31].tolist() == 16 * [-0.25] + 16 * [2] + 8 * [-0.25]


def change(file, **settings):
    def edit(folder):
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))

    return edit


def flip_a_bit(folder):
    data = bytearray((folder / "quantized.safetensors").read_bytes())
    data[-1] ^= 1
    (folder / "quantized.safetensors").write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (change("quantization.json", version=2), "has version 2 of the quantized format"),
        (change("quantization.json", version="one"), "version = 'one'"),
        (change("quantization.json", quantize=["int4"]), "quantize = ['int4']"),
        (change("config.json", num_hidden_layers=3), "for layers.2.attention_norm"),
        (change("config.json", vocab_size=300), "calls for float32[300, 1] but"),
        (flip_a_bit, "does not have the checksum"),
        (lambda folder: (folder / "quantization.json").write_text("{"), "Cannot read"),
        (lambda folder: (folder / "quantization.json").unlink(), "lacks the file quantization.json"),
        (lambda folder: (folder / "quantized.safetensors").unlink(), "lacks the file quantized.safetensors"),
    ],
)
def test_a_damaged_or_newer_folder_gets_one_line(copy, damage, message):
    damage(copy)
    result = run("generate", "Hello", "--model", copy)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1 and message in line


def test_nothing_is_overwritten(folder, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt"):
        result = run("quantize", target, "--model", folder)
        assert result.exit_code == 1 and "is in use" in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_failed_save_leaves_nothing(folder, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(quantized_folder.safetensors.numpy, "save", full_disk)
    result = run("quantize", tmp_path / "int8", "--model", folder, "--quantize=int8")
    assert "No space left" in result.stderr
    assert not list(tmp_path.iterdir())


def test_an_empty_folder_may_be_filled(folder, tmp_path):
    assert run("quantize", tmp_path, "--model", folder, "--quantize=int8").exit_code == 0
    model = load(tmp_path)
    assert (model.quantize, model.params["layers"][0]["down"].bits) == ("int8", 8)


@pytest.mark.slow
def test_the_report_agrees_with_perplexity(folder, saved, tmp_path):
    (tmp_path / "text").write_text("Eight more.")
    options = (tmp_path / "text", "--max-tokens=1", "--context=2")
    rows = [line.split() for line in run("report", *options, "--model", folder).stdout.splitlines()[2:]]
    assert [" ".join(row[:2]) for row in rows] == [
        "float32 float32",
        "float32 int8",
        "int8 float32",
        "int4 float32",
        "int4 int8",
    ]
    assert len({row[5] for row in rows}) == 5
    assert (
        rows[4][5] == run("perplexity", *options, "--model", saved, "--quantize-cache=int8").stdout.split()[1]
    )
    assert "needs the original" in run("report", *options, "--model", saved).stderr
