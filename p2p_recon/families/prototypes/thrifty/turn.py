"""One input to a `thrifty` peer, and the rows that it sends in answer."""

from collections.abc import Iterator
from typing import Any

from p2p_recon import Messages, Step, in_batches
from p2p_recon.families.prototypes.thrifty.messages import BLOCK, RELAY_BYTES
from p2p_recon.families.prototypes.thrifty.pace import Pace
from p2p_recon.families.prototypes.thrifty.slots import MARKS
from p2p_recon.families.prototypes.thrifty.versions import Block

_BLOCK_OVERHEAD = 16
"""A block has at most this many bytes of framing."""


class Turn:
    """A turn tracks one input to a peer: what it may spend, what changed, and what to send."""

    __slots__ = ("_blocks", "_notes", "_room", "changed", "classes", "pace", "step")

    def __init__(self, step: Step, pace: Pace) -> None:
        self.step, self.pace, self._room = step, pace, pace.room
        self.classes: set[int] = set()
        """These are the classes that the input touched."""
        self.changed: set[int] = set()
        """These are the classes that have a new version."""
        self._notes: dict[tuple[int, int], tuple[int, ...]] = {}
        self._blocks: dict[tuple[int, int], list[tuple[Any, ...]]] = {}

    def has_room_for(self, size: int) -> bool:
        return size + _BLOCK_OVERHEAD <= self._room

    def set_aside(self, size: float) -> None:
        """Reserve bytes under a rate, so as not to announce more than can soon be sent."""
        self._room -= size

    def note(self, neighbour: int, kind: int, label: int, rank: int) -> None:
        row = label, rank // MARKS, rank % MARKS
        if (earlier := self._notes.setdefault((neighbour, kind), row)) is not row:
            self._notes[neighbour, kind] = earlier + row

    def send_block(self, neighbour: int, label: int, block: Block, rank: int) -> None:
        self.send_row(neighbour, BLOCK, (label, rank // MARKS, rank % MARKS, *block))

    def send_row(self, neighbour: int, kind: int, row: tuple[Any, ...]) -> None:
        self._room -= _size_of(row) + _BLOCK_OVERHEAD
        self._blocks.setdefault((neighbour, kind), []).append(row)

    def rows(self) -> Iterator[tuple[int, int, tuple[Any, ...]]]:
        """Give what is queued, as a neighbour, a kind and a row, for it to be sent later."""
        for to, notes in self._notes.items():
            yield from ((*to, notes[start : start + 3]) for start in range(0, len(notes), 3))
        for to, rows in self._blocks.items():
            yield from ((*to, row) for row in rows)

    def end(self) -> None:
        """Send all that is queued, in few messages, with the short ones first."""
        for (neighbour, kind), notes in self._notes.items():
            self.step.send(neighbour, Messages.pack(kind, *notes))
        for (neighbour, kind), rows in self._blocks.items():
            batches = in_batches(rows, _size_of, RELAY_BYTES) if rows[1:] else [rows]
            for batch in batches:
                fields: tuple[Any, ...] = ()
                ids = vectors = 0
                for row in batch:
                    row_ids, row_vector = sizes_of(row)
                    fields, ids, vectors = fields + row, ids + row_ids, vectors + row_vector
                self.step.send(neighbour, Messages.pack(kind, *fields), vectors=vectors, ids=ids)


def sizes_of(row: tuple[Any, ...]) -> tuple[int, int]:
    """Return a row's bytes of ids, and of a vector."""
    if isinstance(row[-2], bytes):
        return len(row[-2]), len(row[-1])
    return len(row[-1]) if isinstance(row[-1], bytes) else 0, 0


def _size_of(row: tuple[Any, ...]) -> int:
    return sum(sizes_of(row))
