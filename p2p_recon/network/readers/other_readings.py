"""The other things that a table can be, when nothing in it says that it lists edges.

Almost any rows of words can pass for edges. So such a table is refused if its rows fit another
reading too, with the key that settles the matter. Nothing here chooses between readings.
"""

import operator
import re

from p2p_recon.core.errors import InputError
from p2p_recon.network.readers.attributes import plain_name, quantity_named
from p2p_recon.network.readers.numbers import are_numbers, to_number, to_whole
from p2p_recon.network.readers.roles import find_roles
from p2p_recon.network.readers.rows import Row
from p2p_recon.network.readers.source import Source, quote

_IF_EDGES = "If each row is one edge, set `topology.format: edges`"
_CONVERT = f"That format isn't read; save the graph as GraphML or GML. {_IF_EDGES}"
_NAME_COLUMNS = "Name `topology.columns`, as in [source, kind, target] or [kind, source, target]"
_MARK = re.compile(r"\s*#\s*(\S*)\s*")
_QUANTITY = re.compile(r"[\d.]+ ?[a-zA-Z/%]+")
_MOST_KEYWORDS = 10
_LEAST_STEPS, _LEAST_PRESENT = 4, 0.8
_OF_ONE_NODE = re.compile(
    r"label|name|[xyz](?:k?m|ft)?|lat|latitude|lon|lng|long|longitude|weight|degree"
)


def check_no_sections(source: Source, rows: list[Row]) -> None:
    """Two formats give a meaning to lines that would pass for comments: TGF and LGL."""
    marks = {line: found[1] for line, text in source.lines() if (found := _MARK.fullmatch(text))}
    if (line := next((at for at in marks if at > rows[0].line), rows[-1].line)) < rows[-1].line:
        listed = [row.cells[0] for row in rows if row.line < line]
        linked = {cell for row in rows if row.line > line for cell in row.cells[:2]}
        if len(listed) == len(set(listed)) and linked <= set(listed):
            raise source.error(f"the rows above this # may list nodes, as in TGF. {_CONVERT}", line)
    hubs = {line: word for line, word in marks.items() if word and line < rows[-1].line}
    if hubs and min(hubs) < rows[0].line and all(len(row.cells) <= 2 for row in rows):
        firsts, weights = _column(rows, 0), [cell for row in rows for cell in row.cells[1:]]
        are_nodes = _share(firsts, list(hubs.values())) or are_numbers(list(hubs.values()))
        has_blocks = max(hubs) > rows[0].line and are_nodes
        if are_numbers(weights) and (has_blocks or not any(map(_is_number, firsts))):
            cause = f"each # may name a node above its neighbours, as in LGL. {_CONVERT}"
            raise source.error(cause, min(hubs))


def with_row_names(source: Source, header: list[str], rows: list[Row]) -> list[str]:
    """R leaves the column of row names out of its header. Others leave out the last column."""
    first = _column(rows, 0)
    if {len(row.cells) for row in rows} != {len(header) + 1} or len(set(first)) < len(rows):
        return header
    roles = find_roles(header)
    places = (roles["source"].place, roles["target"].place) if "source" in roles else (0, 1)
    tails, heads = (_column(rows, place + 1) for place in places)
    if any(_is_number(cell) and to_whole(cell) is None for cell in tails + heads):
        return header
    is_numbered = all((to_whole(cell) or 0) > 0 for cell in first)
    is_counted = first == [str(number + 1) for number in range(len(rows))]
    is_quoted = source.text.split("\n")[rows[0].line - 1].lstrip().startswith('"')
    are_names = _share(tails, heads) and not any(map(_is_number, tails + heads))
    if (is_counted and is_quoted) or (is_numbered and are_names):
        source.note("took the first column to name the rows, as R writes them")
        return ["", *header]
    if is_numbered or not (_are_whole(first) or _share(first, _column(rows, 1))):
        raise source.error(
            "the header has one name fewer than a row has cells. Does the first column name the "
            "rows? Name `topology.columns`, as in [row, source, target] or [source, target]",
            rows[0].line,
        )
    return header


def check_not_positions(source: Source, rows: list[Row]) -> None:
    """In rows of `time node x y`, a node comes once at nearly each time from its first to last."""
    first, second, x, y = (_column(rows, place) for place in range(4))
    if not (are_numbers(x) and are_numbers(y)) or len({*zip(first, second, strict=True)}) < len(x):
        return
    has_loops = any(map(operator.eq, first, second))
    if len({*first} & {*second}) > 2 and not has_loops:
        return  # Times and ids that overlap so much would be equal on some row.
    for times, nodes in ((first, second), (second, first)):
        if not are_numbers(times):
            continue
        step_of = {at: step for step, at in enumerate(sorted(set(times), key=_number))}
        steps: dict[str, list[int]] = {}
        for time, node in zip(times, nodes, strict=True):
            steps.setdefault(node, []).append(step_of[time])
        present = sum(max(own) - min(own) + 1 for own in steps.values())
        is_grid = len(rows) == len(step_of) * len(steps) and len(step_of) > 1
        is_tracked = len(rows) >= max(_LEAST_STEPS * len(steps), _LEAST_PRESENT * present)
        if len(steps) > 1 and (is_grid or is_tracked or (has_loops and not _are_whole(x + y))):
            cause = (
                f"is {quote(rows[0])} 'time node x y'? If so, set `topology.format: positions`; "
                "if not, set it to edges or haggle, or name `topology.columns`"
            )
            raise source.error(cause, rows[0].line)


def check_named_edges(source: Source, header: list[str], ends: list[int], rows: list[Row]) -> None:
    """The header names no source and target, and `ends` are the columns that would be taken."""
    name = header[ends[1]] if ends[1] < len(header) else ""
    is_a_value = _OF_ONE_NODE.fullmatch(plain_name(name)) or quantity_named(name)
    if is_a_value and plain_name(header[ends[0]]) != "x":  # Some call an edge's ends x and y.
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
    worded = [row for row in wide if any(map(_is_word, row.cells[2:]))]
    if worded and not are_numbers(list(nodes)):
        is_even = len({len(row.cells) for row in rows}) == 1 and worded[0].items is None
        words = (cell for row in worded for cell in row.cells[2:] if _is_word(cell))
        # Words are kinds of edge after a number, or if they repeat and no spaces separate them.
        is_spaced = str(worded[0]) in source.text.split("\n")[worded[0].line - 1]
        are_kinds = are_numbers(thirds) or (not is_spaced and len(set(thirds)) < len(set(heads)))
        if not (is_even and nodes.isdisjoint(words) and (_share(tails, heads) or are_kinds)):
            raise source.error(
                f"expected two nodes, but which of {quote(worded[0])}? If names hold spaces, put "
                "them in quotes or separate them by commas. Otherwise name `topology.columns`, "
                "as in [source, target] or [source, kind, target]",
                worded[0].line,
            )
    if len(wide) < len(rows):
        return
    # SIF has a keyword between its nodes, and DIMACS one before them.
    for keywords, others in ((heads, tails), (tails, heads)):
        if len(set(keywords)) <= _MOST_KEYWORDS and not any(map(_is_number, keywords)):
            are_alike = _share(others, thirds) or _are_whole(others + thirds)
            if are_alike and not _share(tails, heads):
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


def _is_number(cell: str) -> bool:
    return to_number(cell) is not None


def _number(cell: str) -> float:
    return to_number(cell) or 0


def _is_word(cell: str) -> bool:
    """Neither a number nor one with a unit, such as 20ms."""
    return bool(cell) and not (_is_number(cell) or _QUANTITY.fullmatch(cell))


def _are_whole(cells: list[str]) -> bool:
    return all(to_whole(cell) is not None for cell in cells)


def _share(some: list[str], others: list[str]) -> bool:
    return not set(some).isdisjoint(others)
