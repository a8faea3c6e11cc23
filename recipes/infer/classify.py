"""Name what a photo shows: prepare its pixels as the model's training did, and run a ResNet on them."""

import dataclasses
import math
import os
from typing import Any

import jax.numpy as jnp
import numpy as np
from PIL import Image

import zoo
from recipes.images import on_white
from recipes.models import resnet
from recipes.models.checkpoint import Checkpoint
from recipes.models.config import refuse_others

PREPROCESSOR = "preprocessor_config.json"
# Settings that would change the pixels, each with the one value that this file implements.
_FIXED = {
    "do_resize": True,
    "do_center_crop": False,  # a second crop, after the one that crop_pct asks for
    "do_pad": False,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
}


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """The steps and defaults of transformers' ConvNextImageProcessor, which its ResNets use."""

    size: int = 384
    crop_pct: float = 0.875
    resample: int = Image.Resampling.BICUBIC.value
    image_mean: Any = 0.5
    image_std: Any = 0.5

    def __post_init__(self) -> None:
        def between(least: float, most: float, value: Any) -> bool:
            values = value if isinstance(value, list) and len(value) == 3 else [value]
            return all(type(v) in (int, float) and least <= v < most for v in values)

        rules = {
            "size": ("a shortest edge of 1 to 2,048", type(self.size) is int and 1 <= self.size <= 2048),
            "crop_pct": ("from 0.1 to 1", type(self.crop_pct) in (int, float) and 0.1 <= self.crop_pct <= 1),
            "resample": ("one of Pillow's filters, 0 to 5", self.resample in list(Image.Resampling)),
            "image_mean": ("one number or three, none negative", between(0, math.inf, self.image_mean)),
            "image_std": ("one number or three, above 0", between(1e-30, math.inf, self.image_std)),
        }
        for name, (rule, follows_it) in rules.items():
            if not follows_it:
                raise ValueError(f"{name} in {PREPROCESSOR} must be {rule}, but is {getattr(self, name)!r}.")

    def crop(self, image: Image.Image) -> Image.Image:
        """The square that the model sees."""
        image, resample = on_white(image), Image.Resampling(self.resample)
        if self.size >= 384:  # models of this size are tested on the whole picture, squeezed
            return image.resize((self.size, self.size), resample)
        # Only the middle counts, and enlarging the whole of a thin strip could take gigabytes.
        short = min(image.size)
        image = _middle(image, min(image.width, 16 * short), min(image.height, 16 * short))
        edge = int(self.size / self.crop_pct)
        image = image.resize((edge * image.width // short, edge * image.height // short), resample)
        return _middle(image, self.size, self.size)

    def __call__(self, image: Image.Image) -> np.ndarray:
        """The model's input, [1, 3, size, size]."""
        pixels = (np.asarray(self.crop(image)) / 255 - self.image_mean) / self.image_std
        return pixels.transpose(2, 0, 1)[None].astype(np.float32)


def _middle(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def read_preprocessor(checkpoint: Checkpoint) -> Preprocessor:
    """Read preprocessor_config.json, and refuse steps that this file would take wrongly."""
    settings = {k: v for k, v in checkpoint.settings(PREPROCESSOR).items() if v is not None}
    kind = settings.get("image_processor_type", settings.get("feature_extractor_type", "ConvNext"))
    if not str(kind).startswith("ConvNext"):
        raise NotImplementedError(f"{PREPROCESSOR} names {kind}, but only ConvNext's steps are supported.")
    refuse_others(settings, _FIXED, PREPROCESSOR)
    if isinstance(size := settings.get("size"), dict):  # older files have a bare number
        settings["size"] = size.get("shortest_edge", size)
    names = [field.name for field in dataclasses.fields(Preprocessor)]
    return Preprocessor(**{name: settings[name] for name in names if name in settings})


class Classifier:
    """A ResNet in the format of transformers, by its name on Hugging Face or from a folder."""

    def __init__(self, name_or_folder: str | os.PathLike[str] = "microsoft/resnet-50") -> None:
        checkpoint = Checkpoint(name_or_folder)
        self.config = resnet.read_config(checkpoint)
        self.preprocess = read_preprocessor(checkpoint)
        self.params = resnet.read_params(checkpoint, self.config)

    def logits(self, image: Image.Image) -> np.ndarray:
        """A score for each of `config.labels`."""
        logits = np.asarray(resnet.forward(self.config, self.params, self.preprocess(image)))[0]
        if not np.isfinite(logits).all():
            raise FloatingPointError("The model's scores are not finite. Its weights may be damaged.")
        return logits

    def classify(self, image: Image.Image, top: int = 5) -> list[tuple[str, float]]:
        """The likeliest labels and their probabilities, best first."""
        if type(top) is not int or top < 1:
            raise ValueError(f"top must be a whole number above 0, but got {top!r}.")
        probabilities = np.asarray(zoo.softmax(jnp.asarray(self.logits(image)), dim=0))
        best = np.argsort(-probabilities, kind="stable")[:top]
        return [(self.config.labels[n], float(probabilities[n])) for n in best]
