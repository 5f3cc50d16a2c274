"""This module names a table's columns from the options, from its header, or else from its values.

Almost any rows of words can pass for edges. So a table that doesn't say that it lists edges is
refused if its rows fit another reading too, with the key that settles the matter.
"""

import math
import operator
import re
from bisect import bisect_right
from itertools import pairwise

from p2p_recon.core.cell_text import to_number, to_whole
from p2p_recon.core.errors import InputError
from p2p_recon.core.units import UNIX_SECONDS_FROM
from p2p_recon.network.readers.contact_traces import STATES, is_slotted
from p2p_recon.network.readers.graph_file import GraphFile, plain_name, quantity_named
from p2p_recon.network.readers.headers import find_roles, names_both_ends
from p2p_recon.network.readers.table_rows import Row, are_numbers, are_whole, column_of, is_number
from p2p_recon.network.readers.text_file import IF_EDGES, quote

_LAYOUTS = {
    "edges": ["source", "target"],
    "sociopatterns": ["time", "source", "target"],
    "contacts": ["time", "source", "target"],
    "haggle": ["source", "target", "start", "end"],
}
_HAGGLE_WIDTH = 6

_CONVERT = f"That format isn't read; save the graph as GraphML or GML. {IF_EDGES}"
_NAME_COLUMNS = "Name `topology.columns`, as in [source, kind, target] or [kind, source, target]"
_MARK = re.compile(r"\s*#\s*(\S*)\s*")
_QUANTITY = re.compile(r"[\d.]+ ?[a-zA-Z/%]+")
_MOST_KEYWORDS = 10
_LEAST_STEPS, _LEAST_PRESENT = 4, 0.8
_OF_ONE_NODE = re.compile(
    r"label|name|[xyz](?:k?m|ft)?|lat|latitude|lon|lng|long|longitude|weight|degree"
)


def choose_columns(
    file: GraphFile, header: list[str] | None, rows: list[Row], *, is_konect: bool
) -> tuple[str, list[str]]:
    """Return the table's format, and names for its columns that `find_roles` knows."""
    options = file.options
    if options.columns and not names_both_ends(options.columns):
        raise file.error("`topology.columns` must name a source and a target")
    if options.columns:
        return "edges", options.columns
    header = _with_row_names(file, header, rows) if header else []
    names = _name_ends(file, header)
    if names_both_ends(names) and options.format in (None, "edges"):
        layout = "edges"
    else:
        layout = options.format or ("edges" if is_konect else _guess_layout(file, rows))
        names = _LAYOUTS[layout] + names[len(_LAYOUTS[layout]) :]
    if layout == "edges" and not (options.format or is_konect):
        ends = [find_roles(names)[end].place for end in _LAYOUTS["edges"]]
        if ends == [0, 1] and any(len(row.cells) > len(header) for row in rows):
            _check_unnamed_edges(file, rows)
        if header and not names_both_ends(header):
            _check_named_edges(file, header, ends, rows)
    return layout, names


def _name_ends(file: GraphFile, header: list[str]) -> list[str]:
    """Take the first two columns that are neither times nor pandas' index to hold the nodes."""
    roles = find_roles(header)
    taken = {column.place for column in roles.values()}
    free = [place for place, name in enumerate(header) if name and place not in taken]
    if "source" not in roles and {"source", "target"} & set(map(plain_name, header)):
        raise file.error("its header names one end of an edge only; name `topology.columns`")
    if "source" in roles or len(free) < 2 or len(free) == len(header):
        return header
    file.note(f"took {quote(header[free[0]])} and {quote(header[free[1]])} to be the nodes")
    ends = dict(zip(free, _LAYOUTS["edges"], strict=False))
    return [ends.get(place, name) for place, name in enumerate(header)]


def _guess_layout(file: GraphFile, rows: list[Row]) -> str:
    widths = {len(row.cells) for row in rows}
    if max(widths) <= 2:
        return "edges"
    columns = [column_of(rows, place) for place in range(4)]
    if _is_sociopatterns(*columns[:3]):
        return "sociopatterns"
    if all(cell.lower() in STATES for cell in columns[3]):
        return "contacts"
    if max(widths) < _HAGGLE_WIDTH:
        _check_not_positions(file, rows)
    if _is_haggle(file, rows, columns):
        return "haggle"
    if len(widths) > 1:
        _check_not_neighbour_lists(file, rows)
    if min(widths) > 2 and _may_start_with_times(*columns[:3]):
        cause = (
            f"is {quote(rows[0])} 'time node node' or 'node node weight'? "
            "Set `topology.format` to sociopatterns or edges, or name `topology.columns`"
        )
        raise file.error(cause, rows[0].line)
    return "edges"


def _check_not_neighbour_lists(file: GraphFile, rows: list[Row]) -> None:
    ids = {cell for row in rows for cell in row.cells[:2]}
    extras = [cell for row in rows for cell in row.cells[2:]]
    are_like_ids = 2 * sum(cell in ids for cell in extras) >= len(extras)
    if are_like_ids or are_whole(extras):
        odd = next(row for row in rows if len(row.cells) != len(rows[0].cells))
        cause = f"has {len(odd.cells)} values, but line {rows[0].line} has {len(rows[0].cells)}"
        raise file.error(f"{cause}. {IF_EDGES}", odd.line)


def _numbers(column: list[str]) -> list[float]:
    """Return a column's numbers, if nearly all cells are. A word or a 1,000 is blamed later."""
    found = (to_number(cell.replace(",", ".")) or to_number(cell) for cell in column)
    numbers = [number for number in found if number is not None]
    return numbers if len(numbers) >= 0.9 * len(column) else []


def _are_unix_times(numbers: list[float]) -> bool:
    return bool(numbers) and min(numbers) >= UNIX_SECONDS_FROM and max(numbers) < 2 * min(numbers)


def _is_sociopatterns(first: list[str], second: list[str], third: list[str]) -> bool:
    times, others = _numbers(first), _numbers(second)
    if not times or bool(others) != bool(_numbers(third)):
        return False
    if _are_unix_times(times):
        return not _are_unix_times(others) and _overlap(first, second) == 0
    is_on_a_grid = is_slotted(times) and not is_slotted(others)
    return is_on_a_grid and _overlap(second, third) >= _overlap(first, second)


def _is_haggle(file: GraphFile, rows: list[Row], columns: list[list[str]]) -> bool:
    starts, ends = _numbers(columns[2]), _numbers(columns[3])
    if not starts or not ends or _are_unix_times(starts) != _are_unix_times(ends):
        return False
    # The last two of six columns number a pair's contacts, and give the gap since its last.
    is_full = all(len(row.cells) == _HAGGLE_WIDTH and to_whole(row.cells[4]) for row in rows[:20])
    spans = ((to_number(row.cell(2)), to_number(row.cell(3))) for row in rows)
    backward = sum(start is not None and end is not None and end < start for start, end in spans)
    if backward > len(rows) / (3 if is_full else 100):
        return False
    if is_full or _are_unix_times(starts):
        return True
    has_few_nodes = len({*columns[0], *columns[1]}) <= len({*starts, *ends})
    has_repeats = len({tuple(row.cells[:2]) for row in rows}) < len(rows)
    is_hinted = ".dat" in file.path.suffixes
    if has_few_nodes and (has_repeats or is_hinted or _chance_of_order(starts, ends) < 0.01):
        return True
    if len({*starts, *ends}) == 1 and len(rows) > 1:
        return False
    cause = (
        f"is {quote(rows[0])} 'node node start end', or an edge with other values? "
        "Set `topology.format` to haggle or edges, or name `topology.columns`"
    )
    raise file.error(cause, rows[0].line)


def _chance_of_order(starts: list[float], ends: list[float]) -> float:
    """Return the chance that no end is before its start, if the two columns are unrelated."""
    ordered = sorted(starts)
    return math.prod(bisect_right(ordered, end) / len(ordered) for end in ends)


def _may_start_with_times(first: list[str], second: list[str], third: list[str]) -> bool:
    """Tell whether the second and third columns look as much like nodes as the first two do."""
    if len(set(third)) == 1 or any(a == b for a, b in zip(second, third, strict=True)):
        return False
    values = _numbers(third)
    if bool(_numbers(second)) != bool(values) or _are_unix_times(values):
        return False
    if any(not number.is_integer() for number in values):
        return False
    times = _numbers(first)
    is_sorted = bool(times) and all(a <= b for a, b in pairwise(times))
    later, earlier = _overlap(second, third), _overlap(first, second)
    if not is_sorted:
        return later > 2 * earlier
    pairs = set(zip(first, second, strict=True))
    has_repeats_or_loops = len(pairs) < len(first) or any(tail == head for tail, head in pairs)
    has_many_nodes = len({*first, *second}) > 1.5 * len({*second, *third})
    return later >= earlier or (has_repeats_or_loops and (later > 0.1 or has_many_nodes))


def _overlap(some: list[str], others: list[str]) -> float:
    return len(set(some) & set(others)) / len({*some, *others})


def check_no_sections(file: GraphFile, rows: list[Row]) -> None:
    """Refuse TGF and LGL, which give a meaning to lines that would pass for comments."""
    marks = {line: found[1] for line, text in file.lines() if (found := _MARK.fullmatch(text))}
    if line := next((mark for mark in marks if rows[0].line < mark < rows[-1].line), None):
        listed = [row.cells[0] for row in rows if row.line < line]
        linked = {cell for row in rows if row.line > line for cell in row.cells[:2]}
        if len(listed) == len(set(listed)) and linked <= set(listed):
            raise file.error(f"the rows above this # may list nodes, as in TGF. {_CONVERT}", line)
    hubs = {line: word for line, word in marks.items() if word and line < rows[-1].line}
    if hubs and min(hubs) < rows[0].line and all(len(row.cells) <= 2 for row in rows):
        firsts, weights = column_of(rows, 0), [cell for row in rows for cell in row.cells[1:]]
        are_nodes = _share(firsts, list(hubs.values())) or are_numbers(hubs.values())
        has_blocks = max(hubs) > rows[0].line and are_nodes
        if are_numbers(weights) and (has_blocks or not any(map(is_number, firsts))):
            cause = f"each # may name a node above its neighbours, as in LGL. {_CONVERT}"
            raise file.error(cause, min(hubs))


def _with_row_names(file: GraphFile, header: list[str], rows: list[Row]) -> list[str]:
    """Name the column of row names that R leaves out of a header. Others leave out the last."""
    first = column_of(rows, 0)
    if {len(row.cells) for row in rows} != {len(header) + 1} or len(set(first)) < len(rows):
        return header
    roles = find_roles(header)
    places = (roles["source"].place, roles["target"].place) if "source" in roles else (0, 1)
    tails, heads = (column_of(rows, place + 1) for place in places)
    if any(is_number(cell) and to_whole(cell) is None for cell in tails + heads):
        return header
    is_numbered = all((to_whole(cell) or 0) > 0 for cell in first)
    is_counted = first == [str(number + 1) for number in range(len(rows))]
    is_quoted = file.text.split("\n")[rows[0].line - 1].lstrip().startswith('"')
    are_names = _share(tails, heads) and not any(map(is_number, tails + heads))
    if (is_counted and is_quoted) or (is_numbered and are_names):
        file.note("took the first column to name the rows, as R writes them")
        return ["", *header]
    if is_numbered or not (are_whole(first) or _share(first, column_of(rows, 1))):
        raise file.error(
            "the header has one name fewer than a row has cells. Does the first column name the "
            "rows? Name `topology.columns`, as in [row, source, target] or [source, target]",
            rows[0].line,
        )
    return header


def _check_not_positions(file: GraphFile, rows: list[Row]) -> None:
    """Refuse rows that may be `time node x y`, where a node comes once at nearly every time."""
    first, second, x, y = (column_of(rows, place) for place in range(4))
    if not (are_numbers(x) and are_numbers(y)) or len({*zip(first, second, strict=True)}) < len(x):
        return
    has_loops = any(map(operator.eq, first, second))
    if len({*first} & {*second}) > 2 and not has_loops:
        return  # Times and ids that overlap so much would be equal on some row.
    for times, nodes in ((first, second), (second, first)):
        if not are_numbers(times):
            continue
        ordered = sorted(set(times), key=lambda time: to_number(time) or 0)
        step_of = {time: step for step, time in enumerate(ordered)}
        steps: dict[str, list[int]] = {}
        for time, node in zip(times, nodes, strict=True):
            steps.setdefault(node, []).append(step_of[time])
        present = sum(max(own) - min(own) + 1 for own in steps.values())
        is_grid = len(rows) == len(step_of) * len(steps) and len(step_of) > 1
        is_tracked = len(rows) >= max(_LEAST_STEPS * len(steps), _LEAST_PRESENT * present)
        if len(steps) > 1 and (is_grid or is_tracked or (has_loops and not are_whole(x + y))):
            cause = (
                f"is {quote(rows[0])} 'time node x y'? If so, set `topology.format: positions`; "
                "if not, set it to edges or haggle, or name `topology.columns`"
            )
            raise file.error(cause, rows[0].line)


def _check_named_edges(
    file: GraphFile, header: list[str], ends: list[int], rows: list[Row]
) -> None:
    """Refuse a table whose header names no source and target, if `ends` may hold no nodes."""
    name = header[ends[1]] if ends[1] < len(header) else ""
    is_a_value = _OF_ONE_NODE.fullmatch(plain_name(name)) or quantity_named(name)
    if is_a_value and plain_name(header[ends[0]]) != "x":  # Some call an edge's ends x and y.
        cause = f"the column {quote(name)} holds no nodes, so this may be a list of nodes"
        raise file.error(f"{cause}. If it lists edges, name `topology.columns`")
    tails, heads = (column_of(rows, place) for place in ends)
    for place in sorted(set(range(len(header))) - set(ends)):
        others = [cell for cell in column_of(rows, place) if cell and to_number(cell) is None]
        if not _share(tails, heads) and _share(others, tails + heads):
            raise _which_columns(file, rows[0])


def _check_unnamed_edges(file: GraphFile, rows: list[Row]) -> None:
    """Refuse a table whose rows may be something other than two nodes and their values."""
    tails, heads, thirds = (column_of(rows, place) for place in range(3))
    if not (wide := [row for row in rows if len(row.cells) > 2]):
        return
    nodes = {*tails, *heads}
    worded = [row for row in wide if any(map(_is_word, row.cells[2:]))]
    if worded and not are_numbers(nodes):
        is_even = len({len(row.cells) for row in rows}) == 1 and worded[0].items is None
        words = (cell for row in worded for cell in row.cells[2:] if _is_word(cell))
        # Words are kinds of edge after a number, or if they repeat and no spaces separate them.
        is_spaced = str(worded[0]) in file.text.split("\n")[worded[0].line - 1]
        are_kinds = are_numbers(thirds) or (not is_spaced and len(set(thirds)) < len(set(heads)))
        if not (is_even and nodes.isdisjoint(words) and (_share(tails, heads) or are_kinds)):
            raise file.error(
                f"expected two nodes, but which of {quote(worded[0])}? If names hold spaces, put "
                "them in quotes or separate them by commas. Otherwise name `topology.columns`, "
                "as in [source, target] or [source, kind, target]",
                worded[0].line,
            )
    if len(wide) < len(rows):
        return
    # SIF has a keyword between its nodes, and DIMACS one before them.
    for keywords, others in ((heads, tails), (tails, heads)):
        if len(set(keywords)) <= _MOST_KEYWORDS and not any(map(is_number, keywords)):
            are_alike = _share(others, thirds) or are_whole(others + thirds)
            if are_alike and not _share(tails, heads):
                raise _which_columns(file, rows[0])
    listed = set(tails)
    if len(listed) == len(rows) and all(
        len(listed.intersection(row.cells)) == len(row.cells) for row in rows
    ):
        cause = f"each row may be a node and all its neighbours, which isn't read. {IF_EDGES}"
        raise file.error(cause, rows[0].line)


def _which_columns(file: GraphFile, row: Row) -> InputError:
    return file.error(f"expected two nodes, but which of {quote(row)}? {_NAME_COLUMNS}", row.line)


def _is_word(cell: str) -> bool:
    """Tell whether a cell is neither a number nor a quantity such as 20ms."""
    return bool(cell) and not (is_number(cell) or _QUANTITY.fullmatch(cell))


def _share(some: list[str], others: list[str]) -> bool:
    return not set(some).isdisjoint(others)
