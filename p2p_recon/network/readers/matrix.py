"""Adjacency matrices."""

from collections.abc import Iterable

from p2p_recon.network.readers.builder import Builder
from p2p_recon.network.readers.header import note_titles
from p2p_recon.network.readers.matrix_layout import entry_value, find_matrix
from p2p_recon.network.readers.rows import Row
from p2p_recon.network.readers.source import Source, quote


def read_matrix(source: Source, rows: list[Row]) -> Builder | None:
    """None if the table is no matrix."""
    matrix = find_matrix(source, rows)
    if matrix is None:
        return None
    note_titles(source, matrix.titles)
    numbered = [str(number) for number in range(len(matrix.rows))]
    tails = matrix.row_labels or matrix.column_labels or numbered
    heads = matrix.column_labels or tails
    if len(set(tails)) < len(tails):
        raise source.error("two rows of the matrix have the same label", matrix.rows[0].line)
    builder = Builder(source, "matrix")
    for name in tails:
        builder.add_node(name)
    entries = (
        (tail, head)
        for tail, row in zip(tails, matrix.rows, strict=True)
        for head, cell in zip(heads, row.cells, strict=False)
        if _is_link(source, cell, row.line)
    )
    add_entries(builder, entries)
    return builder


def add_entries(
    builder: Builder, entries: Iterable[tuple[str, str]], *, is_mirrored: bool = False
) -> None:
    listed = set()
    for entry in entries:
        builder.add_edge(*entry)
        listed.add(entry)
    lone = 0 if is_mirrored else sum((head, tail) not in listed for tail, head in listed)
    if lone:
        note = f"entries with no mirror: {lone:,}; `topology.directed: true` keeps them one-way"
        builder.source.note(note)


def _is_link(source: Source, cell: str, line: int) -> bool:
    if (value := entry_value(cell)) is None:
        raise source.error(f"expected a number in the matrix (got {quote(cell)})", line)
    if value < 0:
        source.note("took a negative entry to be a link")
    return value != 0
