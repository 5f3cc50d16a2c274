"""Domains of image files: Office-31, DomainNet, or a user's own."""

import io
import unicodedata
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from p2p_recon.basics.arrays import Images
from p2p_recon.basics.errors import InputError
from p2p_recon.basics.files import decode_text
from p2p_recon.basics.machine import free_memory
from p2p_recon.data.dataset import content_ids
from p2p_recon.data.domains.domain import Domain, Source
from p2p_recon.data.domains.layout import KEY, TEST_LIST, class_of, read_layout
from p2p_recon.data.image_files import find_data, where_to_put
from p2p_recon.scenario.data import Data
from p2p_recon.scenario.units import format_bytes

SIDE = 128
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_NAMED = {
    "office31": ("Office-31", ("office31", "office-31", "Office31", "Office-31")),
    "domainnet": ("DomainNet", ("domainnet", "domain-net", "DomainNet")),
}


def image_folders(settings: Data) -> Source:
    title, path = _locate(settings.source)
    layout = read_layout(path)

    def read(domain: str) -> Domain:
        own = sorted(layout.domains[domain].items(), key=lambda each: each[0].split("/"))
        files = {f"{domain}/{name}": content for name, content in own}
        is_test = _by_folder([name for name, _ in own])
        if (listed := layout.lists.get(domain + TEST_LIST)) is not None:
            is_test = _listed(path / (domain + TEST_LIST), listed, list(files))
        return Domain(
            _decode_all(path, files, settings.image_size or SIDE),
            content_ids(list(files.values())),
            np.array(list(files)),
            np.array(list(map(class_of, files))),
            is_test,
        )

    return Source(title, sorted(layout.domains), read)


def _locate(source: str) -> tuple[str, Path]:
    if source not in _NAMED:
        return Path(source).name, Path(source)
    title, folders = _NAMED[source]
    if (path := find_data([""], [*folders, f"{source}.zip"])) is None:
        cause = f"{title} is not on this machine, and isn't downloaded. Put its DOMAIN/CLASS/IMAGE "
        raise InputError(f"{cause}folders, or zips of them, in {where_to_put(source)}", key=KEY)
    return title, path


def _by_folder(names: list[str]) -> NDArray[np.bool_] | None:
    """`val` is tested on if there is no `test`, and otherwise trained on."""
    splits = np.array([name.split("/")[0] if name.count("/") > 1 else "" for name in names])
    is_test: NDArray[np.bool_] = splits == ("test" if "test" in splits else "val")
    return is_test if is_test.any() and not is_test.all() else None


def _listed(path: Path, content: bytes, names: list[str]) -> NDArray[np.bool_]:
    """A line is an image's path, and then perhaps its class's number."""
    try:
        listed, text = set(), unicodedata.normalize("NFC", decode_text(content))
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8; save it as UTF-8", key=KEY) from None
    for line in text.splitlines():
        words = line.strip().replace("\\", "/").rsplit(maxsplit=1)
        listed.add(words[0] if words and words[-1].isdecimal() else " ".join(words))
    is_test = np.array([name in listed for name in names])
    if is_test.all() or not is_test.any():
        cause = f"lists {'every' if is_test.all() else 'no'} image, with paths such as {names[0]}"
        raise InputError(f"{path} {cause}", key=KEY)
    return is_test


def _decode_all(path: Path, files: dict[str, bytes], side: int) -> Images:
    if 2 * (size := len(files) * 3 * side**2) > free_memory():
        cause = f"{len(files):,} images of {side} pixels need twice {format_bytes(size)} of memory"
        raise InputError(
            f"{cause}, and {format_bytes(free_memory())} is free", key="data.image_size"
        )
    images = np.empty((len(files), 3, side, side), dtype=np.uint8)
    for row, (name, content) in enumerate(files.items()):
        try:
            images[row] = _decode(content, side)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            raise InputError(f"{path}: {name} is not a readable image", key=KEY) from None
    return images


def _decode(content: bytes, side: int) -> Images:
    """Upright, on white where it is transparent, and cut to the middle square."""
    image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
    image.draft("RGB", (2 * side, 2 * side))
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(ImageOps.fit(image.convert("RGB"), (side, side))).transpose(2, 0, 1)
