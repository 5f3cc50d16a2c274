"""mini-ImageNet's files as people have them: class folders, or a flat folder and three lists."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from p2p_recon.core.errors import InputError
from p2p_recon.core.files import decode_text
from p2p_recon.data.archives import read_files
from p2p_recon.data.photos.listing import SPLITS
from p2p_recon.scenario.data import SOURCE_KEY

MAX_ZIP_BYTES = 8_000_000_000
MAX_LIST_BYTES = 20_000_000
_FEWEST_IMAGES = 12
"""Fewer loose ones are strays, and not the set."""


class Photo(NamedTuple):
    label: str
    file: str
    part: str | None
    """Of the usual few-shot split, if the copy tells."""
    content: bytes

    @property
    def name(self) -> str:
        return f"{self.label}/{self.file}"


class _Row(NamedTuple):
    part: str
    place: str
    file: str
    label: str


def read_photos(folder: Path) -> list[Photo]:
    files = read_files(folder, _is_wanted, MAX_ZIP_BYTES)
    if sum(map(_is_image, files)) < _FEWEST_IMAGES:
        zips = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".zip")
        if len(zips) > 1:
            names = " and ".join(path.name for path in zips)
            raise InputError(f"{folder} holds {names}; leave one zip there", key=SOURCE_KEY)
        if zips:
            zipped = read_files(zips[0], _is_wanted, MAX_ZIP_BYTES)
            beside = {name: content for name, content in files.items() if not _is_image(name)}
            files = {zips[0].name / name: content for name, content in zipped.items()} | beside
    images = {name: content for name, content in files.items() if _is_image(name)}
    if not images:
        raise InputError(f"{folder} holds no .jpg or .png, and no zip of them", key=SOURCE_KEY)
    lists = {name.stem.lower(): name for name in files if name not in images}
    folders = {name.parent.name for name in images if name.parent.name.lower() not in ("", *SPLITS)}
    if missing := [f"{part}.csv" for part in SPLITS if part not in lists]:
        if len(folders) < 2:
            cause = f"its images are not in class folders, and it lacks {' and '.join(missing)}"
            raise InputError(f"{folder}: {cause}", key=SOURCE_KEY)
    else:
        rows = [
            row for part in SPLITS for row in _rows(part, folder / lists[part], files[lists[part]])
        ]
        if not (folders := folders & {row.label for row in rows}):
            return _listed(rows, images)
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


def _listed(rows: list[_Row], images: dict[PurePosixPath, bytes]) -> list[Photo]:
    by_file: dict[str, list[PurePosixPath]] = {}
    for name in images:
        by_file.setdefault(name.name.lower(), []).append(name)
    photos: dict[PurePosixPath, Photo] = {}
    part_of: dict[str, str] = {}
    for part, place, file, label in rows:
        found = by_file.get(PurePosixPath(file.replace("\\", "/")).name.lower())
        if not found or (name := found[0]) in photos:
            cause = "is listed twice" if found else "is not among the images"
            raise InputError(f"{place}: {file[:80]!r} {cause}", key=SOURCE_KEY)
        for other in found:
            if images[other] != images[name]:
                raise InputError(
                    f"{place}: could mean {name} or {other}, which differ", key=SOURCE_KEY
                )
        if part_of.setdefault(label, part) != part and label.isdecimal():
            cause = f"{label} is a label in {part_of[label]}.csv too; give each class its own"
            raise InputError(f"{place}: {cause}", key=SOURCE_KEY)
        photos[name] = Photo(label, name.name, part, images[name])
    return list(photos.values())


def _rows(part: str, path: Path, content: bytes) -> Iterator[_Row]:
    """A file is told by its suffix, so only a list with further columns needs a header."""
    if len(content) > MAX_LIST_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_LIST_BYTES:,} bytes", key=SOURCE_KEY)
    try:
        text = decode_text(content)
        separator = max(",;\t", key=text.count)
        reader = csv.reader(io.StringIO(text, None), delimiter=separator, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path}: not a CSV file in UTF-8: {error}", key=SOURCE_KEY) from None
    rows = [(line, row) for line, row in rows if any(row) and not row[0].startswith(("#", "sep="))]
    headers = (at for at, (_, row) in enumerate(rows[:9]) if "label" in map(str.lower, row))
    rows, label_column = rows[next(headers, 0) :], None
    if rows and not any(_is_image(PurePosixPath(cell)) for cell in rows[0][1]):
        header = [cell.lower() for cell in rows.pop(0)[1]]
        label_column = header.index("label") if "label" in header else None
    if not rows:
        raise InputError(f"{path} lists no image", key=SOURCE_KEY)
    for line, row in rows:
        files = [cell for cell in row if _is_image(PurePosixPath(cell))]
        labels = row if label_column is None else row[label_column : label_column + 1]
        labels = [cell for cell in labels if cell and cell not in files]
        if len(files) != 1 or len(labels) != 1:
            cause = f"expected a filename and a label, but got {separator.join(row)[:80]!r}"
            raise InputError(f"{path}, line {line}: {cause}", key=SOURCE_KEY)
        yield _Row(part, f"{path}, line {line}", files[0], labels[0])
