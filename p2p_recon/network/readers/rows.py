"""Splits a table's text into rows of cells, whatever separates them."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from p2p_recon.network.readers.numbers import are_numbers
from p2p_recon.network.readers.source import Source

SPREADSHEET_ERROR = r"#(?:N/A|[A-Z/0]+[!?](?![^\s,;]))"
_COLOUR = r"#[0-9a-fA-F]{6}\b"
_COMMENT_LINE = re.compile(rf'\s*(?:(?!{SPREADSHEET_ERROR})#|"?%|"# |//|"?sep=.\W*$)')
# Elsewhere a # may be part of a name, as in `Gate #4`.
_TRAILING_COMMENT = re.compile(
    rf'^([-+\d.eE\s,;"]++)(?!{SPREADSHEET_ERROR}|{_COLOUR})#.*'
    r'|^((?:[^"#{]|"[^"]*"|\{[^}]*\})++)(?<=\s)#\s.*'
)
_DICTIONARY_START = re.compile(r"""\{['"}]""")
_ITEM = re.compile(r"""['"]([^'"]+)['"]: *(?:np\.\w+\()?(?:['"]([^'"]*)['"]|([^,})]+))""")
_GROUP = r'"[^"]*"|\([^()]*\)'
_SPACED_CELL = re.compile(rf"(?:{_GROUP})(?!\S)|\S+")
_LOOSE_CELL = re.compile(r'[^\s,;"]+')
_SPACED_WITH_DECIMAL_COMMA = re.compile(r"(?:[^\s,;]+ +){2,}-?\d+,\d+(?!\S)")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\xa0\u202f](?=\d{3}\b)")
_DELIMITERS = "\t;|,"
_SAMPLE_LINES = 200


class Row(NamedTuple):
    line: int
    cells: list[str]
    items: dict[str, str] | None = None
    """What networkx writes after an edge, as in `0 1 {'weight': 3}`."""

    def __str__(self) -> str:
        return " ".join(self.cells)

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def split_rows(source: Source) -> tuple[list[Row], list[Row]]:
    """The rows without empty cells at their ends, and the comments above them as rows of words."""
    lines: dict[int, str] = {}
    comments = []
    items = {}
    for number, text in source.lines():
        if _COMMENT_LINE.match(text):
            if not lines:
                comments.append(Row(number, _LOOSE_CELL.findall(text.lstrip("#%/ \t"))))
            continue
        if "#" in text:
            text = _TRAILING_COMMENT.sub(r"\1\2", text)
        if text.rstrip().endswith("}") and (match := _DICTIONARY_START.search(text)):
            items[number] = {key: a or b for key, a, b in _ITEM.findall(text, match.start())}
            text = text[: match.start()]
        lines[number] = text
    rows = []
    for number, cells in _split(source, lines):
        while cells and not cells[-1]:
            cells.pop()
        if len(cells) == 1 and are_numbers(loose := _LOOSE_CELL.findall(cells[0])):
            cells = loose  # A line that is separated unlike the rest.
        if cells:
            rows.append(Row(number, cells, items.get(number)))
    return _without_empty_columns(rows), comments


def _split(source: Source, lines: dict[int, str]) -> Iterator[tuple[int, list[str]]]:
    texts = list(lines.values())
    if all(len(cells) <= 2 and are_numbers(cells) for cells in map(_LOOSE_CELL.findall, texts)):
        yield from zip(lines, map(_LOOSE_CELL.findall, texts), strict=True)
    elif delimiter := _find_delimiter(texts[:_SAMPLE_LINES]):
        numbers = list(lines)
        padded = (f"{text.rstrip()}\n" for text in texts)
        reader = csv.reader(padded, delimiter=delimiter, skipinitialspace=True, strict=True)
        done = 0
        try:
            for cells in reader:
                yield numbers[done], list(map(_plain, cells))
                done = reader.line_num
        except csv.Error:
            raise source.error("a quote is out of place or never closed", numbers[done]) from None
    else:
        for number, text in lines.items():
            yield number, [cell.strip('",;') for cell in _SPACED_CELL.findall(text)]


def _plain(cell: str) -> str:
    """Without the no-break spaces and full-width letters that text picks up when it is copied."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", _THOUSANDS_SPACE.sub("", cell))
    return cell.strip()


def _find_delimiter(sample: list[str]) -> str | None:
    """The sign that the most lines have, or None if spaces are what separates cells."""
    bare = [re.sub(_GROUP, "x", text.strip()) for text in sample]
    delimiter = max(_DELIMITERS, key=lambda sign: sum(sign in text for text in bare))
    body = bare[len(bare) // 2 :]
    votes = sum(_is_split_by(text, delimiter) for text in body)
    return delimiter if 2 * votes >= len(body) else None


def _is_split_by(text: str, delimiter: str) -> bool:
    """Not if spaces do the work, as in `0 1<tab>5`, or in `a b 0,5` with its decimal comma."""
    first_cells = [cell.strip().split(" ") for cell in text.split(delimiter, 2)[:2]]
    is_spaced = any(len(words) > 1 and are_numbers(words) for words in first_cells)
    return delimiter in text and not is_spaced and not _SPACED_WITH_DECIMAL_COMMA.match(text)


def _without_empty_columns(rows: list[Row]) -> list[Row]:
    if not any("" in row.cells for row in rows):
        return rows
    used = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    return [row._replace(cells=[c for i, c in enumerate(row.cells) if i in used]) for row in rows]
