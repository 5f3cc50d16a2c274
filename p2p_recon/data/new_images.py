"""This module prepares images from outside a data set as the set's own were prepared."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageStat

from p2p_recon.core.arrays import Images
from p2p_recon.core.errors import InputError
from p2p_recon.data import domains, glyphs, mini_imagenet, omniglot
from p2p_recon.data.archives import File
from p2p_recon.data.photos import source
from p2p_recon.data.photos.decoding import (
    Resizing,
    UnreadableImageError,
    as_picture,
    middle_square,
    upright,
)
from p2p_recon.scenario.data import Data

_SIDES = {
    "glyphs": glyphs.SIDE,
    "omniglot": omniglot.SIDE,
    "mini-imagenet": mini_imagenet.SIDE,
    "digits": domains.DIGIT_SIDE,
}


def read_new_image(path: Path, settings: Data, resizing: Resizing | None) -> Images:
    usual_side = source.SIDE if settings.domains is None else domains.PHOTO_SIDE
    side = settings.image_size or _SIDES.get(settings.source, usual_side)
    is_resized_whole = resizing and settings.has_image_files
    try:
        image, _ = upright(File(path), None if is_resized_whole else side, settings.white_level)
    except UnreadableImageError as error:
        raise InputError(f"{path} is not a readable image: {error}") from None
    if resizing is None:
        return _as_source_has_it(image, side, settings)
    if not is_resized_whole:
        image = as_picture(_as_source_has_it(image, side, settings))
    return resizing.apply(image)


def _as_source_has_it(image: Image.Image, side: int, settings: Data) -> Images:
    if settings.source == "digits":
        return domains.resized_digit(np.asarray(image), side)
    if settings.source not in ("glyphs", "omniglot"):
        return middle_square(image, side)
    drawing = image.convert("L")
    if settings.domains is None and ImageStat.Stat(drawing).median[0] < 128:
        drawing = ImageOps.invert(drawing)
    pixels = omniglot.light_on_dark(drawing, side)[None]
    # Some styles are dark on light, so with domains a drawing keeps its own shades.
    return pixels if settings.domains is None else np.invert(pixels)
