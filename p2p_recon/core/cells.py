"""This module splits the text of a table into rows of cells, and reads the numbers in them.

`sniff_rows` takes a table about which nothing is known. A caller that knows what its table holds
can choose the delimiter by that, and call `split_rows`.
"""

import csv
import math
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

_GROUP = r'"[^"]*"|\([^()]*\)'
_SPACED_CELL = re.compile(rf"(?:{_GROUP})(?!\S)|\S+")
_SPACED_WITH_DECIMAL_COMMA = re.compile(r"(?:[^\s,;]+ +){2,}-?\d+,\d+(?!\S)")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\xa0\u202f](?=\d{3}\b)")
_SAMPLE_LINES = 200
_LOOSE_CELL = re.compile(r'[^\s,;"]+')
# This leaves out 1,000, which may as well be a thousand.
DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d+,\d+(?:[eE][-+]?\d+)?")
_THOUSANDS_COMMAS = re.compile(r"[-+]?\d{1,3}(?:(?:,\d{3})+\.\d+|(?:,\d{3}){2,})")
_THOUSANDS_POINTS = re.compile(r"[-+]?\d{1,3}(?:\.\d{3})+,\d+")
_EXACT_BELOW = 2**53


class Row(NamedTuple):
    """A row holds a table's cells, and the number of the line on which they start."""

    line: int
    cells: list[str]
    items: dict[str, str] | None = None
    """Named values may follow the cells, as in networkx's `0 1 {'weight': 3}`."""

    def __str__(self) -> str:
        return " ".join(self.cells)

    def cell(self, place: int) -> str:
        return self.cells[place] if place < len(self.cells) else ""


class TableError(Exception):
    """The row that starts on `line` can't be split into cells."""

    def __init__(self, cause: str, line: int) -> None:
        super().__init__(cause)
        self.line = line


def split_rows(
    lines: Iterable[str],
    delimiter: str,
    clean: Callable[[str], str] = str.strip,
    *,
    numbers: Sequence[int] | None = None,
    strict: bool = False,
) -> Iterator[Row]:
    """Split CSV lines, which keep their line ends, and pass each cell through `clean`.

    The lines count from 1 unless their `numbers` are given. `strict` refuses a misplaced quote.
    """
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    start = 0
    try:
        for cells in reader:
            yield Row(numbers[start] if numbers else start + 1, list(map(clean, cells)))
            start = reader.line_num
    except csv.Error as error:
        raise TableError(str(error), numbers[start] if numbers else start + 1) from None


def commonest_delimiter(lines: Sequence[str], signs: str, *, once_per_line: bool = False) -> str:
    """Return the sign that occurs most often, or the first of several that tie.

    Counting a sign `once_per_line` keeps decimal commas from outvoting the delimiter.
    """
    count = operator.contains if once_per_line else str.count
    return max(signs, key=lambda sign: sum(count(line, sign) for line in lines))


def sniff_rows(lines: Mapping[int, str]) -> Iterator[Row]:
    """Split numbered lines at whatever separates their cells: a delimiter, or else spaces."""
    texts = list(lines.values())
    if all(len(cells) <= 2 and are_numbers(cells) for cells in map(loose_cells, texts)):
        return (Row(number, loose_cells(text)) for number, text in lines.items())
    sample = [re.sub(_GROUP, "x", text.strip()) for text in texts[:_SAMPLE_LINES]]
    delimiter = commonest_delimiter(sample, "\t;|,", once_per_line=True)
    body = sample[len(sample) // 2 :]
    if 2 * sum(_is_split_by(text, delimiter) for text in body) >= len(body):
        ended = (f"{text.rstrip()}\n" for text in texts)
        return split_rows(ended, delimiter, _plain, numbers=list(lines), strict=True)
    return (
        Row(number, [cell.strip('",;') for cell in _SPACED_CELL.findall(text)])
        for number, text in lines.items()
    )


def loose_cells(text: str) -> list[str]:
    """Split text at every space, comma, semicolon and quote."""
    return _LOOSE_CELL.findall(text)


def _is_split_by(text: str, delimiter: str) -> bool:
    """Tell whether the delimiter separates a line's cells.

    Spaces do that in `0 1<tab>5`, and in `a b 0,5` with its decimal comma.
    """
    first_cells = [cell.strip().split(" ") for cell in text.split(delimiter, 2)[:2]]
    is_spaced = any(len(words) > 1 and are_numbers(words) for words in first_cells)
    return delimiter in text and not is_spaced and not _SPACED_WITH_DECIMAL_COMMA.match(text)


def _plain(cell: str) -> str:
    """Remove the no-break spaces and full-width letters that text picks up when it is copied."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", _THOUSANDS_SPACE.sub("", cell))
    return cell.strip()


def column_of(rows: Iterable[Row], place: int) -> list[str]:
    return [row.cell(place) for row in rows]


def to_number(value: object) -> float | None:
    """Return a finite number, written with a decimal point or comma, or else None."""
    text = str(value).replace("\N{MINUS SIGN}", "-")
    if "," in text:
        if _THOUSANDS_COMMAS.fullmatch(text):
            text = text.replace(",", "")
        elif DECIMAL_COMMA.fullmatch(text) or _THOUSANDS_POINTS.fullmatch(text):
            text = text.replace(".", "").replace(",", ".")
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in text else None


def to_whole(text: str) -> int | None:
    """Return a whole number, also as `numpy.savetxt` writes it (1.000e+00), or else None."""
    if text.isdecimal() and len(text) < 100:
        return int(text)
    number = to_number(text)
    if number is None or not number.is_integer() or abs(number) >= _EXACT_BELOW:
        return None
    return int(number)


def is_number(cell: str) -> bool:
    return to_number(cell) is not None


def are_numbers(cells: Iterable[str]) -> bool:
    return all(map(is_number, cells))


def are_whole(cells: Iterable[str]) -> bool:
    return all(to_whole(cell) is not None for cell in cells)
