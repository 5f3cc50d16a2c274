"""From image files, as cameras and editors write them, to squares of RGB."""

import io
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import xxhash
from PIL import Image, ImageOps, UnidentifiedImageError

from p2p_recon.basics.arrays import Ids, Images
from p2p_recon.basics.errors import InputError
from p2p_recon.basics.machine import free_memory, usable_cores
from p2p_recon.data.archives import File
from p2p_recon.data.photos.perceptual import perceptual_hash
from p2p_recon.scenario.data import SOURCE_KEY, Data
from p2p_recon.scenario.units import format_bytes

MAX_PIXELS = 178_000_000
"""Just under where Pillow itself refuses."""

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif"),
    *(".webp", ".tif", ".tiff", ".ppm", ".pgm"),
)
_RARE_SUFFIXES = (".jpe", ".mpo", ".pbm", ".avif", ".heic", ".heif")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_MOST_THREADS = 8


class UnreadableImageError(Exception):
    pass


class Decoded(NamedTuple):
    """Each column has a row for every file that could be read, in the order given."""

    names: list[str]
    images: Images
    ids: Ids
    looks: Ids
    """Perceptual hashes, if `data.ids` asks for them."""

    skipped: dict[str, str]
    """The other files, each with why."""


def is_common_image(name: PurePosixPath) -> bool:
    return name.suffix.lower() in _SUFFIXES


def is_image(name: PurePosixPath) -> bool:
    """HEIC can't be read, but a user should be told so."""
    return is_common_image(name) or name.suffix.lower() in _RARE_SUFFIXES


def upright(file: File, side: int) -> tuple[Image.Image, int]:
    """In RGB, on white where it is transparent; and its id. A JPEG may come smaller, for speed."""
    try:
        content = file.read()
    except OSError as error:
        raise UnreadableImageError(error.strerror or str(error)) from None
    too_large = f"it is over the limit of {MAX_PIXELS:,} pixels"
    try:
        Image.init()
        formats = [name for name in _FORMATS if name in Image.OPEN]
        image: Image.Image = Image.open(io.BytesIO(content), formats=formats)
        if image.width * image.height <= MAX_PIXELS:
            image.draft("RGB", (2 * side, 2 * side))
            return _in_colour(ImageOps.exif_transpose(image)), xxhash.xxh3_64_intdigest(content)
    except Image.DecompressionBombError:
        pass
    except UnidentifiedImageError:
        raise UnreadableImageError(_why_unknown(content)) from None
    except Exception as error:  # Each of Pillow's decoders has its own kinds.
        raise UnreadableImageError(f"it is damaged: {error}") from None
    raise UnreadableImageError(too_large)


def _why_unknown(content: bytes) -> str:
    if content[4:10] in (b"ftyphe", b"ftypmi"):
        return "it is HEIC; export it as JPEG"
    return "it is not in a known format" if content else "it is empty"


def _in_colour(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Nothing but the levels tells their range.
        levels = np.nan_to_num(np.asarray(image))
        if levels.max() > 255:
            levels = levels // 256
        elif image.mode == "F" and levels.max() <= 1:
            levels = levels * 255
        image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def middle_square(image: Image.Image, side: int) -> Images:
    return np.asarray(ImageOps.fit(image, (side, side))).transpose(2, 0, 1)


def decode_all(
    files: Mapping[str, File], side: int, settings: Data, place_of: Callable[[str], str | Path]
) -> Decoded:
    """`place_of` tells where a file of that name was found or listed."""
    if 2 * (size := len(files) * 3 * side**2) > free_memory():
        cause = f"{len(files):,} images of {side} pixels need twice {format_bytes(size)} of memory"
        raise InputError(
            f"{cause}, and {format_bytes(free_memory())} is free", key="data.image_size"
        )

    def decode(file: File) -> tuple[Images, int, int] | str:
        try:
            image, content_id = upright(file, side)
        except UnreadableImageError as error:
            return str(error)
        look = perceptual_hash(image) if settings.ids == "perceptual" else 0
        return middle_square(image, side), content_id, look

    images = np.empty((len(files), 3, side, side), dtype=np.uint8)
    ids, looks = np.empty((2, len(files)), dtype=np.uint64)
    names: list[str] = []
    skipped = {}
    threads = min(usable_cores(), _MOST_THREADS)
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool:
        try:
            for name, found in zip(files, pool.map(decode, files.values()), strict=True):
                if not isinstance(found, str):
                    images[len(names)], ids[len(names)], looks[len(names)] = found
                    names.append(name)
                elif settings.unreadable == "skip":
                    skipped[name] = found
                else:
                    cause = f"{place_of(name)}: {name} is not a readable image: {found}"
                    advice = "data.unreadable: skip leaves such files out"
                    raise InputError(f"{cause}. {advice}", key=SOURCE_KEY)
        finally:
            pool.shutdown(cancel_futures=True)
    return Decoded(names, images[: len(names)], ids[: len(names)], looks[: len(names)], skipped)
