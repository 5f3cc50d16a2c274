"""One input to a peer: what it may spend, what has changed, and what is to be sent."""

from typing import Any

from p2p_recon.gossip import wire
from p2p_recon.gossip.peer import Step
from p2p_recon.gossip.thrifty.pace import Pace
from p2p_recon.gossip.thrifty.slots import MARKS
from p2p_recon.gossip.thrifty.version import Block
from p2p_recon.gossip.wire import Kind

_OVERHEAD = 16
"""Bytes round a block, at most."""


class Turn:
    __slots__ = ("_blocks", "_notes", "_room", "changed", "classes", "pace", "step")

    def __init__(self, step: Step, pace: Pace) -> None:
        self.step, self.pace, self._room = step, pace, pace.room
        self.classes: set[int] = set()
        """Those that the input touched."""
        self.changed: set[int] = set()
        """Those with a new version."""
        self._notes: dict[tuple[int, int], tuple[int, ...]] = {}
        self._blocks: dict[tuple[int, int], list[tuple[Any, ...]]] = {}

    def has_room_for(self, size: int) -> bool:
        return size + _OVERHEAD <= self._room

    def set_aside(self, size: float) -> None:
        """Under a rate, so as not to announce more than can soon be sent."""
        self._room -= size

    def note(self, neighbour: int, kind: int, label: int, rank: int) -> None:
        row = label, rank // MARKS, rank % MARKS
        if (earlier := self._notes.setdefault((neighbour, kind), row)) is not row:
            self._notes[neighbour, kind] = earlier + row

    def send_block(self, neighbour: int, label: int, block: Block, rank: int) -> None:
        self._add_row((neighbour, Kind.BLOCK), (label, rank // MARKS, rank % MARKS, *block))

    def send_to_gather(self, neighbour: int, label: int, block: Block) -> None:
        self._add_row((neighbour, Kind.GATHER), (label, *block))

    def _add_row(self, to: tuple[int, int], row: tuple[Any, ...]) -> None:
        self._room -= _size_of(row) + _OVERHEAD
        self._blocks.setdefault(to, []).append(row)

    def end(self) -> None:
        """Send it all, in few messages, with the short ones first."""
        for (neighbour, kind), notes in self._notes.items():
            self.step.send(neighbour, wire.encode(kind, *notes))
        for (neighbour, kind), rows in self._blocks.items():
            batches = wire.in_batches(rows, _size_of, wire.RELAY_BYTES) if rows[1:] else [rows]
            for batch in batches:
                fields: tuple[Any, ...] = ()
                ids = vectors = 0
                for row in batch:
                    fields, ids, vectors = fields + row, ids + len(row[-2]), vectors + len(row[-1])
                self.step.send(neighbour, wire.encode(kind, *fields), vectors=vectors, ids=ids)


def _size_of(row: tuple[Any, ...]) -> int:
    return len(row[-2]) + len(row[-1])
