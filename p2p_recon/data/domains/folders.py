"""Domains of image files: Office-31, DomainNet, or a user's own."""

import unicodedata
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.errors import InputError
from p2p_recon.core.files import decode_text
from p2p_recon.data.domains.domain import Domain, Source
from p2p_recon.data.domains.layout import TEST_LIST, class_of, read_layout
from p2p_recon.data.named_sets import find_data, where_to_put
from p2p_recon.data.photos.decoding import Resizing, decode_all
from p2p_recon.data.photos.listing import tested_split
from p2p_recon.scenario.data import SOURCE_KEY, Data

SIDE = 128
_NAMED = {
    "office31": ("Office-31", ("office31", "office-31", "Office31", "Office-31")),
    "domainnet": ("DomainNet", ("domainnet", "domain-net", "DomainNet")),
}


def image_folders(settings: Data, resizing: Resizing | None) -> Source:
    title, path = _locate(settings.source)
    layout = read_layout(path)

    def read(domain: str) -> Domain:
        own = sorted(layout.domains[domain].items(), key=lambda each: each[0].split("/"))
        files = {f"{domain}/{name}": file for name, file in own}
        decoded = decode_all(files, settings.image_size or SIDE, settings, lambda _: path, resizing)
        if not (names := decoded.names):
            raise InputError(f"{path}: {domain} has no readable image", key=SOURCE_KEY)
        is_test = _by_folder([name.partition("/")[2] for name in names])
        if (listed := layout.lists.get(domain + TEST_LIST)) is not None:
            is_test = _listed(path / (domain + TEST_LIST), listed, names)
        classes = np.array(list(map(class_of, names)))
        return Domain(
            decoded.images, decoded.ids, np.array(names), classes, is_test, decoded.skipped
        )

    return Source(title, sorted(layout.domains), read)


def _locate(source: str) -> tuple[str, Path]:
    if source not in _NAMED:
        return Path(source).name, Path(source)
    title, folders = _NAMED[source]
    if (path := find_data([""], [*folders, f"{source}.zip"])) is None:
        cause = f"{title} is not on this machine, and isn't downloaded. Put its DOMAIN/CLASS/IMAGE "
        raise InputError(
            f"{cause}folders, or zips of them, in {where_to_put(source)}", key=SOURCE_KEY
        )
    return title, path


def _by_folder(names: list[str]) -> NDArray[np.bool_] | None:
    splits = np.array([name.split("/")[0] if name.count("/") > 1 else "" for name in names])
    is_test: NDArray[np.bool_] = splits == tested_split(set(splits))
    return is_test if is_test.any() and not is_test.all() else None


def _listed(path: Path, content: bytes, names: list[str]) -> NDArray[np.bool_]:
    """A line is an image's path, and then perhaps its class's number."""
    try:
        listed, text = set(), unicodedata.normalize("NFC", decode_text(content))
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8; save it as UTF-8", key=SOURCE_KEY) from None
    for line in text.splitlines():
        words = line.strip().replace("\\", "/").rsplit(maxsplit=1)
        listed.add(words[0] if words and words[-1].isdecimal() else " ".join(words))
    is_test = np.array([name in listed for name in names])
    if is_test.all() or not is_test.any():
        cause = f"lists {'every' if is_test.all() else 'no'} image, with paths such as {names[0]}"
        raise InputError(f"{path} {cause}", key=SOURCE_KEY)
    return is_test
