"""A tiny ResNet in the format of transformers, and `python -m recipes.infer classify`."""

import json

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from safetensors.numpy import save_file
from typer.testing import CliRunner

from recipes.infer.__main__ import app
from recipes.infer.classify import Classifier, Preprocessor

LABELS = ["cat", "[bold]dog", "newt"]
CONFIG = {
    "model_type": "resnet",
    "embedding_size": 8,
    "hidden_sizes": [8, 12],
    "depths": [1, 1],
    "id2label": {"2": LABELS[2], "0": LABELS[0], "1": LABELS[1]},
}
PREPROCESSOR = {"size": 22, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
STEM, FIRST, SECOND = "embedder.embedder", "encoder.stages.0.layers.0", "encoder.stages.1.layers.0"
CONVS = {STEM: (8, 3, 7, 7), f"{SECOND}.shortcut": (12, 8, 1, 1)}
CONVS |= {f"{FIRST}.layer.{n}": s for n, s in enumerate([(2, 8, 1, 1), (2, 2, 3, 3), (8, 2, 1, 1)])}
CONVS |= {f"{SECOND}.layer.{n}": s for n, s in enumerate([(3, 8, 1, 1), (3, 3, 3, 3), (12, 3, 1, 1)])}
NORM = ["running_mean", "running_var", "weight", "bias"]

random = np.random.default_rng(0)
WEIGHTS = {"classifier.1.weight": random.normal(0, 0.2, (3, 12)), "classifier.1.bias": random.normal(size=3)}
for name, shape in CONVS.items():
    WEIGHTS[f"resnet.{name}.convolution.weight"] = random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
    WEIGHTS |= {f"resnet.{name}.normalization.{part}": random.uniform(0.3, 1, shape[0]) for part in NORM}
PHOTO = Image.fromarray(random.integers(256, size=(25, 40, 3), dtype=np.uint8))


def save(folder, weights=WEIGHTS, preprocessor=(), **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR | dict(preprocessor)))
    save_file(weights, folder / "model.safetensors")
    return folder


def reference():
    """PHOTO's logits from NumPy in float64. Its height is already 22 / 0.875, so it is only cropped."""

    def windows(x, size, stride):
        padded = np.pad(x, [(size // 2, size // 2)] * 2 + [(0, 0)])
        return sliding_window_view(padded, (size, size), (0, 1))[::stride, ::stride]

    def conv(name, x, stride=1):
        weight = WEIGHTS[f"resnet.{name}.convolution.weight"]
        mean, variance, scale, shift = (WEIGHTS[f"resnet.{name}.normalization.{part}"] for part in NORM)
        y = np.einsum("hwcij,ocij->hwo", windows(x, weight.shape[-1], stride), weight)
        return (y - mean) / np.sqrt(variance + 1e-5) * scale + shift

    x = (np.asarray(PHOTO)[1:23, 9:31] / 255 - PREPROCESSOR["image_mean"]) / PREPROCESSOR["image_std"]
    x = windows(conv(STEM, x, 2).clip(0), 3, 2).max((3, 4))
    for name, stride in [(FIRST, 1), (SECOND, 2)]:
        h = conv(f"{name}.layer.1", conv(f"{name}.layer.0", x).clip(0), stride).clip(0)
        x = (conv(f"{name}.layer.2", h) + (conv(f"{name}.shortcut", x, 2) if stride == 2 else x)).clip(0)
    return WEIGHTS["classifier.1.weight"] @ x.mean((0, 1)) + WEIGHTS["classifier.1.bias"]


def classify(*arguments):
    return CliRunner().invoke(app, ["classify", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.slow
def test_logits_match_numpy(tmp_path):
    np.testing.assert_allclose(Classifier(save(tmp_path)).logits(PHOTO), reference(), atol=1e-5)


@pytest.mark.slow
def test_the_command_prints_the_likeliest_labels(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was held upright
    PHOTO.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    p = np.exp(reference()) / np.exp(reference()).sum()
    expected = [f"{p[n]:6.1%}  {LABELS[n]}" for n in np.argsort(-p)]
    assert classify(tmp_path / "a.png", "--model", save(tmp_path)).stdout.splitlines() == expected
    assert classify(tmp_path / "a.png", "--model", tmp_path, "--top=1").stdout.splitlines() == expected[:1]


@pytest.mark.parametrize("size", [(1, 1), (1, 100_000), (100_000, 1)])
@pytest.mark.parametrize(("mode", "colour"), [("L", 204), ("RGBA", (0, 0, 0, 51))])
def test_any_picture_becomes_the_models_square(size, mode, colour):
    pixels = Preprocessor(size=224)(Image.new(mode, size, colour))
    np.testing.assert_allclose(pixels, np.full((1, 3, 224, 224), 0.6, np.float32), strict=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "vit"}, "model_type = 'vit', but only 'resnet'"),
        ({"model_type": None}, "timm"),
        ({"architectures": ["ResNetBackbone"]}, "ResNetBackbone"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"num_channels": 1}, "num_channels = 1"),
        ({"problem_type": "regression"}, "problem_type = 'regression'"),
        ({"depths": [1]}, "one number for every stage"),
        ({"depths": "deep"}, "depths must be"),
        ({"depths": [1, 2]}, "lacks the tensor resnet.encoder.stages.1.layers.1"),
        ({"id2label": {"1": "dog"}}, "id2label"),
        ({"embedding_size": 9}, "calls for resnet.embedder"),
        ({"weights": WEIGHTS | {"extra": np.zeros(1)}}, "the tensor extra"),
        ({"preprocessor": {"image_processor_type": "ViTImageProcessor"}}, "ViTImageProcessor"),
        ({"preprocessor": {"do_center_crop": True}}, "preprocessor_config.json has do_center_crop = True"),
        ({"preprocessor": {"auto_map": {"AutoImageProcessor": "own.Steps"}}}, "auto_map"),
        ({"preprocessor": {"size": {"height": 22, "width": 22}}}, "size in preprocessor_config.json"),
        ({"preprocessor": {"image_std": [1, 0, 1]}}, "image_std in preprocessor_config.json"),
    ],
)
def test_an_unsupported_model_gets_one_line(tmp_path, changes, message):
    PHOTO.save(tmp_path / "a.png")
    result = classify(tmp_path / "a.png", "--model", save(tmp_path, **changes))
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no such.jpg"], "There is no file no such.jpg"),
        (["."], "is a folder"),
        ([__file__], "is not an image"),
        ([__file__, "--top=0"], "--top"),
    ],
)
def test_a_bad_image_is_reported_before_the_model_loads(arguments, message):
    result = classify(*arguments, "--model=./no/such/model")
    (line,) = result.stderr.splitlines()
    assert result.exit_code != 0
    assert message in line
