"""A first row that counts the nodes, or the nodes and the edges, and can look like an edge."""

from p2p_recon.network.readers.builder import Builder
from p2p_recon.network.readers.numbers import to_whole
from p2p_recon.network.readers.rows import Row
from p2p_recon.network.readers.source import Source, quote

_BEYOND_CHANCE_FROM = 50


def take_count_line(builder: Builder, rows: list[Row]) -> list[Row]:
    """The rows below the counts. Nodes that are counted but have no edge go into the builder."""
    source = builder.source
    if len(rows) < 2 or source.options.header is False:
        return rows
    first, *body = rows
    if len(first.cells) == len(body[0].cells) == 1:  # A line for each count.
        first = first._replace(cells=first.cells + body.pop(0).cells)
    counts = [count for count in map(to_whole, first.cells) if count is not None and count >= 0]
    if len(counts) < len(first.cells):
        return rows
    if len(counts) == 3 and counts[0] == counts[1]:  # Matrix Market's rows, columns and entries.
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
    are_strangers = ids.isdisjoint(counts)
    fits_nodes = _first_id(ids, nodes) is not None or (are_strangers and nodes == len(ids))
    if fits_nodes and _counts_edges(edges, body):
        is_as_wide = len(row.cells) == len(body[0].cells)
        could_be_edge = is_as_wide and nodes != edges and edges <= max(ids)
        # A path that is listed from its far end opens with the same two numbers, at any length.
        could_be_chance = len(body) < _BEYOND_CHANCE_FROM or row.cells[1] in body[0].cells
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
    """Whether one number counts the nodes, and the other is too large to be the next node."""
    low, high = sorted(counts)
    return low in (len(ids), max(ids) + 1) and high > max(*ids, low) + 1


def _counts_edges(count: int, body: list[Row]) -> bool:
    return count == len(body) or count == len({frozenset(row.cells[:2]) for row in body})


def _first_id(ids: set[int], nodes: int) -> int | None:
    """Whether so many nodes are numbered from 0 or from 1, if either fits."""
    fits = (base for base in (0, 1) if ids and base <= min(ids) and max(ids) < base + nodes)
    return next(fits, None)
