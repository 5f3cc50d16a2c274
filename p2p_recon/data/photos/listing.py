"""Listing images at CLASS/IMAGE in a folder or a zip. A class may have inner folders."""

from collections import Counter
from collections.abc import Set
from pathlib import Path
from typing import NamedTuple

from p2p_recon.core.units import counted
from p2p_recon.data.archives import File, composed, list_files, source_error
from p2p_recon.data.photos.decoding import is_image
from p2p_recon.data.splits import SPLIT_OF


class ListedImage(NamedTuple):
    """What a folder or a table says of an image, whose name is its path from the source."""

    name: str
    file: File
    label: str
    place: str
    """Messages point to this folder, or to this table and line."""
    split: str | None = None
    client: str | None = None
    time_us: int | None = None


def list_class_folders(path: Path) -> tuple[list[ListedImage], list[str]]:
    """Return the images in order of class and name, and notes for the user."""
    found = list_files(path, is_image)
    files = {composed(str(name)): file for name, file in found.items()}
    if len(files) < len(found):
        name = Counter(composed(str(name)) for name in found).most_common(1)[0][0]
        cause = f"two files are called {name}, with their accents stored in different ways"
        raise source_error(cause, path)
    places, listed = _unwrapped({name: name.split("/") for name in files}), []
    splits, notes = _by_split(places), []
    trained = {parts[0] for parts in splits.get("train", {}).values()}
    for split, of_split in splits.items():
        classes = {parts[0] for parts in of_split.values()}
        if trained and len(classes) == 1 and classes.isdisjoint(trained):
            notes.append(
                f"left out {split}, whose {counted(len(of_split), 'image')} are all in "
                f"'{min(classes)}', which is no class of train; a CSV file can give their labels"
            )
            files = {name: file for name, file in files.items() if name not in of_split}
            continue
        _refuse_domains(path, of_split)
        listed += [
            ListedImage(name, files[name], parts[0], str(path), split)
            for name, parts in of_split.items()
        ]
    if len({each.label for each in listed}) < 2:
        cause = "must hold a folder of images for each class, and two classes or more"
        raise source_error(f"{path} {cause}; it has {counted(len(files), 'image')}")
    listed.sort(key=lambda each: (each.label, each.name.split("/")))
    loose = sorted(files.keys() - {each.name for each in listed})
    left_out = f"{counted(len(loose), 'image')} in no class folder left out, such as"
    return listed, notes + [f"{left_out} {name}" for name in loose[:1]]


def _unwrapped(
    places: dict[str, list[str]], classes: Set[str] = frozenset()
) -> dict[str, list[str]]:
    """Drop folders that hold everything but aren't `classes`, and images beside folders."""
    while True:
        places = {name: parts for name, parts in places.items() if len(parts) > 1}
        tops = {parts[0] for parts in places.values()}
        is_wrapped = len(tops) == 1 and tops.isdisjoint(classes)
        if not is_wrapped or all(len(parts) == 2 for parts in places.values()):
            return places
        places = {name: parts[1:] for name, parts in places.items()}


def _by_split(places: dict[str, list[str]]) -> dict[str | None, dict[str, list[str]]]:
    is_split = all(parts[0].lower() in SPLIT_OF for parts in places.values())
    if not is_split or all(len(parts) == 2 for parts in places.values()):
        return {None: places}
    splits: dict[str | None, dict[str, list[str]]] = {}
    for name, (split, *parts) in places.items():
        splits.setdefault(SPLIT_OF[split.lower()], {})[name] = parts
    trained = {parts[0] for parts in _unwrapped(splits.get("train", {})).values()}
    return {split: _unwrapped(each, trained) for split, each in splits.items()}


def _refuse_domains(path: Path, places: dict[str, list[str]]) -> None:
    """Where the folders inside the folders have the same names, either could be the classes."""
    inner = {
        (parts[0], parts[-2])
        for parts in places.values()
        if len(parts) > 2 and parts[-2].lower() not in ("images", *SPLIT_OF)
    }
    names = Counter(name for _, name in inner)
    is_deep = 2 * sum(len(parts) > 2 for parts in places.values()) > len(places)
    if is_deep and sum(count > 1 for count in names.values()) > 1:
        name = min(name for name, count in names.items() if count > 1)
        one, other, *_ = sorted(outer for outer, each in inner if each == name)
        raise source_error(
            f"{path} has both {one}/{name} and {other}/{name}, so either level could be the "
            f"classes. Name one of its folders, such as {one}; or set data.domains: all for "
            "DOMAIN/CLASS/IMAGE; or list the images in a CSV file of path and label"
        )
