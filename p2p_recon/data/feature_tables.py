"""Tables of features with a row per example: CSV files, Parquet files and data frames."""

import itertools
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats
from p2p_recon.core.cell_text import DECIMAL_COMMA, to_number, to_whole
from p2p_recon.core.errors import InputError, suggest
from p2p_recon.core.files import read_text
from p2p_recon.data.archives import source_error
from p2p_recon.data.csv_files import MOST_TITLE_ROWS, Sheet, read_sheet
from p2p_recon.data.inputs import as_array, as_float32, check_finite
from p2p_recon.scenario.data import SOURCE_KEY

MAX_BYTES = 500_000_000
_TRUTHS = {"true": "1", "false": "0"}


class Table:
    """A frame of pandas, polars or Arrow. A column may hold a whole vector in each row."""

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

    def place(self, row: int) -> str:
        return f"{self.title}, row {row}"

    def column(self, name: str) -> NDArray[Any]:
        return np.asarray(self._frame[self._keys[self._number_of(name)]].to_numpy())

    def labels(self, name: str) -> NDArray[Any]:
        return self.column(name)

    def named_columns(self) -> list[str]:
        return [name for name in self.header if name and name not in self.index]

    def features(self, names: list[str]) -> tuple[list[str], Floats]:
        """Return each feature's name and the numbers, all of which must be finite."""
        if not names:
            raise source_error("has no column of features", self.title)
        numbers = self._numbers(names)
        names = names * (numbers.shape[1] // len(names))
        check_finite(numbers, lambda row, column: f"{self.place(row)}, column {names[column]!r}")
        return names, numbers

    def _numbers(self, names: list[str]) -> Floats:
        if len(names) == 1 and np.ndim((vectors := self.column(names[0]))[0]):
            return as_float32(as_array(list(vectors), f"{self.title}, column {names[0]!r}"))
        numbers = np.empty((len(self._frame), len(names)), np.float32)
        for number, name in enumerate(names):
            values = self.column(name)
            for row, value in enumerate(values.tolist() if values.dtype.kind not in "biuf" else ()):
                if values.dtype.kind in "mM" or not isinstance(value, Real | Decimal):
                    raise self._no_number("" if is_missing(value) else values[row], row, name)
            numbers[:, number] = as_float32(values)
        return numbers

    def _number_of(self, name: str) -> int:
        if self.header.count(name) > 1:
            raise source_error(f"two columns are called {name!r}", self.title)
        return self.header.index(name)

    def _no_number(self, value: object, row: int, name: str) -> InputError:
        cell = f"{self.place(row)}, column {name!r}"
        cause = "which is not a number; data.ignore_columns leaves a column out"
        if not str(value):
            return source_error(f"{cell} is empty")
        return source_error(f"{cell} holds {value!r:.40}, {cause}")

    def _index_note(self, title: str) -> list[str]:
        """pandas and R write their row numbers first, with no name."""
        if self.header[0] or self.header.count("") > 1:
            return []
        numbers = [to_whole(str(cell)) for cell in self.column("").tolist()]
        if None in numbers or len(set(numbers)) == len(numbers):
            return [f"{title}: the first column has no name, and is taken for an index"]
        raise source_error("the first column has no name; name it, or remove it", title)


class _TextTable(Table):
    """A CSV file, whose header may have a title above it and may recur."""

    def __init__(self, path: Path) -> None:
        sheet = read_sheet(path, read_text(path, max_bytes=MAX_BYTES, key=SOURCE_KEY))
        filled = map(np.flatnonzero, sheet.cells[:MOST_TITLE_ROWS])
        headers = [(row, columns[-1] + 1) for row, columns in enumerate(filled) if len(columns) > 1]
        if not headers:
            raise source_error("needs a header, and then two or more cells per example", path)
        first, width = headers[0]
        is_body = (sheet.cells[:, :width] != sheet.cells[first, :width]).any(axis=1)
        is_body[:first] = False
        self.header, self.title = sheet.cells[first, :width].tolist(), sheet.place(first)
        self._body, self.index, self.own_index = sheet.only(is_body), [], []
        _check_shape(self.header, self._body)
        self.notes = self._index_note(path.name)
        if "" in self.header[1:]:
            self.notes.append(f"{path.name}: a column with no name is left out")

    def place(self, row: int) -> str:
        return self._body.place(row)

    def column(self, name: str) -> NDArray[Any]:
        return self._body.cells[:, self._number_of(name)].astype(str)

    def labels(self, name: str) -> NDArray[Any]:
        """Labels such as 3 and 3.0 are integers, and those such as 007 stay text."""
        texts, places = np.unique(cells := self.column(name), return_inverse=True)
        found = [re.fullmatch(r"(0|-?[1-9]\d{0,17})([.,]0+)?", text) for text in texts.tolist()]
        wholes = [int(whole[1]) for whole in found if whole]
        return np.array(wholes)[places] if all(found) else cells

    def _numbers(self, names: list[str]) -> Floats:
        columns = [self._body.cells[:, self._number_of(name)] for name in names]
        with_commas = (cells for cells in columns if "," in "".join(cells.tolist()))
        is_decimal_comma = any(map(DECIMAL_COMMA.fullmatch, itertools.chain(*with_commas)))
        numbers = np.empty((len(columns[0]), len(names)), np.float32)
        for number, (name, cells) in enumerate(zip(names, columns, strict=True)):
            values = None if is_decimal_comma else _if_plain(cells)
            if values is None:
                read = partial(self._number, name, is_decimal_comma)
                values = np.array([read(row, cell) for row, cell in enumerate(cells)])
            numbers[:, number] = as_float32(values)
        return numbers

    def _number(self, name: str, is_decimal_comma: bool, row: int, cell: str) -> float:
        """A file that has any decimal comma has them throughout, so a point can't be one too."""
        text = _TRUTHS.get(cell.lower(), re.sub(r"(?<=\d)[ \xa0\u202f](?=\d{3}\b)", "", cell))
        if re.fullmatch(r"[-+]?\d+\.\d+" if is_decimal_comma else r"[-+]?\d{1,3},\d{3}", text):
            cause = "which may have a decimal mark or a mark of thousands; save numbers as 1234.5"
            raise source_error(f"{self.place(row)}, column {name!r} holds {cell}, {cause}")
        number = to_number(text.replace(".", "").replace(",", ".") if is_decimal_comma else text)
        if number is None:
            raise self._no_number(cell, row, name)
        return number


def open_table(path: Path) -> Table:
    if path.suffix.lower() != ".parquet":
        return _TextTable(path)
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


def _if_plain(cells: NDArray[Any]) -> Floats | None:
    """Convert a whole column at once, if it can be. Python would read 1_0 as 10."""
    try:
        return None if "_" in "".join(cells.tolist()) else cells.astype(float)
    except ValueError:
        return None


def _check_shape(header: list[str], body: Sheet) -> None:
    if _is_an_example(header, body):
        cause = f"has no header: it begins {body.delimiter.join(header)!r:.60}; add a line of names"
        raise source_error(f"{cause}, with the labels' column called label", body.path)
    if not len(body.cells):
        raise source_error("has a header, but no rows", body.path)
    width = len(header)
    is_wrong = (body.widths < width) | body.cells[:, width:].astype(bool).any(axis=1)
    if is_wrong.any():
        count = body.widths[row := int(is_wrong.argmax())]
        which = f"cell {width + 1} is beyond the last column, {header[-1]!r}"
        if count < width:
            which = f"it has no column {header[count]!r}"
        cause = f"has {count} cells, and the header has {width}: {which}"
        raise source_error(cause, body.place(row))


def _is_an_example(header: list[str], body: Sheet) -> bool:
    """Tell an example from a header. Names may be numbers, such as 0, 1, 2 or wavelengths."""
    numbers = [to_number(cell.replace(",", ".")) for cell in header]
    found = [number for number in numbers if number is not None]
    texts = [column for column, number in enumerate(numbers) if number is None and header[column]]
    if not texts:
        return len(found) < 2 or any(later != one + 1 for one, later in itertools.pairwise(found))
    # A label recurs in its column, and a column's name doesn't.
    return len(found) >= len(texts) and any(header[each] in body.cells[:, each] for each in texts)
