"""This module tells tables of matrices, edges, contacts and positions apart, and reads edges."""

import re

from p2p_recon.core.cells import Row, are_numbers, to_whole
from p2p_recon.network.readers.builder import Builder, plain_name, quantity_named
from p2p_recon.network.readers.columns import check_no_sections, choose_columns
from p2p_recon.network.readers.matrix import read_matrix
from p2p_recon.network.readers.positions import find_bounds, read_positions
from p2p_recon.network.readers.rows import (
    SPREADSHEET_ERROR,
    find_roles,
    names_both_ends,
    note_titles,
    position_roles,
    table_rows,
    take_header,
)
from p2p_recon.network.readers.source import Source, quote
from p2p_recon.network.readers.traces import is_connection, read_contacts, read_one_events

_KONECT_KINDS = (["sym"], ["asym"], ["bip"])

_MANY_ROWS = 50
_NO_NODE = re.compile(rf"(?s)[-<=>]*|.*\n.*|\d+:|{SPREADSHEET_ERROR}|(?i:n/a)|nan|NaN|null|NULL")
_DIRECTIONS = {"directed", "undirected", "mutual", ""}


def read_table(source: Source) -> Builder:
    rows, comments = table_rows(source)
    if not rows:
        raise source.error("holds no links")
    if _ends_in_totals(rows):
        source.note(f"skipped the totals on line {rows.pop().line}")
    chosen = source.options.format
    is_open = not chosen and not source.options.columns
    if chosen == "one" or (is_open and any(map(is_connection, rows))):
        return read_one_events(source, rows)
    if (is_open or chosen == "positions") and (bounds := find_bounds(rows)) is not None:
        note_titles(source, rows[:bounds])
        return read_positions(source, rows[bounds + 1 :], bounds=rows[bounds])
    if is_open:
        check_no_sections(source, rows)
    source.used_keys.add("header")
    konect = next((row.cells[0] for row in comments[:1] if row.cells[:1] in _KONECT_KINDS), None)
    if (chosen == "matrix" or (is_open and not konect)) and (builder := read_matrix(source, rows)):
        return builder
    builder = Builder(source, "edges")
    header, rows = take_header(source, rows, comments)
    source.used_keys.add("columns")
    names = source.options.columns or header or []
    roles = None if names_both_ends(names) else position_roles(names)
    if chosen == "positions" or (roles and not chosen):
        return read_positions(source, rows, roles)
    # A header that names no source and target may have been a title.
    if header is None or not (source.options.header or names_both_ends(header)):
        rows = _take_count_line(builder, rows)
    if not rows:
        raise source.error("holds no links")
    builder.format, columns = choose_columns(source, header, rows, is_konect=bool(konect))
    if konect == "bip":
        source.note("bipartite, so each column numbers its own nodes")
        rows = [row._replace(cells=[f"a{row.cell(0)}", f"b{row.cell(1)}"]) for row in rows]
    _add_edge_rows(builder, columns, rows)
    return builder


def _ends_in_totals(rows: list[Row]) -> bool:
    *body, last = rows
    is_named = last.cells[0].lower() in ("total", "totals", "sum")
    is_blank = not any(map(str.isalpha, last.cell(1)))
    return is_named and is_blank and bool(body) and all(last.cells[0] not in r.cells for r in body)


def _take_count_line(builder: Builder, rows: list[Row]) -> list[Row]:
    """Return the rows below a first row that counts the nodes, or the nodes and the edges.

    Nodes that are counted but have no edge go into the builder.
    """
    source = builder.source
    if len(rows) < 2 or source.options.header is False:
        return rows
    first, *body = rows
    if len(first.cells) == len(body[0].cells) == 1:  # Each count has its own line.
        first = first._replace(cells=first.cells + body.pop(0).cells)
    counts = [count for count in map(to_whole, first.cells) if count is not None and count >= 0]
    if len(counts) < len(first.cells):
        return rows
    if len(counts) == 3 and counts[0] == counts[1]:  # Matrix Market counts the nodes twice.
        del counts[0]
    names = {cell for row in body for cell in row.cells[:2]}
    ids = {number for number in map(to_whole, names) if number is not None}
    is_sure = source.options.header or len(rows[0].cells) == 1
    if not is_sure and not (len(counts) == 2 and _is_count(source, first, counts, ids, body)):
        return rows
    source.note(f"read line {first.line} as a count, not an edge: {quote(first)}")
    nodes = counts[0]
    if (base := _first_id(ids, nodes)) is not None:
        builder.add_numbered_nodes(base, nodes, first.line)
    elif not source.options.header and nodes not in (len(names), len(body)):
        cause = (
            f"counts {nodes:,} nodes, but the edges name others; `topology.header: true` skips it"
        )
        raise source.error(cause, first.line)
    if len(counts) == 2 and not _counts_edges(counts[1], body):
        source.note(f"line {first.line} counts {counts[1]:,} edges, but {len(body):,} follow")
    return body


def _is_count(source: Source, row: Row, counts: list[int], ids: set[int], body: list[Row]) -> bool:
    nodes, edges = counts
    if not ids or (len(row.cells) == 3 and edges != len(body)):
        return False
    are_no_ids = ids.isdisjoint(counts)
    fits_nodes = _first_id(ids, nodes) is not None or (are_no_ids and nodes == len(ids))
    if fits_nodes and _counts_edges(edges, body):
        is_as_wide = len(row.cells) == len(body[0].cells)
        could_be_edge = is_as_wide and nodes != edges and edges <= max(ids)
        # A path that is listed from its far end opens with the same two numbers, at any length.
        could_be_chance = len(body) < _MANY_ROWS or row.cells[1] in body[0].cells
        if not (could_be_edge and could_be_chance):
            return True
    elif not _is_half_right(counts, ids):
        return fits_nodes and edges not in ids and len(row.cells) < len(body[0].cells)
    cause = (
        f"is {quote(row)} a count of nodes and edges, or an edge? "
        "Set `topology.header` to true for a count, or to false for an edge"
    )
    raise source.error(cause, row.line)


def _is_half_right(counts: list[int], ids: set[int]) -> bool:
    """Tell whether one number counts the nodes, and the other is too large to be the next node."""
    low, high = sorted(counts)
    return low in (len(ids), max(ids) + 1) and high > max(*ids, low) + 1


def _counts_edges(count: int, body: list[Row]) -> bool:
    return count == len(body) or count == len({frozenset(row.cells[:2]) for row in body})


def _first_id(ids: set[int], nodes: int) -> int | None:
    """Return 0 or 1, whichever so many nodes are numbered from, or None if neither fits."""
    fits = (base for base in (0, 1) if ids and base <= min(ids) and max(ids) < base + nodes)
    return next(fits, None)


def _add_edge_rows(builder: Builder, names: list[str], rows: list[Row]) -> None:
    source = builder.source
    roles = find_roles(names)
    ends = [roles["source"].place, roles["target"].place]
    pairs = [(row.cell(ends[0]), row.cell(ends[1])) for row in rows]
    _check_nodes(source, rows, pairs)
    contacts, timed = read_contacts(builder, roles, rows, pairs)
    values = {name: place for place, name in enumerate(names) if quantity_named(name)}
    direction = _direction_column(names, rows)
    _note_ignored(source, names, rows, {*ends, *timed, *values.values(), direction})
    sentinels = _sentinel_ids(source, pairs, is_trace=bool(contacts))
    for index, (row, pair) in enumerate(zip(rows, pairs, strict=True)):
        if not sentinels.isdisjoint(pair):
            for name in set(pair) - sentinels:
                builder.add_node(name)
            continue
        builder.add_edge(
            *pair,
            {name: row.cell(place) for name, place in values.items()} | (row.items or {}),
            is_one_way=direction is not None and row.cell(direction).lower() == "directed",
            contacts=contacts[index] if contacts else None,
            line=row.line,
        )


def _check_nodes(source: Source, rows: list[Row], pairs: list[tuple[str, str]]) -> None:
    """Refuse what would pass for a node's name, but is a gap, a slip or a measurement."""
    words = {name for pair in pairs for name in pair if not name.isdecimal()}
    words = {name for name in words if to_whole(name) is None}
    worded = [
        (row, pair) for row, pair in zip(rows, pairs, strict=True) if words.intersection(pair)
    ]
    for row, pair in worded:
        if any(map(_NO_NODE.fullmatch, pair)):
            raise source.error(f"expected two nodes, as in '0 1' (got {quote(row)})", row.line)
    if len({word.casefold().rstrip(".") for word in words}) < len(words):
        source.note("kept names apart that differ only in case or a full stop")
    if not worded or source.options.columns:
        return
    are_outliers = len(worded) <= 2 and len(worded) < len(rows) - len(worded)
    columns = [list(column) for column in zip(*pairs, strict=True)]
    has_fractions = any(are_numbers(each) and not words.isdisjoint(each) for each in columns)
    if are_outliers or has_fractions or _are_labels(words, columns):
        row, pair = worded[0]
        cause = (
            f"is {quote(min(words.intersection(pair)))} a node? It is not a whole number. "
            "If it is, name `topology.columns`, as in [source, target]"
        )
        raise source.error(cause, row.line)


def _are_labels(words: set[str], columns: list[list[str]]) -> bool:
    """Tell whether the words lie among one column's numbers, once each, as in a list of nodes."""
    mixed = [at for at in columns if not (words.isdisjoint(at) or words.issuperset(at))]
    if len(mixed) != 1:
        return False
    labels = words.intersection(mixed[0])
    return len(labels) == sum(cell in labels for column in columns for cell in column)


def _sentinel_ids(source: Source, pairs: list[tuple[str, str]], *, is_trace: bool) -> set[str]:
    """Scanners log -1 for an empty scan, or -2 for an outsider, in place of whom they saw."""
    negative = {at for pair in pairs for at in pair if at[:1] == "-" and to_whole(at) is not None}
    if not negative:
        return set()
    source.used_keys.add("negative_ids")
    are_nodes, some = source.options.negative_ids, ", ".join(sorted(negative)[:3])
    if are_nodes is None:
        are_nodes = not is_trace or any(tail in negative for tail, _ in pairs)
        source.note(
            f"took negative ids ({some}) to be nodes; `topology.negative_ids: false` drops them"
            if are_nodes
            else f"took negative ids ({some}) to mark a scan that found no node; "
            "`topology.negative_ids: true` keeps them"
        )
    return set() if are_nodes else negative


def _direction_column(names: list[str], rows: list[Row]) -> int | None:
    """Find Gephi's Type column, which says of each edge whether it is directed."""
    for place, name in enumerate(names):
        if plain_name(name) == "type" and any(r.cell(place).lower() in _DIRECTIONS for r in rows):
            return place
    return None


def _note_ignored(source: Source, names: list[str], rows: list[Row], used: set[int | None]) -> None:
    width = max(len(row.cells) for row in rows)
    labels = dict(enumerate(names))
    ignored = [labels.get(place) or str(place + 1) for place in range(width) if place not in used]
    if ignored:
        source.note(f"ignored columns: {', '.join(ignored)[:200]}")
