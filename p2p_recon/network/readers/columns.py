"""Names a table's columns: from the options, from its header, or else from its values."""

import math
from bisect import bisect_right
from itertools import pairwise

from p2p_recon.core.units import UNIX_SECONDS_FROM
from p2p_recon.network.readers.attributes import plain_name
from p2p_recon.network.readers.numbers import to_number, to_whole
from p2p_recon.network.readers.other_readings import (
    check_named_edges,
    check_not_positions,
    check_unnamed_edges,
    with_row_names,
)
from p2p_recon.network.readers.roles import find_roles, names_both_ends
from p2p_recon.network.readers.rows import Row
from p2p_recon.network.readers.source import Source, quote
from p2p_recon.network.readers.traces import STATES, is_slotted

_LAYOUTS = {
    "edges": ["source", "target"],
    "sociopatterns": ["time", "source", "target"],
    "contacts": ["time", "source", "target"],
    "haggle": ["source", "target", "start", "end"],
}
_HAGGLE_WIDTH = 6


def choose_columns(
    source: Source, header: list[str] | None, rows: list[Row], *, is_konect: bool
) -> tuple[str, list[str]]:
    """The table's format, and names for its columns that `find_roles` knows."""
    options = source.options
    if options.columns and not names_both_ends(options.columns):
        raise source.error("`topology.columns` must name a source and a target")
    if options.columns:
        return "edges", options.columns
    header = with_row_names(source, header, rows) if header else []
    names = _name_ends(source, header)
    if names_both_ends(names) and options.format in (None, "edges"):
        layout = "edges"
    else:
        layout = options.format or ("edges" if is_konect else _guess_layout(source, rows))
        names = _LAYOUTS[layout] + names[len(_LAYOUTS[layout]) :]
    if layout == "edges" and not (options.format or is_konect):
        ends = [find_roles(names)[end].place for end in _LAYOUTS["edges"]]
        if ends == [0, 1] and any(len(row.cells) > len(header) for row in rows):
            check_unnamed_edges(source, rows)
        if header and not names_both_ends(header):
            check_named_edges(source, header, ends, rows)
    return layout, names


def _name_ends(source: Source, header: list[str]) -> list[str]:
    """Beside columns of times, or pandas' nameless one, the first two others hold the nodes."""
    roles = find_roles(header)
    taken = {column.place for column in roles.values()}
    free = [place for place, name in enumerate(header) if name and place not in taken]
    if "source" not in roles and {"source", "target"} & set(map(plain_name, header)):
        raise source.error("its header names one end of an edge only; name `topology.columns`")
    if "source" in roles or len(free) < 2 or len(free) == len(header):
        return header
    source.note(f"took {quote(header[free[0]])} and {quote(header[free[1]])} to be the nodes")
    ends = dict(zip(free, _LAYOUTS["edges"], strict=False))
    return [ends.get(place, name) for place, name in enumerate(header)]


def _guess_layout(source: Source, rows: list[Row]) -> str:
    widths = {len(row.cells) for row in rows}
    if max(widths) <= 2:
        return "edges"
    columns = [[row.cell(place) for row in rows] for place in range(4)]
    if _is_sociopatterns(*columns[:3]):
        return "sociopatterns"
    if all(cell.lower() in STATES for cell in columns[3]):
        return "contacts"
    if max(widths) < _HAGGLE_WIDTH:
        check_not_positions(source, rows)
    if _is_haggle(source, rows, columns):
        return "haggle"
    if len(widths) > 1:
        _check_not_neighbour_lists(source, rows)
    if min(widths) > 2 and _may_start_with_times(*columns[:3]):
        cause = (
            f"is {quote(rows[0])} 'time node node' or 'node node weight'? "
            "Set `topology.format` to sociopatterns or edges, or name `topology.columns`"
        )
        raise source.error(cause, rows[0].line)
    return "edges"


def _check_not_neighbour_lists(source: Source, rows: list[Row]) -> None:
    ids = {cell for row in rows for cell in row.cells[:2]}
    extras = [cell for row in rows for cell in row.cells[2:]]
    are_like_ids = 2 * sum(cell in ids for cell in extras) >= len(extras)
    if are_like_ids or None not in map(to_whole, extras):
        odd = next(row for row in rows if len(row.cells) != len(rows[0].cells))
        cause = (
            f"has {len(odd.cells)} values, but line {rows[0].line} has {len(rows[0].cells)}. "
            "If each row is one edge, set `topology.format: edges`"
        )
        raise source.error(cause, odd.line)


def _numbers(column: list[str]) -> list[float]:
    """The column's numbers, if nearly all cells are. A stray or a 1,000 is blamed later."""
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


def _is_haggle(source: Source, rows: list[Row], columns: list[list[str]]) -> bool:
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
    is_hinted = ".dat" in source.path.suffixes
    if has_few_nodes and (has_repeats or is_hinted or _chance_of_order(starts, ends) < 0.01):
        return True
    if len({*starts, *ends}) == 1 and len(rows) > 1:
        return False
    cause = (
        f"is {quote(rows[0])} 'node node start end', or an edge with other values? "
        "Set `topology.format` to haggle or edges, or name `topology.columns`"
    )
    raise source.error(cause, rows[0].line)


def _chance_of_order(starts: list[float], ends: list[float]) -> float:
    """How likely it is that no end is before its start, if the two columns are unrelated."""
    ordered = sorted(starts)
    return math.prod(bisect_right(ordered, end) / len(ordered) for end in ends)


def _may_start_with_times(first: list[str], second: list[str], third: list[str]) -> bool:
    """Whether the second and third columns look as much like two ends as the first two do."""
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
