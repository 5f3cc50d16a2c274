"""The times of contacts, in seconds."""

import math
import re
from contextlib import suppress
from functools import cache

from p2p_recon.core.units import (
    SECOND_US,
    UNIX_MILLISECONDS_FROM,
    UNIX_SECONDS_FROM,
    parse_date,
    parse_duration,
)
from p2p_recon.network.readers.numbers import to_number
from p2p_recon.network.readers.source import Source, quote

Contact = tuple[float, float]
"""Its start and its end. Either is infinite if the file leaves it open."""
ALWAYS: Contact = (-math.inf, math.inf)
_LARGEST = 1e19
_LONGEST_S = 1e9


def read_time(source: Source, value: object, line: int | None, unit: str = "") -> float:
    """A number in `unit`, a duration such as 90s, or an ISO date."""
    if (number := to_number(value)) is not None and abs(number) < _LARGEST:
        if not unit:
            source.used_keys.add("time_unit")
        unit = unit or source.options.time_unit or ""
        unit = unit or ("ms" if number >= UNIX_MILLISECONDS_FROM else "s")
        return number * _microseconds_in(unit) / SECOND_US
    with suppress(ValueError):
        return parse_duration(value) / SECOND_US
    with suppress(ValueError):
        return parse_date(str(value))[0]
    cause = f"expected a time such as 90, 1.5min or 2024-05-31 14:00:00 (got {quote(value)})"
    raise source.error(cause, line)


@cache
def _microseconds_in(unit: str) -> int:
    return parse_duration(f"1{unit}")


def read_contact(source: Source, start: object, end: object, line: int | None) -> Contact:
    """A side that is missing or infinite is open."""
    first, last = (
        side if _is_open(value) else read_time(source, value, line)
        for value, side in zip((start, end), ALWAYS, strict=True)
    )
    return checked_contact(source, first, last, line)


def bracketed_times(text: str) -> list[list[str]]:
    """Of Gephi's `<[0, 60]; [90, 120)>`: what each pair of brackets holds."""
    groups = re.findall(r"[\[(]([^\[\]()]*)[\])]", text)
    return [[time.strip(' "') for time in group.split(",")] for group in groups]


def _is_open(value: object) -> bool:
    return value is None or str(value).lower().lstrip("+-") in ("", "inf", "infinity")


def checked_contact(source: Source, start: float, end: float, line: int | None) -> Contact:
    if end < start:
        raise source.error(
            f"a contact ends at {end:.15g}s, before its start at {start:.15g}s", line
        )
    return start, end


def find_origin(source: Source, contacts: list[Contact]) -> float:
    """The time that becomes 0: the first, if times are negative or from the calendar."""
    times = [time for contact in contacts for time in contact if math.isfinite(time)]
    origin = min(times, default=0.0)
    if 0 <= origin < UNIX_SECONDS_FROM:
        origin = 0.0
    else:
        source.note(f"shifted times by {-origin:+,.15g}s, so that the first is 0")
    if max(times, default=0.0) - origin > _LONGEST_S:
        raise source.error("its times span over 31 years; if not seconds, set `topology.time_unit`")
    return origin


def from_origin(contact: Contact, origin: float) -> tuple[float, float | None]:
    start, end = (round(time - origin, 6) for time in contact)
    return max(start, 0.0), end if math.isfinite(end) else None
