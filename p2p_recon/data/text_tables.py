"""Tables of features in text files, with any usual separator, and with or without a header."""

import itertools
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats
from p2p_recon.core.cell_text import DECIMAL_COMMA, to_number
from p2p_recon.core.errors import InputError
from p2p_recon.core.files import read_text
from p2p_recon.data.archives import source_error
from p2p_recon.data.csv_files import MOST_TITLE_ROWS, Sheet, read_sheet
from p2p_recon.data.feature_tables import (
    AS_NUMPY_WRITES,
    MAX_BYTES,
    TRUTHS,
    Table,
    is_no_number,
    is_word,
    whole_if_all,
)
from p2p_recon.data.inputs import as_float32
from p2p_recon.scenario.data import SOURCE_KEY
from p2p_recon.scenario.formats import LABEL_NAMES

_CELL = re.compile(r'"[^"\n]*"|\S+')
_NUMBERS_APART = re.compile(r"(^|\t) *([-+]?[\d.]+ +){2}[-+]?\d*\.\d")
_ROWS_SAMPLED = 200
_FEWEST_NUMBERED = 5
"""Fewer numbers than this may well rise by chance."""


class TextTable(Table):
    """A header may have a title above it, and may recur. Without one, columns count from 1."""

    def __init__(self, path: Path, header: bool | Literal["auto"], known: Collection[str]) -> None:
        """`known` has names that the user has given to columns."""
        text = read_text(path, max_bytes=MAX_BYTES, key=SOURCE_KEY)
        sheet = read_sheet(path, _with_tabs(text) if _is_spaced(text) else text)
        filled = map(np.flatnonzero, sheet.cells[:MOST_TITLE_ROWS])
        starts = [(row, columns[-1] + 1) for row, columns in enumerate(filled) if len(columns) > 1]
        if not starts and header is not True and (sheet.widths[:1] < 2).all():
            raise source_error("needs two or more cells per example", path)
        first, width = starts[0] if starts else (0, 1)
        names, self.title = sheet.cells[first, :width].tolist(), sheet.place(first)
        is_body = (sheet.cells[:, :width] != sheet.cells[first, :width]).any(axis=1)
        is_body[:first] = False
        self._body, self.index, self.own_index = sheet.only(is_body), [], []
        if any(map(AS_NUMPY_WRITES.fullmatch, self._body.cells[:1].flat)):
            names[0] = names[0].removeprefix("# ")  # numpy writes its header as a comment.
        if header == "auto":
            header = _is_a_header(names, self._body, known, self.title)
        self.header, self.has_header, self.notes = names, bool(header), []
        if not header:
            self._number_the_columns(sheet, first)
        _check_shape(self.header, self._body)
        self.notes += self._index_note(path.name)
        if "" in self.header[1:]:
            self.notes.append(f"{path.name}: a column with no name is left out")

    def _number_the_columns(self, sheet: Sheet, first: int) -> None:
        # A row above the first full one is a title, unless it has as many cells and is no word.
        is_body = np.arange(len(sheet.cells)) >= first
        for row in range(first):
            is_full = sheet.widths[row] == sheet.widths[first]
            is_body[row] = is_full and not is_word(sheet.cells[row, 0])
        self._body = sheet.only(is_body)
        last = np.flatnonzero(self._body.cells.astype(bool).any(axis=0))[-1]
        width = min(last + 1, sheet.widths[first])
        self.header = [str(number + 1) for number in range(width)]
        self.title = f"{sheet.path} has no header, so its columns are called 1 to {width}"
        self.notes.append(self.title.replace(str(sheet.path), sheet.path.name))
        if list(filter(self.is_text, self.header)) == self.header[-1:]:
            self.usual_label = self.header[-1]

    def __len__(self) -> int:
        return len(self._body.cells)

    def place(self, row: int) -> str:
        return self._body.place(row)

    def column(self, name: str) -> NDArray[Any]:
        return self._body.cells[:, self._number_of(name)].astype(str)

    def labels(self, name: str, rows: Any = slice(None)) -> NDArray[Any]:
        return whole_if_all(self.column(name)[rows])

    def has_integers(self, names: list[str]) -> bool:
        return all(np.strings.isdecimal(self.column(name)).all() for name in names)

    def _numbers(self, names: list[str], has_gaps: bool) -> Floats:
        columns = [self._body.cells[:, self._number_of(name)] for name in names]
        with_commas = (cells for cells in columns if "," in "".join(cells.tolist()))
        is_decimal_comma = any(map(DECIMAL_COMMA.fullmatch, itertools.chain(*with_commas)))
        numbers = np.empty((len(columns[0]), len(names)), np.float32)
        for number, (name, cells) in enumerate(zip(names, columns, strict=True)):
            values = None if is_decimal_comma else _if_plain(cells)
            if values is None:
                read = partial(self._number, name, is_decimal_comma, has_gaps)
                values = np.array([read(row, cell) for row, cell in enumerate(cells)])
            numbers[:, number] = as_float32(values)
        return numbers

    def _number(
        self, name: str, is_decimal_comma: bool, has_gaps: bool, row: int, cell: str
    ) -> float:
        """A file that has any decimal comma has them throughout, so a point can't be one too."""
        if has_gaps and is_no_number(cell):
            return np.nan
        text = TRUTHS.get(cell.lower(), re.sub(r"(?<=\d)[ \xa0\u202f](?=\d{3}\b)", "", cell))
        if re.fullmatch(r"[-+]?\d+\.\d+" if is_decimal_comma else r"[-+]?\d{1,3},\d{3}", text):
            cause = "which may have a decimal mark or a mark of thousands; save numbers as 1234.5"
            raise source_error(f"{self.place(row)}, column {name!r} holds {cell}, {cause}")
        number = to_number(text.replace(".", "").replace(",", ".") if is_decimal_comma else text)
        if number is None:
            raise self._no_number(cell, row, name)
        return number


def _if_plain(cells: NDArray[Any]) -> Floats | None:
    """Convert a whole column at once, if it can be. Python would read 1_0 as 10."""
    try:
        return None if "_" in "".join(cells.tolist()) else cells.astype(float)
    except ValueError:
        return None


def _top(text: str) -> list[str]:
    return text.split("\n", 2 * MOST_TITLE_ROWS)[: 2 * MOST_TITLE_ROWS]


def _is_spaced(text: str) -> bool:
    """Say whether spaces divide the cells: no other separator does, or they divide numbers."""
    lines = [line for line in _top(text) if line.strip() and not line.startswith("#")]
    cells = [cell for line in lines for cell in _CELL.findall(line) if not cell.startswith('"')]
    if any(re.search("[,;|]", cell) and not DECIMAL_COMMA.fullmatch(cell) for cell in cells):
        return False
    if any("\t" in line for line in lines):
        return any(map(_NUMBERS_APART.search, lines))
    return 2 * sum(len(_CELL.findall(line)) > 1 for line in lines) > len(lines)


def _with_tabs(text: str) -> str:
    """Put one tab between cells. Each line keeps its number."""
    lines = text.split("\n")
    rows = [number for number, line in enumerate(lines) if line.strip() and line[0] != "#"]
    first, last = (_CELL.findall(lines[number]) for number in (rows[0], rows[-1]))
    tabbed = ["" if line[:1] == "#" else "\t".join(_CELL.findall(line)) for line in lines]
    if len(first) == len(last) - 1 and all(is_word(cell.strip('"')) for cell in first):
        tabbed[rows[0]] = "\t".join(["", *first])  # R and pandas give the row names no header.
    elif rows[0] and not any(is_word(cell.strip('"')) for cell in first[:1]):
        above = _CELL.findall(lines[rows[0] - 1][1:])  # numpy writes its header as a comment.
        if len(above) == len(last):
            tabbed[rows[0] - 1] = "\t".join(above)
    return "\n".join(tabbed)


def _check_shape(header: list[str], body: Sheet) -> None:
    if not len(body.cells):
        raise source_error("has a header, but no rows", body.path)
    width = len(header)
    is_wrong = (body.widths < width) | body.cells[:, width:].astype(bool).any(axis=1)
    if is_wrong.any():
        count = body.widths[row := int(is_wrong.argmax())]
        which = f"cell {width + 1} is beyond the last column, {header[-1]!r}"
        if count < width:
            which = f"it has no column {header[count]!r}"
        cause = f"has {count} cells, and the first row has {width}: {which}"
        raise source_error(cause, body.place(row))


def _is_a_header(cells: list[str], body: Sheet, known: Collection[str], place: str) -> bool:
    """Tell a header from an example, or ask. Names may be numbers, such as 0, 1 or wavelengths."""
    words = {column: cell for column, cell in enumerate(cells) if is_word(cell)}
    numbers = [each for cell in cells if (each := to_number(cell.replace(",", "."))) is not None]
    sample = body.cells[:_ROWS_SAMPLED]
    # A label recurs in its column, and a column's name doesn't.
    unique = {column: word for column, word in words.items() if word not in body.cells[:, column]}
    names = {name.lower() for name in (*LABEL_NAMES, *known)}
    if any(word.lower() in names for word in unique.values()):
        return True
    steps = set(np.diff(numbers).tolist())
    is_above_numbers = any(_is_numbers(sample[:, column]) for column in unique)
    if not numbers and (is_above_numbers or len(unique) == len(words) > 0):
        return True
    # A spoilt cell of an example is a word above numbers too.
    is_ordered = all(step > 0 for step in steps) or all(step < 0 for step in steps)
    if is_above_numbers and is_ordered and len(unique) == len(words):
        return True
    is_counting = steps == {1} and numbers[0] in (0, 1) and not words
    if is_counting and (len(numbers) >= _FEWEST_NUMBERED or "." in "".join(sample.flat)):
        return True
    is_rising = len(numbers) >= _FEWEST_NUMBERED and min(steps) > 0
    if words:
        is_example = len(unique) < len(words) if numbers else not unique
    else:
        is_example = not (is_counting or is_rising)
    if is_example and not is_above_numbers:
        return False
    cause = f"{place}: {body.delimiter.join(cells)!r:.60} could be a header or an example"
    raise InputError(f"{cause}; set data.header to true or false", key="data.header")


def _is_numbers(cells: NDArray[Any]) -> bool:
    filled = [cell for cell in cells.tolist() if not is_no_number(cell)]
    return 2 * sum(map(is_word, filled)) < len(filled)
