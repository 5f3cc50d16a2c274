"""Rendered letters in four styles: domains that need no download."""

import itertools
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageChops, ImageFilter, ImageOps

from p2p_recon.core.dataset import content_ids, last_of_each_class
from p2p_recon.core.streams import Stream
from p2p_recon.data.domains.domain import Domain, Source
from p2p_recon.data.glyphs import distort, letter_drawings

CLASSES, TRAIN_PER_CLASS, TEST_PER_CLASS = 10, 80, 30


def _outline(drawing: Image.Image) -> Image.Image:
    return ImageChops.subtract(drawing.filter(ImageFilter.MaxFilter(7)), drawing)


def _faint_and_small(drawing: Image.Image) -> Image.Image:
    small = ImageOps.expand(drawing, drawing.width // 4).resize(drawing.size)
    return small.point(lambda level: level // 2)


_STYLES: dict[str, tuple[Callable[[Image.Image], Image.Image], bool]] = {
    "chalk": (Image.Image.copy, False),
    "ink": (Image.Image.copy, True),
    "outline": (_outline, False),
    "pencil": (_faint_and_small, True),
}
"""What is done to a drawing, and whether it is then dark on light."""


def glyph_styles() -> Source:
    drawings = dict(itertools.islice(letter_drawings().items(), CLASSES))
    per_class = TRAIN_PER_CLASS + TEST_PER_CLASS

    def read(name: str) -> Domain:
        (restyle, is_inverted), rng, pictures = _STYLES[name], Stream(0, "style", name), []
        for faces in drawings.values():
            styled = list(map(restyle, faces))
            pictures += [distort(styled[rng.below(len(styled))], rng) for _ in range(per_class)]
        images = np.stack(pictures)[:, None]
        images = np.invert(images) if is_inverted else images
        labels = np.repeat(np.arange(CLASSES), per_class)
        names = np.array([f"{name}/{row}" for row in range(len(labels))])
        is_test = last_of_each_class(labels, TEST_PER_CLASS)
        return Domain(images, content_ids(images), names, np.array(list(drawings))[labels], is_test)

    return Source("glyph styles (rendered letters)", list(_STYLES), read)
