"""Tells the formats apart that are rows of cells: matrices, edges, contacts and positions."""

from p2p_recon.network.readers.builder import Builder
from p2p_recon.network.readers.columns import choose_columns
from p2p_recon.network.readers.count_line import take_count_line
from p2p_recon.network.readers.edge_rows import add_edge_rows
from p2p_recon.network.readers.header import note_titles, take_header
from p2p_recon.network.readers.matrix import read_matrix
from p2p_recon.network.readers.one_events import is_connection, read_one_events
from p2p_recon.network.readers.other_readings import check_no_sections
from p2p_recon.network.readers.positions import find_bounds, read_positions
from p2p_recon.network.readers.roles import names_both_ends, position_roles
from p2p_recon.network.readers.rows import Row, split_rows
from p2p_recon.network.readers.source import Source

_KONECT_KINDS = (["sym"], ["asym"], ["bip"])


def read_table(source: Source) -> Builder:
    rows, comments = split_rows(source)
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
        rows = take_count_line(builder, rows)
    if not rows:
        raise source.error("holds no links")
    builder.format, columns = choose_columns(source, header, rows, is_konect=bool(konect))
    if konect == "bip":
        source.note("bipartite, so each column numbers its own nodes")
        rows = [row._replace(cells=[f"a{row.cell(0)}", f"b{row.cell(1)}"]) for row in rows]
    add_edge_rows(builder, columns, rows)
    return builder


def _ends_in_totals(rows: list[Row]) -> bool:
    *body, last = rows
    is_named = last.cells[0].lower() in ("total", "totals", "sum")
    is_blank = not any(map(str.isalpha, last.cell(1)))
    return is_named and is_blank and bool(body) and all(last.cells[0] not in r.cells for r in body)
