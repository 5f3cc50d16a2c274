"""Where packets have a cost, `thrifty` holds its news briefly and sends it together.

News of a class waits for a share of that class's age. So a new class spreads at once, and later
growth, which matters less, shares its packets. What is overtaken while it waits is never sent.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from p2p_recon import Messages, PeerSetup, Saved, Stateful, Step, in_batches
from p2p_recon.families.prototypes.thrifty.messages import (
    BLOCK,
    BUNDLE,
    EVERYONE,
    HAVE,
    RANK_KINDS,
    RELAY_BYTES,
)
from p2p_recon.families.prototypes.thrifty.turn import Turn, sizes_of

HELD = 1
"""This is the tag of the timer for what is held."""
MOST_HELD_BEATS = 20
"""Without this limit, repairing a loss late in a long run would take hours."""
_FRAMING = 6
"""A row takes at most about this many bytes beside its block."""

Row: TypeAlias = tuple[int | bytes, ...]
IsNeeded: TypeAlias = Callable[[int, int, tuple[Any, ...]], bool]


class Outbox(Stateful):
    _held: Saved[dict[int, list[tuple[int, int, Row]]]]
    """This holds each row's neighbour and kind, under that neighbour or else under everyone."""
    _due_us: Saved[dict[int, int]]
    _heard_us: Saved[dict[int, int]]
    """Each class's age counts from this time, which at first is when it was heard of."""
    met_us: Saved[int]
    """The latest contact began at this time. No age counts from earlier, as it may soon end."""
    _next_beat_us: Saved[int]

    def __init__(self, setup: PeerSetup, share: float, end_us: int) -> None:
        self._packets, self._share = setup.packets, share
        self.is_broadcast = setup.packets.broadcast
        packet_bytes = setup.packets.mtu or RELAY_BYTES + setup.packets.header
        self._most_bytes = int(setup.packets.room(packet_bytes))
        self._longest_us = MOST_HELD_BEATS * setup.every_us
        self._end_us = end_us
        self._held, self._due_us, self._heard_us = {}, {}, {}
        self.met_us = self._next_beat_us = 0

    @property
    def size(self) -> int:
        """Return about how many bytes are held, with their headers."""
        held = self._held.values()
        return sum(self._packets.cost(sum(_size_of(row) for *_, row in rows)) for rows in held)

    def hold_us(self, step: Step, label: int) -> int:
        if step.now_us >= self._end_us:
            return 0  # The missions are over, so no company is coming.
        since_us = max(self._heard_us.setdefault(label, step.now_us), self.met_us)
        return min(round(self._share * (step.now_us - since_us)), self._longest_us)

    def allows_a_beat(self, step: Step) -> bool:
        return step.now_us >= self._next_beat_us

    def hurry(self, step: Step, label: int) -> None:
        """Halve the wait of a class that needs asking again, or heavy loss would take hours."""
        if self._share:
            self._heard_us[label] = step.now_us - round(self.hold_us(step, label) / self._share / 2)

    def await_answers(self, step: Step, labels: Iterable[int]) -> None:
        """Skip some beats, so that no reminder goes out while its answer is only being held."""
        longest_us = max((self.hold_us(step, label) for label in labels), default=0)
        self._next_beat_us = step.now_us + 2 * longest_us

    def forget(self, neighbour: int) -> None:
        for rows in self._held.values():
            rows[:] = [each for each in rows if each[0] != neighbour]

    def hold(self, turn: Turn, is_needed: IsNeeded) -> None:
        step, before = turn.step, dict(self._due_us)
        for neighbour, kind, row in turn.rows():
            to = EVERYONE if self.is_broadcast else neighbour
            self._held.setdefault(to, []).append((neighbour, kind, row))
            due_us = step.now_us + self.hold_us(step, row[0])
            self._due_us[to] = min(due_us, self._due_us.get(to, due_us))
        self.send_due(step, is_needed)
        for due_us in {due for to, due in self._due_us.items() if due != before.get(to)}:
            step.set_timer(due_us, HELD)

    def send_due(self, step: Step, is_needed: IsNeeded) -> None:
        for to in [to for to, due_us in self._due_us.items() if due_us <= step.now_us]:
            del self._due_us[to]
            rows: dict[tuple[int, int, object], Row] = {}
            for neighbour, kind, row in self._held.pop(to):
                if is_needed(neighbour, kind, row):
                    is_for_all = not self.is_broadcast or kind in (HAVE, BLOCK)
                    # Of a class's ranks, only the latest is worth telling.
                    name = row[0] if kind in RANK_KINDS else row
                    rows[EVERYONE if is_for_all else neighbour, kind, name] = row
            for batch in in_batches(rows.items(), lambda item: _size_of(item[1]), self._most_bytes):
                self._send(step, to, batch)

    def _send(self, step: Step, to: int, rows: list[tuple[tuple[int, int, object], Row]]) -> None:
        parts: dict[tuple[int, int], Row] = {}
        vectors = ids = 0
        for (reader, kind, _), row in rows:
            parts[reader, kind] = parts.get((reader, kind), ()) + row
            row_ids, row_vector = sizes_of(row)
            vectors, ids = vectors + row_vector, ids + row_ids
        fields: list[Any] = []
        for (reader, kind), values in parts.items():
            fields += reader, Messages.pack(kind, *values)
        if len(parts) == 1 and fields[0] != EVERYONE:
            to = fields[0]  # The link tries a message for one neighbour again if it is lost.
        payload = fields[1] if len(parts) == 1 else Messages.pack(BUNDLE, *fields)
        if to == EVERYONE:
            step.broadcast(payload, vectors=vectors, ids=ids)
        else:
            step.send(to, payload, vectors=vectors, ids=ids)


def _size_of(row: Row) -> int:
    return _FRAMING + sum(sizes_of(row))
