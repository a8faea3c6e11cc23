"""Reading photos as people save them, and writing results."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from recipes.images import check_format, on_white, read_image, write_image

# Four flat quarters, which survive JPEG and a palette.
PIXELS = np.array([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [90, 90, 90]]], np.uint8)
PIXELS = PIXELS.repeat(16, 0).repeat(32, 1)
PHOTO = Image.fromarray(PIXELS)


def saved(tmp_path, image, name, **options):
    image.save(tmp_path / name, **options)
    return read_image(tmp_path / name)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("RGB", "a.bmp"),
        ("RGB", "a.avif"),
        ("RGBA", "a.png"),
        ("P", "a.gif"),
        ("CMYK", "a.jpg"),
        ("CMYK", "a.tif"),
    ],
)
def test_colour_becomes_rgb(tmp_path, mode, name):
    image = saved(tmp_path, PHOTO.quantize() if mode == "P" else PHOTO.convert(mode), name)
    assert image.mode == "RGB"
    assert np.abs(np.asarray(image, int) - PIXELS)[8::16, 16::32].max() <= 3


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, name):
    ramp = np.arange(256, dtype=np.uint16)[None]
    image = saved(tmp_path, Image.fromarray(ramp * 257), name)
    assert image.mode == "L"
    np.testing.assert_array_equal(image, ramp)


@pytest.mark.parametrize("mode", ["1", "L", "LA"])
def test_grey_stays_grey(tmp_path, mode):
    assert saved(tmp_path, PHOTO.convert(mode), "a.png").mode == "L"


def test_transparency_is_kept_and_shows_as_white(tmp_path):
    palette = PHOTO.quantize()
    image = saved(tmp_path, palette, "a.png", transparency=palette.getpixel((0, 0)))
    assert image.mode == "RGBA"
    np.testing.assert_array_equal(on_white(image), np.where(PIXELS[..., :1] == 250, 255, PIXELS))
    assert on_white(Image.new("LA", (1, 1), (0, 51))).getpixel((0, 0)) == (204, 204, 204)


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.webp"])
@pytest.mark.parametrize(("tag", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_rotated_photo_comes_upright(tmp_path, name, tag, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = tag
    image = saved(tmp_path, Image.fromarray(np.rot90(PIXELS, turns)), name, exif=exif)
    assert np.abs(np.asarray(image, int) - PIXELS)[8::16, 16::32].max() < 10
    assert ExifTags.Base.Orientation not in image.getexif()


def claiming(png, length):
    """The PNG with another size in its header."""
    header = b"IHDR" + struct.pack(">II", length, length) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda png: b"", "is not an image"),
        (lambda png: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not an image"),
        (lambda png: png[: len(png) // 2], "Cannot read .*truncated"),
        (lambda png: claiming(png, 11_000), "more than 120,000,000 pixels"),
        (lambda png: claiming(png, 1_000_000), "more than 120,000,000 pixels"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_bad_file_is_named(tmp_path, damage, message):
    path = tmp_path / "a.png"
    PHOTO.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message) as error:
        read_image(path)
    assert str(path) in str(error.value)


def test_floating_point_pixels_are_refused(tmp_path):
    with pytest.raises(ValueError, match="no fixed range"):
        saved(tmp_path, PHOTO.convert("F"), "a.tif")


@pytest.mark.parametrize("name", ["b.png", "b.JPG", "b.webp", "b.tiff"])
def test_a_colour_profile_survives(tmp_path, name):
    write_image(saved(tmp_path, PHOTO, "a.png", icc_profile=b"wide colours"), tmp_path / name)
    assert read_image(tmp_path / name).info == {"icc_profile": b"wide colours"}
    assert saved(tmp_path, PHOTO.convert("CMYK"), "c.jpg", icc_profile=b"inks").info == {}


def test_a_file_is_replaced_only_on_request(tmp_path):
    path = tmp_path / "a.png"
    path.write_text("mine")
    with pytest.raises(FileExistsError):
        write_image(PHOTO, path)
    assert path.read_text() == "mine"
    write_image(PHOTO, path, overwrite=True)
    np.testing.assert_array_equal(read_image(path), PIXELS)
    assert list(tmp_path.iterdir()) == [path]


def test_a_format_must_hold_the_image(tmp_path):
    with pytest.raises(ValueError, match="transparency"):
        check_format(tmp_path / "a.jpg", "LA", (1, 1))
    with pytest.raises(ValueError, match="at most 16,383 pixels a side"):
        check_format(tmp_path / "a.webp", "RGB", (1, 16_384))


@pytest.mark.parametrize("white", [255, 65535])
def test_32_bit_integers_hold_a_picture_of_8_or_16_bits(tmp_path, white):
    grey = np.arange(256, dtype=np.int32).reshape(16, 16)
    np.testing.assert_array_equal(saved(tmp_path, Image.fromarray(grey * (white // 255)), "a.tif"), grey)


@pytest.mark.parametrize("extreme", [-1, 256, 4095, 65536])
def test_32_bit_integers_of_another_range_are_refused(tmp_path, extreme):
    with pytest.raises(ValueError, match="no fixed range"):
        saved(tmp_path, Image.fromarray(np.array([[0, extreme]], np.int32)), "a.tif")


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_a_dark_picture_of_16_bits_stays_dark(tmp_path, name):
    assert np.asarray(saved(tmp_path, Image.fromarray(np.array([[0, 255]], np.uint16)), name)).max() == 0


def test_a_tiff_of_12_bits(tmp_path):
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 278: 1, 279: 3}  # 2 × 1 grey pixels, at byte 8
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header, pixels = b"II*\0" + struct.pack("<I", 12), bytes.fromhex("800fff00")
    (tmp_path / "a.tif").write_bytes(header + pixels + struct.pack("<H", len(tags)) + entries + bytes(4))
    assert np.asarray(read_image(tmp_path / "a.tif")).tolist() == [[128, 255]]
