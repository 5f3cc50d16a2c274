"""Matrix Market, through scipy, under a banner rewritten to fit the entries."""

import io
import re

from p2p_recon.network.readers.builder import Builder
from p2p_recon.network.readers.matrix import add_entries
from p2p_recon.network.readers.numbers import are_numbers, to_number, to_whole
from p2p_recon.network.readers.rows import Row, split_rows
from p2p_recon.network.readers.source import Source, quote


def read_matrix_market(source: Source) -> Builder:
    from scipy.io import mmread
    from scipy.sparse import coo_array

    banner = source.text.lstrip().partition("\n")[0].lower()
    rows = _size_and_entries(source)
    sizes = [to_whole(cell) for cell in rows[0].cells] if rows else []
    is_dense = "array" in banner
    if len(sizes) != (2 if is_dense else 3) or None in sizes or not sizes[0]:
        cause = "expected the size of the matrix, as in '62 62 159' for rows, columns and entries"
        raise source.error(cause, rows[0].line if rows else None)
    size, (size_row, *entries) = sizes[0], rows
    if sizes[1] != size:
        raise source.error(f"the matrix is {size} × {sizes[1]}, not square", size_row.line)
    builder = Builder(source, "mtx")
    builder.add_numbered_nodes(1, size, size_row.line)
    is_symmetric = bool(re.search("symmetric|hermitian", banner))
    expected = sizes[2] if not is_dense else size * (size + 1) // 2 if is_symmetric else size**2
    if len(entries) != expected:
        cause = f"promises {expected:,} entries, but {len(entries):,} follow"
        raise source.error(cause, size_row.line)
    # scipy mirrors a symmetric matrix, which would turn every edge into two.
    symmetry = "symmetric" if is_symmetric and is_dense else "general"
    lines = [
        f"%%MatrixMarket matrix {'array' if is_dense else 'coordinate'} real {symmetry}",
        " ".join(map(str, sizes)),
        *(_entry(source, row, 0 if is_dense else 2, size) for row in entries),
    ]
    matrix = coo_array(mmread(io.BytesIO("\n".join([*lines, ""]).encode())))
    if zeros := int((matrix.data == 0).sum()):
        source.note(f"took entries of 0 to be no link: {zeros:,}")
        matrix.eliminate_zeros()
    pairs = [(str(row + 1), str(column + 1)) for row, column in zip(*matrix.coords, strict=True)]
    add_entries(builder, pairs, is_mirrored=is_symmetric)
    return builder


def _size_and_entries(source: Source) -> list[Row]:
    rows, comments = split_rows(source)
    rows = [row for row in rows if "market" not in str(row).lower()]  # A banner with no %.
    if rows and comments and len(comments[-1].cells) == 3 and are_numbers(comments[-1].cells):
        is_size = len(rows[0].cells) == 3 and to_whole(rows[0].cells[2]) == len(rows) - 1
        if not is_size:
            source.note(f"read the comment on line {comments[-1].line} as the matrix's size")
            return [comments[-1], *rows]
    return rows


def _entry(source: Source, row: Row, index_count: int, size: int) -> str:
    """The entry as a real number, whatever the banner calls it. scipy can't take a stray word."""
    indices = [to_whole(cell) or 0 for cell in row.cells[:index_count]]
    values = [to_number(cell) for cell in row.cells[index_count:]] or [1]
    if len(indices) < index_count or None in values or not all(0 < i <= size for i in indices):
        cause = f"expected an entry of the {size} × {size} matrix (got {quote(row)})"
        raise source.error(cause, row.line)
    return " ".join(map(str, [*indices, int(any(values))]))
