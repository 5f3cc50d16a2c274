"""Adjacency matrices, with or without labels for their rows and columns."""

from typing import NamedTuple

from p2p_recon.network.readers.draft import Draft
from p2p_recon.network.readers.header import MAX_TITLE_ROWS
from p2p_recon.network.readers.numbers import are_numbers, to_number, to_whole
from p2p_recon.network.readers.roles import names_both_ends
from p2p_recon.network.readers.rows import Row
from p2p_recon.network.readers.source import Source, quote

_NO_LINK = ("0", "", "-", "nan", "inf", "false")
_WIDEST_EDGE_ROW = 6


class _Matrix(NamedTuple):
    titles: list[Row]
    rows: list[Row]
    """Without their labels."""
    row_labels: list[str] | None = None
    column_labels: list[str] | None = None


def read_matrix(source: Source, rows: list[Row]) -> Draft | None:
    """None if the table is no matrix."""
    matrix = _find_labelled(rows) or _find_square(source, rows)
    if matrix is None:
        _check_not_cut_short(source, rows)
        return None
    for row in matrix.titles:
        source.note(f"skipped line {row.line} as a title: {quote(row)}")
    numbered = [str(number) for number in range(len(matrix.rows))]
    tails = matrix.row_labels or matrix.column_labels or numbered
    heads = matrix.column_labels or tails
    if len(set(tails)) < len(tails):
        raise source.error("two rows of the matrix have the same label", matrix.rows[0].line)
    draft = Draft(source, "matrix")
    for name in tails:
        draft.add_node(name)
    entries = [
        (tail, head)
        for tail, row in zip(tails, matrix.rows, strict=True)
        for head, cell in zip(heads, row.cells, strict=False)
        if cell != "0" and _is_link(source, cell, row.line)
    ]
    add_entries(draft, entries)
    return draft


def add_entries(draft: Draft, entries: list[tuple[str, str]], *, is_mirrored: bool = False) -> None:
    for tail, head in entries:
        draft.add_edge(tail, head)
    listed = set(entries)
    lone = 0 if is_mirrored else sum((head, tail) not in listed for tail, head in listed)
    if lone:
        note = f"entries with no mirror: {lone:,}; `topology.directed: true` keeps them one-way"
        draft.source.note(note)


def _value(cell: str) -> float | None:
    if cell.lower() in _NO_LINK:
        return 0
    return 1 if cell.lower() == "true" else to_number(cell)


def _is_link(source: Source, cell: str, line: int) -> bool:
    if (value := _value(cell)) is None:
        raise source.error(f"expected a number in the matrix (got {quote(cell)})", line)
    if value < 0:
        source.note("took a negative entry to be a link")
    return value != 0


def _find_labelled(rows: list[Row]) -> _Matrix | None:
    """A header that names the same nodes as the first column does."""
    for index, header in enumerate(rows[:MAX_TITLE_ROWS]):
        size = len(rows) - index - 1
        if size < 2 or len(header.cells) not in (size, size + 1):
            continue
        body, labels = rows[index + 1 :], header.cells[-size:]
        has_text_corner = len(header.cells) > size and to_number(header.cells[0]) is None
        is_marked = has_text_corner or size > 2 or not are_numbers(labels)
        if is_marked and sorted(labels) == sorted(row.cells[0] for row in body):
            has_room = len(header.cells) > size or max(len(row.cells) for row in body) > size
            is_distinct = len(set(labels)) == size or not are_numbers(labels)
            if has_room and is_distinct and all(len(row.cells) <= size + 1 for row in body):
                matrix = _Matrix(
                    rows[:index], _unlabelled(body), [r.cells[0] for r in body], labels
                )
                if has_text_corner or len(header.cells) == size or _count_signs(matrix.rows):
                    return matrix
    return None


def _find_square(source: Source, rows: list[Row]) -> _Matrix | None:
    """Numbers in a square, with labels along one side at most."""
    is_chosen = source.options.format == "matrix"
    width = len(rows[-1].cells)
    above, body = rows[:-width], rows[-width:]
    if len(body) == width and all(len(row.cells) == width for row in body):
        labels = None
        if above and len(above[-1].cells) == width and _are_labels(source, above[-1].cells, body):
            labels = above.pop().cells
        is_plain = _are_titles(above, width) and not (labels and names_both_ends(labels))
        if is_plain and (is_chosen or _is_matrix(source, body)):
            return _Matrix(above, body, column_labels=labels)
    above, body = rows[: 1 - width], rows[1 - width :]
    if width > 3 and len(body) == width - 1 and all(len(row.cells) == width for row in body):
        labels, values = [row.cells[0] for row in body], _unlabelled(body)
        is_square = is_chosen or _count_signs(values) > 1
        if is_square and _are_titles(above, width) and _are_labels(source, labels, values):
            return _Matrix(above, values, row_labels=labels)
    return None


def _unlabelled(rows: list[Row]) -> list[Row]:
    return [row._replace(cells=row.cells[1:]) for row in rows]


def _are_titles(rows: list[Row], width: int) -> bool:
    return len(rows) <= MAX_TITLE_ROWS and all(
        len(row.cells) < min(width, 3)
        if are_numbers(row.cells[-1:]) and are_numbers(row.cells)
        else not names_both_ends(row.cells)
        for row in rows
    )


def _are_labels(source: Source, cells: list[str], body: list[Row]) -> bool:
    if source.options.header or all(_value(cell) is None for cell in cells):
        return True
    are_distinct = len(set(cells)) == len(cells) > 2 and None not in map(to_whole, cells)
    return are_distinct and _count_signs(body) > 1


def _count_signs(rows: list[Row]) -> int:
    """How many of a matrix's signs there are: symmetry, an empty diagonal, only 0s and 1s."""
    size = min(len(rows), 50)
    values = [[_value(row.cell(column)) for column in range(size)] for row in rows[:size]]
    if any(None in row for row in values):
        return 0
    is_symmetric = all(values[i][j] == values[j][i] for i in range(size) for j in range(i))
    is_binary = all(value in (0, 1) for row in values for value in row)
    return is_symmetric + (not any(values[i][i] for i in range(size))) + 2 * is_binary


def _is_matrix(source: Source, rows: list[Row]) -> bool:
    size = len(rows)
    ends = [cell for row in rows for cell in row.cells[:2]]
    if sum(_value(cell) is None for row in rows[:50] for cell in row.cells) >= min(size, 50) - 1:
        return False
    if size > _WIDEST_EDGE_ROW or any(to_whole(cell) is None for cell in ends):
        return are_numbers(ends) or size > 2
    # Two rows of two give the same link either way, or are two edges.
    signs = _count_signs(rows) if size > 2 else 0
    if (signs == 1 and size == 3) or (not signs and size == 5):
        cause = (
            f"is this a {size} × {size} matrix, or {size} edges with values? "
            "Set `topology.format` to matrix or edges"
        )
        raise source.error(cause, rows[0].line)
    return signs > 0


def _check_not_cut_short(source: Source, rows: list[Row]) -> None:
    """A matrix that lacks a row or a cell must not pass for an edge list."""
    middle = rows[len(rows) // 2]
    width = len(middle.cells)
    sample = [_value(cell) for row in rows[1:50] for cell in row.cells[1:]]
    is_binary = (
        width > 2
        and len(rows) > 1
        and set(sample) == {0, 1}
        and all(r.cell(0) in ("0", "1") or width > 3 for r in rows[1:])
    )
    is_wide = width > _WIDEST_EDGE_ROW and bool(sample) and None not in sample
    is_named = any(names_both_ends(row.cells) for row in rows[:MAX_TITLE_ROWS])
    if source.options.format == "matrix" or ((is_binary or is_wide) and not is_named):
        odd = next((row for row in rows[1:] if len(row.cells) != width), rows[0])
        cause = (
            f"{len(rows):,} rows of {width:,} values are not a square matrix. "
            "If each row is one edge, set `topology.format: edges`"
        )
        raise source.error(cause, odd.line)
