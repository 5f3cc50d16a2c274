"""`naive`, `average` and `push-sum`: baselines that swap rows of a table on each beat, with no ids.

With no budget and no growth, a message holds the whole table. Otherwise it holds the rows that are
most news to that neighbour: classes that it may lack, then those whose weight has grown most.
"""

import math
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from p2p_recon.core import messages as wire
from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.codec import Codec
from p2p_recon.core.messages import MAX_COUNT, Labels, Messages
from p2p_recon.core.peer import Beat, BeatUse, Peer, PeerSetup, Step, can_ever_send
from p2p_recon.core.run_size import RunSize
from p2p_recon.core.state import Saved
from p2p_recon.core.workload import Mission
from p2p_recon.families.prototypes.pacing import Selection
from p2p_recon.families.prototypes.table import Prototypes, Table

_ROW_OVERHEAD, _TABLE_OVERHEAD = 12, 16
_HALF_SPENT_BEATS = 60
"""A total is half spent after this many beats, two thirds after twice as many, and so on."""
_LEAST_WEIGHT = 1e-30
"""Weights stop here, or a client that is never answered would halve them to 0 and forget."""


class Rows(NamedTuple):
    table: Table


class Shares(NamedTuple):
    """This message holds half of the sender's weight in each of some classes, with its means."""

    classes: Labels
    weights: bytes
    means: bytes

    def is_consistent(self, setup: PeerSetup) -> bool:
        if len(self.weights) != 4 * len(self.classes):
            return False
        weights = np.frombuffer(self.weights, "<f4")
        is_finite = bool(((weights > 0) & (weights <= wire.MAX_MAGNITUDE)).all())
        return is_finite and wire.are_vectors(self.means, setup.codec, len(self.classes))


class Pull(NamedTuple):
    """This message is a request for the receiver's rows."""


class TablePeer(Peer):
    """This peer keeps a mean and a weight per class. By default it adds a neighbour's to them."""

    Options = Selection.Options
    messages = Messages({9: Rows, 11: Pull}, names={9: "table"})
    needs_two_way_links, sends_whole_vectors = False, True
    means: Saved[Floats]
    weights: Saved[Floats]
    _told: Saved[dict[int, Floats]]
    """This holds, per neighbour and class, the weight that it has and when we last sent the row."""
    _selection: Saved[Selection]
    _beat: Saved[Beat]
    codec: Codec

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.codec = setup.codec
        self.means = np.zeros((setup.classes, setup.dimension))
        self.weights = np.zeros(setup.classes)
        self._told = defaultdict(partial(np.zeros, (2, setup.classes)))
        self._selection, self._beat = Selection(setup, usual_fanout=1), Beat(setup)

    @classmethod
    def memory_needed(cls, size: RunSize) -> float:
        return size.clients * 8 * size.dimension * (size.dataset.field_classes + size.classes)

    @classmethod
    def use_of_beats(cls, options: Any) -> BeatUse:
        return "always"

    def give(self, classes: Integers) -> tuple[Any, ...]:
        rows = Prototypes(classes, self.means[classes], self.weights[classes].astype(np.int64))
        return Rows(Table.of(rows, self.codec))

    def read(self, message: Any) -> Prototypes:
        return Table(*message.table).prototypes(self.codec)

    def merge(self, rows: Prototypes) -> None:
        self.absorb(rows)

    def absorb(self, rows: Prototypes) -> None:
        """Add the weights, and move each mean by the new weight's share."""
        totals, old = self.weights[rows.classes] + rows.counts, self.means[rows.classes]
        self.means[rows.classes] = old + (rows.counts / totals)[:, None] * (rows.means - old)
        self.weights[rows.classes] = np.minimum(totals, MAX_COUNT)

    def on_link_up(self, step: Step, neighbour: int) -> None:
        self._told.pop(neighbour, None)  # It may have lost its memory meanwhile.
        self._keep_talking(step)

    def on_mission(self, step: Step, mission: Mission) -> None:
        self.absorb(Prototypes.of_examples(mission.classes, mission.embeddings))
        self._keep_talking(step)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        message = self.messages.decode(payload)
        if type(message) is not Pull:
            rows = self.read(message)
            # For lack of ids, a duplicate is a mean that we hold, to the codec's precision.
            gaps = np.abs(self.means[rows.classes] - rows.means).max(axis=1)
            is_held = gaps <= self.codec.precision * np.ptp(rows.means, axis=1)
            step.count_duplicate(int(is_held.sum()) * self.codec.size)
            self.merge(rows)
            weights = self._told[sender][0]
            weights[rows.classes] = np.maximum(weights[rows.classes], rows.counts)
        elif sender in step.links and not step.is_sending(sender):
            self._send_rows(step, sender)
        self._keep_talking(step)

    def on_timer(self, step: Step, tag: int) -> None:
        self._beat.fired()
        free = [other for other in step.links if not step.is_sending(other)]
        if not self._selection.pulls:
            free = [other for other in free if len(self._news_for(other))]
        for other in self._selection.pick(free):
            if self._selection.pushes:
                self._send_rows(step, other)
            if self._selection.pulls:
                step.send(other, self.messages.encode(Pull()))
        self._keep_talking(step)

    def _send_rows(self, step: Step, neighbour: int) -> None:
        classes, told = self._news_for(neighbour), self._told[neighbour]
        if len(classes) > (most := self._rows_affordable(step)):
            staleness = told[1, classes], told[0, classes] / self.weights[classes]
            classes = np.sort(classes[np.lexsort(staleness)[: int(most)]])
        if len(classes):
            payload = self.messages.encode(self.give(classes))
            step.send(neighbour, payload, vectors=len(classes) * self.codec.size)
            told[0, classes], told[1, classes] = self.weights[classes], step.now_us

    def _news_for(self, neighbour: int) -> Integers:
        if (growth := self.setup.options.growth) == "auto" or neighbour not in self._told:
            return np.flatnonzero(self.weights)
        return np.flatnonzero(self.weights > self._told[neighbour][0] * (1 + growth))

    def _rows_affordable(self, step: Step) -> float:
        budget, room = self.setup.budget, step.room
        if budget is None:
            return math.inf
        if not budget.is_rate and self.setup.options.growth == "auto":
            if span_us := self.setup.pacing_span_us:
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


class NaivePeer(TablePeer):
    """This runs Federated Reconnaissance's Algorithm 1 between peers, to show the harm of that.

    A client takes each table that it is sent as new examples. Every echo is counted again, so
    counts grow exponentially, the first examples drown out all later ones, and the fleet never
    falls silent.
    """


class AveragePeer(TablePeer):
    """Gossip learning: neighbours average their means, each weighted by its age.

    A class's age is the examples that it has learned from along its longest history: a mission adds
    to it, and a merge keeps the greater. So counts don't explode, but an example's weight in a mean
    depends on the routes that it took, and one that two clients saw is learned twice.
    """

    def merge(self, rows: Prototypes) -> None:
        ages = np.maximum(self.weights[rows.classes], rows.counts)
        self.absorb(rows)
        self.weights[rows.classes] = ages


class PushSumPeer(TablePeer):
    """This peer keeps half of a class's weight, and gives the other half away with its mean.

    Invariant: the fleet's weights add up to the examples observed, and its weighted means to their
    sum. So every mean tends to the pooled one, unless a message is lost or repeated, or an example
    is reshared.
    """

    messages = Messages({10: Shares, 11: Pull})

    def give(self, classes: Integers) -> Shares:
        halves = np.maximum(self.weights[classes] / 2, _LEAST_WEIGHT).astype("<f4")
        self.weights[classes] = np.maximum(self.weights[classes] - halves, _LEAST_WEIGHT)
        return Shares(classes.tolist(), halves.tobytes(), self.codec.encode(self.means[classes]))

    def read(self, message: Any) -> Prototypes:
        weights: Any = np.frombuffer(message.weights, dtype="<f4")
        classes = np.array(message.classes, np.int64)
        return Prototypes(classes, self.codec.decode(message.means), weights)
