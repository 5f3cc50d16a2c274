"""Whether a task is from a domain that is known already: pFedDIL's rule, and a ρ for prototypes.

A client matches a task against the tables that it knows, and files it under the best one or under a
new one. The protocol carries (table, class) as if it were a class, so it is as exact as ever.
A table has the identity of the task that began it, so clients that begin one together share it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.head import Answers, Logits, Predictor, Queries
from p2p_recon.core.peer import Mission, Peer, PeerSetup, State, Step
from p2p_recon.core.prototypes import Prototypes, Residuals
from p2p_recon.protocols.central import Aggregator, CentralClient
from p2p_recon.protocols.flood import FloodPeer
from p2p_recon.protocols.isolated import IsolatedPeer
from p2p_recon.protocols.ledger import LedgerPeer
from p2p_recon.protocols.thrifty.peer import ThriftyPeer


def selected(matches: Mapping[int, float], threshold: float) -> int | None:
    """The best match, or None to add one. Rounding can make a ρ of 1, so λ = 1 always adds."""
    best = max(matches, key=matches.__getitem__, default=None)
    return best if best is not None and threshold <= matches[best] and threshold < 1 else None


def overlap(labels: Integers, embeddings: Floats, known: Prototypes) -> float:
    """Twice the share of examples that lie nearer their class's known prototype than their own.

    For Gaussians that is the overlap of the two densities: about 1 in one domain, and towards 0 as
    they part. An example's own prototype leaves it out, and each squared distance is less what the
    noise of its mean adds. It is 0 if no known class has two examples.
    """
    own = Prototypes.of_examples(labels, embeddings)
    rows = own.classes.searchsorted(labels)
    is_judged = (own.counts[rows] > 1) & np.isin(labels, known.classes)
    if not is_judged.any():
        return 0.0
    examples, rows, theirs = (
        embeddings[is_judged],
        rows[is_judged],
        known.classes.searchsorted(labels[is_judged]),
    )
    counts, to_own = own.counts[rows], np.square(examples - own.means[rows]).sum(axis=1)
    spread = (to_own * counts / (counts - 1)).mean()
    to_own = to_own * np.square(counts / (counts - 1)) - spread / (counts - 1)
    to_theirs = (
        np.square(examples - known.means[theirs]).sum(axis=1) - spread / known.counts[theirs]
    )
    return min(1.0, 2 * float(np.mean(to_theirs <= to_own)))


class MatchingPeer(Peer):
    carrier: ClassVar[type[Peer]]

    def __init_subclass__(cls) -> None:
        cls.ignores, cls.needs_two_way_links = cls.carrier.ignores, cls.carrier.needs_two_way_links

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        assert setup._course is not None
        self._inner = self.carrier(replace(setup, classes=setup.classes * setup._course.domains))
        self._residuals: list[Residuals] = []

    def on_mission(self, step: Step, mission: Mission) -> None:
        assert mission._task is not None
        tables = self._tables(self._inner.prototypes())
        matches = {at: overlap(mission.classes, mission.embeddings, tables[at]) for at in tables}
        # With nothing known, λ = 0 still puts every client's task in one table.
        best = selected(matches or {0: 0.0}, self.setup._learner.threshold)
        first = self.setup.classes * (mission._task.domain if best is None else best)
        self._residuals.append(Residuals.of_examples(mission.classes, mission.embeddings))
        self._inner.on_mission(step, replace(mission, classes=first + mission.classes))

    def _tables(self, held: Prototypes) -> dict[int, Prototypes]:
        identities, classes = np.divmod(held.classes, self.setup.classes)
        masks = {identity: identities == identity for identity in np.unique(identities).tolist()}
        return {
            at: Prototypes(classes[own], held.means[own], held.counts[own])
            for at, own in masks.items()
        }

    def prototypes(self) -> Prototypes:
        """One a class, which is what pooled has, with those of the domains inside."""
        held = replace(self._inner.prototypes(), _residuals=tuple(self._residuals))
        classes, rows = np.unique(held.classes % self.setup.classes, return_inverse=True)
        counts, sums = np.zeros_like(classes), np.zeros((len(classes), self.setup.dimension))
        np.add.at(counts, rows, held.counts)
        np.add.at(sums, rows, held.counts[:, None] * held.means)
        return Prototypes(classes, sums / counts[:, None], counts, _by_domain=held)

    def predictor(self, prototypes: Prototypes) -> Predictor:
        def answer(queries: Queries) -> Answers:
            assert prototypes._by_domain is not None
            found = queries.head.classify(prototypes._by_domain)
            if isinstance(found, Logits):
                return _by_class(found, found.classes % self.setup.classes)
            return np.where(found < 0, found, found % self.setup.classes)

        return answer

    def _pool_size(self) -> int:
        return len(self._tables(self._inner.prototypes()))

    def on_link_up(self, step: Step, neighbour: int) -> None:
        self._inner.on_link_up(step, neighbour)

    def on_link_down(self, step: Step, neighbour: int) -> None:
        self._inner.on_link_down(step, neighbour)

    def on_timer(self, step: Step, tag: int) -> None:
        self._inner.on_timer(step, tag)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        self._inner.on_message(step, sender, payload)

    def is_sound(self, payload: bytes) -> bool:
        return self._inner.is_sound(payload)

    def counters(self) -> Mapping[str, float]:
        return self._inner.counters()

    def state(self) -> State:
        residuals = [(offsets.tobytes(), freedom) for offsets, freedom in self._residuals]
        return {"carrier": self._inner.state(), "residuals": residuals}

    def restore(self, state: State) -> None:
        self._inner.restore(state["carrier"])
        for packed, freedom in state["residuals"]:
            offsets = np.frombuffer(packed, np.float32).reshape(-1, self.setup.dimension)
            self._residuals.append(Residuals(offsets, freedom))


def _by_class(logits: Logits, labels: Integers) -> Logits:
    """A class's logit is that of its nearest prototype."""
    classes = np.unique(labels)
    columns = [logits.values[:, labels == label].max(axis=1) for label in classes]
    return Logits(classes, np.transpose(columns).reshape(len(logits.values), len(classes)))


class MatchingAggregator(MatchingPeer):
    carrier = Aggregator


class MatchingCentral(MatchingPeer):
    carrier, aggregator = CentralClient, MatchingAggregator


class MatchingLedger(MatchingPeer):
    carrier = LedgerPeer


class MatchingThrifty(MatchingPeer):
    carrier = ThriftyPeer


class MatchingFlood(MatchingPeer):
    carrier = FloodPeer


class MatchingIsolated(MatchingPeer):
    carrier = IsolatedPeer
