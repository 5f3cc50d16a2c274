"""The times of a user's observations: lengths of time, dates or Unix times."""

import re
from collections.abc import Sequence

from p2p_recon.core.units import (
    SECOND_US,
    UNIX_MILLISECONDS_FROM,
    UNIX_SECONDS_FROM,
    parse_date,
    parse_duration,
)
from p2p_recon.data.archives import source_error

_LENGTH = "a length of time"
_LONGEST_US = 10**15
_DATE = re.compile(r"\d{4}[-/]|\d{8}T")
_NUMBER = re.compile(r"\d+(\.\d*)?([eE][-+]?\d\d?)?")
_BARE_DATE = re.compile(r"(3[6-9]|4\d|5[01])\d{3}(\.\d*)?|20[0-3]\d[01]\d[0-3]\d(\d{6})?")
"""Such seconds may be a spreadsheet's days, or a date such as 20260301, in 2000 to 2039."""


def parse_times(texts: Sequence[str], places: Sequence[str]) -> list[int]:
    """Return microseconds from the run's start. With dates, the run starts at the earliest."""
    if not texts:
        return []
    kinds, times_us = zip(*map(_parse_time, texts, places), strict=True)
    for text, place, kind in zip(texts, places, kinds, strict=True):
        if kind != kinds[0]:
            raise source_error(f"the time {text!r} is {kind}, and others {kinds[0]}", place)
    if all(map(_BARE_DATE.fullmatch, texts)):
        advice = "add an s to it, or write dates as 2026-03-01 14:05:00"
        raise source_error(f"the time {texts[0]} could be seconds, or a date; {advice}", places[0])
    start_us = 0 if kinds[0] == _LENGTH else min(times_us)
    if max(times_us) - start_us > _LONGEST_US:
        place = places[times_us.index(max(times_us))]
        raise source_error("is over the limit of 31 years after the earliest time", place)
    return [time_us - start_us for time_us in times_us]


def _parse_time(text: str, place: str) -> tuple[str, int]:
    try:
        if _DATE.match(text):
            seconds, has_zone = parse_date(text)
            return f"a date with {'a' if has_zone else 'no'} zone", round(seconds * SECOND_US)
        if not _NUMBER.fullmatch(text):
            return _LENGTH, parse_duration(text)
        if (number := float(text)) < UNIX_SECONDS_FROM:
            return _LENGTH, parse_duration(f"{text}s")
        if number < UNIX_MILLISECONDS_FROM * 100:
            is_seconds = number < UNIX_MILLISECONDS_FROM
            return "a Unix time", round(number * (SECOND_US if is_seconds else 1000))
    except (ValueError, OverflowError):
        pass
    cause = f"the time {text[:40]!r} must be seconds, or such as 90s or 2026-03-01 14:05:00"
    raise source_error(cause, place)
