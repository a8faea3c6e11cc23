"""The data for super-resolution: photos, their shrunken copies, and random patches of both."""

import hashlib
import importlib.resources
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from recipes.images import READ_FORMATS, on_white, read_image

# The sharp photos among the files that scikit-image installs. Its others are drawings, blurred, or downloads.
SAMPLE_PHOTOS = (
    "astronaut.png",
    "brick.png",
    "camera.png",
    "chelsea.png",
    "coffee.png",
    "coins.png",
    "grass.png",
    "gravel.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "rocket.jpg",
)
# All the photos stay in memory, so these two bound it.
MAX_PHOTOS, MAX_SIDE = 1000, 1024
MAX_HELD_OUT = 8
PATCH = 20  # the side of a patch in the shrunken photo, without its halo


def find_photos(data: str | None) -> dict[str, Path]:
    """The image files in and below a folder, by name. Without a folder, scikit-image's."""
    if data is None:
        folder = Path(str(importlib.resources.files("skimage") / "data"))
        return {name: folder / name for name in SAMPLE_PHOTOS if (folder / name).is_file()}
    folder = Path(data).expanduser()
    if not (data and folder.is_dir()):
        raise NotADirectoryError(f"--data must be a folder of images, but {data!r} is not a folder.")
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in READ_FORMATS}
    found = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if path.suffix.lower() in suffixes and path.is_file() and not any(p[0] == "." for p in name.parts):
            found[name.as_posix()] = path
        if len(found) > MAX_PHOTOS:
            raise ValueError(f"{folder} holds more than {MAX_PHOTOS:,} images. Give a folder with fewer.")
    return dict(sorted(found.items()))


def shrink(photo: Image.Image, scale: int) -> Image.Image:
    """What the network learns to undo: Pillow's bicubic downscale, which is antialiased."""
    return photo.resize((photo.width // scale, photo.height // scale), Image.Resampling.BICUBIC)


class Photos:
    """Photos to train on, and others that are held out whole: patches of one photo are too much alike."""

    def __init__(self, files: dict[str, Path], scale: int, halo: int) -> None:
        self.scale, self.halo = scale, halo
        # The network sees only brightness, so the photos that it trains on are kept in grey.
        grey: dict[str, Image.Image] = {}
        names: dict[bytes, str] = {}  # by the digest of the pixels
        for name, path in files.items():
            try:
                photo = self._read(path).convert("L")
            except (ValueError, OSError) as error:
                print(f"Skipped: {error}", file=sys.stderr)
                continue
            if (first := names.setdefault(hashlib.sha256(photo.tobytes()).digest(), name)) != name:
                print(f"Skipped: {name} is a copy of {first}.", file=sys.stderr)
                continue
            grey[name] = photo
        if len(grey) < 2:
            raise ValueError(
                f"--data needs at least two usable photos, one to train on and one to hold out, but has "
                f"{len(grey)}. The formats that can be read are {', '.join(READ_FORMATS)}."
            )
        self.digest = hashlib.sha256(b"".join(names)).hexdigest()

        every = max(4, len(grey) // MAX_HELD_OUT)
        held_out = sorted(list(grey)[::-every][:MAX_HELD_OUT])
        self.held_out = {name: self._read(files[name]) for name in held_out}
        self.training = {}
        for name in [name for name in grey if name not in held_out]:
            photo = grey.pop(name)
            self.training[name] = np.asarray(shrink(photo, scale)), np.asarray(photo)

    def _read(self, path: Path) -> Image.Image:
        """The middle of a photo in RGB, with sides that the scale divides."""
        photo, least = read_image(path), self.scale * (PATCH + 2 * self.halo)
        if min(photo.size) < least:
            raise ValueError(f"{path} is {photo.width} x {photo.height}, but a side needs {least} pixels.")
        width, height = (min(length, MAX_SIDE) // self.scale * self.scale for length in photo.size)
        left, top = (photo.width - width) // 2, (photo.height - height) // 2
        return on_white(photo.crop((left, top, left + width, top + height)))

    def batch(self, size: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Small patches with their halos, and the large patches that they should become, from 0 to 1."""
        pairs, scale, halo = list(self.training.values()), self.scale, self.halo
        inputs, targets = [], []
        for _ in range(size):
            small, large = pairs[random.integers(len(pairs))]
            top, left = (random.integers(halo, length - PATCH - halo + 1) for length in small.shape)
            x = small[top - halo : top + PATCH + halo, left - halo : left + PATCH + halo]
            y = large[scale * top : scale * (top + PATCH), scale * left : scale * (left + PATCH)]
            # Turned and mirrored, each patch counts as eight.
            turns, mirrored = int(random.integers(4)), random.integers(2)
            inputs.append(np.rot90(x.T if mirrored else x, turns))
            targets.append(np.rot90(y.T if mirrored else y, turns))
        return np.stack(inputs)[:, None] / np.float32(255), np.stack(targets)[:, None] / np.float32(255)
