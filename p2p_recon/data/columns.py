"""The columns beside a user's inputs: labels, splits, clients, times and numbers of rows."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core import units
from p2p_recon.core.arrays import Columns, Floats
from p2p_recon.core.cell_text import DECIMAL_COMMA
from p2p_recon.core.errors import InputError
from p2p_recon.data.archives import source_error
from p2p_recon.data.feature_tables import as_texts, column_named
from p2p_recon.data.inputs import as_array
from p2p_recon.scenario.data import Data
from p2p_recon.scenario.formats import LABEL_NAMES

_OPTIONAL = {role: [role] for role in ("split", "client", "domain", "time")}
_OPTIONAL["domain"].append("domains")
_CLIENT_ID = re.compile(r"client.?id", re.IGNORECASE)

TASK_ADVICE = "To predict numbers or sets of labels, set data.task to regression or multi-label"
NAMES_ROWS = re.compile(r"unnamed: ?\d+(\.\d+)*|__index_level_\d+__|_?id|uuid", re.IGNORECASE)
"""Such a name alone tells that a column is no feature."""
_IF_WHOLE = re.compile(r"(?i:.*[\W_]id|idx|index|level_\d|row.?id)|.*[a-z](Id|ID)")
_IF_DISTINCT = re.compile(r"(?i)(.*[\W_])?(idx|index|no|nr|key|row|serial)\.?|row.?n.*|#")
_FEWEST_ROWS = 10
"""With fewer rows, a feature may well count up by chance."""

_LENGTH = "a length of time"
_LONGEST_US = 10**15
_DATE = re.compile(r"\d{4}[-/]|\d{8}T")
_NUMBER = re.compile(r"\d+(\.\d*)?([eE][-+]?\d\d?)?")
_BARE_DATE = re.compile(r"(3[6-9]|4\d|5[01])\d{3}(\.\d*)?|20[0-3]\d[01]\d[0-3]\d(\d{6})?")
"""Such seconds may be a spreadsheet's days, or a date such as 20260301, in 2000 to 2039."""


def roles_among(
    names: list[str], settings: Data, title: str, *, has_label: bool = True
) -> dict[str, str]:
    """Return the name that each of the label and the optional columns has among these."""
    names = [name for name in names if name not in settings.ignore_columns]
    roles, wanted = {}, dict(_OPTIONAL)
    if has_label and settings.label_column:
        for number, name in enumerate(settings.label_columns):
            role = f"label {number}" if number else "label"
            roles[role] = column_named(name, names, title, "data.label_column")
    elif has_label:
        wanted = {"label": list(LABEL_NAMES), **wanted}
    if settings.id_column and settings.id_column.lower() in map(str.lower, names):
        roles["id"] = column_named(settings.id_column, names, title, "data.id_column")
    if settings.features == "auto" and "client" not in map(str.lower, names):
        wanted["client"] = [name.lower() for name in names if _CLIENT_ID.fullmatch(name)]
    for role, spellings in wanted.items():
        found = [name for name in names if name.lower() in spellings and name not in roles.values()]
        found = [name for name in found if name == "labels"] or found
        if len(found) > 1:
            cause = f"{title}: both {found[0]!r} and {found[1]!r} could be the {role}"
            key = "data.label_column" if role == "label" else "data.ignore_columns"
            raise InputError(cause, key=key)
        if found:
            roles[role] = found[0]
    return roles


def label_names(roles: dict[str, str]) -> list[str]:
    """List the columns that hold labels or targets."""
    return [name for role, name in roles.items() if role.startswith("label")]


def as_column(given: Any, rows: int, where: str, name: str) -> NDArray[Any]:
    if isinstance(given, list | tuple):
        plain = [cell.item() if getattr(cell, "shape", 0) in ((), (1,)) else cell for cell in given]
        given = np.array(plain, object)
    if (column := as_array(given, where)).shape not in ((rows,), (rows, 1)):
        cause = f"'{name}' has shape {list(column.shape)}, but there are {rows} rows"
        if column.shape[:1] == (rows,):
            cause += "; for several targets, set data.task to regression or multi-label"
        raise source_error(cause, where)
    return column.ravel()


def checked(columns: Columns, place: Callable[[int, str], str]) -> Columns:
    """A grid of targets is left for its task to read."""
    texts = {role: as_texts(column) for role, column in columns.items() if role != "label"}
    if columns["label"].ndim > 1:
        return {"label": columns["label"], **texts}
    return {"label": as_labels(columns["label"], lambda row: place(row, "label")), **texts}


def as_labels(column: NDArray[Any], place: Callable[[int], str]) -> NDArray[Any]:
    """Return integers if every label is a whole number, and otherwise text."""
    if column.dtype.kind in "iub":
        return column.astype(np.int64) if column.dtype.kind == "b" else column
    texts = as_texts(column)
    is_text = np.full(len(column), column.dtype.kind in "SU")
    if column.dtype.kind == "O":
        is_text = np.array([isinstance(each, str | bytes) for each in column])
    is_short = np.strings.str_len(texts) < 19
    is_whole = is_short & np.strings.isdecimal(np.strings.lstrip(texts, "-"))
    if (is_bad := (texts == "") | ~(is_text | is_whole)).any():
        row = int(is_bad.argmax())
        found = texts[row].item() or "missing"
        cause = f"{place(row)} is {found}; labels must be whole numbers or text"
        raise source_error(f"{cause}. {TASK_ADVICE}" if texts[row] else cause)
    return texts if is_text.any() else texts.astype(np.int64)


def numbers_rows(name: str, values: Floats) -> bool:
    """Say whether a column counts the rows from 0 or 1, or is an id by its name and values.

    As a feature it would outweigh the others, or give away the label of a table sorted by it.
    """
    if len(values) < _FEWEST_ROWS or (values[:_FEWEST_ROWS] % 1).any() or (values % 1).any():
        return False
    if _IF_WHOLE.fullmatch(name):
        return True
    distinct = np.unique(values)
    is_rounded = distinct[-1] > 2**24  # Float32 makes some neighbours equal from here on.
    is_unique = len(distinct) == len(values)
    if _IF_DISTINCT.fullmatch(name) and (is_unique or is_rounded):
        return True
    return bool(is_unique and distinct[0] in (0, 1) and np.ptp(distinct) == len(values) - 1)


def parse_times(texts: Sequence[str], places: Sequence[str]) -> list[int]:
    """Return microseconds from the run's start. With dates, the run starts at the earliest."""
    if not texts:
        return []
    kinds, times_us = zip(*map(_parse_time, texts, places), strict=True)
    for text, place, kind in zip(texts, places, kinds, strict=True):
        if kind != kinds[0]:
            raise source_error(f"the time {text!r} is {kind}, and others {kinds[0]}", place)
    if all(map(_BARE_DATE.fullmatch, texts)):
        advice = "add an s to it, or write dates as 2026-03-01 14:05:00"
        raise source_error(f"the time {texts[0]} could be seconds, or a date; {advice}", places[0])
    start_us = 0 if kinds[0] == _LENGTH else min(times_us)
    if max(times_us) - start_us > _LONGEST_US:
        place = places[times_us.index(max(times_us))]
        raise source_error("is over the limit of 31 years after the earliest time", place)
    return [time_us - start_us for time_us in times_us]


def _parse_time(text: str, place: str) -> tuple[str, int]:
    text = text.replace(",", ".") if DECIMAL_COMMA.fullmatch(text) else text
    try:
        if _DATE.match(text):
            seconds, has_zone = units.parse_date(text)
            return f"a date with {'a' if has_zone else 'no'} zone", round(seconds * units.SECOND_US)
        if not _NUMBER.fullmatch(text):
            return _LENGTH, units.parse_duration(text)
        if (number := float(text)) < units.UNIX_SECONDS_FROM:
            return _LENGTH, units.parse_duration(f"{text}s")
        if number < units.UNIX_MILLISECONDS_FROM * 100:
            is_seconds = number < units.UNIX_MILLISECONDS_FROM
            return "a Unix time", round(number * (units.SECOND_US if is_seconds else 1000))
    except (ValueError, OverflowError):
        pass
    cause = f"the time {text[:40]!r} must be seconds, or such as 90s or 2026-03-01 14:05:00"
    raise source_error(cause, place)
