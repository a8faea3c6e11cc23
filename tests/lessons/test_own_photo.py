"""Lesson 7's cell for the learner's own photo, run as printed, with a stand-in for the network."""

import ast
import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import ExifTags, Image

from recipes.infer.classify import Preprocessor
from tests.lessons.answers import imports, read

CELLS = [cell.source for cell in read(7).cells if cell.cell_type == "code"]
(CELL,) = (source for source in CELLS if "my-photo.jpg" in source)


class Model:
    """Prepares a photo as ResNet-50's `Classifier` does, and keeps what the network would be fed."""

    preprocess = Preprocessor(size=224, image_mean=0, image_std=1)
    fed = None

    def classify(self, image, top):
        self.fed = self.preprocess(image)[0].transpose(1, 2, 0)
        return [("rocket", 0.9)]


@pytest.fixture
def photo(tmp_path, monkeypatch):
    """Where the cell looks."""
    monkeypatch.chdir(tmp_path)
    return tmp_path / "my-photo.jpg"


@pytest.fixture
def run(monkeypatch):
    """Runs the cell after the lesson's imports alone. Gives the pixels that the model got, or None."""
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(plt.gca().images[0].get_array()))

    def run():
        model = Model()
        exec("\n".join([*imports(7), CELL]), {"model": model})
        if model.fed is not None:
            np.testing.assert_allclose(shown[-1] / 255, model.fed, atol=1e-6)
        return model.fed

    yield run
    plt.close("all")


def test_a_photo_stored_on_its_side_goes_in_upright(photo, run, capsys):
    upright = Image.new("RGB", (300, 400), "blue")
    upright.paste("red", (0, 0, 300, 200))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(photo, exif=exif)

    fed = run()
    assert np.allclose(fed[:90], [1, 0, 0], atol=0.05) and np.allclose(fed[-90:], [0, 0, 1], atol=0.05)
    assert "90.0%  rocket" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("mode", "size", "colour", "format", "expected"),
    [
        ("L", (300, 200), 51, "JPEG", [0.2, 0.2, 0.2]),
        ("I;16", (300, 200), 13107, "PNG", [0.2, 0.2, 0.2]),
        ("RGBA", (300, 200), (255, 0, 0, 0), "PNG", [1, 1, 1]),
        ("CMYK", (300, 200), (0, 255, 255, 0), "JPEG", [1, 0, 0]),
        ("RGB", (30_000, 20), (0, 255, 0), "JPEG", [0, 1, 0]),
        ("RGB", (1, 1), (0, 255, 0), "PNG", [0, 1, 0]),
    ],
    ids=["grey", "grey in 16 bits", "transparent", "CMYK", "very wide", "one pixel"],
)
def test_any_kind_of_photo_becomes_a_square_in_colour(mode, size, colour, format, expected, photo, run):
    Image.new(mode, size, colour).save(photo, format)
    fed = run()
    assert fed.shape == (224, 224, 3) and np.allclose(fed, expected, atol=0.02)


def test_a_missing_file_gets_a_sentence(photo, run, capsys):
    assert run() is None
    assert capsys.readouterr().out.startswith("There is no file my-photo.jpg in this notebook's folder.")


@pytest.mark.parametrize("fault", ["empty", "text", "cut short", "a folder"])
def test_an_unreadable_file_gets_a_sentence(fault, photo, run, capsys):
    whole = io.BytesIO()
    Image.effect_noise((300, 200), 50).save(whole, "JPEG")
    if fault == "a folder":
        photo.mkdir()
    else:
        photo.write_bytes({"empty": b"", "text": b"a cat", "cut short": whole.getvalue()[:2000]}[fault])
    assert run() is None
    assert capsys.readouterr().out.startswith("my-photo.jpg cannot be read as a photo")


def test_no_other_cell_uses_what_it_defines():
    def names(source):
        return {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}

    defined = {getattr(s, "name", None) or s.targets[0].id for s in ast.parse(CELL).body[:-1]}
    assert defined and not any(defined & names(source) for source in CELLS if source != CELL)
