"""This module reads a CSV file of images with labels, and perhaps clients, times and splits."""

import io
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from p2p_recon.core.cells import Row, TableError, split_rows
from p2p_recon.core.files import read_text
from p2p_recon.core.units import (
    SECOND_US,
    UNIX_MILLISECONDS_FROM,
    UNIX_SECONDS_FROM,
    parse_date,
    parse_duration,
)
from p2p_recon.data.archives import File, composed, source_error
from p2p_recon.data.photos.decoding import is_image
from p2p_recon.data.photos.listing import SPLIT_OF, ListedImage, tested_split
from p2p_recon.scenario.data import SOURCE_KEY

MAX_BYTES = 200_000_000

_COLUMN_NAMES = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "example"),
    "label": ("label", "class", "classname", "category"),
    "client": ("client", "clientid"),
    "time": ("time", "timestamp", "datetime", "date"),
    "split": ("split",),
}
_MOST_TITLE_ROWS = 10
_BLANKS = " \t\xa0"
_LONGEST_US = 10**15
_BARE_DATE = re.compile(r"(3[6-9]|4\d|5[01])\d{3}(\.\d*)?|20[0-3]\d[01]\d[0-3]\d(\d{6})?")
_NUMBER = re.compile(r"\d+(\.\d*)?([eE][-+]?\d\d?)?")
_ROW_IN_A_CELL = re.compile(r"\n.*\.(jpe?g|png)\b", re.IGNORECASE)
"""An unread column may have several lines, but they won't name an image."""

_DATE = re.compile(r"\d{4}[-/]|\d{8}T")


class _Record(NamedTuple):
    """A record is a row's place in the file, and its filled cells by column name."""

    place: str
    cells: dict[str, str]


def list_table(path: Path) -> tuple[list[ListedImage], list[str]]:
    """Return the images in the table's order, and notes for the user.

    A row with no client and no time, where others have them, is for testing.
    """
    notes: list[str] = []
    rows = list(_records(path, notes))
    logged = [key for key in ("client", "time") if any(key in row.cells for row in rows)]
    splits = {SPLIT_OF.get(row.cells.get("split", "").lower()) for row in rows}
    has_bare_rows = any(not row.cells.keys() & {*logged, "split"} for row in rows)
    tested, listed = "test" if logged and has_bare_rows else tested_split(splits), []
    for row, time_us in zip(rows, _times_us(rows), strict=True):
        cells = row.cells
        split = SPLIT_OF.get(cells["split"].lower()) if "split" in cells else None
        if "split" in cells and split is None:
            raise source_error(
                f"split must be train, val or test, not {cells['split']!r}", row.place
            )
        if logged and split is None and not cells.keys() & logged:
            split = "test"
        for key in ("path", "label", *(() if split in (tested, "val") else logged)):
            if key not in cells:
                raise source_error(f"has no {key}", row.place)
        name = PurePosixPath(cells["path"].replace("\\", "/")).as_posix()
        file = File(_as_stored(path.parent, name))
        listed.append(
            ListedImage(name, file, cells["label"], row.place, split, cells.get("client"), time_us)
        )
    return listed, notes


def logged_clients(path: Path) -> set[str]:
    return {row.cells["client"] for row in _records(path, []) if "client" in row.cells}


def _as_stored(folder: Path, name: str) -> Path:
    """The table and the disk may store an accent in different ways."""
    if name.isascii():
        return folder / name
    forms = (unicodedata.normalize(form, name).encode() for form in ("NFC", "NFD"))
    paths = [folder / os.fsdecode(form) for form in forms]
    return next(filter(os.path.exists, paths), paths[0])


def _records(path: Path, notes: list[str]) -> Iterator[_Record]:
    text = read_text(path, max_bytes=MAX_BYTES, key=SOURCE_KEY)
    if "\0" in text:
        raise source_error("is not text; save it as CSV in UTF-8", path)
    separator, header_line, columns = _header(path, text)
    count, width = 0, max(columns.values()) + 1
    for line, cells, _ in _split(path, text, separator):
        if line == header_line:
            width = len(cells)
            if unread := [at for n, at in enumerate(cells) if at and n not in columns.values()]:
                names = ", ".join(map(repr, unread))[:200]
                notes.append(
                    f"{path.name}: passed over {names}; it may have {', '.join(_COLUMN_NAMES)}"
                )
        elif line > header_line and any(cells) and not _is_comment(cells):
            if any(cells[width:]):
                cause = f"has more than {width} cells; put a value with {separator!r} in quotes"
                raise source_error(cause, f"{path}, line {line}")
            given = {key: cells[at] for key, at in columns.items() if any(cells[at : at + 1])}
            has_line_end = any("\n" in cell for cell in given.values())
            if has_line_end or _ROW_IN_A_CELL.search("".join(cells)):
                raise source_error("a quote is never closed", f"{path}, line {line}")
            yield _Record(f"{path}, line {line}", given)
            count += 1
    if not count:
        raise source_error("lists no image", path)


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(is_image(PurePosixPath(at)) for at in cells)


def _split(path: Path, text: str, separator: str) -> Iterator[Row]:
    try:
        yield from split_rows(io.StringIO(text), separator, lambda at: composed(at.strip(_BLANKS)))
    except TableError as error:
        raise source_error(f"not CSV: {error}", f"{path}, line {error.line}") from None


def _header(path: Path, text: str) -> tuple[str, int, dict[str, int]]:
    """Return the separator, the header's line or 0, and where each column is."""
    top = "\n".join(text.split("\n", _MOST_TITLE_ROWS)[:_MOST_TITLE_ROWS])
    tables = {separator: list(_split(path, top, separator)) for separator in ",;\t|"}
    for separator, rows in tables.items():
        for line, cells, _ in rows:
            names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
            columns = {
                key: next(names.index(name) for name in aliases if name in names)
                for key, aliases in _COLUMN_NAMES.items()
                if set(names) & set(aliases)
            }
            if columns.keys() >= {"path", "label"}:
                for at in (at for at in columns.values() if names.count(names[at]) > 1):
                    raise source_error(
                        f"two columns are called {cells[at]}", f"{path}, line {line}"
                    )
                if {"date", "time"} <= set(names):
                    cause = "has both a date and a time; join them in one column, time"
                    raise source_error(cause, f"{path}, line {line}")
                return separator, line, columns
    for separator, rows in tables.items():
        first = next((row.cells for row in rows if any(row.cells)), [])
        if len(first) == 2 and is_image(PurePosixPath(first[0])):
            return separator, 0, {"path": 0, "label": 1}
    cause = "needs a header with the columns path and label, and perhaps client, time and split"
    advice = "For a table of features, set data.label_column"
    raise source_error(f"{cause}; it begins {top.partition(chr(10))[0][:60]!r}. {advice}", path)


def parse_times(texts: list[str], places: Iterable[str]) -> list[int | None]:
    """Read the times of any source as a table's are read, in microseconds from the run's start."""
    return _times_us(
        [_Record(place, {"time": at}) for at, place in zip(texts, places, strict=True)]
    )


def _times_us(rows: list[_Record]) -> list[int | None]:
    """Lengths of time count from the run's start. With dates, the run starts at the earliest."""
    moments = {at: _parse_time(row) for at, row in enumerate(rows) if "time" in row.cells}
    kinds: dict[str, _Record] = {}
    for at, (kind, _) in moments.items():
        kinds.setdefault(kind, rows[at])
    if len(kinds) > 1:
        (usual, _), (kind, row), *_ = kinds.items()
        raise source_error(
            f"the time {row.cells['time']!r} is {kind}, and others {usual}", row.place
        )
    times_us = [time_us for _, time_us in moments.values()]
    if kinds:
        _refuse_bare_dates([rows[at] for at in moments])
    start_us = 0 if "a length of time" in kinds else min(times_us, default=0)
    for at in (at for at, (_, time_us) in moments.items() if time_us - start_us > _LONGEST_US):
        raise source_error("is over the limit of 31 years after the earliest time", rows[at].place)
    return [moments[at][1] - start_us if at in moments else None for at in range(len(rows))]


def _refuse_bare_dates(rows: list[_Record]) -> None:
    """Refuse seconds that may be a spreadsheet's days, or such as 20260301, in 2000 to 2039."""
    if all(_BARE_DATE.fullmatch(row.cells["time"]) for row in rows):
        cause = f"the time {rows[0].cells['time']} could be seconds, or a date"
        advice = "add an s to it, or write dates as 2026-03-01 14:05:00"
        raise source_error(f"{cause}; {advice}", rows[0].place)


def _parse_time(row: _Record) -> tuple[str, int]:
    text = row.cells["time"]
    try:
        if _DATE.match(text):
            seconds, has_zone = parse_date(text)
            return f"a date with {'a' if has_zone else 'no'} zone", round(seconds * SECOND_US)
        if not _NUMBER.fullmatch(text):
            return "a length of time", parse_duration(text)
        if (number := float(text)) < UNIX_SECONDS_FROM:
            return "a length of time", parse_duration(f"{text}s")
        if number < UNIX_MILLISECONDS_FROM * 100:
            is_seconds = number < UNIX_MILLISECONDS_FROM
            return "a Unix time", round(number * (SECOND_US if is_seconds else 1000))
    except (ValueError, OverflowError):
        pass
    cause = f"the time {text[:40]!r} must be seconds, or such as 90s or 2026-03-01 14:05:00"
    raise source_error(cause, row.place)
