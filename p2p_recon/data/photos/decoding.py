"""Decoding image files to RGB of one size, and giving each image an id."""

import io
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import xxhash
from PIL import Image, ImageOps, UnidentifiedImageError

from p2p_recon.core.arrays import Ids, Images, Integers
from p2p_recon.core.errors import InputError
from p2p_recon.core.machine import free_memory, usable_cores
from p2p_recon.core.units import format_bytes
from p2p_recon.data.archives import File, source_error
from p2p_recon.migrations.earlier_data import PER_IMAGE, levels_by_brightest
from p2p_recon.scenario.data import Data

SIDE = 84
MAX_PIXELS = 178_000_000
"""This limit is just under the size at which Pillow itself refuses."""

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif"),
    *(".webp", ".tif", ".tiff", ".ppm", ".pgm"),
)
_RARE_SUFFIXES = (".jpe", ".mpo", ".pbm", ".avif", ".heic", ".heif")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_MOST_THREADS = 8

MOST_DIFFERING_BITS = 4
"""Copies differ in at most this many of 64 bits. benchmarks/perceptual.py measures other values."""
_HASH_SIDE, _FREQUENCIES = 32, 8


class UnreadableImageError(Exception):
    """An image can't be read, and the message says why."""


class Resizing(NamedTuple):
    """A resizing brings an image to the size of a pretrained model's input, as its library does."""

    height: int
    width: int
    apply: Callable[[Image.Image], Images]


class Decoded(NamedTuple):
    """Decoded images have a row in each column for every file that could be read, in order."""

    names: list[str]
    images: Images
    ids: Ids
    hashes: Ids
    """These are perceptual hashes, if `data.ids` asks for them."""
    skipped: dict[str, str]
    """These files could not be read, each for the reason given."""


def is_common_image(name: PurePosixPath) -> bool:
    return name.suffix.lower() in _SUFFIXES


def is_image(name: PurePosixPath) -> bool:
    """Tell an image by its suffix. HEIC counts though it can't be read, so that a user is told."""
    return is_common_image(name) or name.suffix.lower() in _RARE_SUFFIXES


def upright(
    file: File, side: int | None, white_level: float | str | None = None
) -> tuple[Image.Image, int]:
    """Return an image upright and in RGB, on white where it is transparent, and its id.

    Given the side that it will be resized to, a JPEG may come smaller, for speed.
    """
    try:
        content = file.read()
    except OSError as error:
        raise UnreadableImageError(error.strerror or str(error)) from None
    try:
        Image.init()
        formats = [name for name in _FORMATS if name in Image.OPEN]
        image: Image.Image = Image.open(io.BytesIO(content), formats=formats)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if side:
            image.draft("RGB", (2 * side, 2 * side))
        turned = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):
            has_16_bits = image.mode.startswith("I;16") or image.format in ("PNG", "PPM")
            turned = _in_8_bits(turned, white_level, has_16_bits and image.mode != "F")
        if turned.has_transparency_data:
            ground = Image.new("RGBA", turned.size, "white")
            turned = Image.alpha_composite(ground, turned.convert("RGBA"))
        return turned.convert("RGB"), xxhash.xxh3_64_intdigest(content)
    except UnreadableImageError:
        raise
    except Image.DecompressionBombError:
        cause = f"it is over the limit of {MAX_PIXELS:,} pixels"
    except UnidentifiedImageError:
        cause = "it is not in a known format" if content else "it is empty"
        if content[4:10] in (b"ftyphe", b"ftypmi"):
            cause = "it is HEIC; export it as JPEG"
    except Exception as error:  # Each of Pillow's decoders has its own kinds.
        cause = f"it is damaged: {error}"
    raise UnreadableImageError(cause)


def _in_8_bits(image: Image.Image, white: float | str | None, has_16_bits: bool) -> Image.Image:
    """One scale serves all images, or two greys that are nearly alike could come far apart."""
    levels = np.nan_to_num(np.asarray(image))
    top = float(levels.max())
    if white == PER_IMAGE:
        levels = levels_by_brightest(levels, image.mode)
    elif white is None and has_16_bits:
        levels = levels // 256
    elif white is None and (image.mode != "F" or top > 1):
        cause = f"its levels reach {top:g} in 32 bits, and nothing says which is white"
        raise UnreadableImageError(f"{cause}; set data.white_level")
    elif top > float(white or 1):
        raise UnreadableImageError(f"its levels reach {top:g}, which is over data.white_level")
    else:
        levels = levels * (255 / float(white or 1))
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def benchmark_image(content: bytes, mode: str, name: str) -> Image.Image:
    """Open an image of a published set as its papers do, with no turning and no white ground."""
    try:
        return Image.open(io.BytesIO(content), formats=["JPEG", "PNG"]).convert(mode)
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise source_error(f"{name} is not a readable image") from None


def middle_square(image: Image.Image, side: int) -> Images:
    return np.asarray(ImageOps.fit(image, (side, side))).transpose(2, 0, 1)


def as_picture(pixels: Images) -> Image.Image:
    return Image.fromarray(np.broadcast_to(pixels, (3, *pixels.shape[1:])).transpose(1, 2, 0))


def decode_all(
    files: Mapping[str, File],
    side: int,
    settings: Data,
    place_of: Callable[[str], str | Path],
    resizing: Resizing | None = None,
) -> Decoded:
    """Decode files to middle squares, or by `resizing`. `place_of` says where one was listed."""
    height, width, resize = resizing or (side, side, lambda image: middle_square(image, side))
    if 2 * (size := len(files) * 3 * height * width) > (free := free_memory()):
        cause = f"{len(files):,} images of {height} pixels need twice {format_bytes(size)}"
        cause += f" of memory, and {format_bytes(free)} is free"
        raise InputError(cause, key="data.image_size")

    def decode(file: File) -> tuple[Images, int, int] | str:
        try:
            image, content_id = upright(file, None if resizing else side, settings.white_level)
        except UnreadableImageError as error:
            return str(error)
        perceptual = perceptual_hash(image) if settings.ids == "perceptual" else 0
        return resize(image), content_id, perceptual

    images = np.empty((len(files), 3, height, width), dtype=np.uint8)
    ids, hashes = np.empty((2, len(files)), dtype=np.uint64)
    names: list[str] = []
    skipped = {}
    threads = min(usable_cores(), _MOST_THREADS)
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool:
        try:
            for name, found in zip(files, pool.map(decode, files.values()), strict=True):
                if not isinstance(found, str):
                    images[len(names)], ids[len(names)], hashes[len(names)] = found
                    names.append(name)
                elif settings.unreadable == "skip":
                    skipped[name] = found
                else:
                    cause = f"{place_of(name)}: {name} is not a readable image: {found}"
                    raise source_error(f"{cause}. data.unreadable: skip leaves such files out")
        finally:
            pool.shutdown(cancel_futures=True)
    count = len(names)
    return Decoded(names, images[:count], ids[:count], hashes[:count], skipped)


def perceptual_hash(image: Image.Image) -> int:
    """Return Zauner's (2010) DCT hash, or pHash, which survives resizing and recompression.

    It has a bit for each of the lowest frequencies: whether that is stronger than their median.
    """
    from scipy.fft import dctn

    grey = image.convert("L").resize((_HASH_SIDE, _HASH_SIDE), Image.Resampling.LANCZOS)
    # A flat image's frequencies are nothing but rounding errors.
    lowest = dctn(np.asarray(grey, float))[:_FREQUENCIES, :_FREQUENCIES].round(3)
    return int.from_bytes(np.packbits(lowest > np.median(lowest)).tobytes())


def shared_ids(
    ids: Ids, hashes: Ids, labels: Integers, most_bits: int = MOST_DIFFERING_BITS
) -> Ids:
    """Each image takes the id of the first original in its class that looks like it, or is one.

    Only originals are compared with, so a slow pan of a camera doesn't become one example.
    """
    shared = ids.copy()
    originals: dict[int, list[int]] = {}
    for row, label in enumerate(labels.tolist()):
        earlier = originals.setdefault(label, [])
        is_alike = np.bitwise_count(hashes[earlier] ^ hashes[row]) <= most_bits
        if is_alike.any():
            shared[row] = ids[earlier[is_alike.argmax()]]
        else:
            earlier.append(row)
    return shared
