"""What `naive`, `average` and `push-sum` share: rows of a table, swapped on each beat, with no ids.

With no budget and no growth, a message holds the whole table. Otherwise it holds the rows that are
most news to that neighbour: classes that it may lack, then those whose weight has grown most.

On each beat a client sends its whole table to one random neighbour, who takes it as new examples.
Every echo is counted again, so counts grow exponentially, the first examples drown out all later
ones, and the fleet never falls silent.

A class's age is the examples that it has learned from along its longest history: a mission adds to
it, and a merge keeps the greater. So counts don't explode, but an example's weight in a mean
depends on the routes that it took, and one that two clients saw is learned twice.

Invariant: the fleet's weights add up to the examples observed, and its weighted means to their sum.
So every mean tends to the pooled one, unless a message is lost or repeated, or an example reshared.
"""

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.codec import codec_of
from p2p_recon.core.peer import BeatUse, Mission, Peer, PeerSetup, State, Step
from p2p_recon.core.prototypes import MAX_COUNT, Prototypes
from p2p_recon.protocols import wire
from p2p_recon.protocols.pacing import Beat, Selection, can_ever_send
from p2p_recon.protocols.wire import Kind, fields
from p2p_recon.scenario.schema import Gossip

_ROW_OVERHEAD, _TABLE_OVERHEAD = 12, 16
_HALF_SPENT_BEATS = 60
"""A total is half spent after so many beats, two thirds after twice as many, and so on."""


class TablePeer(Peer):
    needs_two_way_links = False

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.codec = setup.codec
        self.means = np.zeros((setup.classes, setup.dimension))
        self.weights = np.zeros(setup.classes)
        self._selection = Selection(setup, usual_fanout=1)
        self._told: dict[int, Floats] = {}
        """By neighbour and class: the weight that it is known to have, and when we last sent it."""
        self._beat = Beat(setup)

    @classmethod
    def _beat_use(cls, gossip: Gossip) -> BeatUse:
        return "always"

    def give(self, classes: Integers) -> bytes:
        """The message that carries these rows."""
        rows = Prototypes(classes, self.means[classes], self.weights[classes].astype(np.int64))
        return wire.encode(Kind.TABLE, wire.pack_table(rows, self.codec))

    def read(self, message: tuple[Any, ...]) -> Prototypes:
        match message:
            case (Kind.TABLE, table):
                return wire.unpack_table(table, self.codec)
        raise wire.WireError("not a table")

    @abstractmethod
    def merge(self, rows: Prototypes) -> None:
        """Take in a neighbour's rows."""

    def learn(self, mission: Mission) -> None:
        self.absorb(Prototypes.of_examples(mission.classes, mission.embeddings))

    def absorb(self, rows: Prototypes) -> None:
        """Add the weights, and move each mean by the new weight's share."""
        totals, old = self.weights[rows.classes] + rows.counts, self.means[rows.classes]
        self.means[rows.classes] = old + (rows.counts / totals)[:, None] * (rows.means - old)
        self.weights[rows.classes] = np.minimum(totals, MAX_COUNT)

    def on_link_up(self, step: Step, neighbour: int) -> None:
        self._told.pop(neighbour, None)  # It may have lost its memory meanwhile.
        self._keep_talking(step)

    def on_mission(self, step: Step, mission: Mission) -> None:
        self.learn(mission)
        self._keep_talking(step)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        message = wire.decode(payload)
        if message != (Kind.PULL,):
            rows = self.read(message)
            step.count_duplicate(self._count_held(rows) * self.codec.size)
            self.merge(rows)
            weights = self._told_to(sender)[0]
            weights[rows.classes] = np.maximum(weights[rows.classes], rows.counts)
        elif sender in step.links and not step.is_sending(sender):
            self._send_rows(step, sender)
        self._keep_talking(step)

    def is_sound(self, payload: bytes) -> bool:
        table = wire.table(self.setup.classes, self.codec)
        return wire.is_message(payload, {Kind.TABLE: fields(table), Kind.PULL: fields()})

    def on_timer(self, step: Step, tag: int) -> None:
        self._beat.fired()
        free = [other for other in step.links if not step.is_sending(other)]
        if not self._selection.pulls:
            free = [other for other in free if len(self._news_for(other))]
        for other in self._selection.pick(free):
            if self._selection.pushes:
                self._send_rows(step, other)
            if self._selection.pulls:
                step.send(other, wire.encode(Kind.PULL))
        self._keep_talking(step)

    def _count_held(self, rows: Prototypes) -> int:
        """With no ids, a duplicate is a mean that we hold already, as nearly as the codec tells."""
        gaps = np.abs(self.means[rows.classes] - rows.means).max(axis=1)
        return int((gaps <= self.codec.precision * np.ptp(rows.means, axis=1)).sum())

    def _send_rows(self, step: Step, neighbour: int) -> None:
        classes = self._news_for(neighbour)
        told = self._told_to(neighbour)
        if len(classes) > (most := self._rows_affordable(step)):
            staleness = told[1, classes], told[0, classes] / self.weights[classes]
            classes = np.sort(classes[np.lexsort(staleness)[: int(most)]])
        if len(classes):
            step.send(neighbour, self.give(classes), vectors=len(classes) * self.codec.size)
            told[0, classes], told[1, classes] = self.weights[classes], step.now_us

    def _told_to(self, neighbour: int) -> Floats:
        if neighbour not in self._told:
            self._told[neighbour] = np.zeros((2, self.setup.classes))
        return self._told[neighbour]

    def _news_for(self, neighbour: int) -> Integers:
        if self.setup.growth == "auto" or neighbour not in self._told:
            return np.flatnonzero(self.weights)
        return np.flatnonzero(self.weights > self._told[neighbour][0] * (1 + self.setup.growth))

    def _rows_affordable(self, step: Step) -> float:
        budget, room = self.setup.budget, step.budget_left
        if budget is None:
            return math.inf
        if not budget.is_rate and self.setup.growth == "auto":
            if span_us := self.setup._paced_over_us:
                # Early bytes lower the regret for longer, so half go in the first quarter.
                room -= budget.amount * max(0, 1 - math.sqrt(step.now_us / span_us))
            else:
                beats = step.now_us / self.setup.every_us
                room -= budget.amount * _HALF_SPENT_BEATS / (_HALF_SPENT_BEATS + beats)
        return max(0, (room - _TABLE_OVERHEAD) // (self.codec.size + _ROW_OVERHEAD))

    def _keep_talking(self, step: Step) -> None:
        if self._beat.is_set or not step.links:
            return
        if self._selection.pulls:
            has_work = can_ever_send(self.setup, step, _TABLE_OVERHEAD)
        else:
            least = self.codec.size + _ROW_OVERHEAD + _TABLE_OVERHEAD
            has_news = any(len(self._news_for(other)) for other in step.links)
            has_work = has_news and can_ever_send(self.setup, step, least)
        if has_work:
            self._beat.request(step)

    def prototypes(self) -> Prototypes:
        classes = np.flatnonzero(self.weights)
        counts = np.rint(self.weights[classes]).clip(1).astype(np.int64)
        return Prototypes(classes, self.means[classes], counts)

    def state(self) -> State:
        return {
            "table": [self.means.tobytes(), self.weights.tobytes()],
            "told": [[other, told.tobytes()] for other, told in self._told.items()],
            "draws": self._selection.rng.draws,
            "beat": self._beat.is_set,
        }

    def restore(self, state: State) -> None:
        means, self.weights[:] = map(np.frombuffer, state["table"])
        self.means[:] = means.reshape(self.means.shape)
        self._told = {at: np.frombuffer(told).reshape(2, -1).copy() for at, told in state["told"]}
        self._selection.rng.draws = state["draws"]
        self._beat.is_set = state["beat"]


class NaivePeer(TablePeer):
    def merge(self, rows: Prototypes) -> None:
        self.absorb(rows)


class AveragePeer(TablePeer):
    def merge(self, rows: Prototypes) -> None:
        ages = np.maximum(self.weights[rows.classes], rows.counts)
        self.absorb(rows)
        self.weights[rows.classes] = ages


_LEAST_WEIGHT = 1e-30
"""A client that is never answered would halve its weight to zero, and forget the class."""


class PushSumPeer(TablePeer):
    def give(self, classes: Integers) -> bytes:
        halves = np.maximum(self.weights[classes] / 2, _LEAST_WEIGHT).astype("<f4")
        self.weights[classes] = np.maximum(self.weights[classes] - halves, _LEAST_WEIGHT)
        means = self.codec.encode(self.means[classes])
        return wire.encode(Kind.SHARES, classes.tolist(), halves.tobytes(), means)

    def read(self, message: tuple[Any, ...]) -> Prototypes:
        match message:
            case (Kind.SHARES, classes, weights, means):
                shares: Any = np.frombuffer(weights, dtype="<f4")
                return Prototypes(np.array(classes, np.int64), self.codec.decode(means), shares)
        raise wire.WireError("not a message of the push-sum protocol")

    def is_sound(self, payload: bytes) -> bool:
        def are_shares(given: tuple[Any, ...]) -> bool:
            if len(given) != 3 or not wire.rising_labels(self.setup.classes)(given[0]):
                return False
            classes, weights, means = given
            return (
                wire.vectors(codec_of("float32", 1), len(classes))(weights)
                and bool((np.frombuffer(weights, "<f4") > 0).all())
                and wire.vectors(self.codec, len(classes))(means)
            )

        return wire.is_message(payload, {Kind.SHARES: are_shares, Kind.PULL: fields()})

    def merge(self, rows: Prototypes) -> None:
        self.absorb(rows)
