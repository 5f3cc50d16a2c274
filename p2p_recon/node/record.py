"""A node's record of its inputs and outputs, its replay, and the contacts in it."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import xxhash

from p2p_recon.core.errors import InputError
from p2p_recon.core.files import write_text
from p2p_recon.core.on_device import OnDevice
from p2p_recon.core.units import SECOND_US
from p2p_recon.node.device import Device, LinkDown, LinkUp, Memory, Outputs, unpack_input
from p2p_recon.node.folder import Database

START, RESTORE, INPUT = "start", "restore", "input"
"""A start holds the device's memory. So does a restore, which undoes a command that failed."""
_SQLITE = b"SQLite format 3\0"


class Replay(NamedTuple):
    """This says what came of replaying a record, which stops at the first difference."""

    inputs: int
    outputs: int
    counts: dict[str, int]
    """The node had these examples of each label in the end."""
    difference: str | None
    """This describes the first output that is not the recorded one, if there is any."""


def _described(outputs: Outputs) -> list[str]:
    lines = [
        f"{len(frame)} bytes to {neighbour} with the hash {xxhash.xxh3_64_hexdigest(frame)}"
        for neighbour, frame in outputs.frames
    ]
    lines += [f"the timer {tag} for {due_us} µs" for due_us, tag in outputs.timers]
    if outputs.is_unsound:
        lines.append("a refusal of the message")
    if outputs.error:
        lines.append(f"the exception {type(outputs.error).__name__}")
    return lines


class Record(Database):
    kind, tables = "record", ("events (kind TEXT, content BLOB, outputs BLOB)",)

    @classmethod
    def of_node(cls, path: Path, identity: int, settings: Mapping[str, Any]) -> "Record":
        record = cls(path, {"identity": identity, "settings": dict(settings)})
        if record.identity != identity:
            record.close()
            raise InputError(f"{path}: is the record of another node")
        record._sqlite.execute("PRAGMA synchronous = OFF")  # It still outlasts `kill -9`.
        return record

    def add(self, kind: str, content: bytes, outputs: Outputs | None = None) -> None:
        with self.writing() as sqlite:
            row = kind, content, msgpack.packb(_described(outputs or Outputs()))
            sqlite.execute("INSERT INTO events VALUES (?, ?, ?)", row)

    def events(self) -> Iterator[tuple[str, bytes, list[str]]]:
        """Read a row at a time, so that a node which is still recording never has to wait."""
        (last,) = self._sqlite.execute("SELECT max(rowid) FROM events").fetchone()
        for row in range(1, (last or 0) + 1):
            found = self._sqlite.execute("SELECT * FROM events WHERE rowid = ?", [row])
            ((kind, content, outputs),) = found.fetchall()
            yield kind, content, msgpack.unpackb(outputs)


def replay(path: Path, method: OnDevice) -> Replay:
    with closing(Record(path)) as record, record.reading():
        record.check_settings(method.settings)
        device, inputs, outputs = Device(method, record.identity, Memory(None, [])), 0, 0
        for kind, content, recorded in record.events():
            if kind != INPUT:
                device = Device(method, record.identity, Memory(*msgpack.unpackb(content)))
                continue
            time_us, given = unpack_input(content)
            made, inputs = device.handle(time_us, given), inputs + 1
            place = f"input {inputs} ({type(given).__name__} at {time_us} µs)"
            if made.error:
                logging.getLogger(__package__).error("%s failed", place, exc_info=made.error)
            for old, new in zip_longest(recorded, _described(made), fillvalue="nothing"):
                if old != new:
                    difference = f"{place} gave {old}, and now gives {new}"
                    return Replay(inputs, outputs, device.counts(), difference)
                outputs += 1
        return Replay(inputs, outputs, device.counts(), None)


def _contacts_in(path: Path) -> Iterator[tuple[int, int, int, int]]:
    """Give each contact's start, end and nodes. A crash ends it at the last input before."""
    with closing(Record(path)) as record, record.reading():
        starts_us: dict[int, int] = {}
        time_us = 0

        def ended(neighbours: Iterable[int]) -> Iterator[tuple[int, int, int, int]]:
            for other in starts_us.keys() & neighbours:
                pair = min(record.identity, other), max(record.identity, other)
                yield starts_us.pop(other), time_us + 1, *pair

        for kind, content, _ in record.events():
            if kind == START:
                yield from ended(starts_us)
            elif kind == INPUT:
                time_us, given = unpack_input(content)
                if isinstance(given, LinkUp):
                    starts_us[given.neighbour] = time_us
                elif isinstance(given, LinkDown):
                    yield from ended([given.neighbour])
        yield from ended(starts_us)


def write_contacts(records: Iterable[Path], path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_SQLITE)) == _SQLITE:
                cause = "is a record or another database, which the contacts would overwrite"
                raise InputError(f"{path}: {cause}; name a CSV file")
    contacts = sorted(contact for record in records for contact in _contacts_in(record))
    if not contacts:
        raise InputError("the records hold no contact")
    lines, first_us = ["source,target,start,end"], contacts[0][0]
    for *times_us, source, target in contacts:
        start, end = ((time_us - first_us) / SECOND_US for time_us in times_us)
        lines.append(f"{source},{target},{start:.6f},{end:.6f}")
    write_text(path, "\n".join(lines) + "\n")
