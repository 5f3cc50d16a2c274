"""How a Host evaluates its own peers. Clients that hold the same table are marked once."""

import math
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xxhash

from p2p_recon.basics.arrays import Floats
from p2p_recon.engine.seat import Seat
from p2p_recon.engine.specs import HostSpec
from p2p_recon.gossip.peer import Peer
from p2p_recon.prototypes.exam import Exam, Score
from p2p_recon.prototypes.means import Prototypes


class Tally(NamedTuple):
    """One Host's part of one evaluation."""

    time_us: int
    bytes_sent: int
    running: int
    scores: dict[int, Score]
    """Of the running clients that were evaluated."""
    holders: Floats
    """For each field class, those of them that have heard of it."""
    held: Floats
    """For each field class, the sum of their counts."""
    aggregator: Score | None
    seconds: float


class Examiner:
    def __init__(self, spec: HostSpec, seats: dict[int, Seat], exam: Exam) -> None:
        self._exam, self._samples = exam, spec.samples
        self._keeps_means = spec.peers[0].kind.keeps_means
        self._classes = spec.peers[0].setup.classes
        self._clients = {at: seat for at, seat in seats.items() if seat.spec.is_client}
        self._aggregators = [seat for seat in seats.values() if not seat.spec.is_client]
        self._stoppable = [
            seat for seat in self._clients.values() if seat.spec.stops or not seat.spec.is_judged
        ]
        self._times_us = deque(spec.evaluations_us)
        self._tallies: deque[Tally] = deque()

    @property
    def next_us(self) -> float:
        return self._times_us[0] if self._times_us else math.inf

    @property
    def left(self) -> int:
        return len(self._times_us)

    def skip_to(self, left: int) -> None:
        while len(self._times_us) > left:
            self._times_us.popleft()

    def catch_up(self, time_us: int, bytes_sent: int) -> None:
        """Peers change only at events, so an evaluation can wait for the next one."""
        while self.next_us < time_us:
            due_us, started = self._times_us.popleft(), time.monotonic()
            chosen = self._clients.keys() & self._samples[due_us] if self._samples else None
            tables = self._tables(self._clients if chosen is None else chosen)
            self._tallies.append(self._tally(due_us, bytes_sent, tables, started))

    def take_tallies(self) -> list[Tally]:
        """Safe to call while another thread is evaluating."""
        return [self._tallies.popleft() for _ in range(len(self._tallies))]

    def finish(self, end_us: int, bytes_sent: int) -> dict[int, Prototypes]:
        """Evaluate every client, and return their tables."""
        self.catch_up(end_us, bytes_sent)
        started, tables = time.monotonic(), self._tables(self._clients)
        self._tallies.append(self._tally(end_us, bytes_sent, tables, started))
        return tables

    def _tables(self, clients: Iterable[int]) -> dict[int, Prototypes]:
        """Equal tables are one object, here and wherever they are pickled to."""
        distinct: dict[bytes, Prototypes] = {}
        tables = {}
        for address in clients:
            table = self._clients[address].prototypes()
            tables[address] = distinct.setdefault(_digest(table), table)
        return tables

    def _tally(
        self, time_us: int, bytes_sent: int, tables: dict[int, Prototypes], started: float
    ) -> Tally:
        scores, (holders, held) = {}, np.zeros((2, self._classes))
        marked: dict[Prototypes, Score] = {}
        if self._keeps_means:
            self._exam.prepare(dict.fromkeys(tables.values()))
        for address, table in tables.items():
            if (seat := self._clients[address]).is_judged:
                holders[table.classes] += 1
                held[table.classes] += table.counts
                if table not in marked or type(seat.peer).predictor is not Peer.predictor:
                    marked[table] = self._score(seat, table, time_us)
                scores[address] = marked[table]
        aggregator = None
        for seat in self._aggregators:
            aggregator = self._score(seat, seat.prototypes(), time_us) if seat.is_running else None
        running = len(self._clients) - sum(not seat.is_judged for seat in self._stoppable)
        seconds = time.monotonic() - started
        return Tally(time_us, bytes_sent, running, scores, holders, held, aggregator, seconds)

    def _score(self, seat: Seat, table: Prototypes, time_us: int) -> Score:
        marks = self._exam.mark(seat.peer.predictor(table))
        return self._exam.score(marks, time_us, table.classes)._replace(pool=seat.peer._pool_size())


def _digest(table: Prototypes) -> bytes:
    hasher = xxhash.xxh3_128()
    for column in (
        table.classes,
        table.counts,
        table.means,
        *(at.offsets for at in table._residuals),
    ):
        hasher.update(column.tobytes())
    parts = filter(None, (table.contributions, table._by_domain))
    return hasher.digest() + b"".join(map(_digest, parts))
