"""Images as DOMAIN/CLASS/IMAGE: in a folder, a zip, or a folder with a zip a domain.

Folders round those three levels are looked through, as is the `images` that Office-31 has under
each domain. DomainNet's lists, DOMAIN_test.txt, give the split where they exist.
"""

import io
import unicodedata
from collections import Counter
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from p2p_recon.arrays import Images
from p2p_recon.data.dataset import content_ids
from p2p_recon.data.domains.domain import Domain, Source
from p2p_recon.data.image_files import find_data, read_files, where_to_put
from p2p_recon.errors import InputError
from p2p_recon.files import decode_text
from p2p_recon.machine import free_memory
from p2p_recon.scenario.data import Data
from p2p_recon.scenario.units import format_bytes

SIDE = 128
MAX_ZIP_BYTES = 20_000_000_000
_KEY = "data.source"
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF")
_TEST_LIST = "_test.txt"
_NAMED = {
    "office31": ("Office-31", ("office31", "office-31", "Office31", "Office-31")),
    "domainnet": ("DomainNet", ("domainnet", "domain-net", "DomainNet")),
}


def image_folders(settings: Data) -> Source:
    title, path = _locate(settings.source)
    found = _files_at(path)
    lists = {at.name: content for at, content in found.items() if at.name.endswith(_TEST_LIST)}
    by_domain = _by_domain(path, {at: found[at] for at in found if _is_image(at)})

    def read(domain: str) -> Domain:
        files, listed = by_domain[domain], lists.get(domain + _TEST_LIST)
        return Domain(
            _decode_all(path, files, settings.image_size or SIDE),
            content_ids(list(files.values())),
            np.array(list(files)),
            np.array([name.split("/")[1] for name in files]),
            None if listed is None else _listed(path / (domain + _TEST_LIST), listed, list(files)),
        )

    return Source(title, sorted(by_domain), read)


def _locate(source: str) -> tuple[str, Path]:
    if source not in _NAMED:
        return Path(source).name, Path(source)
    title, folders = _NAMED[source]
    if (path := find_data([""], [*folders, f"{source}.zip"])) is None:
        cause = f"{title} is not on this machine, and isn't downloaded. Put its DOMAIN/CLASS/IMAGE "
        raise InputError(f"{cause}folders, or zips of them, in {where_to_put(source)}", key=_KEY)
    return title, path


def _is_image(name: PurePosixPath) -> bool:
    return name.suffix.lower() in _SUFFIXES


def _files_at(path: Path) -> dict[PurePosixPath, bytes]:
    """A folder's zips are read only if it has no images, so one left beside them does no harm."""

    def is_wanted(name: PurePosixPath) -> bool:
        return _is_image(name) or name.name.endswith(_TEST_LIST)

    files = read_files(path, is_wanted, MAX_ZIP_BYTES)
    if path.is_dir() and not any(_is_image(name) and len(name.parts) > 2 for name in files):
        for each in sorted(path.glob("[!.]*.[zZ][iI][pP]")):
            for name, content in read_files(each, is_wanted, MAX_ZIP_BYTES).items():
                files[each.stem / name if len(name.parts) == 2 else name] = content
    return files


def _by_domain(path: Path, files: dict[PurePosixPath, bytes]) -> dict[str, dict[str, bytes]]:
    """Each under the name DOMAIN/CLASS/IMAGE, in order. macOS stores accents apart from letters."""
    places = {name: unicodedata.normalize("NFC", str(name)).split("/") for name in files}
    for parts in places.values():
        if len(parts) > 3 and parts[-3] == "images":
            del parts[-3]
    deep = [parts for parts in places.values() if len(parts) > 2]
    if not deep:
        raise InputError(f"{path} holds no DOMAIN/CLASS/IMAGE", key=_KEY)
    ((wrapping, _),) = Counter(tuple(parts[:-3]) for parts in deep).most_common(1)
    by_domain: dict[str, dict[str, bytes]] = {}
    for name, parts in sorted(places.items(), key=lambda each: each[1]):
        if len(parts) <= len(wrapping) + 1:
            continue  # A picture beside the domains, as of a README, belongs to none.
        if tuple(parts[:-3]) != wrapping or len(parts) < 3:
            layout = "/".join([*wrapping, "DOMAIN/CLASS/IMAGE"])
            raise InputError(f"{path}: {name} is not at {layout}, as most images are", key=_KEY)
        by_domain.setdefault(parts[-3], {})["/".join(parts[-3:])] = files[name]
    return by_domain


def _listed(path: Path, content: bytes, names: list[str]) -> np.typing.NDArray[np.bool_]:
    """A line is an image's path, and then perhaps its class's number."""
    try:
        listed, text = set(), unicodedata.normalize("NFC", decode_text(content))
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8; save it as UTF-8", key=_KEY) from None
    for line in text.splitlines():
        words = line.strip().replace("\\", "/").rsplit(maxsplit=1)
        listed.add(words[0] if words and words[-1].isdecimal() else " ".join(words))
    is_test = np.array([name in listed for name in names])
    if is_test.all() or not is_test.any():
        cause = f"lists {'every' if is_test.all() else 'no'} image, with paths such as {names[0]}"
        raise InputError(f"{path} {cause}", key=_KEY)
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
            raise InputError(f"{path}: {name} is not a readable image", key=_KEY) from None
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
