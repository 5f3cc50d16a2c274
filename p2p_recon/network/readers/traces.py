"""The contacts that a table's columns of times stand for."""

import math
from collections import defaultdict
from itertools import pairwise

from p2p_recon.network.readers.builder import Builder
from p2p_recon.network.readers.roles import Column
from p2p_recon.network.readers.rows import Row
from p2p_recon.network.readers.source import Source
from p2p_recon.network.readers.times import Contact, checked_contact, read_time
from p2p_recon.scenario.units import SECOND_US

SOCIOPATTERNS_SLOT_S = 20
STATES = ("up", "down")


def read_contacts(
    builder: Builder, roles: dict[str, Column], rows: list[Row], pairs: list[tuple[str, str]]
) -> tuple[list[list[Contact]], list[int]]:
    """Each row's contacts and the columns that they come from. Both are empty without times."""
    source = builder.source
    start = roles.get("start") or roles.get("time")
    if start is None or source.options.format == "edges":
        return [], []
    if builder.format == "edges":
        builder.format = "contacts"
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


def is_slotted(times: list[float]) -> bool:
    """Whether times step by SocioPatterns' slot. Its clock may restart on another day."""
    steps = [later - earlier for earlier, later in pairwise(sorted(set(times)))]
    on_grid = sum(step % SOCIOPATTERNS_SLOT_S == 0 for step in steps)
    return bool(steps) and on_grid >= 0.9 * len(steps)


def _slot(source: Source, times: list[float], line: int) -> float:
    if source.options.slot:
        return source.options.slot / SECOND_US
    distinct = sorted(set(times))
    is_coarser = len(distinct) > 10 and all(
        later - earlier > SOCIOPATTERNS_SLOT_S for earlier, later in pairwise(distinct)
    )
    if source.options.format or (is_slotted(times) and not is_coarser):
        source.note(f"each row is a contact of {SOCIOPATTERNS_SLOT_S}s that ends at its time")
    else:
        cause = (
            "each row has one time, but how long does its contact last? Set `topology.slot`, "
            "or `topology.format: edges` to ignore the times"
        )
        source.defer_doubt(cause, line)
    return SOCIOPATTERNS_SLOT_S


def pair_events(
    source: Source, times: list[float], pairs: list[tuple[str, str]], states: list[str]
) -> list[list[Contact]]:
    """For each up, the contact that it opens. Ups nest, so a link is up while any is open."""
    contacts: list[list[Contact]] = [[] for _ in times]
    opened: dict[frozenset[str], list[int]] = defaultdict(list)
    for index in sorted(range(len(times)), key=times.__getitem__):
        ups = opened[frozenset(pairs[index])]
        if states[index] == "up":
            ups.append(index)
        elif ups:
            up = ups.pop()
            contacts[up].append((times[up], times[index]))
        else:
            source.note("ignored a down with no up before it")
    for ups in opened.values():
        for up in ups:
            contacts[up].append((times[up], math.inf))
            source.note("an up with no down after it stays up")
    return contacts
