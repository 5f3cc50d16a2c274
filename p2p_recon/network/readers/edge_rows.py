"""Turns rows with named columns into edges."""

import re

from p2p_recon.network.readers.attributes import plain_name, quantity_named
from p2p_recon.network.readers.builder import Builder
from p2p_recon.network.readers.numbers import to_number, to_whole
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
    for index, (row, pair) in enumerate(zip(rows, pairs, strict=True)):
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
    if are_strays or all(to_number(word) is not None for word in words):
        row, pair = worded[0]
        cause = (
            f"is {quote(min(words.intersection(pair)))} a node? It is not a whole number. "
            "If it is, name `topology.columns`, as in [source, target]"
        )
        raise source.error(cause, row.line)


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
