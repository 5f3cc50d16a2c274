"""This module reads ION's contact plans, by the rules of its manual page ionrc(5)."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from p2p_recon.core.cell_text import to_number
from p2p_recon.network.readers.graph_file import GraphFile
from p2p_recon.network.readers.text_file import Contact, quote

_DATE = re.compile(r"(\d{4}/\d+/\d+)-(\d+:\d+:\d+)")
_EXAMPLE = "a contact +0 +600 1 2 125000"


class Entry(NamedTuple):
    tail: str
    head: str
    span: Contact
    value: float
    """A contact's value is in bytes per second, and a range's in seconds."""


class ContactPlan(NamedTuple):
    contacts: list[Entry]
    ranges: list[Entry]
    registered: list[str]
    """The plan names these nodes, whether or not they have a contact."""


def read_ion(file: GraphFile) -> None:
    add_links(file, read_plan(file))


def read_plan(file: GraphFile) -> ContactPlan:
    """Read `a contact START END FROM TO RATE`, and `a range` with its light time."""
    plan = ContactPlan([], [], [])
    reference, has_date = 0.0, False
    are_dated = set()
    for line, text in file.lines():
        match re.findall(r"[^\s,;]+", text.partition("#")[0].lower()):
            case []:
                pass
            case ["@", time] if time.startswith("+"):
                reference += _time(file, time, line)
            case ["@", time]:
                reference, has_date = _time(file, time, line), bool(_DATE.fullmatch(time))
            case ["a", "contact", "-1", _, tail, head, *_] if tail == head:
                plan.registered.append(tail)
            case ["a", "contact", _, "0", tail, head, *_]:
                file.note(f"left out the hypothetical contact from {tail} to {head}, line {line}")
            case ["a", "contact" | "range" as kind, start, end, tail, head, value, *confidence] if (
                number := to_number(value)
            ) is not None and number >= 0:
                times = []
                for time in (start, end):
                    is_date = bool(_DATE.fullmatch(time))
                    are_dated.add(is_date or has_date)
                    times.append(_time(file, time, line) + (0 if is_date else reference))
                if len(are_dated) > 1:
                    cause = "mixes dates with times such as +600; add `@ DATE` above, for +0"
                    raise file.error(cause, line)
                if confidence and to_number(confidence[0]) != 1:
                    file.note("took a contact to be certain, whatever its confidence")
                entry = Entry(tail, head, file.checked_contact(times[0], times[1], line), number)
                (plan.contacts if kind == "contact" else plan.ranges).append(entry)
            case ["a" | "c" | "d", "contact" | "range", *_] | ["@", *_]:
                cause = f"expected a contact or a range to be added, as in '{_EXAMPLE}'"
                raise file.error(f"{cause} (got {quote(text)})", line)
            case _:
                file.note("ignored a command that is neither a contact nor a range")
    return plan


def _time(file: GraphFile, text: str, line: int) -> float:
    return file.time(_DATE.sub(r"\1 \2", text), line)


def add_links(file: GraphFile, plan: ContactPlan) -> None:
    """Add the plan's edges, which go both ways if every one has an equal one back."""
    arcs = dict.fromkeys(_with_latencies(file, plan))
    is_mirrored = all((head, tail, *rest) in arcs for tail, head, *rest in arcs)
    for node in plan.registered:
        file.add_node(node)
    for tail, head, span, rate, latency in arcs:
        if not is_mirrored or tail <= head:
            given = {"latency (s)": latency, "bandwidth (B/s)": rate or None}
            spans = [span] if rate else []
            file.add_edge(tail, head, given, is_one_way=not is_mirrored, contacts=spans)
        if not rate:
            file.note("left out a contact whose rate is 0")


def _with_latencies(
    file: GraphFile, plan: ContactPlan
) -> Iterator[tuple[str, str, Contact, float, float | None]]:
    """Cut each contact where its range changes, and give each piece its latency."""
    ranges: defaultdict[tuple[str, str], list[tuple[Contact, tuple[bool, float]]]]
    ranges = defaultdict(list)
    for tail, head, span, seconds in plan.ranges:
        ranges[tail, head].append((span, (False, seconds)))
        # Only a range from the lower number implies the way back, and a stated one comes first.
        if (to_number(tail) or 0) <= (to_number(head) or 0):
            ranges[head, tail].append((span, (True, seconds)))
    for tail, head, span, rate in plan.contacts:
        for piece, covering in file.pieces(span, ranges[tail, head]):
            if plan.ranges and not covering and tail != head:
                file.note("no range covers some or all of a contact, so network.latency holds")
            yield tail, head, piece, rate, min(covering)[1] if covering else None
