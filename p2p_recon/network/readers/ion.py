"""ION's contact plans: `a contact START END FROM TO RATE`, and `a range` with its light time."""

import re
from typing import NamedTuple

from p2p_recon.network.readers.builder import Builder
from p2p_recon.network.readers.numbers import to_number
from p2p_recon.network.readers.source import Source, quote
from p2p_recon.network.readers.times import Contact, checked_contact, read_time

_DATE = re.compile(r"(\d{4}/\d+/\d+)-(\d+:\d+:\d+)")
_EXAMPLE = "a contact +0 +600 1 2 125000"


class _Entry(NamedTuple):
    tail: str
    head: str
    span: Contact
    value: float
    """A contact's bytes a second, or a range's seconds."""


def read_ion(source: Source) -> Builder:
    contacts, ranges = _entries(source)
    latencies: dict[tuple[str, str], float] = {}
    for tail, head, _, seconds in ranges:
        if latencies.setdefault((tail, head), seconds) != seconds:
            source.note("a link keeps one latency, so it has the least of its ranges")
        latencies[tail, head] = min(seconds, latencies[tail, head])
    # A range holds both ways, unless the way back has one of its own.
    latencies = {pair[::-1]: seconds for pair, seconds in latencies.items()} | latencies
    arcs = dict.fromkeys((*each, latencies.get(each[:2])) for each in contacts)
    is_mirrored = all((head, tail, *rest) in arcs for tail, head, *rest in arcs)
    builder = Builder(source, "ion")
    for tail, head, span, rate, latency in arcs:
        if not is_mirrored or tail <= head:
            given = {"latency (s)": latency, "bandwidth (B/s)": rate or None}
            spans = [span] if rate else []
            builder.add_edge(tail, head, given, is_one_way=not is_mirrored, contacts=spans)
        if not rate:
            source.note("left out a contact whose rate is 0")
    return builder


def _entries(source: Source) -> tuple[list[_Entry], list[_Entry]]:
    found: dict[str, list[_Entry]] = {"contact": [], "range": []}
    reference, has_date = 0.0, False
    are_dated = set()
    for line, text in source.lines():
        match re.findall(r"[^\s,;]+", text.partition("#")[0].lower()):
            case []:
                pass
            case ["@", time]:
                reference, has_date = _time(source, time, line), bool(_DATE.fullmatch(time))
            case ["a", "contact" | "range" as kind, start, end, tail, head, value, *confidence] if (
                number := to_number(value)
            ) is not None and number >= 0:
                times = []
                for time in (start, end):
                    is_date = bool(_DATE.fullmatch(time))
                    are_dated.add(is_date or has_date)
                    times.append(_time(source, time, line) + (0 if is_date else reference))
                if len(are_dated) > 1:
                    cause = "mixes dates with times such as +600; add `@ DATE` above, for +0"
                    raise source.error(cause, line)
                if confidence and to_number(confidence[0]) != 1:
                    source.note("took a contact to be certain, whatever its confidence")
                span = checked_contact(source, times[0], times[1], line)
                found[kind].append(_Entry(tail, head, span, number))
            case ["a" | "c" | "d", "contact" | "range", *_]:
                cause = f"expected a contact or a range to be added, as in '{_EXAMPLE}'"
                raise source.error(f"{cause} (got {quote(text)})", line)
            case _:
                source.note("ignored a command that is neither a contact nor a range")
    return found["contact"], found["range"]


def _time(source: Source, text: str, line: int) -> float:
    return read_time(source, _DATE.sub(r"\1 \2", text), line)
