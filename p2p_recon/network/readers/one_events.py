"""The event files of The ONE simulator: `time CONN host host up|down` among other events."""

import re

from p2p_recon.network.readers.builder import Builder
from p2p_recon.network.readers.header import note_titles
from p2p_recon.network.readers.numbers import to_number
from p2p_recon.network.readers.rows import Row
from p2p_recon.network.readers.source import Source, quote
from p2p_recon.network.readers.times import read_time
from p2p_recon.network.readers.traces import STATES, pair_events

_MESSAGE_EVENTS = ("C", "S", "DE", "A", "DR", "R")


def is_connection(row: Row) -> bool:
    return row.cell(1).upper() == "CONN" and len(row.cells) > 3


def read_one_events(source: Source, rows: list[Row]) -> Builder:
    events: list[Row] = []
    for row in rows:
        if is_connection(row) and row.cell(4).lower() in STATES and all(row.cells[2:4]):
            events.append(row)
        elif row.cell(1).upper() in _MESSAGE_EVENTS and len(row.cells) > 3:
            source.note("ignored an event that is not a connection")
        elif not events and not is_connection(row) and to_number(row.cells[0]) is None:
            note_titles(source, [row])
        else:
            raise source.error(
                f"expected an event such as '0 CONN 1 2 up' (got {quote(row)})", row.line
            )
    builder = Builder(source, "one")
    address = _addresses(builder, [host for row in events for host in row.cells[2:4]])
    pairs = [(address[row.cells[2]], address[row.cells[3]]) for row in events]
    times = [read_time(source, row.cells[0], row.line) for row in events]
    states = [row.cells[4].lower() for row in events]
    for pair, contacts in zip(pairs, pair_events(source, times, pairs, states), strict=True):
        builder.add_edge(*pair, contacts=contacts)
    return builder


def _addresses(builder: Builder, hosts: list[str]) -> dict[str, str]:
    """The ONE knows the host p12 by its number alone. Keep names if two groups share a number."""
    numbers = {host: re.sub(r"^[^\W\d]+(?=\d+$)", "", host) for host in dict.fromkeys(hosts)}
    prefixed = {host: number for host, number in numbers.items() if host != number}
    if len(set(prefixed.values())) < len(prefixed):
        return {host: host for host in numbers}
    for host, number in prefixed.items():
        builder.add_node(number, {"label": host})
    return numbers
