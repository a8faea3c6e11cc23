"""The super-resolution network, its saved form, and `python -m recipes.infer upscale`."""

import json

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from PIL import ExifTags, Image
from typer.testing import CliRunner

import zoo
from recipes.images import read_image
from recipes.infer.__main__ import app
from recipes.infer.upscale import upscale
from recipes.models import superres
from recipes.models import tiled_upscale as upscaling

CONFIG = superres.Config(scale=2, width=8, layers=1)
PIXELS = np.random.default_rng(0).integers(40, 216, (131, 150, 3), np.uint8)  # two tiles each way


def weights(config):
    random = np.random.default_rng(0)
    return [random.normal(0, 0.3, shape).astype(np.float32) for shape in config.shapes]


def whole_image(config, pixels):
    """The result without tiles, from NumPy and Pillow, before it is rounded."""
    r, halo, (height, width) = config.scale, config.halo, pixels.shape[:2]
    planes = np.pad(np.atleast_3d(pixels) / 255, [(halo, halo), (halo, halo), (0, 0)], "edge")

    def conv(x, weight):
        return np.einsum("hwcij,ocij->hwo", sliding_window_view(x, (3, 3), (0, 1)), weight, optimize=True)

    first, inner, last = weights(config)
    x = conv(8 * planes.mean(2, keepdims=True), first - first.mean((2, 3), keepdims=True)).clip(0)
    x = conv(x[1:-1, 1:-1] + conv(x, inner), last) / 64
    detail = x.reshape(height, width, r, r).swapaxes(1, 2).reshape(r * height, r * width, 1)
    assert detail.std() > 2 / 255  # so that a seam would show
    size = r * planes.shape[1], r * planes.shape[0]
    smooth = np.dstack([Image.fromarray(p).resize(size) for p in np.float32(planes).transpose(2, 0, 1)])
    return (smooth[r * halo : -r * halo, r * halo : -r * halo] + detail).clip(0, 1).squeeze() * 255


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder with a photo, and a model in the default place."""
    monkeypatch.chdir(tmp_path)
    superres.save(tmp_path / "runs/superres/model", CONFIG, weights(CONFIG))
    Image.fromarray(PIXELS).save("in.png")
    return tmp_path


def command(*arguments):
    return CliRunner().invoke(app, ["upscale", *arguments], catch_exceptions=False)


def refusal(*arguments):
    result = command(*arguments)
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.slow
def test_tiles_leave_no_seams_and_compile_once():
    config, traced = superres.Config(scale=3, width=8, layers=1), []

    def conv(x, weight):
        traced.append(x.shape)
        return zoo.conv2d(x, weight)

    for pixels in (PIXELS[:40, :49, 0], PIXELS[:16, :5, 0]):
        result = upscale(config, weights(config), Image.fromarray(pixels), tile=16, conv=conv)
        assert result.mode == "L"
        np.testing.assert_allclose(result, whole_image(config, pixels), atol=0.501)
    assert traced == [(1, 1, 22, 22), (1, 8, 20, 20), (1, 8, 18, 18)]


@pytest.mark.slow
def test_the_command_enlarges_a_rotated_photo(here):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS)).save("in.png", exif=exif, icc_profile=b"wide colours")
    (here / "out.png").write_text("old")
    assert "300 x 262" in command("in.png", "out.png", "--overwrite").stdout
    np.testing.assert_allclose(read_image("out.png"), whole_image(CONFIG, PIXELS), atol=0.501)
    assert read_image("out.png").info["icc_profile"] == b"wide colours"


@pytest.mark.slow
def test_hidden_colours_do_not_bleed_into_an_outline():
    pixels = np.zeros((20, 20, 4), np.uint8)
    pixels[5:15, 5:15] = 200, 100, 30, 255
    image = Image.fromarray(pixels)
    result = np.asarray(upscale(CONFIG, weights(CONFIG), image))
    np.testing.assert_array_equal(result[..., 3], image.getchannel("A").resize((40, 40)))
    assert (result[..., :3] == (200, 100, 30)).all()
    assert upscale(CONFIG, weights(CONFIG), Image.new("RGBA", (1, 1))).getextrema()[3] == (0, 0)


@pytest.mark.slow
def test_damaged_weights_write_nothing(here):
    superres.save(here / "bad", CONFIG, [weight * np.nan for weight in weights(CONFIG)])
    assert "not finite" in refusal("in.png", "out.png", "--model=bad")
    assert not (here / "out.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in.png", "in.png"], "in.png already exists"),
        (["in.png", "runs"], "runs is a folder"),
        (["in.png", "out.txt"], "must end in one of .png"),
        (["in.png", "no/out.png"], "There is no folder no"),
        (["missing.png", "out.png"], "There is no file missing.png"),
        (["in.png", "out.png"], "python -m recipes.train superres"),
    ],
)
def test_the_files_are_checked_before_the_model(here, arguments, message):
    assert message in refusal(*arguments, "--model=untrained")
    np.testing.assert_array_equal(read_image("in.png"), PIXELS)


def test_a_result_that_cannot_be_stored_is_refused(here, monkeypatch):
    Image.new("LA", (4, 4)).save("clear.png")
    assert "transparency" in refusal("clear.png", "out.jpg")
    monkeypatch.setattr(upscaling, "MAX_RESULT_PIXELS", 1000)
    assert "300 × 262 pixels, but the limit is 1,000" in refusal("in.png", "out.png")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "has format_version 2"),
        ({"model_type": "llama"}, "a model of type 'llama'"),
        ({"scale": 9}, "scale must be"),
        ({"layers": 2}, "calls for 4 tensors"),
        ({"width": 9}, "of shape (9, 1, 3, 3)"),
    ],
)
def test_a_wrong_model_is_refused_by_name(here, changes, message):
    path = here / "runs/superres/model/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert message in refusal("in.png", "out.png")
