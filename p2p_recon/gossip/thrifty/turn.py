"""One input to a peer: what it may spend, what has changed, and what is to be sent."""

from collections import defaultdict
from typing import Any

from p2p_recon.gossip import wire
from p2p_recon.gossip.peer import Step
from p2p_recon.gossip.thrifty.holding import Block
from p2p_recon.gossip.thrifty.pace import Pace
from p2p_recon.gossip.thrifty.slots import MARKS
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
        self._notes: defaultdict[tuple[int, Kind], list[int]] = defaultdict(list)
        self._blocks: defaultdict[tuple[int, Kind], list[tuple[Any, ...]]] = defaultdict(list)

    def has_room_for(self, size: int) -> bool:
        return size + _OVERHEAD <= self._room

    def set_aside(self, size: float) -> None:
        """Under a rate, so as not to announce more than can soon be sent."""
        if self.pace.is_refilled:
            self._room -= size

    def note(self, neighbour: int, kind: Kind, label: int, rank: int) -> None:
        self._notes[neighbour, kind] += label, *divmod(rank, MARKS)

    def send_block(self, neighbour: int, label: int, block: Block, rank: int) -> None:
        self._room -= block.size + _OVERHEAD
        self._blocks[neighbour, Kind.BLOCK].append((label, *divmod(rank, MARKS), *block))

    def send_to_gather(self, neighbour: int, label: int, block: Block) -> None:
        self._room -= block.size + _OVERHEAD
        self._blocks[neighbour, Kind.GATHER].append((label, *block))

    def end(self) -> None:
        """Send it all, in few messages, with the short ones first."""
        for (neighbour, kind), fields in self._notes.items():
            self.step.send(neighbour, wire.encode(kind, *fields))
        for (neighbour, kind), rows in self._blocks.items():
            for batch in wire.in_batches(rows, _size_of, wire.RELAY_BYTES):
                self.step.send(
                    neighbour,
                    wire.encode(kind, *(field for row in batch for field in row)),
                    vectors=sum(len(row[-1]) for row in batch),
                    ids=sum(len(row[-2]) for row in batch),
                )


def _size_of(row: tuple[Any, ...]) -> int:
    return len(row[-2]) + len(row[-1])
