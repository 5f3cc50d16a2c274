"""Tables of features with a row per example. This is what frames and every such file share."""

import re
from collections.abc import Collection, Sequence
from datetime import timedelta
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats
from p2p_recon.core.cell_text import to_number, to_whole
from p2p_recon.core.errors import InputError, suggest
from p2p_recon.data.archives import composed, source_error
from p2p_recon.data.inputs import as_array, as_float32, check_finite
from p2p_recon.scenario.data import SOURCE_KEY

MAX_BYTES = 500_000_000
"""This is the limit for a file of text."""
TRUTHS = {"true": "1", "false": "0"}
NO_NUMBER = frozenset(("", "?", "na", "n/a", "#n/a", "nan", "null", "none"))
"""These mark a missing number. Among categories only the first two do, as NA may be a name."""
MISSING_ADVICE = "data.missing: drop leaves such rows out, and mean or median fills such cells"
_WHOLE = re.compile(r"(0|-?[1-9]\d{0,17})([.,]0+)?")
AS_NUMPY_WRITES = re.compile(r"-?\d\.\d{18}e[-+]\d\d")


class Table:
    """A frame of pandas, polars or Arrow. A column may hold a whole vector in each row."""

    declared: Collection[str] = ()
    """The file itself says that these columns hold categories."""
    usual_label: str | None = None
    """This column holds the labels if no name says so."""
    has_header = True

    def __init__(self, frame: Any, title: str) -> None:
        own = getattr(getattr(frame, "index", None), "names", ())
        self.own_index = [key for key in own if isinstance(key, str) and key not in frame.columns]
        stored = getattr(getattr(frame, "schema", None), "pandas_metadata", None) or {}
        self.index = [*self.own_index, *stored.get("index_columns", ())]
        """These columns are pandas' index, in memory or as a Parquet file keeps it."""
        self._frame = frame.reset_index(self.own_index) if self.own_index else frame
        self._keys = list(getattr(frame, "column_names", None) or self._frame.columns)
        self.header = [re.sub(r"^Unnamed: \d+$", "", str(key).strip()) for key in self._keys]
        self.title = title
        if not len(frame):
            raise source_error("has no rows", title)
        self.notes = self._index_note(title)

    def __len__(self) -> int:
        return len(self._frame)

    def place(self, row: int) -> str:
        return f"{self.title}, row {row}"

    def column(self, name: str) -> NDArray[Any]:
        return np.asarray(self._frame[self._keys[self._number_of(name)]].to_numpy())

    def labels(self, name: str, rows: Any = slice(None)) -> NDArray[Any]:
        return self.column(name)[rows]  # type: ignore[no-any-return]

    def named_columns(self) -> list[str]:
        return [name for name in self.header if name and name not in self.index]

    def categories(self, name: str) -> NDArray[np.str_]:
        """Return a column as text, which is empty where it is missing. 3.0 is written as 3."""
        texts, places = np.unique(as_texts(self.column(name)), return_inverse=True)
        plain = [text if (whole := _whole(text)) is None else str(whole) for text in texts.tolist()]
        return np.array(["" if text == "?" else text for text in plain])[places]

    def is_text(self, name: str) -> bool:
        """Say whether most of a column's cells are text, so that a typing error doesn't count."""
        cells = self.column(name)[:: len(self) // 1000 + 1].tolist()
        filled = [cell for cell in cells if not is_no_number(cell)]
        return 2 * sum(isinstance(cell, str) and is_word(cell) for cell in filled) > len(filled)

    def gaps(self, name: str) -> NDArray[np.bool_]:
        if self.is_text(name):
            return np.equal(self.categories(name), "")
        return np.array(list(map(is_no_number, self.column(name).tolist())))

    def has_integers(self, names: list[str]) -> bool:
        return all(np.asarray(self.column(name)[0]).dtype.kind in "iu" for name in names)

    def features(self, names: list[str], *, has_gaps: bool = False) -> tuple[list[str], Floats]:
        """Return each feature's name and the numbers. With `has_gaps`, a missing one is NaN."""
        if not names:
            raise source_error("has no column of features", self.title)
        numbers = self._numbers(names, has_gaps)
        names = names * (numbers.shape[1] // len(names))
        if not has_gaps and (is_gap := np.isnan(numbers)).any():
            row, column = divmod(int(is_gap.argmax()), len(names))
            raise source_error(f"{self._cell(row, names[column])} holds NaN; {MISSING_ADVICE}")
        known = np.where(np.isnan(numbers), 0, numbers) if has_gaps else numbers
        check_finite(known, lambda row, column: self._cell(row, names[column]))
        return names, numbers

    def _numbers(self, names: list[str], has_gaps: bool) -> Floats:
        if len(names) == 1 and np.ndim((vectors := self.column(names[0]))[0]):
            return as_float32(as_array(list(vectors), f"{self.title}, column {names[0]!r}"))
        numbers = np.empty((len(self), len(names)), np.float32)
        for number, name in enumerate(names):
            values = self.column(name)
            if values.dtype.kind in "mM":
                raise self._no_number(values[0], 0, name)
            if values.dtype.kind not in "biuf":
                cells = enumerate(values.tolist())
                values = np.array([self._value(name, has_gaps, *cell) for cell in cells])
            numbers[:, number] = as_float32(values)
        return numbers

    def _value(self, name: str, has_gaps: bool, row: int, value: Any) -> float:
        if isinstance(value, Real | Decimal):
            return float(value)
        if has_gaps and is_no_number(value):
            return np.nan
        # pandas reads a column that has a question mark as text.
        if isinstance(value, str) and "," not in value and (number := to_number(value)) is not None:
            return number
        raise self._no_number("" if is_missing(value) else value, row, name)

    def _number_of(self, name: str) -> int:
        if self.header.count(name) > 1:
            raise source_error(f"two columns are called {name!r}", self.title)
        return self.header.index(name)

    def _cell(self, row: int, name: str) -> str:
        return f"{self.place(row)}, column {name!r}"

    def _no_number(self, value: object, row: int, name: str) -> InputError:
        cell = self._cell(row, name)
        if not str(value):
            return source_error(f"{cell} is empty; {MISSING_ADVICE}")
        advice = "data.ignore_columns leaves a column out"
        if is_no_number(value):
            advice = MISSING_ADVICE
        elif self.is_text(name):
            advice = f"data.categories: true encodes the columns of text, and {advice}"
        elif isinstance(value, str):
            advice = f"mend it, or name the column in data.categories; {advice}"
        return source_error(f"{cell} holds {value!r:.40}, which is not a number; {advice}")

    def _index_note(self, title: str) -> list[str]:
        """pandas and R write their row numbers first, with no name."""
        if self.header[0] or self.header.count("") > 1:
            return []
        numbers = [to_whole(str(cell)) for cell in self.column("").tolist()]
        if None in numbers or len(set(numbers)) == len(numbers):
            return [f"{title}: the first column has no name, and is taken for an index"]
        raise source_error("the first column has no name; name it, or remove it", title)


def read_parquet(path: Path) -> Table:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(path)
    except (OSError, pyarrow.ArrowException) as error:
        raise source_error(f"not a readable Parquet file: {error}", path) from None
    # pandas stores an index that isn't a range as a column.
    unnamed = [name for name in table.column_names if name.startswith("__index_level_")]
    return Table(table.drop_columns(unnamed), str(path))


def column_named(name: str, header: Sequence[str], title: str, key: str = SOURCE_KEY) -> str:
    """Find a column whatever its case, unless that would leave a choice."""
    alike = [each for each in header if each.casefold() == name.casefold()]
    if name not in header and len(alike) != 1:
        cause = f"{title}: there is no column {name!r}; {suggest(name, header)[:300]}"
        raise InputError(cause, key=key)
    return name if name in header else alike[0]


def is_missing(value: object) -> bool:
    """Recognise None, NaN, and pandas' NA and NaT."""
    return value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>", "NaT"))


def is_no_number(value: object) -> bool:
    return value.strip().lower() in NO_NUMBER if isinstance(value, str) else is_missing(value)


def is_word(cell: str) -> bool:
    """Say whether a cell is text, and neither a number in any spelling nor the mark of a gap."""
    is_number = to_number(re.sub(r"[, \xa0\u202f]", "", cell)) is not None or cell.lower() in TRUTHS
    return not (is_number or is_no_number(cell))


def whole_if_all(cells: NDArray[np.str_]) -> NDArray[Any]:
    """Labels such as 3 and 3.0 are integers, and those such as 007 stay text."""
    texts, places = np.unique(cells, return_inverse=True)
    wholes = list(map(_whole, texts.tolist()))
    return cells if None in wholes else np.array(wholes)[places]


def as_names(column: NDArray[Any]) -> NDArray[np.str_]:
    """Write whole numbers plainly. With a gap among them, pandas writes 3 as 3.0, and R has NA."""
    texts, places = np.unique(as_texts(column), return_inverse=True)
    wholes = ["" if is_no_number(text) else _whole(text) for text in texts.tolist()]
    is_numbered = None not in wholes and set(wholes) != {""}
    return (np.array(list(map(str, wholes))) if is_numbered else texts)[places]


def _whole(text: str) -> int | None:
    if found := _WHOLE.fullmatch(text):
        return int(found[1])
    return to_whole(text) if AS_NUMPY_WRITES.fullmatch(text) else None


def as_texts(column: NDArray[Any]) -> NDArray[np.str_]:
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
    if isinstance(value, Real | np.bool_) and abs(float(value)) < 2**53 and float(value) % 1 == 0:
        return str(int(float(value)))
    return composed(str(value))
