"""A CSV file of images: `path` and `label`, and perhaps `client`, `time` and `split`."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from p2p_recon.basics.errors import InputError
from p2p_recon.basics.files import read_text
from p2p_recon.data.archives import File, composed
from p2p_recon.data.photos.decoding import is_image
from p2p_recon.data.photos.listing import SPLITS, Listed
from p2p_recon.scenario.data import SOURCE_KEY
from p2p_recon.scenario.units import SECOND_US, parse_duration

MAX_BYTES = 200_000_000

_SPELLINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "example"),
    "label": ("label", "class", "classname", "category"),
    "client": ("client", "clientid"),
    "time": ("time", "timestamp", "datetime"),
    "split": ("split",),
}
_MOST_TITLE_ROWS = 10
_EARLIEST_UNIX_S, _LATEST_UNIX_S, _LONGEST_US = 10**8, 10**10, 10**15
_SPREADSHEET_DAYS = range(36_526, 51_136)
"""The years 2000 to 2039, as Excel writes dates that have lost their format."""

_NUMBER = re.compile(r"\d+(\.\d*)?([eE][-+]?\d)?")


class _Row(NamedTuple):
    place: str
    cells: dict[str, str]
    """Those that aren't empty."""


def list_table(path: Path) -> list[Listed]:
    """In the table's order. A row with no client and no time, where others have them, is tested."""
    rows = list(_rows(path))
    logged = [key for key in ("client", "time") if any(key in row.cells for row in rows)]
    listed = []
    for row, time_us in zip(rows, _times_us(rows), strict=True):
        cells = row.cells
        split = SPLITS.get(cells["split"].lower()) if "split" in cells else None
        if "split" in cells and split is None:
            raise _refusal(row.place, f"split must be train, val or test, not {cells['split']!r}")
        if logged and split is None and not cells.keys() & logged:
            split = "test"
        for key in ("path", "label", *(logged if split in (None, "train") else ())):
            if key not in cells:
                raise _refusal(row.place, f"has no {key}")
        name = PurePosixPath(cells["path"].replace("\\", "/")).as_posix()
        file = File(_as_stored(path.parent, name))
        listed.append(
            Listed(name, file, cells["label"], row.place, split, cells.get("client"), time_us)
        )
    return listed


def logged_clients(path: Path) -> set[str]:
    return {row.cells["client"] for row in _rows(path) if "client" in row.cells}


def _refusal(place: str | Path, cause: str) -> InputError:
    return InputError(f"{place}: {cause}", key=SOURCE_KEY)


def _as_stored(folder: Path, name: str) -> Path:
    """The table and the disk may store an accent in different ways."""
    if name.isascii():
        return folder / name
    forms = (unicodedata.normalize(form, name).encode() for form in ("NFC", "NFD"))
    paths = [folder / os.fsdecode(form) for form in forms]
    return next(filter(os.path.exists, paths), paths[0])


def _rows(path: Path) -> Iterator[_Row]:
    text = read_text(path, max_bytes=MAX_BYTES, key=SOURCE_KEY)
    if "\0" in text:
        raise _refusal(path, "is not text; save it as CSV in UTF-8")
    separator, header_line, columns = _header(path, text)
    count, width = 0, max(columns.values()) + 1
    for line, cells in _cells(path, text, separator):
        if line == header_line:
            width = len(cells)
        elif line > header_line and any(cells) and not _is_comment(cells):
            if any(cells[width:]):
                cause = f"has more than {width} cells; put a value with {separator!r} in quotes"
                raise _refusal(f"{path}, line {line}", cause)
            given = {key: cells[at] for key, at in columns.items() if any(cells[at : at + 1])}
            yield _Row(f"{path}, line {line}", given)
            count += 1
    if not count:
        raise _refusal(path, "lists no image")


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(is_image(PurePosixPath(at)) for at in cells)


def _cells(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, [composed(cell.strip()) for cell in row]
    except csv.Error as error:
        raise _refusal(f"{path}, line {reader.line_num}", f"not CSV: {error}") from None


def _header(path: Path, text: str) -> tuple[str, int, dict[str, int]]:
    """The separator, the header's line or 0, and where each column is."""
    top = "\n".join(text.split("\n", _MOST_TITLE_ROWS)[:_MOST_TITLE_ROWS])
    tables = {separator: list(_cells(path, top, separator)) for separator in ",;\t|"}
    for separator, rows in tables.items():
        for line, cells in rows:
            names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
            columns = {
                key: next(names.index(name) for name in spellings if name in names)
                for key, spellings in _SPELLINGS.items()
                if set(names) & set(spellings)
            }
            if columns.keys() >= {"path", "label"}:
                for at in (at for at in columns.values() if names.count(names[at]) > 1):
                    raise _refusal(f"{path}, line {line}", f"two columns are called {cells[at]}")
                return separator, line, columns
    for separator, rows in tables.items():
        first = next((cells for _, cells in rows if any(cells)), [])
        if len(first) == 2 and is_image(PurePosixPath(first[0])):
            return separator, 0, {"path": 0, "label": 1}
    cause = "needs a header with the columns path and label, and perhaps client, time and split"
    raise _refusal(path, f"{cause}; it begins {top.partition(chr(10))[0][:60]!r}")


def _times_us(rows: list[_Row]) -> list[int | None]:
    """Lengths of time count from the run's start. With dates, the run starts at the earliest."""
    moments = {at: _moment(row) for at, row in enumerate(rows) if "time" in row.cells}
    kinds: dict[str, _Row] = {}
    for at, (kind, _) in moments.items():
        kinds.setdefault(kind, rows[at])
    if len(kinds) > 1:
        (usual, _), (kind, row), *_ = kinds.items()
        raise _refusal(row.place, f"the time {row.cells['time']!r} is {kind}, and others {usual}")
    times_us = [time_us for _, time_us in moments.values()]
    first = next(iter(kinds.values()), None)
    is_serial = first and _NUMBER.fullmatch(first.cells["time"])
    if first and is_serial and all(at // SECOND_US in _SPREADSHEET_DAYS for at in times_us):
        cause = f"the time {first.cells['time']} could be seconds, or a spreadsheet's date"
        raise _refusal(
            first.place, f"{cause}; add an s to it, or write dates as 2026-03-01 14:05:00"
        )
    start_us = 0 if "a length of time" in kinds else min(times_us, default=0)
    for at in (at for at, (_, time_us) in moments.items() if time_us - start_us > _LONGEST_US):
        raise _refusal(rows[at].place, "is over the limit of 31 years after the earliest time")
    return [moments[at][1] - start_us if at in moments else None for at in range(len(rows))]


def _moment(row: _Row) -> tuple[str, int]:
    text = row.cells["time"]
    try:
        if is_number := _NUMBER.fullmatch(text):
            if _EARLIEST_UNIX_S <= float(text) < _LATEST_UNIX_S:
                return "a Unix time", round(float(text) * SECOND_US)
            return "a length of time", parse_duration(f"{text}s")
        if not re.match(r"\d{4}[-/]", text):
            return "a length of time", parse_duration(text)
        date = datetime.fromisoformat(text.replace("/", "-"))
        since = date.replace(tzinfo=date.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)
        return f"a date with {'a' if date.tzinfo else 'no'} zone", since // timedelta(
            microseconds=1
        )
    except (ValueError, OverflowError):
        advice = "; if it is in milliseconds, divide it by 1,000" * bool(is_number)
        cause = f"the time {text[:40]!r} must be seconds, or such as 90s or 2026-03-01 14:05:00"
        raise _refusal(row.place, cause + advice) from None
