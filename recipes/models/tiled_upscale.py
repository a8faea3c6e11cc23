"""Enlarge a photo of any size, tile by tile.

On a whole 12-megapixel photo, each layer of the network would hold 1.5 GB. So the photo is cut into tiles,
each with the halo that the network uses up. All have one shape, and the network is compiled once.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np
from PIL import Image
from scipy import ndimage

import zoo
from recipes.images import to_eight_bits
from recipes.models import superres

TILE = 128
MAX_RESULT_PIXELS = 260_000_000

Corner = tuple[int, int]

_forward = jax.jit(superres.forward, static_argnames=("config", "conv"))


def result_size(config: superres.Config, image: Image.Image) -> tuple[int, int]:
    width, height = image.width * config.scale, image.height * config.scale
    if width * height > MAX_RESULT_PIXELS:
        raise ValueError(
            f"The result would have {width:,} × {height:,} pixels, but the limit is {MAX_RESULT_PIXELS:,} in "
            "all. Crop the image first."
        )
    return width, height


def upscale(
    config: superres.Config,
    params: superres.Params,
    image: Image.Image,
    *,
    tile: int = TILE,
    conv: superres.Conv = zoo.conv2d,
    progress: Callable[[Sequence[Corner]], Iterable[Corner]] = iter,
) -> Image.Image:
    """The image, `config.scale` times as wide and as tall. `progress` wraps the loop over the tiles."""
    if type(tile) is not int or tile < 1:
        raise ValueError(f"tile must be a whole number above 0, but got {tile!r}.")
    size = result_size(config, image)
    image = to_eight_bits(image)
    pixels = _visible_colours(image)
    result = Image.new(image.mode.removesuffix("A"), size)
    reach = np.arange(-config.halo, tile + config.halo)
    corners = itertools.product(range(0, image.height, tile), range(0, image.width, tile))
    for top, left in progress(list(corners)):
        # Beyond the photo's edge, its last row or column is repeated.
        rows, columns = (top + reach).clip(0, image.height - 1), (left + reach).clip(0, image.width - 1)
        small = pixels[np.ix_(rows, columns)].transpose(2, 0, 1)[None] / np.float32(255)
        large = np.asarray(_forward(config, params, small, conv))[0]
        if not np.isfinite(large).all():
            raise FloatingPointError("The model's pixels are not finite. Its weights may be damaged.")
        planes = [Image.fromarray(plane) for plane in np.rint(large.clip(0, 1) * 255).astype(np.uint8)]
        result.paste(Image.merge(result.mode, planes), (left * config.scale, top * config.scale))
    if image.has_transparency_data:
        result.putalpha(image.getchannel("A").resize(size, Image.Resampling.BICUBIC))
    result.info = image.info
    return result


def _visible_colours(image: Image.Image) -> np.ndarray:
    """The pixels without their alpha, [height, width, colours].

    A transparent pixel takes the colour of the nearest visible one. Its own is often black, and would
    bleed into the outline.
    """
    pixels = np.atleast_3d(np.asarray(image))
    if not image.has_transparency_data:
        return pixels
    hidden = pixels[..., -1] == 0
    rows, columns = ndimage.distance_transform_edt(hidden, return_distances=False, return_indices=True)
    return pixels[rows, columns, :-1]
