"""This module decodes a topology file, collects what is said about it, and reads its times."""

import gzip
import io
import math
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np

from p2p_recon.core.cells import to_number
from p2p_recon.core.errors import InputError
from p2p_recon.core.files import read_bytes, text_of
from p2p_recon.core.units import (
    SECOND_US,
    UNIX_MILLISECONDS_FROM,
    UNIX_SECONDS_FROM,
    parse_date,
    parse_duration,
)
from p2p_recon.scenario.topology import FileOptions

MAX_BYTES = 64_000_000
MAX_NODES = 1_000_000
MAX_ROWS = 2_000_000
MAX_LINE, MAX_WORDS = 1_000_000, 12_000_000
IF_EDGES = "If each row is one edge, set `topology.format: edges`"
_KEY = "topology.file"
_GZIP_MARK = b"\x1f\x8b"
# Joined files leave byte-order marks, DOS an end mark, and Markdown its fences.
_WRAPPING = re.compile(r"(?m)\ufeff|\x1a|^```\w*$")
_XML_ENCODING = re.compile(rb"""(?i)\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")
_BINARY = re.compile(r"[\x00-\x08\x0e-\x1b]")

Contact = tuple[float, float]
"""A contact is a start and an end in seconds. Either is infinite if the file leaves it open."""
ALWAYS: Contact = (-math.inf, math.inf)
T = TypeVar("T")
_LARGEST = 1e19
_LONGEST_S = 1e9


class Source:
    """A source holds one file's text and options, and the errors and notes about it."""

    def __init__(self, path: Path, options: FileOptions) -> None:
        self.path = path
        self.options = options
        self.deferred_error: InputError | None = None
        self.lacks_slot = False
        self.used_keys = {"format", "encoding"}
        """A reader has used these options. Any other that is set gets a note."""
        self._notes: Counter[str] = Counter()
        self.raw = self._unpack(read_bytes(path, max_bytes=MAX_BYTES, key=_KEY))
        self.text = self._plain(self._decode())

    def error(self, cause: str, line: int | None = None) -> InputError:
        where = f"{self.path}, line {line}" if line else self.path
        return InputError(f"{where}: {cause}", key=_KEY)

    def check_limit(self, count: int, limit: int, what: str, line: int | None = None) -> None:
        if count > limit:
            raise self.error(f"over the limit of {limit:,} {what}", line)

    def defer_error(self, cause: str, line: int | None = None) -> None:
        """Keep the first error that leaves the counts valid, to be raised when a run starts."""
        self.deferred_error = self.deferred_error or self.error(cause, line)

    def note(self, decision: str) -> None:
        self._notes[decision] += 1

    @property
    def notes(self) -> list[str]:
        notes = [f"{note} ({n:,} times)" if n > 1 else note for note, n in self._notes.items()]
        return notes + [
            f"`topology.{key}` makes no difference to this file"
            for name, field in FileOptions.model_fields.items()
            if getattr(self.options, name) is not None
            and (key := field.alias or name) not in self.used_keys
        ]

    def lines(self) -> list[tuple[int, str]]:
        """Return the lines that hold anything, with their numbers."""
        self.check_limit(self.text.count("\n"), MAX_ROWS, "lines")
        lines = self.text.split("\n")
        self.check_limit(max(map(len, lines)), MAX_LINE, "characters on a line")
        return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]

    def check_words(self) -> None:
        """Refuse too many words at once, since counting is far quicker than parsing."""
        is_gap = np.frombuffer(self.text.encode(), np.uint8) <= ord(" ")
        self.check_limit(int((is_gap[:-1] > is_gap[1:]).sum()), MAX_WORDS, "words")

    def _unpack(self, raw: bytes) -> bytes:
        if not raw.startswith(_GZIP_MARK):
            return raw
        try:
            raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(MAX_BYTES + 1)
        except (OSError, EOFError, zlib.error):
            raise self.error("the gzip data is damaged or cut short") from None
        self.check_limit(len(raw), MAX_BYTES, "bytes once unpacked")
        return raw

    def _decode(self) -> str:
        try:
            return self._decode_as(self.options.encoding or "UTF-8")
        except InputError:
            # An editor that saves XML as UTF-8 leaves its declaration, so that comes second.
            if not self.options.encoding and (declared := _XML_ENCODING.match(self.raw)):
                with suppress(LookupError):
                    return self._decode_as(declared[1].decode())
            raise

    def _decode_as(self, encoding: str) -> str:
        return text_of(
            self.raw, self.path, key=_KEY, encoding=encoding, encoding_key="topology.encoding"
        )

    def _plain(self, text: str) -> str:
        text = _WRAPPING.sub("", text)
        if match := _BINARY.search(text):
            cause = "not plain text; unpack an archive, or save a spreadsheet as CSV"
            raise self.error(cause, text.count("\n", 0, match.start()) + 1)
        return unicodedata.normalize("NFC", text)


def quote(text: object) -> str:
    """Quote a piece of a file, cut short enough for a message."""
    return repr(str(text)[:60])


def read_time(source: Source, value: object, line: int | None, unit: str = "") -> float:
    """Convert a number in `unit`, a duration such as 90s, or an ISO date to seconds."""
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
    """Read a start and an end. One that is missing or infinite is left open."""
    first, last = (
        side if _is_open(value) else read_time(source, value, line)
        for value, side in zip((start, end), ALWAYS, strict=True)
    )
    return checked_contact(source, first, last, line)


def bracketed_times(text: str) -> list[list[str]]:
    """Return the times in each pair of brackets of Gephi's `<[0, 60]; [90, 120)>`."""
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


def shared_times(source: Source, some: list[Contact], others: list[Contact]) -> list[Contact]:
    source.check_limit(len(some) * len(others), MAX_ROWS, "pairs of spells on an edge and its node")
    spans = ((max(a[0], b[0]), min(a[1], b[1])) for a in some for b in others)
    return [(start, end) for start, end in spans if start <= end]


def pieces(
    source: Source, contact: Contact, values: list[tuple[Contact, T]]
) -> Iterator[tuple[Contact, list[T]]]:
    """Cut a contact where a value begins or ends, and give the values that hold in each piece."""
    start, end = contact
    near = [(span, value) for span, value in values if span[0] <= end and start <= span[1]]
    cuts = sorted({time for span, _ in near for time in span if start < time < end})
    source.check_limit(len(cuts) * len(near), 10 * MAX_ROWS, "pairs of values in one contact")
    for first, last in pairwise([start, *cuts, end]):
        yield (first, last), [value for span, value in near if span[0] <= first <= last <= span[1]]


def find_origin(source: Source, contacts: list[Contact]) -> float:
    """Return the time that becomes 0, which is the first if times are negative or are dates."""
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
