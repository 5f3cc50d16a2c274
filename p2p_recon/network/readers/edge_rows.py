"""Turns rows with named columns into edges."""

import re

from p2p_recon.network.readers.attributes import plain_name, quantity_named
from p2p_recon.network.readers.builder import Builder
from p2p_recon.network.readers.numbers import are_numbers, to_whole
from p2p_recon.network.readers.roles import find_roles
from p2p_recon.network.readers.rows import SPREADSHEET_ERROR, Row
from p2p_recon.network.readers.source import Source, quote
from p2p_recon.network.readers.traces import read_contacts

_NO_NODE = re.compile(rf"(?s)[-<=>]*|.*\n.*|\d+:|{SPREADSHEET_ERROR}|(?i:n/a)|nan|NaN|null|NULL")
_DIRECTIONS = {"directed", "undirected", "mutual", ""}


def add_edge_rows(builder: Builder, names: list[str], rows: list[Row]) -> None:
    source = builder.source
    roles = find_roles(names)
    ends = [roles["source"].place, roles["target"].place]
    pairs = [(row.cell(ends[0]), row.cell(ends[1])) for row in rows]
    _check_nodes(source, rows, pairs)
    contacts, timed = read_contacts(builder, roles, rows, pairs)
    values = {name: place for place, name in enumerate(names) if quantity_named(name)}
    direction = _direction_column(names, rows)
    _note_ignored(source, names, rows, {*ends, *timed, *values.values(), direction})
    marks = _marks_among_ids(source, pairs, is_trace=bool(contacts))
    for index, (row, pair) in enumerate(zip(rows, pairs, strict=True)):
        if not marks.isdisjoint(pair):
            for name in set(pair) - marks:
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
    are_strays = len(worded) <= 2 and len(worded) < len(rows) - len(worded)
    columns = [list(column) for column in zip(*pairs, strict=True)]
    has_fractions = any(are_numbers(each) and not words.isdisjoint(each) for each in columns)
    if are_strays or has_fractions or _are_labels(words, columns):
        row, pair = worded[0]
        cause = (
            f"is {quote(min(words.intersection(pair)))} a node? It is not a whole number. "
            "If it is, name `topology.columns`, as in [source, target]"
        )
        raise source.error(cause, row.line)


def _are_labels(words: set[str], columns: list[list[str]]) -> bool:
    """Whether the words lie among one column's numbers, once each, as in a list of nodes."""
    mixed = [at for at in columns if not (words.isdisjoint(at) or words.issuperset(at))]
    if len(mixed) != 1:
        return False
    labels = words.intersection(mixed[0])
    return len(labels) == sum(cell in labels for column in columns for cell in column)


def _marks_among_ids(source: Source, pairs: list[tuple[str, str]], *, is_trace: bool) -> set[str]:
    """Scanners log -1 for an empty scan, or -2 for a stranger, in the place of whom they saw."""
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
    """Gephi's Type column, which says of each edge whether it is directed."""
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
