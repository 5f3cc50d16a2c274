"""Listing a user's images: at CLASS/IMAGE in a folder or a zip, or in a CSV file.

A class may have inner folders. A CSV file has labels, and perhaps clients, times and splits.
"""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Set
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeAlias

from p2p_recon.core.files import read_text
from p2p_recon.core.units import counted
from p2p_recon.data.archives import File, composed, list_files, source_error
from p2p_recon.data.columns import parse_times
from p2p_recon.data.csv_files import MOST_TITLE_ROWS, Sheet, read_sheet
from p2p_recon.data.photos.decoding import is_image
from p2p_recon.data.splits import SPLIT_OF, tested_split
from p2p_recon.scenario.data import SOURCE_KEY

MAX_BYTES = 200_000_000

_COLUMN_NAMES = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "example"),
    "label": ("label", "class", "classname", "category"),
    "client": ("client", "clientid"),
    "time": ("time", "timestamp", "datetime", "date"),
    "split": ("split",),
}
_ROW_IN_A_CELL = re.compile(r"\n.*\.(jpe?g|png)\b", re.IGNORECASE)
"""An unread column may have several lines, but they won't name an image."""

_Places: TypeAlias = dict[str, list[str]]
"""This maps an image's name to the parts of its path that are still to be read."""
Records: TypeAlias = dict[str, dict[str, str]]
"""This maps each row's file and line to its filled cells, by the names in `_COLUMN_NAMES`."""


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


def _unwrapped(places: _Places, classes: Set[str] = frozenset()) -> _Places:
    """Drop folders that hold everything but aren't `classes`, and images beside folders."""
    while True:
        places = {name: parts for name, parts in places.items() if len(parts) > 1}
        tops = {parts[0] for parts in places.values()}
        is_wrapped = len(tops) == 1 and tops.isdisjoint(classes)
        if not is_wrapped or all(len(parts) == 2 for parts in places.values()):
            return places
        places = {name: parts[1:] for name, parts in places.items()}


def _by_split(places: _Places) -> dict[str | None, _Places]:
    is_split = all(parts[0].lower() in SPLIT_OF for parts in places.values())
    if not is_split or all(len(parts) == 2 for parts in places.values()):
        return {None: places}
    splits: dict[str | None, _Places] = {}
    for name, (split, *parts) in places.items():
        splits.setdefault(SPLIT_OF[split.lower()], {})[name] = parts
    trained = {parts[0] for parts in _unwrapped(splits.get("train", {})).values()}
    return {split: _unwrapped(each, trained) for split, each in splits.items()}


def _refuse_domains(path: Path, places: _Places) -> None:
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


def list_table(path: Path) -> tuple[list[ListedImage], list[str]]:
    """Return the images in the table's order, and notes for the user.

    A row with no client and no time, where others have them, is for testing.
    """
    records, notes = read_records(path, read_text(path, max_bytes=MAX_BYTES, key=SOURCE_KEY))
    rows = records.values()
    logged = [key for key in ("client", "time") if any(key in cells for cells in rows)]
    tested = tested_split({SPLIT_OF.get(cells.get("split", "").lower()) for cells in rows})
    if logged and any(cells.keys().isdisjoint([*logged, "split"]) for cells in rows):
        tested = "test"
    timed = {place: cells["time"] for place, cells in records.items() if "time" in cells}
    times_us = dict(zip(timed, parse_times(list(timed.values()), list(timed)), strict=True))
    listed = []
    for place, cells in records.items():
        split = SPLIT_OF.get(cells.get("split", "").lower())
        if "split" in cells and split is None:
            raise source_error(f"split must be train, val or test, not {cells['split']!r}", place)
        if logged and split is None and cells.keys().isdisjoint(logged):
            split = "test"
        if split not in (tested, "val"):
            _require(logged, cells, place)
        name = PurePosixPath(cells["path"].replace("\\", "/")).as_posix()
        file, client = File(_as_stored(path.parent, name)), cells.get("client")
        time_us = times_us.get(place)
        listed.append(ListedImage(name, file, cells["label"], place, split, client, time_us))
    return listed, notes


def logged_clients(path: Path) -> set[str]:
    records, _ = read_records(path, read_text(path, max_bytes=MAX_BYTES, key=SOURCE_KEY))
    return {cells["client"] for cells in records.values() if "client" in cells}


def read_records(path: Path, text: str) -> tuple[Records, list[str]]:
    """Return the rows, each of which has a path and a label, and a note of any unread columns."""
    sheet = read_sheet(path, text)
    header, columns = _header(sheet)
    records, notes, width = {}, [], len(columns)
    if header is not None:
        names, width = sheet.cells[header].tolist(), sheet.widths[header]
        if unread := [name for n, name in enumerate(names) if name and n not in columns.values()]:
            shown = ", ".join(map(repr, unread))[:200]
            known = ", ".join(_COLUMN_NAMES)
            notes.append(f"{path.name}: passed over {shown}; it may have {known}")
        sheet = sheet.only(sheet.lines > sheet.lines[header])
    for row, cells in enumerate(sheet.cells.tolist()):
        if cells[0].startswith("#") and not any(is_image(PurePosixPath(cell)) for cell in cells):
            continue
        place = sheet.place(row)
        if any(cells[width:]):
            cause = f"has more than {width} cells; put a value with {sheet.delimiter!r} in quotes"
            raise source_error(cause, place)
        given = {key: composed(cells[column]) for key, column in columns.items() if cells[column]}
        if "\n" in "".join(given.values()) or _ROW_IN_A_CELL.search("".join(cells)):
            raise source_error("a quote is never closed", place)
        _require(["path", "label"], given, place)
        records[place] = given
    if not records:
        raise source_error(f"{path} lists no image")
    return records, notes


def _require(keys: list[str], cells: dict[str, str], place: str) -> None:
    for key in keys:
        if key not in cells:
            raise source_error(f"has no {key}", place)


def _as_stored(folder: Path, name: str) -> Path:
    """The table and the disk may store an accent in different ways."""
    if name.isascii():
        return folder / name
    forms = (unicodedata.normalize(form, name).encode() for form in ("NFC", "NFD"))
    paths = [folder / os.fsdecode(form) for form in forms]
    return next(filter(os.path.exists, paths), paths[0])


def _header(sheet: Sheet) -> tuple[int | None, dict[str, int]]:
    """Return the header's row, and where each column is. A path and a label need no header."""
    top = sheet.cells[:MOST_TITLE_ROWS].tolist()
    for row, cells in enumerate(top):
        names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
        columns = {
            key: next(names.index(name) for name in aliases if name in names)
            for key, aliases in _COLUMN_NAMES.items()
            if set(names) & set(aliases)
        }
        if columns.keys() >= {"path", "label"}:
            for column in columns.values():
                if names.count(names[column]) > 1:
                    raise source_error(f"two columns are called {cells[column]}", sheet.place(row))
            if {"date", "time"} <= set(names):
                cause = "has both a date and a time; join them in one column, time"
                raise source_error(cause, sheet.place(row))
            return row, columns
    first: list[str] = next((cells for cells in top if not cells[0].startswith("#")), [])
    images = [column for column, cell in enumerate(first) if is_image(PurePosixPath(cell))]
    if images and len(first) >= 2 and not any(first[2:]):
        return None, {"path": images[0], "label": 1 - images[0]}
    cause = "needs a header with the columns path and label, and perhaps client, time and split"
    advice = "For a table of features, set data.label_column"
    begins = sheet.delimiter.join(first)[:60]
    raise source_error(f"{cause}; it begins {begins!r}. {advice}", sheet.path)
