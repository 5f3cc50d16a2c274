"""The columns beside a user's inputs: which is the label, the split and so on, and their values."""

import re
from collections.abc import Callable
from datetime import timedelta
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Columns
from p2p_recon.core.errors import InputError
from p2p_recon.data.archives import composed, source_error
from p2p_recon.data.feature_tables import column_named, is_missing
from p2p_recon.data.inputs import as_array
from p2p_recon.scenario.data import LABEL_NAMES, Data

_OPTIONAL = {
    "split": ["split"],
    "client": ["client"],
    "domain": ["domain", "domains"],
    "time": ["time"],
}
_CLIENT_ID = re.compile(r"client.?id", re.IGNORECASE)


def roles_among(
    names: list[str], settings: Data, title: str, *, has_label: bool = True
) -> dict[str, str]:
    """Return the name that each of the label and the optional columns has among these."""
    names = [name for name in names if name not in settings.ignore_columns]
    roles, wanted = {}, dict(_OPTIONAL)
    if has_label and settings.label_column:
        roles["label"] = column_named(settings.label_column, names, title, "data.label_column")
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


def as_column(given: Any, rows: int, where: str, name: str) -> NDArray[Any]:
    if isinstance(given, list | tuple):
        plain = [cell.item() if getattr(cell, "shape", 0) in ((), (1,)) else cell for cell in given]
        given = np.array(plain, object)
    if (column := as_array(given, where)).shape not in ((rows,), (rows, 1)):
        cause = f"'{name}' has shape {list(column.shape)}, but there are {rows} rows"
        raise source_error(cause, where)
    return column.ravel()


def checked(columns: Columns, place: Callable[[int, str], str]) -> Columns:
    texts = {role: _texts(column) for role, column in columns.items() if role != "label"}
    return {"label": as_labels(columns["label"], lambda row: place(row, "label")), **texts}


def as_labels(column: NDArray[Any], place: Callable[[int], str]) -> NDArray[Any]:
    """Return integers if every label is a whole number, and otherwise text."""
    if column.dtype.kind in "iub":
        return column.astype(np.int64) if column.dtype.kind == "b" else column
    texts = _texts(column)
    is_text = np.full(len(column), column.dtype.kind in "SU")
    if column.dtype.kind == "O":
        is_text = np.array([isinstance(each, str | bytes) for each in column])
    is_whole = np.strings.isdecimal(np.strings.lstrip(texts, "-")) & (
        np.strings.str_len(texts) < 19
    )
    if (is_bad := (texts == "") | ~(is_text | is_whole)).any():
        row = int(is_bad.argmax())
        found = texts[row].item() or "missing"
        raise source_error(f"{place(row)} is {found}; labels must be whole numbers or text")
    return texts if is_text.any() else texts.astype(np.int64)


def _texts(column: NDArray[Any]) -> NDArray[np.str_]:
    if column.dtype.kind == "O":
        return np.array(list(map(_text, column)))
    values, places = np.unique(column, return_inverse=True)
    return np.array(list(map(_text, values)))[places]


def _text(value: Any) -> str:
    """A missing value turns a column of integers into floats, so 3.0 is written as 3."""
    if is_missing(value):
        return ""
    if isinstance(value, np.timedelta64 | timedelta):
        return f"{np.timedelta64(value) // np.timedelta64(1, 'us')}us"
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    elif hasattr(value, "detach"):
        value = value.item()
    is_whole = (
        isinstance(value, Real | np.bool_) and abs(float(value)) < 2**53 and float(value) % 1 == 0
    )
    return str(int(value)) if is_whole else composed(str(value))
