"""Which file is of which domain and class: in a folder, a zip, or a folder with a zip a domain.

Images lie at DOMAIN/CLASS/IMAGE. Folders round those three levels are looked through, as is the
`images` that Office-31 has under each domain. A `train` and a `test` there give the split, and so
does a list, DOMAIN_test.txt, as DomainNet has.
"""

import unicodedata
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeAlias

from p2p_recon.basics.errors import InputError
from p2p_recon.data.image_files import read_files

MAX_ZIP_BYTES = 20_000_000_000
TEST_LIST = "_test.txt"
KEY = "data.source"
SPLITS = ("train", "val", "test")
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif"),
    *(".webp", ".tif", ".tiff", ".ppm", ".pgm"),
)

Files: TypeAlias = dict[str, bytes]
"""One domain's images, as CLASS/IMAGE or SPLIT/CLASS/IMAGE."""


class Layout(NamedTuple):
    domains: dict[str, Files]
    lists: dict[str, bytes]
    """By file name."""


def read_layout(path: Path) -> Layout:
    domains, lists = _read(path, depth=3)
    zips = sorted(path.glob("[!.]*.[zZ][iI][pP]")) if path.is_dir() else []
    parts = {at: _read(at, depth=2) for at in zips if not (domains and at.with_suffix("").is_dir())}
    loose, inner = set(domains), Counter(tuple(part.domains) for part in parts.values())
    for at, part in parts.items():
        lists = part.lists | lists
        for name, files in part.domains.items():
            # Zips that each wrap their classes in a folder of one name are told apart by their own.
            is_unnamed = not name or inner[name,] > 1
            if (domain := _composed(at.stem) if is_unnamed else name) not in loose:
                for file, content in files.items():
                    _add(at, domains, domain, file, content)
    if not domains:
        raise InputError(f"{path} holds no DOMAIN/CLASS/IMAGE", key=KEY)
    _check_spelling(path, domains)
    return Layout(domains, lists)


def class_of(name: str) -> str:
    return name.split("/")[-2]


def _composed(name: str) -> str:
    """macOS stores accents apart from letters, and in an ASCII locale they come as raw bytes."""
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text)


def _read(path: Path, depth: int) -> Layout:
    """With a `depth` of 2, the domain may have no folder, and then its name is empty."""

    def is_image(name: PurePosixPath) -> bool:
        return name.suffix.lower() in _SUFFIXES

    found = read_files(path, lambda at: is_image(at) or at.name.endswith(TEST_LIST), MAX_ZIP_BYTES)
    lists = {_composed(at.name): found[at] for at in found if not is_image(at)}
    places = {at: _place(at, depth) for at in found if is_image(at)}
    usual = Counter(tuple(parts[:-3]) for parts, _ in places.values() if len(parts) > 2)
    domains: dict[str, Files] = {}
    for wrapping, _ in usual.most_common(1):
        for name, (parts, split) in sorted(places.items()):
            if len(parts) <= len(wrapping) + 1:
                continue  # A picture beside the domains, as of a README, belongs to none.
            if tuple(parts[:-3]) != wrapping or len(parts) < 3:
                layout = "/".join([*wrapping, "DOMAIN/CLASS/IMAGE"])
                raise InputError(f"{path}: {name} is not at {layout}, as most images are", key=KEY)
            _add(path, domains, parts[-3], "/".join(split + parts[-2:]), found[name])
    return Layout(domains, lists)


def _place(name: PurePosixPath, depth: int) -> tuple[list[str], list[str]]:
    """Its path without the levels that name no domain and no class; and any split."""
    parts = _composed(str(name)).split("/")
    split: list[str] = []
    while len(parts) > depth and (level := parts[-3].lower()) in ("images", *SPLITS):
        if level in SPLITS and not split:
            split = [level]
        del parts[-3]
    if len(parts) == depth == 2:
        parts.insert(0, "")
    return parts, split


def _add(path: Path, domains: dict[str, Files], domain: str, name: str, content: bytes) -> None:
    if domains.setdefault(domain, {}).setdefault(name, content) != content:
        raise InputError(f"{path}: two different images would both be {domain}/{name}", key=KEY)


def _check_spelling(path: Path, domains: dict[str, Files]) -> None:
    """`a` and `A` are two classes if some domain has both. Otherwise they may well be one."""
    homes: dict[str, dict[str, set[str]]] = {}
    for domain, files in domains.items():
        for name in set(map(class_of, files)):
            homes.setdefault(name.casefold(), {}).setdefault(name, set()).add(domain)
    for _, spellings in sorted(homes.items()):
        if len(spellings) > 1 and not set.intersection(*spellings.values()):
            both = " and ".join(f"{min(at)}/{name}" for name, at in sorted(spellings.items()))
            cause = f"{path}: {both} differ only in case; spell them alike, or further apart"
            raise InputError(cause, key=KEY)
