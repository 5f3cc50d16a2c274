"""This module reads contacts from a table's times and from The ONE's events."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from p2p_recon.core.cell_text import to_number
from p2p_recon.core.units import SECOND_US
from p2p_recon.network.readers.graph_file import GraphFile
from p2p_recon.network.readers.headers import Column, note_titles
from p2p_recon.network.readers.table_rows import Row
from p2p_recon.network.readers.text_file import Contact, bracketed_times, quote

SOCIOPATTERNS_SLOT_S = 20
STATES = ("up", "down")

_MESSAGE_EVENTS = ("C", "S", "DE", "A", "DR", "R")


def read_contacts(
    file: GraphFile, roles: dict[str, Column], rows: list[Row], pairs: list[tuple[str, str]]
) -> tuple[Sequence[list[Contact] | None], list[int]]:
    """Return each row's contacts and the columns that give them. Both are empty without times."""
    start = roles.get("start") or roles.get("time")
    columns = (roles[role] for role in ("timeset", "timestamps", "time") if role in roles)
    timesets = (each for each in columns if any(row.cell(each.place)[:1] == "<" for row in rows))
    timeset = next(timesets, None)
    if (start is None and timeset is None) or file.options.format == "edges":
        return [], []
    if file.format == "edges":
        file.format = "contacts"
    if timeset is not None:
        are_stamps = timeset != roles.get("timeset") or bool(file.options.slot)
        return _read_timesets(file, rows, timeset.place, are_stamps), [timeset.place]
    assert start is not None
    times = [file.time(row.cell(start.place), row.line, start.unit) for row in rows]
    if stop := roles.get("end") or roles.get("duration"):
        contacts = []
        for row, time in zip(rows, times, strict=True):
            cell = row.cell(stop.place)
            is_open = cell.lower() in ("", "inf") and file.format != "haggle"
            end = math.inf if is_open else file.time(cell, row.line, stop.unit)
            end += 0 if "end" in roles else time
            contacts.append([file.checked_contact(time, end, row.line)])
        return contacts, [start.place, stop.place]
    for place in range(len(rows[0].cells)):
        if all(row.cell(place).lower() in STATES for row in rows):
            states = [row.cell(place).lower() for row in rows]
            return _pair_events(file, times, pairs, states), [start.place, place]
    if "start" in roles:
        file.note("contacts have a start and no end, so they stay up")
        return [[(time, math.inf)] for time in times], [start.place]
    slot = _slot(file, times, rows[0].line)
    return [[(time - slot, time)] for time in times], [start.place]


def _read_timesets(
    file: GraphFile, rows: list[Row], place: int, are_stamps: bool
) -> list[list[Contact] | None]:
    """Read Gephi's intervals or timestamps. An edge with neither is always up, as in Gephi."""
    timesets = [bracketed_times(row.cell(place)) for row in rows]
    for row, groups in zip(rows, timesets, strict=True):
        if not groups and row.cell(place) not in ("", "<empty>"):
            cause = "expected intervals such as <[0, 60]; [90, 120]>"
            raise file.error(f"{cause} (got {quote(row.cell(place))})", row.line)
    if not are_stamps and all(len(group) == 2 for each in timesets for group in each):
        file.note(
            "read each pair of times as an interval; with `topology.slot` they are two stamps"
        )
        return [
            [file.contact(start, end, row.line) for start, end in groups] or None
            for row, groups in zip(rows, timesets, strict=True)
        ]
    stamps = [
        [file.time(time, row.line) for group in groups for time in group]
        for row, groups in zip(rows, timesets, strict=True)
    ]
    slot = _slot(file, [], rows[0].line)
    return [[(time - slot, time) for time in times] or None for times in stamps]


def _steps(times: list[float]) -> list[float]:
    return [later - earlier for earlier, later in pairwise(sorted(set(times)))]


def is_slotted(times: list[float]) -> bool:
    """Tell whether times step by SocioPatterns' slot, whose clock may restart on another day."""
    steps = _steps(times)
    on_grid = sum(step % SOCIOPATTERNS_SLOT_S == 0 for step in steps)
    return bool(steps) and on_grid >= 0.9 * len(steps)


def _slot(file: GraphFile, times: list[float], line: int) -> float:
    if slot_us := file.option("slot"):
        return float(slot_us / SECOND_US)
    steps = _steps(times)
    slots = [int(step // SOCIOPATTERNS_SLOT_S) for step in steps if not step % SOCIOPATTERNS_SLOT_S]
    # Scans every five minutes are on the grid of 20 s too, and so are a few by chance.
    is_coarser = math.gcd(*slots) > 1 or (len(steps) >= 10 and 1 not in slots)
    if file.options.format or (is_slotted(times) and not is_coarser):
        file.note(f"each row is a contact of {SOCIOPATTERNS_SLOT_S}s that ends at its time")
    else:
        cause = (
            "a contact has one time, but how long does it last? Set `topology.slot`, "
            "or `topology.format: edges` to ignore the times"
        )
        file.deferred_error, file.lacks_slot = file.error(cause, line), True
    return SOCIOPATTERNS_SLOT_S


def _pair_events(
    file: GraphFile, times: list[float], pairs: list[tuple[str, str]], states: list[str]
) -> list[list[Contact]]:
    """Return, for each up, the contact that it opens.

    Where two devices logged one contact, ups nest, and each has a down of its own. Where that would
    leave a repeated up open for ever, the first down ends the contact, as in The ONE.
    """
    nests = file.option("nested_ups")
    contacts: list[list[Contact]] = [[] for _ in times]
    events_of: dict[frozenset[str], list[int]] = defaultdict(list)
    for index in sorted(range(len(times)), key=times.__getitem__):
        events_of[frozenset(pairs[index])].append(index)
    for events in events_of.values():
        nesting = len(events) if nests else 0
        if nests is None:
            nesting = _closed_events([states[index] for index in events])
        ups: list[int] = []
        for place, index in enumerate(events):
            if states[index] == "down" and ups:
                up = ups.pop()
                contacts[up].append((times[up], times[index]))
            elif states[index] == "down":
                file.note("ignored a down of a link that was down")
            elif ups and place >= nesting:
                file.note("ignored an up of a link that was up, as The ONE does")
            else:
                if ups and nests is None:
                    file.note(
                        "kept a link up until each of its ups had a down; with "
                        "`topology.nested_ups: false` the first down ends it, as in The ONE"
                    )
                ups.append(index)
        for up in ups:
            contacts[up].append((times[up], math.inf))
            file.note("an up with no down after it stays up")
    return contacts


def _closed_events(states: list[str]) -> int:
    """Count a link's events before the first up that has no down of its own."""
    depth = closed = 0
    for count, state in enumerate(states, 1):
        depth = max(0, depth + (1 if state == "up" else -1))
        closed = closed if depth else count
    return closed


def is_connection(row: Row) -> bool:
    return row.cell(1).upper() == "CONN" and len(row.cells) > 3


def read_one_events(file: GraphFile, rows: list[Row]) -> None:
    """Read `time CONN host host up|down` from an event file of The ONE simulator."""
    events: list[Row] = []
    for row in rows:
        if is_connection(row) and row.cell(4).lower() in STATES and all(row.cells[2:4]):
            events.append(row)
        elif row.cell(1).upper() in _MESSAGE_EVENTS and len(row.cells) > 3:
            file.note("ignored an event that is not a connection")
        elif not events and not is_connection(row) and to_number(row.cells[0]) is None:
            note_titles(file, [row])
        else:
            cause = f"expected an event such as '0 CONN 1 2 up' (got {quote(row)})"
            raise file.error(cause, row.line)
    file.format = "one"
    address = _addresses(file, [host for row in events for host in row.cells[2:4]])
    pairs = [(address[row.cells[2]], address[row.cells[3]]) for row in events]
    times = [file.time(row.cells[0], row.line) for row in events]
    states = [row.cells[4].lower() for row in events]
    for pair, contacts in zip(pairs, _pair_events(file, times, pairs, states), strict=True):
        file.add_edge(*pair, contacts=contacts)


def _addresses(file: GraphFile, hosts: list[str]) -> dict[str, str]:
    """The ONE knows the host p12 by its number alone. Keep names if two groups share a number."""
    numbers = {host: re.sub(r"^[^\W\d]+(?=\d+$)", "", host) for host in dict.fromkeys(hosts)}
    prefixed = {host: number for host, number in numbers.items() if host != number}
    if len(set(prefixed.values())) < len(prefixed):
        return {host: host for host in numbers}
    for host, number in prefixed.items():
        file.add_node(number, {"label": host})
    return numbers
