"""Rendered letters, which make a data set that needs no download.

A class is a letter. An example is that letter in one of the faces that matplotlib ships, turned,
sheared, scaled and moved at random. The set is the same for every run.
"""

import math
import unicodedata
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont
from PIL.Image import Resampling, Transform

from p2p_recon.core.arrays import Images
from p2p_recon.core.dataset import Dataset
from p2p_recon.core.streams import Stream
from p2p_recon.data.splits import content_ids, last_of_each_class

FIELD_CLASSES = 100
TRAIN_PER_CLASS = 30
TEST_PER_CLASS = 10
SIDE = 28

_FACES = [
    *(f"DejaVuSans{style}" for style in ("", "-Bold", "-Oblique", "-BoldOblique")),
    *(f"DejaVuSansMono{style}" for style in ("", "-Bold", "-Oblique", "-BoldOblique")),
    *(f"DejaVuSerif{style}" for style in ("", "-Bold", "-Italic", "-BoldItalic")),
    *(f"STIXGeneral{style}" for style in ("", "Bol", "Italic", "BolIta")),
]
_CANVAS = 2 * SIDE
_LAST_CYRILLIC = 0x4FF


def letter_drawings() -> dict[str, list[Image.Image]]:
    """Draw each letter in every face. The letters are in a shuffled order that never changes."""
    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    paths = [str(folder / f"{face}.ttf") for face in _FACES]
    drawings = _distinct_letters(paths)
    unsplit, split = list(drawings), Stream(0, "glyph split")
    return {letter: drawings[letter] for letter in [split.take(unsplit) for _ in drawings]}


def load_glyphs() -> Dataset:
    drawings, per_class = letter_drawings(), TRAIN_PER_CLASS + TEST_PER_CLASS
    streams = {letter: Stream(0, "glyph", ord(letter)) for letter in drawings}
    images = np.concatenate([distorted(drawings[key], per_class, streams[key]) for key in drawings])
    labels = np.repeat(np.arange(len(drawings)), per_class)
    return Dataset(
        title="glyphs (rendered letters)",
        inputs=images,
        ids=content_ids(images),
        names=np.arange(len(images)),
        labels=labels,
        is_test=last_of_each_class(labels, TEST_PER_CLASS),
        class_names=np.array(list(drawings)),
        field_classes=FIELD_CLASSES,
    )


def _distinct_letters(paths: list[str]) -> dict[str, list[Image.Image]]:
    """Draw the plain letters that every face has, less twins such as Latin A and Greek Alpha."""
    size, engine = _CANVAS * 2 // 3, ImageFont.Layout.BASIC
    fonts = [ImageFont.truetype(path, size, layout_engine=engine) for path in paths]
    codes = set.intersection(*(set(FT2Font(path).get_charmap()) for path in paths))
    drawings: dict[str, list[Image.Image]] = {}
    shapes: set[bytes] = set()
    for letter in (chr(code) for code in sorted(codes) if code <= _LAST_CYRILLIC):
        if unicodedata.category(letter) not in ("Ll", "Lu") or unicodedata.decomposition(letter):
            continue
        faces = [_draw(letter, font) for font in fonts]
        upright_shapes = {face.tobytes() for face in faces[::4]}
        if shapes.isdisjoint(upright_shapes):
            drawings[letter] = faces
        shapes |= upright_shapes
    return drawings


def _draw(letter: str, font: ImageFont.FreeTypeFont) -> Image.Image:
    left, top, right, bottom = font.getmask(letter).getbbox() or (0, 0, 0, 0)
    origin_x, origin_y = font.getbbox(letter)[:2]
    corner = (_CANVAS - left - right) // 2 - origin_x, (_CANVAS - top - bottom) // 2 - origin_y
    canvas = Image.new("L", (_CANVAS, _CANVAS))
    ImageDraw.Draw(canvas).text(corner, letter, fill=255, font=font)
    return canvas


def distorted(faces: list[Image.Image], count: int, rng: Stream) -> Images:
    return np.stack([_distort(faces[rng.below(len(faces))], rng) for _ in range(count)])[:, None]


def _distort(drawing: Image.Image, rng: Stream) -> Images:
    def within(limit: float) -> float:
        return limit * (rng.below(2001) - 1000) / 1000

    angle, shear = within(0.3), within(0.2)
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    linear = turn @ np.array([[1 + within(0.15), shear], [0, 1 + within(0.15)]])
    centre = np.full(2, _CANVAS / 2)
    offset = centre - linear @ centre + [within(4), within(4)]
    affine = np.column_stack([linear, offset]).ravel().tolist()
    warped = drawing.transform(drawing.size, Transform.AFFINE, affine, Resampling.BILINEAR)
    return np.asarray(warped.reduce(_CANVAS // SIDE))
