"""Finding each image's domain and class in a folder, a zip, or one zip per domain.

Images lie at DOMAIN/CLASS/IMAGE. Folders round those three levels are looked through, as is the
`images` that Office-31 has under each domain. A `train` and a `test` there give the split, and so
does a list, DOMAIN_test.txt, as DomainNet has.
"""

from collections import Counter
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.files import text_of
from p2p_recon.data.archives import File, composed, content_of, list_files, source_error
from p2p_recon.data.photos.decoding import is_common_image
from p2p_recon.data.splits import SPLITS, tested_split
from p2p_recon.scenario.data import SOURCE_KEY

TEST_LIST = "_test.txt"

Files: TypeAlias = dict[str, File]
"""One domain's images are keyed by CLASS/IMAGE or SPLIT/CLASS/IMAGE."""


class Layout(NamedTuple):
    domains: dict[str, Files]
    lists: dict[str, bytes]
    """These list the test images, and are keyed by their files' names."""


def read_layout(path: Path) -> Layout:
    domains, lists = _read(path, depth=3)
    zips = sorted(path.glob("[!.]*.[zZ][iI][pP]")) if path.is_dir() else []
    packed = [each for each in zips if not (domains and each.with_suffix("").is_dir())]
    parts = {archive: _read(archive, depth=2) for archive in packed}
    loose, inner = set(domains), Counter(tuple(part.domains) for part in parts.values())
    for archive, part in parts.items():
        lists = part.lists | lists
        for name, files in part.domains.items():
            # Zips that each wrap their classes in a folder of one name are told apart by their own.
            is_unnamed = not name or inner[name,] > 1
            if (domain := composed(archive.stem) if is_unnamed else name) not in loose:
                for image, file in files.items():
                    _add(archive, domains, domain, image, file)
    if not domains:
        raise source_error(f"{path} holds no DOMAIN/CLASS/IMAGE")
    _check_case(path, domains)
    return Layout(domains, lists)


def class_of(name: str) -> str:
    return name.split("/")[-2]


def _read(path: Path, depth: int) -> Layout:
    """Read one folder or zip. At a `depth` of 2, a domain with no folder gets an empty name."""
    found = list_files(path, lambda name: is_common_image(name) or name.name.endswith(TEST_LIST))
    places = {name: _place(name, depth) for name in found if is_common_image(name)}
    listed = (name for name in found if name not in places)
    lists = {composed(name.name): content_of(found[name], path) for name in listed}
    usual = Counter(tuple(parts[:-3]) for parts, _ in places.values() if len(parts) > 2)
    domains: dict[str, Files] = {}
    for wrapping, _ in usual.most_common(1):
        for name, (parts, split) in sorted(places.items()):
            if len(parts) <= len(wrapping) + 1:
                continue  # A picture beside the domains, as of a README, belongs to none.
            if tuple(parts[:-3]) != wrapping or len(parts) < 3:
                layout = "/".join([*wrapping, "DOMAIN/CLASS/IMAGE"])
                raise source_error(f"{path}: {name} is not at {layout}, as most images are")
            _add(path, domains, parts[-3], "/".join(split + parts[-2:]), found[name])
    return Layout(domains, lists)


def _place(name: PurePosixPath, depth: int) -> tuple[list[str], list[str]]:
    """Return a path without the levels that name no domain and no class, and any split."""
    parts = composed(str(name)).split("/")
    split: list[str] = []
    while len(parts) > depth and (level := parts[-3].lower()) in ("images", *SPLITS):
        if level in SPLITS and not split:
            split = [level]
        del parts[-3]
    if len(parts) == depth == 2:
        parts.insert(0, "")
    return parts, split


def _add(path: Path, domains: dict[str, Files], domain: str, name: str, file: File) -> None:
    first = domains.setdefault(domain, {}).setdefault(name, file)
    if first is not file and content_of(first, path) != content_of(file, path):
        raise source_error(f"{path}: two different images would both be {domain}/{name}")


def _check_case(path: Path, domains: dict[str, Files]) -> None:
    """`a` and `A` are two classes if some domain has both. Otherwise they may well be one."""
    homes: dict[str, dict[str, set[str]]] = {}
    for domain, files in domains.items():
        for name in set(map(class_of, files)):
            homes.setdefault(name.casefold(), {}).setdefault(name, set()).add(domain)
    for _, spellings in sorted(homes.items()):
        if len(spellings) > 1 and not set.intersection(*spellings.values()):
            both = " and ".join(f"{min(spellings[name])}/{name}" for name in sorted(spellings))
            cause = f"{path}: {both} differ only in case; spell them alike, or further apart"
            raise source_error(cause)


def split_of(name: str) -> str:
    """Return the split of SPLIT/CLASS/IMAGE, which is empty for CLASS/IMAGE."""
    return name.split("/")[0] if name.count("/") > 1 else ""


def split_by_folder(names: list[str]) -> NDArray[np.bool_] | None:
    splits = np.array(list(map(split_of, names)))
    is_test: NDArray[np.bool_] = splits == tested_split(set(splits))
    return is_test if is_test.any() and not is_test.all() else None


def split_by_list(path: Path, content: bytes, names: list[str]) -> NDArray[np.bool_]:
    """Mark the listed images for testing. A line is a path, and perhaps a class's number."""
    listed = set()
    for line in composed(text_of(content, path, key=SOURCE_KEY)).splitlines():
        words = line.strip().replace("\\", "/").rsplit(maxsplit=1)
        listed.add(words[0] if words and words[-1].isdecimal() else " ".join(words))
    is_test = np.array([name in listed for name in names])
    if is_test.all() or not is_test.any():
        cause = f"lists {'every' if is_test.all() else 'no'} image, with paths such as {names[0]}"
        raise source_error(f"{path} {cause}")
    return is_test
