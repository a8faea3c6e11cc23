"""Read photos as people save them, and write results without losing anything."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

MAX_PIXELS = 120_000_000
# Pillow knows more formats, but hands some of them to other programs, such as EPS to Ghostscript.
READ_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
WRITE_FORMATS = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".webp": "WEBP",
    ".tif": "TIFF",
    ".tiff": "TIFF",
}


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """The picture as a viewer shows it: upright, with 8 bits a channel, in mode L, LA, RGB or RGBA."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give one image file.")
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    with path.open("rb") as file, _decoding(path):
        image = Image.open(file, formats=READ_FORMATS)  # reads only the header
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        # A phone stores the sensor's rows as they lie, and a tag that says which way is up.
        ImageOps.exif_transpose(image, in_place=True)
        return to_eight_bits(image)


@contextlib.contextmanager
def _decoding(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about damaged metadata, and Pillow's own size limit
            yield
    except Image.DecompressionBombError:
        raise ValueError(f"{path} has more than {MAX_PIXELS:,} pixels. Shrink or crop it first.") from None
    except Image.UnidentifiedImageError:
        raise ValueError(
            f"{path} is not an image in any of the formats {', '.join(READ_FORMATS)}, or it is damaged."
        ) from None
    except Exception as error:  # each decoder has errors of its own
        raise ValueError(f"Cannot read {path}: {str(error).rstrip('.')}.") from error


def to_eight_bits(image: Image.Image) -> Image.Image:
    """Any of Pillow's modes as L or RGB, or as LA or RGBA if some pixel is transparent."""
    if image.mode[0] in "IF":  # Pillow's own conversion would turn everything above 255 white
        values = np.asarray(image)
        spare = _bits(image, values) - 8
        return Image.fromarray((values >> spare).astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    result = image.convert(f"{mode}A" if image.has_transparency_data else mode)
    if result.mode != mode and result.getchannel("A").getextrema() == (255, 255):
        result = result.convert(mode)
    # A colour profile stays, unless it describes channels that are gone.
    profile = image.info.get("icc_profile") if image.mode not in ("CMYK", "LAB") else None
    result.info = {"icc_profile": profile} if profile else {}
    return result


def _bits(image: Image.Image, values: np.ndarray) -> int:
    """How many bits of each pixel are in use, in an image that has room for more than 8."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return 12 if getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,) else 16
    # Nothing says what white is in 32 bits. Programs put pictures of 8 or 16 bits there without scaling them.
    if image.mode == "I" and values.min() >= 0:
        if values.max() < 2**8:
            return 8
        if 2**12 <= values.max() < 2**16:  # below that, it would come out nearly black
            return 16
    raise ValueError("Its pixels have no fixed range. Save it with 8 or 16 bits a channel.")


def on_white(image: Image.Image) -> Image.Image:
    """The image in RGB, laid on white. What is stored under a transparent pixel is often junk."""
    image = to_eight_bits(image)
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image if image.has_transparency_data else None)
    return page


def check_output(path: Path, *, overwrite: bool) -> None:
    """Refuse a place where `write_image` would fail, or would replace a file unasked."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give a file name, such as {path / 'large.png'}.")
    if path.suffix.lower() not in WRITE_FORMATS:
        raise ValueError(f"{path} must end in one of {', '.join(WRITE_FORMATS)}.")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} already exists. Choose another name, or pass --overwrite.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to hold {path.name}.")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"The folder {path.parent} is not writable.")


def check_format(path: Path, mode: str, size: tuple[int, int]) -> None:
    """Refuse a format that cannot hold an image of this mode and size."""
    format = WRITE_FORMATS[path.suffix.lower()]
    if format == "JPEG" and mode.endswith("A"):
        raise ValueError(f"JPEG cannot hold this image's transparency. Write {path.with_suffix('.png')}.")
    longest = {"JPEG": 65_500, "WEBP": 16_383}.get(format)
    if longest and max(size) > longest:
        raise ValueError(
            f"{format} holds at most {longest:,} pixels a side, but the result would have {max(size):,}. "
            f"Write {path.with_suffix('.png')}."
        )


def write_image(image: Image.Image, path: Path, *, overwrite: bool = False) -> None:
    """Write in the format that the name asks for. The file appears whole or not at all."""
    format = WRITE_FORMATS[path.suffix.lower()]
    # The lossy formats' default quality would blur away much of what upscaling adds.
    options = {"JPEG": {"quality": 95, "subsampling": 0}, "WEBP": {"quality": 95}}.get(format, {})
    encoded = io.BytesIO()
    image.save(encoded, format, icc_profile=image.info.get("icc_profile"), **options)
    check_output(path, overwrite=overwrite)
    draft = path.with_name(f".{os.getpid()}.partial")
    try:
        draft.write_bytes(encoded.getbuffer())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
