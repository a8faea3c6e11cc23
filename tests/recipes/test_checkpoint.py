"""Checkpoints as people save them, damaged ones, and a stand-in for the Hub."""

import json
import shutil
from unittest import mock

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import constants, errors
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from recipes.infer import LLM

IDS = [5, 80, 256, 3]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(save, tensors):
    folder, names = save(), list(tensors)
    (folder / "model.safetensors").unlink()
    shards = {"one.safetensors": names[::2], "two.safetensors": names[1::2]}
    for shard, held in shards.items():
        save_file({name: tensors[name] for name in held}, folder / shard)
    weight_map = {name: shard for shard, held in shards.items() for name in held}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder


@pytest.mark.parametrize("stray", ["zero.safetensors", "model.safetensors"])
def test_shards_follow_the_index(llm, sharded, stray):
    save_file({"model.norm.weight": np.zeros(32, np.float32)}, sharded / stray)
    np.testing.assert_array_equal(LLM(sharded).logits(IDS), llm.logits(IDS))


def test_a_missing_shard_is_named(sharded):
    (sharded / "two.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"two\.safetensors"):
        LLM(sharded)


def test_a_model_that_was_saved_again_whole_leaves_its_index_behind(llm, sharded, tensors):
    for shard in sharded.glob("*.safetensors"):
        shard.unlink()
    save_file(tensors, sharded / "model.safetensors")
    np.testing.assert_array_equal(LLM(sharded).logits(IDS), llm.logits(IDS))


def test_an_index_stays_in_its_folder(sharded):
    (sharded / INDEX).write_text((sharded / INDEX).read_text().replace("two.", "../two."))
    with pytest.raises(ValueError, match="a file beside it"):
        LLM(sharded)


@pytest.mark.parametrize("stored", [jnp.bfloat16, np.float16])
def test_tied_weights_in_16_bits(save, tensors, reference, stored):
    weights = {name: tensor.astype(stored) for name, tensor in tensors.items() if name != "lm_head.weight"}
    logits = LLM(save(weights, tie_word_embeddings=True)).logits(IDS)
    np.testing.assert_allclose(logits, reference(IDS, weights), atol=5e-5)


def test_rope_theta_under_rope_parameters(llm, save):
    folder = save(rope_theta=None, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    np.testing.assert_array_equal(LLM(folder).logits(IDS), llm.logits(IDS))


def test_leftovers_from_editors_and_training(llm, save, tensors):
    folder = save(tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8-sig")
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-8-sig")
    assert LLM(folder).generate("Hello", 4) == llm.generate("Hello", 4)


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "mamba"},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"hidden_act": "gelu"},
        {"mlp_bias": True},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "yarn"}},
        {"rope_interleaved": True},
        {"partial_rotary_factor": 0.5},
        {"sliding_window": 64},
        {"max_window_layers": 1, "use_sliding_window": True, "model_type": "qwen2", "architectures": None},
        {
            "layer_types": ["full_attention", "sliding_attention"],
            "model_type": "mistral",
            "architectures": None,
        },
        {"quantization_config": {"bits": 4}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_unsupported_setting_is_refused_by_name(save, change):
    with pytest.raises(NotImplementedError, match=next(iter(change))):
        LLM(save(**change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads.*is 0"),
        ({"vocab_size": "257"}, "vocab_size.*is '257'"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"eos_token_id": "<end>"}, "eos_token_id"),
        ({"intermediate_size": 48}, r"gate_proj.*\(48, 32\).*\(40, 32\)"),
        ({"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2"),
        ({"num_hidden_layers": 1}, r"has the tensor model\.layers\.1"),
    ],
)
def test_a_wrong_config(save, change, message):
    with pytest.raises(ValueError, match=message):
        LLM(save(**change))


def test_integer_weights_are_refused(save, tensors):
    with pytest.raises(NotImplementedError, match=r"model\.norm\.weight is stored as I8"):
        LLM(save(tensors | {"model.norm.weight": np.ones(32, np.int8)}))


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(save, file):
    path = save() / file
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"Cannot read .*{file}"):
        LLM(path.parent)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=file):
        LLM(path.parent)


def test_a_pickle_is_not_loaded(save):
    folder = save()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="never loaded"):
        LLM(folder)


@pytest.fixture
def download(monkeypatch, tmp_path):
    """An empty cache, and a mock in place of the function that reaches the Hub."""
    download = mock.Mock()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return download


def http_error(kind):
    return kind("refused", response=mock.Mock(headers={}))


def test_a_download_fetches_only_what_is_needed(llm, sharded, download, tmp_path):
    snapshot = tmp_path / "commit"
    snapshot.mkdir()
    (sharded / "pytorch_model.bin").touch()

    def serve(model, file, revision):
        assert revision == (None if file == "config.json" else "commit")
        if not (sharded / file).exists():
            raise http_error(errors.RemoteEntryNotFoundError)
        return shutil.copy(sharded / file, snapshot)

    download.side_effect = serve
    np.testing.assert_array_equal(LLM("some/model").logits(IDS), llm.logits(IDS))
    assert not (snapshot / "pytorch_model.bin").exists()


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (http_error(errors.RepositoryNotFoundError), "'some/model' is not a folder, nor a model"),
        (http_error(errors.GatedRepoError), "some/model is gated"),
        (errors.LocalEntryNotFoundError("no route"), "Cannot download config.json of some/model.*connection"),
    ],
)
def test_a_failed_download(download, error, message):
    download.side_effect = error
    with pytest.raises(OSError, match=message):
        LLM("some/model")


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """Put a folder into the Hub's cache as some/model. The client is offline, so it makes no request."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def cache(folder):
        commit, model = "a" * 40, tmp_path / "models--some--model"
        (model / "refs").mkdir(parents=True)
        (model / "refs/main").write_text(commit)
        return shutil.copytree(folder, model / "snapshots" / commit)

    return cache


@pytest.mark.parametrize("kind", ["folder", "sharded"])
def test_offline_a_cached_model_needs_no_optional_file(llm, cache, kind, request, caplog):
    cache(request.getfixturevalue(kind))
    assert LLM("some/model").generate("Hello", 4) == llm.generate("Hello", 4)
    assert not caplog.text


def test_with_no_connection_the_hub_is_asked_once(llm, folder, cache, download, monkeypatch, caplog):
    cache(folder)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    download.side_effect = errors.LocalEntryNotFoundError("no route")
    assert LLM("some/model").generate("Hello", 4) == llm.generate("Hello", 4)
    assert download.call_count == 1 and caplog.text.count("only cached files") == 1


@pytest.mark.parametrize("file", ["tokenizer.json", "model.safetensors"])
def test_offline_a_file_that_is_needed_and_not_cached(folder, cache, file):
    (cache(folder) / file).unlink()
    with pytest.raises(OSError, match="your connection"):
        LLM("some/model")
