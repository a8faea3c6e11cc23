"""Adding a LoRA adapter to a model. tests/parity compares with PEFT itself."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from recipes.infer.model import load
from recipes.infer.quantization import folder as quantized_folder

NAME = "base_model.model.model.layers.1.self_attn.v_proj.lora_{}.weight"
A, B = np.ones((4, 32), np.float32), np.full((16, 4), 0.25, np.float32)


@pytest.fixture
def adapter(tmp_path):
    def adapter(tensors=None, **changes):
        settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 12} | changes
        (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
        save_file(
            {NAME.format("A"): A, NAME.format("B"): B} if tensors is None else tensors,
            tmp_path / "adapter_model.safetensors",
        )
        return tmp_path

    return adapter


@pytest.mark.parametrize(
    ("changes", "scale"),
    [
        ({}, 3),
        ({"use_rslora": True}, 6),
        ({"r": 9, "rank_pattern": {"v_proj": 4}, "alpha_pattern": {r"1\..*": 2}}, 0.5),
    ],
)
def test_the_scale(folder, adapter, changes, scale):
    old, new = load(folder).params["layers"], load(folder, adapter=adapter(**changes)).params["layers"]
    np.testing.assert_allclose(new[1]["value"] - old[1]["value"], scale, rtol=1e-6)
    np.testing.assert_array_equal(new[0]["value"], old[0]["value"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"lora_alpha": "2"}, "lora_alpha in adapter_config.json"),
        ({"rank_pattern": {"(": 1}}, "rank_pattern"),
        ({"r": 8, "base_model_name_or_path": "big/model"}, r"\(4, 32\).*rank 8.*big/model"),
        ({"tensors": {NAME.format("A"): A}}, "lacks the tensor .*lora_B"),
        ({"tensors": {"base_model.model.lm_head.weight": A}}, "has the tensor .*lm_head"),
        ({"tensors": {}}, "no tensor"),
    ],
)
def test_an_adapter_that_would_be_computed_wrongly_is_refused(folder, adapter, changes, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        load(folder, adapter=adapter(**changes))


def test_mistakes_in_what_is_given_where(folder, adapter, tmp_path, caplog):
    with pytest.raises(ValueError, match="is an adapter"):
        load(adapter())
    shutil.copytree(tmp_path, tmp_path / "run/adapter")
    with pytest.raises(ValueError, match=r"but .*run/adapter is"):
        load(folder, adapter=tmp_path / "run")
    with pytest.raises(FileNotFoundError, match=r"adapter_config\.json"):
        load(folder, adapter=folder)
    load(folder, adapter=adapter(base_model_name_or_path=f"elsewhere/{folder.name}"))
    assert not caplog.text
    load(folder, adapter=adapter(base_model_name_or_path="big/model"))
    assert "made for big/model" in caplog.text
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match=r"adapter_model\.safetensors"):
        load(folder, adapter=tmp_path)


@pytest.mark.slow
def test_an_adapter_is_added_before_quantizing(folder, adapter, tmp_path):
    model = load(folder, quantize="int8", adapter=adapter())
    assert (np.asarray(model.params["layers"][1]["value"].values) > 0).all()
    quantized_folder.write(tmp_path / "int8", model.checkpoint, model.params, "int8")
    with pytest.raises(ValueError, match="already in int8"):
        load(tmp_path / "int8", adapter=adapter())
