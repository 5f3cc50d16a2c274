"""Reading a CSV file, as people save them, into a grid of text. pyarrow does the parsing."""

import io
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Integers
from p2p_recon.core.cell_text import commonest_delimiter
from p2p_recon.data.archives import source_error

MOST_TITLE_ROWS = 10
_MOST_CELLS = 500_000_000
_BLANKS = " \t\xa0\u202f"


class Sheet(NamedTuple):
    """The rows of a file that hold anything, with the blanks round each cell taken off."""

    path: Path
    delimiter: str
    cells: NDArray[Any]
    """Short rows are padded with empty cells."""
    widths: Integers
    lines: Integers

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def only(self, is_kept: NDArray[np.bool_]) -> "Sheet":
        cells = self.cells.T.compress(is_kept, axis=1).T  # Each column stays together in memory.
        return self._replace(cells=cells, widths=self.widths[is_kept], lines=self.lines[is_kept])


def read_sheet(path: Path, text: str) -> Sheet:
    if "\0" in text:
        raise source_error("is not text; save it as CSV in UTF-8", path)
    text = text if text.endswith("\n") else f"{text}\n"
    top = text.split("\n", 2 * MOST_TITLE_ROWS)[: 2 * MOST_TITLE_ROWS]
    delimiter = commonest_delimiter(top)
    # pyarrow takes a quote that follows a space for part of the text.
    text = re.sub(rf'([{delimiter}\n]) +(?="[^"])', r"\1", text) if ' "' in text else text
    cells, widths = _grid(path, text, delimiter, max(line.count(delimiter) for line in top) + 1)
    breaks = np.zeros(len(cells), np.int64)
    if '"' in text:
        breaks += ["".join(row).count("\n") for row in cells]
    sheet = Sheet(path, delimiter, cells, widths, np.cumsum(breaks + 1) - breaks)
    # pyarrow lets a quote that is left open swallow the rows below it.
    lines = text.split("\n") if breaks.any() else []
    quoted = rf'(?<![^{delimiter}])"[^"]*(""[^"]*)*"(?= *({re.escape(delimiter)}|$))'
    for row in np.flatnonzero(breaks).tolist():
        first = sheet.lines[row] - 1
        if "\n" in re.sub(quoted, "", "\n".join(lines[first : first + breaks[row] + 1])):
            raise source_error("a quote is never closed", sheet.place(row))
    return sheet.only(np.any(cells.astype(bool), axis=1))


def _grid(path: Path, text: str, delimiter: str, usual: int) -> tuple[NDArray[Any], Integers]:
    """pyarrow wants rows of one width, so it reads those of each other width by themselves."""
    table, others = _parsed(text, delimiter, usual)
    widths, texts = np.full(len(table) + len(others), usual), defaultdict(list)
    for row in others:
        widths[row.number - 1] = row.actual_columns
        texts[row.actual_columns].append(f"{row.text}\n")
    tables = {usual: table}
    tables |= {width: _parsed("".join(texts[width]), delimiter, width)[0] for width in texts}
    if len(widths) * max(tables) > _MOST_CELLS:
        raise source_error(f"has {len(widths):,} rows, of up to {max(tables):,} cells", path)
    cells = np.full((len(widths), max(tables)), "", object, order="F")
    for width, table in tables.items():
        rows = np.flatnonzero(widths == width)
        for number, column in enumerate(table.columns):
            cells[rows, number] = [cell.strip(_BLANKS) for cell in column.to_pylist()]
    return cells, widths


def _parsed(text: str, delimiter: str, width: int) -> tuple[Any, list[Any]]:
    """Return a table of the rows that have this many cells, and the other rows unparsed."""
    from pyarrow import csv

    others: list[Any] = []

    def set_aside(row: Any) -> str:
        others.append(row)
        return "skip"

    content, names = text.encode(), list(map(str, range(width)))
    table = csv.read_csv(
        io.BytesIO(content),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
        csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        csv.ConvertOptions(column_types=dict.fromkeys(names, "string")),
    )
    return table, others
