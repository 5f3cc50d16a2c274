"""mini-ImageNet (Vinyals et al., 2016), split as in Federated Reconnaissance.

A copy has class folders, or a flat folder and three lists. The first half of the classes are base
classes, in the order of `classes.txt`. The last sixth of a class's images by name are for testing,
which is 100 of the full set's 600.
"""

from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from p2p_recon.core.dataset import Dataset
from p2p_recon.core.errors import InputError
from p2p_recon.core.files import read_text, text_of
from p2p_recon.data.archives import located, read_files, source_error
from p2p_recon.data.photos.decoding import SIDE, benchmark_image, middle_square
from p2p_recon.data.photos.listing import Records, read_records
from p2p_recon.data.splits import SPLITS, content_ids, last_of_each_class
from p2p_recon.scenario.data import SOURCE_KEY

TEST_SHARE = 6
_FOLDERS = ("mini-imagenet", "mini_imagenet", "miniImagenet", "miniimagenet")

MAX_ZIP_BYTES = 8_000_000_000
MAX_LIST_BYTES = 20_000_000
_FEWEST_IMAGES = 12
"""Fewer loose images than this are not taken for the data set."""


class Photo(NamedTuple):
    label: str
    file: str
    part: str | None
    """The photo is in this part of the usual few-shot split, if the copy tells."""
    content: bytes

    @property
    def name(self) -> str:
        return f"{self.label}/{self.file}"


def load_mini_imagenet(split: str = "halves", side: int = SIDE) -> Dataset:
    what = "its class folders, or its images and CSV files, or one zip of either,"
    folder = located("mini-ImageNet", [""], _FOLDERS, what)
    found = _read_photos(folder)
    order, is_listed = _class_order(folder, {photo.label for photo in found})
    base, field = order[: len(order) // 2], order[len(order) // 2 :]
    if split == "standard":
        base, field = (_classes_of(part, order, found, folder) for part in ("train", "test"))
    class_names = field + base
    label_of = {name: label for label, name in enumerate(class_names)}
    photos = [photo for photo in found if photo.label in label_of]
    photos.sort(key=lambda photo: (label_of[photo.label], photo.file))
    labels = np.array([label_of[photo.label] for photo in photos])
    sizes = np.bincount(labels)
    if len(order) < 2 or sizes.min() < TEST_SHARE:
        cause = f"{len(order)} classes, and {class_names[sizes.argmin()]} has {sizes.min()} images"
        raise source_error(f"{folder} is incomplete: it has {cause}")
    images = np.empty((len(photos), 3, side, side), dtype=np.uint8)
    for row, photo in enumerate(photos):
        images[row] = middle_square(benchmark_image(photo.content, "RGB", photo.name), side)
    return Dataset(
        title="mini-ImageNet" + ("" if is_listed else " (no classes.txt, so in sorted order)"),
        inputs=images,
        ids=content_ids([photo.content for photo in photos]),
        names=np.array([photo.name for photo in photos]),
        labels=labels,
        is_test=last_of_each_class(labels, int(sizes.min()) // TEST_SHARE),
        class_names=np.array(class_names),
        field_classes=len(field),
    )


def _classes_of(part: str, order: list[str], photos: list[Photo], folder: Path) -> list[str]:
    own = {photo.label for photo in photos if photo.part == part}
    if own & {photo.label for photo in photos if photo.part != part}:
        raise InputError(f"{folder} has classes both in {part} and outside it", key="data.split")
    if classes := [name for name in order if name in own]:
        return classes
    cause = f"standard needs a {part} folder or {part}.csv with classes, and {folder} has none"
    raise InputError(cause, key="data.split")


def _class_order(folder: Path, found: set[str]) -> tuple[list[str], bool]:
    """Return the classes, and whether a file gave their order."""
    path = folder / "classes.txt"
    if not path.exists():
        return sorted(found), False
    order: list[str] = []
    for number, line in enumerate(read_text(path, max_bytes=10**6, key=SOURCE_KEY).split("\n"), 1):
        if not (name := line.strip()):
            continue
        if name in order or name not in found:
            cause = "is listed twice" if name in order else "has no images"
            raise source_error(f"{path}, line {number}: {name!r} {cause}")
        order.append(name)
    if not order:
        raise source_error(f"{path} lists no class")
    return order, True


def _read_photos(folder: Path) -> list[Photo]:
    files = read_files(folder, _is_wanted, MAX_ZIP_BYTES)
    if sum(map(_is_image, files)) < _FEWEST_IMAGES:
        zips = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".zip")
        if len(zips) > 1:
            names = " and ".join(path.name for path in zips)
            raise source_error(f"{folder} holds {names}; leave one zip there")
        if zips:
            zipped = read_files(zips[0], _is_wanted, MAX_ZIP_BYTES)
            beside = {name: content for name, content in files.items() if not _is_image(name)}
            files = {zips[0].name / name: content for name, content in zipped.items()} | beside
    images = {name: content for name, content in files.items() if _is_image(name)}
    if not images:
        raise source_error(f"{folder} holds no .jpg or .png, and no zip of them")
    lists = {name.stem.lower(): name for name in files if name not in images}
    folders = {name.parent.name for name in images if name.parent.name.lower() not in ("", *SPLITS)}
    if missing := [f"{part}.csv" for part in SPLITS if part not in lists]:
        if len(folders) < 2:
            cause = f"its images are not in class folders, and it lacks {' and '.join(missing)}"
            raise source_error(cause, folder)
    else:
        parts = {part: _read_list(folder / lists[part], files[lists[part]]) for part in SPLITS}
        folders &= {cells["label"] for records in parts.values() for cells in records.values()}
        if not folders:
            return _listed(parts, images)
    return [
        Photo(name.parent.name, name.name, _part_in(name), content)
        for name, content in images.items()
        if name.parent.name in folders
    ]


def _is_image(name: PurePosixPath) -> bool:
    return name.suffix.lower() in (".jpg", ".jpeg", ".png")


def _is_wanted(name: PurePosixPath) -> bool:
    return _is_image(name) or (name.suffix.lower() == ".csv" and name.stem.lower() in SPLITS)


def _part_in(name: PurePosixPath) -> str | None:
    return next((part.lower() for part in name.parts[-3::-1] if part.lower() in SPLITS), None)


def _listed(parts: dict[str, Records], images: dict[PurePosixPath, bytes]) -> list[Photo]:
    by_file: dict[str, list[PurePosixPath]] = {}
    for name in images:
        by_file.setdefault(name.name.lower(), []).append(name)
    photos: dict[PurePosixPath, Photo] = {}
    part_of: dict[str, str] = {}
    rows = [(part, *row) for part, records in parts.items() for row in records.items()]
    for part, place, cells in rows:
        file, label = cells["path"], cells["label"]
        found = by_file.get(PurePosixPath(file.replace("\\", "/")).name.lower())
        if not found or (name := found[0]) in photos:
            cause = "is listed twice" if found else "is not among the images"
            raise source_error(f"{place}: {file[:80]!r} {cause}")
        for other in found:
            if images[other] != images[name]:
                raise source_error(f"{place}: could mean {name} or {other}, which differ")
        if part_of.setdefault(label, part) != part and label.isdecimal():
            cause = f"{label} is a label in {part_of[label]}.csv too; give each class its own"
            raise source_error(cause, place)
        photos[name] = Photo(label, name.name, part, images[name])
    return list(photos.values())


def _read_list(path: Path, content: bytes) -> Records:
    if len(content) > MAX_LIST_BYTES:
        raise source_error(f"{path} is over the limit of {MAX_LIST_BYTES:,} bytes")
    return read_records(path, text_of(content, path, key=SOURCE_KEY))[0]
