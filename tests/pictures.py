"""Small folders of images, and a backbone whose embeddings can be worked out by hand."""

import io

import numpy as np
from PIL import Image

from p2p_recon import Scenario
from p2p_recon.data.sources import load_dataset
from p2p_recon.scenario.data import Data

SIDE = 16
COLOURS = {
    "blue": (30, 30, 220),
    "cyan": (30, 220, 220),
    "green": (30, 220, 30),
    "red": (220, 30, 30),
    "yellow": (220, 220, 30),
}


def picture(colour, number=0, side=SIDE):
    """Blotches round a colour, which differ with the number."""
    rng = np.random.default_rng([number, *colour])
    blotches = np.clip(rng.normal(colour, 25, (4, 4, 3)), 0, 255).astype(np.uint8)
    return Image.fromarray(blotches).resize((side, side), Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def colour_files(each=8):
    return {
        f"{name}/{number:02}.png": encoded(picture(colour, number))
        for name, colour in COLOURS.items()
        for number in range(each)
    }


def overlapping(each=30):
    """Classes that overlap, unevenly, so that each head makes mistakes of its own."""
    rng = np.random.default_rng(0)
    return {
        f"{domain}/{label}/{number:02}.png": encoded(
            picture(np.clip(rng.normal(centre, (30, 8, 3 + 3 * label)), 0, 255).astype(int), number)
        )
        for domain in "ab"
        for label, centre in enumerate(rng.normal(128, 12, (6, 3)))
        for number in range(each)
    }


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def load(source, **keys):
    usual = {"base_classes": 0, "test_per_class": 2, "image_size": SIDE}
    return load_dataset(Data(source=str(source), **usual | keys))


def mean_colour():
    from torch import nn

    return nn.AdaptiveAvgPool2d(1)


def on_pictures(source, **changes):
    return Scenario(
        data={"source": source, "base_classes": 2, "test_per_class": 2, "image_size": SIDE},
        backbone=mean_colour(),
        missions={"classes": 1, "examples": 2},
        evaluation={"points": 2},
        runtime={"engine": "local"},
    ).replace(**changes)


def photographs(each=3):
    """Wide and tall, with detail at their edges, so that every crop and filter gives another."""
    rng, files = np.random.default_rng(0), {}
    for name, colour in COLOURS.items():
        for number in range(each):
            blotches = np.clip(rng.normal(colour, 70, (9, 9, 3)), 0, 255).astype(np.uint8)
            size = (150, 100) if number % 2 else (90, 140)
            files[f"{name}/{number:02}.png"] = encoded(Image.fromarray(blotches).resize(size, 0))
    return files


def bitmaps(each=8):
    """BMP has no compression, so these have the same bytes, and so the same ids, everywhere."""
    files = {}
    for number, (name, colour) in enumerate(COLOURS.items()):
        noise = np.random.default_rng(number).integers(-30, 30, (each, SIDE, SIDE, 3))
        for place, pixels in enumerate((noise + colour).astype(np.uint8)):
            files[f"{name}/{place}.bmp"] = encoded(Image.fromarray(pixels), "BMP")
    return files
