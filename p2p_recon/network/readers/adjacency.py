"""This module reads adjacency matrices, both plain tables and Matrix Market files."""

import io
import math
import re
from functools import lru_cache
from typing import NamedTuple

from p2p_recon.core.cell_text import to_number, to_whole
from p2p_recon.core.errors import InputError
from p2p_recon.network.readers.graph_file import GraphFile
from p2p_recon.network.readers.headers import MAX_TITLE_ROWS, is_named_header, note_titles
from p2p_recon.network.readers.table_rows import Row, are_numbers, are_whole, table_rows
from p2p_recon.network.readers.text_file import IF_EDGES, quote

_WORDS = {"": 0, "-": 0, "nan": 0, "inf": 0, "false": 0, "true": 1}
_WIDEST_EDGE_ROW = 6
_SAMPLE_SIZE = 50
_SURE_SCORE = 2
"""No edge list is expected to reach this `_matrix_score`."""
_NEARLY_ALL = 0.9
_IF_MEASURED = (
    "For one-way latencies set `topology.latency_unit: ms` or another unit, and for bandwidths "
    "`topology.bandwidth_unit`"
)


class Matrix(NamedTuple):
    titles: list[Row]
    rows: list[Row]
    row_labels: list[str] | None = None
    column_labels: list[str] | None = None


def read_matrix(file: GraphFile, matrix: Matrix) -> None:
    note_titles(file, matrix.titles)
    numbered = [str(number) for number in range(len(matrix.rows))]
    tails = matrix.row_labels or matrix.column_labels or numbered
    heads = matrix.column_labels or tails
    if len(set(tails)) < len(tails):
        raise file.error("two rows of the matrix have the same label", matrix.rows[0].line)
    file.format = "matrix"
    for name in tails:
        file.add_node(name)
    entries = [
        (tail, head, value)
        for tail, row in zip(tails, matrix.rows, strict=True)
        for head, cell in zip(heads, row.cells, strict=False)
        if (value := _read_entry(file, cell, row.line))
    ]
    _add_entries(file, entries)


def _add_entries(
    file: GraphFile, entries: list[tuple[str, str, float]], *, is_mirrored: bool = False
) -> None:
    name = _quantity(file)
    if negatives := sum(value < 0 for *_, value in entries):
        file.note(f"took negative entries to be {'no link' if name else 'links'}: {negatives:,}")
    if name:
        entries = [entry for entry in entries if entry[2] > 0]
    listed = {(tail, head): value for tail, head, value in entries}
    lone = 0 if is_mirrored else sum((head, tail) not in listed for tail, head in listed)
    # Where the two ways differ, each keeps its own value.
    is_one_way = bool(name) and any(listed.get((b, a), value) != value for a, b, value in entries)
    if lone and not is_one_way:
        note = f"entries with no mirror: {lone:,}; `topology.directed: true` keeps them one-way"
        file.note(note)
    if not name:
        _tell_of_unread_values(file, listed)
    for tail, head, value in entries:
        file.add_edge(tail, head, {name: value} if name else None, is_one_way=is_one_way)


def _quantity(file: GraphFile) -> str | None:
    """Name what the entries measure, which the key of a unit says."""
    units = {"latency": file.options.latency_unit, "bandwidth": file.options.bandwidth_unit}
    if all(units.values()):
        raise file.error(f"a matrix holds one kind of value. {_IF_MEASURED}, but not both")
    return next((name for name, unit in units.items() if unit), None)


def _tell_of_unread_values(file: GraphFile, listed: dict[tuple[str, str], float]) -> None:
    """A matrix that links nearly every pair says nothing but its values, so they must be read."""
    values = {frozenset(pair): value for pair, value in listed.items() if pair[0] != pair[1]}
    if not (distinct := set(values.values()) - {1}):
        return
    if len(distinct) > 1 and len(values) >= _NEARLY_ALL * math.comb(len(file.nodes), 2):
        file.defer_error(
            f"what do the matrix's entries, such as {max(distinct):g}, measure? {_IF_MEASURED}. "
            "If they only mark links, set `topology.attributes: false`"
        )
    else:
        file.note(f"took the entries' values to be no more than links. {_IF_MEASURED}")


def _read_entry(file: GraphFile, cell: str, line: int) -> float:
    if (value := _entry_value(cell)) is None:
        raise file.error(f"expected a number in the matrix (got {quote(cell)})", line)
    return value


@lru_cache(maxsize=1024)
def _entry_value(cell: str) -> float | None:
    return _WORDS.get(cell.lower(), to_number(cell))


def find_matrix(file: GraphFile, rows: list[Row]) -> Matrix | None:
    is_named = any(map(is_named_header, rows[:MAX_TITLE_ROWS]))
    matrix = _labelled_both_ways(file, rows) or _square(file, rows, is_named=is_named)
    if not matrix and not is_named:
        matrix = _labelled_by_row(file, rows)
    if not matrix and (file.options.format or (not is_named and _is_incomplete_matrix(rows))):
        raise _not_square(file, rows)
    return matrix


def _labelled_both_ways(file: GraphFile, rows: list[Row]) -> Matrix | None:
    """Find a header, with or without a corner, that names the same nodes as the first column."""
    for index, header in enumerate(rows[:MAX_TITLE_ROWS]):
        size = len(rows) - index - 1
        if size < 2 or len(header.cells) not in (size, size + 1):
            continue
        corner = header.cells[0] if len(header.cells) > size else None
        labels = header.cells[-size:]
        # A symmetric matrix's first row matches its first column too.
        is_entry = bool(corner) and _entry_value(header.cells[0]) is not None
        if is_entry or (are_numbers(labels) and len(set(labels)) < size):
            continue
        row_labels, values = _split_labels(rows[index + 1 :])
        width = max(len(row.cells) for row in values)
        if width > size or (width < size and corner is None):
            continue
        if sorted(labels) == sorted(row_labels):
            return Matrix(rows[:index], values, row_labels, labels)
        if corner == "" and not any(map(str.isdecimal, row_labels)):
            raise file.error("the matrix's rows and columns have different labels", header.line)
    return None


def _square(file: GraphFile, rows: list[Row], *, is_named: bool) -> Matrix | None:
    """Find as many rows as columns, perhaps below a header."""
    size = len(rows[-1].cells)
    above, body = rows[:-size], rows[-size:]
    if [len(row.cells) for row in body] != [size] * size:
        return None
    labels = None
    if above and len(above[-1].cells) == size and _are_labels(file, above[-1].cells, body):
        labels = above.pop().cells
    # Labels such as `A B C` look like the names of an edge's ends.
    if is_named and not file.options.format and (size < 3 or _matrix_score(body) < _SURE_SCORE):
        return None
    if _are_titles(above, size) and (file.options.format or _is_matrix(file, body)):
        return Matrix(above, body, column_labels=labels)
    return None


def _labelled_by_row(file: GraphFile, rows: list[Row]) -> Matrix | None:
    size = len(rows[-1].cells) - 1
    above, body = rows[:-size], rows[-size:]
    if size < 3 or [len(row.cells) for row in body] != [size + 1] * size:
        return None
    labels, values = _split_labels(body)
    is_matrix = file.options.format or _matrix_score(values) >= _SURE_SCORE
    if is_matrix and _are_titles(above, size) and _are_labels(file, labels, values):
        return Matrix(above, values, row_labels=labels)
    return None


def _split_labels(rows: list[Row]) -> tuple[list[str], list[Row]]:
    return [row.cells[0] for row in rows], [row._replace(cells=row.cells[1:]) for row in rows]


def _are_titles(rows: list[Row], size: int) -> bool:
    """Tell whether the rows are words, or counts too few to be a row of the matrix."""
    return len(rows) <= MAX_TITLE_ROWS and not any(
        len(row.cells) >= min(size, 3) and are_numbers(row.cells[1:]) for row in rows
    )


def _are_labels(file: GraphFile, cells: list[str], body: list[Row]) -> bool:
    if file.options.header or all(_entry_value(cell) is None for cell in cells):
        return True
    are_ids = len(set(cells)) == len(cells) > 2 and are_whole(cells)
    return are_ids and _matrix_score(body) >= _SURE_SCORE


def _matrix_score(rows: list[Row]) -> int:
    """Give a point for symmetry, one for an empty diagonal, and two for nothing but 0 and 1."""
    size = min(len(rows), _SAMPLE_SIZE)
    values = [[_entry_value(row.cell(column)) for column in range(size)] for row in rows[:size]]
    if any(None in row for row in values):
        return 0
    is_symmetric = all(values[i][j] == values[j][i] for i in range(size) for j in range(i))
    has_empty_diagonal = not any(values[i][i] for i in range(size))
    is_binary = all(value in (0, 1) for row in values for value in row)
    return is_symmetric + has_empty_diagonal + 2 * is_binary


def _is_matrix(file: GraphFile, rows: list[Row]) -> bool:
    """Tell whether a square table is a matrix, and not a few edges with values."""
    size = len(rows)
    columns = list(zip(*(row.cells for row in rows), strict=True))
    if any(all(_entry_value(cell) is None for cell in column) for column in columns[:7]):
        return False
    ends = [cell for column in columns[:2] for cell in column]
    has_fractions = any(_entry_value(cell) is not None and to_whole(cell) is None for cell in ends)
    if size <= 2:  # Whole numbers give the same link either way, or are two edges.
        return has_fractions and are_numbers(ends)
    if size > _WIDEST_EDGE_ROW or has_fractions:
        return True
    score = _matrix_score(rows)
    if (size, score) in ((3, 1), (5, 0)):  # Haggle's 4 and 6 columns have their own test.
        cause = (
            f"is this a {size} × {size} matrix, or {size} edges with values? "
            "Set `topology.format` to matrix or edges"
        )
        raise file.error(cause, rows[0].line)
    return score > 0


def _is_incomplete_matrix(rows: list[Row]) -> bool:
    """A matrix that lacks a row or a cell must not pass for an edge list."""
    width = len(rows[len(rows) // 2].cells)
    first = 1 if width > 3 else 0  # Skip labels, if there is room for them.
    sample = {_entry_value(cell) for row in rows[1:_SAMPLE_SIZE] for cell in row.cells[first:]}
    is_wide = width > _WIDEST_EDGE_ROW and bool(sample) and None not in sample
    return is_wide or (min(width, len(rows)) > 2 and sample == {0, 1})


def _not_square(file: GraphFile, rows: list[Row]) -> InputError:
    width = len(rows[len(rows) // 2].cells)
    odd = next((row for row in rows[1:] if len(row.cells) != width), None)
    cause = (
        f"this row has {len(odd.cells):,} values where others have {width:,}"
        if odd
        else f"{len(rows):,} rows of {width:,} values are not a square matrix"
    )
    return file.error(f"{cause}. {IF_EDGES}", (odd or rows[0]).line)


def read_matrix_market(file: GraphFile) -> None:
    """Read Matrix Market through scipy, under a banner that is rewritten to fit the entries."""
    from scipy.io import mmread
    from scipy.sparse import coo_array

    banner = file.text.lstrip().partition("\n")[0].lower()
    rows = _size_and_entries(file)
    sizes = [to_whole(cell) for cell in rows[0].cells] if rows else []
    is_dense = "array" in banner
    if len(sizes) != (2 if is_dense else 3) or None in sizes or not sizes[0]:
        cause = "expected the size of the matrix, as in '62 62 159' for rows, columns and entries"
        raise file.error(cause, rows[0].line if rows else None)
    size, (size_row, *entries) = sizes[0], rows
    if sizes[1] != size:
        raise file.error(f"the matrix is {size} × {sizes[1]}, not square", size_row.line)
    file.add_numbered_nodes(1, size, size_row.line)
    is_symmetric = bool(re.search("symmetric|hermitian", banner))
    expected = sizes[2] if not is_dense else size * (size + 1) // 2 if is_symmetric else size**2
    if len(entries) != expected:
        cause = f"promises {expected:,} entries, but {len(entries):,} follow"
        raise file.error(cause, size_row.line)
    # scipy mirrors a symmetric matrix, which would turn every edge into two.
    symmetry = "symmetric" if is_symmetric and is_dense else "general"
    lines = [
        f"%%MatrixMarket matrix {'array' if is_dense else 'coordinate'} real {symmetry}",
        " ".join(map(str, sizes)),
        *(_entry(file, row, 0 if is_dense else 2, size) for row in entries),
    ]
    matrix = coo_array(mmread(io.BytesIO("\n".join([*lines, ""]).encode())))
    if zeros := int((matrix.data == 0).sum()):
        file.note(f"took entries of 0 to be no link: {zeros:,}")
        matrix.eliminate_zeros()
    found = zip(*matrix.coords, matrix.data.tolist(), strict=True)
    links = [(str(row + 1), str(column + 1), value) for row, column, value in found]
    _add_entries(file, links, is_mirrored=is_symmetric)


def _size_and_entries(file: GraphFile) -> list[Row]:
    rows, comments = table_rows(file)
    rows = [row for row in rows if "market" not in str(row).lower()]  # A banner may lack its %.
    if rows and comments and len(comments[-1].cells) == 3 and are_numbers(comments[-1].cells):
        is_size = len(rows[0].cells) == 3 and to_whole(rows[0].cells[2]) == len(rows) - 1
        if not is_size:
            file.note(f"read the comment on line {comments[-1].line} as the matrix's size")
            return [comments[-1], *rows]
    return rows


def _entry(file: GraphFile, row: Row, index_count: int, size: int) -> str:
    """Write an entry as a real number, whatever the banner says, since scipy takes no words."""
    indices = [to_whole(cell) or 0 for cell in row.cells[:index_count]]
    values = [to_number(cell) for cell in row.cells[index_count:]] or [1]
    if len(indices) < index_count or None in values or not all(0 < i <= size for i in indices):
        cause = f"expected an entry of the {size} × {size} matrix (got {quote(row)})"
        raise file.error(cause, row.line)
    return " ".join(map(str, [*indices, next(filter(None, values), 0)]))
