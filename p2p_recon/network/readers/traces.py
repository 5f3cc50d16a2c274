"""The contacts that a table's columns of times stand for."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from p2p_recon.core.units import SECOND_US
from p2p_recon.network.readers.builder import Builder
from p2p_recon.network.readers.roles import Column
from p2p_recon.network.readers.rows import Row
from p2p_recon.network.readers.source import Source, quote
from p2p_recon.network.readers.times import (
    Contact,
    bracketed_times,
    checked_contact,
    read_contact,
    read_time,
)

SOCIOPATTERNS_SLOT_S = 20
STATES = ("up", "down")


def read_contacts(
    builder: Builder, roles: dict[str, Column], rows: list[Row], pairs: list[tuple[str, str]]
) -> tuple[Sequence[list[Contact] | None], list[int]]:
    """Each row's contacts and the columns that they come from. Both are empty without times."""
    source = builder.source
    start = roles.get("start") or roles.get("time")
    timesets = (roles[role] for role in ("timeset", "timestamps", "time") if role in roles)
    timeset = next((at for at in timesets if any(r.cell(at.place)[:1] == "<" for r in rows)), None)
    if (start is None and timeset is None) or source.options.format == "edges":
        return [], []
    if builder.format == "edges":
        builder.format = "contacts"
    if timeset is not None:
        are_stamps = timeset != roles.get("timeset") or bool(source.options.slot)
        return _read_timesets(source, rows, timeset.place, are_stamps), [timeset.place]
    assert start is not None
    times = [read_time(source, row.cell(start.place), row.line, start.unit) for row in rows]
    if stop := roles.get("end") or roles.get("duration"):
        contacts = []
        for row, time in zip(rows, times, strict=True):
            cell = row.cell(stop.place)
            is_open = cell.lower() in ("", "inf") and builder.format != "haggle"
            end = math.inf if is_open else read_time(source, cell, row.line, stop.unit)
            end += 0 if "end" in roles else time
            contacts.append([checked_contact(source, time, end, row.line)])
        return contacts, [start.place, stop.place]
    for place in range(len(rows[0].cells)):
        if all(row.cell(place).lower() in STATES for row in rows):
            states = [row.cell(place).lower() for row in rows]
            return pair_events(source, times, pairs, states), [start.place, place]
    if "start" in roles:
        source.note("contacts have a start and no end, so they stay up")
        return [[(time, math.inf)] for time in times], [start.place]
    slot = _slot(source, times, rows[0].line)
    return [[(time - slot, time)] for time in times], [start.place]


def _read_timesets(
    source: Source, rows: list[Row], place: int, are_stamps: bool
) -> list[list[Contact] | None]:
    """Gephi's intervals, or its timestamps. An edge with neither is always there, as in Gephi."""
    timesets = [bracketed_times(row.cell(place)) for row in rows]
    for row, groups in zip(rows, timesets, strict=True):
        if not groups and row.cell(place) not in ("", "<empty>"):
            cause = (
                f"expected intervals such as <[0, 60]; [90, 120]> (got {quote(row.cell(place))})"
            )
            raise source.error(cause, row.line)
    if not are_stamps and all(len(group) == 2 for each in timesets for group in each):
        source.note(
            "read each pair of times as an interval; with `topology.slot` they are two stamps"
        )
        return [
            [read_contact(source, start, end, row.line) for start, end in groups] or None
            for row, groups in zip(rows, timesets, strict=True)
        ]
    stamps = [
        [read_time(source, time, row.line) for group in groups for time in group]
        for row, groups in zip(rows, timesets, strict=True)
    ]
    slot = _slot(source, [], rows[0].line)
    return [[(time - slot, time) for time in times] or None for times in stamps]


def is_slotted(times: list[float]) -> bool:
    """Whether times step by SocioPatterns' slot. Its clock may restart on another day."""
    steps = [later - earlier for earlier, later in pairwise(sorted(set(times)))]
    on_grid = sum(step % SOCIOPATTERNS_SLOT_S == 0 for step in steps)
    return bool(steps) and on_grid >= 0.9 * len(steps)


def _slot(source: Source, times: list[float], line: int) -> float:
    source.used_keys.add("slot")
    if source.options.slot:
        return source.options.slot / SECOND_US
    steps = [later - earlier for earlier, later in pairwise(sorted(set(times)))]
    slots = [int(step // SOCIOPATTERNS_SLOT_S) for step in steps if not step % SOCIOPATTERNS_SLOT_S]
    # Scans every five minutes are on the grid of 20 s too, and so are a few by chance.
    is_coarser = math.gcd(*slots) > 1 or (len(steps) >= 10 and 1 not in slots)
    if source.options.format or (is_slotted(times) and not is_coarser):
        source.note(f"each row is a contact of {SOCIOPATTERNS_SLOT_S}s that ends at its time")
    else:
        cause = (
            "a contact has one time, but how long does it last? Set `topology.slot`, "
            "or `topology.format: edges` to ignore the times"
        )
        source.doubt, source.lacks_slot = source.error(cause, line), True
    return SOCIOPATTERNS_SLOT_S


def pair_events(
    source: Source, times: list[float], pairs: list[tuple[str, str]], states: list[str]
) -> list[list[Contact]]:
    """For each up, the contact that it opens.

    Where two devices logged one contact, ups nest, and each has a down of its own. Where that
    would leave a repeated up open for ever, the first down ends the contact, as in The ONE.
    """
    source.used_keys.add("nested_ups")
    nests = source.options.nested_ups
    contacts: list[list[Contact]] = [[] for _ in times]
    events_of: dict[frozenset[str], list[int]] = defaultdict(list)
    for index in sorted(range(len(times)), key=times.__getitem__):
        events_of[frozenset(pairs[index])].append(index)
    for events in events_of.values():
        if nests is None:
            nesting = _closed_events([states[index] for index in events])
        else:
            nesting = len(events) * nests
        ups: list[int] = []
        for place, index in enumerate(events):
            if states[index] == "down" and ups:
                up = ups.pop()
                contacts[up].append((times[up], times[index]))
            elif states[index] == "down":
                source.note("ignored a down of a link that was down")
            elif ups and place >= nesting:
                source.note("ignored an up of a link that was up, as The ONE does")
            else:
                if ups and nests is None:
                    source.note(
                        "kept a link up until each of its ups had a down; with "
                        "`topology.nested_ups: false` the first down ends it, as in The ONE"
                    )
                ups.append(index)
        for up in ups:
            contacts[up].append((times[up], math.inf))
            source.note("an up with no down after it stays up")
    return contacts


def _closed_events(states: list[str]) -> int:
    """How many of a link's events come before the first up that has no down of its own."""
    depth = closed = 0
    for count, state in enumerate(states, 1):
        depth = max(0, depth + (1 if state == "up" else -1))
        closed = closed if depth else count
    return closed
