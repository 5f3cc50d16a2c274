"""Preparing images from outside a data set as the set's own were prepared."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageStat

from p2p_recon.core.arrays import Images
from p2p_recon.core.errors import InputError
from p2p_recon.data import domains, glyphs, omniglot
from p2p_recon.data.archives import File
from p2p_recon.data.backbones.preprocessing import resizing_of
from p2p_recon.data.inputs import as_bytes, white_of
from p2p_recon.data.photos.decoding import SIDE, UnreadableImageError, as_picture, upright
from p2p_recon.data.sources import CIFAR_SIDE
from p2p_recon.scenario.data import NAMED_SOURCES, Data

_SIDES = {
    "glyphs": glyphs.SIDE,
    "omniglot": omniglot.SIDE,
    "digits": domains.DIGIT_SIDE,
    "cifar100": CIFAR_SIDE,
}


class NewImages:
    """Brings images to the bytes that a run's backbone takes, by steps that an export can list."""

    def __init__(
        self, settings: Data, preprocessing: str | None, input_shape: Sequence[int] | None
    ) -> None:
        """`preprocessing` is a pretrained model's, and `input_shape` is the summary's."""
        self._white_level, self._resizing = settings.white_level, None
        self.steps: list[dict[str, Any]] = [{"step": "convert", "mode": "RGB"}]
        """These are Pillow's steps, and then a library's. docs/predict.md defines each."""
        self._side = None
        if not (preprocessing and settings.has_image_files):
            usual_side = SIDE if settings.domains is None else domains.PHOTO_SIDE
            side = settings.image_size or _SIDES.get(settings.source, usual_side)
            is_array = settings.source not in NAMED_SOURCES and not settings.has_image_files
            shape = input_shape if is_array and input_shape else (3, side, side)
            self.steps, self._side = _steps_of_source(settings, shape), max(shape[1:])
        if preprocessing:
            stored, self._resizing = json.loads(preprocessing), resizing_of(preprocessing)
            self.steps.append({"step": stored["library"], "config": stored["config"]})
        self.shape = self._prepared(Image.new("RGB", (64, 64))).shape

    def read(self, path: Path) -> Images:
        try:
            return self._prepared(upright(File(path), self._side, self._white_level)[0])
        except UnreadableImageError as error:
            raise InputError(f"{path} is not a readable image: {error}") from None

    def of_array(self, given: NDArray[Any], place: str) -> Iterator[Images]:
        """Prepare one image or many, which are grey, or have their channels first or last."""
        if given.dtype.kind == "f" and given.size:
            pixels = as_bytes(given, white_of([given]))
            given = given if pixels is None else pixels
        is_one = given.ndim == 2 or (given.ndim == 3 and 3 in (len(given), given.shape[2]))
        if given.ndim == 3 and given.shape[2] != 3 and self.steps[0]["mode"] == "L":
            is_one = False  # After a run on grey images, these are three of them.
        images = given[None] if is_one or given.shape[2:] == (1,) else given
        images = images[:, None] if images.ndim == 3 else images
        if images.ndim == 4 and images.shape[1] not in (1, 3):
            images = images.transpose(0, 3, 1, 2)
        is_sound = images.ndim == 4 and images.shape[1] in (1, 3) and all(images.shape[2:])
        if given.dtype != np.uint8 or not is_sound:
            cause = "must be images such as [n, 3, height, width], of uint8 or of floats from 0 to"
            raise InputError(f"{place} {cause} 1 or 255, not {given.dtype} {list(given.shape)}")
        return (self._prepared(as_picture(pixels)) for pixels in images)

    def _prepared(self, image: Image.Image) -> Images:
        for step in self.steps:
            match step:
                case {"step": "convert", "mode": mode}:
                    image = image.convert(mode)
                case {"step": "fit", "size": size}:
                    image = ImageOps.fit(image, size)
                case {"step": "resize", "size": size, "filter": name}:
                    image = image.resize(size, Image.Resampling[name])
                case {"step": "invert", "if_median_below": level}:
                    is_dark = ImageStat.Stat(image).median[0] < level
                    image = ImageOps.invert(image) if is_dark else image
                case {"step": "invert"}:
                    image = ImageOps.invert(image)
        if self._resizing:
            return self._resizing.apply(image.convert("RGB"))
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _steps_of_source(settings: Data, shape: Sequence[int]) -> list[dict[str, Any]]:
    channels, height, width = shape
    is_drawing, size = settings.source in ("glyphs", "omniglot"), (width, height)
    convert = {"step": "convert", "mode": "L" if is_drawing or channels == 1 else "RGB"}
    if settings.source == "digits":
        return [convert, {"step": "resize", "size": size, "filter": "BILINEAR"}]
    if not is_drawing:
        return [convert, {"step": "fit", "size": size}]
    resize = {"step": "resize", "size": size, "filter": "BOX"}
    if settings.domains is not None:  # Some styles are dark on light, so shades are kept.
        return [convert, resize]
    return [convert, {"step": "invert", "if_median_below": 128}, resize, {"step": "invert"}]
