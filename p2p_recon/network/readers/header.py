"""Finds where a table's rows begin, below any titles and a header."""

from collections import Counter

from p2p_recon.network.readers.numbers import are_numbers, to_number
from p2p_recon.network.readers.roles import names_both_ends
from p2p_recon.network.readers.rows import Row
from p2p_recon.network.readers.source import Source, quote

MAX_TITLE_ROWS = 30


def take_header(
    source: Source, rows: list[Row], comments: list[Row]
) -> tuple[list[str] | None, list[Row]]:
    """The names of the columns, if the table has any, and the rows below them."""
    wanted = source.options.header
    named = None if wanted is False else _find_named_header(rows)
    start = _count_titles(source, rows) if named is None else named
    for row in rows[:start]:
        source.note(f"skipped line {row.line} as a title: {quote(row)}")
    rows = rows[start:]
    if rows and (named is not None or _is_header(source, rows[0], rows[1:])):
        source.note(f"read line {rows[0].line} as a header")
        # Joined files repeat their header.
        return _with_units(rows[0].cells, [row for row in rows if row.cells != rows[0].cells])
    for comment in comments if rows else []:
        if len(comment.cells) == len(rows[-1].cells) and names_both_ends(comment.cells):
            return comment.cells, rows
    return None, rows


def _find_named_header(rows: list[Row]) -> int | None:
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        if are_numbers(row.cells[:2]):
            return None
        if names_both_ends(row.cells) and _is_as_wide(row, rows[index + 1 :]):
            others = [other for other in rows if other.cells != row.cells]
            # Single letters below the first row are likelier to be nodes.
            is_letters = max(map(len, row.cells)) == 1 and not _has_numbers_below(row, others)
            return None if _recurs(row, others[index:]) or is_letters else index
    return None


def _count_titles(source: Source, rows: list[Row]) -> int:
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        below = rows[index + 1 :]
        if not below or are_numbers(row.cells[:2]) or not row.cells[0]:
            return index
        is_before_counts = are_numbers(below[0].cells) and len(below[0].cells) < len(row.cells)
        is_before_words = not any(map(to_number, below[0].cells)) and _is_of_numbers(below[1:])
        if len(row.cells) > 1 and not (is_before_counts or is_before_words):
            is_edge = _recurs(row, below) and not _is_of_numbers(below)
            if is_edge or len(row.cells) == _usual_width(below):
                return index
    raise source.error("expected rows of two nodes each, such as '0 1'", rows[0].line)


def _is_header(source: Source, row: Row, below: list[Row]) -> bool:
    if are_numbers(row.cells):
        return False  # It may be a count.
    if source.options.header is not None:
        return source.options.header
    if not row.cells[0] and _has_row_numbers(below):
        return True
    if not below or any(to_number(cell) is not None for cell in row.cells) or _recurs(row, below):
        return False
    if _has_numbers_below(row, below):
        return True
    if _shapes(row) & _shapes(below[0]):
        return False
    cause = f"is {quote(row)} a header or an edge? Set `topology.header` to true or false"
    raise source.error(cause, row.line)


def _shapes(row: Row) -> set[tuple[str | int, ...]]:
    """Names such as n1 and n2 have one shape, and so have single letters."""
    stems = [cell.rstrip("0123456789") if len(cell) > 1 else 1 for cell in row.cells[:2]]
    return {tuple(stems)}


def _with_units(names: list[str], rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Move a row of units, which has no nodes, into the names above it."""
    if rows and {rows[0].cell(0), rows[0].cell(1)} <= {"", "-"}:
        return [f"{name} {rows[0].cell(i)}".strip(" -") for i, name in enumerate(names)], rows[1:]
    return names, rows


def _usual_width(rows: list[Row]) -> int:
    return Counter(len(row.cells) for row in rows[:200]).most_common(1)[0][0]


def _is_as_wide(row: Row, below: list[Row]) -> bool:
    """A sentence with `from` and `to` in it is no header."""
    return (
        not below
        or len(row.cells) <= _usual_width(below)
        or not row.cells[0].istitle()
        or names_both_ends(row.cells[:3])
    )


def _recurs(row: Row, others: list[Row]) -> bool:
    names = {cell for cell in row.cells[:2] if cell}
    return any(not names.isdisjoint(other.cells[:3]) for other in others)


def _is_of_numbers(rows: list[Row]) -> bool:
    return bool(rows) and all(are_numbers(row.cells[:2]) for row in rows[-20:])


def _has_numbers_below(row: Row, below: list[Row]) -> bool:
    columns = ([other.cell(i) for other in below[-20:]] for i in range(len(row.cells)))
    return bool(below) and any(map(are_numbers, columns))


def _has_row_numbers(rows: list[Row]) -> bool:
    return are_numbers([row.cells[0] for row in rows[:20]])
