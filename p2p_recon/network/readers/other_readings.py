"""The other things that a table can be, when nothing in it says that it lists edges.

Almost any rows of words can pass for edges. So such a table is refused if its rows fit another
reading too, with the key that settles the matter. Nothing here chooses between readings.
"""

import re

from p2p_recon.basics.errors import InputError
from p2p_recon.network.readers.attributes import plain_name, quantity_named
from p2p_recon.network.readers.numbers import are_numbers, to_number, to_whole
from p2p_recon.network.readers.rows import Row
from p2p_recon.network.readers.source import Source, quote

_IF_EDGES = "If each row is one edge, set `topology.format: edges`"
_CONVERT = f"That format isn't read; save the graph as GraphML or GML. {_IF_EDGES}"
_NAME_COLUMNS = "Name `topology.columns`, as in [source, target] or [kind, source, target]"
_MARK = re.compile(r"\s*#\s*(\S*)\s*")
_OF_ONE_NODE = re.compile(r"label|name|[xyz]|lat|latitude|lon|lng|long|longitude|weight|degree")


def check_no_sections(source: Source, rows: list[Row]) -> None:
    """Two formats give a meaning to lines that would pass for comments: TGF and LGL."""
    marks = {line: found[1] for line, text in source.lines() if (found := _MARK.fullmatch(text))}
    bare = (line for line, word in marks.items() if not word and rows[0].line < line)
    if (line := next(bare, rows[-1].line)) < rows[-1].line:
        listed = [row.cells[0] for row in rows if row.line < line]
        linked = {cell for row in rows if row.line > line for cell in row.cells[:2]}
        if len(listed) == len(set(listed)) and linked <= set(listed):
            raise source.error(f"the rows above this # may list nodes, as in TGF. {_CONVERT}", line)
    hubs = {line: word for line, word in marks.items() if word and line < rows[-1].line}
    if len(hubs) > 1 and min(hubs) < rows[0].line < max(hubs):
        firsts, weights = _column(rows, 0), [cell for row in rows for cell in row.cells[1:]]
        is_linked = not set(firsts).isdisjoint(hubs.values()) or not are_numbers(firsts)
        if is_linked and are_numbers(weights) and all(len(row.cells) <= 2 for row in rows):
            cause = f"each # may name a node above its neighbours, as in LGL. {_CONVERT}"
            raise source.error(cause, min(hubs))


def with_row_names(source: Source, header: list[str], rows: list[Row]) -> list[str]:
    """R leaves the column of row names out of its header. Others leave out the last column."""
    first, second, third = (_column(rows, place) for place in range(3))
    if {len(row.cells) for row in rows} != {len(header) + 1} or len(set(first)) < len(rows):
        return header
    if _are_whole(second) != _are_whole(third):
        return header
    # R quotes the names of rows, and never a number in them.
    is_quoted = re.match(r'\s*"[^"]*"[\s,;]+[^\s,;"]', source.text.split("\n")[rows[0].line - 1])
    if is_quoted or (_are_whole(first) and not _are_whole(second)):
        source.note("took the first column to name the rows, as R writes them")
        return ["", *header]
    is_counted = first == [str(number + 1) for number in range(len(rows))]
    if is_counted or (not _share(first, second) and _share(second, third)):
        raise source.error(
            "the header has one name fewer than a row has cells. Does the first column name the "
            "rows? Name `topology.columns`, as in [row, source, target] or [source, target]",
            rows[0].line,
        )
    return header


def check_not_positions(source: Source, rows: list[Row]) -> None:
    """Rows of `time node x y` pair every time with every node."""
    times, nodes, x, y = (_column(rows, place) for place in range(4))
    sizes = len(set(times)), len(set(nodes))
    is_grid = len(set(zip(times, nodes, strict=True))) == len(rows) == sizes[0] * sizes[1]
    if is_grid and min(sizes) > 1 and are_numbers(x) and are_numbers(y):
        cause = (
            f"is {quote(rows[0])} 'time node x y'? If so, set `topology.format: positions`; "
            "if not, set it to edges or haggle, or name `topology.columns`"
        )
        raise source.error(cause, rows[0].line)


def check_named_edges(source: Source, header: list[str], ends: list[int], rows: list[Row]) -> None:
    """The header names no source and target, and `ends` are the columns that would be taken."""
    name = header[ends[1]] if ends[1] < len(header) else ""
    if _OF_ONE_NODE.fullmatch(plain_name(name)) or quantity_named(name):
        cause = f"the column {quote(name)} holds no nodes, so this may be a list of nodes"
        raise source.error(f"{cause}. If it lists edges, name `topology.columns`")
    tails, heads = (_column(rows, place) for place in ends)
    for place in sorted(set(range(len(header))) - set(ends)):
        others = [cell for cell in _column(rows, place) if cell and to_number(cell) is None]
        if not _share(tails, heads) and _share(others, tails + heads):
            raise _which_columns(source, rows[0])


def check_unnamed_edges(source: Source, rows: list[Row]) -> None:
    """The first two cells of each row would be its nodes, and the rest its values."""
    tails, heads, thirds = (_column(rows, place) for place in range(3))
    if not (wide := [row for row in rows if len(row.cells) > 2]):
        return
    nodes = {*tails, *heads}
    worded = [row for row in wide if not are_numbers([cell for cell in row.cells[2:] if cell])]
    if worded and not are_numbers(list(nodes)):
        is_even = len({len(row.cells) for row in rows}) == 1 and worded[0].items is None
        words = (cell for row in worded for cell in row.cells[2:] if to_number(cell) is None)
        if not (is_even and _share(tails, heads) and nodes.isdisjoint(words)):
            raise source.error(
                f"expected two nodes, but which of {quote(worded[0])}? If names hold spaces, put "
                "them in quotes or separate them by commas. Otherwise name `topology.columns`, "
                "as in [source, target] or [source, kind, target]",
                worded[0].line,
            )
    if len(wide) < len(rows):
        return
    if not (are_numbers(tails) or _share(tails, heads)) and (
        _share(heads, thirds) or _are_whole(heads + thirds)
    ):
        raise _which_columns(source, rows[0])
    listed = set(tails)
    if len(listed) == len(rows) and all(
        len(listed.intersection(row.cells)) == len(row.cells) for row in rows
    ):
        cause = f"each row may be a node and all its neighbours, which isn't read. {_IF_EDGES}"
        raise source.error(cause, rows[0].line)


def _which_columns(source: Source, row: Row) -> InputError:
    return source.error(f"expected two nodes, but which of {quote(row)}? {_NAME_COLUMNS}", row.line)


def _column(rows: list[Row], place: int) -> list[str]:
    return [row.cell(place) for row in rows]


def _are_whole(cells: list[str]) -> bool:
    return all(to_whole(cell) is not None for cell in cells)


def _share(some: list[str], others: list[str]) -> bool:
    return not set(some).isdisjoint(others)
